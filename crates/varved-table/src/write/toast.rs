//! Nulls that may stand for an unchanged TOAST value.
//!
//! PostgreSQL leaves a large value out of an update that did not change it. Debezium has a placeholder for some types,
//! and sends the others as null: vectors, geometries, most arrays, `numeric`, and `bytea` in base64 mode. So a null
//! over such a value is either no change or a real null, and the message is the same.
//!
//! A table notes the columns in which it has stored such a value. Only a null in one of them takes a look at the stored
//! row.

use std::ops::Range;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Int32Type};
use varved_core::changes::ChangeBatch;
use varved_core::config::Settings;
use varved_core::position::Position;
use varved_core::schema::{Kind, Schema};

use crate::ledger::Seen;

/// PostgreSQL starts to move values out of a row at about this size.
const TOAST_BYTES: usize = 2000;

/// Notes the columns in which these changes have a large value or a placeholder.
pub fn observe(seen: &mut Seen, part: &ChangeBatch) {
    let is_of_other_source =
        (0..part.len()).find_map(|row| part.position(row)).is_some_and(|text| !Position::parse(text).is_lsn());
    if is_of_other_source {
        return;
    }
    for note in part.events.iter().filter(|event| event.partition >= 0).flat_map(|event| &event.note) {
        for name in &note.unavailable {
            if !seen.placeholder_columns.contains(name) {
                seen.placeholder_columns.insert(name.clone());
            }
        }
    }
    for (column, values) in part.schema.columns.iter().zip(part.rows.columns()) {
        let is_known = seen.large_columns.contains(&column.name) || seen.placeholder_columns.contains(&column.name);
        if !is_known && may_hold_large(&column.kind, values) {
            seen.large_columns.insert(column.name.clone());
        }
    }
}

fn may_hold_large(kind: &Kind, values: &dyn Array) -> bool {
    match kind {
        Kind::String => values.as_string::<i32>().iter().flatten().any(is_large_text),
        Kind::List(_) | Kind::Struct(_) => (0..values.len()).any(|row| is_large(kind, values, row)),
        _ => false,
    }
}

/// The columns in which a null may be an unchanged value.
pub fn doubtful_columns(seen: &Seen, settings: &Settings, schema: &Schema) -> Vec<usize> {
    let names = seen.large_columns.difference(&seen.placeholder_columns);
    let columns =
        names.filter_map(|name| schema.index_of(name).or_else(|| schema.index_of(settings.column_for(name)?)));
    columns.collect()
}

/// Whether Debezium may send this value as null when an update leaves it alone.
pub fn is_large(kind: &Kind, values: &dyn Array, row: usize) -> bool {
    if values.is_null(row) {
        return false;
    }
    let has_toast_size = || bytes_of(values, row..row + 1) >= TOAST_BYTES;
    match kind {
        Kind::String => is_large_text(values.as_string::<i32>().value(row)),
        Kind::Struct(_) => has_toast_size(),
        Kind::List(item) => match **item {
            Kind::String | Kind::Bytes | Kind::Long | Kind::Date => false,
            // `integer[]` has a placeholder and `smallint[]` has none, and both are stored alike.
            Kind::Int => {
                let fits_smallint = |items: &dyn Array| {
                    items.as_primitive::<Int32Type>().iter().flatten().all(|item| i16::try_from(item).is_ok())
                };
                has_toast_size() && fits_smallint(&values.as_list::<i32>().value(row))
            }
            _ => has_toast_size(),
        },
        _ => false,
    }
}

/// Text has a placeholder. But a `bytea` in base64 and a `numeric` come as text too, and only their letters tell.
#[inline]
fn is_large_text(text: &str) -> bool {
    if text.len() < TOAST_BYTES {
        return false;
    }
    let is_base64 = text.len().is_multiple_of(4)
        && text.bytes().any(|byte| byte.is_ascii_uppercase())
        && text.bytes().any(|byte| byte.is_ascii_lowercase())
        && text.trim_end_matches('=').bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(&byte));
    // A `numeric` takes a byte for two digits.
    let is_number =
        text.len() >= 2 * TOAST_BYTES && text.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte));
    is_base64 || is_number
}

/// About what some values take, with all that is nested in them.
fn bytes_of(values: &dyn Array, rows: Range<usize>) -> usize {
    let spanned = |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    match values.data_type() {
        DataType::Utf8 => spanned(values.as_string::<i32>().value_offsets()).len(),
        DataType::Binary => spanned(values.as_binary::<i32>().value_offsets()).len(),
        DataType::List(_) => {
            bytes_of(values.as_list::<i32>().values(), spanned(values.as_list::<i32>().value_offsets()))
        }
        DataType::Map(..) => bytes_of(values.as_map().entries(), spanned(values.as_map().value_offsets())),
        DataType::Struct(_) => values.as_struct().columns().iter().map(|field| bytes_of(field, rows.clone())).sum(),
        plain => plain.primitive_width().unwrap_or(1) * rows.len(),
    }
}
