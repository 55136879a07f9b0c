//! Records that could not be stored. They commit with the rows around them, as JSON Lines.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Table;
use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::ledger::DataFile;
use crate::storage::Upload;

/// A refused record, and why.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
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
    pub(crate) headers: Vec<(String, Vec<u8>)>,
    /// In a redacted letter that kept its bytes: the fields whose values were replaced by null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) nulled: Option<Vec<String>>,
    /// A hash of its Kafka key, by which a later placeholder knows that its stored row has missed this record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) key_fingerprint: Option<u64>,
}

impl DeadLetter {
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.reason.len()
            + [&self.key, &self.payload].into_iter().flatten().map(Vec::len).sum::<usize>()
    }

    /// The same letter with only its coordinates and its reason.
    pub(crate) fn without_bytes(self) -> Self {
        Self { redacted: true, key: None, payload: None, headers: Vec::new(), nulled: None, ..self }
    }

    /// Whether this redacted form of a letter lacks a value that the letter has.
    pub(crate) fn has_lost_more_than(&self, before: &Self) -> bool {
        let has_other_bytes = self.key != before.key || self.payload != before.payload;
        has_other_bytes && (before.redacted || self.nulled.as_ref().is_none_or(|nulled| !nulled.is_empty()))
    }

    /// Where it is in Kafka, and what is wrong.
    pub(crate) fn describe(&self) -> String {
        format!("{} partition {} offset {}: {}", self.topic, self.partition, self.offset, self.reason)
    }

    fn to_line(&self) -> Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self).map_err(Error::internal)?;
        line.push(b'\n');
        Ok(line)
    }
}

impl Table {
    /// The dead letters that no replay has settled, oldest first.
    pub async fn dead_letters(&self) -> Result<impl Stream<Item = Result<DeadLetter>> + Send + use<>> {
        let table = self.clone();
        let files = stream::iter(self.refresh().await?.side.dead_letters.clone()).then(move |file| {
            let table = table.clone();
            async move { table.dead_letters_in(&file).await }
        });
        Ok(files.map_ok(|letters| stream::iter(letters).map(Ok)).try_flatten())
    }

    /// Stores letters in a file, if there are any.
    pub(crate) async fn write_dead_letters(
        &self,
        letters: &[DeadLetter],
        instant: Instant,
        path: String,
    ) -> Result<Option<Arc<DataFile>>> {
        if letters.is_empty() {
            return Ok(None);
        }
        let mut upload = Upload::new(self.storage().clone(), path);
        for some in letters.chunks(64) {
            upload.write(some.iter().map(DeadLetter::to_line).collect::<Result<Vec<_>>>()?.concat()).await?;
        }
        Ok(Some(Arc::new(DataFile::new(instant, upload.finish().await?, letters.len() as u64))))
    }

    pub(crate) async fn dead_letters_in(&self, file: &DataFile) -> Result<Vec<DeadLetter>> {
        let mut reader = self.open_file(&file.stored, 0);
        let bytes = reader.whole().await?;
        let letters = serde_json::Deserializer::from_slice(&bytes).into_iter();
        letters.map(|letter| letter.map_err(|error| reader.damaged(format!("cannot be read: {error}")))).collect()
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
