//! A table's past, read from its ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::TryStreamExt;
use serde::Serialize;
use varved_core::{Error, ErrorKind, Instant, Result};

use crate::hudi::timeline::Action;
use crate::ledger::{self, Change, Commit, OffsetRange, Savepoint, Summary};
use crate::table::Table;
use crate::table::state::{Plan, TableState};

/// One instant of a table's timeline.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TimelineRow {
    /// When it began. Rows carry this as their commit time, and time travel and pulls take it.
    pub instant: Instant,
    /// When it completed, if it has.
    pub completed: Option<Instant>,
    /// The ledger entry that last changed it.
    pub entry: u64,
    /// Hudi's word: `deltacommit` (`commit` on a Copy-on-Write table), `replacecommit`, `clean`, or `compaction`, which
    /// becomes `commit` when it completes.
    pub action: &'static str,
    /// `requested`, `inflight` or `completed`.
    pub state: &'static str,
    /// The keys that it wrote.
    pub upserts: u64,
    /// The keys that it deleted.
    pub deletes: u64,
    /// The records that it refused.
    pub dead_letters: u64,
    /// The Kafka records that it covers.
    pub offsets: Vec<OffsetRange>,
}

impl TimelineRow {
    fn of_commit(summary: Summary, state: &TableState) -> Self {
        let Summary { instant, completed, entry, is_replace, upserts, deletes, dead_letters, offsets } = summary;
        let action =
            if is_replace { Action::ReplaceCommit } else { Action::of_writes(&state.settings) }.completed_word();
        Self {
            instant,
            completed: Some(completed),
            entry,
            action,
            state: "completed",
            upserts,
            deletes,
            dead_letters,
            offsets,
        }
    }

    fn of_upkeep(action: Action, instant: Instant, completed: Option<Instant>, entry: u64) -> Self {
        let (action, state) =
            completed.map_or((action.pending_word(), "requested"), |_| (action.completed_word(), "completed"));
        Self { instant, completed, entry, action, state, upserts: 0, deletes: 0, dead_letters: 0, offsets: Vec::new() }
    }
}

pub(crate) fn expired(head: &TableState, instant: Instant) -> Error {
    let cause = match (instant < head.erased_before, head.erasures.is_empty()) {
        (true, true) => "adoption ended the history",
        (true, false) => "an erasure ended the history",
        (false, _) => "a clean ended the history",
    };
    Error::new(ErrorKind::Expired, format!("instant {instant} has expired: {cause} before {}", head.earliest()))
}

/// Every instant that is not archived, oldest first.
pub async fn timeline(table: &Table) -> Result<Vec<TimelineRow>> {
    let state = table.refresh().await?;
    // A plan may be older than the oldest entry.
    let pending =
        |plan: &Arc<Plan>| (plan.instant, TimelineRow::of_upkeep(Action::Compaction, plan.instant, None, plan.entry));
    let mut rows: BTreeMap<Instant, TimelineRow> = state.plans.values().map(pending).collect();
    // So may the commit that the history begins with.
    let first = table.state_at_history_start(&state).await?.last_summary;
    rows.extend(first.map(|summary| (summary.instant, TimelineRow::of_commit(summary, &state))));
    let mut entries = std::pin::pin!(table.entries(state.retention.pruned + 1..=state.entry));
    while let Some(entry) = entries.try_next().await? {
        for change in state.changes_in(&entry) {
            let upkeep = |action, instant: &Instant, completed| {
                TimelineRow::of_upkeep(action, *instant, completed, entry.number)
            };
            let row = match change {
                Change::Commit(commit) => TimelineRow::of_commit(commit.summary(entry.number), &state),
                Change::Compacted { instant, completed, .. } => upkeep(Action::Compaction, instant, Some(*completed)),
                Change::Clean { instant, start: floor, .. } => upkeep(Action::Clean, instant, Some(floor.set_at)),
                _ => continue,
            };
            rows.insert(row.instant, row);
        }
    }
    for row in rows.values_mut().filter(|row| row.completed.is_none()) {
        if table.storage().size(&Action::Compaction.inflight(row.instant)).await?.is_some() {
            row.state = "inflight";
        }
    }
    Ok(rows.into_values().collect())
}

/// The table with only the instants up to this one. As in Hudi, a compaction counts from its planning.
pub async fn state_as_of(table: &Table, head: Arc<TableState>, instant: Instant) -> Result<Arc<TableState>> {
    if head.last_instant() <= instant {
        return Ok(head);
    }
    if instant < head.earliest() {
        let saved = head.retention.savepoints.values().find(|saved| (saved.commit..=saved.created).contains(&instant));
        return saved_state(table, saved.ok_or_else(|| expired(&head, instant))?).await.map(Arc::new);
    }
    let fits = |state: &TableState| state.last_instant() <= instant;
    let mut state = match table.checkpoint_where(head.retention.start.entry + 1..=head.entry, fits).await? {
        Some(state) => state,
        None => table.state_at_history_start(&head).await?,
    };
    let mut entries = std::pin::pin!(table.entries(state.entry + 1..=head.entry));
    let mut is_past = false;
    while !(is_past && state.plans.is_empty())
        && let Some(entry) = entries.try_next().await?
    {
        for change in head.changes_in(&entry) {
            is_past |= match change {
                Change::Commit(commit) => commit.instant > instant,
                Change::Plan { instant: planned, .. } => *planned > instant,
                _ => false,
            };
            let ends_plan = matches!(change, Change::Compacted { instant, .. } | Change::Abort(instant) if state.plans.contains_key(instant));
            if !is_past || ends_plan {
                state.apply_change(change)?;
            }
        }
    }
    state.id = head.id.clone();
    Ok(Arc::new(state))
}

/// The table as this handle, or another, saw it at an entry.
pub async fn state_at_entry(table: &Table, head: Arc<TableState>, number: u64) -> Result<Arc<TableState>> {
    if number == head.entry {
        return Ok(head);
    }
    if !(head.retention.start.entry..head.entry).contains(&number) {
        return Err(Error::new(ErrorKind::Expired, format!("ledger entry {number} lies outside the table's history")));
    }
    let mut state = match table.checkpoint_where(head.retention.start.entry + 1..=number, |_| true).await? {
        Some(state) => state,
        None => table.state_at_history_start(&head).await?,
    };
    table.entries(state.entry + 1..=number).try_for_each(|entry| futures::future::ready(state.apply(&entry))).await?;
    state.retention.start = head.retention.start;
    Ok(Arc::new(state))
}

pub async fn saved_state(table: &Table, savepoint: &Savepoint) -> Result<TableState> {
    let mut file = table.open_file(&savepoint.file, 0);
    ledger::decode(&file.whole().await?).map_err(|error| file.damaged(error))
}

/// The table at a savepoint or an instant.
pub async fn state_at(table: &Table, point: &str) -> Result<Arc<TableState>> {
    let head = table.refresh().await?;
    if let Some(savepoint) = head.retention.savepoints.get(point) {
        return saved_state(table, savepoint).await.map(Arc::new);
    }
    let instant =
        point.parse().map_err(|error| Error::input(format!("no savepoint is named `{point}`, and {error}")))?;
    state_as_of(table, head, instant).await
}

/// The commits later than an instant and the floor, oldest first. It reads back from the head, so the cost follows their number.
pub async fn commits_after(table: &Table, head: &TableState, since: Instant) -> Result<Vec<Arc<Commit>>> {
    let mut commits = Vec::new();
    let mut entries = std::pin::pin!(table.entries((head.retention.start.entry + 1..=head.entry).rev()));
    let mut is_done = head.last_commit <= since;
    while !is_done && let Some(entry) = entries.try_next().await? {
        for change in head.changes_in(&entry).into_iter().rev() {
            match change {
                Change::Commit(commit) if commit.instant > since => commits.push(commit.clone()),
                Change::Commit(_) => is_done = true,
                _ => {}
            }
        }
    }
    commits.reverse();
    Ok(commits)
}
