//! Applies the records of the keys that need a lookup, one by one, to what is stored.
//!
//! Each record meets three questions:
//!
//! 1. Does it win over the key's current row? (`order`)
//! 2. Is it about the same row of the source as the one that has its key? (`keys`)
//! 3. Is it whole, or where do its missing values come from? (`values`)
//!
//! An answer may lie in a record that another partition has yet to deliver (`waiting`), or in a row that is no longer
//! live (`kept`).

mod kept;
mod keys;
mod order;
mod values;
mod waiting;

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::collections::{BTreeMap, VecDeque};

use arrow::array::Array;
use foldhash::HashMap;
use varved_core::changes::Op;
use varved_core::schema::ROLLUP_COLUMN;
use varved_core::{DeadLetter, Error};

use super::batch::OutputRow;
use super::batch::{Batch, Fills, RowId, source_of};
use super::context::CommitContext;
use super::dead_letter_index::DeadLetterIndex;
use super::deduplicate::Stop;
use super::mode::{Force, NextPositions};
use super::rollup::Chain;
use super::stored_rows::LookedUp;
use crate::ledger::Offsets;
pub use kept::{KeepReason, KeptRow};
use waiting::Round;

/// What the records did to their keys.
#[derive(Default)]
pub struct Merged {
    /// For each key that changed: its last record that had an effect, and the row or delete that the key is left with.
    pub winners: HashMap<RowId, RowId>,
    /// In a table with a history: every change that took effect, in that order.
    pub applied: Vec<OutputRow>,
    pub fills: Fills,
    pub kept: Vec<KeptRow>,
    pub dead_letters: Vec<DeadLetter>,
    /// By partition, the offset of the first record that still waits.
    pub held_from: Offsets,
    /// In a replay: the records that lost to a later change.
    pub superseded: Vec<RowId>,
    /// In a rollup: the chain of each winner that is a row.
    pub chains: Vec<Chain>,
    /// The first record that only the operator can decide.
    pub stop: Option<Stop>,
    /// The creates that lost on `ordering_field` to a row that the source wrote before them.
    pub outranked_creates: Vec<RowId>,
    /// Whether a key was found in two partitions.
    pub found_scattered_key: bool,
    /// The source's time when two rows last shared a key.
    pub doubled_ms: Option<i64>,
    /// The times of the transactions that inserted a key which had long had a row.
    pub inserted_over_ms: BTreeSet<i64>,
    /// The times of the transactions that deleted one of a key's two rows.
    pub undoubled_ms: BTreeSet<i64>,
}

pub struct RowMerger<'a> {
    batch: &'a Batch,
    context: &'a CommitContext,
    /// The columns of `ordering_field`.
    ordering: Vec<usize>,
    /// Each key's live row or latest delete, so far.
    current: HashMap<&'a [u8], RowId>,
    /// Each key's kept rows, oldest first.
    kept: HashMap<&'a [u8], Vec<KeptRow>>,
    /// The kept rows whose file this commit retires.
    expiring: Vec<RowId>,
    /// The displaced rows that are live again, each with the delete that brought it back.
    revived: HashMap<RowId, RowId>,
    letters: DeadLetterIndex,
    chains: HashMap<&'a [u8], Chain>,
    /// By partition: a record that waits, and those behind it. A queue that has emptied stays.
    waiting: BTreeMap<i32, VecDeque<RowId>>,
    merged: Merged,
}

/// What becomes of a record.
enum Verdict {
    Apply,
    Wait,
    /// The record changes nothing.
    Pass,
    /// The record is a dead letter, for this reason.
    Refuse(String),
    /// The record is a dead letter, because it lacks values that the table cannot supply.
    Incomplete(String),
    Stop(Error),
}

impl<'a> RowMerger<'a> {
    pub fn new(batch: &'a Batch, looked_up: LookedUp, context: &'a CommitContext) -> Self {
        let ordering =
            context.state.settings.ordering_fields.iter().filter_map(|name| batch.schema.index_of(name)).collect();
        let current = looked_up.current.iter().map(|&row| (batch.sort_key(row), row)).collect();
        let mut kept: HashMap<&[u8], Vec<KeptRow>> = HashMap::default();
        for &row in &looked_up.kept {
            kept.entry(batch.sort_key(row)).or_default().push(KeptRow::stored(batch, row));
        }
        Self {
            batch,
            context,
            ordering,
            current,
            kept,
            expiring: looked_up.expiring,
            revived: HashMap::default(),
            letters: looked_up.letters,
            chains: HashMap::default(),
            waiting: BTreeMap::new(),
            merged: Merged::default(),
        }
    }

    pub fn merge(mut self, records: &[RowId], force: Force, next_positions: &NextPositions) -> Merged {
        self.apply_all(records, force, next_positions);
        for row in std::mem::take(&mut self.expiring) {
            self.renew(row);
        }

        let firsts = self.waiting.values().filter_map(VecDeque::front).map(|&record| self.batch.event(record));
        self.merged.held_from = firsts.map(|event| (event.partition, event.offset)).collect();
        for row in self.current.into_values() {
            let record = self.revived.get(&row).copied().unwrap_or(row);
            if self.batch.is_change(record) {
                self.merged.winners.insert(record, row);
            }
        }
        self.merged.chains = self.chains.into_values().collect();
        self.merged
    }

    /// Returns false if the record must wait.
    fn apply(&mut self, record: RowId, round: Round) -> bool {
        let event = self.batch.event(record);
        let current = self.current.get(self.batch.sort_key(record)).copied();
        if let Some(current) = current {
            let other_partition = self.batch.event(current).partition;
            self.merged.found_scattered_key |=
                other_partition.min(event.partition) >= 0 && other_partition != event.partition;
        }
        if self.is_erased(record, current) {
            self.give_up_former_key(record);
            self.supersede(record);
            return true;
        }
        let lost_to = current.filter(|&current| self.loses(record, current));
        let verdict = match lost_to {
            None => match self.check_key(record, current, round) {
                Verdict::Apply if event.op == Op::Upsert => self.complete(record, current, round),
                verdict => verdict,
            },
            // An outranked row is kept for later records to take values from, so it must be whole too.
            Some(winner) if self.is_outranked(record, winner) => self.complete(record, current, round),
            Some(_) => Verdict::Apply,
        };
        let topic = &self.context.state.settings.topic;
        match verdict {
            Verdict::Apply => self.take_effect(record, current, lost_to),
            Verdict::Wait => return false,
            Verdict::Pass => {}
            Verdict::Refuse(reason) => self.refuse(event.letter(topic, reason)),
            Verdict::Incomplete(reason) => {
                self.refuse(DeadLetter { is_incomplete: true, ..event.letter(topic, reason) })
            }
            Verdict::Stop(error) => Stop { record, error }.keep_if_earliest(&mut self.merged.stop),
        }
        true
    }

    fn refuse(&mut self, letter: DeadLetter) {
        self.letters.add(&letter);
        self.merged.dead_letters.push(letter);
    }

    /// Makes a row or a delete its key's current one. `record` is the change that did so.
    fn set_current(&mut self, record: RowId, row: RowId) {
        self.current.insert(self.batch.sort_key(record), row);
        if self.context.state.settings.history {
            self.merged.applied.push(OutputRow { record, values: row });
        }
    }

    /// Notes a record that came too late to have an effect. Only a replay reports these.
    fn supersede(&mut self, record: RowId) {
        if self.context.is_replay {
            self.merged.superseded.push(record);
        }
    }

    /// Makes a record its key's current row or delete, unless it has `lost_to` the current one.
    fn take_effect(&mut self, record: RowId, current: Option<RowId>, lost_to: Option<RowId>) {
        let key = self.batch.sort_key(record);
        let rollup = &self.context.state.settings.rollup;
        self.give_up_former_key(record);
        self.keep_new_key(record);
        if let Some(winner) = lost_to {
            if self.batch.event(record).is_create && self.order(record, winner) == Some(Ordering::Greater) {
                self.merged.outranked_creates.push(record);
            }
            // A rollup counts even a record that comes late. Its other columns stay the later row's.
            if rollup.is_empty() || !self.is_live(record) || !self.is_live(winner) {
                self.keep_if_outranked(record, winner);
                self.supersede(record);
                return;
            }
            for (column, name) in self.batch.schema.columns.iter().map(|column| &column.name).enumerate() {
                if !rollup.contains_key(name) && name != ROLLUP_COLUMN {
                    self.fill(record, column, winner);
                }
            }
        }
        if !self.is_live(record) {
            self.chains.remove(key);
            return self.delete(record, current);
        }
        let live_row = current.filter(|&current| self.is_live(current));
        if !rollup.is_empty() {
            self.chains.entry(key).or_insert_with(|| live_row.into_iter().collect()).push(record);
        }
        if let Some(row) = live_row {
            self.keep_if_displaced(record, row);
        }
        self.set_current(record, record);
    }

    fn delete(&mut self, record: RowId, current: Option<RowId>) {
        if let Some(row) = current.filter(|&current| self.is_live(current)) {
            if self.delete_one_of_two(record, row) {
                return;
            }
            if self.batch.event(record).gives_up_key {
                self.keep_removed(record, row);
            }
        }
        // A delete that has no ordering value wins, and is remembered with the value of the row that it removed.
        if let Some(current) = current
            && self.ordering_values(record).any(|value| value.is_none())
        {
            for column in self.ordering.clone() {
                self.fill(record, column, current);
            }
        }
        self.set_current(record, record);
    }

    /// Whether an erasure of the record's key keeps the record out.
    fn is_erased(&self, record: RowId, current: Option<RowId>) -> bool {
        let batch = self.batch;
        let is_live = current.is_some_and(|current| self.is_live(current));
        let record_key = batch.record_key(record);
        let source_state = &self.context.state.source;
        let mut erasures = self.context.erased.of_key(record_key).into_iter();
        erasures.any(|erasure| {
            erasure.blocks(source_state, record_key, batch.event(record), batch.position(record), is_live)
        })
    }

    /// Makes a record take its value in one column from another row.
    fn fill(&mut self, record: RowId, column: usize, from: RowId) {
        let source = source_of(&self.merged.fills, from, column);
        self.merged.fills.entry(record).or_default().push((column, source));
    }

    /// A cell, with the values that this merge has filled in so far.
    fn merged_cell(&self, id: RowId, column: usize) -> (&'a dyn Array, usize) {
        self.batch.cell(source_of(&self.merged.fills, id, column), column)
    }

    /// Whether a row is an upsert rather than a delete.
    fn is_live(&self, id: RowId) -> bool {
        self.batch.event(id).op == Op::Upsert
    }
}
