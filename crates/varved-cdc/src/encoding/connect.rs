//! The types of JSON messages: from the schema that Kafka Connect puts in each, or from the `columns` setting.

use serde_json::Value;
use varved_core::config::Decimals;
use varved_core::schema::Kind;
use varved_core::schema::sql::{Declared, DeclaredType};

use super::{DecodeError, Decoded, Definition, Field, JsonInput, Logical, Node, Wire};
use crate::format::debezium::logical::logical_type;

pub(crate) fn parse(schema: &str) -> Decoded<Node> {
    node(&JsonInput::schema(schema)?).map_err(|error| error.within("its schema is no Connect schema"))
}

fn node(schema: &Value) -> Decoded<Node> {
    let inner = |name: &str| node(&schema[name]);
    let wire = match schema["type"].as_str().unwrap_or_default() {
        "boolean" => Wire::Boolean,
        "int8" | "int16" | "int32" => Wire::Int,
        "int64" => Wire::Long,
        "float" | "float32" => Wire::Float,
        "double" | "float64" => Wire::Double,
        "string" => Wire::Text,
        "bytes" => Wire::Bytes,
        "array" => Wire::Array(Box::new(inner("items")?)),
        "map" if schema["keys"]["type"] == "string" => Wire::Map(Box::new(inner("values")?)),
        "map" => {
            let pair = Wire::Pair(vec![Field::new("key", inner("keys")?), Field::new("value", inner("values")?)]);
            Wire::Array(Box::new(Node::plain(pair)))
        }
        "struct" => {
            let field = |field: &Value| {
                let name = field["field"].as_str().ok_or_else(|| DecodeError::new("a field has no name"))?;
                let node = node(field).map_err(|error| error.within(format!("`{name}`")))?;
                let default = field.get("default").map(Value::to_string);
                Ok(Field { default, definition: Definition::in_connect(field), ..Field::new(name, node) })
            };
            Wire::Struct(schema["fields"].as_array().into_iter().flatten().map(field).collect::<Decoded<_>>()?)
        }
        _ => return Err(DecodeError::new("a type is unknown")),
    };
    let logical = logical_type(schema["name"].as_str().unwrap_or_default(), &schema["parameters"], &wire)?;
    Ok(Node { logical, ..Node::plain(wire) })
}

/// The type of a row with the columns that `columns` declares.
pub(crate) fn declared_row(columns: &[Declared], decimals: Option<Decimals>) -> Node {
    let fields = columns.iter().map(|column| Field::new(&column.name, declared(&column.of, decimals)));
    Node::plain(Wire::Struct(fields.collect()))
}

fn declared(of: &DeclaredType, decimals: Option<Decimals>) -> Node {
    match of {
        DeclaredType::List(item) => Node::plain(Wire::Array(Box::new(declared(item, decimals)))),
        DeclaredType::Map(value) => Node::plain(Wire::Map(Box::new(declared(value, decimals)))),
        DeclaredType::Struct(fields) => declared_row(fields, decimals),
        DeclaredType::Millis(kind) => {
            Node { logical: Logical::Temporal(kind.clone(), 1000), ..Node::plain(Wire::Untyped) }
        }
        DeclaredType::Plain(kind) => {
            let logical = match kind {
                Kind::Bytes => return Node::plain(Wire::Bytes),
                Kind::Date | Kind::Time | Kind::Timestamp | Kind::TimestampTz => Logical::Temporal(kind.clone(), 1),
                Kind::Decimal(precision, scale) => {
                    Logical::Decimal { precision: *precision, scale: (*scale).into(), spelled: decimals }
                }
                _ => Logical::Declared(kind.clone()),
            };
            Node { logical, ..Node::plain(Wire::Untyped) }
        }
    }
}
