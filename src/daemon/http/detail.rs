//! `/api/tables/<name>`: a table's summary, with its newest instants and its file slices.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use varved_core::{Error, Instant, Result};
use varved_table::ledger::Change;
use varved_table::table::Table;
use varved_table::table::state::{Slice, TableState};

use super::Server;
use super::summary::Summary;
use crate::daemon::statuses::TableStatus;

/// How many of the ledger's entries are shown, and how many slices: those with the most logs.
const ENTRIES: u64 = 150;
const SLICES: usize = 60;
const CACHED_TABLES: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What has been read for the tables that were looked at last, so that a page that polls reads only new entries.
#[derive(Default)]
pub struct Timelines(Mutex<VecDeque<Timeline>>);

struct Timeline {
    name: String,
    table: Table,
    /// The last entry read.
    entry: u64,
    /// Each with its entry.
    instants: VecDeque<(u64, Value)>,
}

pub(super) async fn of(card: &TableStatus, server: &Server) -> Value {
    let mut detail = json!(Summary::of(card, server));
    detail["throughput"] = json!(server.throughput.of(&card.name));
    let read = tokio::time::timeout(TIMEOUT, read(card, server)).await;
    match read.unwrap_or_else(|_| Err(Error::unavailable("its ledger takes too long to answer"))) {
        Ok((timeline, slices)) => (detail["timeline"], detail["slices"]) = (timeline.into(), slices.into()),
        Err(error) => detail["error"] = server.text_of(&error).into(),
    }
    detail
}

async fn read(card: &TableStatus, server: &Server) -> Result<(Vec<Value>, Vec<Value>)> {
    let mut cached = server.timelines.0.lock().await;
    let known = cached.iter().position(|timeline| timeline.name == card.name).and_then(|at| cached.remove(at));
    let mut timeline = match known {
        Some(known) if known.table.is_still_there().await? => known,
        _ => {
            let found = Table::find(&server.daemon.warehouse.child(&card.name)?, &server.daemon.env).await?;
            let Some(table) = found else { return Ok(Default::default()) };
            Timeline { name: card.name.clone(), table, entry: 0, instants: VecDeque::new() }
        }
    };
    let state = timeline.table.state();
    timeline.read_on(&state).await?;
    let pending = state
        .plans
        .values()
        .map(|plan| instant(plan.instant, None, "compaction", json!({"file_groups": plan.slices.len()})));
    let instants = timeline.instants.iter().map(|(_, instant)| instant.clone()).chain(pending).collect();
    cached.push_front(timeline);
    cached.truncate(CACHED_TABLES);
    Ok((instants, slices(&state, server)))
}

impl Timeline {
    async fn read_on(&mut self, state: &TableState) -> Result<()> {
        let before_first = state.own_entry.saturating_sub(ENTRIES);
        self.instants.retain(|(entry, _)| *entry > before_first);
        let mut entries = std::pin::pin!(
            self.table.entries(self.entry.max(before_first).max(state.retention.pruned) + 1..=state.own_entry)
        );
        while let Some(entry) = entries.try_next().await? {
            let shown = state.changes_in(&entry).into_iter().filter_map(|change| completed(change, state));
            self.instants.extend(shown.map(|instant| (entry.number, instant)));
            self.entry = entry.number;
        }
        Ok(())
    }
}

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
        Change::Clean { instant: at, start: floor, .. } => instant(*at, Some(floor.set_at), "clean", json!({})),
        _ => return None,
    })
}

fn instant(at: Instant, completed: Option<Instant>, action: &str, counts: Value) -> Value {
    json!({"instant": at, "began_ms": at.unix_ms(), "completed_ms": completed.map(Instant::unix_ms), "action": action, "counts": counts})
}

fn slices(state: &TableState, server: &Server) -> Vec<Value> {
    let mut slices: Vec<&Slice> = state.slices.values().map(|slice| &**slice).collect();
    slices.sort_by_key(|slice| Reverse(slice.logs.len()));
    slices.truncate(SLICES);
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
