//! The dead letters that stand between a stored row and a later record of its key.
//!
//! A dead letter is a change that the stored row has missed. Until it is replayed, or a whole row comes, that row is
//! not the source's, and no value may be taken from it. A letter is known by its Kafka key's fingerprint, since its key
//! may be the very thing that could not be decoded.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use varved_core::changes::Event;
use varved_core::changes::REPAIRED;
use varved_core::position::Chronology;
use varved_core::{DeadLetter, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cache;
use crate::dead_letters;
use crate::ledger::DataFile;
use crate::table::Table;
use crate::table::state::TableState;

/// What the index holds of a dead letter.
#[derive(Clone)]
struct Entry {
    fingerprint: u64,
    partition: i32,
    offset: i64,
    position: Option<Arc<str>>,
}

impl Entry {
    /// `None` for a letter that has no Kafka key.
    fn of(letter: &DeadLetter) -> Option<Self> {
        let fingerprint = letter.key_fingerprint.or_else(|| letter.key.as_deref().map(xxh3_64));
        let fingerprint = fingerprint.filter(|&fingerprint| fingerprint != 0)?;
        let position = letter.position.as_deref().map(Arc::from);
        Some(Self { fingerprint, partition: letter.partition, offset: letter.offset, position })
    }
}

async fn read_entries(table: &Table, file: &DataFile) -> Result<Vec<Entry>> {
    Ok(dead_letters::read_file(table, file).await?.iter().filter_map(Entry::of).collect())
}

/// Dead letters, by the fingerprints of their Kafka keys.
#[derive(Default)]
pub struct DeadLetterIndex(HashMap<u64, Vec<Entry>>);

impl DeadLetterIndex {
    /// The stored letters that have one of these fingerprints, apart from those of a file that is being replayed.
    pub async fn load(
        table: &Table,
        state: &TableState,
        wanted: &HashSet<u64>,
        replayed_path: Option<&str>,
    ) -> Result<Self> {
        let mut index = Self::default();
        if wanted.is_empty() {
            return Ok(index);
        }
        for file in state.side.dead_letters.iter().filter(|file| Some(file.path()) != replayed_path) {
            let entries = cache::items_of(table, state, file, read_entries(table, file)).await?;
            for entry in entries.iter().filter(|entry| wanted.contains(&entry.fingerprint)) {
                index.insert(entry.clone());
            }
        }
        Ok(index)
    }

    pub fn add(&mut self, letter: &DeadLetter) {
        if let Some(entry) = Entry::of(letter) {
            self.insert(entry);
        }
    }

    fn insert(&mut self, entry: Entry) {
        self.0.entry(entry.fingerprint).or_default().push(entry);
    }

    /// Whether a letter of the record's key came before the record.
    pub fn has_letter_before(&self, record: &Event) -> bool {
        self.before(record).next().is_some()
    }

    /// The offset of a letter of the record's key that came before the record, and after the stored row.
    pub fn missed_by(
        &self,
        row: &Event,
        row_position: Option<&str>,
        record: &Event,
        chronology: &Chronology,
    ) -> Option<i64> {
        let is_after_row = |letter: &&Entry| {
            if row.partition == REPAIRED {
                // The row was read from the source, after every change up to its position.
                return !chronology.precedes(letter.position.as_deref(), row_position);
            }
            let is_later_in_kafka = if row.partition == letter.partition {
                letter.offset > row.offset
            } else {
                // The row is from a partition that the key has left.
                letter.partition == record.partition
            };
            let is_sent_again = chronology.precedes_in_log(letter.position.as_deref(), row_position);
            is_later_in_kafka && !is_sent_again
        };
        self.before(record).find(is_after_row).map(|letter| letter.offset)
    }

    fn before(&self, record: &Event) -> impl Iterator<Item = &Entry> {
        let letters = self.0.get(&record.key_fingerprint).into_iter().flatten();
        letters.filter(|letter| letter.partition != record.partition || letter.offset < record.offset)
    }
}
