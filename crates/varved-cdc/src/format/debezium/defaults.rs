//! What a field's default means for the rows that were written before its column was added.

use serde_json::Value;
use varved_core::schema::text::write_text;
use varved_core::schema::{Column, Fill, Kind, SourceColumn, SourceShape, stored_name};

use super::adopted;
use super::shape::ValueShape;
use crate::encoding::{ColumnBuilder, Field, Input, JsonInput, read_value};

/// For a default that a function makes, such as `now()`, Debezium sends this UUID or a zero time.
const ZERO_UUID: &str = "00000000-0000-0000-0000-000000000000";
/// The epoch is read in the connector's zone, so it may fall on the day before.
const EPOCH_DAYS: [&str; 2] = ["1970-01-01", "1969-12-31"];

/// The source's columns in a value's schema. `columns` are those that are decoded, and `hashed` indexes them.
pub(crate) fn sent_in(value: &ValueShape, columns: &[Column], hashed: &[usize]) -> SourceShape {
    let source = value.envelope.as_ref().and_then(|envelope| envelope.node.field("source"));
    let source_has = |name: &str| source.is_some_and(|source| source.node.field(name).is_some());
    let is_from_binlog = source_has("server_id");
    let mut sent = Vec::new();
    for (field, target) in value.row.fields().iter().zip(&value.for_upsert) {
        let fill = match *target {
            None => Fill::Null,
            Some(target) => match fill_of(field, &columns[target].kind) {
                Fill::Value(_) if hashed.contains(&target) => Fill::Unknown,
                Fill::Value(text) if is_from_binlog && may_be_misread(&text, &columns[target].kind) => Fill::Unknown,
                fill => fill,
            },
        };
        let stored_as = target.map(|target| columns[target].name.clone());
        let scale = target.and_then(|target| match columns[target].kind {
            Kind::Decimal(_, scale) => Some(scale),
            _ => None,
        });
        let loss = field.definition.loss;
        let hashed_kind = target.filter(|target| hashed.contains(target)).map(|target| columns[target].kind.clone());
        let name = stored_name(&field.name);
        let unapplied_type = adopted::unapplied_type(&field.node);
        sent.push(SourceColumn { name, stored_as, fill, scale, converted_to: None, loss, hashed_kind, unapplied_type });
    }
    // PostgreSQL adds columns only at the end, and only its connector has the field `lsn`.
    let only_appends = source_has("lsn");
    SourceShape { columns: sent, only_appends, origin: value.origin }
}

/// What the rows from before a field was added hold in its column.
fn fill_of(field: &Field, kind: &Kind) -> Fill {
    let Some(default) = &field.definition.default else {
        return if field.definition.is_required { Fill::Unknown } else { Fill::Null };
    };
    let is_temporal = field.definition.is_temporal || kind.is_date_or_timestamp() || *kind == Kind::Time;
    match text_of(field, kind, default) {
        Some(text) if text != ZERO_UUID && !(is_temporal && is_zero_time(&text)) => Fill::Value(text),
        _ => Fill::Unknown,
    }
}

/// The connectors for MySQL and MariaDB take a default from the statement's text. They keep its escapes, its trailing
/// spaces and the digits of a hexadecimal literal.
fn may_be_misread(default: &str, kind: &Kind) -> bool {
    match kind {
        Kind::String => default.contains("''") || default.contains('\\') || default.ends_with(' '),
        Kind::Bytes => !default.is_empty(),
        _ => false,
    }
}

/// Whether a time is the epoch, midnight or an empty interval, in any spelling.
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
