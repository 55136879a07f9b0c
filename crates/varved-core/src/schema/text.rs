//! Values as text and as JSON: the one spelling that every command prints.

use std::fmt::Write;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Column, Kind, calendar, decimal};

/// Writes a value with no quotes around it. A null writes nothing, and a nested value is JSON.
pub fn write_text(out: &mut String, kind: &Kind, array: &dyn Array, row: usize) {
    if array.is_null(row) {
        return;
    }
    let mut digits = itoa::Buffer::new();
    match kind {
        Kind::Boolean => out.push_str(if array.as_boolean().value(row) { "true" } else { "false" }),
        Kind::Int => out.push_str(digits.format(array.as_primitive::<Int32Type>().value(row))),
        Kind::Long => out.push_str(digits.format(array.as_primitive::<Int64Type>().value(row))),
        Kind::Float => write_float(out, array.as_primitive::<Float32Type>().value(row)),
        Kind::Double => write_float(out, array.as_primitive::<Float64Type>().value(row)),
        Kind::String => out.push_str(array.as_string::<i32>().value(row)),
        Kind::Bytes => BASE64.encode_string(array.as_binary::<i32>().value(row), out),
        Kind::Date => calendar::write_date(out, array.as_primitive::<Date32Type>().value(row)),
        Kind::Time => calendar::write_time(out, array.as_primitive::<Int64Type>().value(row)),
        Kind::Timestamp | Kind::TimestampTz => {
            let zone = if *kind == Kind::TimestampTz { "Z" } else { "" };
            calendar::write_timestamp(out, array.as_primitive::<TimestampMicrosecondType>().value(row), zone);
        }
        Kind::Decimal(_, scale) => {
            decimal::write(out, digits.format(array.as_primitive::<Decimal128Type>().value(row)), (*scale).into());
        }
        Kind::List(_) | Kind::Map(_) | Kind::Struct(_) => write_json(out, kind, array, row),
    }
}

fn write_float<F: Copy + Into<f64> + std::fmt::Debug>(out: &mut String, value: F) {
    match value.into() {
        f64::INFINITY => out.push_str("Infinity"),
        f64::NEG_INFINITY => out.push_str("-Infinity"),
        _ => drop(write!(out, "{value:?}")),
    }
}

fn write_json(out: &mut String, kind: &Kind, array: &dyn Array, row: usize) {
    if array.is_null(row) {
        return out.push_str("null");
    }
    match kind {
        Kind::Boolean | Kind::Int | Kind::Long => write_text(out, kind, array, row),
        Kind::Float if array.as_primitive::<Float32Type>().value(row).is_finite() => write_text(out, kind, array, row),
        Kind::Double if array.as_primitive::<Float64Type>().value(row).is_finite() => write_text(out, kind, array, row),
        Kind::String => write_json_string(out, array.as_string::<i32>().value(row)),
        Kind::List(item) => {
            let items = array.as_list::<i32>().value(row);
            write_joined(out, ['[', ']'], items.len(), |out, at| write_json(out, item, &items, at));
        }
        Kind::Map(value) => {
            let entries = array.as_map().value(row);
            write_joined(out, ['{', '}'], entries.len(), |out, at| {
                write_json(out, &Kind::String, entries.column(0), at);
                out.push(':');
                write_json(out, value, entries.column(1), at);
            });
        }
        Kind::Struct(columns) => write_json_object(out, columns, array.as_struct().columns(), row),
        _ => {
            out.push('"');
            write_text(out, kind, array, row);
            out.push('"');
        }
    }
}

pub fn write_json_object(out: &mut String, columns: &[Column], arrays: &[arrow::array::ArrayRef], row: usize) {
    write_joined(out, ['{', '}'], columns.len(), |out, at| {
        write_json_string(out, &columns[at].name);
        out.push(':');
        write_json(out, &columns[at].kind, &arrays[at], row);
    });
}

fn write_joined(out: &mut String, brackets: [char; 2], count: usize, mut write: impl FnMut(&mut String, usize)) {
    out.push(brackets[0]);
    for at in 0..count {
        if at > 0 {
            out.push(',');
        }
        write(out, at);
    }
    out.push(brackets[1]);
}

fn write_json_string(out: &mut String, text: &str) {
    if text.bytes().any(|byte| byte < 0x20 || byte == b'"' || byte == b'\\') {
        return out.push_str(&serde_json::Value::from(text).to_string());
    }
    out.push('"');
    out.push_str(text);
    out.push('"');
}
