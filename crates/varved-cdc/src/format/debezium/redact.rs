//! Keeps withheld and hashed columns out of dead letters.
//!
//! Only what is known to be safe is kept. A message that is not JSON in a known layout could hold the columns anywhere,
//! so its letter has nothing but its coordinates. A letter whose key is private is stripped too, since no erasure
//! could find it.
//!
//! A letter lists the fields that it has lost. It can be replayed only if the table would not have stored them.

use std::collections::BTreeSet;

use serde_json::Value;
use varved_core::DeadLetter;
use varved_core::config::{Format, Settings, is_near_miss};
use varved_core::schema::stored_name;

use super::mongodb::{ID_COLUMN, OWN_ID_COLUMN};
use super::shape::is_envelope;
use crate::encoding::json_object::{members, schema_and_payload};
use crate::records::{NEW_KEY_HEADER, OLD_KEY_HEADER};

/// The letter without the values of private columns. Redacting it again changes nothing, unless more
/// columns have become private.
pub fn redact(settings: &Settings, letter: DeadLetter) -> DeadLetter {
    let has_dropped_columns = settings.renamed.values().any(Option::is_none);
    let has_no_bytes = letter.redacted && letter.key.is_none() && letter.payload.is_none();
    if has_no_bytes || (!settings.has_private_columns() && !has_dropped_columns) {
        return letter;
    }
    let nulled = nulled_in(&letter).into_iter().collect();
    let is_known_layout = !settings.format.is_some_and(Format::is_binlog);
    let redacted =
        Redactor { settings, key: key_columns(settings, &letter), nulled }.letter(&letter).filter(|_| is_known_layout);
    match redacted {
        Some(redacted) if settings.has_private_columns() || redacted.nulled != Some(Vec::new()) => redacted,
        None if settings.has_private_columns() => letter.without_bytes(),
        // A column that was only dropped is not worth the loss of a whole record.
        _ => letter,
    }
}

/// Whether the letter has every value of its record that the table would store.
pub fn is_replayable(settings: &Settings, letter: &DeadLetter) -> bool {
    let has_bytes = letter.payload.is_some() || letter.nulled.is_some();
    let key = key_columns(settings, letter);
    let is_unstored = |name: String| is_left_out(settings, &name) || settings.withholds(&name, &key);
    !letter.redacted || (has_bytes && nulled_in(letter).iter().map(|name| stored_name(name)).all(is_unstored))
}

/// The columns of a letter's key, which `include` need not name.
fn key_columns(settings: &Settings, letter: &DeadLetter) -> Vec<String> {
    if !settings.key.is_empty() {
        return settings.key.clone();
    }
    let outer = letter.key.as_deref().and_then(|key| members(key).ok()).unwrap_or_default();
    let inner = schema_and_payload(&outer).and_then(|(_, payload)| members(payload.as_bytes()).ok());
    inner.as_ref().unwrap_or(&outer).iter().map(|(name, _)| stored_name(name)).collect()
}

/// Whether `exclude` or `alter --drop` has named a column of the source.
fn is_left_out(settings: &Settings, column: &str) -> bool {
    settings.excludes(column) || settings.column_for(column).is_none()
}

/// The fields that a letter has lost. If it is redacted and does not list them, any null in its row may be one.
fn nulled_in(letter: &DeadLetter) -> Vec<String> {
    if let Some(nulled) = &letter.nulled {
        return nulled.clone();
    }
    let payload = letter.payload.as_deref().filter(|_| letter.redacted);
    let Some(message) = payload.and_then(|bytes| serde_json::from_slice::<Value>(bytes).ok()) else {
        return Vec::new();
    };
    let value = message.get("schema").and(message.get("payload")).unwrap_or(&message);
    let row = value.get("op").and(value.get("after")).unwrap_or(value);
    row.as_object().into_iter().flatten().filter(|(_, value)| value.is_null()).map(|(name, _)| name.clone()).collect()
}

struct Redactor<'a> {
    settings: &'a Settings,
    key: Vec<String>,
    /// The fields whose values have been replaced by null.
    nulled: BTreeSet<String>,
}

impl Redactor<'_> {
    /// `None` if no part of the letter's bytes is known to be safe.
    fn letter(mut self, letter: &DeadLetter) -> Option<DeadLetter> {
        let is_key_hashed = self.settings.key.iter().any(|name| self.settings.hashes(name));
        if is_key_hashed || letter.key.as_deref().is_some_and(|key| !self.is_safe_key(key)) {
            return None;
        }
        let mut headers = letter.headers.clone();
        headers
            .retain(|(name, key)| [NEW_KEY_HEADER, OLD_KEY_HEADER].contains(&name.as_str()) && self.is_safe_key(key));
        let payload = match &letter.payload {
            Some(payload) => Some(self.message(payload)?.into_bytes()),
            None => None,
        };
        let nulled = Some(self.nulled.into_iter().collect());
        Some(DeadLetter { redacted: true, payload, headers, nulled, ..letter.clone() })
    }

    fn is_private(&self, field: &str) -> bool {
        let name = stored_name(field);
        is_left_out(self.settings, &name) || self.settings.hashes(&name)
    }

    fn is_safe_key(&self, key: &[u8]) -> bool {
        let Ok(outer) = members(key) else { return false };
        match schema_and_payload(&outer) {
            Some((_, payload)) => self.is_safe_key(payload.as_bytes()),
            None => {
                let misspelled: Vec<&str> = self.absent_from(&outer, "hash");
                let is_private = |(name, value): &(String, &str)| {
                    self.settings.withholds(&stored_name(name), &self.key)
                        || self.may_be_private(name, value, &misspelled)
                };
                !outer.iter().any(is_private)
            }
        }
    }

    fn message(&mut self, bytes: &[u8]) -> Option<String> {
        let outer = members(bytes).ok()?;
        if let Some((schema, payload)) = schema_and_payload(&outer) {
            return Some(format!("{{\"schema\":{schema},\"payload\":{}}}", self.message(payload.as_bytes())?));
        }
        // A CloudEvent has the row inside its `data`, and the statement's text in an attribute.
        if outer.iter().any(|(name, _)| name == "iodebeziumop") {
            return None;
        }
        if !is_envelope(|wanted| outer.iter().any(|(name, _)| name == wanted)) {
            return self.row(bytes);
        }
        let mut kept = Vec::new();
        for (name, value) in outer {
            let value = match name.as_str() {
                _ if value == "null" => value.to_string(),
                "before" | "after" => self.row(value.as_bytes())?,
                "source" => self.source(value.as_bytes())?,
                "op" | "ts_ms" | "ts_us" | "ts_ns" if !value.starts_with(['{', '[']) => value.to_string(),
                "transaction" => "null".into(),
                // A plain row may have columns called `op` and `after`, and then this is one of its values.
                _ => {
                    self.nulled.insert(name.clone());
                    "null".into()
                }
            };
            kept.push((name, value));
        }
        Some(object(kept))
    }

    fn row(&mut self, bytes: &[u8]) -> Option<String> {
        let fields = members(bytes).ok()?;
        let misspelled = [self.absent_from(&fields, "exclude"), self.absent_from(&fields, "hash")].concat();
        // The fields that the flattening transform adds start with two underscores, and say what the record does.
        let is_withheld =
            |name: &str| !name.starts_with("__") && self.settings.withholds(&stored_name(name), &self.key);
        // The field `id` of a flattened MongoDB document is private under the name of its column.
        let may_be_document = self.settings.key.is_empty() && fields.iter().any(|(name, _)| name == "_id");
        let has_private_id = may_be_document && (is_withheld(OWN_ID_COLUMN) || self.is_private(OWN_ID_COLUMN));
        let is_withheld = |name: &str| is_withheld(name) || (has_private_id && name == ID_COLUMN);
        let is_lost: Vec<bool> = fields
            .iter()
            .map(|(name, value)| {
                *value != "null" && (is_withheld(name) || self.may_be_private(name, value, &misspelled))
            })
            .collect();
        let mut kept = Vec::new();
        for ((name, value), is_lost) in fields.into_iter().zip(is_lost) {
            if is_lost {
                self.nulled.insert(name.clone());
                kept.push((name, "null".into()));
            } else {
                kept.push((name, value.into()));
            }
        }
        Some(object(kept))
    }

    /// An envelope's `source` says where the change stood, but MySQL can add the statement's text.
    fn source(&self, bytes: &[u8]) -> Option<String> {
        let member = |(name, value): (String, &str)| {
            let kept = if name == "query" || self.may_be_private(&name, value, &[]) { "null" } else { value };
            (name, kept.to_string())
        };
        Some(object(members(bytes).ok()?.into_iter().map(member).collect()))
    }

    /// The names in `exclude` or in `hash` that none of these fields has. Each may be a misspelling of one.
    fn absent_from(&self, fields: &[(String, &str)], setting: &str) -> Vec<&str> {
        let is_absent =
            |name: &str| fields.iter().all(|(field, _)| !self.settings.is_same_column(name, &stored_name(field)));
        self.settings
            .private_names()
            .filter(|(of, name)| *of == setting && is_absent(name))
            .map(|(_, name)| name)
            .collect()
    }

    fn may_be_private(&self, field: &str, value: &str, misspelled: &[&str]) -> bool {
        // In a layout that we do not know, an object at any depth may be the row, or describe one of its columns.
        let may_hold_objects = value.starts_with(['{', '[']) && value.contains('{');
        self.is_private(field)
            || misspelled.iter().any(|name| is_near_miss(name, &stored_name(field)))
            || (may_hold_objects
                && serde_json::from_str(value).ok().is_none_or(|value| self.mentions_private_column(&value)))
    }

    fn mentions_private_column(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.is_private(text),
            Value::Array(items) => items.iter().any(|item| self.mentions_private_column(item)),
            Value::Object(fields) => {
                fields.iter().any(|(name, value)| self.is_private(name) || self.mentions_private_column(value))
            }
            _ => false,
        }
    }
}

fn object(members: Vec<(String, String)>) -> String {
    let members: Vec<String> =
        members.into_iter().map(|(name, value)| format!("{}:{value}", Value::from(name))).collect();
    format!("{{{}}}", members.join(","))
}
