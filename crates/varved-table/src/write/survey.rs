//! Sorting a commit's records by key, and finding the keys that are tangled.
//!
//! A key is *tangled* if its result depends on what is stored, or on more than Kafka's order.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use varved_core::changes::{KeyDoubt, Op};
use varved_core::{key, position};

use super::batch::{At, Batch};
use super::scene::Scene;
use super::sightings::{Lateness, Suspects};
use crate::rows::{FastKey, KeySet};

/// The records that change a row, sorted out.
pub struct Survey {
    /// In key order, and within a key in the order of reading.
    pub sorted: Vec<At>,
    /// For each key: where its records end in `sorted`, and whether it is tangled.
    pub keys: Vec<(u32, bool)>,
    /// The records of tangled keys, in the order of reading.
    pub needs_lookup: Vec<At>,
    /// The tangled keys, and the old keys that their records name.
    pub wanted: Arc<KeySet>,
    /// The keys whose kept rows may be needed.
    pub wanted_kept: Arc<KeySet>,
    /// The Kafka keys whose dead letters matter.
    pub wanted_refusals: HashSet<u64>,
    pub refused: Vec<At>,
    pub superseded: Vec<At>,
}

/// A commit's records, by what they do.
#[derive(Default)]
struct Sorting<'a> {
    changes: Vec<(FastKey<'a>, At)>,
    refused: Vec<At>,
    superseded: Vec<At>,
    /// The changes that need a look at the stored row, whatever else their key has.
    needy: HashSet<At>,
}

impl<'a> Sorting<'a> {
    /// `repeats` are the records that a rollup has counted before.
    fn of(batch: &'a Batch, scene: &Scene, suspects: &Suspects<'_>, repeats: &HashSet<At>) -> Self {
        let mut sorting = Self { changes: Vec::with_capacity(batch.records().count()), ..Self::default() };
        let mut last_deletes = if scene.is_replay { BTreeMap::new() } else { scene.source_state.last_deletes.clone() };
        let mut late_if_sighted = Vec::new();
        for at in batch.records() {
            let event = batch.event(at);
            let (part, row) = batch.locate(at);
            let deleted_before = if event.op == Op::Skip { None } else { last_deletes.remove(&event.partition) };
            if event.op == Op::Delete {
                last_deletes.extend(part.key_hash(row).map(|hash| (event.partition, hash)));
            }
            let lacks_key = event.op == Op::Tombstone
                && event.note.as_ref().is_some_and(|note| match note.key_doubt {
                    Some(KeyDoubt::Plain) => scene.seen.has_other_keys,
                    Some(_) => false,
                    None => true,
                });
            match event.op {
                Op::Skip | Op::Truncate => {}
                Op::Tombstone if deleted_before.is_some() && (lacks_key || part.key_hash(row) == deleted_before) => {}
                Op::Refused => sorting.refused.push(at),
                Op::Tombstone if lacks_key => sorting.refused.push(at),
                // Before the first row there is nothing to delete.
                _ if !batch.schema.is_defined() => {}
                _ if repeats.contains(&at) || (event.op == Op::Upsert && scene.is_truncated(batch, at)) => {
                    sorting.superseded.extend(scene.is_replay.then_some(at));
                }
                Op::Upsert | Op::Delete | Op::Tombstone => {
                    let lateness = suspects.lateness(event, part.position_or_kafka_time(row));
                    if lateness == Lateness::IfSighted {
                        late_if_sighted.push((at, key::hash(batch.record_key(at)), event.partition));
                    }
                    let is_needy = event.needs_old_row()
                        || scene.doubtful_nulls(batch, at).next().is_some()
                        || may_meet_displaced_row(batch, scene, at)
                        || lateness == Lateness::Possible;
                    sorting.add(batch, at, is_needy);
                    if let Some(delete) = event.note.as_ref().and_then(|_| batch.former_key(at)) {
                        sorting.add(batch, delete, true);
                    }
                }
            }
        }
        // Nearly every one of these lookups misses the CPU's cache. In a loop of their own, the misses overlap.
        late_if_sighted.retain(|&(_, key_hash, partition)| suspects.is_sighted_elsewhere(key_hash, partition));
        sorting.needy.extend(late_if_sighted.into_iter().map(|(at, ..)| at));
        sorting.changes.sort_unstable();
        sorting
    }

    #[inline]
    fn add(&mut self, batch: &'a Batch, at: At, is_needy: bool) {
        self.changes.push((FastKey::new(batch.sort_key(at)), at));
        if is_needy {
            self.needy.insert(at);
        }
    }
}

/// Whether a delete is of the transaction in which two rows last shared a key.
#[inline]
fn may_meet_displaced_row(batch: &Batch, scene: &Scene, at: At) -> bool {
    let doubled_ms = scene.seen.doubled_ms;
    doubled_ms.is_some() && batch.event(at).op == Op::Delete && position::time_ms(batch.position(at)) == doubled_ms
}

impl Survey {
    pub fn of(batch: &Batch, scene: &Scene, suspects: &Suspects<'_>, repeats: &HashSet<At>) -> Self {
        let Sorting { changes, refused, superseded, needy } = Sorting::of(batch, scene, suspects, repeats);
        let settings = &scene.state.settings;
        let are_all_looked_up =
            scene.is_replay || settings.reads_stored_rows() || !scene.source_state.settles_at.is_empty();
        let key_of = |at: At| (batch.sort_key(at), key::hash(batch.record_key(at)));

        let notes = needy.iter().flat_map(|&at| &batch.event(at).note);
        let old_keys: BTreeMap<&[u8], u64> =
            notes.flat_map(|note| &note.old_key).map(|(key, hash)| (&key[..], *hash)).collect();
        let mut wanted_kept = old_keys.clone();
        let mut wanted_refusals = HashSet::default();
        for &at in &needy {
            wanted_refusals.insert(batch.event(at).key_fingerprint);
            if settings.ordering_field.is_some() || may_meet_displaced_row(batch, scene, at) {
                wanted_kept.extend([key_of(at)]);
            }
        }

        let mut keys = Vec::with_capacity(changes.len());
        let mut needs_lookup = Vec::new();
        let mut wanted: Vec<(&[u8], u64)> = old_keys.iter().map(|(key, hash)| (*key, *hash)).collect();
        let mut end = 0;
        for records in changes.chunk_by(|a, b| a.0 == b.0) {
            let first = records[0].1;
            let is_unordered =
                |&(_, at): &(_, At)| scene.is_scattered || batch.event(at).partition != batch.event(first).partition;
            let is_looked_up = are_all_looked_up
                || records[1..].iter().any(is_unordered)
                || (!needy.is_empty() && records.iter().any(|(_, at)| needy.contains(at)))
                || (!old_keys.is_empty() && old_keys.contains_key(batch.sort_key(first)))
                || (!scene.state.erasures.is_empty() && scene.erased.holds(batch.record_key(first)));
            if is_looked_up {
                // The delete of a former key is played with its update.
                needs_lookup.extend(records.iter().map(|&(_, at)| at).filter(|&at| batch.is_record(at)));
                wanted.push(key_of(first));
            }
            end += records.len() as u32;
            keys.push((end, is_looked_up));
        }
        needs_lookup.sort_unstable();
        wanted.sort();
        wanted.dedup();
        Self {
            sorted: changes.into_iter().map(|(_, at)| at).collect(),
            keys,
            needs_lookup,
            wanted: Arc::new(KeySet::from_sorted(wanted.into_iter())),
            wanted_kept: Arc::new(KeySet::from_sorted(wanted_kept.into_iter())),
            wanted_refusals,
            refused,
            superseded,
        }
    }
}
