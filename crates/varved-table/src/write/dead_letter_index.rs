//! The dead letters that stand between a stored row and a later record of its key.
//!
//! A dead letter is a change that the stored row has missed. Until it is replayed, or a whole row comes, that row is not the
//! source's, and no value may be taken from it. A letter is known by its Kafka key's fingerprint, since its key may be
//! the very thing that could not be decoded.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use varved_core::changes::Event;
use varved_core::{DeadLetter, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::dead_letters;
use crate::ledger::DataFile;
use crate::table::Table;
use crate::table::state::TableState;

/// A letter's fingerprint, partition and offset.
type Refusal = (u64, i32, i64);

/// The partitions and offsets of dead letters, by fingerprint.
#[derive(Default)]
pub struct DeadLetterIndex(HashMap<u64, Vec<(i32, i64)>>);

fn refusal_of(letter: &DeadLetter) -> Option<Refusal> {
    let fingerprint = letter.key_fingerprint.or_else(|| letter.key.as_deref().map(xxh3_64));
    Some((fingerprint.filter(|&fingerprint| fingerprint != 0)?, letter.partition, letter.offset))
}

async fn refusals_in(table: &Table, state: &TableState, file: &DataFile) -> Result<Arc<Vec<Refusal>>> {
    let cache = &table.env().memory.cache;
    let name = format!("{}/{}", state.id, file.path());
    if let Some(cached) = cache.get(&name) {
        return Ok(cached);
    }
    let refusals: Arc<Vec<Refusal>> =
        Arc::new(dead_letters::read_file(table, file).await?.iter().filter_map(refusal_of).collect());
    cache.insert(name, refusals.clone(), size_of_val(&refusals[..]));
    Ok(refusals)
}

impl DeadLetterIndex {
    /// The stored letters that have one of these fingerprints, apart from those of a file that is being replayed.
    pub async fn load(
        table: &Table,
        state: &TableState,
        wanted: &HashSet<u64>,
        replayed: Option<&str>,
    ) -> Result<Self> {
        let mut found = Self::default();
        if wanted.is_empty() {
            return Ok(found);
        }
        for file in state.side.dead_letters.iter().filter(|file| Some(file.path()) != replayed) {
            let refusals = refusals_in(table, state, file).await?;
            refusals.iter().filter(|(fingerprint, ..)| wanted.contains(fingerprint)).for_each(|&one| found.insert(one));
        }
        Ok(found)
    }

    pub fn add(&mut self, letter: &DeadLetter) {
        if let Some(refusal) = refusal_of(letter) {
            self.insert(refusal);
        }
    }

    fn insert(&mut self, (fingerprint, partition, offset): Refusal) {
        self.0.entry(fingerprint).or_default().push((partition, offset));
    }

    /// The offset of a letter of the record's key that came before the record, and after the stored row if one is given.
    pub fn before(&self, record: &Event, row: Option<&Event>) -> Option<i64> {
        let lies_between = |&&(partition, offset): &&(i32, i64)| {
            let is_before_record = partition != record.partition || offset < record.offset;
            let is_after_row = match row {
                Some(row) if row.partition == partition => offset > row.offset,
                // The row is from a partition that the key has left.
                Some(_) => partition == record.partition,
                None => true,
            };
            is_before_record && is_after_row
        };
        self.0.get(&record.key_fingerprint)?.iter().find(lies_between).map(|&(_, offset)| offset)
    }
}
