//! The rows of a table that Hudi Streamer made from a Debezium topic, as Streamer would go on writing them.
//!
//! Streamer adds a few of the envelope's fields to each row, and stores lists as text. Queries rely on both, and after a
//! hand-back Hudi orders rows by those fields.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{Float32Type, Float64Type};
use varved_core::changes::Op;
use varved_core::config::{EnvelopeColumn, Settings};
use varved_core::schema::text::write_text;
use varved_core::schema::{Column, Kind};

use super::shape::Shape;
use super::walk::{Wanted, walk_body};
use crate::encoding::{Body, Cell, ColumnBuilder, Decoded, Scalar, add_column};

/// A column of a shape that is filled from the envelope.
pub(crate) struct FromEnvelope {
    column: usize,
    of: &'static EnvelopeColumn,
}

/// Adds the envelope's columns that the table has to those of a row, unless the row has their names itself.
pub(crate) fn add_columns(
    settings: &Settings,
    key: &[String],
    columns: &mut Vec<Column>,
) -> Decoded<Vec<FromEnvelope>> {
    let mut added = Vec::new();
    for of in EnvelopeColumn::ALL {
        let is_stored =
            settings.envelope_columns().iter().any(|name| name == of.name) && !settings.withholds(of.name, key);
        if is_stored && columns.iter().all(|column| column.name != of.name) {
            added.push(FromEnvelope { column: add_column(columns, Column::new(of.name, of.kind.clone()))?, of });
        }
    }
    Ok(added)
}

/// Fills one row of the envelope's columns. A delete gets only those of its key, since its other values describe the
/// row that it removes.
pub(crate) fn read_envelope(
    shape: &Shape,
    body: &Body<'_>,
    op: Op,
    columns: &mut [ColumnBuilder],
    row: usize,
) -> Decoded<()> {
    let mut fill = |block: &str, field: &str, cell: Cell<'_>| {
        let found = shape.from_envelope.iter().find(|from| from.of.field == field && from.of.block == block);
        let Some(&FromEnvelope { column, .. }) = found else { return };
        let is_wanted = op == Op::Upsert || shape.key_columns.contains(&column);
        if is_wanted && columns[column].len() == row {
            // Another connector's field of this name may have another type. The column is then null, and the row stays.
            let _ = columns[column].push(cell);
        }
    };
    let mut file_number = None;
    let mut offset = None;
    let mut visit = |block: &str, field: &str, value: Scalar<'_>| match value {
        Scalar::Int(number) => {
            offset = offset.or((field == "pos").then_some(number));
            fill(block, field, Cell::Int(number));
        }
        Scalar::Text(text) => {
            if field == "file" {
                file_number = text.rsplit('.').next().map(String::from);
            }
            fill(block, field, Cell::Bytes(text.as_bytes()));
        }
        _ => {}
    };
    let wanted = Wanted { blocks: &["source"], is_field: |name| EnvelopeColumn::ALL.iter().any(|of| of.field == name) };
    let envelope = shape.value.as_ref().and_then(|value| value.envelope.as_ref());
    walk_body(body, envelope.map(|envelope| &envelope.node), wanted, &mut visit)?;
    if let Some((file_number, offset)) = file_number.zip(offset) {
        fill("source", EnvelopeColumn::SEQUENCE, Cell::Bytes(format!("{file_number}.{offset}").as_bytes()));
    }
    Ok(())
}

/// Lists as Spark casts them to text: `[a, b, null]`.
pub(crate) fn lists_as_text(lists: &ArrayRef, kind: &Kind) -> ArrayRef {
    let spell = |row| {
        let mut text = String::new();
        write_as_spark(&mut text, kind, lists, row);
        lists.is_valid(row).then_some(text)
    };
    Arc::new((0..lists.len()).map(spell).collect::<StringArray>())
}

fn write_as_spark(out: &mut String, kind: &Kind, array: &dyn Array, row: usize) {
    let mut write_all = |[open, close]: [char; 2], values: &mut dyn Iterator<Item = (&Kind, &ArrayRef, usize)>| {
        out.push(open);
        for (number, (kind, array, row)) in values.enumerate() {
            out.push_str(if number > 0 { ", " } else { "" });
            write_as_spark(out, kind, array, row);
        }
        out.push(close);
    };
    match kind {
        _ if array.is_null(row) => out.push_str("null"),
        Kind::List(item) => {
            let items = array.as_list::<i32>().value(row);
            write_all(['[', ']'], &mut (0..items.len()).map(|at| (&**item, &items, at)));
        }
        Kind::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            write_all(['{', '}'], &mut members.map(|(field, values)| (&field.kind, values, row)));
        }
        Kind::Bytes => out.push_str(&String::from_utf8_lossy(array.as_binary::<i32>().value(row))),
        Kind::Float => write_as_java(out, array.as_primitive::<Float32Type>().value(row)),
        Kind::Double => write_as_java(out, array.as_primitive::<Float64Type>().value(row)),
        _ => write_text(out, kind, array, row),
    }
}

/// Java writes a float with at least one digit after the point, and with an exponent outside a range: `1.0E7`.
fn write_as_java(out: &mut String, number: impl Into<f64> + std::fmt::Debug + std::fmt::UpperExp + Copy) {
    let value: f64 = number.into();
    let _ = if value.is_infinite() {
        write!(out, "{}Infinity", if value < 0.0 { "-" } else { "" })
    } else if value == 0.0 || value.is_nan() || (1e-3..1e7).contains(&value.abs()) {
        write!(out, "{number:?}")
    } else {
        let text = format!("{number:E}");
        write!(out, "{}", if text.contains('.') { text } else { text.replace('E', ".0E") })
    };
}
