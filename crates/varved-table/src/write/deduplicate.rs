//! From a batch of records to one whole, winning row or delete for each key.
//!
//! Every merge rule is applied here, before the commit, so stock readers only ever need "the last commit wins".
//!
//! For most keys the last record wins, and nothing is read. `lookup_plan` finds the other keys, `stored_rows` reads
//! their rows together, and `row_merger` applies their records one by one.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::changes::REPAIRED;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::Settings;
use varved_core::env::lock;
use varved_core::error::Remedy;
use varved_core::position;
use varved_core::{DeadLetter, Error, Result};

use super::batch::{Batch, OutputRow, RowId};
use super::context::CommitContext;
use super::counted::{self, Tally};
use super::duplicate_keys::OpenInserts;
use super::lookup_plan::{Findings, LookupPlan};
use super::mode::{Force, NextPositions, WriteMode};
use super::recent_keys::{LatenessCheck, RecentKeys};
use super::rollup::Overflow;
use super::row_merger::{KeepReason, KeptRow, Merged, RowMerger};
use super::stored_rows::{LookedUp, expiring_keys, look_up};
use super::toast;
use super::{TopicInfo, former_keys, observe, rollup};
use crate::ledger::{Offsets, Seen};
use crate::rows::FastKey;
use crate::rows::{KeySet, Reader};
use crate::table::state::TableState;

const UNSURE_TOMBSTONE: &str = "it is a tombstone, but this topic's Kafka keys are not the table's key";

/// A record that the table cannot pass.
pub struct Stop {
    pub record: RowId,
    pub error: Error,
}

impl Stop {
    /// Puts this stop in `earliest`, unless the one there was read no later.
    pub fn keep_if_earliest(self, earliest: &mut Option<Self>) {
        if earliest.as_ref().is_none_or(|known| self.record < known.record) {
            *earliest = Some(self);
        }
    }
}

/// A batch, with the outcome for each of its keys.
pub struct Deduplicated {
    pub batch: Batch,
    /// Each key's winning row or delete, in key order.
    pub winners: Vec<RowId>,
    /// The winners that are deletes.
    pub deletes: Vec<RowId>,
    /// In a table with a history: every change that took effect. Those of one key are in their order.
    pub changes: Vec<OutputRow>,
    /// The winners' keys.
    pub keys: Arc<KeySet>,
    /// The rows for the commit's file of kept rows, in key order.
    pub kept: Vec<OutputRow>,
    /// Sorted by partition and offset.
    pub dead_letters: Vec<DeadLetter>,
    /// By partition, the first offset that this commit leaves out.
    pub held_from: Offsets,
    /// The partitions and offsets of replayed records whose keys had changed since.
    pub superseded: Vec<(i32, i64)>,
    /// In a rollup or a table with no key: the records that count.
    pub counted: Vec<counted::CountedRecord>,
    /// What the table has learnt once this is committed.
    pub seen: Seen,
    /// If a record stops the table, nothing else here may be committed.
    pub stop: Option<Stop>,
}

impl Deduplicated {
    /// Rows and deletes that win whatever is stored. No two may have one key.
    pub fn settled(mut batch: Batch, state: &TableState) -> Result<Self> {
        batch.conform()?;
        let mut winners: Vec<RowId> = batch.records().collect();
        winners.sort_unstable_by_key(|&id| FastKey::new(batch.sort_key(id)));
        let mut seen = Arc::unwrap_or_clone(observe::seen_by(state));
        for part in batch.record_parts().iter().filter(|part| {
            part.events.iter().any(|event| event.partition == REPAIRED) && state.settings.history_of.is_none()
        }) {
            toast::observe(&mut seen, part);
            // With this mark, a record from before the rows' position is compared with them, and loses.
            let position = part
                .position(0)
                .filter(|&new| !position::precedes(Some(new), seen.furthest.get(&REPAIRED).map(String::as_str)));
            seen.furthest.extend(position.map(|position| (REPAIRED, position.into())));
        }
        Ok(Self {
            deletes: winners.iter().copied().filter(|&id| batch.event(id).op != Op::Upsert).collect(),
            changes: if state.settings.history {
                winners.iter().copied().map(OutputRow::from).collect()
            } else {
                Vec::new()
            },
            keys: Arc::new(batch.key_set(&winners)),
            kept: Vec::new(),
            dead_letters: Vec::new(),
            held_from: Offsets::new(),
            superseded: Vec::new(),
            counted: Vec::new(),
            stop: None,
            batch,
            winners,
            seen,
        })
    }
    /// The records that the commit covers, in the order of reading.
    pub fn records(&self) -> impl Iterator<Item = (&ChangeBatch, usize)> {
        covered(&self.batch, &self.held_from)
    }

    /// The first dead letter in the order of reading that the source will not heal, and how many records come before it.
    pub fn first_dead_letter(&self, settings: &Settings) -> Option<(usize, &DeadLetter)> {
        if self.dead_letters.is_empty() {
            return None;
        }
        let records = self.batch.records().enumerate();
        let mut letters =
            records.filter_map(|(before, id)| Some((before, letter_of(&self.dead_letters, &self.batch, id)?)));
        letters.find(|(_, letter)| !settings.heals(letter))
    }

    /// The Kafka partitions that have records left for a later commit.
    pub fn held_partitions(&self) -> BTreeSet<i32> {
        self.held_from.keys().copied().collect()
    }

    pub fn is_upsert(&self, id: RowId) -> bool {
        self.batch.event(id).op == Op::Upsert
    }
}

/// A record's letter, among letters that are sorted by partition and offset.
fn letter_of<'a>(letters: &'a [DeadLetter], batch: &Batch, id: RowId) -> Option<&'a DeadLetter> {
    let event = batch.event(id);
    let found =
        letters.binary_search_by_key(&(event.partition, event.offset), |letter| (letter.partition, letter.offset));
    Some(&letters[found.ok()?])
}

/// Whether a record is left for a later commit.
fn is_held(batch: &Batch, held_from: &Offsets, id: RowId) -> bool {
    !held_from.is_empty()
        && held_from.get(&batch.event(id).partition).is_some_and(|&first| batch.event(id).offset >= first)
}

fn covered<'a>(batch: &'a Batch, held_from: &'a Offsets) -> impl Iterator<Item = (&'a ChangeBatch, usize)> {
    batch.records().filter(|&id| !is_held(batch, held_from, id)).map(|id| batch.locate(id))
}

/// A batch whose lookups are planned, and not yet made.
struct Planned {
    batch: Batch,
    context: CommitContext,
    plan: LookupPlan,
    /// In a rollup: the records that it has not counted before.
    new_records: Vec<counted::CountedRecord>,
}

pub async fn deduplicate(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &TopicInfo,
    batch: Batch,
    mode: &WriteMode,
) -> Result<Deduplicated> {
    let mut planned = plan_lookups(reader, state, origin, batch, mode).await?;
    let looked_up = look_up(reader, &mut planned.batch, &planned.context, &planned.plan, mode).await?;
    let mode = mode.clone();
    reader.table.env().cpu.run(move || finish(planned, looked_up, &mode)).await
}

async fn plan_lookups(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &TopicInfo,
    mut batch: Batch,
    mode: &WriteMode,
) -> Result<Planned> {
    let cpu = reader.table.env().cpu;
    let mut batch = cpu.run(move || batch.conform().map(|()| batch)).await?;
    former_keys::find(reader, state, &mut batch).await?;
    let mut counted = Vec::new();
    if !state.settings.rollup.is_empty() {
        let positions = batch.records().filter_map(|id| batch.position(id));
        counted = counted::load(&reader.table, state, &state.source.seen().chronology(), positions).await?;
    }
    let open_inserts = OpenInserts::find(reader, state, &batch).await?;
    let expiring_keys = expiring_keys(reader, state).await?;
    let recent_keys = RecentKeys::cached(&reader.table, state);
    let state = state.clone();
    let origin = origin.clone();
    let mode = mode.clone();
    let make_plan = move || {
        let tally = if state.settings.rollup.is_empty() { Tally::default() } else { Tally::of(&batch, &counted) };
        let context = CommitContext::new(state, &origin, &batch, &mode);
        let recent_keys = recent_keys.as_deref().map(lock);
        // Another commit may have added to the recent keys meanwhile, and dropped older ones.
        let recent_keys = recent_keys.as_deref().filter(|recent_keys| recent_keys.are_of(&context.state));
        let lateness_check =
            LatenessCheck::new(&context.chronology, &context.seen_before.furthest, recent_keys, context.is_scattered);
        let findings = Findings { repeats: tally.repeats, open_inserts, expiring_keys };
        let plan = LookupPlan::of(&batch, &context, &lateness_check, &findings);
        Ok(Planned { batch, context, plan, new_records: tally.new_records })
    };
    cpu.run(make_plan).await
}

/// Merges the records with the stored rows. This is all CPU work.
fn finish(planned: Planned, looked_up: LookedUp, mode: &WriteMode) -> Result<Deduplicated> {
    let Planned { mut batch, context, plan, new_records: mut counted } = planned;
    let merger = RowMerger::new(&batch, looked_up, &context);
    let mut merged = match mode {
        WriteMode::Stream(force, next_positions) => merger.merge(&plan.needs_lookup, *force, next_positions),
        _ => merger.merge(&plan.needs_lookup, Force::All, &NextPositions::new()),
    };
    let winners = winners(&batch, &plan, &merged);
    let is_included = |id: RowId| !is_held(&batch, &merged.held_from, id);

    let mut dead_letters = std::mem::take(&mut merged.dead_letters);
    let mut stop = merged.stop.take().map(|stop| stop_at(&batch, stop.record, stop.error));
    for record in plan.refused.iter().copied().filter(|&id| is_included(id)) {
        let Some(note) = &batch.event(record).note else { continue };
        if note.stops && !context.is_replay {
            Stop { record, error: Error::input(note.letter.describe()) }.keep_if_earliest(&mut stop);
        }
        dead_letters.push(match note.key_doubt {
            Some(_) => DeadLetter { reason: UNSURE_TOMBSTONE.into(), ..note.letter.clone() },
            None => note.letter.clone(),
        });
    }
    let dead_letters = sorted_and_erased(dead_letters, &context);
    counted.retain(|new| is_included(new.record) && letter_of(&dead_letters, &batch, new.record).is_none());

    let superseded = plan.superseded.iter().chain(&merged.superseded).map(|&id| batch.event(id));
    let superseded = superseded.map(|event| (event.partition, event.offset)).collect();
    let keys = Arc::new(batch.key_set(&winners));
    let deletes = winners.iter().copied().filter(|&id| batch.event(id).op != Op::Upsert).collect();
    let state = context.state.clone();
    let changes = if state.settings.history { changes(&batch, &plan, &merged, &context) } else { Vec::new() };
    let seen = seen_after(&batch, context, &merged);
    let kept = kept_output(&mut batch, merged.kept);
    batch.fills = merged.fills;
    if !merged.chains.is_empty()
        && let Some(overflow) = rollup::fold(&mut batch, &merged.chains, &state.settings)?
    {
        stop_for_overflow(&batch, overflow, mode).keep_if_earliest(&mut stop);
    }
    let held_from = merged.held_from;
    Ok(Deduplicated {
        batch,
        winners,
        deletes,
        changes,
        keys,
        kept,
        dead_letters,
        held_from,
        superseded,
        counted,
        seen,
        stop,
    })
}

/// Each key's winner: what the merger left it with, or else its last record that is not held back.
fn winners(batch: &Batch, plan: &LookupPlan, merged: &Merged) -> Vec<RowId> {
    let mut winners = Vec::with_capacity(plan.keys.len());
    let mut start = 0;
    for key in &plan.keys {
        let mut latest_first = plan.sorted[start..key.end as usize].iter().copied().rev();
        let winner = if key.needs_lookup {
            latest_first.find_map(|id| merged.winners.get(&id).copied())
        } else {
            latest_first.find(|&id| !is_held(batch, &merged.held_from, id))
        };
        winners.extend(winner);
        start = key.end as usize;
    }
    winners
}

/// Every change that the source made to a row, also those that a later one or a truncate has replaced.
fn changes(batch: &Batch, plan: &LookupPlan, merged: &Merged, context: &CommitContext) -> Vec<OutputRow> {
    let mut records =
        Vec::from_iter(plan.truncated.iter().copied().filter(|&id| !context.erased.holds(batch.record_key(id))));
    let mut start = 0;
    for key in &plan.keys {
        if !key.needs_lookup {
            records.extend(&plan.sorted[start..key.end as usize]);
        }
        start = key.end as usize;
    }
    records.retain(|&id| !is_held(batch, &merged.held_from, id));
    records.into_iter().map(OutputRow::from).chain(merged.applied.iter().copied()).collect()
}

/// A stop whose error names the record's partition and offset.
fn stop_at(batch: &Batch, record: RowId, error: Error) -> Stop {
    let event = batch.event(record);
    Stop { record, error: error.within(format!("partition {} offset {}", event.partition, event.offset)) }
}

fn stop_for_overflow(batch: &Batch, Overflow { record, column }: Overflow, mode: &WriteMode) -> Stop {
    let cause = format!("the sum of `{column}` no longer fits its type");
    if !mode.is_stream() {
        return Stop { record, error: Error::input(cause) };
    }
    let event = batch.event(record);
    let skip = Remedy::skip_record(event.partition, event.offset);
    stop_at(batch, record, Error::input(format!("{cause}; skip the record with {skip}")).with_remedies([skip]))
}

fn sorted_and_erased(mut letters: Vec<DeadLetter>, context: &CommitContext) -> Vec<DeadLetter> {
    letters.sort_by_key(|letter| (letter.partition, letter.offset));
    // A record that is read again after a seek may be an erased key's, and one that is refused does not show its key.
    let may_be_erased = |letter: &DeadLetter| {
        !context.is_replay && context.erased.had_read(&context.state.source, letter.partition, letter.offset)
    };
    letters.into_iter().map(|letter| if may_be_erased(&letter) { letter.without_bytes() } else { letter }).collect()
}

/// What the table has learnt from the records that the commit covers.
fn seen_after(batch: &Batch, context: CommitContext, merged: &Merged) -> Seen {
    let latest_ms = context.seen.latest_ms;
    let mut seen = if merged.held_from.is_empty() {
        context.seen
    } else {
        observe::observe(&context.seen_before, covered(batch, &merged.held_from))
    };
    if merged.found_scattered_key && !seen.furthest.is_empty() {
        seen.scattered_ms = Some(latest_ms.unwrap_or_default());
    }
    seen.has_outranked_rows |= merged.kept.iter().any(|kept| kept.reason == KeepReason::Outranked);
    let chronology = seen.chronology();
    for position in merged.outranked_creates.iter().filter_map(|&create| batch.position(create)) {
        if !chronology.precedes(Some(position), seen.outranked_create.as_deref()) {
            seen.outranked_create = Some(position.into());
        }
    }
    seen.doubled_ms = merged.doubled_ms.or(seen.doubled_ms);
    seen.inserted_over_ms = unexplained_insert_ms(batch, seen.inserted_over_ms, merged);
    seen
}

/// The time of the first insert of a key that had a row, unless a delete, a truncate or a snapshot has explained it.
fn unexplained_insert_ms(batch: &Batch, known_ms: Option<i64>, merged: &Merged) -> Option<i64> {
    let mut times = known_ms.into_iter().chain(merged.inserted_over_ms.iter().copied());
    let time_ms = times.find(|time_ms| !merged.undoubled_ms.contains(time_ms))?;
    let replaces_rows = |id: RowId| {
        let event = batch.event(id);
        let is_later = position::time_ms(batch.position(id)) > Some(time_ms);
        event.op == Op::Truncate || (event.snapshot.is_some() && is_later)
    };
    (!batch.records().any(replaces_rows)).then_some(time_ms)
}

/// The kept rows in key order, each with the stand-in partition that records why it is kept.
fn kept_output(batch: &mut Batch, mut kept: Vec<KeptRow>) -> Vec<OutputRow> {
    kept.sort_by_key(|kept| batch.sort_key(kept.record));
    let output = |KeptRow { record, row, reason }| match reason.stand_in_partition() {
        Some(partition) => OutputRow { record: batch.add_copy(record, partition), values: row },
        None => OutputRow { record, values: row },
    };
    kept.into_iter().map(output).collect()
}
