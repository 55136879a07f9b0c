//! A table's past, read from its ledger: the timeline, and the state at an instant, an entry or a savepoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::TryStreamExt;
use serde::Serialize;
use varved_core::{Error, ErrorKind, Instant, Result};

use crate::hudi::timeline::Action;
use crate::ledger::{self, Change, Commit, OffsetRange, Savepoint, Summary};
use crate::table::Table;
use crate::table::schema_changes::SchemaChange;
use crate::table::state::{Plan, TableState};

/// One instant of a table's timeline.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TimelineRow {
    /// When the action began. Rows carry this as their commit time, and time travel and pulls take it.
    pub instant: Instant,
    /// When the action completed, if it has.
    pub completed: Option<Instant>,
    /// The ledger entry that last changed this instant.
    pub entry: u64,
    /// Hudi's word: `deltacommit` (`commit` on a Copy-on-Write table), `replacecommit`, `clean`, or `compaction`, which
    /// becomes `commit` when it completes.
    pub action: &'static str,
    /// `requested`, `inflight` or `completed`.
    pub state: &'static str,
    /// How many keys the commit wrote.
    pub upserts: u64,
    /// How many keys the commit deleted.
    pub deletes: u64,
    /// How many records the commit set aside as dead letters.
    pub dead_letters: u64,
    /// The Kafka records that the commit covers.
    pub offsets: Vec<OffsetRange>,
}

impl TimelineRow {
    fn of_commit(summary: Summary, state: &TableState) -> Self {
        let Summary { instant, completed, entry, is_replace, upserts, deletes, dead_letters, offsets } = summary;
        let action = if is_replace { Action::ReplaceCommit } else { Action::of_writes(&state.settings) };
        Self {
            instant,
            completed: Some(completed),
            entry,
            action: action.completed_word(),
            state: "completed",
            upserts,
            deletes,
            dead_letters,
            offsets,
        }
    }

    fn of_upkeep(action: Action, instant: Instant, completed: Option<Instant>, entry: u64) -> Self {
        let state = if completed.is_some() { "completed" } else { "requested" };
        let action = if completed.is_some() { action.completed_word() } else { action.pending_word() };
        Self { instant, completed, entry, action, state, upserts: 0, deletes: 0, dead_letters: 0, offsets: Vec::new() }
    }
}

/// The error for an instant before the start of the history. It says what ended the history.
pub(crate) fn expired(head: &TableState, instant: Instant) -> Error {
    let has_changed_key = |change: &SchemaChange| {
        change.instant == head.erased_before && change.column.as_ref().is_none_or(|name| head.schema.key.contains(name))
    };
    let cause = if instant >= head.erased_before {
        "a clean ended the history"
    } else if head.schema_changes.latest.iter().any(has_changed_key) {
        "a change of the key ended the history"
    } else if head.erasures.is_empty() {
        "adoption ended the history"
    } else {
        "an erasure ended the history"
    };
    Error::new(ErrorKind::Expired, format!("instant {instant} has expired: {cause} before {}", head.earliest()))
}

/// Every instant that is not archived, oldest first.
pub async fn timeline(table: &Table) -> Result<Vec<TimelineRow>> {
    let state = table.refresh().await?;
    // A pending plan may be older than the oldest entry, so plans are taken from the state.
    let pending =
        |plan: &Arc<Plan>| (plan.instant, TimelineRow::of_upkeep(Action::Compaction, plan.instant, None, plan.entry));
    let mut rows: BTreeMap<Instant, TimelineRow> = state.plans.values().map(pending).collect();
    // The entry of the commit that the history begins with may be pruned too.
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
                Change::Clean { instant, start, .. } => upkeep(Action::Clean, instant, Some(start.set_at)),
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

/// The table's state with only the instants up to this one. As in Hudi, a compaction counts from its planning.
pub async fn state_as_of(table: &Table, head: Arc<TableState>, instant: Instant) -> Result<Arc<TableState>> {
    if head.last_instant() <= instant {
        return Ok(head);
    }
    if instant < head.earliest() {
        let saved = head.retention.savepoints.values().find(|saved| (saved.commit..=saved.created).contains(&instant));
        return saved_state(table, saved.ok_or_else(|| expired(&head, instant))?).await.map(Arc::new);
    }
    let fits = |state: &TableState| state.last_instant() <= instant;
    let mut state = nearest_state(table, &head, head.entry, fits).await?;
    let mut entries = std::pin::pin!(table.entries(state.entry + 1..=head.entry));
    // Past the instant, entries are read only to learn how the plans that were pending at the instant ended.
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
            let ends_plan = match change {
                Change::Compacted { instant, .. } | Change::Abort(instant) => state.plans.contains_key(instant),
                _ => false,
            };
            if !is_past || ends_plan {
                state.apply_change(change)?;
            }
        }
    }
    state.id = head.id.clone();
    Ok(Arc::new(state))
}

/// The table's state just after the ledger entry with this number.
pub async fn state_at_entry(table: &Table, head: Arc<TableState>, number: u64) -> Result<Arc<TableState>> {
    if number == head.entry {
        return Ok(head);
    }
    if !(head.retention.start.entry..head.entry).contains(&number) {
        return Err(Error::new(ErrorKind::Expired, format!("ledger entry {number} lies outside the table's history")));
    }
    let mut state = nearest_state(table, &head, number, |_| true).await?;
    table.entries(state.entry + 1..=number).try_for_each(|entry| futures::future::ready(state.apply(&entry))).await?;
    state.retention.start = head.retention.start;
    Ok(Arc::new(state))
}

/// The state from which to replay entries: a checkpoint that fits, up to `last_entry`, or else the start of the
/// history.
async fn nearest_state(
    table: &Table,
    head: &TableState,
    last_entry: u64,
    fits: impl Fn(&TableState) -> bool,
) -> Result<TableState> {
    match table.checkpoint_where(head.retention.start.entry + 1..=last_entry, fits).await? {
        Some(state) => Ok(state),
        None => table.state_at_history_start(head).await,
    }
}

/// The state that a savepoint holds.
pub async fn saved_state(table: &Table, savepoint: &Savepoint) -> Result<TableState> {
    let mut file = table.open_file(&savepoint.file, 0);
    ledger::decode(&file.whole().await?).map_err(|error| file.damaged(error))
}

/// The table's state at `point`, which is the name of a savepoint or else an instant.
pub async fn state_at(table: &Table, point: &str) -> Result<Arc<TableState>> {
    let head = table.refresh().await?;
    if let Some(savepoint) = head.retention.savepoints.get(point) {
        return saved_state(table, savepoint).await.map(Arc::new);
    }
    let instant =
        point.parse().map_err(|error| Error::input(format!("no savepoint is named `{point}`, and {error}")))?;
    state_as_of(table, head, instant).await
}

/// The commits that are later than both `since` and the start of the history, oldest first.
///
/// The ledger is read backwards from the head, so the cost follows the number of commits.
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
