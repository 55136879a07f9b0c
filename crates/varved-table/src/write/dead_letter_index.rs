//! The dead letters that stand between a stored row and a later record of its key.
//!
//! A dead letter is a change that the stored row has missed. Until it is replayed, or a whole row comes, that row is
//! not the source's, and no value may be taken from it. A letter is known by its Kafka key's fingerprint, since its key
//! may be the very thing that could not be decoded.

use foldhash::{HashMap, HashSet};
use varved_core::changes::Event;
use varved_core::{DeadLetter, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cache;
use crate::dead_letters;
use crate::ledger::DataFile;
use crate::table::Table;
use crate::table::state::TableState;

/// What the index holds of a dead letter.
#[derive(Clone, Copy)]
struct Entry {
    fingerprint: u64,
    partition: i32,
    offset: i64,
}

impl Entry {
    /// `None` for a letter that has no Kafka key.
    fn of(letter: &DeadLetter) -> Option<Self> {
        let fingerprint = letter.key_fingerprint.or_else(|| letter.key.as_deref().map(xxh3_64));
        let fingerprint = fingerprint.filter(|&fingerprint| fingerprint != 0)?;
        Some(Self { fingerprint, partition: letter.partition, offset: letter.offset })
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
            for &entry in entries.iter().filter(|entry| wanted.contains(&entry.fingerprint)) {
                index.insert(entry);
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

    /// The offset of a letter of the record's key that came before the record, and after the stored row if one is
    /// given.
    pub fn before(&self, record: &Event, row: Option<&Event>) -> Option<i64> {
        let lies_between = |&&Entry { partition, offset, .. }: &&Entry| {
            let is_before_record = partition != record.partition || offset < record.offset;
            let is_after_row = match row {
                Some(row) if row.partition == partition => offset > row.offset,
                // The row is from a partition that the key has left.
                Some(_) => partition == record.partition,
                None => true,
            };
            is_before_record && is_after_row
        };
        self.0.get(&record.key_fingerprint)?.iter().find(lies_between).map(|entry| entry.offset)
    }
}
