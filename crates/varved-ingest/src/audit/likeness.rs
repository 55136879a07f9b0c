//! When two values count as equal, for the types in which Debezium sends one value in several forms.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{Float32Type, Float64Type, Int64Type, TimestampMicrosecondType};
use serde_json::Value;
use varved_core::schema::{Kind, Loss, without_trailing_zeros};
use varved_database::SourceType;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Likeness {
    Exact,
    /// The same JSON, whatever its spaces, its order of members and its spelling of numbers.
    Json,
    /// The same in the first six digits.
    SixDigits,
    Milliseconds,
    /// The same number, where a `numeric` with no scale has become text.
    Number,
}

impl Likeness {
    pub fn of(source: &SourceType, loss: Option<Loss>) -> Self {
        match source {
            SourceType::Json | SourceType::Hstore => Self::Json,
            SourceType::RoughFloat => Self::SixDigits,
            SourceType::Decimal(None) => Self::Number,
            SourceType::Array(item) if **item == SourceType::Decimal(None) => Self::Number,
            _ if loss == Some(Loss::Microseconds) => Self::Milliseconds,
            _ => Self::Exact,
        }
    }

    /// Gives alike values one form.
    pub fn normalise(self, values: &ArrayRef, kind: &Kind) -> ArrayRef {
        let whole_milliseconds = |micros: i64| micros.saturating_sub(micros.rem_euclid(1000));
        match (self, kind) {
            (Self::Json, Kind::String) => {
                Arc::new(values.as_string::<i32>().iter().map(|text| text.map(plain_json)).collect::<StringArray>())
            }
            (Self::SixDigits, Kind::Float) => Arc::new(
                values.as_primitive::<Float32Type>().unary::<_, Float32Type>(|number| six_digits(number.into()) as f32),
            ),
            (Self::SixDigits, Kind::Double) => {
                Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(six_digits))
            }
            (Self::Milliseconds, Kind::Time) => {
                Arc::new(values.as_primitive::<Int64Type>().unary::<_, Int64Type>(whole_milliseconds))
            }
            (Self::Milliseconds, Kind::Timestamp) => {
                let moments = values.as_primitive::<TimestampMicrosecondType>();
                Arc::new(moments.unary::<_, TimestampMicrosecondType>(whole_milliseconds).with_data_type(kind.arrow()))
            }
            (Self::Number, _) => without_trailing_zeros(values),
            _ => values.clone(),
        }
    }
}

fn six_digits(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

fn plain_json(text: &str) -> String {
    let Ok(mut value) = serde_json::from_str::<Value>(text) else { return text.into() };
    value.sort_all_objects();
    respell_numbers(&mut value);
    value.to_string()
}

/// Makes `1e10` and `10000000000` one number.
fn respell_numbers(value: &mut Value) {
    match value {
        Value::Number(number) if number.is_f64() => {
            let whole = number.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
            if let Some(whole) = whole.and_then(serde_json::Number::from_i128) {
                *number = whole;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(respell_numbers),
        Value::Object(members) => members.values_mut().for_each(respell_numbers),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_alike_in_any_spelling_and_only_then() {
        assert_eq!(
            plain_json(r#"{"b": [1e10, 0.5], "a": "\u001F"}"#),
            plain_json(r#"{"a":"\u001f","b":[10000000000,0.5]}"#)
        );
        assert_ne!(plain_json("[9007199254740993]"), plain_json("[9007199254740992]"));
        assert_ne!(plain_json(r#"{"a": "1"}"#), plain_json(r#"{"a": 1}"#));
    }
}
