//! The second half of a write: merging prepared writes into one commit, and appending it to the ledger.
//!
//! Writes can share a commit if they are shares of one batch's keys. They then bear one instant, leave the table at the
//! same place in its source, and touch different file groups and key ranges.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future;
use varved_core::{Error, Instant, Result};

use super::deduplicate::Deduplicated;
use super::input::CommitInput;
use super::mode::WriteMode;
use super::prepare::{Preparation, PreparedWrite, WrittenKeys};
use super::recent_keys::RecentKeys;
use super::{Committed, Writer};
use crate::hudi::timeline::Action;
use crate::index;
use crate::ledger::Commit;
use crate::table::state::TableState;

/// What [`Writer::commit_rows`] did.
pub enum Outcome {
    /// The records are committed, apart from those that wait in these partitions.
    Committed { held: BTreeSet<i32> },
    /// Nothing is committed, since a record stops the table. This many before it should be committed first.
    StopsAfter(usize),
}

impl Writer {
    /// Prepares one write, commits it, and adds its counts to `done`.
    pub(super) async fn commit_rows(
        &mut self,
        state: &Arc<TableState>,
        input: CommitInput,
        mode: WriteMode,
        done: &mut Committed,
    ) -> Result<Outcome> {
        // A claim takes two round trips, so it is made during the planning. One that is not used does no harm.
        let (preparation, claimed) =
            future::join(self.plan_write(state, input, &mode), self.table.claim_instant(state)).await;
        let planned = match preparation? {
            Preparation::Ready(planned) => planned,
            Preparation::AllHeld(held) => return Ok(Outcome::Committed { held }),
            Preparation::StopsAfter(records) => return Ok(Outcome::StopsAfter(records)),
        };
        let instant = claimed?;
        let attempt = self.begin_claimed(instant, Action::of_writes(&state.settings)).await?;
        let keys_noted = self.note_recent_keys(state, instant, planned.deduplicated(), &mode);
        // Both are waited for even if one fails, so that no key of this attempt is noted during the next.
        let (prepared, keys_noted) = future::join(planned.prepare(&self.table, state, &attempt), keys_noted).await;
        let (write, written) = keys_noted.and(prepared)?;
        let files = self.commit_prepared(state, vec![write], &written.deduplicated).await?;

        done.instant = instant;
        done.add(&state.settings, &written.deduplicated, files, written.routes.probes);
        if mode.is_replay() {
            done.refused_again.extend_from_slice(&written.deduplicated.dead_letters);
        }
        self.note_logs(state, instant, &written).await?;
        Ok(Outcome::Committed { held: written.deduplicated.held_partitions() })
    }

    /// Appends one ledger entry for writes that were prepared on `state` under this writer's pending instant.
    /// Returns how many data files it adds.
    async fn commit_prepared(
        &mut self,
        state: &TableState,
        writes: Vec<PreparedWrite>,
        records: &Arc<Deduplicated>,
    ) -> Result<usize> {
        let commit = merge(self.pending_attempt()?.instant, writes)?;
        let files = commit.data_files().count();
        self.commit_records(state, commit, Some(records)).await?;
        Ok(files)
    }

    /// Adds the keys of a commit that is being made on top of `before`. That goes on beside the writing of its files,
    /// which leaves a core idle. If the commit fails, the recent keys are of no state of the table, and are not used.
    fn note_recent_keys(
        &self,
        before: &Arc<TableState>,
        instant: Instant,
        deduplicated: &Arc<Deduplicated>,
        mode: &WriteMode,
    ) -> impl Future<Output = Result<()>> + use<> {
        let is_needed = mode.is_stream() && self.origin.may_scatter_keys(&deduplicated.seen);
        let table = self.table.clone();
        let before = before.clone();
        let deduplicated = deduplicated.clone();
        self.table.env().cpu.run(move || {
            if is_needed {
                RecentKeys::add(&table, &before, instant, &deduplicated);
            }
            Ok(())
        })
    }

    /// Tells the index of the new keys in the logs of a commit that was made on top of `before`.
    async fn note_logs(&self, before: &TableState, instant: Instant, written: &WrittenKeys) -> Result<()> {
        if before.settings.is_copy_on_write() {
            return Ok(());
        }
        for group in &written.routes.groups {
            if let Some(slice) = &group.slice {
                index::note_log(&self.table, slice, instant, group.new_keys.clone()).await?;
            }
        }
        Ok(())
    }
}

/// Makes one commit of these writes, or fails if one ledger entry cannot hold them all.
fn merge(instant: Instant, writes: Vec<PreparedWrite>) -> Result<Commit> {
    let first = writes.first().ok_or_else(|| Error::internal("a commit has no prepared write"))?;
    let fits = |write: &PreparedWrite| write.source == first.source && write.schema == first.schema;
    if writes.iter().any(|write| write.instant != instant) || !writes[1..].iter().all(fits) {
        return Err(cannot_merge("differ in their instant, schema or source state"));
    }

    let mut commit = Commit::default();
    for write in writes {
        if write.files.iter().any(|new| commit.files.iter().any(|known| known.group == new.group)) {
            return Err(cannot_merge("share a file group"));
        }
        commit.source = write.source;
        commit.schema = write.schema;
        commit.files.extend(write.files);
        commit.deletes.extend(write.deletes);
        commit.upserts += write.upserts;
        add_missing(&mut commit.offsets, write.offsets);
        add_missing(&mut commit.replayed, write.replayed);
        set_once(&mut commit.kept_rows, write.kept_rows, "kept rows")?;
        set_once(&mut commit.dead_letters, write.dead_letters, "dead letters")?;
        set_once(&mut commit.counted, write.counted, "counted records")?;
        for (partition, ranges) in write.owners {
            let known = commit.owners.entry(partition).or_default();
            if ranges.keys().any(|start| known.contains_key(start)) {
                return Err(cannot_merge("share a key range"));
            }
            known.extend(ranges);
        }
    }
    Ok(commit)
}

fn add_missing<T: PartialEq>(known: &mut Vec<T>, mut more: Vec<T>) {
    more.retain(|item| !known.contains(item));
    known.append(&mut more);
}

/// Fills a field in which a ledger entry has room for only one file.
fn set_once<T>(field: &mut Option<T>, file: Option<T>, contents: &str) -> Result<()> {
    if let Some(file) = file
        && field.replace(file).is_some()
    {
        return Err(cannot_merge(&format!("each have a file of {contents}")));
    }
    Ok(())
}

fn cannot_merge(reason: &str) -> Error {
    Error::internal(format!("the prepared writes of one commit {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::{OffsetRange, SortKey};

    /// A write of the offsets 0..10 that opens a key range at `start`.
    fn share(start: u8) -> PreparedWrite {
        PreparedWrite {
            offsets: vec![OffsetRange { topic: "orders".into(), partition: 0, from: 0, to: 10 }],
            owners: [(String::new(), [(SortKey(vec![start]), None)].into())].into(),
            upserts: 5,
            ..PreparedWrite::default()
        }
    }

    #[test]
    fn shares_of_a_batch_merge_after_a_trip_through_json() {
        let sent = serde_json::to_string(&[share(1), share(2)]).unwrap();
        let commit = merge(Instant::default(), serde_json::from_str(&sent).unwrap()).unwrap();
        assert_eq!((commit.upserts, commit.offsets.len(), commit.owners[""].len()), (10, 1, 2));
    }

    #[test]
    fn writes_that_clash_do_not_merge() {
        let mut after_seek = share(2);
        after_seek.source.seeks = 1;
        for writes in [vec![], vec![share(1), share(1)], vec![share(1), after_seek]] {
            assert!(merge(Instant::default(), writes).is_err());
        }
    }
}
