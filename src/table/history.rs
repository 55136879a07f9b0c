//! A table's past, read from its ledger.

use std::sync::Arc;

use futures::TryStreamExt;
use serde::Serialize;

use super::Table;
use super::state::State;
use crate::error::Result;
use crate::hudi::Instant;
use crate::hudi::timeline::Action;
use crate::ledger::{Change, Commit, DataFile, OffsetRange};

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
    /// Hudi's word: `deltacommit`, `replacecommit`, or `compaction`, which becomes `commit` when it completes.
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
    fn of_commit(commit: &Commit, entry: u64) -> Self {
        let rows = |file: &Arc<DataFile>| file.rows;
        Self {
            instant: commit.instant,
            completed: Some(commit.completed),
            entry,
            action: commit.action().completed_word(),
            state: "completed",
            upserts: commit.upserts,
            deletes: commit.deletes.iter().map(rows).sum(),
            dead_letters: commit.dead_letters.iter().map(rows).sum(),
            offsets: commit.offsets.clone(),
        }
    }

    fn of_plan(instant: Instant, entry: u64) -> Self {
        let action = Action::Compaction.pending_word();
        Self {
            instant,
            completed: None,
            entry,
            action,
            state: "requested",
            upserts: 0,
            deletes: 0,
            dead_letters: 0,
            offsets: Vec::new(),
        }
    }
}

impl Table {
    /// Every commit and compaction, oldest first.
    pub async fn timeline(&self) -> Result<Vec<TimelineRow>> {
        let state = self.refresh().await?;
        let mut rows: Vec<TimelineRow> = Vec::new();
        let mut entries = std::pin::pin!(self.entries(1..=state.entry));
        while let Some(entry) = entries.try_next().await? {
            for change in state.changes_in(&entry) {
                match change {
                    Change::Commit(commit) => rows.push(TimelineRow::of_commit(commit, entry.number)),
                    Change::Plan { instant, .. } => rows.push(TimelineRow::of_plan(*instant, entry.number)),
                    Change::Compacted { instant, completed, .. } => {
                        if let Some(row) = rows.iter_mut().rfind(|row| row.instant == *instant) {
                            (row.completed, row.entry) = (Some(*completed), entry.number);
                            (row.action, row.state) = (Action::Compaction.completed_word(), "completed");
                        }
                    }
                    _ => {}
                }
            }
        }
        for row in rows.iter_mut().filter(|row| row.completed.is_none()) {
            if self.storage().size(&Action::Compaction.inflight(row.instant)).await?.is_some() {
                row.state = "inflight";
            }
        }
        Ok(rows)
    }

    /// The table with only the instants up to this one. As in Hudi, a compaction counts from its planning.
    pub(crate) async fn state_as_of(&self, head: Arc<State>, instant: Instant) -> Result<Arc<State>> {
        if head.last_instant() <= instant {
            return Ok(head);
        }
        let mut state =
            self.checkpoint_where(|state| state.entry <= head.entry && state.last_instant() <= instant).await?;
        let mut entries = std::pin::pin!(self.entries(state.entry + 1..=head.entry));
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
                if !is_past || matches!(change, Change::Compacted { instant, .. } if state.plans.contains_key(instant))
                {
                    state.apply_change(change)?;
                }
            }
        }
        state.id = head.id.clone();
        Ok(Arc::new(state))
    }

    /// The commits later than an instant, oldest first. It reads back from the head, so the cost follows their number.
    pub(crate) async fn commits_after(&self, head: &State, since: Instant) -> Result<Vec<Arc<Commit>>> {
        let mut commits = Vec::new();
        let mut entries = std::pin::pin!(self.entries((1..=head.entry).rev()));
        let mut is_done = head.last_commit <= since;
        while !is_done && let Some(entry) = entries.try_next().await? {
            for change in head.changes_in(&entry) {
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
}
