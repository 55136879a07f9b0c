//! How far a table is behind its topic.
//!
//! In offsets, that is from the stored ones to the partitions' ends. In time, it is the age of the oldest record that is
//! not committed. A record that has been read tells its own age. For those that have not, as in a stopped table, it is
//! known when the ends were first seen to be past the stored offsets. A stopped table keeps the age that it had.

use std::collections::VecDeque;

use varved_table::ledger::Offsets;

use super::statuses::TableStatus;

const MAX_SIGHTINGS: usize = 64;

/// The ends of a topic's partitions, and since when each has been so.
#[derive(Default)]
pub(super) struct Ends(VecDeque<(i64, Offsets)>);

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Lag {
    pub offsets: i64,
    pub seconds: f64,
}

fn distance(stored: &Offsets, ends: &Offsets) -> i64 {
    ends.iter().map(|(partition, end)| (end - stored.get(partition).unwrap_or(&0)).max(0)).sum()
}

impl TableStatus {
    /// `None` until the table has been opened here.
    fn stored(&self) -> Option<Offsets> {
        let status = self.status();
        let mut stored = status.starts.clone();
        stored.extend(&status.table.as_ref()?.state().source.offsets);
        Some(stored)
    }

    pub fn see_ends(&self, ends: &Offsets, now_ms: i64) {
        let (stored, mut status) = (self.stored().unwrap_or_default(), self.status());
        let sightings = &mut status.ends.0;
        // Ends that lie past the present ones were those of a topic that has been made anew.
        sightings.retain(|(_, seen)| distance(&stored, seen) > 0 && distance(ends, seen) == 0);
        let is_full = sightings.len() == MAX_SIGHTINGS;
        match sightings.back_mut() {
            Some((_, last)) if last == ends => {}
            // The newest records then count as a little older than they are.
            Some((_, last)) if is_full => last.clone_from(ends),
            _ => sightings.push_back((now_ms, ends.clone())),
        }
    }

    /// `None` for a derived table, and for one that is not this process's.
    pub fn lag(&self, now_ms: i64) -> Option<Lag> {
        let (stored, status) = (self.stored()?, self.status());
        let (_, ends) = status.ends.0.back().filter(|_| !status.is_elsewhere)?;
        let unread = status.ends.0.iter().find(|(_, ends)| distance(&stored, ends) > 0).map(|(seen_ms, _)| *seen_ms);
        let held = Some(self.metrics.oldest_source_ms.get()).filter(|&ms| ms > 0 && status.state() == "running");
        let offsets = distance(&stored, ends);
        let at_stop = status.behind_since_ms.filter(|_| offsets > 0);
        let since_ms = [unread, held, at_stop].into_iter().flatten().fold(now_ms, i64::min);
        Some(Lag { offsets, seconds: (now_ms - since_ms) as f64 / 1000.0 })
    }

    /// For a table that is stopping: the time of its oldest record that is not committed. `None` if it has none.
    pub fn behind_since_ms(&self, now_ms: i64) -> Option<i64> {
        let held = Some(self.metrics.oldest_source_ms.get()).filter(|&ms| ms > 0);
        let seen = match self.lag(now_ms) {
            Some(lag) if lag.offsets == 0 => None,
            Some(lag) => Some(now_ms - (lag.seconds * 1000.0) as i64),
            None => Some(now_ms),
        };
        [held, seen, self.status().behind_since_ms].into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::statuses::StatusRegistry;

    #[test]
    fn the_ends_of_a_topic_that_was_made_anew_are_forgotten() {
        let card = StatusRegistry::default().enter("t", Some("t"), &Default::default());
        for (now_ms, end) in [(1, 1000), (2, 5), (3, 8)] {
            card.see_ends(&Offsets::from([(0, end)]), now_ms);
        }
        assert_eq!(Vec::from_iter(card.status().ends.0.iter().map(|(seen_ms, _)| *seen_ms)), [2, 3]);
    }
}
