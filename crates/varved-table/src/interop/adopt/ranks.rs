//! The ordering values of Hudi's rows and deletes, in a form in which the two compare.

use arrow::array::RecordBatch;
use varved_core::config::EnvelopeColumn;
use varved_core::key::Sortable;
use varved_core::schema::{Column, Kind, meta};

use super::definition::{Definition, OrderingColumn};
use crate::hudi::foreign::log::{DECIMAL_SCALE, OrderingValue};

/// The value of each ordering field, as sortable bytes.
pub type Rank = Vec<Vec<u8>>;

/// `None` if the table has no ordering field, or the row lacks a value.
pub fn of_row(definition: &Definition, rows: &RecordBatch, row: usize) -> Option<Rank> {
    let bytes_of = |ordering: &OrderingColumn| {
        let column = &definition.schema.columns[ordering.place];
        sortable_bytes(column, Sortable::of(&column.kind, rows.column(meta::COUNT + ordering.place), row)?)
    };
    definition.ordering.iter().map(bytes_of).collect::<Option<Rank>>().filter(|rank| !rank.is_empty())
}

/// `None` unless the delete has a value of the right type for each ordering field.
pub fn of_delete(definition: &Definition, values: Vec<OrderingValue>) -> Option<Rank> {
    if values.is_empty() || values.len() != definition.ordering.len() {
        return None;
    }
    let bytes_of = |(value, ordering): (&OrderingValue, &OrderingColumn)| {
        let column = &definition.schema.columns[ordering.place];
        sortable_bytes(column, in_type(value, &column.kind, ordering.factor)?)
    };
    values.iter().zip(&definition.ordering).map(bytes_of).collect()
}

fn in_type<'a>(value: &'a OrderingValue, kind: &Kind, factor: i64) -> Option<Sortable<'a>> {
    Some(match (value, kind) {
        (OrderingValue::Float(number), Kind::Float | Kind::Double) => Sortable::float(*number),
        (OrderingValue::Bytes(bytes), Kind::String | Kind::Bytes) => Sortable::Bytes(bytes),
        (OrderingValue::Decimal(number), Kind::Decimal(_, scale)) => {
            let shift = 10i128.checked_pow(scale.abs_diff(DECIMAL_SCALE).into())?;
            Sortable::Wide(if *scale < DECIMAL_SCALE { number / shift } else { number.checked_mul(shift)? })
        }
        (_, Kind::Float | Kind::Double | Kind::String | Kind::Bytes | Kind::Decimal(..)) => return None,
        (OrderingValue::Integer(number), _) => Sortable::Long(number.checked_mul(factor)?),
        (OrderingValue::Micros(number), _) => Sortable::Long(*number),
        _ => return None,
    })
}

/// A binlog's place, such as `000002.1578`, compares by its two numbers.
fn sortable_bytes(column: &Column, value: Sortable<'_>) -> Option<Vec<u8>> {
    let (EnvelopeColumn::SEQUENCE, Sortable::Bytes(text)) = (column.name.as_str(), value) else {
        return Some(value.to_bytes());
    };
    let (file, offset) = str::from_utf8(text).ok()?.split_once('.')?;
    let mut bytes = Sortable::Long(file.parse().ok()?).to_bytes();
    Sortable::Long(offset.parse().ok()?).write(&mut bytes);
    Some(bytes)
}
