//! Tells which dead letters are records of the keys that are being erased.

use std::collections::BTreeSet;

use varved_cdc::{Decoder, Record, Records};
use varved_core::key::KeyCodec;
use varved_core::{DeadLetter, Error, Result};
use varved_table::dead_letters;
use varved_table::table::Table;

/// The keys that are being erased, and the means to find them in a dead letter.
pub struct DeadLetterSearch {
    decoder: Option<Decoder>,
    record_keys: BTreeSet<String>,
    /// For each key, the values of its columns as text.
    values: Vec<Vec<String>>,
}

fn records(letter: &DeadLetter) -> Records {
    let mut records = Records::default();
    // The key is also tried alone, since it may decode where the payload does not.
    for payload in [letter.payload.as_deref(), None] {
        let key = letter.key.as_deref();
        records.push(Record {
            partition: letter.partition,
            offset: letter.offset,
            key,
            value: payload,
            ..Record::default()
        });
    }
    records
}

impl DeadLetterSearch {
    pub async fn new(table: &Table, decoder: Option<Decoder>, record_keys: &[String]) -> Result<Self> {
        let state = table.refresh().await?;
        if let Some(decoder) = &decoder {
            for file in &state.side.dead_letters {
                for letter in dead_letters::read_file(table, file).await? {
                    decoder.fetch_schemas(table.env(), &records(&letter)).await;
                }
            }
        }
        let codec = KeyCodec::new(&state.schema)?;
        let record_keys: BTreeSet<String> = record_keys.iter().map(|key| codec.respelled(key)).collect();
        let values = record_keys
            .iter()
            .filter_map(|key| codec.values(key))
            .map(|values| values.into_iter().flatten().map(String::from).collect())
            .collect();
        Ok(Self { decoder, record_keys, values })
    }

    /// Whether the letter is a record of one of the keys. A letter whose key cannot be decoded counts if it holds a
    /// key's values.
    pub fn is_about(&self, letter: &DeadLetter) -> Result<bool> {
        let holds_key =
            |bytes: &[u8]| self.values.iter().any(|values| values.iter().all(|value| has_word(bytes, value)));
        // When a row's key changes, the delete and the insert each name the other's key in a header.
        if letter.headers.iter().any(|(_, header)| holds_key(header)) {
            return Ok(true);
        }
        // A letter that would stop the table is searched as text, like any other that cannot be decoded.
        let decoded = self.decoder.as_ref().and_then(|decoder| decoder.decode(&records(letter)).ok());
        if let Some(key) = decoded.iter().flatten().flat_map(|part| &part.record_keys).flatten().next() {
            return Ok(self.record_keys.contains(key));
        }
        let is_avro = matches!(letter.key.as_deref(), Some([0 | 1, _, _, _, _, ..]));
        if is_avro && !self.decoder.as_ref().is_some_and(Decoder::has_registry) {
            return Err(Error::config("a dead letter's key is in Avro; give --config, for the registry"));
        }
        Ok([&letter.key, &letter.payload].into_iter().flatten().any(|bytes| holds_key(bytes)))
    }
}

/// Whether the bytes hold the value, plain or as JSON spells it, and not as part of a longer word.
fn has_word(bytes: &[u8], value: &str) -> bool {
    let json = serde_json::Value::from(value).to_string();
    [value, &json[1..json.len() - 1]].into_iter().filter(|word| !word.is_empty()).any(|word| {
        let is_apart =
            |at: Option<usize>| at.and_then(|at| bytes.get(at)).is_none_or(|byte| !byte.is_ascii_alphanumeric());
        let mut windows = bytes.windows(word.len()).enumerate();
        windows.any(|(at, window)| {
            window == word.as_bytes() && is_apart(at.checked_sub(1)) && is_apart(Some(at + word.len()))
        })
    })
}
