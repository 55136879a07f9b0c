//! How a table spells the keys and values that a user gives: in either case of a UUID, and as hashes.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, StringArray};
use aws_lc_rs::hmac;
use regex::{Captures, Regex};
use varved_cdc::keyed_hashes;
use varved_core::config::Secret;
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, Kind, Schema};
use varved_table::rows::KeySet;
use varved_table::table::state::TableState;

use crate::{Error, Result};

static UUID: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new("[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}").ok());

/// The record keys under which the table may store a key. A UUID is the same in either case, but its text is not.
pub fn spellings(key: &str, state: &TableState, hash_key: Option<&Secret>) -> Result<Vec<String>> {
    let mut cases = BTreeSet::from([key.to_string()]);
    for in_case in [str::to_lowercase, str::to_uppercase] {
        let convert = |found: &Captures<'_>| in_case(&found[0]);
        cases.extend(UUID.as_ref().map(|uuid| uuid.replace_all(key, convert).into_owned()));
    }
    stored_keys(&Vec::from_iter(cases), state, hash_key)
}

/// Spells the keys as the table stores them. A value that looks like a hash may be one, or may be the source's own
/// value, so both forms are returned.
fn stored_keys(keys: &[String], state: &TableState, configured: Option<&Secret>) -> Result<Vec<String>> {
    let schema = &state.schema;
    let is_hashed: Vec<bool> = schema.key.iter().map(|name| state.settings.hashes(name)).collect();
    if !is_hashed.contains(&true) {
        return Ok(keys.to_vec());
    }
    // Parsing refuses a malformed key.
    KeySet::parse(keys, schema)?;
    let codec = KeyCodec::new(schema)?;
    let hash_key = match configured {
        None => state.settings.hash_key(None).ok().flatten(),
        given => state.settings.hash_key(given)?,
    };

    let mut stored = Vec::new();
    for key in keys {
        let values: Vec<Option<String>> =
            codec.values(key).unwrap_or_default().into_iter().map(|value| value.map(String::from)).collect();
        let is_stored_form =
            values.iter().zip(&is_hashed).all(|(value, &is_hashed)| !is_hashed || value.as_deref().is_none_or(is_hash));
        if is_stored_form {
            stored.push(key.clone());
        }
        match &hash_key {
            Some(hash_key) => stored.push(hashed_key(&values, &is_hashed, schema, hash_key)?),
            None if is_stored_form => {}
            None => {
                return Err(Error::config(
                    "the table stores its key as a hash; give --config with its `hash_key`, or give the key as `read` shows it",
                ));
            }
        }
    }
    Ok(stored)
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Spells a condition's value as the table stores it in a column. For a hashed one, it may be the source's or the hash.
pub fn stored_literal(
    state: &TableState,
    configured: Option<&Secret>,
    column: &Column,
    literal: String,
) -> Result<String> {
    if !state.settings.hashes(&column.name) || is_hash(&literal) {
        return Ok(literal);
    }
    let Some(hash_key) = state.settings.hash_key(configured)? else { return Ok(literal) };
    let hashes = keyed_hashes(&hash_key, &Kind::String, &StringArray::from(vec![literal]));
    Ok(hashes.as_string::<i32>().value(0).into())
}

/// Makes the record key of these values, after hashing those of the hashed columns.
fn hashed_key(values: &[Option<String>], is_hashed: &[bool], schema: &Schema, hash_key: &hmac::Key) -> Result<String> {
    let columns = schema.key.iter().map(|name| Column::new(name, Kind::String)).collect();
    let as_texts = Schema { columns, ..schema.clone() };
    let array = |(value, &is_hashed): (&Option<String>, &bool)| {
        let text = StringArray::from(vec![value.as_deref()]);
        if is_hashed { keyed_hashes(hash_key, &Kind::String, &text) } else { Arc::new(text) as ArrayRef }
    };
    let arrays: Vec<ArrayRef> = values.iter().zip(is_hashed).map(array).collect();
    Ok(KeyCodec::new(&as_texts)?.record_keys(&arrays, 1).value(0).into())
}
