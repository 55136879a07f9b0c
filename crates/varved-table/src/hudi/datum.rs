//! Encoding rows as Avro datums, of the schema that [`avro::schema`](super::avro::schema) gives their columns.
//!
//! Every value there is a union of null and its type, so it starts with the number of its branch.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use varved_core::schema::decimal;
use varved_core::varint::{write_bytes, write_long};
use varved_core::{Error, Result};

use crate::picked::Cells;

/// The branches 0 and 1, as varints.
pub(super) const NULL: u8 = 0;
pub(super) const PRESENT: u8 = 2;

#[inline]
pub(super) fn write_row(out: &mut Vec<u8>, columns: &[Cells<'_>], row: usize) -> Result<()> {
    for column in columns {
        match column {
            Cells::Bytes(cells) => write_union(out, cells[row], write_bytes),
            Cells::Ints(cells) => write_union(out, cells[row].map(i64::from), write_long),
            Cells::Longs(cells) => write_union(out, cells[row], write_long),
            Cells::Other(array) => write_value(out, array.as_ref(), row)?,
        }
    }
    Ok(())
}

#[inline]
fn write_union<T>(out: &mut Vec<u8>, cell: Option<T>, write: impl Fn(&mut Vec<u8>, T)) {
    let Some(value) = cell else { return out.push(NULL) };
    out.push(PRESENT);
    write(out, value);
}

fn write_value(out: &mut Vec<u8>, array: &dyn Array, row: usize) -> Result<()> {
    if array.is_null(row) {
        out.push(NULL);
        return Ok(());
    }
    out.push(PRESENT);
    match array.data_type() {
        DataType::Boolean => out.push(array.as_boolean().value(row).into()),
        DataType::Int32 => write_long(out, array.as_primitive::<Int32Type>().value(row).into()),
        DataType::Date32 => write_long(out, array.as_primitive::<Date32Type>().value(row).into()),
        DataType::Int64 => write_long(out, array.as_primitive::<Int64Type>().value(row)),
        DataType::Timestamp(..) => write_long(out, array.as_primitive::<TimestampMicrosecondType>().value(row)),
        DataType::Float32 => out.extend_from_slice(&array.as_primitive::<Float32Type>().value(row).to_le_bytes()),
        DataType::Float64 => out.extend_from_slice(&array.as_primitive::<Float64Type>().value(row).to_le_bytes()),
        DataType::Utf8 => write_bytes(out, array.as_string::<i32>().value(row).as_bytes()),
        DataType::Binary => write_bytes(out, array.as_binary::<i32>().value(row)),
        DataType::Decimal128(precision, _) => {
            write_decimal(out, array.as_primitive::<Decimal128Type>().value(row), *precision)?;
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            write_items(out, &lists.value_offsets()[row..], |out, item| write_value(out, lists.values(), item))?;
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            write_items(out, &maps.value_offsets()[row..], |out, entry| {
                write_bytes(out, maps.keys().as_string::<i32>().value(entry).as_bytes());
                write_value(out, maps.values(), entry)
            })?;
        }
        DataType::Struct(_) => {
            for field in array.as_struct().columns() {
                write_value(out, field, row)?;
            }
        }
        other => return Err(Error::internal(format!("a log cannot hold a column of type {other}"))),
    }
    Ok(())
}

fn write_decimal(out: &mut Vec<u8>, unscaled: i128, precision: u8) -> Result<()> {
    if !decimal::fits(unscaled, precision) {
        return Err(Error::internal(format!("a decimal has more than its column's {precision} digits")));
    }
    let bytes = unscaled.to_be_bytes();
    out.extend_from_slice(&bytes[bytes.len() - decimal::size_in_bytes(precision)..]);
    Ok(())
}

/// Writes the items from `offsets[0]` to `offsets[1]` as one block, and the empty block that ends a list or a map.
fn write_items(
    out: &mut Vec<u8>,
    offsets: &[i32],
    write_item: impl Fn(&mut Vec<u8>, usize) -> Result<()>,
) -> Result<()> {
    let items = offsets[0] as usize..offsets[1] as usize;
    if !items.is_empty() {
        write_long(out, items.len() as i64);
    }
    for item in items {
        write_item(out, item)?;
    }
    write_long(out, 0);
    Ok(())
}
