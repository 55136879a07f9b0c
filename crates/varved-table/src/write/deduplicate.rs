//! From a batch of records to one whole, winning row or delete for each key.
//!
//! Every merge rule is settled here, before the commit, so stock readers only ever need "the last commit wins".
//!
//! For most keys the last record wins, and nothing is read. `plan` finds the others, which are tangled. Their stored rows
//! are looked up together, and `merger` plays their records one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::AsArray;
use foldhash::HashSet;
use varved_core::changes::{ChangeBatch, Event, Op, parse_seqno};
use varved_core::env::lock;
use varved_core::error::Remedy;
use varved_core::schema::{Schema, meta};
use varved_core::{DeadLetter, Error, Result};

use super::batch::{Batch, RowId};
use super::context::CommitContext;
use super::counted::{self, Tally};
use super::dead_letter_index::DeadLetterIndex;
use super::lookup_plan::LookupPlan;
use super::recent_keys::{LatenessCheck, RecentKeys};
use super::row_merger::{Force, KeptRow, LookedUp, Merged, RowMerger};
use super::{Origin, former_keys, observe, rollup};
use crate::ledger::{DataFile, Derivation, Offsets, Seen};
use crate::rows::{KeySet, Keyed, Reader};
use crate::table::state::TableState;

/// By partition: the position of the first record that has been read and is left for a later commit.
pub type NextPositions = BTreeMap<i32, String>;

/// What the records of a commit are.
#[derive(Clone)]
pub enum WriteMode {
    /// The topic's next. They move the offsets.
    Stream(Force, NextPositions),
    /// Rows from no topic, and in a derived table what they bring it up to.
    Batch(Option<Derivation>),
    /// One file's dead letters, which are older than their place in the batch says, and the deletes committed since.
    Replay { path: String, deletes: Vec<Arc<DataFile>> },
}

impl WriteMode {
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(..))
    }

    pub fn is_replay(&self) -> bool {
        matches!(self, Self::Replay { .. })
    }
}

/// A record that the table cannot pass.
pub struct Stop {
    pub record: RowId,
    pub error: Error,
}

impl Stop {
    /// The one that was read first.
    pub fn first(looked_up: Option<Self>, other: Self) -> Option<Self> {
        looked_up.into_iter().chain([other]).min_by_key(|stop| stop.record)
    }
}

pub struct Deduplicated {
    pub batch: Batch,
    /// In key order.
    pub winners: Vec<RowId>,
    pub keys: Arc<KeySet>,
    /// The rows to keep, in key order. Of each pair, the first gives the offset and position, and the second the values.
    pub kept: Vec<(RowId, RowId)>,
    pub dead_letters: Vec<DeadLetter>,
    /// By partition, the first offset that this commit leaves out.
    pub held_from: Offsets,
    pub superseded: Vec<(i32, i64)>,
    /// In a rollup: the records that count, each with its fingerprint.
    pub counted: Vec<(RowId, u64)>,
    /// What the table has learnt once this is committed.
    pub seen: Seen,
    /// With one, the rest is void.
    pub stop: Option<Stop>,
}

impl Deduplicated {
    /// The records that the commit covers, in the order of reading.
    pub fn records(&self) -> impl Iterator<Item = (&ChangeBatch, usize)> {
        covered(&self.batch, &self.held_from)
    }

    /// The first dead letter in the order of reading, and how many records come before it.
    pub fn first_dead_letter(&self) -> Option<(usize, &DeadLetter)> {
        self.dead_letters.first()?;
        let mut records = self.batch.records().enumerate();
        records.find_map(|(before, id)| Some((before, letter_of(&self.dead_letters, &self.batch, id)?)))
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
    let place = (batch.event(id).partition, batch.event(id).offset);
    let found = letters.binary_search_by_key(&place, |letter| (letter.partition, letter.offset));
    Some(&letters[found.ok()?])
}

fn is_held(batch: &Batch, held_from: &Offsets, id: RowId) -> bool {
    !held_from.is_empty()
        && held_from.get(&batch.event(id).partition).is_some_and(|&first| batch.event(id).offset >= first)
}

fn covered<'a>(batch: &'a Batch, held_from: &'a Offsets) -> impl Iterator<Item = (&'a ChangeBatch, usize)> {
    batch.records().filter(|&id| !is_held(batch, held_from, id)).map(|id| batch.locate(id))
}

/// A batch that has been sorted out, and not yet held against any stored row.
struct Planned {
    batch: Batch,
    context: CommitContext,
    plan: LookupPlan,
    tally: Tally,
}

pub async fn deduplicate(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &Origin,
    batch: Batch,
    mode: &WriteMode,
) -> Result<Deduplicated> {
    let mut planned = plan_lookups(reader, state, origin, batch, mode).await?;
    let looked_up = look_up(reader, &mut planned, mode).await?;
    let mode = mode.clone();
    reader.table.env().cpu.run(move || finish(planned, looked_up, &mode)).await
}

async fn plan_lookups(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &Origin,
    mut batch: Batch,
    mode: &WriteMode,
) -> Result<Planned> {
    let cpu = reader.table.env().cpu;
    let mut batch = cpu.run(move || batch.conform().map(|()| batch)).await?;
    former_keys::find(reader, state, &mut batch).await?;
    let counted = counted::load(&reader.table, state, &state.source.seen().chronology(), &batch).await?;
    let recent_keys = RecentKeys::cached(&reader.table, state);
    let state = state.clone();
    let origin = origin.clone();
    let mode = mode.clone();
    let sort_out = move || {
        let tally = if state.settings.rollup.is_empty() { Tally::default() } else { Tally::of(&batch, &counted) };
        let context = CommitContext::new(state, &origin, &batch, &mode);
        let recent_keys = recent_keys.as_deref().map(lock);
        // Another commit may have added to them meanwhile, and dropped older ones.
        let recent_keys = recent_keys.as_deref().filter(|recent_keys| recent_keys.are_of(&context.state));
        let lateness_check =
            LatenessCheck::new(&context.chronology, &context.seen_before.furthest, recent_keys, context.is_scattered);
        let plan = LookupPlan::of(&batch, &context, &lateness_check, &tally.repeats);
        Ok(Planned { batch, context, plan, tally })
    };
    cpu.run(sort_out).await
}

/// Adds to the batch what is stored of the tangled keys.
async fn look_up(reader: &Reader, planned: &mut Planned, mode: &WriteMode) -> Result<LookedUp> {
    let Planned { batch, context, plan, .. } = planned;
    let mut looked_up = LookedUp::default();
    if plan.needs_lookup.is_empty() {
        return Ok(looked_up);
    }
    let state = &context.state;
    let (replayed, deletes) = match mode {
        WriteMode::Replay { path, deletes } => (Some(path.as_str()), deletes),
        _ => (None, &state.side.remembered_deletes),
    };
    let live: Vec<Keyed> = reader.find(state, &plan.wanted).await?.into_iter().map(|found| found.rows).collect();
    let absent = Arc::new(without(&plan.wanted, &live));
    looked_up.current = add_stored(batch, live, Op::Upsert)?;
    let deleted = add_stored(batch, reader.find_in(deletes.clone(), &absent).await?, Op::Delete)?;
    // A truncate starts the table afresh, so a delete from before it keeps nothing out.
    looked_up.current.extend(deleted.into_iter().filter(|&id| !context.is_truncated(batch, id)));
    for file in &state.side.kept_rows {
        looked_up.kept.extend(add_stored(
            batch,
            reader.all_in_log(file.clone(), &plan.wanted_kept).await?,
            Op::Upsert,
        )?);
    }
    looked_up.letters = DeadLetterIndex::load(&reader.table, state, &plan.wanted_letters, replayed).await?;
    for note in plan.refused.iter().flat_map(|&id| &batch.event(id).note) {
        looked_up.letters.add(&note.letter);
    }
    Ok(looked_up)
}

fn add_stored(batch: &mut Batch, rows: Vec<Keyed>, op: Op) -> Result<Vec<RowId>> {
    let mut places = Vec::new();
    for stored in rows {
        let stored = as_changes(batch.schema.clone(), stored, op)?;
        places.extend(batch.add_stored(stored));
    }
    Ok(places)
}

/// Stored rows, as the records that wrote them.
fn as_changes(schema: Arc<Schema>, stored: Keyed, op: Op) -> Result<ChangeBatch> {
    let text = |column: usize| stored.rows.column(column).as_string::<i32>().clone();
    let event = |seqno: Option<&str>| {
        let (_, partition, offset) = parse_seqno(seqno?)?;
        Some(Event::new(partition, offset, op))
    };
    let events = text(meta::SEQNO).iter().map(event).collect::<Option<_>>();
    Ok(ChangeBatch {
        events: events.ok_or_else(|| Error::damaged("a stored row has no sequence number"))?,
        rows: stored.rows.project(&(meta::COUNT..stored.rows.num_columns()).collect::<Vec<_>>())?,
        positions: text(meta::POSITION),
        record_keys: text(meta::RECORD_KEY),
        sort_keys: stored.keys.clone(),
        schema,
        has_row_shape: true,
        excluded: Arc::default(),
    })
}

fn without(keys: &KeySet, found: &[Keyed]) -> KeySet {
    let found: HashSet<&[u8]> = found.iter().flat_map(|rows| rows.keys.iter().flatten()).collect();
    keys.subset((0..keys.hashes.len()).filter(|&index| !found.contains(keys.sort_keys.value(index))))
}

fn finish(planned: Planned, looked_up: LookedUp, mode: &WriteMode) -> Result<Deduplicated> {
    let Planned { mut batch, context, plan, mut tally } = planned;
    let merger = RowMerger::new(&batch, looked_up, &context);
    let mut merged = match mode {
        WriteMode::Stream(force, next_positions) => merger.merge(&plan.needs_lookup, *force, next_positions),
        _ => merger.merge(&plan.needs_lookup, Force::All, &NextPositions::new()),
    };
    let is_included = |id: &RowId| !is_held(&batch, &merged.held_from, *id);

    let mut winners = Vec::with_capacity(plan.keys.len());
    let mut start = 0;
    for &(end, is_looked_up) in &plan.keys {
        let mut latest_first = plan.sorted[start..end as usize].iter().copied().rev();
        winners.extend(match is_looked_up {
            true => latest_first.find_map(|id| merged.winners.get(&id).copied()),
            false => latest_first.find(is_included),
        });
        start = end as usize;
    }

    let mut dead_letters = std::mem::take(&mut merged.dead_letters);
    let mut stop =
        merged.stop.take().map(|Stop { record: id, error }| Stop { record: id, error: at_record(&batch, id, error) });
    for id in plan.refused.iter().copied().filter(is_included) {
        let Some(note) = &batch.event(id).note else { continue };
        if note.stops && !context.is_replay {
            stop = Stop::first(stop, Stop { record: id, error: Error::input(note.letter.describe()) });
        }
        dead_letters.push(match note.key_doubt {
            Some(_) => DeadLetter { reason: UNSURE_TOMBSTONE.into(), ..note.letter.clone() },
            None => note.letter.clone(),
        });
    }
    let dead_letters = sorted_and_erased(dead_letters, &context);
    tally.first_times.retain(|(id, _)| is_included(id) && letter_of(&dead_letters, &batch, *id).is_none());

    let superseded = plan.superseded.iter().chain(&merged.superseded).map(|&id| batch.event(id));
    let superseded = superseded.map(|event| (event.partition, event.offset)).collect();
    let keys = Arc::new(batch.key_set(&winners));
    let seen = seen_after(&batch, &context, &merged);
    let kept = marked(&mut batch, merged.kept);
    batch.fills = merged.fills;
    if !merged.chains.is_empty()
        && let Some(overflow) = rollup::fold(&mut batch, &merged.chains, &context.state.settings)?
    {
        let cause = format!("the sum of `{}` no longer fits its type", overflow.column);
        let error = match mode {
            WriteMode::Stream(..) => {
                let event = batch.event(overflow.id);
                let skip = Remedy::skip_record(event.partition, event.offset);
                let error = Error::input(format!("{cause}; skip the record with {skip}")).with_remedies([skip]);
                at_record(&batch, overflow.id, error)
            }
            _ => Error::input(cause),
        };
        stop = Stop::first(stop, Stop { record: overflow.id, error });
    }
    let held_from = merged.held_from;
    Ok(Deduplicated {
        batch,
        winners,
        keys,
        kept,
        dead_letters,
        held_from,
        superseded,
        counted: tally.first_times,
        seen,
        stop,
    })
}

const UNSURE_TOMBSTONE: &str = "it is a tombstone, but this topic's Kafka keys are not the table's key";

fn at_record(batch: &Batch, id: RowId, error: Error) -> Error {
    let event = batch.event(id);
    error.within(format!("partition {} offset {}", event.partition, event.offset))
}

fn sorted_and_erased(mut letters: Vec<DeadLetter>, context: &CommitContext) -> Vec<DeadLetter> {
    letters.sort_by_key(|letter| (letter.partition, letter.offset));
    // A record that is read again after a seek may be an erased key's, and one that is refused does not show its key.
    let may_be_erased = |letter: &DeadLetter| {
        !context.is_replay && context.erased.had_read(&context.state.source, letter.partition, letter.offset)
    };
    letters.into_iter().map(|letter| if may_be_erased(&letter) { letter.without_bytes() } else { letter }).collect()
}

fn seen_after(batch: &Batch, context: &CommitContext, merged: &Merged) -> Seen {
    let mut seen = match merged.held_from.is_empty() {
        true => context.seen.clone(),
        false => observe::observe(&context.seen_before, covered(batch, &merged.held_from)),
    };
    if merged.found_scattered_key && !seen.furthest.is_empty() {
        seen.scattered_ms = Some(context.seen.latest_ms.unwrap_or_default());
    }
    seen.doubled_ms = merged.doubled_ms.or(seen.doubled_ms);
    seen
}

/// The kept rows in key order, each with a record that bears its role's mark.
fn marked(batch: &mut Batch, mut kept: Vec<KeptRow>) -> Vec<(RowId, RowId)> {
    kept.sort_by_key(|kept| batch.sort_key(kept.record));
    let mark = |KeptRow { record, row, reason }| match reason.mark() {
        Some(partition) => (batch.add_copy(record, partition), row),
        None => (record, row),
    };
    kept.into_iter().map(mark).collect()
}
