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
/// The slowest partition may have no leader, or the timestamps may be wrong. So a pause ends after this long,
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// and the partition then reads on for this long, whatever the others do.
const EXEMPT_FOR: Duration = Duration::from_secs(120);

/// How far one partition has come.
#[derive(Default)]
pub struct Pace {
    reached: Reached,
    records_since_milestone: u32,
    last_milestone: Reached,
    earlier_milestone: Reached,
    paused_at: Option<Instant>,
    exempt_until: Option<Instant>,
}

/// The timestamp of a partition's last record. A partition that has given none is behind all others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reached(Option<i64>);

impl Pace {
    pub fn reached(&self) -> Reached {
        self.reached
    }

    pub fn note_record(&mut self, timestamp_ms: Option<i64>, progress: &Progress) {
        self.reached = Reached(timestamp_ms.or(self.reached.0));
        self.records_since_milestone += 1;
        let spacing = if progress.joins_partitions { GROUP_MILESTONE_RECORDS } else { MILESTONE_RECORDS };
        if self.records_since_milestone >= spacing {
            self.records_since_milestone = 0;
            self.earlier_milestone = std::mem::replace(&mut self.last_milestone, self.reached);
        }
    }

    /// Whether the partition should pause for the slowest of those that have more to give. Once paused it waits for one
    /// more milestone, so that it seldom pauses.
    pub fn waits_for(&mut self, slowest: Option<Reached>, now: Instant) -> bool {
        if self.paused_at.is_some_and(|at| now - at >= LONGEST_PAUSE) {
            self.exempt_until = Some(now + EXEMPT_FOR);
        }
        let milestone = if self.paused_at.is_some() { self.last_milestone } else { self.earlier_milestone };
        // A milestone past the partition's own last record has a wrong timestamp.
        let is_ahead = slowest.is_some_and(|slowest| slowest < milestone.min(self.reached));
        let waits = is_ahead && self.exempt_until.is_none_or(|until| until <= now);
        self.paused_at = if waits { self.paused_at.or(Some(now)) } else { None };
        waits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a milestone's worth of records that all have this time.
    fn read_to(pace: &mut Pace, timestamp_ms: i64) {
        (0..MILESTONE_RECORDS).for_each(|_| pace.note_record(Some(timestamp_ms), &Progress::default()));
    }

    fn at(timestamp_ms: i64) -> Option<Reached> {
        Some(Reached(Some(timestamp_ms)))
    }

    #[test]
    fn a_partition_pauses_until_the_slowest_has_caught_up() {
        let now = Instant::now();
        let mut pace = Pace::default();
        read_to(&mut pace, 100);
        assert!(!pace.waits_for(Some(Reached::default()), now));
        read_to(&mut pace, 200);
        let waits = [at(150), at(50), at(150), at(200), at(50), None].map(|slowest| pace.waits_for(slowest, now));
        assert_eq!(waits, [false, true, true, false, true, false]);
    }

    #[test]
    fn a_slowest_partition_that_never_catches_up_holds_the_others_only_briefly() {
        let start = Instant::now();
        let mut pace = Pace::default();
        read_to(&mut pace, 1 << 50);
        read_to(&mut pace, 1 << 51);
        let seconds = 0..1000;
        let waits = |&second: &i64| pace.waits_for(at(second), start + Duration::from_secs(second as u64));
        assert_eq!(seconds.filter(waits).count(), 40);
    }

    #[test]
    fn a_timestamp_from_the_future_is_soon_forgotten() {
        let mut pace = Pace::default();
        read_to(&mut pace, 1 << 50);
        read_to(&mut pace, 100);
        assert!(!pace.waits_for(at(100), Instant::now()));
    }
}
