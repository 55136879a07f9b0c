//! Where a group's records can be cut so that every source transaction lies on one side. It does no I/O.
//!
//! A transaction is complete once its END has come, and as many records as that counts for the group's tables. A cut
//! takes a prefix of each partition, so an incomplete transaction also holds back those behind it, wherever they reach.
//!
//! Records can be gone for good, by retention or log compaction. So a transaction is given up on once every partition
//! that could bring them has been read past it by [`GRACE_MS`]. That goes by the connector's clock, which stands still
//! while the connector is down. Log compaction removes a record only for a later one of its key, so the next commit must
//! then reach the ends of those partitions. It leaves the tables as the source was, and shows no transaction in part.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use lru::LruCache;
use varved_cdc::{Boundary, TransactionStamp};
use varved_core::changes::Event;
use varved_table::ledger::{Mark, Offsets, SourceState};

use super::queue::{CatchUp, PartitionQueue, Run, RunKind};
use super::tally::{End, Need, Tally};
use super::{TRANSACTION_TOPIC, TopicNumber};

const GRACE_MS: i64 = 30_000;
/// [`GRACE_MS`] in ticks, which are a second apart.
const GRACE_TICKS: u64 = 30;
/// A source may time a record by its statement, long before its transaction's end.
const LONGEST_PAUSE_MS: i64 = 300_000;
const COARSE_CLOCK_MS: i64 = 2000;
/// Past this many transactions, the transaction topic is read only as far as records wait for it.
const MAX_TRANSACTIONS: usize = 100_000;
const REMEMBERED_TRANSACTIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

type TopicPartition = (TopicNumber, i32);
/// A number of runs from the front of each partition's queue.
type RunCounts = BTreeMap<TopicPartition, usize>;

#[derive(Default)]
pub struct Cutter {
    queues: BTreeMap<TopicPartition, PartitionQueue>,
    /// The topics that have a queue for every one of their partitions.
    fully_known: BTreeSet<TopicNumber>,
    /// The topics that have ended or do not exist yet. Each has an empty queue that stands for all its partitions.
    inactive: BTreeMap<TopicNumber, PartitionQueue>,
    transactions: HashMap<u64, Tally>,
    /// The transactions that were finished last. It is allocated on first use.
    finished: Option<LruCache<u64, ()>>,
    /// Each topic's table has all the transactions that end before these offsets of the transaction topic.
    stored_boundaries: BTreeMap<TopicNumber, Offsets>,
    /// How far the transaction topic has been read.
    read_to: Offsets,
    newest: ConnectorTimes,
    tick: u64,
}

/// The newest time that the connector has put on a record.
#[derive(Default)]
struct ConnectorTimes {
    now_ms: i64,
    at_last_tick_ms: i64,
    /// As of the tick before the last. A partition that is drained now has all that was sent by then.
    settled_ms: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tick {
    Regular,
    /// No more records will be read.
    Last,
}

/// Which incomplete transactions may be written in parts, when they do not fit in memory.
#[derive(Clone, Copy)]
pub enum Spill {
    Oldest,
    All,
}

/// The records to write next.
#[derive(Default)]
pub struct Cut {
    runs: RunCounts,
    pub records: usize,
    pub ends: BTreeMap<TopicNumber, Ends>,
    /// Whether these records, with all that is written before them, can be committed.
    pub can_commit: bool,
    /// Where the transaction topic must be read from after that commit.
    pub boundaries: Offsets,
}

/// Where a cut ends in each partition of one topic.
pub type Ends = BTreeMap<i32, PartitionEnd>;

#[derive(Clone)]
pub struct PartitionEnd {
    /// The offset after the last record.
    pub offset: i64,
    pub mark: Arc<Mark>,
}

fn partitions_of(topic: TopicNumber) -> RangeInclusive<TopicPartition> {
    (topic, i32::MIN)..=(topic, i32::MAX)
}

impl Cutter {
    /// `partitions` is empty if they are unknown.
    pub fn add_topic(&mut self, topic: TopicNumber, partitions: &Offsets, stored: &SourceState) {
        self.stored_boundaries.insert(topic, stored.boundaries.clone());
        for end in self.transactions.values_mut().flat_map(|tally| &mut tally.end) {
            end.excuse_stored(&self.stored_boundaries);
        }
        self.inactive.remove(&topic);
        if !partitions.is_empty() {
            self.fully_known.insert(topic);
        }
        for &partition in partitions.keys().chain(stored.marks.keys()) {
            let mark = stored.marks.get(&partition).cloned().unwrap_or_default();
            self.queues.entry((topic, partition)).or_default().mark = Arc::new(mark);
        }
    }

    /// Notes that a topic has ended, or that it does not exist.
    pub fn set_inactive(&mut self, topic: TopicNumber) {
        self.inactive.entry(topic).or_default();
        self.queues.range_mut(partitions_of(topic)).for_each(|(_, queue)| queue.reach_end());
    }

    /// Adds a table's record. Returns a topic that has records of its transaction which the END does not count.
    pub fn push(&mut self, topic: TopicNumber, event: &Event, stamp: &TransactionStamp) -> Option<TopicNumber> {
        let queue = self.queues.entry((topic, event.partition)).or_default();
        let new_run = queue.push(event, stamp);
        self.newest.now_ms = self.newest.now_ms.max(queue.passed_ms);
        let is_fresh = queue.runs.back().is_some_and(|run| run.kind != RunKind::Resent);
        let id = stamp.transaction.filter(|id| is_fresh || self.transactions.contains_key(id))?;
        let tally = self.transactions.entry(id).or_insert_with(|| {
            let was_finished = self.finished.as_ref().is_some_and(|finished| finished.contains(&id));
            if was_finished { Tally::given_up() } else { Tally::default() }
        });
        tally.count(topic, stamp, self.tick);
        if new_run == Some(RunKind::Transaction(id)) {
            tally.runs += 1;
        }
        tally.uncounted_topic()
    }

    /// Notes that a transaction has a truncate which its table is already past. Either the transaction is stored and the
    /// truncate was sent again, or all its records were sent before one that is stored.
    pub fn set_overtaken(&mut self, transaction: u64) {
        self.transactions.entry(transaction).and_modify(|tally| tally.is_overtaken = true);
    }

    /// Adds a record of the transaction topic. It returns as [`Self::push`] does.
    pub fn push_boundary(&mut self, boundary: &Boundary, needs: Vec<Need>) -> Option<TopicNumber> {
        let &Boundary { partition, offset, source_ms, ends, .. } = boundary;
        self.read_to.insert(partition, offset + 1);
        let mark = Arc::make_mut(&mut self.queues.entry((TRANSACTION_TOPIC, partition)).or_default().mark);
        mark.source_ms = mark.source_ms.max(source_ms);
        let id = ends?;
        if self.finished.as_ref().is_some_and(|finished| finished.contains(&id)) {
            return None;
        }
        let tally = self.transactions.entry(id).or_default();
        let end = tally.end.get_or_insert(End { needs, partition, offset, source_ms, tick: self.tick });
        end.excuse_stored(&self.stored_boundaries);
        tally.uncounted_topic()
    }

    /// Notes that a topic's partitions have no more records, apart from the held ones.
    pub fn set_drained(&mut self, topic: TopicNumber, held: &BTreeSet<i32>) {
        for ((_, partition), queue) in self.queues.range_mut(partitions_of(topic)) {
            if !held.contains(partition) {
                queue.passed_ms = queue.passed_ms.max(self.newest.settled_ms);
                queue.drained_tick = self.tick;
                queue.reach_end();
            }
        }
    }

    /// Forgets the ENDs whose records were stored before or will never come, and gives up on the transactions that
    /// cannot complete. Returns how many it gave up on.
    pub fn tick(&mut self, tick: Tick) -> usize {
        self.tick += 1;
        self.newest.settled_ms = match tick {
            Tick::Regular => self.newest.at_last_tick_ms,
            Tick::Last => self.newest.now_ms,
        };
        self.newest.at_last_tick_ms = self.newest.now_ms;
        for queue in self.inactive.values_mut() {
            queue.passed_ms = self.newest.settled_ms;
            queue.drained_tick = self.tick;
        }
        let mut stale = Vec::new();
        let mut given_up = Vec::new();
        let mut stored_before = Vec::new();
        for (&id, tally) in &self.transactions {
            let is_ready_to_commit = tally.has_records() && tally.is_complete();
            if is_ready_to_commit || !self.expects_no_more(tally) {
                continue;
            }
            if !tally.has_records() {
                stale.push(id);
            } else if tally.is_overtaken {
                stored_before.push(id);
            } else {
                given_up.push(id);
            }
        }
        for id in stored_before {
            self.transactions.entry(id).and_modify(|tally| tally.is_given_up = true);
        }
        for id in &stale {
            self.transactions.remove(id);
        }
        for &id in &given_up {
            self.give_up(id);
        }
        given_up.len()
    }

    fn give_up(&mut self, id: u64) {
        let tally = self.transactions.entry(id).or_default();
        for (&(topic, _), queue) in &mut self.queues {
            // Without its END, nothing says which tables the transaction has changed.
            if topic != TRANSACTION_TOPIC && (tally.end.is_none() || tally.lacking().contains(&topic)) {
                queue.catch_up = CatchUp::ToEnd;
                if self.inactive.contains_key(&topic) {
                    queue.reach_end();
                }
            }
        }
        tally.is_given_up = true;
    }

    /// Whether every partition that could bring more of a transaction has been read past it.
    fn expects_no_more(&self, tally: &Tally) -> bool {
        let is_past = |queue: &PartitionQueue| match &tally.end {
            Some(end) if !tally.has_records() => {
                queue.mark.source_ms > end.source_ms + COARSE_CLOCK_MS || queue.drained_tick > end.tick + GRACE_TICKS
            }
            None if queue.mark.source_ms > tally.source_ms + LONGEST_PAUSE_MS
                && self.tick > tally.tick + GRACE_TICKS =>
            {
                true
            }
            _ => queue.passed_ms > tally.emitted_ms + GRACE_MS,
        };
        // Kafka has all of an overtaken transaction. But a drain that is told at the next tick may be from before it.
        let is_drained_since = |queue: &PartitionQueue| tally.is_overtaken && queue.drained_tick > tally.tick + 1;
        tally.lacking().into_iter().all(|topic| {
            // A topic that was never added has not ended. It has only not been found yet.
            let has_ended = self.inactive.contains_key(&topic) && self.stored_boundaries.contains_key(&topic);
            let mut queues = self.queues.range(partitions_of(topic)).map(|(_, queue)| queue);
            (tally.is_overtaken && has_ended)
                || self.inactive.get(&topic).is_some_and(is_past)
                || (self.fully_known.contains(&topic) && queues.all(|queue| is_past(queue) || is_drained_since(queue)))
        })
    }

    pub fn waiting_records(&self) -> usize {
        self.queues.values().flat_map(|queue| &queue.runs).map(|run| run.records).sum()
    }

    /// The source's time of the oldest transaction that waits for its END.
    pub fn oldest_without_end_ms(&self) -> Option<i64> {
        let without_end = self.transactions.values().filter(|tally| tally.end.is_none() && !tally.is_given_up);
        without_end.map(|tally| tally.source_ms).min()
    }

    /// The partitions of a table's topic whose further records would only fill memory.
    pub fn partitions_ahead(&self, topic: TopicNumber) -> BTreeSet<i32> {
        self.partitions_where(topic, PartitionQueue::is_ahead)
    }

    /// The partitions of the transaction topic whose further records would only fill memory.
    pub fn boundary_partitions_ahead(&self) -> BTreeSet<i32> {
        if self.transactions.len() < MAX_TRANSACTIONS {
            return BTreeSet::new();
        }
        let awaited_ms = self.oldest_without_end_ms();
        self.partitions_where(TRANSACTION_TOPIC, |queue| {
            awaited_ms.is_none_or(|ms| queue.mark.source_ms > ms + LONGEST_PAUSE_MS)
        })
    }

    fn partitions_where(&self, topic: TopicNumber, test: impl Fn(&PartitionQueue) -> bool) -> BTreeSet<i32> {
        let matching = self.queues.range(partitions_of(topic)).filter(|(_, queue)| test(queue));
        matching.map(|(&(_, partition), _)| partition).collect()
    }

    /// Lets incomplete transactions be written as far as they have come.
    pub fn spill(&mut self, spill: Spill) {
        let incomplete = self.transactions.values_mut().filter(|tally| tally.runs > 0 && !tally.is_complete());
        match spill {
            Spill::Oldest => {
                if let Some(oldest) = incomplete.min_by_key(|tally| tally.emitted_ms) {
                    oldest.is_open = true;
                }
            }
            Spill::All => {
                for tally in incomplete {
                    tally.is_open = true;
                }
                for queue in self.queues.values_mut() {
                    queue.is_written_mid_resend |= queue.runs.back().is_some_and(|run| run.ends_mid_resend);
                }
            }
        }
    }

    /// How many runs of each queue can be written. A blocked run blocks every transaction behind it, which may block
    /// runs in other queues, so this repeats until no more are blocked.
    fn writable_runs(&self) -> RunCounts {
        let waits = |tally: &Tally| tally.runs > 0 && !tally.is_open && !tally.is_complete();
        let mut blocked: HashSet<u64> =
            self.transactions.iter().filter(|(_, tally)| waits(tally)).map(|(id, _)| *id).collect();
        let mut limits: RunCounts = self.queues.iter().map(|(key, queue)| (*key, queue.runs.len())).collect();
        loop {
            let blocked_before = blocked.len();
            for (queue, limit) in self.queues.values().zip(limits.values_mut()) {
                let is_blocked = |run: &Run| run.transaction().is_some_and(|id| blocked.contains(&id));
                let mut first_blocked = queue.runs.range(..*limit).position(is_blocked).unwrap_or(*limit);
                while first_blocked > 0 && queue.runs[first_blocked - 1].ends_mid_resend && !queue.is_written_mid_resend
                {
                    first_blocked -= 1;
                }
                blocked.extend(queue.runs.range(first_blocked..*limit).filter_map(Run::transaction));
                *limit = first_blocked;
            }
            if blocked.len() == blocked_before {
                return limits;
            }
        }
    }

    /// The oldest of the writable runs, until a topic has its most records and every transaction among them is whole.
    fn oldest_runs(&self, writable: &RunCounts, max_records: &dyn Fn(TopicNumber) -> usize) -> RunCounts {
        // For each transaction, how many runs of which queues must be taken to have all of it.
        let mut extents: HashMap<u64, Vec<(TopicPartition, usize)>> = HashMap::default();
        for (key, &limit) in writable {
            for (index, run) in self.queues[key].runs.range(..limit).enumerate() {
                if let Some(id) = run.transaction() {
                    extents.entry(id).or_default().push((*key, index + 1));
                }
            }
        }
        let mut taken: RunCounts = writable.keys().map(|key| (*key, 0)).collect();
        let mut records: BTreeMap<TopicNumber, usize> = BTreeMap::new();
        while records.iter().all(|(&topic, &count)| count < max_records(topic)) {
            let unfinished = taken.iter().filter(|(key, runs)| **runs < writable[key]);
            let oldest = unfinished.min_by_key(|(key, runs)| self.queues[key].runs[**runs].emitted_ms);
            let Some((&key, &runs)) = oldest else { break };
            let mut wanted = vec![(key, runs + 1)];
            while let Some((key @ (topic, _), to)) = wanted.pop() {
                let from = taken[&key];
                if to <= from {
                    continue;
                }
                taken.insert(key, to);
                // A commit cannot end among resent records. Their newest may have gone to another partition, as a
                // truncate can, and then only the next run ends the resend.
                if self.queues[&key].runs[to - 1].ends_mid_resend && to < writable[&key] {
                    wanted.push((key, to + 1));
                }
                for run in self.queues[&key].runs.range(from..to) {
                    *records.entry(topic).or_default() += run.records;
                    if let Some(id) = run.transaction() {
                        wanted.extend(extents.remove(&id).unwrap_or_default());
                    }
                }
            }
        }
        taken
    }

    /// Proposes the next cut. `max_records` gives a topic's `commit_records`. Nothing changes until [`Self::confirm`].
    pub fn cut(&self, max_records: &dyn Fn(TopicNumber) -> usize) -> Cut {
        let mut runs = self.writable_runs();
        let has_spilled = self.transactions.values().any(|tally| tally.is_open)
            || self.queues.values().any(|queue| queue.is_written_mid_resend);
        let must_catch_up = self.queues.values().any(|queue| queue.catch_up != CatchUp::Done);
        if !has_spilled && !must_catch_up && runs.keys().any(|&(topic, _)| max_records(topic) < usize::MAX) {
            runs = self.oldest_runs(&runs, max_records);
        }
        let mut cut = Cut { runs, can_commit: true, boundaries: self.read_to.clone(), ..Cut::default() };
        let mut runs_in_cut = HashMap::<u64, usize>::default();
        for (&(topic, partition), queue) in &self.queues {
            let mut last = None;
            for run in queue.runs.range(..cut.runs[&(topic, partition)]) {
                cut.records += run.records;
                last = Some(run);
                if let Some(id) = run.transaction() {
                    *runs_in_cut.entry(id).or_default() += 1;
                }
            }
            cut.can_commit &= !last.map_or(queue.is_written_mid_resend, |run| run.ends_mid_resend);
            cut.can_commit &= queue.is_caught_up_after(cut.runs[&(topic, partition)]);
            if let Some(run) = last {
                let end = PartitionEnd { offset: run.end, mark: run.mark.clone() };
                cut.ends.entry(topic).or_default().insert(partition, end);
            }
        }
        for (id, tally) in &self.transactions {
            let is_whole_in_cut = tally.is_complete() && tally.runs <= runs_in_cut.get(id).copied().unwrap_or(0);
            if is_whole_in_cut {
                continue;
            }
            cut.can_commit &= !tally.is_open;
            if let Some(End { partition, offset, .. }) = tally.end {
                cut.boundaries.entry(partition).and_modify(|next| *next = offset.min(*next));
            }
        }
        cut
    }

    /// Removes the records of a cut that has been written.
    pub fn confirm(&mut self, cut: &Cut) {
        for (queue, &runs) in self.queues.values_mut().zip(cut.runs.values()) {
            if queue.is_caught_up_after(runs) {
                queue.catch_up = CatchUp::Done;
            }
            for run in queue.runs.drain(..runs) {
                queue.is_written_mid_resend = run.ends_mid_resend;
                if let Some(id) = run.transaction() {
                    self.transactions.entry(id).and_modify(|tally| tally.runs -= 1);
                }
            }
        }
        let finished = self.finished.get_or_insert_with(|| LruCache::new(REMEMBERED_TRANSACTIONS));
        for (id, _) in self.transactions.extract_if(|_, tally| tally.runs == 0 && tally.is_complete()) {
            finished.put(id, ());
        }
    }
}
