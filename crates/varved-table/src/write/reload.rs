//! What the staging table of a resync does otherwise than other tables: it takes the columns and the key of the next
//! snapshot, whatever records come before that.
//!
//! Those records cannot just be passed over. Partitions are not read in step, so nothing shows yet whether a change is
//! from before the snapshot or after it. So they are stored, and dropped once a newer record has another shape.

use std::sync::Arc;

use varved_core::changes::{ChangeBatch, Event, Op, SnapshotMark};
use varved_core::config::{Settings, Snapshots};
use varved_core::position::{self, Position};
use varved_core::schema::{Column, ColumnOrigin, Schema};
use varved_core::{Error, Result};

use super::Writer;
use crate::evolution::Span;
use crate::ledger::{MarkedSnapshot, Reload, Seen, SideFiles};
use crate::table::state::TableState;

/// Notes what a record shows of the snapshot.
pub fn observe(reload: &mut Reload, event: &Event, position: Option<&str>) {
    if reload.shape_since.is_none() && matches!(event.op, Op::Upsert | Op::Delete) {
        reload.shape_since = position.map(String::from);
    }
    reload.unmarked_rows += u64::from(event.is_unmarked_read());
    let Some(mark) = event.snapshot else { return };
    let position = position.unwrap_or_default();
    let place = Position::parse(position).place;
    let is_known = reload.marked.as_ref().is_some_and(|known| Position::parse(&known.position).place == place);
    if !is_known {
        if reload.marked.as_ref().is_some_and(|known| position::precedes(Some(position), Some(&known.position))) {
            return;
        }
        reload.marked = Some(MarkedSnapshot { position: position.into(), ..MarkedSnapshot::default() });
    }
    let marked = reload.marked.get_or_insert_default();
    marked.rows += 1;
    marked.has_first |= mark == SnapshotMark::First;
    marked.has_last |= mark == SnapshotMark::Last;
}

/// Whether a staging table has read the last row of a snapshot, and missed none before it. Other partitions may still
/// have rows of that snapshot.
pub fn has_read_end_of_snapshot(seen: &Seen) -> bool {
    let Some(Reload { marked: Some(marked), read_before, has_skipped, .. }) = &seen.reload else { return false };
    let place = Position::parse(&marked.position).place;
    let may_be_same = read_before.as_deref().is_some_and(|before| Position::parse(before).place == place);
    let is_at_same_time = read_before.as_deref().is_some_and(|before| before == marked.position);
    // The only row of a snapshot is marked as its last.
    let has_start = marked.has_first || (marked.rows == 1 && !may_be_same);
    let may_lack_rows = is_at_same_time || ((*has_skipped || may_be_same) && !has_start);
    // Each source table of a routed topic has a last row of its own.
    marked.has_last && !may_lack_rows && !seen.is_routed
}

impl Writer {
    /// In a staging table: passes over the records whose shape a newer one has replaced, and empties the table if its
    /// own rows have such a shape. Returns whether it made a commit, after which `state` is out of date.
    pub(super) async fn follow_newest_shape(
        &mut self,
        state: &Arc<TableState>,
        pending: &mut [ChangeBatch],
    ) -> Result<bool> {
        let seen = state.source.seen();
        let Some(reload) = &seen.reload else { return Ok(false) };
        let shape = skip_outdated(state, reload, pending);
        if Arc::ptr_eq(&shape, &state.schema) {
            return Ok(false);
        }
        check_private_columns(&state.settings, reload, &shape)?;
        if !state.schema.is_defined() {
            return Ok(false);
        }
        let mut replacement = self.begin_replacement(state, &Arc::default()).await?;
        replacement.remove_all();
        replacement.commit.side_files = Some(SideFiles::default());
        let reload = if reload.rows() > 0 { reload.clone().after_gap() } else { reload.clone() };
        let reload = Reload { shape_since: None, ..reload };
        let source = &mut replacement.commit.source;
        source.seen = Some(Arc::new(Seen { reload: Some(reload), ..Seen::clone(&seen) }));
        source.schema_position = None;
        source.last_deletes.clear();
        self.replace(replacement).await.map(|()| true)
    }

    /// In a staging table: removes the rows that changes from before a blocking snapshot left, and that it lacks.
    pub(crate) async fn drop_rows_before_snapshot(&mut self) -> Result<()> {
        let state = self.acquire().await?;
        let has_whole_snapshot = has_read_end_of_snapshot(&state.source.seen());
        let answer = if has_whole_snapshot { Snapshots::Whole } else { Snapshots::Partial };
        self.settle_snapshot(&state, Some(answer)).await.map(drop)
    }
}

/// Turns the records of outdated shapes into skips. Returns the newest shape, which is the table's own schema if no
/// record replaces that.
fn skip_outdated(state: &TableState, reload: &Reload, pending: &mut [ChangeBatch]) -> Arc<Schema> {
    let mut shape = state.schema.clone();
    let mut shape_since = reload.shape_since.clone();
    let mut furthest = state.source.schema_position.clone();
    let mut has_snapshot_rows = reload.rows() > 0;
    for at in 0..pending.len() {
        let part = &pending[at];
        let span = Span::of(part, false);
        if span.is_empty() {
            continue;
        }
        let earliest = span.earliest.map(String::from);
        let latest = span.latest.map(String::from).filter(|_| span.leads(furthest.as_deref()));
        let has_marked_rows = part.events.iter().any(|event| event.snapshot.is_some());
        let has_unmarked_rows = part.events.iter().any(Event::is_unmarked_read);
        if !shape.is_defined() || !has_same_shape(&shape, &part.schema) {
            if span.precedes(furthest.as_deref()) {
                // The columns may change during an incremental snapshot, so none of its rows is outdated.
                if !has_unmarked_rows && (!has_snapshot_rows || span.precedes(shape_since.as_deref())) {
                    skip(&mut pending[at]);
                    continue;
                }
            } else if !has_snapshot_rows || has_marked_rows {
                shape = part.schema.clone();
                shape_since = earliest;
                has_snapshot_rows = false;
                for earlier in pending[..at].iter_mut().filter(|earlier| earlier.has_row_shape) {
                    skip(earlier);
                }
            }
        }
        has_snapshot_rows |= has_marked_rows || has_unmarked_rows;
        furthest = latest.or(furthest);
    }
    // A tombstone has no position to show how old it is, but one under another key is of no row that will stay.
    let has_other_key = |part: &ChangeBatch| part.schema.is_defined() && !shape.has_keys_of(&part.schema);
    for part in
        pending.iter_mut().filter(|part| shape.is_defined() && Span::of(part, false).is_empty() && has_other_key(part))
    {
        skip(part);
    }
    shape
}

fn has_same_shape(table: &Schema, sent: &Schema) -> bool {
    let is_same = |(stored, sent): (&Column, &Column)| {
        stored.name == sent.name && (stored.kind == sent.kind || (stored.is_fitted && sent.is_fitted))
    };
    let has_same_columns =
        table.columns.len() == sent.columns.len() && table.columns.iter().zip(&sent.columns).all(is_same);
    table.key == sent.key && (has_same_columns || sent.column_origin() == ColumnOrigin::OneDocument)
}

/// Makes records do nothing but move the offsets.
fn skip(part: &mut ChangeBatch) {
    for event in &mut part.events {
        *event = Event::new(event.partition, event.offset, Op::Skip);
    }
    part.has_row_shape = false;
}

/// Fails if a private column has gone and a new one has come, which may be the same under another name.
fn check_private_columns(settings: &Settings, reload: &Reload, shape: &Schema) -> Result<()> {
    let Some(sent) = &shape.sent else { return Ok(()) };
    let is_private = |name: &str| settings.excludes(name) || settings.hashes(name);
    let is_gone = |name: &&String| is_private(name) && sent.columns.iter().all(|column| column.name != **name);
    let Some(gone) = reload.former_columns.iter().find(is_gone) else { return Ok(()) };
    let is_new = |name: &&String| !is_private(name) && !reload.former_columns.contains(name);
    let mut stored = sent.columns.iter().filter(|column| column.stored_as.is_some()).map(|column| &column.name);
    let Some(new) = stored.find(is_new) else { return Ok(()) };
    Err(Error::input(format!(
        "the private column `{gone}` has gone, and `{new}` would be stored in the clear. If it is the same column, add \
         `{new}` to `exclude`. If not, take `{gone}` out of the config"
    )))
}
