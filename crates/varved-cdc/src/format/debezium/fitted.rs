//! Columns whose type follows their values, because their schema does not say what they need.
//!
//! - A `numeric` with no scale gives each value its own. Each batch gets the least decimal that holds its values,
//!   and the table's column grows as it does for any wider type. It is text only once no decimal will do.
//! - A timestamp in text or parts can be finer than a microsecond, as SQL Server's `datetimeoffset` is. No reader has
//!   such a timestamp, so the column is text from the first such value on.
//!
//! A new type spells a value anew. So the columns that make keys, folders and hashes never change theirs: a `numeric`
//! is text there from the start, and a finer time is refused.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, ListArray, StringArray};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use varved_core::Result;
use varved_core::config::Settings;
use varved_core::schema::decimal::{self, MAX_PRECISION};
use varved_core::schema::{Kind, Schema, calendar};

use super::shape::Shape;
use crate::encoding::{ColumnBuilder, Logical, Node, SubMicro, Wire};

/// Zeros at the end count towards the scale up to this place, so that 1.50 stays as it is written. PostgreSQL pads a
/// quotient to 16 places or more, which would leave little room for the digits before the point.
const PADDED_PLACES: usize = 6;

/// Marks the columns of a new shape that follow their values, and those of its key.
///
/// `text_columns` are the columns that the table already holds as text, which stay so.
pub(crate) fn mark(shape: &mut Shape, settings: &Settings, text_columns: &HashSet<String>) {
    if let Some(key) = &mut shape.key {
        key.node.is_key = true;
        key.node.fields_mut().iter_mut().for_each(|field| field.node.is_key = true);
    }
    let Some(value) = &mut shape.value else { return };
    let partition_columns: Vec<String> = settings.partition_fields().into_iter().map(|field| field.column).collect();
    for (field, &target) in value.row.fields_mut().iter_mut().zip(&value.for_upsert) {
        let Some(at) = target else { continue };
        let node = &mut field.node;
        node.is_key = shape.key_columns.contains(&at);
        let Some(name) = settings.column_for(&shape.columns[at].name) else { continue };
        if node.is_key || shape.hashed.contains(&at) || partition_columns.iter().any(|column| column == name) {
            continue;
        }
        if is_numeric(node) {
            shape.columns[at].is_fitted = !text_columns.contains(name);
        }
        if matches!(node.logical, Logical::Temporal(Kind::Timestamp | Kind::TimestampTz, _)) {
            // Times in text sort as they should only while all have the same number of digits.
            let is_ordering = shape.ordering.iter().any(|ordering| ordering.column == at);
            node.finest_ns = if is_ordering { 100 } else { 1 };
        }
    }
}

fn is_numeric(node: &Node) -> bool {
    match &node.wire {
        Wire::Array(item) => item.logical == Logical::VariableDecimal,
        _ => node.logical == Logical::VariableDecimal,
    }
}

/// Finishes a shape's column. If its values need another type than the shape has, `schema` is given that type.
pub(crate) fn finish(
    mut builder: ColumnBuilder,
    shape: &Shape,
    at: usize,
    schema: &mut Arc<Schema>,
) -> Result<ArrayRef> {
    let column = &shape.columns[at];
    let sub_micros = std::mem::take(&mut builder.sub_micros);
    let array = builder.finish(&column.kind.arrow())?;
    let (kind, array) = if !sub_micros.is_empty() {
        (Kind::String, timestamps_as_text(&array, &sub_micros))
    } else if column.is_fitted {
        as_decimals(&array)?.unwrap_or((column.kind.clone(), array))
    } else {
        return Ok(array);
    };
    let stored = &mut Arc::make_mut(schema).columns[at];
    stored.kind = kind;
    stored.is_fitted = true;
    Ok(array)
}

/// Numbers in text, or lists of them, in the least decimal that holds them all. `None` if there is none.
fn as_decimals(array: &ArrayRef) -> Result<Option<(Kind, ArrayRef)>> {
    if let Some(lists) = array.as_list_opt::<i32>() {
        let Some((item_kind, items)) = as_decimals(lists.values())? else { return Ok(None) };
        let kind = Kind::List(Box::new(item_kind));
        let DataType::List(item) = kind.arrow() else { return Ok(None) };
        let lists = ListArray::try_new(item, lists.offsets().clone(), items, lists.nulls().cloned())?;
        return Ok(Some((kind, Arc::new(lists))));
    }
    let numbers = array.as_string::<i32>();
    let Some((precision, scale)) = least_decimal(numbers) else { return Ok(None) };
    let kind = Kind::Decimal(precision, scale);
    let unscaled: Decimal128Array = numbers.iter().map(|number| decimal::parse(number?, scale.into())).collect();
    if unscaled.null_count() != numbers.null_count() {
        return Ok(None);
    }
    let decimals = unscaled.with_data_type(kind.arrow());
    Ok(Some((kind, Arc::new(decimals))))
}

/// The least precision and scale that hold these numbers, which are plain digits with any sign and point.
fn least_decimal(numbers: &StringArray) -> Option<(u8, u8)> {
    let mut whole_digits = 0;
    let mut needed_places = 0;
    let mut written_places = 0;
    for number in numbers.iter().flatten() {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        whole_digits = whole_digits.max(whole.trim_start_matches(['-', '0']).len());
        needed_places = needed_places.max(fraction.trim_end_matches('0').len());
        written_places = written_places.max(fraction.len());
    }
    let room = usize::from(MAX_PRECISION).checked_sub(whole_digits).filter(|&room| room >= needed_places)?;
    let scale = needed_places.max(written_places.min(PADDED_PLACES).min(room));
    Some(((whole_digits + scale).max(1) as u8, scale as u8))
}

/// Timestamps in UTC, with at least seven digits after the point.
fn timestamps_as_text(timestamps: &ArrayRef, sub_micros: &[SubMicro]) -> ArrayRef {
    let mut sub_micros = sub_micros.iter().peekable();
    let spell = |(row, micros): (usize, Option<i64>)| {
        let past_micro = sub_micros.next_if(|next| next.row == row).map_or(0, |found| found.nanos);
        let mut text = String::new();
        calendar::write_fine_timestamp(&mut text, micros?, past_micro);
        Some(text)
    };
    let texts: StringArray =
        timestamps.as_primitive::<TimestampMicrosecondType>().iter().enumerate().map(spell).collect();
    Arc::new(texts)
}
