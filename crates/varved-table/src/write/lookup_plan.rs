//! Sorting a commit's records by key, and finding the keys that need a lookup.
//!
//! A key needs a lookup if its result depends on what is stored, or on more than Kafka's order. For every other key the
//! last record wins. Each record of a commit passes through the loops here, so they must stay cheap.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use varved_core::changes::{Event, KeyDoubt, Op};
use varved_core::{key, position};

use super::batch::{Batch, RowId};
use super::context::CommitContext;
use super::duplicate_keys::OpenInserts;
use super::recent_keys::{Lateness, LatenessCheck};
use crate::rows::{FastKey, KeySet};

/// A commit's records in key order, and what must be read to merge them.
pub struct LookupPlan {
    /// The records that change a row: in key order, and within a key in the order of reading.
    pub sorted: Vec<RowId>,
    pub keys: Vec<KeyRun>,
    /// The records of the keys that need a lookup, in the order of reading.
    pub needs_lookup: Vec<RowId>,
    /// The keys whose whole rows are needed, and the old keys that their records name.
    pub wanted: Arc<KeySet>,
    /// The keys that need a lookup only to learn whether their stored row wins on `ordering_field`.
    pub wanted_for_order: Arc<KeySet>,
    /// The keys whose kept rows may be needed.
    pub wanted_kept: Arc<KeySet>,
    /// The fingerprints of the Kafka keys whose dead letters matter.
    pub wanted_letters: HashSet<u64>,
    /// The records that are dead letters whatever is stored.
    pub refused: Vec<RowId>,
    /// In a replay: the records that a truncate has overtaken, or that a rollup has already counted.
    pub superseded: Vec<RowId>,
    /// In a table with a history: the changes that are read after the truncate that followed them.
    pub truncated: Vec<RowId>,
}

/// One key's records in [`LookupPlan::sorted`]. They start where the previous key's end.
pub struct KeyRun {
    pub end: u32,
    pub needs_lookup: bool,
}

/// What has been read from the table before its lookups are planned.
pub struct Findings {
    /// The records that a rollup has counted before.
    pub repeats: HashSet<RowId>,
    pub open_inserts: OpenInserts,
    /// The sort keys and hashes of the kept rows whose file has expired.
    pub expiring_keys: BTreeMap<Vec<u8>, u64>,
}

impl LookupPlan {
    pub fn of(batch: &Batch, context: &CommitContext, lateness: &LatenessCheck<'_>, findings: &Findings) -> Self {
        let Findings { repeats, open_inserts, expiring_keys } = findings;
        let Classified { changes, refused, superseded, truncated, dependent } =
            Classified::of(batch, context, lateness, repeats);
        let settings = &context.state.settings;
        let needs_all_rows =
            context.is_replay || !settings.rollup.is_empty() || !context.source_state.settles_at.is_empty();

        let notes = dependent.iter().flat_map(|&id| &batch.event(id).note);
        let mut old_keys: BTreeMap<&[u8], u64> =
            notes.flat_map(|note| &note.old_key).map(|(key, hash)| (&key[..], *hash)).collect();
        old_keys.extend(expiring_keys.iter().map(|(key, hash)| (&key[..], *hash)));
        let mut wanted_kept = old_keys.clone();
        let mut wanted_letters = HashSet::default();
        for &id in &dependent {
            wanted_letters.insert(batch.event(id).key_fingerprint);
            if settings.has_ordering() || may_meet_displaced_row(batch, context, id) {
                wanted_kept.extend([batch.key_and_hash(id)]);
            }
        }

        let mut keys = Vec::with_capacity(changes.len());
        let mut needs_lookup = Vec::new();
        let mut wanted: Vec<(&[u8], u64)> = old_keys.iter().map(|(key, hash)| (*key, *hash)).collect();
        let mut wanted_for_order = Vec::new();
        let mut end = 0;
        for records in changes.chunk_by(|a, b| a.0 == b.0) {
            let first = records[0].1;
            let is_unordered = |&(_, id): &(_, RowId)| {
                context.is_scattered || batch.event(id).partition != batch.event(first).partition
            };
            let needs_row = needs_all_rows
                || records[1..].iter().any(is_unordered)
                || (!dependent.is_empty() && records.iter().any(|(_, id)| dependent.contains(id)))
                || open_inserts.may_meet_row(batch, records.iter().map(|&(_, id)| id))
                || (!old_keys.is_empty() && old_keys.contains_key(batch.sort_key(first)))
                || (!context.state.erasures.is_empty() && context.erased.holds(batch.record_key(first)));
            let is_looked_up = needs_row || settings.has_ordering();
            if is_looked_up {
                // The delete of a former key is left out, since the merger applies it with its update.
                needs_lookup.extend(records.iter().map(|&(_, id)| id).filter(|&id| batch.is_record(id)));
                let keys = if needs_row { &mut wanted } else { &mut wanted_for_order };
                keys.push(batch.key_and_hash(first));
            }
            end += records.len() as u32;
            keys.push(KeyRun { end, needs_lookup: is_looked_up });
        }
        needs_lookup.sort_unstable();
        wanted.sort();
        wanted.dedup();
        Self {
            sorted: changes.into_iter().map(|(_, id)| id).collect(),
            keys,
            needs_lookup,
            wanted: Arc::new(KeySet::from_sorted(wanted.into_iter())),
            wanted_for_order: Arc::new(KeySet::from_sorted(wanted_for_order.into_iter())),
            wanted_kept: Arc::new(KeySet::from_sorted(wanted_kept.into_iter())),
            wanted_letters,
            refused,
            superseded,
            truncated,
        }
    }
}

/// A commit's records, by what they do.
#[derive(Default)]
struct Classified<'a> {
    /// The records that change a row, sorted by their keys.
    changes: Vec<(FastKey<'a>, RowId)>,
    refused: Vec<RowId>,
    superseded: Vec<RowId>,
    truncated: Vec<RowId>,
    /// The changes that depend on the stored row, whatever other records their key has.
    dependent: HashSet<RowId>,
}

impl<'a> Classified<'a> {
    fn of(batch: &'a Batch, context: &CommitContext, check: &LatenessCheck<'_>, repeats: &HashSet<RowId>) -> Self {
        let mut classified = Self { changes: Vec::with_capacity(batch.records().count()), ..Self::default() };
        let mut last_deletes =
            if context.is_replay { BTreeMap::new() } else { context.source_state.last_deletes.clone() };
        let mut maybe_late = Vec::new();
        for id in batch.records() {
            let event = batch.event(id);
            let (part, row) = batch.locate(id);
            let deleted_before = if event.op == Op::Skip { None } else { last_deletes.remove(&event.partition) };
            if event.op == Op::Delete
                && let Some(hash) = part.key_hash(row)
            {
                last_deletes.insert(event.partition, hash);
            }
            let lacks_key = is_tombstone_without_key(event, context);
            match event.op {
                Op::Skip | Op::Truncate => {}
                // Debezium follows each delete with a tombstone, which adds nothing.
                Op::Tombstone if deleted_before.is_some() && (lacks_key || part.key_hash(row) == deleted_before) => {}
                Op::Refused => classified.refused.push(id),
                Op::Tombstone if lacks_key => classified.refused.push(id),
                // Before the first row there is nothing to delete.
                _ if !batch.schema.is_defined() => {}
                _ if repeats.contains(&id) || (event.op != Op::Tombstone && context.is_truncated(batch, id)) => {
                    if context.is_replay {
                        classified.superseded.push(id);
                    } else if context.state.settings.history {
                        classified.truncated.push(id);
                    }
                }
                Op::Upsert | Op::Delete | Op::Tombstone => {
                    let lateness = check.lateness(event, part.position_or_kafka_time(row));
                    if lateness == Lateness::IfWrittenElsewhere {
                        maybe_late.push((id, key::hash(batch.record_key(id)), event.partition));
                    }
                    classified.changes.push((FastKey::new(batch.sort_key(id)), id));
                    if event.needs_old_row()
                        || context.doubtful_nulls(batch, id).next().is_some()
                        || may_meet_displaced_row(batch, context, id)
                        || lateness == Lateness::Possible
                    {
                        classified.dependent.insert(id);
                    }
                    if event.note.is_some()
                        && let Some(delete) = batch.former_key(id)
                    {
                        classified.changes.push((FastKey::new(batch.sort_key(delete)), delete));
                        classified.dependent.insert(delete);
                    }
                }
            }
        }
        // Nearly every one of these lookups misses the CPU's cache. In a loop of their own, the misses overlap.
        maybe_late.retain(|&(_, key_hash, partition)| check.was_written_elsewhere(key_hash, partition));
        classified.dependent.extend(maybe_late.into_iter().map(|(id, ..)| id));
        classified.changes.sort_unstable();
        classified
    }
}

/// Whether a record is a tombstone whose Kafka key does not name a row of the table.
#[inline]
fn is_tombstone_without_key(event: &Event, context: &CommitContext) -> bool {
    event.op == Op::Tombstone
        && event.note.as_ref().is_some_and(|note| match note.key_doubt {
            Some(KeyDoubt::Plain) => context.seen.has_other_keys,
            Some(_) => false,
            None => true,
        })
}

/// Whether a delete is of the transaction in which two rows last shared a key.
#[inline]
fn may_meet_displaced_row(batch: &Batch, context: &CommitContext, id: RowId) -> bool {
    let doubled_ms = context.seen.doubled_ms;
    doubled_ms.is_some() && batch.event(id).op == Op::Delete && position::time_ms(batch.position(id)) == doubled_ms
}
