//! Healing the dead letters that only lack something, such as a TOAST value.
//!
//! Such a letter is committed with its offset like any other, so the letters are the queue of rows to ask for, and it
//! survives a kill.

use std::collections::BTreeSet;

use varved_core::error::Doubt;
use varved_core::{DeadLetter, Error, Result};
use varved_table::dead_letters;
use varved_table::ledger::DataFile;

use super::Healer;
use crate::replay;

/// With more letters than this in one commit, a scan costs less than asking for each key.
const MOST_KEYS: usize = 20_000;
const CAUSE: &str = "a record lacked values that the table did not have";

impl Healer {
    pub(super) async fn heal_letters(&mut self) -> Result<()> {
        let files = self.table.state().side.dead_letters.clone();
        self.seen_letters.retain(|path| files.iter().any(|file| file.path() == path));
        let mut healed = BTreeSet::new();
        let mut seen = Vec::new();
        for file in files.iter().filter(|file| !self.seen_letters.contains(file.path())).collect::<Vec<_>>() {
            healed.extend(self.heal_file(file).await?);
            seen.push(file.path().to_string());
        }
        if !healed.is_empty() {
            let is_healed =
                |letter: &DeadLetter| letter.is_incomplete && healed.contains(&(letter.partition, letter.offset));
            dead_letters::discard_where(&self.table, &is_healed).await?;
        }
        self.seen_letters.extend(seen);
        Ok(())
    }

    /// Returns the partition and offset of each letter whose row it has repaired. Any others wait for an audit.
    async fn heal_file(&mut self, file: &DataFile) -> Result<Vec<(i32, i64)>> {
        let mut letters = dead_letters::read_file(&self.table, file).await?;
        letters.retain(|letter| letter.is_incomplete);
        if letters.is_empty() {
            return Ok(Vec::new());
        }
        let audit = self.audit().await?;
        let state = self.table.state();
        let needs_kafka_key = !state.schema.is_keyless() && state.settings.key.is_empty();
        let lacks_key = |letter: &DeadLetter| letter.key.is_none() && letter.key_fingerprint.is_none();
        if needs_kafka_key && letters.iter().any(lacks_key) && !audit.describe().await?.has_primary_key {
            return Err(Error::input("the source has dropped its key").with_doubt(Doubt::Shape));
        }
        let audited = match self.keys_of(&letters).await? {
            Some(keys) => audit.repair_keys(&Vec::from_iter(keys.iter().map(String::as_str))).await?,
            None => None,
        };
        let Some(audited) = audited.filter(|audited| audited.differences() == 0) else {
            return self.doubt(CAUSE).await.map(|()| Vec::new());
        };
        self.log(&audited);
        let now_ms = self.table.env().clock.now_ms();
        self.store(|record| record.note_repairs(&audited, CAUSE, now_ms)).await?;
        Ok(letters.iter().map(|letter| (letter.partition, letter.offset)).collect())
    }

    /// The letters' record keys, if each shows one of the table's.
    async fn keys_of(&self, letters: &[DeadLetter]) -> Result<Option<BTreeSet<String>>> {
        let schema = self.table.state().schema.clone();
        if letters.len() > MOST_KEYS || schema.is_keyless() {
            return Ok(None);
        }
        let parts = replay::decode(&self.table, &self.decoder, letters).await?;
        if !parts.iter().all(|part| schema.has_keys_of(&part.schema)) {
            return Ok(None);
        }
        Ok(parts.iter().flat_map(|part| &part.record_keys).map(|key| key.map(String::from)).collect())
    }
}
