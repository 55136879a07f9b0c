//! Plays the records of tangled keys one by one, against what is stored.
//!
//! Each record meets three questions. Is it later than the key's row (here)? Does its key name that very row (`keys`)? And
//! is it whole, or where do its missing values come from (`values`)?
//!
//! An answer may lie in a record that another partition has yet to deliver. Then the record waits, and holds back its
//! partition. It only ever waits for a record that the source wrote before it, so no two partitions wait for each other.

mod kept;
mod keys;
mod values;

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};

use arrow::array::Array;
use foldhash::HashMap;
use varved_core::changes::Op;
use varved_core::key::Sortable;
use varved_core::position::{self, Position};
use varved_core::schema::ROLLUP_COLUMN;
use varved_core::{DeadLetter, Error};

use super::batch::{Batch, Fills, RowId, source_of};
use super::context::CommitContext;
use super::dead_letter_index::DeadLetterIndex;
use super::deduplicate::{NextPositions, Stop};
use super::rollup::Chain;
use crate::ledger::Offsets;
pub use kept::{KeepReason, KeptRow};

/// Whether records stop waiting for those of other partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Force {
    No,
    /// Every partition that does not wait has been read to its end. One that does may have more than the batch holds.
    Drained,
    /// Nothing more will come.
    All,
}

/// What was looked up.
#[derive(Default)]
pub struct LookedUp {
    /// Each key's live row, or else its remembered delete.
    pub current: Vec<RowId>,
    /// The rows that earlier commits kept, oldest first.
    pub kept: Vec<RowId>,
    pub letters: DeadLetterIndex,
}

#[derive(Default)]
pub struct Merged {
    /// For each key that changed: its last record that had an effect, and the row or delete that the key is left with.
    pub winners: HashMap<RowId, RowId>,
    pub fills: Fills,
    pub kept: Vec<KeptRow>,
    pub dead_letters: Vec<DeadLetter>,
    pub held_from: Offsets,
    pub superseded: Vec<RowId>,
    /// In a table with a `rollup`: one for each winner that is a row.
    pub chains: Vec<Chain>,
    /// The first record that only the operator can settle.
    pub stop: Option<Stop>,
    /// Whether a key was found in two partitions.
    pub found_scattered_key: bool,
    /// The source's time when two rows last shared a key.
    pub doubled_ms: Option<i64>,
}

pub struct RowMerger<'a> {
    batch: &'a Batch,
    context: &'a CommitContext,
    /// The column of `ordering_field`.
    ordering: Option<usize>,
    current: HashMap<&'a [u8], RowId>,
    /// By key, oldest first.
    kept: HashMap<&'a [u8], Vec<KeptRow>>,
    /// The displaced rows that are live again, each with the delete that brought it back.
    revived: HashMap<RowId, RowId>,
    letters: DeadLetterIndex,
    chains: HashMap<&'a [u8], Chain>,
    waiting: BTreeMap<i32, VecDeque<RowId>>,
    merged: Merged,
}

/// How often a record has been tried.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// The batch may still have records for it.
    First,
    /// Every record of the batch has been applied, or waits.
    Again,
    /// It must not wait.
    Last,
}

/// What becomes of a record.
enum Verdict {
    Apply,
    Wait,
    /// It changes nothing.
    Pass,
    /// It is a dead letter, for this reason.
    Refuse(String),
    Stop(Error),
}

impl<'a> RowMerger<'a> {
    pub fn new(batch: &'a Batch, looked_up: LookedUp, context: &'a CommitContext) -> Self {
        let ordering = context.state.settings.ordering_field.as_deref().and_then(|name| batch.schema.index_of(name));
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
            revived: HashMap::default(),
            letters: looked_up.letters,
            chains: HashMap::default(),
            waiting: BTreeMap::new(),
            merged: Merged::default(),
        }
    }

    pub fn merge(mut self, records: &[RowId], force: Force, next_positions: &NextPositions) -> Merged {
        for &record in records {
            let partition = self.batch.event(record).partition;
            if self.waiting.contains_key(&partition) || !self.apply(record, Round::First) {
                self.waiting.entry(partition).or_default().push_back(record);
            }
        }
        while self.resume() || (self.may_force(force) && self.force_oldest(next_positions)) {}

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

    /// Once a partition has used up its records, the one that the oldest wait needs may be the next that it has.
    fn may_force(&self, force: Force) -> bool {
        force == Force::All || (force == Force::Drained && !self.waiting.values().any(VecDeque::is_empty))
    }

    fn first_waiting(&self, partition: i32) -> Option<RowId> {
        self.waiting.get(&partition)?.front().copied()
    }

    /// Returns false if the partition has no waiting record, or its first must wait on.
    fn apply_first_waiting(&mut self, partition: i32, round: Round) -> bool {
        let is_applied = self.first_waiting(partition).is_some_and(|record| self.apply(record, round));
        if is_applied {
            self.waiting.entry(partition).or_default().pop_front();
        }
        is_applied
    }

    /// Returns whether any waiting record could go on.
    fn resume(&mut self) -> bool {
        let mut has_moved = false;
        let partitions: Vec<i32> = self.waiting.keys().copied().collect();
        for partition in partitions {
            while self.apply_first_waiting(partition, Round::Again) {
                has_moved = true;
            }
        }
        has_moved
    }

    /// Gives up on one wait, which may be all that the others are waiting for. Returns false if there is none.
    fn force_oldest(&mut self, next_positions: &NextPositions) -> bool {
        let firsts = self.waiting.values().filter_map(VecDeque::front).copied();
        let oldest = firsts.reduce(|a, b| if self.order(b, a) == Some(Ordering::Less) { b } else { a });
        // An even older record that did not fit into this commit may be the one that it waits for.
        let has_older = |record: RowId| {
            let mut others = next_positions.iter().filter(|(partition, _)| self.first_waiting(**partition).is_none());
            others.any(|(_, next)| self.context.chronology.precedes(Some(next), self.batch.position(record)))
        };
        let oldest = oldest.filter(|&record| !has_older(record));
        oldest.is_some_and(|record| self.apply_first_waiting(self.batch.event(record).partition, Round::Last))
    }

    /// Whether another partition may yet deliver a change from before this record. `is_open` says which can.
    fn may_be_early(&self, record: RowId, round: Round, is_open: impl Fn(i32) -> bool) -> bool {
        let position = self.batch.position(record);
        if round == Round::Last || position.is_none() {
            return false;
        }
        let is_past_record = |partition: i32| {
            let furthest = self.context.seen.furthest.get(&partition).map(String::as_str);
            let next = self.first_waiting(partition).map_or(furthest, |first| self.batch.position(first));
            round == Round::Again && self.context.chronology.precedes(position, next)
        };
        let mut others =
            self.context.partitions.iter().copied().filter(|&other| other != self.batch.event(record).partition);
        others.any(|other| is_open(other) && !is_past_record(other))
    }

    /// Returns false if the record must wait.
    fn apply(&mut self, record: RowId, round: Round) -> bool {
        let event = self.batch.event(record);
        let current = self.current.get(self.batch.sort_key(record)).copied();
        if let Some(current) = current.map(|current| self.batch.event(current)) {
            self.merged.found_scattered_key |=
                current.partition.min(event.partition) >= 0 && current.partition != event.partition;
        }
        if self.is_erased(record, current) {
            self.give_up_former_key(record);
            self.merged.superseded.extend(self.context.is_replay.then_some(record));
            return true;
        }
        let lost_to = current.filter(|&current| self.loses(record, current));
        let verdict = match lost_to {
            None => match self.check_key(record, current, round) {
                Verdict::Apply if event.op == Op::Upsert => self.complete(record, current, round),
                verdict => verdict,
            },
            Some(winner) if self.is_outranked(record, winner) => self.complete(record, current, round),
            Some(_) => Verdict::Apply,
        };
        match verdict {
            Verdict::Apply => self.take_effect(record, current, lost_to),
            Verdict::Wait => return false,
            Verdict::Pass => {}
            Verdict::Refuse(reason) => {
                let letter = event.letter(&self.context.state.settings.topic, reason);
                self.letters.add(&letter);
                self.merged.dead_letters.push(letter);
            }
            Verdict::Stop(error) => self.merged.stop = Stop::first(self.merged.stop.take(), Stop { record, error }),
        }
        true
    }

    fn take_effect(&mut self, record: RowId, current: Option<RowId>, lost_to: Option<RowId>) {
        let key = self.batch.sort_key(record);
        let rollup = &self.context.state.settings.rollup;
        self.give_up_former_key(record);
        self.keep_new_key(record);
        if let Some(winner) = lost_to {
            // A rollup counts even a record that comes late. Its other columns stay the later row's.
            if rollup.is_empty() || !self.is_live(record) || !self.is_live(winner) {
                self.keep_if_outranked(record, winner);
                self.merged.superseded.extend(self.context.is_replay.then_some(record));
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
        self.current.insert(key, record);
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
        if let Some((column, current)) = self.ordering.zip(current).filter(|_| self.ordering_value(record).is_none()) {
            self.fill(record, column, current);
        }
        self.current.insert(self.batch.sort_key(record), record);
    }

    fn is_erased(&self, record: RowId, current: Option<RowId>) -> bool {
        let batch = self.batch;
        let is_live = current.is_some_and(|current| self.is_live(current));
        self.context.erased.blocks(
            &self.context.state.source,
            batch.record_key(record),
            batch.event(record),
            batch.position(record),
            is_live,
        )
    }

    fn loses(&self, record: RowId, current: RowId) -> bool {
        let is_older = self.is_older(record, current);
        // A row that the source has made anew, or read anew for a snapshot, owes nothing to the values of an earlier one.
        let starts_afresh = || {
            let follows_delete = self.batch.event(record).is_create && !self.is_live(current);
            (follows_delete && self.order(record, current) != Some(Ordering::Less))
                || self.is_of_later_snapshot(record, current)
        };
        match self.ordering_value(record).zip(self.ordering_value(current)) {
            Some(_) if self.context.is_replay && is_older => true,
            Some((new, old)) if new != old && !starts_afresh() => new < old,
            _ => is_older,
        }
    }

    /// Whether the source made a record's change before another's.
    fn is_older(&self, record: RowId, current: RowId) -> bool {
        let new = self.batch.event(record);
        let old = self.batch.event(current);
        if new.partition == old.partition {
            // A record that is sent again is followed by the later ones again, but perhaps in another partition.
            let is_scattered = self.context.is_scattered || self.merged.found_scattered_key;
            let is_sent_again =
                || self.context.chronology.precedes_in_log(self.batch.position(record), self.batch.position(current));
            return if self.context.is_replay { new.offset < old.offset } else { is_scattered && is_sent_again() };
        }
        match self.order(record, current).or_else(|| self.order_by_kafka_time(record, current)) {
            // Both halves of a key change have one position, and the delete is the first.
            Some(Ordering::Equal) => new.gives_up_key && self.is_live(current),
            Some(order) => order == Ordering::Less,
            // Without positions, a dead letter cannot show that it is the newer.
            None => self.context.is_replay && !self.batch.is_change(current),
        }
    }

    /// Whether a record is a snapshot's row, and the other was written before that snapshot.
    fn is_of_later_snapshot(&self, record: RowId, current: RowId) -> bool {
        let event = self.batch.event(record);
        let snapshots = self.context.seen.snapshots.as_ref().filter(|_| event.snapshot.is_some());
        let start = snapshots.and_then(|snapshots| snapshots.runs.get(&event.partition)).map(|run| run.first.as_str());
        let place = |id: RowId| self.batch.position(id).map(|text| Position::parse(text).place);
        self.context.chronology.precedes(self.batch.position(current), start)
            && self.order(current, record) == Some(Ordering::Less)
            && place(current) != place(record)
    }

    fn fill(&mut self, record: RowId, column: usize, from: RowId) {
        let source = source_of(&self.merged.fills, from, column);
        self.merged.fills.entry(record).or_default().push((column, source));
    }

    /// A cell, with the values that this merge has filled in so far.
    fn merged_cell(&self, id: RowId, column: usize) -> (&'a dyn Array, usize) {
        self.batch.cell(source_of(&self.merged.fills, id, column), column)
    }

    fn ordering_value(&self, id: RowId) -> Option<Sortable<'a>> {
        let column = self.ordering?;
        self.batch.value(source_of(&self.merged.fills, id, column), column)
    }

    fn is_live(&self, id: RowId) -> bool {
        self.batch.event(id).op == Op::Upsert
    }

    fn order(&self, a: RowId, b: RowId) -> Option<Ordering> {
        self.context.chronology.order(self.batch.position(a), self.batch.position(b))
    }

    /// `None` unless both have Kafka's timestamp in place of a position.
    fn order_by_kafka_time(&self, a: RowId, b: RowId) -> Option<Ordering> {
        Some(self.batch.kafka_ms(a)?.cmp(&self.batch.kafka_ms(b)?))
    }

    fn time_ms(&self, id: RowId) -> Option<i64> {
        position::time_ms(self.batch.position(id))
    }
}
