//! Records that wait for another partition.
//!
//! Kafka does not order partitions, so a record may be read before an earlier change that it depends on. Such a record
//! waits, and holds back the rest of its partition. It only ever waits for a record that the source wrote before it, so
//! no two partitions wait for each other.

use std::cmp::Ordering;
use std::collections::VecDeque;

use super::RowMerger;
use crate::write::batch::RowId;
use crate::write::mode::{Force, NextPositions};

/// How far the merge has come when a record is tried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    /// The batch may still have the record that this one needs.
    First,
    /// Every record of the batch has been applied, or waits.
    Again,
    /// The record may wait no longer.
    Last,
}

impl RowMerger<'_> {
    /// Applies every record that can be, and leaves the others in `waiting`.
    pub(super) fn apply_all(&mut self, records: &[RowId], force: Force, next_positions: &NextPositions) {
        for &record in records {
            let partition = self.batch.event(record).partition;
            if self.waiting.contains_key(&partition) || !self.apply(record, Round::First) {
                self.waiting.entry(partition).or_default().push_back(record);
            }
        }
        while self.resume() || (self.may_force(force) && self.force_oldest(next_positions)) {}
    }

    /// Whether a wait may be given up. After a drain it may not once a waiting partition has used up its records, since
    /// that partition's next record may be the one that the oldest wait needs.
    fn may_force(&self, force: Force) -> bool {
        force == Force::All || (force == Force::Drained && !self.waiting.values().any(VecDeque::is_empty))
    }

    pub(super) fn first_waiting(&self, partition: i32) -> Option<RowId> {
        self.waiting.get(&partition)?.front().copied()
    }

    /// Returns false if the partition has no waiting record, or its first must go on waiting.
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
        let older = |a, b| if self.order(b, a) == Some(Ordering::Less) { b } else { a };
        let Some(oldest) = firsts.reduce(older) else { return false };
        // An even older record that did not fit into this commit may be the one that it waits for.
        let mut others = next_positions.iter().filter(|(partition, _)| self.first_waiting(**partition).is_none());
        if others.any(|(_, next)| self.context.chronology.precedes(Some(next), self.batch.position(oldest))) {
            return false;
        }
        self.apply_first_waiting(self.batch.event(oldest).partition, Round::Last)
    }

    /// Whether another partition may yet deliver a change from before this record. `is_open` says which can.
    pub(super) fn may_be_early(&self, record: RowId, round: Round, is_open: impl Fn(i32) -> bool) -> bool {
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
}
