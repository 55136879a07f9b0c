//! Which file groups get each row.
//!
//! The index names the groups that may hold a key. Then:
//!
//! - A delete goes to all of them. So does a delete for a row that now belongs to another partition.
//! - With one match in the row's partition, the row goes there unread. If the match was false, it is an insert.
//! - With several, their keys are read, to find the one that holds it.
//! - With none, it goes to the open group that owns its key range.
//!
//! A full group is closed to new keys, and its range is split between new groups. The ranges form a tree, so a key
//! meets about log n filters in a partition of n groups.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use arrow::array::Array;
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, stream};
use varved_core::env::Env;
use varved_core::partition::Partitioner;
use varved_core::{Error, Result};

use super::deduplicate::Deduplicated;
use crate::index;
use crate::ledger::{Owners, SortKey};
use crate::rows::{KeySet, Reader, count_while};
use crate::table::state::{Slice, TableState};

/// Bounds the filter of a table with very narrow rows.
pub const MAX_GROUP_ROWS: u64 = 2_000_000;
const PARALLEL_PROBES: usize = 8;
/// In place of a partition: the winner is a delete.
const DELETED: u32 = u32::MAX;

#[derive(Default)]
pub struct Routes {
    pub groups: Vec<Route>,
    /// Key ranges that change hands, by partition.
    pub owners: BTreeMap<String, Owners>,
    pub probes: usize,
}

/// What one file group gets. Rows are indexes into the winners, in order.
pub struct Route {
    pub id: String,
    pub partition: String,
    /// `None` for a new group.
    pub slice: Option<Arc<Slice>>,
    pub upserts: Vec<u32>,
    pub deletes: Vec<u32>,
    /// The hashes of the upserts that no filter of the group knew.
    pub new_keys: Vec<u64>,
}

impl Route {
    fn new(id: String, partition: String, slice: Option<Arc<Slice>>) -> Self {
        Self { id, partition, slice, upserts: Vec::new(), deletes: Vec::new(), new_keys: Vec::new() }
    }
}

pub fn new_group_id(env: &Env) -> String {
    format!("{}-0", env.uuid())
}

pub async fn route(reader: &Reader, state: &Arc<TableState>, deduplicated: &Arc<Deduplicated>) -> Result<Routes> {
    let env = reader.table.env().clone();
    let for_paths = deduplicated.clone();
    let existing = state.slices.values().map(|slice| slice.partition.as_str());
    let partitioner = Partitioner::new(&state.settings, &deduplicated.batch.schema).keeping(existing);
    let partitions = env.cpu.run(move || Ok(Partitions::of(&for_paths, partitioner)));
    let probe = |slice: Arc<Slice>| async move {
        Ok::<_, Error>((index::probe(reader, &slice, &deduplicated.keys).await?, slice))
    };
    let slices: Vec<Arc<Slice>> = state.slices.values().cloned().collect();
    let matches: Vec<_> = stream::iter(slices).map(probe).buffered(PARALLEL_PROBES).try_collect().await?;

    let group_rows =
        (state.settings.file_group_bytes() / deduplicated.batch.row_bytes() as u64).clamp(1, MAX_GROUP_ROWS);
    let partitions = partitions.await?;
    let mut router = Router {
        env: env.clone(),
        state: state.clone(),
        keys: deduplicated.keys.clone(),
        group_rows,
        routes: Routes::default(),
        places: HashMap::default(),
    };
    let mut group_of_winner: Vec<Option<u32>> = vec![None; deduplicated.winners.len()];
    let mut contested: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
    for ((matched, probes), slice) in matches {
        router.routes.probes += probes;
        if matched.is_empty() {
            continue;
        }
        let group = router.place_of(&slice);
        let partition = partitions.numbers.get(&slice.partition).copied();
        for winner in matched {
            let index = winner as usize;
            if Some(partitions.of_winner[index]) != partition {
                router.routes.groups[group].deletes.push(winner);
            } else if group_of_winner[index].is_some() {
                contested.entry(group as u32).or_default().push(index);
            } else {
                group_of_winner[index] = Some(group as u32);
            }
        }
    }
    // The first match keeps a key, unless a later one really holds it.
    for (group, winners) in contested {
        let files =
            router.routes.groups[group as usize].slice.iter().flat_map(|slice| slice.files()).cloned().collect();
        for found in reader.find_in(files, &Arc::new(deduplicated.keys.subset(winners))).await? {
            reader.table.storage().metrics().false_positives.inc_by(found.keys.len() as u64);
            for key in found.keys.iter().flatten() {
                let winner = count_while(&deduplicated.keys.sort_keys, |other| other < key);
                group_of_winner[winner] = Some(group);
            }
        }
    }
    env.cpu.run(move || Ok(router.finish(&partitions, &group_of_winner))).await
}

/// The partition of each winner.
struct Partitions {
    /// The index of each path in `paths`.
    numbers: HashMap<String, u32>,
    paths: Vec<String>,
    /// By winner: its partition's index, or [`DELETED`].
    of_winner: Vec<u32>,
}

impl Partitions {
    fn of(deduplicated: &Deduplicated, mut partitioner: Partitioner) -> Self {
        let mut found = Self {
            numbers: HashMap::default(),
            paths: Vec::new(),
            of_winner: Vec::with_capacity(deduplicated.winners.len()),
        };
        let mut path = String::new();
        let mut deletes = deduplicated.deletes.iter().peekable();
        for &id in &deduplicated.winners {
            if deletes.next_if_eq(&&id).is_some() {
                found.of_winner.push(DELETED);
                continue;
            }
            if partitioner.is_constant() && !found.paths.is_empty() {
                found.of_winner.push(0);
                continue;
            }
            partitioner.write(&mut path, |column| deduplicated.batch.cell(id, column));
            let number = found.numbers.get(&path).copied().unwrap_or_else(|| {
                found.numbers.insert(path.clone(), found.paths.len() as u32);
                found.paths.push(path.clone());
                found.paths.len() as u32 - 1
            });
            found.of_winner.push(number);
        }
        found
    }
}

struct Router {
    env: Arc<Env>,
    state: Arc<TableState>,
    keys: Arc<KeySet>,
    /// How many rows fill a group.
    group_rows: u64,
    routes: Routes,
    /// Where each existing group's route is.
    places: HashMap<String, usize>,
}

impl Router {
    /// The index of an existing group's route, which is added on first use.
    fn place_of(&mut self, slice: &Arc<Slice>) -> usize {
        *self.places.entry(slice.group.clone()).or_insert_with(|| {
            self.routes.groups.push(Route::new(slice.group.clone(), slice.partition.clone(), Some(slice.clone())));
            self.routes.groups.len() - 1
        })
    }

    fn key(&self, winner: u32) -> &[u8] {
        self.keys.sort_keys.value(winner as usize)
    }

    fn finish(mut self, partitions: &Partitions, group_of_winner: &[Option<u32>]) -> Routes {
        debug_assert_eq!(group_of_winner.len(), self.keys.sort_keys.len());
        let mut inserts: Vec<Vec<u32>> = vec![Vec::new(); partitions.paths.len()];
        for (winner, (group, &partition)) in group_of_winner.iter().zip(&partitions.of_winner).enumerate() {
            match group {
                Some(group) => self.routes.groups[*group as usize].upserts.push(winner as u32),
                None if partition != DELETED => inserts[partition as usize].push(winner as u32),
                None => {}
            }
        }
        for (partition, inserts) in partitions.paths.iter().zip(&inserts) {
            self.place_inserts(partition, inserts);
        }
        self.routes.groups.retain(|route| !route.upserts.is_empty() || !route.deletes.is_empty());
        for route in &mut self.routes.groups {
            route.upserts.sort();
        }
        self.routes
    }

    /// Hands each range of keys to its owner.
    fn place_inserts(&mut self, partition: &str, mut inserts: &[u32]) {
        let owners = self.state.owners.get(partition).cloned().unwrap_or_default();
        while let Some(&first) = inserts.first() {
            let first = SortKey(self.key(first).into());
            let (start, owner) = owners
                .range(..=&first)
                .next_back()
                .map(|(start, owner)| (start.clone(), owner.clone()))
                .unwrap_or_default();
            let end = owners.range((Bound::Excluded(&first), Bound::Unbounded)).next().map(|(end, _)| &end.0[..]);
            let (within, rest) =
                inserts.split_at(inserts.partition_point(|&winner| end.is_none_or(|end| self.key(winner) < end)));
            match owner.and_then(|owner| self.state.slices.get(&owner).cloned()) {
                Some(slice) => self.fill_or_split(&slice, start, within),
                None => self.open_groups(partition, start, within, 1),
            }
            inserts = rest;
        }
    }

    /// Adds new keys to the group that owns their range, or opens new groups for them if it is full.
    fn fill_or_split(&mut self, slice: &Arc<Slice>, start: SortKey, inserts: &[u32]) {
        let rows = slice.estimated_rows() + inserts.len() as u64;
        let median = self.key(inserts[inserts.len() / 2]);
        // Rising or falling keys are cut off at the group's edge a little early, which leaves room for stragglers.
        let is_nearly_full = rows * 5 > self.group_rows * 4;
        let range = if is_nearly_full { slice.range() } else { None };
        match range {
            Some((_, greatest)) if median > &greatest.0[..] && *greatest >= start => {
                let (old, new) =
                    inserts.split_at(inserts.partition_point(|&winner| self.key(winner) <= &greatest.0[..]));
                self.insert(slice, old);
                self.open_groups(&slice.partition, SortKey([&greatest.0[..], &[0]].concat()), new, 1);
            }
            Some((least, _)) if median < &least.0[..] && self.owns(slice, &start, least) => {
                let (new, old) = inserts.split_at(inserts.partition_point(|&winner| self.key(winner) < &least.0[..]));
                self.set_owner(&slice.partition, least.clone(), Some(slice.group.clone()));
                self.insert(slice, old);
                self.open_groups(&slice.partition, start, new, 1);
            }
            _ if rows > self.group_rows => self.open_groups(&slice.partition, start, inserts, 2),
            _ => self.insert(slice, inserts),
        }
    }

    /// Whether a key lies in the range that begins at `start`.
    fn owns(&self, slice: &Slice, start: &SortKey, key: &SortKey) -> bool {
        let owners = self.state.owners.get(&slice.partition);
        owners.and_then(|owners| owners.range(..=key).next_back()).is_some_and(|(found, _)| found == start)
    }

    fn insert(&mut self, slice: &Arc<Slice>, inserts: &[u32]) {
        let place = self.place_of(slice);
        self.routes.groups[place].upserts.extend(inserts);
        self.routes.groups[place].new_keys.extend(inserts.iter().map(|&winner| self.keys.hashes[winner as usize]));
    }

    /// Splits a range evenly between new groups, at least `ways` of them. A share without keys gets its group later.
    fn open_groups(&mut self, partition: &str, start: SortKey, inserts: &[u32], ways: usize) {
        let ways = ways.max(inserts.len().div_ceil(self.group_rows as usize));
        for way in 0..ways {
            let from = inserts.len() * way / ways;
            let to = inserts.len() * (way + 1) / ways;
            let start = if way == 0 { start.clone() } else { SortKey(self.key(inserts[from]).into()) };
            if from == to {
                self.set_owner(partition, start, None);
                continue;
            }
            let id = new_group_id(&self.env);
            self.set_owner(partition, start, Some(id.clone()));
            let upserts = inserts[from..to].to_vec();
            self.routes.groups.push(Route { upserts, ..Route::new(id, partition.into(), None) });
        }
    }

    fn set_owner(&mut self, partition: &str, start: SortKey, group: Option<String>) {
        self.routes.owners.entry(partition.into()).or_default().insert(start, group);
    }
}
