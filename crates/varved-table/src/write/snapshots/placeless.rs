//! Snapshots whose rows have no place in the source's log, as MongoDB's.
//!
//! Where a partition's run of snapshot rows follows other records, its offsets tell which rows are older. But a second
//! snapshot may send nothing to a partition, or go on where the first one stopped. There the time at which each row was
//! sent must tell.

use varved_core::position::{CLOCK_SLACK_MS, Position};

use crate::ledger::{SeenSnapshots, SnapshotRun};
use crate::write::remove::StoredAt;

/// When a snapshot's row was sent, or a change was made.
pub fn time_of(position: &str) -> i64 {
    let position = Position::parse(position);
    position.sent_ms().or(position.time_ms).unwrap_or(0)
}

/// Notes a row that is marked as its snapshot's last. The marks of two snapshots can be read in any order.
pub fn note_last_row(snapshots: &mut SeenSnapshots, position: &str) {
    let mut marks: Vec<String> = snapshots.ended_before.take().into_iter().chain(snapshots.closed.take()).collect();
    marks.push(position.into());
    marks.sort_by_key(|mark| time_of(mark));
    marks.dedup_by_key(|mark| time_of(mark));
    snapshots.closed = marks.pop();
    snapshots.ended_before = marks.pop();
}

/// A time before which no row of the latest snapshot was sent. A snapshot of one row marks no row as its first.
pub fn start_ms(snapshots: &SeenSnapshots) -> i64 {
    let after_previous = snapshots.ended_before.as_deref().map_or(0, |last| time_of(last) + 1);
    snapshots.opened.as_deref().map_or(0, time_of).max(after_previous)
}

/// A row of a snapshot that has ended, is not the topic's first, and has not been compared with the stored rows.
pub fn unsettled<'a>(snapshots: &'a SeenSnapshots, ended: &'a SnapshotRun) -> Option<&'a str> {
    let start_ms = start_ms(snapshots);
    let is_earlier = |position: &str| time_of(position) < start_ms;
    let has_earlier_rows = snapshots.runs.values().any(|run| is_earlier(&run.first));
    let is_new = has_earlier_rows && snapshots.settled.as_deref().is_none_or(is_earlier);
    let follows_records = snapshots.runs.values().any(|run| run.follows_records && run.is_over);
    (!is_earlier(&ended.last) && (is_new || follows_records)).then_some(&ended.last)
}

/// Whether a stored row is from before the latest snapshot. `run` is the latest run of the row's partition.
pub fn is_older(stored: StoredAt<'_>, run: Option<&SnapshotRun>, start_ms: i64) -> bool {
    if let Some(run) = run.filter(|run| time_of(&run.last) >= start_ms) {
        if stored.offset > run.last_offset {
            return false;
        }
        if run.follows_records && stored.offset < run.first_offset {
            return true;
        }
    }
    // A change has the source's time, and the snapshot's start may have the connector's.
    let is_change = run.is_none_or(|run| stored.offset > run.last_offset);
    let slack_ms = if is_change { CLOCK_SLACK_MS as i64 } else { 0 };
    time_of(stored.position) + slack_ms < start_ms
}
