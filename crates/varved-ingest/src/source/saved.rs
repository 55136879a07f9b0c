//! Parses one saved Kafka record: a line of `kcat -J`, with `key_base64` and `payload_base64` for binary data.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde_json::Value;
use serde_json::error::Category;
use varved_cdc::{Headers, Record, is_wanted_header};
use varved_core::{Error, Result};

#[derive(Debug, Clone)]
pub struct SavedRecord {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Headers,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    topic: Value,
    partition: Value,
    offset: Value,
    ts: Value,
    key: Body,
    payload: Body,
    key_base64: Option<String>,
    payload_base64: Body,
    headers: Value,
}

/// A key or a payload. A null payload is a tombstone, so it differs from an absent one, which must not delete a row.
#[derive(Default)]
enum Body {
    #[default]
    Absent,
    Null,
    Bytes(Vec<u8>),
}

impl SavedRecord {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let line: Line = serde_json::from_slice(line).map_err(explain)?;
        let Value::String(topic) = line.topic else { return Err(no_record("it needs a `topic`")) };
        let partition = line.partition.as_u64().and_then(|number| i32::try_from(number).ok());
        let offset = line.offset.as_i64().filter(|number| (0..i64::MAX).contains(number));
        let (partition, offset) =
            partition.zip(offset).ok_or_else(|| no_record("its `partition` and `offset` must count from 0"))?;
        let decode = |name: &str, text: &[u8]| {
            BASE64.decode(text).map_err(|_| Error::input(format!("its `{name}` is not base64")))
        };
        let key = match (line.key_base64, line.key) {
            (Some(text), _) => Some(decode("key_base64", text.as_bytes())?),
            (None, Body::Bytes(bytes)) => Some(bytes),
            (None, _) => None,
        };
        let value = match (line.payload_base64, line.payload) {
            (Body::Bytes(text), _) => Some(decode("payload_base64", &text)?),
            (_, Body::Bytes(bytes)) => Some(bytes),
            (Body::Absent, Body::Absent) => return Err(Error::input("it has no `payload`; a tombstone's is null")),
            _ => None,
        };
        let headers = headers(&line.headers, key.is_some())
            .ok_or_else(|| Error::input("its `headers` are no list of names and values"))?;
        let timestamp_ms = line.ts.as_i64().filter(|&ms| ms > 0);
        Ok(Self { topic, partition, offset, timestamp_ms, key, value, headers })
    }

    pub fn as_record(&self) -> Record<'_> {
        Record {
            partition: self.partition,
            offset: self.offset,
            timestamp_ms: self.timestamp_ms,
            key: self.key.as_deref(),
            value: self.value.as_deref(),
            headers: &self.headers,
            is_marker: false,
        }
    }
}

fn no_record(cause: &str) -> Error {
    Error::input(format!("it is no record in the shape of `kcat -J`: {cause}"))
}

/// serde's own message may quote a private value, and always says "line 1".
fn explain(error: serde_json::Error) -> Error {
    let cause = match error.classify() {
        Category::Data => "expected an object whose key and payload are each a string or null",
        Category::Eof => "the JSON is cut off by EOF",
        Category::Syntax | Category::Io => "the JSON is not valid",
    };
    no_record(&format!("{cause} at column {}", error.column()))
}

/// Reads the headers that varved uses. kcat writes a list of name, value, name, value. Its older versions write an
/// object.
fn headers(saved: &Value, has_key: bool) -> Option<Headers> {
    let pairs: Vec<(&str, &Value)> = match saved {
        Value::Null => Vec::new(),
        Value::Array(items) => {
            items.chunks(2).map(|pair| Some((pair[0].as_str()?, pair.get(1)?))).collect::<Option<_>>()?
        }
        Value::Object(members) => members.iter().map(|(name, value)| (name.as_str(), value)).collect(),
        _ => return None,
    };
    let mut headers = Headers::default();
    for (name, value) in pairs {
        if is_wanted_header(name.as_bytes(), has_key) && !value.is_null() {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            headers.push((name.into(), text.into()));
        }
    }
    Some(headers)
}

impl<'a> Deserialize<'a> for Body {
    /// A string's bytes are taken as they are, valid UTF-8 or not: judging them is the decoder's job.
    fn deserialize<D: serde::Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_option(BodyVisitor)
    }
}

struct BodyVisitor;

impl<'a> serde::de::Visitor<'a> for BodyVisitor {
    type Value = Body;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string or null")
    }

    fn visit_none<E>(self) -> Result<Body, E> {
        Ok(Body::Null)
    }

    fn visit_some<D: serde::Deserializer<'a>>(self, from: D) -> Result<Body, D::Error> {
        from.deserialize_bytes(self)
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Body, E> {
        Ok(Body::Bytes(bytes.into()))
    }
}
