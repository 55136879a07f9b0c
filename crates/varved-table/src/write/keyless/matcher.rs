//! Deciding, record by record, which row each means in a table with no key.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use varved_core::changes::{Op, Sending, SnapshotMark};
use varved_core::position::{self, Chronology, Position};

use super::super::mode::{Force, WriteMode};
use super::super::remove::StoredAt;
use super::super::{snapshots, truncate};
use super::Record;
use super::equal_rows::{EqualRows, Row, RowHash, Wanted};
use super::repeats::{Judgement, Repeats};
use crate::ledger::{Offsets, Seen};
use crate::table::state::TableState;

/// What a record does. Each text is the id of a row.
#[derive(Clone)]
pub enum Effect {
    /// It changes no row, or is a dead letter already.
    AsItIs,
    /// It waits for a record in another partition, or behind one that does.
    Held,
    /// The table has its effect already.
    Nothing,
    /// No row has its old values.
    Unmatched,
    Adds,
    /// A row of a second snapshot, which the table has already.
    TakesOver(String),
    Removes(String),
    /// It removes this row, and adds its own.
    Replaces(String),
}

/// What becomes of a commit's records. The lists are in the order of reading.
pub struct Decisions {
    pub effects: Vec<Effect>,
    pub fingerprints: Vec<Vec<u64>>,
    pub held_from: Offsets,
    pub snapshot_run: Option<u64>,
}

/// A snapshot whose rows the table may have from earlier records.
#[derive(Clone)]
struct SecondSnapshot {
    chronology: Chronology,
    /// The position of one of its rows.
    position: String,
    /// Whether the connector has started again since the first snapshot. If the source was idle, both have one place.
    is_of_later_run: bool,
}

impl SecondSnapshot {
    /// The snapshot of this row, unless it is the topic's first.
    fn of_row(seen: &Seen, position: &str, run: Option<u64>) -> Option<Self> {
        let chronology = seen.chronology();
        let earlier = seen.snapshots.iter().flat_map(|snapshots| [&snapshots.earliest, &snapshots.initial]).flatten();
        let has_earlier_rows = earlier.into_iter().any(|earlier| snapshots::is_before(&chronology, earlier, position));
        let is_of_later_run = run.zip(seen.snapshot_run).is_some_and(|(run, first)| run != first);
        let is_second = has_earlier_rows || is_of_later_run || seen.reload.is_some();
        is_second.then(|| Self { chronology, position: position.into(), is_of_later_run })
    }

    /// The latest that earlier commits have had rows of.
    fn latest(seen: &Seen) -> Option<Self> {
        Self::of_row(seen, snapshots::latest_snapshot(seen)?, None)
    }

    /// Whether a row at this position has yet to be sent by the snapshot.
    fn is_after(&self, position: Option<&str>) -> bool {
        let Some(position) = position else { return true };
        snapshots::is_before(&self.chronology, position, &self.position)
            || (self.is_of_later_run && position::time_ms(Some(position)) < position::time_ms(Some(&self.position)))
    }

    /// Whether the snapshot's rows show the effect of a change. The connector streams such changes after a blocking
    /// snapshot. A transaction that was open during the snapshot has a lower place too, but a later time.
    fn includes(&self, change: Option<&str>) -> bool {
        let snapshot = Position::parse(&self.position);
        change.map(Position::parse).is_some_and(|change| {
            change.order_by_place(snapshot) == Some(Ordering::Less) && change.time_ms < snapshot.time_ms
        })
    }
}

fn sending_of(record: &Record) -> Option<Sending> {
    record.event.note.as_ref()?.sending.filter(|_| matches!(record.event.op, Op::Upsert | Op::Delete))
}

fn is_snapshot_row(record: &Record) -> bool {
    record.event.snapshot.is_some() || record.event.is_unmarked_read()
}

/// The stored rows that these records may remove or take over.
pub fn wanted_rows(seen: &Seen, records: &[Record]) -> Wanted {
    let mut counts: HashMap<RowHash, usize> = HashMap::default();
    let mut latest = SecondSnapshot::latest(seen);
    for record in records {
        let mut hash = record.removes;
        if is_snapshot_row(record)
            && let Some((position, sending)) = record.position.as_deref().zip(sending_of(record))
            && let Some(snapshot) = SecondSnapshot::of_row(seen, position, sending.run)
        {
            latest = Some(snapshot);
            hash = record.adds.as_ref().map(|(_, hash)| *hash);
        }
        if let Some(hash) = hash {
            *counts.entry(hash).or_default() += 1;
        }
    }
    let is_outdated = move |position: Option<&str>| latest.as_ref().is_some_and(|latest| latest.is_after(position));
    Wanted { counts, is_outdated: Box::new(is_outdated) }
}

pub struct Matcher {
    state: Arc<TableState>,
    /// What the table has learnt, also from the snapshot rows and changes of this commit so far.
    seen: Seen,
    chronology: Chronology,
    /// The topic's partitions. Files do not say which there are.
    partitions: Vec<i32>,
    mode: WriteMode,
    rows: EqualRows,
    repeats: Repeats,
    second_snapshot: Option<SecondSnapshot>,
    /// For each partition whose snapshot rows have ended: the position of the last one.
    ended_runs: BTreeMap<i32, String>,
    /// For each partition: the position of its latest snapshot row, while more may follow.
    open_runs: BTreeMap<i32, String>,
    /// For each partition with records in this commit: the position of the one that it waits at, or else of its last.
    reached: BTreeMap<i32, String>,
}

impl Matcher {
    pub fn new(
        state: Arc<TableState>,
        partitions: Vec<i32>,
        mode: WriteMode,
        rows: EqualRows,
        repeats: Repeats,
    ) -> Self {
        let seen = Seen::clone(&state.source.seen());
        let runs_that = |is_over: bool| {
            let runs = seen.snapshots.iter().flat_map(|snapshots| &snapshots.runs);
            runs.filter(|(_, run)| run.is_over == is_over)
                .map(|(&partition, run)| (partition, run.last.clone()))
                .collect()
        };
        Self {
            chronology: seen.chronology(),
            second_snapshot: SecondSnapshot::latest(&seen),
            ended_runs: runs_that(true),
            open_runs: runs_that(false),
            reached: BTreeMap::new(),
            state,
            seen,
            partitions,
            mode,
            rows,
            repeats,
        }
    }

    /// `order` has the indexes of all the records, in the order of the source.
    pub fn decide(mut self, records: &[Record], order: Vec<usize>) -> Decisions {
        let mut effects = vec![Effect::Held; records.len()];
        let mut fingerprints = vec![Vec::new(); records.len()];
        let mut held_from = Offsets::new();
        self.reached
            .extend(records.iter().filter_map(|record| Some((record.event.partition, record.position.clone()?))));
        for index in order {
            let record = &records[index];
            let partition = record.event.partition;
            if held_from.contains_key(&partition) {
                continue;
            }
            let mut judgement = Judgement::default();
            effects[index] = match sending_of(record) {
                None => Effect::AsItIs,
                Some(sending) if is_snapshot_row(record) => self.snapshot_row(record, sending),
                Some(sending) => {
                    judgement = self.repeats.judge(record, sending);
                    if judgement.is_repeat { Effect::Nothing } else { self.change(record) }
                }
            };
            if matches!(effects[index], Effect::Held) {
                held_from.insert(partition, record.event.offset);
                self.reached.extend(record.position.clone().map(|position| (partition, position)));
            } else if !matches!(effects[index], Effect::Unmatched) {
                self.repeats.remember(&judgement.fingerprints);
                fingerprints[index] = judgement.fingerprints;
            }
        }
        Decisions { effects, fingerprints, held_from, snapshot_run: self.seen.snapshot_run }
    }

    fn snapshot_row(&mut self, record: &Record, sending: Sending) -> Effect {
        let partition = record.event.partition;
        let position = record.position.as_deref().unwrap_or_default();
        let is_of_ended_run = self.ended_runs.get(&partition).is_some_and(|last| last == position);
        if is_of_ended_run && record.event.snapshot.is_some() {
            return Effect::Nothing;
        }
        let runs =
            if record.event.snapshot == Some(SnapshotMark::Last) { &mut self.ended_runs } else { &mut self.open_runs };
        runs.insert(partition, position.into());

        let snapshot = SecondSnapshot::of_row(&self.seen, position, sending.run);
        self.seen.snapshot_run = self.seen.snapshot_run.or(sending.run);
        self.note_earliest(record);
        let Some((id, hash)) = record.adds.clone() else { return Effect::AsItIs };
        let mut known = None;
        if let Some(snapshot) = snapshot {
            known = self.rows.take(hash, |row| snapshot.is_after(row.position.as_deref()));
            self.second_snapshot = Some(snapshot);
        }
        self.rows.add(hash, Row { id: known.clone().unwrap_or(id), position: record.position.clone() });
        known.map_or(Effect::Adds, Effect::TakesOver)
    }

    /// Notes where the topic begins, so that a later snapshot in this very commit is known to be a second one.
    fn note_earliest(&mut self, record: &Record) {
        let earliest = &mut self.seen.snapshots.get_or_insert_default().earliest;
        if earliest.is_none() {
            earliest.clone_from(&record.position);
        }
    }

    fn change(&mut self, record: &Record) -> Effect {
        let partition = record.event.partition;
        self.ended_runs.extend(self.open_runs.remove_entry(&partition));
        self.note_earliest(record);
        if self.is_truncated(record) {
            return Effect::AsItIs;
        }
        let position = record.position.as_deref();
        let snapshot = self.second_snapshot.clone();
        let is_outdated =
            |row: &Row| snapshot.as_ref().is_some_and(|snapshot| snapshot.is_after(row.position.as_deref()));
        if snapshot.as_ref().is_some_and(|snapshot| snapshot.includes(position)) {
            // All that is left to do is to remove an old row that the snapshot, rightly, lacks.
            return record
                .removes
                .and_then(|hash| self.rows.take(hash, is_outdated))
                .map_or(Effect::Nothing, Effect::Removes);
        }
        let mut removed = None;
        if let Some(hash) = record.removes {
            // An outdated row may yet be taken over by a row of the snapshot that is still to be read.
            removed = self.rows.take(hash, |row| !is_outdated(row));
            if removed.is_none() && self.may_be_early(record) {
                return Effect::Held;
            }
            removed = removed.or_else(|| self.rows.take(hash, |_| true));
            // Before its snapshot, a staging table has few of the rows that records change.
            let is_before_reload = self.seen.reload.is_some() && snapshot.is_none();
            if removed.is_none() {
                return if is_before_reload { Effect::Nothing } else { Effect::Unmatched };
            }
        }
        if let Some((id, hash)) = record.adds.clone() {
            self.rows.add(hash, Row { id, position: record.position.clone() });
        }
        match removed {
            None => Effect::Adds,
            Some(row) if record.adds.is_some() => Effect::Replaces(row),
            Some(row) => Effect::Removes(row),
        }
    }

    fn is_truncated(&self, record: &Record) -> bool {
        let position = record.position.as_deref().unwrap_or_default();
        let change = StoredAt { partition: record.event.partition, offset: record.event.offset, position };
        let truncate = self.state.source.truncate.as_ref();
        truncate.is_some_and(|truncate| truncate::is_before(&self.chronology, change, truncate) == Some(true))
    }

    /// Whether another partition may still bring a record from before this one.
    fn may_be_early(&self, record: &Record) -> bool {
        let WriteMode::Stream(force, next_positions) = &self.mode else { return false };
        let is_behind = |position: &String| self.chronology.precedes(Some(position), record.position.as_deref());
        let may_have_earlier = |partition: &i32| match self.reached.get(partition) {
            _ if next_positions.get(partition).is_some_and(is_behind) => true,
            Some(reached) => is_behind(reached),
            None => *force == Force::No && self.seen.furthest.get(partition).is_none_or(is_behind),
        };
        let is_other = |partition: &&i32| **partition != record.event.partition;
        match force {
            Force::All => false,
            Force::No if self.partitions.is_empty() => true,
            _ => self.partitions.iter().filter(is_other).any(may_have_earlier),
        }
    }
}
