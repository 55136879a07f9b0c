//! What a schema says of a field beside its type: whether the field may be null, its default, and what its values lack.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;
use varved_core::schema::Loss;

#[derive(Debug, Clone, Default)]
pub(crate) struct Definition {
    pub is_required: bool,
    /// Whether the field is a date, a time or an interval, even if it is stored as a plain number.
    pub is_temporal: bool,
    /// The default as Connect's JSON spells it. Never null.
    pub default: Option<Value>,
    pub loss: Option<Loss>,
}

impl Definition {
    pub fn in_connect(field: &Value) -> Self {
        Self {
            is_required: field["optional"] == false,
            is_temporal: names_a_time(&field["name"]),
            default: Some(&field["default"]).filter(|default| !default.is_null()).cloned(),
            loss: loss_of(&field["name"], &field["parameters"]),
        }
    }

    pub fn in_avro(field: &Value) -> Self {
        let branches = field["type"].as_array().map_or(std::slice::from_ref(&field["type"]), Vec::as_slice);
        let field_type = branches.iter().find(|branch| **branch != "null").unwrap_or(&Value::Null);
        let mut default = field["default"].clone();
        let is_bytes = [field_type, &field_type["type"]].into_iter().any(|name| name == "bytes" || name == "fixed");
        // The one struct with bytes that can have a default is a decimal of variable scale.
        let bytes = if is_bytes { Some(&mut default) } else { default.get_mut("value") };
        if let Some(Value::String(text)) = bytes {
            // Avro spells each byte as the character of that number.
            *text = BASE64.encode(text.chars().map(|letter| letter as u8).collect::<Vec<u8>>());
        }
        Self {
            is_required: branches.iter().all(|branch| branch != "null"),
            is_temporal: names_a_time(&field_type["connect.name"]),
            default: Some(default).filter(|default| !default.is_null()),
            loss: loss_of(&field_type["connect.name"], &field_type["connect.parameters"]),
        }
    }
}

fn names_a_time(name: &Value) -> bool {
    name.as_str().is_some_and(|name| name.starts_with("io.debezium.time."))
}

fn loss_of(name: &Value, parameters: &Value) -> Option<Loss> {
    if !parameters["masked"].is_null() || !parameters["truncateLength"].is_null() {
        return Some(Loss::Masked);
    }
    // Debezium uses Connect's own types only under `time.precision.mode=connect`.
    let has_milliseconds =
        name == "org.apache.kafka.connect.data.Time" || name == "org.apache.kafka.connect.data.Timestamp";
    has_milliseconds.then_some(Loss::Microseconds)
}
