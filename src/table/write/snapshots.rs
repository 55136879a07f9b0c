//! A second snapshot, and the stored rows that it lacks.
//!
//! A snapshot sends the rows that exist, and says nothing of those that were deleted while the connector was away. So
//! once a second one has been read, a row from before it is either gone from the source, or was left out by a filter on
//! the snapshot. The messages are the same in both cases. If no such row is left, there is nothing to decide. Otherwise
//! the table stops and asks.

use std::sync::Arc;

use futures::TryStreamExt;

use super::Writer;
use super::remove::{Removal, StoredAt};
use crate::config::Snapshots;
use crate::error::{Error, Result};
use crate::ledger::{Cursor, Seen, SeenSnapshots, SnapshotRun};
use crate::schema::{META_COLUMNS, meta};
use crate::table::position::{Chronology, Position};
use crate::table::rows::Reader;
use crate::table::state::State;
use crate::table::{Event, NO_PARTITION, SnapshotMark};

/// The rows of one snapshot share a place, whatever their times.
fn is_before(chronology: &Chronology, a: &str, b: &str) -> bool {
    Position::parse(a).place != Position::parse(b).place && chronology.precedes(Some(a), Some(b))
}

/// Notes what a record shows of the snapshots. Returns true if it has shown where the topic's first snapshot lies.
#[inline]
pub fn observe(
    snapshots: &mut SeenSnapshots,
    chronology: &Chronology,
    event: &Event,
    position: &str,
    is_first_in_partition: bool,
) -> bool {
    let is_earliest = |known: &Option<String>| known.is_none() || chronology.precedes(Some(position), known.as_deref());
    let Some(mark) = event.snapshot else {
        // The connector streams no change while it takes a snapshot, so a change ends the one before it.
        let follows_snapshot = end_run(snapshots, chronology, event.partition);
        // A partition's changes are in the source's order, so only the first of them can be the earliest.
        if (is_first_in_partition || follows_snapshot) && is_earliest(&snapshots.earliest) {
            snapshots.earliest = Some(position.into());
        }
        return false;
    };

    let is_initial = snapshots.initial.is_none() && is_first_in_partition && is_earliest(&snapshots.earliest);
    if is_initial {
        snapshots.initial = Some(position.into());
    }
    if mark != SnapshotMark::Within && is_earliest(&snapshots.earliest) {
        snapshots.earliest = Some(position.into());
    }
    if mark == SnapshotMark::First && !chronology.precedes(Some(position), snapshots.opened.as_deref()) {
        snapshots.opened = Some(position.into());
    }
    let run = snapshots.runs.entry(event.partition).or_insert(SnapshotRun { is_over: true, ..SnapshotRun::default() });
    if run.is_over || mark == SnapshotMark::First {
        run.first = position.into();
    }
    position.clone_into(&mut run.last);
    run.last_offset = event.offset;
    run.is_over = false;
    if mark == SnapshotMark::Last {
        end_run(snapshots, chronology, event.partition);
    }
    is_initial
}

/// Returns false if the partition's last record was no snapshot row.
fn end_run(snapshots: &mut SeenSnapshots, chronology: &Chronology, partition: i32) -> bool {
    let Some(run) = snapshots.runs.get_mut(&partition).filter(|run| !run.is_over) else { return false };
    run.is_over = true;
    let (earlier, later) = match snapshots.ended.take() {
        None => (None, run.clone()),
        Some(known) if is_before(chronology, &known.last, &run.last) => (Some(known), run.clone()),
        Some(known) => (Some(run.clone()), known),
    };
    if let Some(earlier) = earlier.filter(|earlier| is_before(chronology, &earlier.last, &later.first))
        && !chronology.precedes(Some(&earlier.last), snapshots.ended_before.as_deref())
    {
        snapshots.ended_before = Some(earlier.last);
    }
    snapshots.ended = Some(later);
    true
}

/// The start of a snapshot that has ended, is not the topic's first, and has not been held against the stored rows.
pub fn unsettled(seen: &Seen) -> Option<&str> {
    // Each of a routed topic's source tables has snapshots of its own, and a row does not say whose it is.
    let snapshots = seen.snapshots.as_ref().filter(|_| !seen.is_routed)?;
    let ended = snapshots.ended.as_ref()?;
    let chronology = Chronology::of(seen);
    let is_of_earlier_snapshot =
        |opened: &str| snapshots.ended_before.as_deref().is_some_and(|before| !is_before(&chronology, before, opened));
    let start = match snapshots.opened.as_deref() {
        Some(opened) if is_before(&chronology, &ended.last, opened) => return None,
        Some(opened) if !is_of_earlier_snapshot(opened) => opened,
        _ => &ended.first,
    };
    let follows = |earlier: &str| is_before(&chronology, earlier, start);
    let is_repeated = snapshots.earliest.as_deref().is_some_and(follows) && !Position::parse(start).place.is_empty();
    (is_repeated && snapshots.settled.as_deref().is_none_or(follows)).then_some(start)
}

/// Whether each of these partitions has shown a change from after the snapshot that has ended.
pub fn is_passed<'a>(seen: &Seen, mut partitions: impl Iterator<Item = &'a i32>) -> bool {
    let Some(ended) = seen.snapshots.as_ref().and_then(|snapshots| snapshots.ended.as_ref()) else { return false };
    let chronology = Chronology::of(seen);
    partitions
        .all(|partition| seen.furthest.get(partition).is_some_and(|mark| is_before(&chronology, &ended.last, mark)))
}

/// Picks the stored rows that the source wrote before a snapshot, and that the snapshot did not send again.
fn left_over(seen: &Seen, start: &str) -> impl Fn(StoredAt<'_>) -> bool + Send + Sync + use<> {
    let chronology = Chronology::of(seen);
    let start = start.to_string();
    let mut runs = seen.snapshots.iter().flat_map(|snapshots| snapshots.runs.clone()).collect::<Vec<_>>();
    runs.retain(|(_, run)| !is_before(&chronology, &run.last, &start));
    move |row| {
        // A transaction that was open during the snapshot is streamed after it, with a lower place.
        let came_later =
            runs.iter().any(|(partition, run)| *partition == row.partition && row.offset > run.last_offset);
        row.partition != NO_PARTITION && !came_later && is_before(&chronology, row.position, &start)
    }
}

impl Writer {
    /// Holds the stored rows against a second snapshot, all of which has been committed.
    pub(super) async fn settle_snapshot(&mut self, state: &Arc<State>, answer: Option<Snapshots>) -> Result<u64> {
        let seen = state.cursor.seen();
        let Some(start) = unsettled(&seen) else { return Ok(0) };
        let is_left_over = Arc::new(left_over(&seen, start));
        let rows = self.count_rows(state, &*is_left_over).await?;
        let cursor_with = |is_in_doubt: bool| {
            let mut seen = Seen::clone(&seen);
            let snapshots = seen.snapshots.get_or_insert_default();
            snapshots.is_in_doubt = is_in_doubt;
            if !is_in_doubt {
                snapshots.settled = Some(start.into());
            }
            Cursor { seen: Some(Arc::new(seen)), ..state.cursor.clone() }
        };
        match answer {
            None if rows > 0 => {
                if !is_in_doubt(&seen) {
                    self.commit_cursor(state, cursor_with(true)).await?;
                }
                return Err(Error::input(format!(
                    "the connector took a new snapshot, which lacks {rows} of the table's rows. If it is of the whole \
                     source table, they were deleted meanwhile: run `varved answer TABLE --snapshot whole`. If a filter \
                     left them out, keep them: run `varved answer TABLE --snapshot partial`. The setting `snapshots` \
                     answers in advance"
                )));
            }
            Some(Snapshots::Whole) if rows > 0 => {
                let mut replacement = self.begin_replacement(state, &state.schema).await?;
                replacement.commit.cursor = cursor_with(false);
                replacement
                    .remove_rows(Removal { picks: is_left_over, record: (NO_PARTITION, 0), position: Some(start) })
                    .await?;
                self.replace(replacement).await?;
            }
            _ => self.commit_cursor(state, cursor_with(false)).await?,
        }
        Ok(rows)
    }

    async fn count_rows(&self, state: &State, picks: &(dyn Fn(StoredAt<'_>) -> bool + Send + Sync)) -> Result<u64> {
        let is_needed = |name: &str| name == META_COLUMNS[meta::SEQNO] || name == META_COLUMNS[meta::POSITION];
        let reader = Reader::narrow(&self.table, &state.schema, is_needed, true)?;
        let mut rows = 0;
        for slice in state.slices.values() {
            let mut batches = reader.live(slice);
            while let Some(batch) = batches.try_next().await? {
                rows += (0..batch.len()).filter(|&row| picks(StoredAt::of(&batch, row))).count() as u64;
            }
        }
        Ok(rows)
    }
}

/// Whether the table has stopped to ask about a snapshot.
pub fn is_in_doubt(seen: &Seen) -> bool {
    seen.snapshots.as_ref().is_some_and(|snapshots| snapshots.is_in_doubt)
}
