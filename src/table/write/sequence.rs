//! Plays the records of tangled keys one by one, against what is stored.
//!
//! **Placeholders.** PostgreSQL leaves a large value out of an update that did not change it. The value is taken from
//! the key's row before the update.
//!
//! **Key changes.** `UPDATE t SET id = 2 WHERE id = 1` is a delete of 1 and a create of 2, often in different Kafka
//! partitions, and the create can hold placeholders whose values lived under 1.
//!
//! - If the delete comes first, the row that it removes is kept, for the create to find in this commit or a later one.
//! - If the create comes first, the stored row of 1 will not do, since updates to it may still be waiting before the
//!   delete. So the create holds back its partition until the delete has come. Debezium sends the delete first, so no
//!   two partitions can wait for each other.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::batch::{At, Batch, Fills, source_of};
use super::rollup::Chain;
use crate::hudi::key::Sortable;
use crate::ledger::{Erasure, Offsets};
use crate::schema::ROLLUP_COLUMN;
use crate::table::state::State;
use crate::table::{DeadLetter, NO_PARTITION, Note, Op, RESTORED, position};

/// Whether key changes stop waiting for their deletes.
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
pub struct Known {
    /// Each key's live row, or else its remembered delete.
    pub current: Vec<At>,
    /// Rows that gave up their keys in earlier commits, oldest first.
    pub kept: Vec<At>,
}

#[derive(Default)]
pub struct Played {
    /// The records that are their key's last word.
    pub winners: HashSet<At>,
    pub fills: Fills,
    /// The delete half of each key change whose create has not come, and the row that it removed.
    pub kept: Vec<(At, At)>,
    pub dead_letters: Vec<DeadLetter>,
    pub held_from: Offsets,
    pub superseded: Vec<At>,
    /// In a table with a `rollup`: one for each winner that is a row.
    pub chains: Vec<Chain>,
}

pub struct Sequence<'a> {
    batch: &'a Batch,
    state: &'a State,
    /// The column of `ordering_field`.
    ordering: Option<usize>,
    is_replay: bool,
    current: HashMap<&'a [u8], At>,
    /// By the old key and the position, which both halves share.
    kept: HashMap<(&'a [u8], Option<&'a str>), At>,
    claimed: HashSet<At>,
    chains: HashMap<&'a [u8], Chain>,
    played: Played,
}

/// Where a record's placeholders get their values.
enum Source {
    Row(At),
    /// The delete half of its key change is still to come.
    Wait,
    /// The connector sent it again, and its row has been deleted since.
    Redelivered,
    Missing,
}

impl<'a> Sequence<'a> {
    pub fn new(batch: &'a Batch, known: &Known, state: &'a State, is_replay: bool) -> Self {
        let ordering = state.settings.ordering_field.as_deref().and_then(|name| batch.schema.index_of(name));
        let current = known.current.iter().map(|&at| (batch.sort_key(at), at)).collect();
        let kept = known.kept.iter().map(|&at| ((batch.sort_key(at), batch.position(at)), at)).collect();
        Self {
            batch,
            state,
            ordering,
            is_replay,
            current,
            kept,
            claimed: HashSet::default(),
            chains: HashMap::default(),
            played: Played::default(),
        }
    }

    pub fn play(mut self, records: &[At], force: Force) -> Played {
        let mut waiting: BTreeMap<i32, VecDeque<At>> = BTreeMap::new();
        for &at in records {
            let partition = self.batch.event(at).partition;
            if waiting.contains_key(&partition) || !self.apply(at, false) {
                waiting.entry(partition).or_default().push_back(at);
            }
        }
        // Once a partition has used up its records, the delete that the oldest wait needs may be the next that it has.
        let may_force = |waiting: &BTreeMap<i32, VecDeque<At>>| {
            force == Force::All || (force == Force::Drained && !waiting.values().any(VecDeque::is_empty))
        };
        while self.resume(&mut waiting) || (may_force(&waiting) && self.force_oldest(&mut waiting)) {}

        let firsts = waiting.values().filter_map(VecDeque::front).map(|&at| self.batch.event(at));
        self.played.held_from = firsts.map(|event| (event.partition, event.offset)).collect();
        self.played.winners = self.current.into_values().filter(|&at| self.batch.is_record(at)).collect();
        self.played.chains = self.chains.into_values().collect();
        self.played.kept.retain(|(_, row)| !self.claimed.contains(row));
        self.played
    }

    /// Returns whether any waiting record could go on.
    fn resume(&mut self, waiting: &mut BTreeMap<i32, VecDeque<At>>) -> bool {
        let mut has_moved = false;
        for queue in waiting.values_mut() {
            while queue.pop_front_if(|at| self.apply(*at, false)).is_some() {
                has_moved = true;
            }
        }
        has_moved
    }

    /// Gives up on one wait, which may be all that the others are waiting for. Returns false if there is none.
    fn force_oldest(&mut self, waiting: &mut BTreeMap<i32, VecDeque<At>>) -> bool {
        let position = |queue: &VecDeque<At>| self.batch.position(queue[0]);
        let queues = waiting.values_mut().filter(|queue| !queue.is_empty());
        let oldest = queues.reduce(|a, b| if position::precedes(position(b), position(a)) { b } else { a });
        oldest.and_then(VecDeque::pop_front).is_some_and(|at| self.apply(at, true))
    }

    /// Returns false if the record must wait.
    fn apply(&mut self, at: At, force: bool) -> bool {
        let (event, key) = (self.batch.event(at), self.batch.sort_key(at));
        let before = self.current.get(key).copied();
        let (lost_to, is_rollup) =
            (before.filter(|&before| self.loses(at, before)), !self.state.settings.rollup.is_empty());
        // A rollup counts even a record that comes late.
        let still_counts = |winner: At| is_rollup && self.is_live(at) && self.is_live(winner);
        if self.is_erased(at, before) || lost_to.is_some_and(|winner| !still_counts(winner)) {
            self.played.superseded.extend(self.is_replay.then_some(at));
            return true;
        }
        if event.op != Op::Upsert {
            self.chains.remove(key);
            self.delete(at, before);
        } else if let Some(winner) = lost_to {
            let (schema, rollup) = (&self.batch.schema, &self.state.settings.rollup);
            let is_plain = |&column: &usize| {
                let name = &schema.columns[column].name;
                !rollup.contains_key(name) && name != ROLLUP_COLUMN
            };
            (0..schema.columns.len()).filter(is_plain).for_each(|column| self.fill(at, column, winner));
        } else if let Some(note) = event.note.as_ref().filter(|_| event.partition == NO_PARTITION) {
            // The row's file lacks these columns. A new key has no values to keep, so its nulls stay.
            if let Some(row) = before.filter(|&before| self.is_live(before)) {
                let lacking = note.unavailable.iter().filter_map(|name| self.batch.schema.index_of(name));
                lacking.for_each(|column| self.fill(at, column, row));
            }
        } else if let Some(note) = &event.note {
            match self.source_for(at, before, note, force) {
                Source::Row(row) => note
                    .unavailable
                    .iter()
                    .filter_map(|name| self.batch.schema.index_of(name))
                    .for_each(|column| self.fill(at, column, row)),
                Source::Wait => return false,
                Source::Redelivered => return true,
                Source::Missing => {
                    self.played.dead_letters.push(note.letter.clone());
                    return true;
                }
            }
        }
        if is_rollup && self.is_live(at) {
            let stored = before.filter(|&before| self.is_live(before));
            self.chains.entry(key).or_insert_with(|| stored.into_iter().collect()).push(at);
        }
        self.current.insert(key, at);
        true
    }

    fn delete(&mut self, at: At, before: Option<At>) {
        let Some(before) = before else { return };
        if self.batch.event(at).gives_up_key && self.is_live(before) && self.batch.event(before).partition != RESTORED {
            self.kept.insert((self.batch.sort_key(at), self.batch.position(at)), before);
            self.played.kept.push((at, before));
        }
        // A delete that has no ordering value wins, and is remembered with the value of the row that it removed.
        if let Some(column) = self.ordering.filter(|_| self.ordering_value(at).is_none()) {
            self.fill(at, column, before);
        }
    }

    fn is_erased(&self, at: At, before: Option<At>) -> bool {
        let (batch, is_live) = (self.batch, before.is_some_and(|before| self.is_live(before)));
        let blocks = |erasure: &Arc<Erasure>| {
            erasure.blocks(&self.state.cursor, batch.record_key(at), batch.event(at), batch.position(at), is_live)
        };
        self.state.erasures.iter().any(blocks)
    }

    fn loses(&self, at: At, before: At) -> bool {
        let (new, old) = (self.batch.event(at), self.batch.event(before));
        let is_older = match self.order(at, before) {
            _ if new.partition == old.partition => self.is_replay && new.offset < old.offset,
            Some(order) => order == Ordering::Less,
            // Without positions, a dead letter cannot show that it is the newer.
            None => self.is_replay && !self.batch.is_record(before),
        };
        match self.ordering_value(at).zip(self.ordering_value(before)) {
            Some((new, old)) if new != old && !(self.is_replay && is_older) => new < old,
            _ => is_older,
        }
    }

    fn source_for(&mut self, at: At, before: Option<At>, note: &'a Note, force: bool) -> Source {
        let is_since = |other: &At| matches!(self.order(*other, at), Some(Ordering::Greater | Ordering::Equal));
        // A row at or past this position shows that the connector is sending the record again.
        match (before, &note.old_key) {
            // The source has moved on from what a restore brought back.
            (Some(row), None) if self.batch.event(row).partition == RESTORED => Source::Missing,
            (Some(row), old_key) if self.is_live(row) && (old_key.is_none() || is_since(&row)) => Source::Row(row),
            (Some(delete), _) if is_since(&delete) => Source::Redelivered,
            (_, None) => Source::Missing,
            (_, Some((old_key, _))) => {
                let old = self.current.get(&old_key[..]).copied();
                let is_deleted = old.is_some_and(|old| !self.is_live(old));
                let kept = |position| self.kept.get(&(&old_key[..], position)).copied();
                // A tombstone has no position.
                if let Some(row) = kept(self.batch.position(at)).or_else(|| kept(None).filter(|_| is_deleted)) {
                    self.claimed.insert(row);
                    return Source::Row(row);
                }
                match old {
                    Some(old) if is_since(&old) => Source::Missing,
                    _ if !force => Source::Wait,
                    Some(old) if !is_deleted => {
                        let DeadLetter { topic, partition, offset, .. } = &note.letter;
                        tracing::warn!(
                            "{topic} partition {partition} offset {offset}: a key change's delete has not come, so its unchanged values are taken from the old key's stored row"
                        );
                        Source::Row(old)
                    }
                    _ => Source::Missing,
                }
            }
        }
    }

    fn fill(&mut self, at: At, column: usize, from: At) {
        let source = source_of(&self.played.fills, from, column);
        self.played.fills.entry(at).or_default().push((column, source));
    }

    fn ordering_value(&self, at: At) -> Option<Sortable<'a>> {
        let column = self.ordering?;
        self.batch.value(source_of(&self.played.fills, at, column), column)
    }

    fn is_live(&self, at: At) -> bool {
        self.batch.event(at).op == Op::Upsert
    }

    fn order(&self, a: At, b: At) -> Option<Ordering> {
        position::order(self.batch.position(a), self.batch.position(b))
    }
}
