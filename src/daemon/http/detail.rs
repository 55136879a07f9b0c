//! `/api/tables/<name>`: a table's summary, with its newest instants and its file slices.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use varved_core::{Error, Instant, Result};
use varved_ingest::status::TableStatus;
use varved_table::ledger::Change;
use varved_table::maintain::erase::without_values;
use varved_table::table::Table;
use varved_table::table::state::{Slice, TableState};

use super::Server;
use super::summary::Summary;

/// The newest ledger entries are shown, and the slices with the most logs.
const SHOWN_ENTRIES: u64 = 150;
const SHOWN_SLICES: usize = 60;
const SHOWN_SCHEMA_CHANGES: usize = 10;
const CACHED_TABLES: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What has been read for the tables that were looked at last, so that a page that polls reads only new entries.
#[derive(Default)]
pub struct Timelines(Mutex<VecDeque<Timeline>>);

struct Timeline {
    name: String,
    table: Table,
    last_entry_read: u64,
    instants: VecDeque<ShownInstant>,
}

struct ShownInstant {
    /// The ledger entry that completed the instant.
    entry: u64,
    json: Value,
}

pub(super) async fn of(status: &TableStatus, server: &Server) -> Value {
    let mut detail = json!(Summary::of(status, server));
    detail["throughput"] = json!(server.throughput.rates(&status.name));
    if let Some(table) = &status.details().table {
        let changes = &table.state().schema_changes.latest;
        let shown = changes.iter().rev().take(SHOWN_SCHEMA_CHANGES);
        detail["latest_schema_changes"] =
            shown.map(|change| json!({"at_ms": change.instant.unix_ms(), "text": change.to_string()})).collect();
    }
    let read = tokio::time::timeout(TIMEOUT, read(status, server)).await;
    match read.unwrap_or_else(|_| Err(Error::unavailable("its ledger takes too long to answer"))) {
        Ok((timeline, slices)) => {
            detail["timeline"] = timeline.into();
            detail["slices"] = slices.into();
        }
        Err(error) => detail["error"] = server.text_of(&error).into(),
    }
    detail
}

/// A table's timeline and its slices, as the page shows them.
async fn read(status: &TableStatus, server: &Server) -> Result<(Vec<Value>, Vec<Value>)> {
    let mut cached = server.timelines.0.lock().await;
    let known = cached.iter().position(|timeline| timeline.name == status.name).and_then(|at| cached.remove(at));
    let mut timeline = match known {
        Some(known) if known.table.is_still_there().await? => known,
        _ => {
            let found = Table::find(&server.daemon.warehouse.child(&status.name)?, &server.daemon.env).await?;
            let Some(table) = found else { return Ok(Default::default()) };
            Timeline { name: status.name.clone(), table, last_entry_read: 0, instants: VecDeque::new() }
        }
    };
    let mut state = timeline.table.state();
    if !server.has_login() {
        state = Arc::new(without_values(&state));
    }
    timeline.read_new_entries(&state).await?;
    let pending = state
        .plans
        .values()
        .map(|plan| instant(plan.instant, None, "compaction", json!({"file_groups": plan.slices.len()})));
    let instants = timeline.instants.iter().map(|instant| instant.json.clone()).chain(pending).collect();
    cached.push_front(timeline);
    cached.truncate(CACHED_TABLES);
    Ok((instants, slices(&state, server)))
}

impl Timeline {
    async fn read_new_entries(&mut self, state: &TableState) -> Result<()> {
        let before_first = state.own_entry.saturating_sub(SHOWN_ENTRIES);
        self.instants.retain(|instant| instant.entry > before_first);
        let first_unread = self.last_entry_read.max(before_first).max(state.retention.pruned) + 1;
        let mut entries = std::pin::pin!(self.table.entries(first_unread..=state.own_entry));
        while let Some(entry) = entries.try_next().await? {
            let shown = state.changes_in(&entry).into_iter().filter_map(|change| completed(change, state));
            self.instants.extend(shown.map(|json| ShownInstant { entry: entry.number, json }));
            self.last_entry_read = entry.number;
        }
        Ok(())
    }
}

/// The instant that a change completes, if the timeline shows it.
fn completed(change: &Change, state: &TableState) -> Option<Value> {
    Some(match change {
        Change::Commit(commit) => {
            let summary = commit.summary(0);
            let counts =
                json!({"upserts": summary.upserts, "deletes": summary.deletes, "dead_letters": summary.dead_letters});
            instant(commit.instant, Some(commit.completed), commit.action(&state.settings).completed_word(), counts)
        }
        Change::Compacted { instant: at, completed, bases } => {
            instant(*at, Some(*completed), "compaction", json!({"file_groups": bases.len()}))
        }
        Change::Clean { instant: at, start, .. } => instant(*at, Some(start.set_at), "clean", json!({})),
        _ => return None,
    })
}

fn instant(at: Instant, completed: Option<Instant>, action: &str, counts: Value) -> Value {
    json!({"instant": at, "began_ms": at.unix_ms(), "completed_ms": completed.map(Instant::unix_ms), "action": action, "counts": counts})
}

fn slices(state: &TableState, server: &Server) -> Vec<Value> {
    let mut slices: Vec<&Slice> = state.slices.values().map(|slice| &**slice).collect();
    slices.sort_by_key(|slice| Reverse(slice.logs.len()));
    slices.truncate(SHOWN_SLICES);
    slices.sort_by_key(|slice| (&slice.partition, &slice.group));
    let shown = |slice: &Slice| {
        json!({
            "partition": server.has_login().then_some(&slice.partition),
            "file_id": slice.group,
            "base_rows": slice.base.rows,
            "base_bytes": slice.base.stored.size,
            "log_bytes": Vec::from_iter(slice.logs.iter().map(|log| log.stored.size)),
            "is_planned": state.is_planned(&slice.group),
        })
    };
    slices.into_iter().map(shown).collect()
}
