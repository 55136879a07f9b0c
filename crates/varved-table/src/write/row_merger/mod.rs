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

use foldhash::HashMap;
use varved_core::changes::Op;
use varved_core::key::Sortable;
use varved_core::position::{self, Position};
use varved_core::schema::ROLLUP_COLUMN;
use varved_core::{DeadLetter, Error};

use super::batch::{At, Batch, Fills, source_of};
use super::deduplicate::{Beyond, Stop};
use super::refusals::Refusals;
use super::rollup::Chain;
use super::scene::Scene;
use crate::ledger::Offsets;
pub use kept::{Kept, Role};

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
pub struct Known {
    /// Each key's live row, or else its remembered delete.
    pub current: Vec<At>,
    /// The rows that earlier commits kept, oldest first.
    pub kept: Vec<At>,
    pub refusals: Refusals,
}

#[derive(Default)]
pub struct Played {
    /// For each key that changed: its last record that had an effect, and the row or delete that the key is left with.
    pub winners: HashMap<At, At>,
    pub fills: Fills,
    pub kept: Vec<Kept>,
    pub dead_letters: Vec<DeadLetter>,
    pub held_from: Offsets,
    pub superseded: Vec<At>,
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
    scene: &'a Scene,
    /// The column of `ordering_field`.
    ordering: Option<usize>,
    current: HashMap<&'a [u8], At>,
    /// By key, oldest first.
    kept: HashMap<&'a [u8], Vec<Kept>>,
    /// The displaced rows that are live again, each with the delete that brought it back.
    revived: HashMap<At, At>,
    refusals: Refusals,
    chains: HashMap<&'a [u8], Chain>,
    waiting: BTreeMap<i32, VecDeque<At>>,
    played: Played,
}

/// How often a record has been tried.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Try {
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
    pub fn new(batch: &'a Batch, known: Known, scene: &'a Scene) -> Self {
        let ordering = scene.state.settings.ordering_field.as_deref().and_then(|name| batch.schema.index_of(name));
        let current = known.current.iter().map(|&at| (batch.sort_key(at), at)).collect();
        let mut kept: HashMap<&[u8], Vec<Kept>> = HashMap::default();
        for &at in &known.kept {
            kept.entry(batch.sort_key(at)).or_default().push(Kept::stored(batch, at));
        }
        Self {
            batch,
            scene,
            ordering,
            current,
            kept,
            revived: HashMap::default(),
            refusals: known.refusals,
            chains: HashMap::default(),
            waiting: BTreeMap::new(),
            played: Played::default(),
        }
    }

    pub fn play(mut self, records: &[At], force: Force, beyond: &Beyond) -> Played {
        for &at in records {
            let partition = self.batch.event(at).partition;
            if self.waiting.contains_key(&partition) || !self.apply(at, Try::First) {
                self.waiting.entry(partition).or_default().push_back(at);
            }
        }
        while self.resume() || (self.may_force(force) && self.force_oldest(beyond)) {}

        let firsts = self.waiting.values().filter_map(VecDeque::front).map(|&at| self.batch.event(at));
        self.played.held_from = firsts.map(|event| (event.partition, event.offset)).collect();
        for at in self.current.into_values() {
            let record = self.revived.get(&at).copied().unwrap_or(at);
            if self.batch.is_change(record) {
                self.played.winners.insert(record, at);
            }
        }
        self.played.chains = self.chains.into_values().collect();
        self.played
    }

    /// Once a partition has used up its records, the one that the oldest wait needs may be the next that it has.
    fn may_force(&self, force: Force) -> bool {
        force == Force::All || (force == Force::Drained && !self.waiting.values().any(VecDeque::is_empty))
    }

    fn first_waiting(&self, partition: i32) -> Option<At> {
        self.waiting.get(&partition)?.front().copied()
    }

    /// Returns false if the partition has no waiting record, or its first must wait on.
    fn apply_first_waiting(&mut self, partition: i32, attempt: Try) -> bool {
        let is_applied = self.first_waiting(partition).is_some_and(|at| self.apply(at, attempt));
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
            while self.apply_first_waiting(partition, Try::Again) {
                has_moved = true;
            }
        }
        has_moved
    }

    /// Gives up on one wait, which may be all that the others are waiting for. Returns false if there is none.
    fn force_oldest(&mut self, beyond: &Beyond) -> bool {
        let firsts = self.waiting.values().filter_map(VecDeque::front).copied();
        let oldest = firsts.reduce(|a, b| if self.order(b, a) == Some(Ordering::Less) { b } else { a });
        // An even older record that did not fit into this commit may be the one that it waits for.
        let has_older = |at: At| {
            let mut others = beyond.iter().filter(|(partition, _)| self.first_waiting(**partition).is_none());
            others.any(|(_, next)| self.scene.chronology.precedes(Some(next), self.batch.position(at)))
        };
        let oldest = oldest.filter(|&at| !has_older(at));
        oldest.is_some_and(|at| self.apply_first_waiting(self.batch.event(at).partition, Try::Last))
    }

    /// Whether another partition may yet deliver a change from before this record. `is_open` says which can.
    fn may_be_early(&self, at: At, attempt: Try, is_open: impl Fn(i32) -> bool) -> bool {
        let position = self.batch.position(at);
        if attempt == Try::Last || position.is_none() {
            return false;
        }
        let is_past_record = |partition: i32| {
            let furthest = self.scene.seen.furthest.get(&partition).map(String::as_str);
            let next = self.first_waiting(partition).map_or(furthest, |first| self.batch.position(first));
            attempt == Try::Again && self.scene.chronology.precedes(position, next)
        };
        let mut others = self.scene.partitions.iter().copied().filter(|&other| other != self.batch.event(at).partition);
        others.any(|other| is_open(other) && !is_past_record(other))
    }

    /// Returns false if the record must wait.
    fn apply(&mut self, at: At, attempt: Try) -> bool {
        let event = self.batch.event(at);
        let before = self.current.get(self.batch.sort_key(at)).copied();
        if let Some(before) = before.map(|before| self.batch.event(before)) {
            self.played.found_scattered_key |=
                before.partition.min(event.partition) >= 0 && before.partition != event.partition;
        }
        if self.is_erased(at, before) {
            self.give_up_former_key(at);
            self.played.superseded.extend(self.scene.is_replay.then_some(at));
            return true;
        }
        let lost_to = before.filter(|&before| self.loses(at, before));
        let verdict = match lost_to {
            None => match self.check_key(at, before, attempt) {
                Verdict::Apply if event.op == Op::Upsert => self.complete(at, before, attempt),
                verdict => verdict,
            },
            Some(winner) if self.is_outranked(at, winner) => self.complete(at, before, attempt),
            Some(_) => Verdict::Apply,
        };
        match verdict {
            Verdict::Apply => self.take_effect(at, before, lost_to),
            Verdict::Wait => return false,
            Verdict::Pass => {}
            Verdict::Refuse(reason) => {
                let letter = event.letter(&self.scene.state.settings.topic, reason);
                self.refusals.add(&letter);
                self.played.dead_letters.push(letter);
            }
            Verdict::Stop(error) => self.played.stop = Stop::first(self.played.stop.take(), Stop { at, error }),
        }
        true
    }

    fn take_effect(&mut self, at: At, before: Option<At>, lost_to: Option<At>) {
        let key = self.batch.sort_key(at);
        let rollup = &self.scene.state.settings.rollup;
        self.give_up_former_key(at);
        self.keep_new_key(at);
        if let Some(winner) = lost_to {
            // A rollup counts even a record that comes late. Its other columns stay the later row's.
            if rollup.is_empty() || !self.is_live(at) || !self.is_live(winner) {
                self.keep_if_outranked(at, winner);
                self.played.superseded.extend(self.scene.is_replay.then_some(at));
                return;
            }
            for (column, name) in self.batch.schema.columns.iter().map(|column| &column.name).enumerate() {
                if !rollup.contains_key(name) && name != ROLLUP_COLUMN {
                    self.fill(at, column, winner);
                }
            }
        }
        if !self.is_live(at) {
            self.chains.remove(key);
            return self.delete(at, before);
        }
        let live_row = before.filter(|&before| self.is_live(before));
        if !rollup.is_empty() {
            self.chains.entry(key).or_insert_with(|| live_row.into_iter().collect()).push(at);
        }
        if let Some(row) = live_row {
            self.keep_if_displaced(at, row);
        }
        self.current.insert(key, at);
    }

    fn delete(&mut self, at: At, before: Option<At>) {
        if let Some(row) = before.filter(|&before| self.is_live(before)) {
            if self.delete_one_of_two(at, row) {
                return;
            }
            if self.batch.event(at).gives_up_key {
                self.keep_removed(at, row);
            }
        }
        // A delete that has no ordering value wins, and is remembered with the value of the row that it removed.
        if let Some((column, before)) = self.ordering.zip(before).filter(|_| self.ordering_value(at).is_none()) {
            self.fill(at, column, before);
        }
        self.current.insert(self.batch.sort_key(at), at);
    }

    fn is_erased(&self, at: At, before: Option<At>) -> bool {
        let batch = self.batch;
        let is_live = before.is_some_and(|before| self.is_live(before));
        self.scene.erased.blocks(
            &self.scene.state.source,
            batch.record_key(at),
            batch.event(at),
            batch.position(at),
            is_live,
        )
    }

    fn loses(&self, at: At, before: At) -> bool {
        let is_older = self.is_older(at, before);
        // A row that the source has made anew, or read anew for a snapshot, owes nothing to the values of an earlier one.
        let starts_afresh = || {
            let follows_delete = self.batch.event(at).is_create && !self.is_live(before);
            (follows_delete && self.order(at, before) != Some(Ordering::Less)) || self.is_of_later_snapshot(at, before)
        };
        match self.ordering_value(at).zip(self.ordering_value(before)) {
            Some(_) if self.scene.is_replay && is_older => true,
            Some((new, old)) if new != old && !starts_afresh() => new < old,
            _ => is_older,
        }
    }

    /// Whether the source made a record's change before another's.
    fn is_older(&self, at: At, before: At) -> bool {
        let new = self.batch.event(at);
        let old = self.batch.event(before);
        if new.partition == old.partition {
            // A record that is sent again is followed by the later ones again, but perhaps in another partition.
            let is_scattered = self.scene.is_scattered || self.played.found_scattered_key;
            let is_sent_again =
                || self.scene.chronology.precedes_in_log(self.batch.position(at), self.batch.position(before));
            return if self.scene.is_replay { new.offset < old.offset } else { is_scattered && is_sent_again() };
        }
        match self.order(at, before).or_else(|| self.order_by_kafka_time(at, before)) {
            // Both halves of a key change have one position, and the delete is the first.
            Some(Ordering::Equal) => new.gives_up_key && self.is_live(before),
            Some(order) => order == Ordering::Less,
            // Without positions, a dead letter cannot show that it is the newer.
            None => self.scene.is_replay && !self.batch.is_change(before),
        }
    }

    /// Whether a record is a snapshot's row, and the other was written before that snapshot.
    fn is_of_later_snapshot(&self, at: At, before: At) -> bool {
        let event = self.batch.event(at);
        let snapshots = self.scene.seen.snapshots.as_ref().filter(|_| event.snapshot.is_some());
        let start = snapshots.and_then(|snapshots| snapshots.runs.get(&event.partition)).map(|run| run.first.as_str());
        let place = |at: At| self.batch.position(at).map(|text| Position::parse(text).place);
        self.scene.chronology.precedes(self.batch.position(before), start)
            && self.order(before, at) == Some(Ordering::Less)
            && place(before) != place(at)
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
        self.scene.chronology.order(self.batch.position(a), self.batch.position(b))
    }

    /// `None` unless both have Kafka's timestamp in place of a position.
    fn order_by_kafka_time(&self, a: At, b: At) -> Option<Ordering> {
        Some(self.batch.kafka_ms(a)?.cmp(&self.batch.kafka_ms(b)?))
    }

    fn time_ms(&self, at: At) -> Option<i64> {
        position::time_ms(self.batch.position(at))
    }
}
