//! A second snapshot, and the stored rows that it lacks.
//!
//! A snapshot sends the rows that exist, and says nothing of those that were deleted while the connector was away. So
//! once a second one has been read, a row from before it is either gone from the source, or was left out by a filter on
//! the snapshot. The messages are the same in both cases. If no such row is left, there is nothing to decide. Otherwise
//! the table stops and asks.

mod marks;
mod placeless;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use futures::TryStreamExt;
use varved_core::changes::NO_PARTITION;
use varved_core::config::Snapshots;
use varved_core::error::Doubt;
use varved_core::error::Remedy;
use varved_core::position::{Chronology, Position};
use varved_core::schema::{META_COLUMNS, SHARD_COLUMN, meta};
use varved_core::{Error, Result};

use super::Writer;
use super::remove::{Removal, RowFilter, StoredAt};
use crate::ledger::{Seen, SeenSnapshots, SourceState};
use crate::rows::{Reader, SortedBatch};
use crate::table::state::TableState;
use marks::has_place;
pub use marks::{is_before, is_passed, is_within_snapshot, latest_snapshot, observe, observe_shard, unsettled};

/// The snapshot that has been read, as far as it tells which stored rows it lacks.
struct LaterSnapshot {
    chronology: Chronology,
    /// The position at which the snapshot began.
    start: String,
    snapshots: SeenSnapshots,
    /// In a table whose key names each row's source table: where the snapshot of each began, if it has had one.
    shard_starts: BTreeMap<String, String>,
}

impl LaterSnapshot {
    fn new(seen: &Seen, start: &str, shard_starts: BTreeMap<String, String>) -> Self {
        let chronology = seen.chronology();
        let mut snapshots = seen.snapshots.clone().unwrap_or_default();
        snapshots.runs.retain(|_, run| !is_before(&chronology, &run.last, start));
        Self { chronology, start: start.into(), snapshots, shard_starts }
    }

    /// Whether the source wrote a stored row before the snapshot, and the snapshot did not send it again.
    fn lacks(&self, rows: &SortedBatch, row: usize) -> bool {
        let stored = StoredAt::of(rows, row);
        let start = shard_of(rows, row).map_or(Some(&self.start), |shard| self.shard_starts.get(shard));
        let Some(start) = start.filter(|_| stored.partition != NO_PARTITION) else { return false };
        let run = self.snapshots.runs.get(&stored.partition);
        if !has_place(start) {
            return placeless::is_older(stored, run, placeless::start_ms(&self.snapshots));
        }
        // A transaction that was open during the snapshot is streamed after it, with a lower place.
        let came_later = run.is_some_and(|run| stored.offset > run.last_offset);
        !came_later && is_before(&self.chronology, stored.position, start)
    }
}

fn shard_of(rows: &SortedBatch, row: usize) -> Option<&str> {
    Some(rows.rows.column_by_name(SHARD_COLUMN)?.as_string_opt::<i32>()?.value(row))
}

/// Whether the topic holds the rows of several source tables, and a stored row does not say whose it is.
pub fn mixes_shards(state: &TableState) -> bool {
    state.source.seen().is_routed && state.schema.index_of(SHARD_COLUMN).is_none()
}

/// Whether the table has stopped to ask about a snapshot.
pub fn is_in_doubt(seen: &Seen) -> bool {
    seen.snapshots.as_ref().is_some_and(|snapshots| snapshots.is_in_doubt)
}

impl Writer {
    /// Compares the stored rows with a second snapshot, all of which has been committed. Returns how many it lacks.
    pub(super) async fn settle_snapshot(&mut self, state: &Arc<TableState>, answer: Option<Snapshots>) -> Result<u64> {
        let seen = state.source.seen();
        let Some(start) = unsettled(&seen) else { return Ok(0) };
        let snapshot = LaterSnapshot::new(&seen, start, self.shard_starts(state, start).await?);
        let mut lacking = 0;
        self.visit_rows(state, |rows, row| lacking += u64::from(snapshot.lacks(rows, row))).await?;

        let settled = source_state_with(state, |snapshots| marks::settle(snapshots, start));
        match answer {
            None if lacking > 0 => {
                if !is_in_doubt(&seen) {
                    let in_doubt = source_state_with(state, |snapshots| snapshots.is_in_doubt = true);
                    self.commit_source_state(state, in_doubt).await?;
                }
                return Err(question(state, lacking));
            }
            Some(Snapshots::Whole) if lacking > 0 => {
                let mut replacement = self.begin_replacement(state, &state.schema).await?;
                replacement.commit.source = settled;
                let removes: RowFilter = Arc::new(move |rows, row| snapshot.lacks(rows, row));
                let removal = Removal { removes, partition: NO_PARTITION, offset: 0, position: Some(start) };
                replacement.remove_rows(removal).await?;
                self.replace(replacement).await?;
            }
            _ => self.commit_source_state(state, settled).await?,
        }
        Ok(lacking)
    }

    /// The source tables that have rows from a snapshot that is to be compared, each with that snapshot's position.
    async fn shard_starts(&self, state: &TableState, start: &str) -> Result<BTreeMap<String, String>> {
        let mut shard_starts = BTreeMap::new();
        if state.schema.index_of(SHARD_COLUMN).is_some() {
            let seen = state.source.seen();
            let repeats = seen.snapshots.iter().flat_map(|snapshots| snapshots.repeats.values()).map(String::as_str);
            let by_place: BTreeMap<&str, &str> =
                repeats.chain([start]).map(|start| (Position::parse(start).place, start)).collect();
            let note_shard = |rows: &SortedBatch, row| {
                if let Some(&start) = by_place.get(Position::parse(StoredAt::of(rows, row).position).place) {
                    shard_starts.extend(shard_of(rows, row).map(|shard| (shard.into(), start.into())));
                }
            };
            self.visit_rows(state, note_shard).await?;
        }
        Ok(shard_starts)
    }

    /// Visits every stored row, reading only the columns that say where it came from.
    async fn visit_rows(&self, state: &TableState, mut visit: impl FnMut(&SortedBatch, usize)) -> Result<()> {
        let needed = [META_COLUMNS[meta::SEQNO], META_COLUMNS[meta::POSITION], SHARD_COLUMN];
        let reader = Reader::narrow(&self.table, &state.schema, |name| needed.contains(&name), true)?;
        for slice in state.slices.values() {
            let mut batches = reader.live(slice);
            while let Some(batch) = batches.try_next().await? {
                for row in 0..batch.len() {
                    visit(&batch, row);
                }
            }
        }
        Ok(())
    }
}

fn source_state_with(state: &TableState, change: impl FnOnce(&mut SeenSnapshots)) -> SourceState {
    let mut seen = Seen::clone(&state.source.seen());
    change(seen.snapshots.get_or_insert_default());
    SourceState { seen: Some(Arc::new(seen)), ..state.source.clone() }
}

fn question(state: &TableState, lacking: u64) -> Error {
    let (whole, partial, setting) = if mixes_shards(state) {
        ("every source table in the topic", "it left a source table or some rows out", "")
    } else {
        ("the whole source table", "a filter left them out", ". The setting `snapshots` answers in advance")
    };
    let delete = Remedy::new("answer", &["--snapshot", "whole"]);
    let keep = Remedy::new("answer", &["--snapshot", "partial"]);
    Error::input(format!(
        "the connector took a new snapshot, which lacks {lacking} of the table's rows. If it is of {whole}, they were \
         deleted meanwhile: run {delete}. If {partial}, keep them: run {keep}{setting}"
    ))
    .with_remedies([delete, keep])
    .with_doubt(Doubt::Snapshot)
}
