//! Keeping a topic's partitions level in time, while a backlog is read.
//!
//! A fetch has room for only a few partitions, and librdkafka tends to ask for the same ones first. Left alone, those run
//! far ahead. That is slow: a record that is older than the keys which its table remembers has its stored row read, and
//! a group holds a transaction in memory until every partition has delivered its share.
//!
//! So each partition notes Kafka's timestamp at a *milestone* every so many records. It pauses while the slowest partition
//! has not reached the milestone before its last. Timestamps steer only the order of reading, so wrong ones lose nothing.

use std::time::{Duration, Instant};

use varved_ingest::source::Progress;

/// Pausing drops what was fetched ahead, so milestones are several fetches apart.
const MILESTONE_RECORDS: u32 = 32_768;
/// A group holds the whole lead in memory, where another table holds only the hashes of its keys.
const GROUP_MILESTONE_RECORDS: u32 = 8192;
/// A partition that gives nothing for this long may have no leader, and must not hold up the others.
const LONGEST_STALL: Duration = Duration::from_secs(5);

/// How far one partition has come.
#[derive(Default)]
pub struct Pace {
    /// The greatest timestamp so far. `None` sorts before every time.
    reached_ms: Option<i64>,
    records_since_milestone: u32,
    last_milestone_ms: Option<i64>,
    earlier_milestone_ms: Option<i64>,
    is_ahead: bool,
}

impl Pace {
    pub fn note_record(&mut self, timestamp_ms: Option<i64>, progress: &Progress) {
        self.reached_ms = self.reached_ms.max(timestamp_ms);
        self.records_since_milestone += 1;
        let spacing = if progress.joins_partitions { GROUP_MILESTONE_RECORDS } else { MILESTONE_RECORDS };
        if self.records_since_milestone >= spacing {
            self.records_since_milestone = 0;
            self.earlier_milestone_ms = std::mem::replace(&mut self.last_milestone_ms, self.reached_ms);
        }
    }

    /// Whether the partition should pause. Once paused it waits for one more milestone, so that it seldom pauses.
    pub fn is_ahead_of(&mut self, slowest: &Slowest) -> bool {
        let awaited_ms = if self.is_ahead { self.last_milestone_ms } else { self.earlier_milestone_ms };
        self.is_ahead = slowest.is_awaited && slowest.reached_ms < awaited_ms;
        self.is_ahead
    }
}

/// The partition that is furthest behind, among those that have more to give.
#[derive(Default)]
pub struct Slowest {
    reached_ms: Option<i64>,
    moved_at: Option<Instant>,
    is_awaited: bool,
}

impl Slowest {
    pub fn find_among<'a>(&mut self, paces: impl Iterator<Item = &'a Pace>, now: Instant) {
        let Some(reached_ms) = paces.map(|pace| pace.reached_ms).min() else {
            *self = Self::default();
            return;
        };
        if reached_ms != self.reached_ms {
            self.reached_ms = reached_ms;
            self.moved_at = None;
        }
        let moved_at = *self.moved_at.get_or_insert(now);
        self.is_awaited = now - moved_at < LONGEST_STALL;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a milestone's worth of records that all have this time.
    fn read_to(pace: &mut Pace, timestamp_ms: i64) {
        (0..MILESTONE_RECORDS).for_each(|_| pace.note_record(Some(timestamp_ms), &Progress::default()));
    }

    #[test]
    fn a_partition_pauses_until_the_slowest_has_caught_up() {
        let mut fast = Pace::default();
        let mut slow = Pace::default();
        let mut slowest = Slowest::default();
        let mut is_paused = |fast: &mut Pace, slow: &mut Pace| {
            slowest.find_among([&*fast, &*slow].into_iter(), Instant::now());
            [fast.is_ahead_of(&slowest), slow.is_ahead_of(&slowest)]
        };
        read_to(&mut fast, 100);
        assert_eq!(is_paused(&mut fast, &mut slow), [false, false]);
        read_to(&mut fast, 200);
        assert_eq!(is_paused(&mut fast, &mut slow), [true, false]);
        read_to(&mut slow, 150);
        assert_eq!(is_paused(&mut fast, &mut slow), [true, false]);
        read_to(&mut slow, 200);
        assert_eq!(is_paused(&mut fast, &mut slow), [false, false]);
    }

    #[test]
    fn nothing_waits_for_a_partition_that_has_ended_or_stalled() {
        let mut fast = Pace::default();
        read_to(&mut fast, 100);
        read_to(&mut fast, 200);
        let silent = Pace::default();
        let mut slowest = Slowest::default();
        let start = Instant::now();
        slowest.find_among([&silent].into_iter(), start);
        assert!(fast.is_ahead_of(&slowest));
        slowest.find_among([&silent].into_iter(), start + LONGEST_STALL);
        assert!(!fast.is_ahead_of(&slowest));
        slowest.find_among([].into_iter(), start);
        assert!(!fast.is_ahead_of(&slowest));
    }
}
