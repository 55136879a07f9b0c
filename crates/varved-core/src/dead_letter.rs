//! A record that could not be stored.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A refused record, and why. Later releases may add fields.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The record's topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
    /// What is wrong with it. This never quotes a value.
    pub reason: String,
    /// Whether excluded or hashed columns were taken out of the bytes, or the bytes dropped.
    pub redacted: bool,
    /// Its key.
    #[serde(rename = "key_base64", with = "base64_bytes")]
    pub key: Option<Vec<u8>>,
    /// Its value.
    #[serde(rename = "payload_base64", with = "base64_bytes")]
    pub payload: Option<Vec<u8>>,
    /// The names and values of those headers that decoding reads.
    #[doc(hidden)]
    pub headers: Vec<(String, Vec<u8>)>,
    /// In a redacted letter that kept its bytes: the fields whose values were replaced by null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub nulled: Option<Vec<String>>,
    /// A hash of its Kafka key. When a later record of that key has a placeholder for an unchanged value, this shows
    /// that the stored row has missed a change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub key_fingerprint: Option<u64>,
    /// Its position in the source, if that could be read. A letter that the connector has sent again lies after the
    /// stored row in Kafka, and only this shows that the row is the newer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub position: Option<String>,
    /// Whether the record only lacks something that the source database can supply, such as a TOAST value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[doc(hidden)]
    pub is_incomplete: bool,
}

/// For varved's own crates.
#[doc(hidden)]
impl DeadLetter {
    /// Roughly the memory that the letter takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.reason.len()
            + [&self.key, &self.payload].into_iter().flatten().map(Vec::len).sum::<usize>()
    }

    /// The same letter with only its coordinates and its reason.
    pub fn without_bytes(self) -> Self {
        Self { redacted: true, key: None, payload: None, headers: Vec::new(), nulled: None, ..self }
    }

    /// Whether this redacted letter lacks a value that it had `before`.
    pub fn has_lost_more_than(&self, before: &Self) -> bool {
        let has_other_bytes = self.key != before.key || self.payload != before.payload;
        has_other_bytes && (before.redacted || self.nulled.as_ref().is_none_or(|nulled| !nulled.is_empty()))
    }

    /// Where it is in Kafka, and what is wrong.
    pub fn describe(&self) -> String {
        format!("{} partition {} offset {}: {}", self.topic, self.partition, self.offset, self.reason)
    }

    pub fn to_line(&self) -> Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self).map_err(Error::internal)?;
        line.push(b'\n');
        Ok(line)
    }
}

mod base64_bytes {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &Option<Vec<u8>>, to: S) -> Result<S::Ok, S::Error> {
        bytes.as_ref().map(|bytes| STANDARD.encode(bytes)).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Vec<u8>>, D::Error> {
        Option::<String>::deserialize(from)?.map(|text| STANDARD.decode(text).map_err(de::Error::custom)).transpose()
    }
}
