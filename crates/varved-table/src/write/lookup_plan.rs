//! Sorting a commit's records by key, and finding the keys that are tangled.
//!
//! A key is *tangled* if its result depends on what is stored, or on more than Kafka's order.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use varved_core::changes::{KeyDoubt, Op};
use varved_core::{key, position};

use super::batch::{Batch, RowId};
use super::context::CommitContext;
use super::recent_keys::{Lateness, LatenessCheck};
use crate::rows::{FastKey, KeySet};

/// The records that change a row, sorted out.
pub struct LookupPlan {
    /// In key order, and within a key in the order of reading.
    pub sorted: Vec<RowId>,
    /// For each key: where its records end in `sorted`, and whether it is tangled.
    pub keys: Vec<(u32, bool)>,
    /// The records of tangled keys, in the order of reading.
    pub needs_lookup: Vec<RowId>,
    /// The tangled keys, and the old keys that their records name.
    pub wanted: Arc<KeySet>,
    /// The keys whose kept rows may be needed.
    pub wanted_kept: Arc<KeySet>,
    /// The Kafka keys whose dead letters matter.
    pub wanted_letters: HashSet<u64>,
    pub refused: Vec<RowId>,
    pub superseded: Vec<RowId>,
}

/// A commit's records, by what they do.
#[derive(Default)]
struct Classified<'a> {
    changes: Vec<(FastKey<'a>, RowId)>,
    refused: Vec<RowId>,
    superseded: Vec<RowId>,
    /// The changes that need a look at the stored row, whatever else their key has.
    needs_stored_row: HashSet<RowId>,
}

impl<'a> Classified<'a> {
    /// `repeats` are the records that a rollup has counted before.
    fn of(
        batch: &'a Batch,
        context: &CommitContext,
        lateness_check: &LatenessCheck<'_>,
        repeats: &HashSet<RowId>,
    ) -> Self {
        let mut classified = Self { changes: Vec::with_capacity(batch.records().count()), ..Self::default() };
        let mut last_deletes =
            if context.is_replay { BTreeMap::new() } else { context.source_state.last_deletes.clone() };
        let mut maybe_late = Vec::new();
        for id in batch.records() {
            let event = batch.event(id);
            let (part, row) = batch.locate(id);
            let deleted_before = if event.op == Op::Skip { None } else { last_deletes.remove(&event.partition) };
            if event.op == Op::Delete {
                last_deletes.extend(part.key_hash(row).map(|hash| (event.partition, hash)));
            }
            let lacks_key = event.op == Op::Tombstone
                && event.note.as_ref().is_some_and(|note| match note.key_doubt {
                    Some(KeyDoubt::Plain) => context.seen.has_other_keys,
                    Some(_) => false,
                    None => true,
                });
            match event.op {
                Op::Skip | Op::Truncate => {}
                Op::Tombstone if deleted_before.is_some() && (lacks_key || part.key_hash(row) == deleted_before) => {}
                Op::Refused => classified.refused.push(id),
                Op::Tombstone if lacks_key => classified.refused.push(id),
                // Before the first row there is nothing to delete.
                _ if !batch.schema.is_defined() => {}
                _ if repeats.contains(&id) || (event.op == Op::Upsert && context.is_truncated(batch, id)) => {
                    classified.superseded.extend(context.is_replay.then_some(id));
                }
                Op::Upsert | Op::Delete | Op::Tombstone => {
                    let lateness = lateness_check.lateness(event, part.position_or_kafka_time(row));
                    if lateness == Lateness::IfWrittenElsewhere {
                        maybe_late.push((id, key::hash(batch.record_key(id)), event.partition));
                    }
                    let needs_stored_row = event.needs_old_row()
                        || context.doubtful_nulls(batch, id).next().is_some()
                        || may_meet_displaced_row(batch, context, id)
                        || lateness == Lateness::Possible;
                    classified.add(batch, id, needs_stored_row);
                    if let Some(delete) = event.note.as_ref().and_then(|_| batch.former_key(id)) {
                        classified.add(batch, delete, true);
                    }
                }
            }
        }
        // Nearly every one of these lookups misses the CPU's cache. In a loop of their own, the misses overlap.
        maybe_late.retain(|&(_, key_hash, partition)| lateness_check.was_written_elsewhere(key_hash, partition));
        classified.needs_stored_row.extend(maybe_late.into_iter().map(|(id, ..)| id));
        classified.changes.sort_unstable();
        classified
    }

    #[inline]
    fn add(&mut self, batch: &'a Batch, id: RowId, needs_stored_row: bool) {
        self.changes.push((FastKey::new(batch.sort_key(id)), id));
        if needs_stored_row {
            self.needs_stored_row.insert(id);
        }
    }
}

/// Whether a delete is of the transaction in which two rows last shared a key.
#[inline]
fn may_meet_displaced_row(batch: &Batch, context: &CommitContext, id: RowId) -> bool {
    let doubled_ms = context.seen.doubled_ms;
    doubled_ms.is_some() && batch.event(id).op == Op::Delete && position::time_ms(batch.position(id)) == doubled_ms
}

impl LookupPlan {
    pub fn of(
        batch: &Batch,
        context: &CommitContext,
        lateness_check: &LatenessCheck<'_>,
        repeats: &HashSet<RowId>,
    ) -> Self {
        let Classified { changes, refused, superseded, needs_stored_row } =
            Classified::of(batch, context, lateness_check, repeats);
        let settings = &context.state.settings;
        let are_all_looked_up =
            context.is_replay || settings.reads_stored_rows() || !context.source_state.settles_at.is_empty();
        let key_of = |id: RowId| (batch.sort_key(id), key::hash(batch.record_key(id)));

        let notes = needs_stored_row.iter().flat_map(|&id| &batch.event(id).note);
        let old_keys: BTreeMap<&[u8], u64> =
            notes.flat_map(|note| &note.old_key).map(|(key, hash)| (&key[..], *hash)).collect();
        let mut wanted_kept = old_keys.clone();
        let mut wanted_letters = HashSet::default();
        for &id in &needs_stored_row {
            wanted_letters.insert(batch.event(id).key_fingerprint);
            if settings.ordering_field.is_some() || may_meet_displaced_row(batch, context, id) {
                wanted_kept.extend([key_of(id)]);
            }
        }

        let mut keys = Vec::with_capacity(changes.len());
        let mut needs_lookup = Vec::new();
        let mut wanted: Vec<(&[u8], u64)> = old_keys.iter().map(|(key, hash)| (*key, *hash)).collect();
        let mut end = 0;
        for records in changes.chunk_by(|a, b| a.0 == b.0) {
            let first = records[0].1;
            let is_unordered = |&(_, id): &(_, RowId)| {
                context.is_scattered || batch.event(id).partition != batch.event(first).partition
            };
            let is_looked_up = are_all_looked_up
                || records[1..].iter().any(is_unordered)
                || (!needs_stored_row.is_empty() && records.iter().any(|(_, id)| needs_stored_row.contains(id)))
                || (!old_keys.is_empty() && old_keys.contains_key(batch.sort_key(first)))
                || (!context.state.erasures.is_empty() && context.erased.holds(batch.record_key(first)));
            if is_looked_up {
                // The delete of a former key is played with its update.
                needs_lookup.extend(records.iter().map(|&(_, id)| id).filter(|&id| batch.is_record(id)));
                wanted.push(key_of(first));
            }
            end += records.len() as u32;
            keys.push((end, is_looked_up));
        }
        needs_lookup.sort_unstable();
        wanted.sort();
        wanted.dedup();
        Self {
            sorted: changes.into_iter().map(|(_, id)| id).collect(),
            keys,
            needs_lookup,
            wanted: Arc::new(KeySet::from_sorted(wanted.into_iter())),
            wanted_kept: Arc::new(KeySet::from_sorted(wanted_kept.into_iter())),
            wanted_letters,
            refused,
            superseded,
        }
    }
}
