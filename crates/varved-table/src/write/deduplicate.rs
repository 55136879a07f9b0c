//! From a batch of records to one whole, winning row or delete for each key.
//!
//! Every merge rule is settled here, before the commit, so stock readers only ever need "the last commit wins".
//!
//! For most keys the last record wins, and nothing is read. `survey` finds the others, which are tangled. Their stored rows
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

use super::batch::{At, Batch};
use super::counted::{self, Tally};
use super::refusals::Refusals;
use super::row_merger::{Force, Kept, Known, Played, RowMerger};
use super::scene::Scene;
use super::sightings::{Sightings, Suspects};
use super::survey::Survey;
use super::{Origin, former_keys, observe, rollup};
use crate::ledger::{DataFile, Derivation, Offsets, Seen};
use crate::rows::{KeySet, Keyed, Reader};
use crate::table::state::TableState;

/// By partition: the position of the first record that has been read and is left for a later commit.
pub type Beyond = BTreeMap<i32, String>;

/// What the records of a commit are.
#[derive(Clone)]
pub enum Rules {
    /// The topic's next. They move the offsets.
    Stream(Force, Beyond),
    /// Rows from no topic, and in a derived table what they bring it up to.
    Batch(Option<Derivation>),
    /// One file's dead letters, which are older than their place in the batch says, and the deletes committed since.
    Replay { path: String, deletes: Vec<Arc<DataFile>> },
}

impl Rules {
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(..))
    }

    pub fn is_replay(&self) -> bool {
        matches!(self, Self::Replay { .. })
    }
}

/// A record that the table cannot pass.
pub struct Stop {
    pub at: At,
    pub error: Error,
}

impl Stop {
    /// The one that was read first.
    pub fn first(known: Option<Self>, other: Self) -> Option<Self> {
        known.into_iter().chain([other]).min_by_key(|stop| stop.at)
    }
}

pub struct Deduplicated {
    pub batch: Batch,
    /// In key order.
    pub winners: Vec<At>,
    pub keys: Arc<KeySet>,
    /// The rows to keep, in key order. Of each pair, the first gives the offset and position, and the second the values.
    pub kept: Vec<(At, At)>,
    pub dead_letters: Vec<DeadLetter>,
    /// By partition, the first offset that this commit leaves out.
    pub held_from: Offsets,
    pub superseded: Vec<(i32, i64)>,
    /// In a rollup: the records that count, each with its fingerprint.
    pub counted: Vec<(At, u64)>,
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
        records.find_map(|(before, at)| Some((before, letter_of(&self.dead_letters, &self.batch, at)?)))
    }

    /// The Kafka partitions that have records left for a later commit.
    pub fn held_partitions(&self) -> BTreeSet<i32> {
        self.held_from.keys().copied().collect()
    }

    pub fn is_upsert(&self, at: At) -> bool {
        self.batch.event(at).op == Op::Upsert
    }
}

/// A record's letter, among letters that are sorted by partition and offset.
fn letter_of<'a>(letters: &'a [DeadLetter], batch: &Batch, at: At) -> Option<&'a DeadLetter> {
    let place = (batch.event(at).partition, batch.event(at).offset);
    let found = letters.binary_search_by_key(&place, |letter| (letter.partition, letter.offset));
    Some(&letters[found.ok()?])
}

fn is_held(batch: &Batch, held_from: &Offsets, at: At) -> bool {
    !held_from.is_empty()
        && held_from.get(&batch.event(at).partition).is_some_and(|&first| batch.event(at).offset >= first)
}

fn covered<'a>(batch: &'a Batch, held_from: &'a Offsets) -> impl Iterator<Item = (&'a ChangeBatch, usize)> {
    batch.records().filter(|&at| !is_held(batch, held_from, at)).map(|at| batch.locate(at))
}

/// A batch that has been sorted out, and not yet held against any stored row.
struct Surveyed {
    batch: Batch,
    scene: Scene,
    survey: Survey,
    tally: Tally,
}

pub async fn deduplicate(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &Origin,
    batch: Batch,
    rules: &Rules,
) -> Result<Deduplicated> {
    let mut surveyed = survey(reader, state, origin, batch, rules).await?;
    let known = look_up(reader, &mut surveyed, rules).await?;
    let rules = rules.clone();
    reader.table.env().cpu.run(move || finish(surveyed, known, &rules)).await
}

async fn survey(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &Origin,
    mut batch: Batch,
    rules: &Rules,
) -> Result<Surveyed> {
    let cpu = reader.table.env().cpu;
    let mut batch = cpu.run(move || batch.conform().map(|()| batch)).await?;
    former_keys::find(reader, state, &mut batch).await?;
    let counted = counted::load(&reader.table, state, &state.source.seen().chronology(), &batch).await?;
    let sightings = Sightings::cached(&reader.table, state);
    let state = state.clone();
    let origin = origin.clone();
    let rules = rules.clone();
    let sort_out = move || {
        let tally = if state.settings.rollup.is_empty() { Tally::default() } else { Tally::of(&batch, &counted) };
        let scene = Scene::new(state, &origin, &batch, &rules);
        let sightings = sightings.as_deref().map(lock);
        // Another commit may have added to them meanwhile, and dropped older ones.
        let sightings = sightings.as_deref().filter(|sightings| sightings.are_of(&scene.state));
        let suspects = Suspects::new(&scene.chronology, &scene.seen_before.furthest, sightings, scene.is_scattered);
        let survey = Survey::of(&batch, &scene, &suspects, &tally.repeats);
        Ok(Surveyed { batch, scene, survey, tally })
    };
    cpu.run(sort_out).await
}

/// Adds to the batch what is stored of the tangled keys.
async fn look_up(reader: &Reader, surveyed: &mut Surveyed, rules: &Rules) -> Result<Known> {
    let Surveyed { batch, scene, survey, .. } = surveyed;
    let mut known = Known::default();
    if survey.needs_lookup.is_empty() {
        return Ok(known);
    }
    let state = &scene.state;
    let (replayed, deletes) = match rules {
        Rules::Replay { path, deletes } => (Some(path.as_str()), deletes),
        _ => (None, &state.side.remembered_deletes),
    };
    let live: Vec<Keyed> = reader.find(state, &survey.wanted).await?.into_iter().map(|found| found.rows).collect();
    let absent = Arc::new(without(&survey.wanted, &live));
    known.current = add_stored(batch, live, Op::Upsert)?;
    let deleted = add_stored(batch, reader.find_in(deletes.clone(), &absent).await?, Op::Delete)?;
    // A truncate starts the table afresh, so a delete from before it keeps nothing out.
    known.current.extend(deleted.into_iter().filter(|&at| !scene.is_truncated(batch, at)));
    for file in &state.side.kept_rows {
        known.kept.extend(add_stored(batch, reader.all_in_log(file.clone(), &survey.wanted_kept).await?, Op::Upsert)?);
    }
    known.refusals = Refusals::load(&reader.table, state, &survey.wanted_refusals, replayed).await?;
    for note in survey.refused.iter().flat_map(|&at| &batch.event(at).note) {
        known.refusals.add(&note.letter);
    }
    Ok(known)
}

fn add_stored(batch: &mut Batch, rows: Vec<Keyed>, op: Op) -> Result<Vec<At>> {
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
    keys.subset((0..keys.hashes.len()).filter(|&at| !found.contains(keys.sort_keys.value(at))))
}

fn finish(surveyed: Surveyed, known: Known, rules: &Rules) -> Result<Deduplicated> {
    let Surveyed { mut batch, scene, survey, mut tally } = surveyed;
    let merger = RowMerger::new(&batch, known, &scene);
    let mut played = match rules {
        Rules::Stream(force, beyond) => merger.play(&survey.needs_lookup, *force, beyond),
        _ => merger.play(&survey.needs_lookup, Force::All, &Beyond::new()),
    };
    let is_included = |at: &At| !is_held(&batch, &played.held_from, *at);

    let mut winners = Vec::with_capacity(survey.keys.len());
    let mut start = 0;
    for &(end, is_looked_up) in &survey.keys {
        let mut latest_first = survey.sorted[start..end as usize].iter().copied().rev();
        winners.extend(match is_looked_up {
            true => latest_first.find_map(|at| played.winners.get(&at).copied()),
            false => latest_first.find(is_included),
        });
        start = end as usize;
    }

    let mut dead_letters = std::mem::take(&mut played.dead_letters);
    let mut stop = played.stop.take().map(|Stop { at, error }| Stop { at, error: at_record(&batch, at, error) });
    for at in survey.refused.iter().copied().filter(is_included) {
        let Some(note) = &batch.event(at).note else { continue };
        if note.stops && !scene.is_replay {
            stop = Stop::first(stop, Stop { at, error: Error::input(note.letter.describe()) });
        }
        dead_letters.push(match note.key_doubt {
            Some(_) => DeadLetter { reason: UNSURE_TOMBSTONE.into(), ..note.letter.clone() },
            None => note.letter.clone(),
        });
    }
    let dead_letters = sorted_and_erased(dead_letters, &scene);
    tally.first_times.retain(|(at, _)| is_included(at) && letter_of(&dead_letters, &batch, *at).is_none());

    let superseded = survey.superseded.iter().chain(&played.superseded).map(|&at| batch.event(at));
    let superseded = superseded.map(|event| (event.partition, event.offset)).collect();
    let keys = Arc::new(batch.key_set(&winners));
    let seen = seen_after(&batch, &scene, &played);
    let kept = marked(&mut batch, played.kept);
    batch.fills = played.fills;
    if !played.chains.is_empty()
        && let Some(overflow) = rollup::fold(&mut batch, &played.chains, &scene.state.settings)?
    {
        let cause = format!("the sum of `{}` no longer fits its type", overflow.column);
        let error = match rules {
            Rules::Stream(..) => {
                let event = batch.event(overflow.at);
                let skip = Remedy::skip_record(event.partition, event.offset);
                let error = Error::input(format!("{cause}; skip the record with {skip}")).with_remedies([skip]);
                at_record(&batch, overflow.at, error)
            }
            _ => Error::input(cause),
        };
        stop = Stop::first(stop, Stop { at: overflow.at, error });
    }
    let held_from = played.held_from;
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

fn at_record(batch: &Batch, at: At, error: Error) -> Error {
    let event = batch.event(at);
    error.within(format!("partition {} offset {}", event.partition, event.offset))
}

fn sorted_and_erased(mut letters: Vec<DeadLetter>, scene: &Scene) -> Vec<DeadLetter> {
    letters.sort_by_key(|letter| (letter.partition, letter.offset));
    // A record that is read again after a seek may be an erased key's, and one that is refused does not show its key.
    let may_be_erased = |letter: &DeadLetter| {
        !scene.is_replay && scene.erased.had_read(&scene.state.source, letter.partition, letter.offset)
    };
    letters.into_iter().map(|letter| if may_be_erased(&letter) { letter.without_bytes() } else { letter }).collect()
}

fn seen_after(batch: &Batch, scene: &Scene, played: &Played) -> Seen {
    let mut seen = match played.held_from.is_empty() {
        true => scene.seen.clone(),
        false => observe::observe(&scene.seen_before, covered(batch, &played.held_from)),
    };
    if played.found_scattered_key && !seen.furthest.is_empty() {
        seen.scattered_ms = Some(scene.seen.latest_ms.unwrap_or_default());
    }
    seen.doubled_ms = played.doubled_ms.or(seen.doubled_ms);
    seen
}

/// The kept rows in key order, each with a record that bears its role's mark.
fn marked(batch: &mut Batch, mut kept: Vec<Kept>) -> Vec<(At, At)> {
    kept.sort_by_key(|kept| batch.sort_key(kept.record));
    let mark = |Kept { record, row, role }| match role.mark() {
        Some(partition) => (batch.add_copy(record, partition), row),
        None => (record, row),
    };
    kept.into_iter().map(mark).collect()
}
