//! Avro's primitive encodings, and the Avro schema of a table.

use serde_json::{Value, json};

use crate::schema::{Column, Kind, decimal};

pub fn write_long(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

pub fn write_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    write_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// Takes a number off the front of the input.
#[inline]
pub fn read_long(input: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0u64;
    for (at, &byte) in input.iter().enumerate().take(10) {
        zigzag |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            *input = &input[at + 1..];
            return (at < 9 || byte < 2).then_some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}

/// Takes a length, and that many bytes, off the front of the input.
#[inline]
pub fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(read_long(input)?).ok()?;
    input.split_off(..length)
}

/// The schema of rows with these columns, under the names that Spark would give it.
pub fn schema(table: &str, columns: &[Column]) -> String {
    let table = crate::schema::stored_name(table);
    record(&format!("hoodie.{table}"), &format!("{table}_record"), columns).to_string()
}

fn record(namespace: &str, name: &str, columns: &[Column]) -> Value {
    let inner = format!("{namespace}.{name}");
    let field = |column: &Column| json!({"name": column.name, "type": nullable(&column.kind, &inner, &column.name), "default": null});
    json!({"type": "record", "name": name, "namespace": namespace, "fields": columns.iter().map(field).collect::<Vec<_>>()})
}

fn nullable(kind: &Kind, namespace: &str, name: &str) -> Value {
    let of = match kind {
        Kind::Boolean => json!("boolean"),
        Kind::Int => json!("int"),
        Kind::Long | Kind::Time => json!("long"),
        Kind::Float => json!("float"),
        Kind::Double => json!("double"),
        Kind::String => json!("string"),
        Kind::Bytes => json!("bytes"),
        Kind::Date => json!({"type": "int", "logicalType": "date"}),
        Kind::Timestamp | Kind::TimestampTz => json!({"type": "long", "logicalType": "timestamp-micros"}),
        // Hudi 1.0 fails on any other name or size.
        Kind::Decimal(precision, scale) => json!({
            "type": "fixed", "name": "fixed", "namespace": format!("{namespace}.{name}"),
            "size": decimal::size_in_bytes(*precision), "logicalType": "decimal", "precision": precision, "scale": scale,
        }),
        Kind::List(item) => json!({"type": "array", "items": nullable(item, namespace, name)}),
        Kind::Map(value) => json!({"type": "map", "values": nullable(value, namespace, name)}),
        Kind::Struct(columns) => record(namespace, name, columns),
    };
    json!(["null", of])
}
