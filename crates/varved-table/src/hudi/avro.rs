//! The Avro schema of a table.

use serde_json::{Value, json};
use varved_core::schema::{Column, Kind, decimal};

/// The schema of rows with these columns, under the names that Spark would give it.
pub fn schema(table: &str, columns: &[Column]) -> String {
    let table = varved_core::schema::stored_name(table);
    record(&format!("hoodie.{table}"), &format!("{table}_record"), columns).to_string()
}

fn record(namespace: &str, name: &str, columns: &[Column]) -> Value {
    let inner = format!("{namespace}.{name}");
    let field = |column: &Column| {
        let field_type = nullable(&column.kind, &inner, &column.name);
        json!({"name": column.name, "type": field_type, "default": null})
    };
    let fields: Vec<Value> = columns.iter().map(field).collect();
    json!({"type": "record", "name": name, "namespace": namespace, "fields": fields})
}

fn nullable(kind: &Kind, namespace: &str, name: &str) -> Value {
    let avro_type = match kind {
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
    json!(["null", avro_type])
}
