//! Which records may be older than their key's stored row, found without reading that row.
//!
//! Kafka orders a key's records only while they lie in one partition. They do not if the topic has no Kafka keys, has
//! another key than the table, or has grown. Then positions must decide, which takes the stored row. Reading it for
//! every record would make all topics pay for a few, so two cheap tests come first:
//!
//! 1. A record past the furthest position of every other partition can lose to nothing.
//! 2. Otherwise it can lose only to a recent commit. The keys of those are held in memory, each with the partition that
//!    wrote it. In an ordinary topic that is always the record's own.
//!
//! Only a record that is older than this memory reaches, as after a restart, has its row read to be sure.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use varved_core::Instant;
use varved_core::changes::Event;
use varved_core::env::lock;
use varved_core::position::{Chronology, Position};

use super::deduplicate::Deduplicated;
use super::{cache, observe};
use crate::ledger::Seen;
use crate::table::Table;
use crate::table::state::TableState;

/// The greatest position in each partition.
type Furthest = BTreeMap<i32, String>;
/// Enough of a key's hash that a false match, which only costs a read, is rare.
type ShortHash = [u8; 6];

/// A generation holds one key for this many bytes of a commit's memory, so both together take about a third of that.
const COMMIT_BYTES_PER_KEY: usize = 96;
const CACHE_ENTRY: &str = "recent-keys";

/// The keys of the commits since some point.
#[derive(Default)]
struct Generation {
    /// Where the partitions stood at that point.
    since: Furthest,
    /// The partition that last wrote each key.
    partitions: HashMap<ShortHash, u16>,
}

/// The keys of every commit from the start of `older` up to `last_commit`.
#[derive(Default)]
pub struct RecentKeys {
    last_commit: Instant,
    older: Generation,
    newer: Generation,
}

fn short(hash: u64) -> ShortHash {
    let [bytes @ .., _, _] = hash.to_le_bytes();
    bytes
}

impl RecentKeys {
    /// The table's recent keys, unless the cache has dropped them or they have missed a commit.
    pub fn cached(table: &Table, state: &TableState) -> Option<Arc<Mutex<Self>>> {
        let cached = table.env().memory.cache.get::<Mutex<Self>>(&cache::name(state, CACHE_ENTRY));
        cached.filter(|recent_keys| lock(recent_keys).are_of(state))
    }

    /// Whether they reach exactly up to this state's last commit.
    pub fn are_of(&self, state: &TableState) -> bool {
        self.last_commit == state.last_commit
    }

    /// Adds the keys of a commit that is made on top of `before`.
    pub fn add(table: &Table, before: &TableState, instant: Instant, deduplicated: &Deduplicated) {
        let since = observe::seen_by(before).furthest.clone();
        let fresh = || Self { older: Generation { since: since.clone(), ..Generation::default() }, ..Self::default() };
        let shared = Self::cached(table, before).unwrap_or_else(|| Arc::new(Mutex::new(fresh())));
        let mut recent_keys = lock(&shared);
        let most_keys = table.env().memory.batch_bytes() / COMMIT_BYTES_PER_KEY;
        if recent_keys.newer.partitions.is_empty() {
            recent_keys.newer.since = since;
        } else if recent_keys.newer.partitions.len() >= most_keys
            || has_passed(&deduplicated.seen, &recent_keys.newer.since)
        {
            recent_keys.older =
                std::mem::replace(&mut recent_keys.newer, Generation { since, ..Generation::default() });
        }
        let winners = deduplicated.winners.iter().map(|&id| deduplicated.batch.event(id).partition as u16);
        let hashes = deduplicated.keys.hashes.iter().map(|&hash| short(hash));
        recent_keys.newer.partitions.extend(hashes.zip(winners));
        recent_keys.last_commit = instant;
        let slots = recent_keys.older.partitions.capacity() + recent_keys.newer.partitions.capacity();
        drop(recent_keys);
        // A hash table has a control byte for each slot, and keeps an eighth of them free.
        let bytes = slots * (size_of::<(ShortHash, u16)>() + 3);
        table.env().memory.cache.insert(cache::name(before, CACHE_ENTRY), shared, bytes);
    }

    fn partition_of(&self, hash: u64) -> Option<u16> {
        let hash = short(hash);
        self.newer.partitions.get(&hash).or_else(|| self.older.partitions.get(&hash)).copied()
    }
}

/// Whether every partition is past all of these positions, so that no record to come is likely to be before them.
fn has_passed(seen: &Seen, positions: &Furthest) -> bool {
    let chronology = seen.chronology();
    let Some(Leader { position: greatest, .. }) = Leaders::of(&chronology, positions).first else { return false };
    let mut marks = seen.furthest.iter().filter(|(partition, _)| **partition >= 0);
    marks.all(|(_, mark)| chronology.compare_across_partitions(greatest, Position::parse(mark)) == Some(Ordering::Less))
}

/// The two partitions that are furthest, which between them tell the furthest position outside any one partition.
struct Leaders<'a> {
    first: Option<Leader<'a>>,
    second: Option<Position<'a>>,
}

#[derive(Clone, Copy)]
struct Leader<'a> {
    partition: i32,
    position: Position<'a>,
}

impl<'a> Leaders<'a> {
    fn of(chronology: &Chronology, furthest: &'a Furthest) -> Self {
        let mut leaders = Self { first: None, second: None };
        for (&partition, text) in furthest {
            let position = Position::parse(text);
            let is_past =
                |other: Position<'_>| chronology.compare_across_partitions(position, other) == Some(Ordering::Greater);
            if leaders.first.is_none_or(|first| is_past(first.position)) {
                leaders.second = leaders.first.replace(Leader { partition, position }).map(|former| former.position);
            } else if leaders.second.is_none_or(is_past) {
                leaders.second = Some(position);
            }
        }
        leaders
    }

    /// The furthest position in any partition but this one.
    fn outside(&self, partition: Option<i32>) -> Option<Position<'a>> {
        let first = self.first?;
        if Some(first.partition) == partition { self.second } else { Some(first.position) }
    }
}

/// Applies the module's two tests to the records of one commit.
pub struct LatenessCheck<'a> {
    chronology: &'a Chronology,
    recent_keys: Option<&'a RecentKeys>,
    /// How far all commits reach.
    stored: Leaders<'a>,
    /// How far the commits reach whose keys are not in memory.
    forgotten: Leaders<'a>,
    /// Once keys are known to lie in several partitions, a record can also lose to an earlier one of its own.
    is_scattered: bool,
}

impl<'a> LatenessCheck<'a> {
    pub fn new(
        chronology: &'a Chronology,
        furthest: &'a Furthest,
        recent_keys: Option<&'a RecentKeys>,
        is_scattered: bool,
    ) -> Self {
        let stored = Leaders::of(chronology, furthest);
        let forgotten = Leaders::of(chronology, recent_keys.map_or(furthest, |recent_keys| &recent_keys.older.since));
        Self { chronology, recent_keys, stored, forgotten, is_scattered }
    }

    /// Whether a stored change to the record's key may be as late as the record, and yet not ordered with it by Kafka.
    #[inline]
    pub fn lateness(&self, event: &Event, position: Option<&str>) -> Lateness {
        let own = if self.is_scattered { None } else { Some(event.partition) };
        let Some((furthest, position)) = self.stored.outside(own).zip(position) else { return Lateness::Never };
        let position = Position::parse(position);
        let is_reached = |mark: Position<'_>| match self.chronology.compare_across_partitions(position, mark) {
            Some(Ordering::Less) => true,
            // All rows of a snapshot share a position, and have different keys.
            Some(Ordering::Equal) => event.snapshot.is_none(),
            _ => false,
        };
        if !is_reached(furthest) {
            Lateness::Never
        } else if self.forgotten.outside(own).is_some_and(is_reached) {
            Lateness::Possible
        } else {
            Lateness::IfWrittenElsewhere
        }
    }

    /// Whether a recent commit wrote this key in a way that Kafka does not order with a record of this partition.
    #[inline]
    pub fn was_written_elsewhere(&self, key_hash: u64, partition: i32) -> bool {
        let written_from = self.recent_keys.and_then(|recent_keys| recent_keys.partition_of(key_hash));
        written_from.is_some_and(|written_from| self.is_scattered || written_from != partition as u16)
    }
}

/// Whether a record can be older than its key's stored row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lateness {
    Never,
    /// Only if [`LatenessCheck::was_written_elsewhere`].
    IfWrittenElsewhere,
    Possible,
}
