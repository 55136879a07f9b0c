//! What a field's default means for the rows that were written before its column was added.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;
use varved_core::schema::text::write_text;
use varved_core::schema::{Column, Fill, Kind, Sent, SentColumn, stored_name};

use crate::encoding::column::ColumnBuilder;
use crate::encoding::value::read_value;
use crate::encoding::{Field, Input, JsonInput};
use crate::format::debezium::shape::ValueShape;

/// For a default that a function makes, such as `now()`, Debezium sends one of these or a zero time. The epoch is read
/// in the connector's zone, so it may fall on the day before.
const ZERO_UUID: &str = "00000000-0000-0000-0000-000000000000";
const EPOCH_DAYS: [&str; 2] = ["1970-01-01", "1969-12-31"];

/// What a schema says of a field, beside its type.
#[derive(Debug, Clone, Default)]
pub struct Definition {
    is_required: bool,
    /// Whether it is a date, a time or an interval, even if it is stored as a plain number.
    is_temporal: bool,
    /// As Connect's JSON spells it. Never null.
    default: Option<Value>,
}

impl Definition {
    pub fn in_connect(field: &Value) -> Self {
        Self {
            is_required: field["optional"] == false,
            is_temporal: names_a_time(&field["name"]),
            default: Some(&field["default"]).filter(|default| !default.is_null()).cloned(),
        }
    }

    pub fn in_avro(field: &Value) -> Self {
        let branches = field["type"].as_array().map_or(std::slice::from_ref(&field["type"]), Vec::as_slice);
        let of = branches.iter().find(|branch| **branch != "null").unwrap_or(&Value::Null);
        let mut default = field["default"].clone();
        let is_bytes = [of, &of["type"]].into_iter().any(|name| name == "bytes" || name == "fixed");
        // The one struct with bytes that can have a default is a decimal of variable scale.
        let bytes = if is_bytes { Some(&mut default) } else { default.get_mut("value") };
        if let Some(Value::String(text)) = bytes {
            // Avro spells each byte as the character of that number.
            *text = BASE64.encode(text.chars().map(|letter| letter as u8).collect::<Vec<u8>>());
        }
        Self {
            is_required: branches.iter().all(|branch| branch != "null"),
            is_temporal: names_a_time(&of["connect.name"]),
            default: Some(default).filter(|default| !default.is_null()),
        }
    }
}

fn names_a_time(name: &Value) -> bool {
    name.as_str().is_some_and(|name| name.starts_with("io.debezium.time."))
}

/// The source's columns in a value's schema. `columns` are those that are decoded, and `hashed` some places among them.
pub fn sent_in(value: &ValueShape, columns: &[Column], hashed: &[usize]) -> Sent {
    let mut sent = Vec::new();
    for (field, target) in value.row.fields().iter().zip(&value.for_upsert) {
        let fill = match *target {
            None => Fill::Null,
            Some(target) => match fill_of(field, &columns[target].kind) {
                Fill::Value(_) if hashed.contains(&target) => Fill::Unknown,
                fill => fill,
            },
        };
        let stored_as = target.map(|target| columns[target].name.clone());
        sent.push(SentColumn { name: stored_name(&field.name), stored_as, fill });
    }
    let source = value.envelope.as_ref().and_then(|envelope| envelope.node.field("source"));
    // Only PostgreSQL's connector has this field.
    let only_appends = source.is_some_and(|source| source.node.field("lsn").is_some());
    Sent { columns: sent, only_appends }
}

fn fill_of(field: &Field, kind: &Kind) -> Fill {
    let Some(default) = &field.definition.default else {
        return if field.definition.is_required { Fill::Unknown } else { Fill::Null };
    };
    let is_temporal = field.definition.is_temporal || kind.is_moment() || *kind == Kind::Time;
    match text_of(field, kind, default) {
        Some(text) if text != ZERO_UUID && !(is_temporal && is_zero_time(&text)) => Fill::Value(text),
        _ => Fill::Unknown,
    }
}

/// Whether it is the epoch, midnight or an empty interval, in any spelling.
fn is_zero_time(text: &str) -> bool {
    EPOCH_DAYS.iter().any(|day| text.starts_with(day)) || !text.contains(|digit| matches!(digit, '1'..='9'))
}

/// Decodes a default as if a row held it.
fn text_of(field: &Field, kind: &Kind, default: &Value) -> Option<String> {
    let json = default.to_string();
    let mut input = JsonInput::new(json.as_bytes()).ok()?;
    let mut builder = ColumnBuilder::new(kind, 1);
    read_value(&mut input, &field.node, &mut builder).and(input.finish()).ok()?;
    let mut text = String::new();
    write_text(&mut text, kind, &builder.finish(&kind.arrow()).ok()?, 0);
    Some(text)
}
