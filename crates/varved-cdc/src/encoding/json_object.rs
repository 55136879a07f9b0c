//! Takes a JSON object apart without a schema, for messages whose layout is not known yet.

use std::borrow::Cow;

use super::{Decoded, Input, JsonInput};

/// The members of a JSON object, each with its value as it is written.
pub(crate) fn members(bytes: &[u8]) -> Decoded<Vec<(String, &str)>> {
    let mut input = JsonInput::new(bytes)?;
    let mut found = Vec::new();
    input.entries(|input, name| {
        // A CloudEvent has its schema in `data`.
        let value = if matches!(name, "schema" | "data") { input.raw_schema() } else { input.raw_value() };
        found.push((name.to_string(), value?));
        Ok(())
    })?;
    input.finish()?;
    Ok(found)
}

/// The members of a JSON object, with both the name and the value of each as they are written.
pub(crate) fn raw_members(object: &str) -> Decoded<Vec<(&str, &str)>> {
    raw_members_like(object, &[])
}

/// The same, for an object that probably repeats some values of another, whose members are `known`.
pub(crate) fn raw_members_like<'a>(object: &'a str, known: &[(&str, &str)]) -> Decoded<Vec<(&'a str, &'a str)>> {
    const USUAL_MEMBERS: usize = 16;
    let mut input = JsonInput::of_text(object);
    let mut found = Vec::with_capacity(USUAL_MEMBERS);
    input.raw_entries(|input, name| {
        let repeated = known.get(found.len()).and_then(|(_, value)| input.known_object(value));
        let value = repeated.map_or_else(|| input.raw_value(), Ok)?;
        found.push((name, value));
        Ok(())
    })?;
    input.finish()?;
    Ok(found)
}

/// The items of a JSON array, as they are written.
pub(crate) fn raw_items(array: &str) -> Decoded<Vec<&str>> {
    let mut found = Vec::new();
    JsonInput::of_text(array).items(|input| input.raw_value().map(|item| found.push(item)))?;
    Ok(found)
}

/// What a JSON string spells. `None` for any other value.
#[inline]
pub(crate) fn unquoted(value: &str) -> Option<Cow<'_, str>> {
    let inside = value.strip_prefix('"')?.strip_suffix('"')?;
    if inside.contains('\\') { serde_json::from_str(value).ok().map(Cow::Owned) } else { Some(inside.into()) }
}

/// The schema and the payload, if these members are Connect's wrapping.
pub(crate) fn schema_and_payload<'a>(members: &[(String, &'a str)]) -> Option<(&'a str, &'a str)> {
    let schema = member(members, "schema")
        .filter(|schema| members.len() == 2 && (schema.starts_with('{') || *schema == "null"))?;
    Some((schema, member(members, "payload")?))
}

/// The value of one of an object's [`members`].
pub(crate) fn member<'a>(members: &[(String, &'a str)], wanted: &str) -> Option<&'a str> {
    members.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
}
