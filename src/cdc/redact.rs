//! Keeps excluded and hashed columns out of dead letters.
//!
//! Only what is known to be safe is kept. A message that is not JSON in a known layout could hold the columns anywhere,
//! so its letter has nothing but its coordinates.

use super::framing::{members, unwrap};
use super::shape::is_envelope;
use crate::config::Settings;
use crate::schema::stored_name;
use crate::table::DeadLetter;

pub fn redact(settings: &Settings, letter: DeadLetter) -> DeadLetter {
    if settings.exclude.is_empty() && settings.hash.is_empty() {
        return letter;
    }
    let is_private = |name: &str| {
        settings.exclude.iter().chain(&settings.hash).any(|private| private.eq_ignore_ascii_case(&stored_name(name)))
    };
    let clean = |bytes: &Option<Vec<u8>>| {
        bytes.as_deref().map_or(Some(None), |bytes| message(bytes, &is_private).map(|text| Some(text.into_bytes())))
    };
    let (key, payload) = clean(&letter.key).zip(clean(&letter.payload)).unwrap_or_default();
    // A key change's headers hold keys.
    DeadLetter { redacted: true, key, payload, headers: Vec::new(), ..letter }
}

fn message(bytes: &[u8], is_private: &dyn Fn(&str) -> bool) -> Option<String> {
    let outer = members(bytes).ok()?;
    if let Some((schema, payload)) = unwrap(&outer) {
        return Some(format!("{{\"schema\":{schema},\"payload\":{}}}", message(payload.as_bytes(), is_private)?));
    }
    if !is_envelope(|wanted| outer.iter().any(|(name, _)| name == wanted)) {
        return row(bytes, is_private);
    }
    let member = |(name, value): &(String, &str)| {
        let kept = match name.as_str() {
            _ if *value == "null" => value.to_string(),
            "before" | "after" => row(value.as_bytes(), is_private)?,
            // MySQL can send the statement's text.
            "source" => row(value.as_bytes(), &|name| name == "query" || is_private(name))?,
            "op" | "ts_ms" | "ts_us" | "ts_ns" if !value.starts_with(['{', '[']) => value.to_string(),
            _ => "null".into(),
        };
        Some((name.clone(), kept))
    };
    Some(object(outer.iter().map(member).collect::<Option<_>>()?))
}

/// A private column becomes null, and so does any nested value that mentions one.
fn row(bytes: &[u8], is_private: &dyn Fn(&str) -> bool) -> Option<String> {
    let mentions_one = |value: &str| value.starts_with(['{', '[']) && value.split('"').any(is_private);
    let member = |(name, value): (String, &str)| {
        let kept = if is_private(&name) || mentions_one(value) { "null" } else { value };
        (name, kept.to_string())
    };
    Some(object(members(bytes).ok()?.into_iter().map(member).collect()))
}

fn object(members: Vec<(String, String)>) -> String {
    let members: Vec<String> =
        members.into_iter().map(|(name, value)| format!("{}:{value}", serde_json::Value::from(name))).collect();
    format!("{{{}}}", members.join(","))
}
