//! From a batch of records to one whole, winning row or delete for each key.
//!
//! Every merge rule is settled here, before the commit, so stock readers only ever need "the last commit wins".
//!
//! For most keys the last record wins, and nothing is read. A key is *tangled* if its result depends on what is stored,
//! or on more than Kafka's order. The stored rows of tangled keys are looked up together, and `sequence` plays their
//! records one by one.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;

use super::batch::{At, Batch};
use super::rollup::{self, Overflow};
use super::sequence::{Force, Known, Sequence};
use crate::error::Result;
use crate::hudi::key;
use crate::ledger::{Cursor, DataFile, Derivation, Erasure, Offsets, Truncate};
use crate::table::rows::{FastKey, KeySet, Keyed, Reader};
use crate::table::state::State;
use crate::table::{Changes, DeadLetter, Op, position};

/// What the records of a commit are.
pub enum Rules {
    /// The topic's next. They move the offsets.
    Stream(Force),
    /// Rows from no topic, and in a derived table what they bring it up to.
    Batch(Option<Derivation>),
    /// One file's dead letters, which are older than their place in the batch says, and the deletes committed since.
    Replay { path: String, deletes: Vec<Arc<DataFile>> },
}

pub struct Resolved {
    pub batch: Batch,
    /// In key order.
    pub winners: Vec<At>,
    pub keys: Arc<KeySet>,
    /// Each is the delete half of a key change, and the row that it removed. In key order.
    pub kept: Vec<(At, At)>,
    pub dead_letters: Vec<DeadLetter>,
    /// By partition, the first offset that this commit leaves out.
    pub held_from: Offsets,
    pub superseded: Vec<(i32, i64)>,
    /// With one, the rest is void.
    pub overflow: Option<Overflow>,
}

impl Resolved {
    /// The records that the commit covers, in the order of reading.
    pub fn records(&self) -> impl Iterator<Item = (&Changes, usize)> {
        self.batch.records().filter(|&at| !is_held(&self.batch, &self.held_from, at)).map(|at| self.batch.locate(at))
    }

    /// The first dead letter in the order of reading, and how many records come before it.
    pub fn first_dead_letter(&self) -> Option<(usize, &DeadLetter)> {
        self.dead_letters.first()?;
        self.batch.records().enumerate().find_map(|(before, at)| {
            let place = (self.batch.event(at).partition, self.batch.event(at).offset);
            let found = self.dead_letters.binary_search_by_key(&place, |letter| (letter.partition, letter.offset));
            Some((before, &self.dead_letters[found.ok()?]))
        })
    }

    pub fn is_upsert(&self, at: At) -> bool {
        self.batch.event(at).op == Op::Upsert
    }
}

fn is_held(batch: &Batch, held_from: &Offsets, at: At) -> bool {
    !held_from.is_empty()
        && held_from.get(&batch.event(at).partition).is_some_and(|&first| batch.event(at).offset >= first)
}

/// The records that change a row, sorted out.
struct Survey {
    /// In key order, and within a key in the order of reading.
    sorted: Vec<At>,
    /// For each key: where its records end in `sorted`, and whether it is tangled.
    keys: Vec<(u32, bool)>,
    /// The records of tangled keys, in the order of reading.
    tangled: Vec<At>,
    /// The tangled keys, and the old keys that their records name.
    wanted: Arc<KeySet>,
    old_keys: Arc<KeySet>,
    refused: Vec<At>,
    superseded: Vec<At>,
}

pub async fn resolve(
    reader: &Reader,
    state: &Arc<State>,
    cursor: Cursor,
    mut batch: Batch,
    rules: &Rules,
) -> Result<Resolved> {
    let cpu = reader.table.env().cpu;
    let is_replay = matches!(rules, Rules::Replay { .. });
    let all_tangled = is_replay || state.settings.reads_stored_rows() || !cursor.settles_at.is_empty();
    let before = state.clone();
    let sort_out = move || {
        batch.conform()?;
        Ok((Survey::of(&batch, &cursor, &before.erasures, all_tangled, is_replay), batch))
    };
    let (survey, mut batch) = cpu.run(sort_out).await?;

    let mut known = Known::default();
    if !survey.tangled.is_empty() {
        let mut add = |rows: Vec<Keyed>, op: Op| -> Result<Vec<At>> {
            let mut places = Vec::new();
            for stored in rows {
                let stored = Changes::from_stored(batch.schema.clone(), stored, op)?;
                places.extend(batch.add_stored(stored));
            }
            Ok(places)
        };
        let live: Vec<Keyed> = reader.find(state, &survey.wanted).await?.into_iter().map(|found| found.rows).collect();
        let absent = Arc::new(without(&survey.wanted, &live));
        let deletes = if let Rules::Replay { deletes, .. } = rules { deletes } else { &state.side.remembered_deletes };
        known.current =
            [add(live, Op::Upsert)?, add(reader.find_in(deletes.clone(), &absent).await?, Op::Delete)?].concat();
        for file in &state.side.kept_rows {
            known.kept.extend(add(reader.all_in_log(file.clone(), &survey.old_keys).await?, Op::Upsert)?);
        }
    }
    let (state, force) = (state.clone(), if let Rules::Stream(force) = rules { *force } else { Force::All });
    cpu.run(move || finish(batch, survey, &known, &state, force, is_replay)).await
}

fn without(keys: &KeySet, found: &[Keyed]) -> KeySet {
    let found: HashSet<&[u8]> = found.iter().flat_map(|rows| rows.keys.iter().flatten()).collect();
    keys.subset((0..keys.hashes.len()).filter(|&at| !found.contains(keys.sort_keys.value(at))))
}

impl Survey {
    fn of(batch: &Batch, cursor: &Cursor, erasures: &[Arc<Erasure>], all_tangled: bool, is_replay: bool) -> Self {
        let (mut refused, mut superseded) = (Vec::new(), Vec::new());
        let mut last_deletes = if is_replay { BTreeMap::new() } else { cursor.last_deletes.clone() };
        let mut changes: Vec<(FastKey<'_>, At)> = Vec::with_capacity(batch.records().count());
        let mut is_any_tangled = false;
        for at in batch.records() {
            let (event, (part, row)) = (batch.event(at), batch.locate(at));
            let deleted_before = if event.op == Op::Skip { None } else { last_deletes.remove(&event.partition) };
            match event.op {
                Op::Skip | Op::Truncate => {}
                Op::Tombstone
                    if deleted_before.is_some()
                        && part.key_hash(row).is_none_or(|hash| Some(hash) == deleted_before) => {}
                Op::Refused => refused.push(at),
                Op::Tombstone if event.note.is_some() => refused.push(at),
                // Before the first row there is nothing to delete.
                _ if !batch.schema.is_defined() => {}
                Op::Upsert if cursor.truncate.as_ref().is_some_and(|truncate| is_truncated(batch, at, truncate)) => {
                    superseded.extend(is_replay.then_some(at));
                }
                Op::Upsert | Op::Delete | Op::Tombstone => {
                    if event.op == Op::Delete {
                        last_deletes.extend(part.key_hash(row).map(|hash| (event.partition, hash)));
                    }
                    is_any_tangled |= event.needs_old_row();
                    changes.push((FastKey::new(batch.sort_key(at)), at));
                }
            }
        }
        changes.sort_unstable();

        let notes = changes.iter().filter(|_| is_any_tangled).flat_map(|&(_, at)| &batch.event(at).note);
        let old_keys: BTreeMap<&[u8], u64> =
            notes.flat_map(|note| &note.old_key).map(|(key, hash)| (&key[..], *hash)).collect();
        let (mut keys, mut tangled, mut wanted) = (Vec::with_capacity(changes.len()), Vec::new(), Vec::new());
        let mut end = 0;
        for records in changes.chunk_by(|a, b| a.0 == b.0) {
            let first = records[0].1;
            let in_two_partitions =
                records[1..].iter().any(|&(_, at)| batch.event(at).partition != batch.event(first).partition);
            let needs_old_row = || {
                records.iter().any(|&(_, at)| batch.event(at).needs_old_row())
                    || old_keys.contains_key(batch.sort_key(first))
            };
            let is_tangled = all_tangled
                || in_two_partitions
                || (is_any_tangled && needs_old_row())
                || erasures.iter().any(|erasure| erasure.holds(batch.record_key(first)));
            if is_tangled {
                tangled.extend(records.iter().map(|&(_, at)| at));
                wanted.push((batch.sort_key(first), key::hash(batch.record_key(first))));
            }
            end += records.len() as u32;
            keys.push((end, is_tangled));
        }
        tangled.sort_unstable();
        wanted.extend(old_keys.iter().map(|(key, hash)| (*key, *hash)));
        wanted.sort();
        wanted.dedup();
        let (wanted, old_keys) =
            (Arc::new(KeySet::from_sorted(wanted.into_iter())), Arc::new(KeySet::from_sorted(old_keys.into_iter())));
        Self {
            sorted: changes.into_iter().map(|(_, at)| at).collect(),
            keys,
            tangled,
            wanted,
            old_keys,
            refused,
            superseded,
        }
    }
}

/// Whether a record was written before a truncate that the table has already applied.
fn is_truncated(batch: &Batch, at: At, truncate: &Truncate) -> bool {
    let event = batch.event(at);
    if event.partition == truncate.partition {
        return event.offset < truncate.offset;
    }
    position::precedes(batch.position(at), truncate.position.as_deref())
}

fn finish(
    mut batch: Batch,
    survey: Survey,
    known: &Known,
    state: &State,
    force: Force,
    is_replay: bool,
) -> Result<Resolved> {
    let mut played = Sequence::new(&batch, known, state, is_replay).play(&survey.tangled, force);
    let is_included = |at: &At| !is_held(&batch, &played.held_from, *at);

    let mut winners = Vec::with_capacity(survey.keys.len());
    let mut start = 0;
    for &(end, is_tangled) in &survey.keys {
        let records = survey.sorted[start..end as usize].iter().copied();
        winners.extend(records.rev().find(|at| if is_tangled { played.winners.contains(at) } else { is_included(at) }));
        start = end as usize;
    }

    let refused = survey.refused.iter().copied().filter(is_included).flat_map(|at| &batch.event(at).note);
    played.dead_letters.extend(refused.map(|note| note.letter.clone()));
    // A record that is read again after a seek may be an erased key's, and one that is refused does not show its key.
    for letter in played.dead_letters.iter_mut().filter(|_| !is_replay) {
        if state.erasures.iter().any(|erasure| erasure.had_read(&state.cursor, letter.partition, letter.offset)) {
            (letter.key, letter.payload, letter.headers, letter.redacted) = (None, None, Vec::new(), true);
        }
    }
    played.dead_letters.sort_by_key(|letter| (letter.partition, letter.offset));
    played.kept.sort_by_key(|&(delete, _)| (batch.sort_key(delete), delete));
    let superseded = survey.superseded.iter().chain(&played.superseded).map(|&at| batch.event(at));
    let superseded = superseded.map(|event| (event.partition, event.offset)).collect();
    let keys = Arc::new(batch.key_set(&winners));
    batch.fills = played.fills;
    let overflow =
        if played.chains.is_empty() { None } else { rollup::fold(&mut batch, &played.chains, &state.settings)? };
    Ok(Resolved {
        overflow,
        batch,
        winners,
        keys,
        kept: played.kept,
        dead_letters: played.dead_letters,
        held_from: played.held_from,
        superseded,
    })
}
