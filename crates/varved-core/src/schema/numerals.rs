//! Numbers that are stored as text.
//!
//! A `numeric` with no scale is a decimal until one value fits none, and text from then on. The older values are then
//! spelled with the decimal's zeros, and the newer ones with the source's, so one number has several spellings.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StringArray};
use arrow::datatypes::DataType;

/// Gives each number in a column of texts, or of lists of them, one spelling. Any other value stays as it is.
pub fn without_trailing_zeros(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Utf8 => {
            Arc::new(values.as_string::<i32>().iter().map(|text| text.map(trim)).collect::<StringArray>())
        }
        DataType::List(item) => {
            let lists = values.as_list::<i32>();
            let items = without_trailing_zeros(lists.values());
            Arc::new(ListArray::new(item.clone(), lists.offsets().clone(), items, lists.nulls().cloned()))
        }
        _ => values.clone(),
    }
}

fn trim(text: &str) -> &str {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    match text.split_once('.') {
        Some((whole, fraction)) if is_digits(whole.trim_start_matches('-')) && is_digits(fraction) => {
            text.trim_end_matches('0').trim_end_matches('.')
        }
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::trim;

    #[test]
    fn only_a_fraction_loses_zeros() {
        let spellings = ["100", "100.00", "-0.50", "0.000", "v1.10", "10.0.0"];
        assert_eq!(spellings.map(trim), ["100", "100", "-0.5", "0", "v1.10", "10.0.0"]);
    }
}
