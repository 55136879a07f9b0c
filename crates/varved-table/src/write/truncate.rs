//! Applying the source's `TRUNCATE`.
//!
//! A truncate has no key, so it lands in any partition, and again in any if the connector sends it again. Rows from
//! after it may have been read before it, and rows from before it may still be waiting. So positions say which rows it
//! removes, and the table remembers the latest truncate for the rows that are still to come.
//!
//! That is not enough where a row depends on the row before it. A rollup cannot take a sum apart again, and under
//! `ordering_field` a new row may have lost to one that the truncate removes. So in those tables a truncate goes ahead of
//! the other partitions' records. If it comes too late for that, the table goes back and reads the later records again.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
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

/// Where rows depend on earlier ones: moves the partition of the latest truncate ahead of the others, unless it is one of
/// those that wait.
pub fn put_first(state: &TableState, pending: &mut Vec<ChangeBatch>, waiting: &BTreeSet<i32>) -> Result<()> {
    let has_truncate = || pending.iter().flat_map(|part| &part.events).any(|event| event.op == Op::Truncate);
    if !state.settings.reads_stored_rows() || !has_truncate() {
        return Ok(());
    }
    let Some(first) = partition_of_latest(&state.source.seen().chronology(), pending) else { return Ok(()) };
    if waiting.contains(&first) {
        return Ok(());
    }
    let partitions = pending.iter().flat_map(|part| &part.events).map(|event| event.partition);
    let others = partitions.filter(|&partition| partition != first).collect();
    progress::move_to_back(pending, &others)
}

/// The partition of the latest truncate among these records. If it was sent twice, the copy that counts is the one that
/// no later change comes before.
fn partition_of_latest(chronology: &Chronology, pending: &[ChangeBatch]) -> Option<i32> {
    let mut furthest: BTreeMap<i32, Option<&str>> = BTreeMap::new();
    let mut latest: Option<(i32, Option<&str>)> = None;
    for (part, row) in pending.iter().flat_map(|part| (0..part.len()).map(move |row| (part, row))) {
        let event = &part.events[row];
        let position = part.position(row);
        let before = furthest.entry(event.partition).or_default();
        if chronology.precedes_in_log(position, *before) {
            continue;
        }
        *before = position.or(*before);
        if event.op == Op::Truncate && latest.is_none_or(|(_, known)| chronology.precedes(known, position)) {
            latest = Some((event.partition, position));
        }
    }
    latest.map(|(partition, _)| partition)
}

/// Whether a table with this source state has read a change from after the truncate. In the truncate's own partition
/// that is so only if the connector has sent the truncate again.
fn is_past(source_state: &SourceState, chronology: &Chronology, truncate: &Truncate) -> bool {
    let position = truncate.position.as_deref();
    source_state.seen().furthest.iter().any(|(&partition, furthest)| {
        if partition == truncate.partition {
            chronology.precedes_in_log(position, Some(furthest))
        } else {
            partition >= 0 && chronology.precedes(position, Some(furthest))
        }
    })
}

/// Whether a change from after the truncate may have been merged with a row from before it.
fn has_merged_across(state: &TableState, chronology: &Chronology, truncate: &Truncate) -> bool {
    // After a truncate, each key's first change is a create.
    let has_lost_create =
        chronology.precedes(truncate.position.as_deref(), state.source.seen().outranked_create.as_deref());
    (has_lost_create || !state.settings.rollup.is_empty()) && is_past(&state.source, chronology, truncate)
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
        if is_new && state.settings.group.is_none() && has_merged_across(state, &chronology, &truncate) {
            return self.read_again(state, &chronology, truncate).await;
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

    /// Empties the table, and moves its offsets back to its last commit that had nothing from after the truncate. The
    /// table now knows of the truncate, so of the records that it reads again only the later ones count.
    async fn read_again(&mut self, state: &Arc<TableState>, chronology: &Chronology, truncate: Truncate) -> Result<()> {
        let commits = read::commits_after(&self.table, state, Instant::EARLIEST).await?;
        let Some(rewind_to) = commits.iter().rfind(|commit| !is_past(&commit.source, chronology, &truncate)) else {
            let merged = if state.settings.rollup.is_empty() {
                "`ordering_field` has compared later records with the rows that it removes"
            } else {
                "the `rollup` has counted later records"
            };
            return Err(Error::input(format!(
                "partition {} offset {}: it truncates the source, but {merged}, and its history no longer says which; \
                 load the topic into a new table",
                truncate.partition, truncate.offset
            )));
        };
        tracing::info!(table = state.settings.name, "reading the records since a truncate again, as it was read late");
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
