//! Decisions that must wait until every partition has been read far enough, and the operator's answers to them.
//!
//! There are two: whether a second snapshot lacks stored rows, and whether a MongoDB update that came without its
//! document is explained by a delete.

use std::sync::Arc;

use varved_core::changes::{Event, Op};
use varved_core::config::{LargeNulls, Snapshots};
use varved_core::{DeadLetter, Error, Result};

use super::{Committed, Writer, observe, snapshots};
use crate::hudi::timeline::Action;
use crate::ledger::{Commit, Seen, SourceState};
use crate::table::state::TableState;
use crate::{dead_letters, layout};

/// Every ledger entry lists the updates that await a delete, so their number has a bound.
const MOST_AWAITING: usize = 10_000;

/// What the source holds, where its messages cannot show that.
#[derive(Debug, Clone, Copy)]
pub enum Answer {
    Snapshot(Snapshots),
    LargeNulls(LargeNulls),
}

/// Whether the table needs to hear when its topic has been read to the end.
pub fn awaits_end_of_topic(seen: &Seen) -> bool {
    !seen.awaiting.is_empty() || snapshots::unsettled(seen).is_some()
}

impl Writer {
    /// Settles a second snapshot that has been read, and makes dead letters of MongoDB's updates whose delete never came.
    ///
    /// `drained` is what the table had seen when every partition was last at its end.
    pub async fn settle_deferred(&mut self, drained: Option<&Seen>, done: &mut Committed) -> Result<()> {
        let seen = self.table.state().source.seen();
        // A staging table compares its rows with the snapshot when its resync ends.
        let is_snapshot_read = seen.reload.is_none() && self.has_read_snapshot(&seen, drained);
        let is_overdue = |hash: &&u64| {
            seen.awaiting.len() > MOST_AWAITING || drained.is_some_and(|drained| drained.awaiting.contains_key(hash))
        };
        let overdue: Vec<u64> = seen.awaiting.keys().filter(is_overdue).copied().collect();
        if overdue.is_empty() && !is_snapshot_read {
            return Ok(());
        }
        if !overdue.is_empty() {
            let state = self.acquire().await?;
            self.refuse_awaiting(&state, &overdue, done).await?;
        }
        let mut settled = Ok(0);
        if is_snapshot_read {
            let state = self.acquire().await?;
            let mut answer = state.settings.snapshots;
            // The setting cannot say that each snapshot is of all shards, and the rows of the others would be deleted.
            if answer == Some(Snapshots::Whole) && snapshots::mixes_shards(&state) {
                answer = None;
            }
            settled = self.settle_snapshot(&state, answer).await;
        }
        self.lease.end(&self.table).await?;
        settled.map(drop)
    }

    /// Whether a second snapshot awaits a decision, and no partition can have more of its rows.
    fn has_read_snapshot(&self, seen: &Seen, drained: Option<&Seen>) -> bool {
        if snapshots::unsettled(seen).is_none() {
            return false;
        }
        let ended = |seen: &Seen| seen.snapshots.as_ref().and_then(|snapshots| snapshots.ended.clone());
        snapshots::is_in_doubt(seen)
            || drained.is_some_and(|drained| ended(drained) == ended(seen))
            || (!self.origin.starts.is_empty() && snapshots::is_passed(seen, self.origin.starts.keys()))
    }

    /// Makes dead letters of updates that had no document, since no delete has come to explain them.
    async fn refuse_awaiting(&mut self, state: &TableState, keys: &[u64], done: &mut Committed) -> Result<()> {
        let reason =
            "it writes a row, but its `after` is null; the connector needs `capture.mode=change_streams_update_full`";
        let mut seen = Seen::clone(&state.source.seen());
        let records = keys.iter().filter_map(|key| seen.awaiting.remove(key));
        let refuse = |(partition, offset)| {
            Event::new(partition, offset, Op::Refused).letter(&state.settings.topic, reason.into())
        };
        let mut letters: Vec<DeadLetter> = records.map(refuse).collect();
        letters.sort_by_key(|letter| (letter.partition, letter.offset));

        let attempt = self.begin(state, Action::of_writes(&state.settings)).await?;
        let path = attempt.track_path(layout::dead_letters(attempt.instant, 0));
        let dead_letters = dead_letters::write_file(&self.table, &letters, attempt.instant, path).await?;
        let source_state = SourceState { seen: Some(Arc::new(seen)), ..state.source.clone() };
        self.commit(state, Commit { source: source_state, dead_letters, ..Commit::default() }).await?;
        done.add_dead_letters(&letters);
        Ok(())
    }

    /// Records an answer, and acts on it. Returns how many rows a snapshot lacked.
    pub async fn answer(&mut self, answer: Answer) -> Result<u64> {
        let state = self.acquire().await?;
        let seen = state.source.seen();
        match answer {
            Answer::Snapshot(answer) if snapshots::is_in_doubt(&seen) => {
                self.settle_snapshot(&state, Some(answer)).await
            }
            Answer::Snapshot(_) => {
                Err(Error::input("the table has not stopped at a snapshot, so there is none to answer for"))
            }
            Answer::LargeNulls(_) if !state.schema.is_defined() => {
                Err(Error::input("the table has no columns yet; set `large_nulls` in its config instead"))
            }
            Answer::LargeNulls(answer) => {
                let seen = Seen { large_nulls: Some(answer), ..Arc::unwrap_or_clone(observe::seen_by(&state)) };
                let source_state = SourceState { seen: Some(Arc::new(seen)), ..state.source.clone() };
                self.commit_source_state(&state, source_state).await?;
                Ok(0)
            }
        }
    }

    /// Makes a commit that changes no row.
    pub(super) async fn commit_source_state(&mut self, state: &TableState, source_state: SourceState) -> Result<()> {
        self.begin(state, Action::of_writes(&state.settings)).await?;
        self.commit(state, Commit { source: source_state, ..Commit::default() }).await
    }
}
