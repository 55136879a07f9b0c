//! Truncates.
//!
//! A truncate has no key, so it lands in any partition, and again in any if the connector sends it again. Rows from after
//! it may have been read before it, and rows from before it may still be waiting. So positions say which rows it removes,
//! and the table remembers the latest truncate for the rows that are still to come.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Writer;
use super::observe::{note_source_table, observe, seen_by};
use super::remove::{Removal, StoredAt};
use crate::error::Result;
use crate::ledger::Truncate;
use crate::table::position::Chronology;
use crate::table::state::State;
use crate::table::{Changes, Op};

/// The key field that `ByLogicalTableRouter` adds, to keep the rows of its source tables apart.
const SHARD_COLUMN: &str = "__dbz__physicalTableIdentifier";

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

/// Takes out the truncates that must not be applied: one before the table's latest, and one of a single shard.
pub fn screen(state: &State, pending: &mut [Changes]) {
    if !pending.iter().flat_map(|part| &part.events).any(|event| event.op == Op::Truncate) {
        return;
    }
    let mut seen = seen_by(state);
    for event in pending.iter().flat_map(|part| &part.events) {
        note_source_table(&mut seen, event.source_table);
    }
    let has_shards = seen.is_routed
        || state.schema.index_of(SHARD_COLUMN).is_some()
        || pending.iter().any(|part| part.schema.index_of(SHARD_COLUMN).is_some());
    let chronology = Chronology::of(&seen);
    let latest = state.cursor.truncate.as_ref().and_then(|truncate| truncate.position.as_deref());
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

impl Writer {
    /// Commits the truncate that is the first of these records.
    pub(super) async fn truncate(&mut self, state: &Arc<State>, record: &Changes) -> Result<()> {
        let event = &record.events[0];
        let position = record.position(0);
        let truncate =
            Truncate { partition: event.partition, offset: event.offset, position: position.map(String::from) };
        let seen = observe(&seen_by(state), [(record, 0)].into_iter());
        let chronology = Chronology::of(&seen);
        let (mut cursor, offsets) = self.origin.advance(state, [(record, 0)].into_iter());
        self.origin.remember(&mut cursor, seen);
        let latest = state.cursor.truncate.as_ref().and_then(|latest| latest.position.as_deref());
        if !chronology.precedes(position, latest) {
            cursor.truncate = Some(truncate.clone());
        }

        let mut replacement = self.begin_replacement(state, &state.schema).await?;
        replacement.commit.cursor = cursor;
        replacement.commit.offsets = offsets;
        let picks = Arc::new(move |row: StoredAt<'_>| is_before(&chronology, row, &truncate).unwrap_or(true));
        replacement.remove_rows(Removal { picks, record: (event.partition, event.offset), position }).await?;
        self.replace(replacement).await
    }
}
