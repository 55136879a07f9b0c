//! Flight's actions for a session's options, which JDBC sends for `catalog=…`. `arrow-flight` lacks their messages.
//!
//! There is one catalog with one schema, so the server needs no session to remember a choice.

use std::collections::BTreeMap;

use prost::Message;
use varved_core::{Error, Result};

use crate::query::{CATALOG, SCHEMA};

const OPTIONS: [(&str, &str); 2] = [("catalog", CATALOG), ("schema", SCHEMA)];

/// Values of `SetSessionOptionsResult.ErrorValue`.
const INVALID_NAME: i32 = 1;
const INVALID_VALUE: i32 = 2;
/// A value of `CloseSessionResult.Status`.
const CLOSED: i32 = 1;

/// `SetSessionOptionsRequest` and `GetSessionOptionsResult`.
#[derive(Clone, PartialEq, Message)]
struct Options {
    #[prost(btree_map = "string, message", tag = "1")]
    by_name: BTreeMap<String, OptionValue>,
}

/// `SessionOptionValue`. No option of ours has one of its other types.
#[derive(Clone, PartialEq, Message)]
struct OptionValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
}

/// `SetSessionOptionsResult`.
#[derive(Clone, PartialEq, Message)]
struct OptionErrors {
    #[prost(btree_map = "string, message", tag = "1")]
    by_name: BTreeMap<String, Code>,
}

/// `SetSessionOptionsResult.Error` and `CloseSessionResult`.
#[derive(Clone, PartialEq, Message)]
struct Code {
    #[prost(int32, tag = "1")]
    value: i32,
}

pub fn set_options(body: &[u8]) -> Result<Vec<u8>> {
    let asked = Options::decode(body).map_err(|_| Error::input("the action holds no options"))?;
    let mut errors = OptionErrors::default();
    for (name, value) in asked.by_name {
        let code = match OPTIONS.iter().find(|(known, _)| *known == name) {
            None => INVALID_NAME,
            // An option without a value goes back to its default.
            Some((_, only)) if value.text.is_none_or(|text| text.is_empty() || text == *only) => continue,
            Some(_) => INVALID_VALUE,
        };
        errors.by_name.insert(name, Code { value: code });
    }
    Ok(errors.encode_to_vec())
}

pub fn options() -> Vec<u8> {
    let by_name = OPTIONS.map(|(name, value)| (name.into(), OptionValue { text: Some(value.into()) })).into();
    Options { by_name }.encode_to_vec()
}

pub fn close() -> Vec<u8> {
    Code { value: CLOSED }.encode_to_vec()
}
