//! Applying the source's `TRUNCATE`.
//!
//! A truncate has no key, so it lands in any partition, and again in any if the connector sends it again. Rows from
//! after it may have been read before it, and rows from before it may still be waiting. So positions say which rows it
//! removes, and the table remembers the latest truncate for the rows that are still to come.
//!
//! A rollup cannot take a sum apart again. So its truncate goes ahead of the other partitions' records, and if later
//! ones have been counted already, the table goes back and counts them anew.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::changes::{ChangeBatch, Op};
use varved_core::position::Chronology;
use varved_core::schema::SHARD_COLUMN;
use varved_core::{Error, Instant, Result};

use super::observe::{note_source_table, observe, seen_by};
use super::remove::{Removal, RowFilter, StoredAt};
use super::{Writer, progress};
use crate::ledger::{Reason, Seen, SideFiles, SourceState, Truncate};
use crate::read;
use crate::table::state::TableState;

/// Whether the source wrote a change before the truncate. `None` if they have no positions to tell.
pub fn is_before(chronology: &Chronology, change: StoredAt<'_>, truncate: &Truncate) -> Option<bool> {
    let position = Some(change.position);
    let truncate_position = truncate.position.as_deref();
    if change.partition != truncate.partition {
        return chronology.order(position, truncate_position).map(Ordering::is_lt);
    }
    // Within a partition Kafka's order holds, but for records that the connector has sent again.
    Some(if change.offset < truncate.offset {
        !chronology.precedes_in_log(truncate_position, position)
    } else {
        chronology.precedes_in_log(position, truncate_position)
    })
}

/// The position of the latest truncate that the table has applied.
fn latest_position(state: &TableState) -> Option<&str> {
    state.source.truncate.as_ref()?.position.as_deref()
}

/// Takes out the truncates that must not be applied: one before the table's latest, and one of a single shard.
pub fn drop_inapplicable(state: &TableState, pending: &mut [ChangeBatch]) {
    if !pending.iter().flat_map(|part| &part.events).any(|event| event.op == Op::Truncate) {
        return;
    }
    let mut seen = Arc::unwrap_or_clone(seen_by(state));
    for event in pending.iter().flat_map(|part| &part.events) {
        note_source_table(&mut seen, event.source_table);
    }
    let has_shards = seen.is_routed
        || state.schema.index_of(SHARD_COLUMN).is_some()
        || pending.iter().any(|part| part.schema.index_of(SHARD_COLUMN).is_some());
    let chronology = seen.chronology();
    let latest = latest_position(state);
    for part in pending {
        for row in 0..part.len() {
            if part.events[row].op != Op::Truncate {
                continue;
            }
            if has_shards {
                let reason = "it truncates one source table, but the topic holds the rows of several";
                let letter = part.events[row].letter(&state.settings.topic, reason.into());
                part.events[row].refuse(letter);
            } else if chronology.precedes_in_log(part.position(row), latest) {
                part.events[row].op = Op::Skip;
            }
        }
    }
}

/// In a rollup: moves the partition of the latest truncate ahead of the others, unless it is one of those that wait.
pub fn put_first(state: &TableState, pending: &mut Vec<ChangeBatch>, waiting: &BTreeSet<i32>) -> Result<()> {
    if state.settings.rollup.is_empty() {
        return Ok(());
    }
    let chronology = state.source.seen().chronology();
    let records =
        pending.iter().flat_map(|part| (0..part.len()).map(move |row| (&part.events[row], part.position(row))));
    let truncates = records.filter(|(event, _)| event.op == Op::Truncate);
    let latest = truncates.reduce(|a, b| if chronology.precedes(a.1, b.1) { b } else { a });
    let Some(first) = latest.map(|(event, _)| event.partition) else { return Ok(()) };
    if waiting.contains(&first) {
        return Ok(());
    }
    let partitions = pending.iter().flat_map(|part| &part.events).map(|event| event.partition);
    let others = partitions.filter(|&partition| partition != first).collect();
    progress::move_to_back(pending, &others)
}

/// Whether a table with this source state has read a change from after the truncate, in another partition.
fn is_past(source_state: &SourceState, chronology: &Chronology, truncate: &Truncate) -> bool {
    let seen = source_state.seen();
    let mut others =
        seen.furthest.iter().filter(|(partition, _)| **partition >= 0 && **partition != truncate.partition);
    others.any(|(_, furthest)| chronology.precedes(truncate.position.as_deref(), Some(furthest)))
}

impl Writer {
    /// Commits the truncate that is the first of these records.
    pub(super) async fn truncate(&mut self, state: &Arc<TableState>, record: &ChangeBatch) -> Result<()> {
        let event = &record.events[0];
        let position = record.position(0);
        let truncate =
            Truncate { partition: event.partition, offset: event.offset, position: position.map(String::from) };
        let seen = observe(&seen_by(state), [(record, 0)].into_iter());
        let chronology = seen.chronology();
        let latest = latest_position(state);
        let is_new = latest.is_none() || chronology.precedes(latest, position);
        // A group commits in the order of the source's transactions, and cannot go back alone.
        let is_lone_rollup = !state.settings.rollup.is_empty() && state.settings.group.is_none();
        if is_lone_rollup && is_new && is_past(&state.source, &chronology, &truncate) {
            return self.count_again(state, &chronology, truncate).await;
        }

        let (mut source_state, offsets) = self.origin.advance(state, [(record, 0)].into_iter());
        self.origin.remember(&mut source_state, seen);
        if !chronology.precedes(position, latest) {
            source_state.truncate = Some(truncate.clone());
        }

        let mut replacement = self.begin_replacement(state, &state.schema).await?;
        replacement.commit.source = source_state;
        replacement.commit.offsets = offsets;
        replacement.set_reason(Reason::Truncate);
        let removes: RowFilter =
            Arc::new(move |rows, row| is_before(&chronology, StoredAt::of(rows, row), &truncate).unwrap_or(true));
        let removal = Removal { removes, partition: event.partition, offset: event.offset, position };
        replacement.remove_rows(removal).await?;
        self.replace(replacement).await
    }

    /// Empties a rollup, and moves its offsets back to its last commit that had nothing from after the truncate. The
    /// table now knows of the truncate, so of the records that it reads again only the later ones count.
    async fn count_again(
        &mut self,
        state: &Arc<TableState>,
        chronology: &Chronology,
        truncate: Truncate,
    ) -> Result<()> {
        let commits = read::commits_after(&self.table, state, Instant::EARLIEST).await?;
        let Some(rewind_to) = commits.iter().rfind(|commit| !is_past(&commit.source, chronology, &truncate)) else {
            return Err(Error::input(format!(
                "partition {} offset {}: it truncates the source, but the `rollup` has counted later records, and its \
                 history no longer says which; load the topic into a new table",
                truncate.partition, truncate.offset
            )));
        };
        tracing::info!(table = state.settings.name, "counting the records since a truncate again, as it was read late");
        let mut replacement = self.begin_replacement(state, &state.schema).await?;
        let removal = Removal {
            removes: Arc::new(|_, _| true),
            partition: truncate.partition,
            offset: truncate.offset,
            position: truncate.position.as_deref(),
        };
        replacement.remove_rows(removal).await?;

        let dead_letters =
            state.side.dead_letters.iter().filter(|file| file.instant <= rewind_to.instant).cloned().collect();
        replacement.commit.side_files = Some(SideFiles { dead_letters, ..SideFiles::default() });
        let seen = Seen { large_nulls: state.source.seen().large_nulls, ..Seen::clone(&rewind_to.source.seen()) };
        replacement.commit.source = SourceState {
            // Counting this as a seek makes the reader start again from these offsets.
            seeks: state.source.seeks + 1,
            schema_position: state.source.schema_position.clone(),
            truncate: Some(truncate),
            seen: Some(Arc::new(seen)),
            ..rewind_to.source.clone()
        };
        self.replace(replacement).await
    }
}
