//! How far a table is behind its topic.
//!
//! The lag in offsets runs from the stored offsets to the partitions' ends. The lag in time is the age of the oldest
//! record that is not committed. A record that has been read tells its own age. An unread record, as in a stopped
//! table, is dated by when the ends were first seen to be past the stored offsets. A stopped table keeps the age that
//! it had.

use std::collections::VecDeque;

use varved_table::ledger::Offsets;

use super::{RunState, TableStatus};

const MAX_SAMPLES: usize = 64;

/// The ends that a topic's partitions have had, oldest first.
#[derive(Default)]
pub(super) struct EndHistory(VecDeque<Sample>);

struct Sample {
    first_seen_ms: i64,
    ends: Offsets,
}

#[derive(Debug, Clone, Copy)]
pub struct Lag {
    pub offsets: i64,
    pub seconds: f64,
}

fn distance(stored: &Offsets, ends: &Offsets) -> i64 {
    ends.iter().map(|(partition, end)| (end - stored.get(partition).unwrap_or(&0)).max(0)).sum()
}

impl TableStatus {
    /// `None` until this process has opened the table.
    fn stored_offsets(&self) -> Option<Offsets> {
        let details = self.details();
        let mut stored = details.starts.clone();
        stored.extend(&details.reading_table()?.state().source.offsets);
        Some(stored)
    }

    /// The source's time of the oldest record that is read and not committed.
    fn oldest_buffered_ms(&self) -> Option<i64> {
        Some(self.metrics.oldest_source_ms.get()).filter(|&ms| ms > 0)
    }

    /// Notes where the topic's partitions end now.
    pub fn record_ends(&self, ends: &Offsets, now_ms: i64) {
        let stored = self.stored_offsets().unwrap_or_default();
        let mut details = self.details();
        let samples = &mut details.ends.0;
        // Ends that lie past the present ones belonged to a topic that has since been created again.
        samples.retain(|sample| distance(&stored, &sample.ends) > 0 && distance(ends, &sample.ends) == 0);
        let is_full = samples.len() == MAX_SAMPLES;
        match samples.back_mut() {
            Some(last) if last.ends == *ends => {}
            // The newest records then count as a little older than they are.
            Some(last) if is_full => last.ends.clone_from(ends),
            _ => samples.push_back(Sample { first_seen_ms: now_ms, ends: ends.clone() }),
        }
    }

    /// `None` for a derived table, and for a table that this process does not run.
    pub fn lag(&self, now_ms: i64) -> Option<Lag> {
        let stored = self.stored_offsets()?;
        let details = self.details();
        if details.is_elsewhere {
            return None;
        }
        let samples = &details.ends.0;
        let offsets = distance(&stored, &samples.back()?.ends);
        let first_unread = samples.iter().find(|sample| distance(&stored, &sample.ends) > 0);
        let unread_ms = first_unread.map(|sample| sample.first_seen_ms);
        let buffered_ms = if details.state() == RunState::Running { self.oldest_buffered_ms() } else { None };
        let at_stop_ms = if offsets > 0 { details.behind_since_ms } else { None };
        let since_ms = [unread_ms, buffered_ms, at_stop_ms].into_iter().flatten().fold(now_ms, i64::min);
        Some(Lag { offsets, seconds: (now_ms - since_ms) as f64 / 1000.0 })
    }

    /// For a table that is stopping: the time of its oldest record that is not committed. `None` if it has none.
    pub(super) fn behind_since_ms(&self, now_ms: i64) -> Option<i64> {
        let buffered_ms = self.oldest_buffered_ms();
        let lagging_ms = match self.lag(now_ms) {
            Some(lag) if lag.offsets == 0 => None,
            Some(lag) => Some(now_ms - (lag.seconds * 1000.0) as i64),
            None => Some(now_ms),
        };
        [buffered_ms, lagging_ms, self.details().behind_since_ms].into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::StatusRegistry;

    #[test]
    fn the_ends_of_a_topic_that_was_made_anew_are_forgotten() {
        let status = StatusRegistry::default().register("t", Some("t"), &Default::default());
        for (now_ms, end) in [(1, 1000), (2, 5), (3, 8)] {
            status.record_ends(&Offsets::from([(0, end)]), now_ms);
        }
        assert_eq!(Vec::from_iter(status.details().ends.0.iter().map(|sample| sample.first_seen_ms)), [2, 3]);
    }
}
