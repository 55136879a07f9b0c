//! The keys under which a row has been stored.
//!
//! A key change is a delete and a create at one position of the source, and the kept rows hold both halves. So if a
//! version of an erased row lies at the position of a kept row, the kept row's key is a former key of the erased row:
//!
//! ```text
//! position 10   create 1
//! position 20   delete 1, create 2     erasing 2 also erases what key 1 held up to position 20
//! position 30   create 1               another row, which stays
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::TryStreamExt;
use varved_core::changes::{RESTORED, parse_seqno};
use varved_core::key::KeyCodec;
use varved_core::schema::meta;
use varved_core::{Result, position};

use super::ErasedRows;
use super::history::History;
use crate::ledger::{Erasure, SourceState};
use crate::rows::{KeySet, READAHEAD_BYTES, Reader, SortedBatch};
use crate::table::Table;
use crate::table::state::TableState;

/// What stands for the position of a row that has none.
const NO_POSITION: &str = "@";

/// The keys that an erasure of rows covers.
#[derive(Default)]
pub struct Keys {
    /// The record keys of which nothing may stay.
    pub erased: BTreeSet<String>,
    /// Former keys that another row has had since, each with the delete by which the erased row gave it up.
    pub reused: BTreeMap<String, Version>,
    /// The keys whose live row stays, and that row. Only its earlier versions go.
    pub staying: BTreeMap<String, Version>,
    /// How many of the erased keys have a live row.
    pub live_rows: usize,
    /// How many of the others that were asked for have had a row.
    pub deleted_rows: usize,
    /// The rest of them.
    pub unknown: BTreeSet<String>,
    /// The source's position of each erased key's last record, where it is known.
    positions: BTreeMap<String, String>,
}

/// One version of a row.
pub struct Version {
    record_key: String,
    /// The source's position of the record that wrote the version.
    pub position: String,
    /// That record's offset, or 0 if the row came from no record.
    pub offset: i64,
    pub seqno: String,
}

fn versions_in(rows: &SortedBatch) -> impl Iterator<Item = Version> {
    rows.text(meta::POSITION).iter().enumerate().map(|(row, position)| Version {
        record_key: rows.text(meta::RECORD_KEY).value(row).into(),
        position: position.unwrap_or(NO_POSITION).into(),
        offset: parse_seqno(rows.text(meta::SEQNO).value(row)).map_or(0, |(_, _, offset)| offset),
        seqno: rows.text(meta::SEQNO).value(row).into(),
    })
}

impl Keys {
    /// Finds the rows of these keys, and follows their key changes back.
    pub async fn traced(table: &Table, head: &TableState, history: &History, rows: &ErasedRows) -> Result<Self> {
        let record_keys = [&rows.keys[..], &rows.old_versions_of].concat();
        let asked = Arc::new(KeySet::parse(&record_keys, &head.schema)?);
        let codec = KeyCodec::new(&head.schema)?;
        let mut keys = Self { erased: record_keys.iter().map(|key| codec.respelled(key)).collect(), ..Self::default() };
        let reader = Reader::new(table, &head.schema)?;
        let deleted = reader.find_in(head.side.remembered_deletes.clone(), &asked).await?;
        for rows in &deleted {
            keys.note_positions(rows);
        }
        let may_stay: BTreeSet<String> = rows.old_versions_of.iter().map(|key| codec.respelled(key)).collect();
        for found in reader.find(head, &asked).await? {
            for version in versions_in(&found.rows) {
                if may_stay.contains(&version.record_key) {
                    keys.staying.insert(version.record_key.clone(), version);
                } else {
                    keys.live_rows += 1;
                }
            }
            keys.note_positions(&found.rows);
        }
        keys.unknown = keys.erased.iter().filter(|key| !keys.positions.contains_key(*key)).cloned().collect();
        if !keys.unknown.is_empty() {
            for version in versions_of(table, history, &keys.unknown).await? {
                keys.unknown.remove(&version.record_key);
            }
        }
        keys.deleted_rows = keys.erased.len().saturating_sub(keys.unknown.len() + keys.live_rows + keys.staying.len());
        if history.eras.iter().any(|era| !era.kept_rows.is_empty()) {
            keys.add_former(table, head, history).await?;
        }
        keys.erased.retain(|key| !keys.staying.contains_key(key));
        Ok(keys)
    }

    fn note_positions(&mut self, rows: &SortedBatch) {
        self.positions.extend(versions_in(rows).map(|version| (version.record_key, version.position)));
    }

    /// Follows key changes back, one step in each round, until no further key turns up.
    async fn add_former(&mut self, table: &Table, head: &TableState, history: &History) -> Result<()> {
        // Each former key, with the last delete by which an erased row gave it up.
        let mut former: BTreeMap<String, Version> = BTreeMap::new();
        let mut has_later_row: BTreeSet<String> = BTreeSet::new();
        let mut unsearched = self.erased.clone();
        while !unsearched.is_empty() {
            let mut positions = BTreeSet::new();
            has_later_row.retain(|key| !unsearched.contains(key));
            for Version { record_key: key, position: at, .. } in versions_of(table, history, &unsearched).await? {
                if former.get(&key).is_some_and(|until| position::precedes(Some(&until.position), Some(&at))) {
                    has_later_row.insert(key);
                } else if at != NO_POSITION {
                    positions.insert(at);
                }
            }
            unsearched.clear();
            for half in kept_at(table, history, &positions).await? {
                let key = half.record_key.clone();
                let is_later = former
                    .get(&key)
                    .is_none_or(|known| position::precedes(Some(&known.position), Some(&half.position)));
                if is_later && !self.erased.contains(&key) {
                    unsearched.insert(key.clone());
                    former.insert(key, half);
                }
            }
        }
        let live =
            Reader::new(table, &head.schema)?.find(head, &KeySet::of_record_keys(former.keys(), &head.schema)?).await?;
        has_later_row.extend(live.iter().flat_map(|found| versions_in(&found.rows)).map(|version| version.record_key));
        for (key, until) in former {
            if has_later_row.contains(&key) {
                self.reused.insert(key, until);
            } else {
                self.erased.insert(key.clone());
                self.positions.insert(key, until.position);
            }
        }
        Ok(())
    }

    /// Completes the record of an erasure, which then blocks these keys in what the table has read up to
    /// `source_state`.
    pub fn blocked_by(&self, erasure: Erasure, source_state: &SourceState) -> Erasure {
        let mut erasure =
            Erasure { offsets: source_state.offsets.clone(), topic_id: source_state.topic_id.clone(), ..erasure };
        for key in &self.erased {
            erasure.add(key, self.positions.get(key).cloned());
        }
        for (key, row) in &self.staying {
            erasure.add_staying(key, row.position.clone());
        }
        for (key, given_up) in &self.reused {
            erasure.add_reused(key, given_up.position.clone());
        }
        erasure
    }
}

/// Every version of these keys that a file still holds.
async fn versions_of(table: &Table, history: &History, record_keys: &BTreeSet<String>) -> Result<Vec<Version>> {
    let mut versions = Vec::new();
    for era in &history.eras {
        let reader = Reader::new(table, &era.schema)?;
        let keys = KeySet::of_record_keys(record_keys.iter(), &era.schema)?;
        for file in &era.files {
            let rows = if file.is_base() {
                reader.find_in(vec![file.clone()], &keys).await?
            } else {
                reader.all_in_log(file.clone(), &keys).await?
            };
            versions.extend(rows.iter().flat_map(versions_in));
        }
    }
    Ok(versions)
}

/// The halves of key changes that lie at these positions.
async fn kept_at(table: &Table, history: &History, positions: &BTreeSet<String>) -> Result<Vec<Version>> {
    if positions.is_empty() {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for era in &history.eras {
        let reader = Reader::new(table, &era.schema)?;
        for file in &era.kept_rows {
            let mut batches = reader.log(file, READAHEAD_BYTES).await?.rows;
            while let Some(batch) = batches.try_next().await? {
                // Rows that are kept for another reason have a lesser mark in place of their Kafka partition.
                let mark = |row| parse_seqno(batch.text(meta::SEQNO).value(row)).map(|(_, partition, _)| partition);
                let halves = batch.filter(|row| mark(row) >= Some(RESTORED))?;
                found.extend(versions_in(&halves).filter(|half| positions.contains(&half.position)));
            }
        }
    }
    Ok(found)
}
