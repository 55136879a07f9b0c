//! Where a group's records can be cut so that every source transaction lies on one side. It does no I/O.
//!
//! A transaction is complete once its END has come, and as many records as that counts for the group's tables. A cut
//! takes a start of each partition, so an incomplete transaction also holds back those behind it, wherever they reach.
//!
//! Records can be gone for good, by retention or log compaction. So a transaction is given up on once every partition that
//! could bring them has been read past it by [`GRACE_MS`]. That goes by the connector's clock, which stands still while
//! the connector is down.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use lru::LruCache;
use varved_cdc::{Boundary, Stamp};
use varved_table::ledger::{Mark, Offsets, SourceState};

use super::lane::{Kind, Lane, Run};

const GRACE_MS: i64 = 30_000;
/// The same in ticks, which are a second apart.
const GRACE_TICKS: u64 = 30;
/// A source may time a record by its statement, long before its transaction's end.
const LONGEST_PAUSE_MS: i64 = 300_000;
const COARSE_CLOCK_MS: i64 = 2000;
/// Past this many, the transaction topic is read only as far as records wait for it.
const MAX_ENDS: usize = 100_000;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// Topics go by numbers, and this one is the transaction topic.
pub const BOUNDARIES: usize = 0;
/// A topic and a partition.
type Place = (usize, i32);

#[derive(Default)]
pub struct Cutter {
    lanes: BTreeMap<Place, Lane>,
    /// The topics of whose partitions every one has a lane.
    mapped: BTreeSet<usize>,
    /// Those of which nothing more will be read, or nothing yet, and what holds for all their partitions.
    silent: BTreeMap<usize, Lane>,
    transactions: HashMap<u64, Tally>,
    finished: Option<LruCache<u64, ()>>,
    /// By topic: its table has all the transactions that end before these offsets.
    stored: BTreeMap<usize, Offsets>,
    /// How far the transaction topic has been read.
    read_to: Offsets,
    /// The connector's newest time: now, and at the last two ticks.
    newest_ms: [i64; 3],
    tick: u64,
}

#[derive(Default)]
struct Tally {
    end: Option<End>,
    /// By topic and by sixty-fours, the numbers of the records that have come.
    seen: BTreeMap<(usize, u64), u64>,
    counts: BTreeMap<usize, u64>,
    runs: usize,
    emitted_ms: i64,
    source_ms: i64,
    /// The tick at which its last record came.
    tick: u64,
    is_given_up: bool,
    /// Some of it is written though it is incomplete, so nothing can commit before the rest.
    is_open: bool,
}

struct End {
    needs: Vec<(usize, u64)>,
    partition: i32,
    offset: i64,
    source_ms: i64,
    tick: u64,
}

/// The records to write next.
#[derive(Default)]
pub struct Take {
    runs: BTreeMap<Place, usize>,
    pub records: usize,
    /// By topic and partition: the offset after the last record, and the mark there.
    pub ends: BTreeMap<usize, BTreeMap<i32, (i64, Arc<Mark>)>>,
    /// Whether they, with all that is written before them, can be committed.
    pub is_closed: bool,
    /// Where the transaction topic must be read from after that.
    pub boundaries: Offsets,
}

impl End {
    /// When one table reads its topic again, the others do not.
    fn excuse(&mut self, stored: &BTreeMap<usize, Offsets>) {
        for (topic, count) in &mut self.needs {
            if stored
                .get(topic)
                .and_then(|offsets| offsets.get(&self.partition))
                .is_some_and(|&next| self.offset < next)
            {
                *count = 0;
            }
        }
    }
}

impl Tally {
    fn lacking(&self) -> Vec<usize> {
        let Some(end) = &self.end else { return vec![BOUNDARIES] };
        end.needs
            .iter()
            .filter(|(topic, count)| self.counts.get(topic).unwrap_or(&0) < count)
            .map(|(topic, _)| *topic)
            .collect()
    }

    fn is_complete(&self) -> bool {
        self.is_given_up || self.lacking().is_empty()
    }

    /// A topic that has records of it, though its END does not count any.
    fn unlisted(&self) -> Option<usize> {
        let end = self.end.as_ref()?;
        self.counts.keys().copied().find(|topic| end.needs.iter().all(|(listed, _)| listed != topic))
    }
}

impl Cutter {
    /// `partitions` is empty if they are unknown.
    pub fn add_topic(
        &mut self,
        topic: usize,
        partitions: &Offsets,
        SourceState { marks, boundaries, .. }: &SourceState,
    ) {
        self.stored.insert(topic, boundaries.clone());
        self.transactions.values_mut().flat_map(|tally| &mut tally.end).for_each(|end| end.excuse(&self.stored));
        self.silent.remove(&topic);
        self.mapped.extend((!partitions.is_empty()).then_some(topic));
        for &partition in partitions.keys().chain(marks.keys()) {
            self.lanes.entry((topic, partition)).or_default().mark =
                Arc::new(marks.get(&partition).cloned().unwrap_or_default());
        }
    }

    /// Notes that a topic has ended, or that it does not exist.
    pub fn silence(&mut self, topic: usize) {
        self.silent.entry(topic).or_default();
    }

    /// Returns the topic if its transaction's END does not count it.
    pub fn push(
        &mut self,
        topic: usize,
        (partition, offset): (i32, i64),
        stamp: &Stamp,
        follows: bool,
    ) -> Option<usize> {
        let is_finished = |id: &u64| self.finished.as_ref().is_some_and(|finished| finished.contains(id));
        let lane = self.lanes.entry((topic, partition)).or_default();
        let new_run = lane.push(offset, stamp, follows);
        self.newest_ms[0] = self.newest_ms[0].max(lane.passed_ms);
        let is_fresh = lane.runs.back().is_some_and(|run| run.kind != Kind::Again);
        let id = stamp.transaction.filter(|id| is_fresh || self.transactions.contains_key(id))?;
        let tally =
            self.transactions.entry(id).or_insert_with(|| Tally { is_given_up: is_finished(&id), ..Tally::default() });
        let (word, bit) = (tally.seen.entry((topic, stamp.order / 64)).or_default(), 1 << (stamp.order % 64));
        *tally.counts.entry(topic).or_default() += u64::from(*word & bit == 0);
        (*word, tally.tick) = (*word | bit, self.tick);
        tally.runs += usize::from(new_run == Some(Kind::Of(id)));
        (tally.emitted_ms, tally.source_ms) =
            (tally.emitted_ms.max(stamp.emitted_ms), tally.source_ms.max(stamp.source_ms));
        tally.unlisted()
    }

    /// `needs` counts the records of the group's topics. It returns as [`Self::push`] does.
    pub fn push_boundary(&mut self, boundary: &Boundary, needs: Vec<(usize, u64)>) -> Option<usize> {
        let &Boundary { partition, offset, source_ms, ends, .. } = boundary;
        self.read_to.insert(partition, offset + 1);
        let mark = Arc::make_mut(&mut self.lanes.entry((BOUNDARIES, partition)).or_default().mark);
        mark.source_ms = mark.source_ms.max(source_ms);
        let id = ends.filter(|id| !self.finished.as_ref().is_some_and(|finished| finished.contains(id)))?;
        let tally = self.transactions.entry(id).or_default();
        tally.end.get_or_insert(End { needs, partition, offset, source_ms, tick: self.tick }).excuse(&self.stored);
        tally.unlisted()
    }

    /// Notes that a topic's partitions have no more, apart from these.
    pub fn drained(&mut self, topic: usize, but: &BTreeSet<i32>) {
        let (passed_ms, tick) = (self.newest_ms[2], self.tick);
        for (_, lane) in
            self.lanes.range_mut((topic, i32::MIN)..=(topic, i32::MAX)).filter(|((_, at), _)| !but.contains(at))
        {
            (lane.passed_ms, lane.drained_tick) = (lane.passed_ms.max(passed_ms), tick);
        }
    }

    fn holds_everywhere(&self, topic: usize, test: impl Fn(&Lane) -> bool) -> bool {
        let mut lanes = self.lanes.range((topic, i32::MIN)..=(topic, i32::MAX)).map(|(_, lane)| lane);
        self.silent.get(&topic).is_some_and(&test) || (self.mapped.contains(&topic) && lanes.all(test))
    }

    /// Forgets the ENDs whose records were stored before or will never come, and gives up on the transactions that cannot
    /// complete. Returns how many those were. `is_last` says that no more will be read.
    pub fn tick(&mut self, is_last: bool) -> usize {
        let [now, earlier, _] = self.newest_ms;
        (self.newest_ms, self.tick) = ([now, now, if is_last { now } else { earlier }], self.tick + 1);
        for lane in self.silent.values_mut() {
            (lane.passed_ms, lane.drained_tick) = (self.newest_ms[2], self.tick);
        }
        let is_waiting = |tally: &Tally| tally.runs > 0 || tally.is_open;
        let is_hopeless = |tally: &Tally| {
            tally.lacking().into_iter().all(|topic| {
                self.holds_everywhere(topic, |lane| match &tally.end {
                    Some(end) if !is_waiting(tally) => {
                        lane.mark.source_ms > end.source_ms + COARSE_CLOCK_MS
                            || lane.drained_tick > end.tick + GRACE_TICKS
                    }
                    None if lane.mark.source_ms > tally.source_ms + LONGEST_PAUSE_MS
                        && self.tick > tally.tick + GRACE_TICKS =>
                    {
                        true
                    }
                    _ => lane.passed_ms > tally.emitted_ms + GRACE_MS,
                })
            })
        };
        let settled = self
            .transactions
            .iter()
            .filter(|(_, tally)| !(is_waiting(tally) && tally.is_complete()) && is_hopeless(tally));
        let (given_up, stale): (Vec<u64>, Vec<u64>) =
            settled.map(|(id, _)| *id).partition(|id| is_waiting(&self.transactions[id]));
        stale.iter().for_each(|id| _ = self.transactions.remove(id));
        for id in &given_up {
            self.transactions.entry(*id).or_default().is_given_up = true;
        }
        given_up.len()
    }

    pub fn records(&self) -> usize {
        self.lanes.values().flat_map(|lane| &lane.runs).map(|run| run.records).sum()
    }

    pub fn waits_for_an_end(&self) -> Option<i64> {
        self.transactions
            .values()
            .filter(|tally| tally.end.is_none() && !tally.is_given_up)
            .map(|tally| tally.source_ms)
            .min()
    }

    /// The partitions of a topic that would only fill memory. `is_short` says that the records take much of it.
    pub fn ahead(&self, topic: usize, is_short: bool) -> BTreeSet<i32> {
        let lanes = self.lanes.range((topic, i32::MIN)..=(topic, i32::MAX));
        if topic != BOUNDARIES {
            return lanes.filter(|(_, lane)| is_short && lane.is_ahead()).map(|((_, at), _)| *at).collect();
        }
        if self.transactions.len() < MAX_ENDS {
            return BTreeSet::new();
        }
        let awaited = self.waits_for_an_end();
        lanes
            .filter(|(_, lane)| awaited.is_none_or(|ms| lane.mark.source_ms > ms + LONGEST_PAUSE_MS))
            .map(|((_, at), _)| *at)
            .collect()
    }

    /// Lets the oldest incomplete transaction be written as far as it has come, or all of them.
    pub fn open(&mut self, all: bool) {
        let incomplete = self.transactions.values_mut().filter(|tally| tally.runs > 0 && !tally.is_complete());
        match all {
            true => incomplete.for_each(|tally| tally.is_open = true),
            false => incomplete.min_by_key(|tally| tally.emitted_ms).into_iter().for_each(|tally| tally.is_open = true),
        }
        for lane in self.lanes.values_mut().filter(|_| all) {
            lane.was_taken_behind |= lane.runs.back().is_some_and(|run| run.is_behind);
        }
    }

    /// How many runs of each lane can be written.
    fn writable(&self) -> BTreeMap<Place, usize> {
        let waits = |tally: &Tally| tally.runs > 0 && !tally.is_open && !tally.is_complete();
        let mut blocked: HashSet<u64> =
            self.transactions.iter().filter(|(_, tally)| waits(tally)).map(|(id, _)| *id).collect();
        let mut limits: BTreeMap<Place, usize> =
            self.lanes.iter().map(|(place, lane)| (*place, lane.runs.len())).collect();
        loop {
            let known = blocked.len();
            for (lane, limit) in self.lanes.values().zip(limits.values_mut()) {
                let stops = |(at, run): (usize, &Run)| match run.kind {
                    Kind::Of(id) => blocked.contains(&id),
                    _ => run.is_behind && at + 1 == lane.runs.len() && !lane.was_taken_behind,
                };
                let first = lane.runs.range(..*limit).enumerate().position(stops).unwrap_or(*limit);
                let behind = lane
                    .runs
                    .range(first..*limit)
                    .filter_map(|run| if let Kind::Of(id) = run.kind { Some(id) } else { None });
                blocked.extend(behind);
                *limit = first;
            }
            if blocked.len() == known {
                return limits;
            }
        }
    }

    /// The oldest of those runs, until a topic has its most records and every transaction among them is whole.
    fn oldest(&self, writable: &BTreeMap<Place, usize>, most: &dyn Fn(usize) -> usize) -> BTreeMap<Place, usize> {
        let mut reach: HashMap<u64, Vec<(Place, usize)>> = HashMap::default();
        for (place, &limit) in writable {
            for (at, run) in self.lanes[place].runs.range(..limit).enumerate() {
                if let Kind::Of(id) = run.kind {
                    reach.entry(id).or_default().push((*place, at + 1));
                }
            }
        }
        let (mut taken, mut records): (BTreeMap<Place, usize>, BTreeMap<usize, usize>) =
            (writable.keys().map(|place| (*place, 0)).collect(), BTreeMap::new());
        while records.iter().all(|(&topic, &count)| count < most(topic)) {
            let heads = taken.iter().filter(|(place, runs)| **runs < writable[place]);
            let Some((&place, &runs)) = heads.min_by_key(|(place, runs)| self.lanes[place].runs[**runs].emitted_ms)
            else {
                break;
            };
            let mut wanted = vec![(place, runs + 1)];
            while let Some((place, to)) = wanted.pop() {
                let from = taken.insert(place, to.max(taken[&place])).unwrap_or(0);
                for run in self.lanes[&place].runs.range(from.min(to)..to) {
                    *records.entry(place.0).or_default() += run.records;
                    if let Kind::Of(id) = run.kind {
                        wanted.extend(reach.remove(&id).unwrap_or_default());
                    }
                }
            }
        }
        taken
    }

    /// `most` is a topic's `commit_records`. Nothing changes until [`Self::confirm`].
    pub fn take(&self, most: &dyn Fn(usize) -> usize) -> Take {
        let mut runs = self.writable();
        let is_open = self.transactions.values().any(|tally| tally.is_open)
            || self.lanes.values().any(|lane| lane.was_taken_behind);
        if !is_open && runs.keys().any(|place| most(place.0) < usize::MAX) {
            runs = self.oldest(&runs, most);
        }
        let (mut take, mut counted) = (Take { is_closed: true, ..Take::default() }, HashMap::<u64, usize>::default());
        for (&(topic, partition), lane) in &self.lanes {
            let mut last = None;
            for run in lane.runs.range(..runs[&(topic, partition)]) {
                (take.records, last) = (take.records + run.records, Some(run));
                if let Kind::Of(id) = run.kind {
                    *counted.entry(id).or_default() += 1;
                }
            }
            take.is_closed &= !last.map_or(lane.was_taken_behind, |run| run.is_behind);
            if let Some(run) = last {
                take.ends.entry(topic).or_default().insert(partition, (run.end, run.mark.clone()));
            }
        }
        take.boundaries = self.read_to.clone();
        for (id, tally) in &self.transactions {
            if !tally.is_complete() || tally.runs > counted.get(id).copied().unwrap_or(0) {
                take.is_closed &= !tally.is_open;
                if let Some(End { partition, offset, .. }) = tally.end {
                    take.boundaries.entry(partition).and_modify(|next| *next = offset.min(*next));
                }
            }
        }
        Take { runs, ..take }
    }

    pub fn confirm(&mut self, take: &Take) {
        for (lane, &runs) in self.lanes.values_mut().zip(take.runs.values()) {
            for run in lane.runs.drain(..runs) {
                lane.was_taken_behind = run.is_behind;
                if let Kind::Of(id) = run.kind {
                    self.transactions.entry(id).and_modify(|tally| tally.runs -= 1);
                }
            }
        }
        let finished = self.finished.get_or_insert_with(|| LruCache::new(REMEMBERED));
        for (id, _) in self.transactions.extract_if(|_, tally| tally.runs == 0 && tally.is_complete()) {
            finished.put(id, ());
        }
    }
}
