//! When a group writes and commits, and what follows a failure.

use std::time::Duration;

use tokio::time::Instant;
use varved_core::env::Backoff;
use varved_core::{Error, ErrorKind, Result};

use super::Group;
use super::cutter::{Cut, Spill};
use super::member::Member;
use crate::job::Ending;
use crate::runtime::{TableRuntime, outage_message};

/// After this many failed commits in a row, a group reserves its tables, so that other writers wait for it.
const RETRY_LIMIT: u32 = 3;
/// Partitions that are far ahead can keep memory short for long, which must not make every record a commit.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
/// A search for a cut looks at every waiting transaction, so it is not repeated for each chunk that comes.
const SEARCH_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flush {
    /// Writes what time, size or memory makes due.
    Due,
    /// Commits all that can be committed.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CutSize {
    /// Up to each table's `commit_records`.
    Configured,
    /// One source transaction at a time, to commit all that comes before a record which stops the group.
    Smallest,
}

impl Group {
    fn waiting_bytes(&self) -> usize {
        self.members.values().map(Member::waiting_bytes).sum()
    }

    /// Whether the records that no cut can take yet fill half of a commit's memory.
    pub(super) fn lacks_memory_for_incomplete(&self) -> bool {
        let limit = self.env.memory.batch_bytes() / 2;
        let waiting_bytes = self.waiting_bytes();
        if waiting_bytes < limit {
            return false;
        }
        if self.has_spilled {
            return true;
        }
        let waiting = self.cutter.waiting_records();
        let incomplete = waiting - self.cutter.cut(&|_| usize::MAX).records;
        waiting_bytes / waiting.max(1) * incomplete >= limit
    }

    /// Writes cuts for as long as one is worth writing. Returns why the pipeline must end, if it must.
    pub(super) async fn flush(&mut self, flush: Flush) -> Result<Option<Ending>> {
        let mut size = CutSize::Configured;
        while let Some(cut) = self.next_cut(flush, size) {
            let env = self.env.clone();
            let mut inputs = std::mem::take(&mut self.inputs);
            let stored = inputs.decoding_during(&env.memory, self.store(&cut)).await;
            self.inputs = inputs;
            match stored {
                Ok(None) => {}
                Err(error)
                    if error.kind() == ErrorKind::Input
                        && size == CutSize::Configured
                        && !self.has_spilled
                        && cut.can_commit =>
                {
                    size = CutSize::Smallest
                }
                ended => return ended,
            }
        }
        Ok(None)
    }

    /// The cut that is worth writing now, if there is one.
    fn next_cut(&mut self, flush: Flush, size: CutSize) -> Option<Cut> {
        self.search_at = None;
        let is_full = flush == Flush::Due && self.waiting_bytes() >= self.env.memory.batch_bytes();
        let is_urgent = (self.is_held_up || self.has_spilled) && self.written_at.elapsed() >= SHORTEST_INTERVAL;
        let is_due = flush == Flush::All
            || size == CutSize::Smallest
            || is_full
            || is_urgent
            || self.commit_at.is_some_and(|at| at <= Instant::now());
        if !is_due && !self.members.values().any(Member::has_full_commit) {
            return None;
        }
        let may_wait = flush == Flush::Due && size == CutSize::Configured && !is_full;
        if may_wait
            && let Some(at) = self.searched_in_vain_at
            && at.elapsed() < SEARCH_INTERVAL
        {
            self.search_at = Some(at + SEARCH_INTERVAL);
            return None;
        }
        let mut cut = self.cut(size);
        if is_full {
            // Incomplete transactions hold the memory, so they must be written in parts.
            for spill in [Spill::Oldest, Spill::All] {
                if self.frees_little(&cut) && self.frees_little(&self.cutter.cut(&|_| usize::MAX)) {
                    self.cutter.spill(spill);
                    cut = self.cut(size);
                }
            }
        }
        let is_worthwhile = if cut.can_commit {
            let fills_a_commit = self.members.values().any(|member| cut.records >= member.max_records);
            self.has_spilled || (cut.records > 0 && (is_due || fills_a_commit))
        } else {
            is_full && cut.records > 0
        };
        self.searched_in_vain_at = (!is_worthwhile).then(Instant::now);
        is_worthwhile.then_some(cut)
    }

    fn cut(&self, size: CutSize) -> Cut {
        self.cutter.cut(&|topic| match size {
            CutSize::Configured => self.members.get(&topic).map_or(usize::MAX, |member| member.max_records),
            CutSize::Smallest => 1,
        })
    }

    /// Whether a cut takes less than a quarter of the waiting records.
    fn frees_little(&self, cut: &Cut) -> bool {
        cut.records * 4 < self.cutter.waiting_records()
    }

    /// Writes a cut, commits it if it can be committed, and drops its records from memory.
    async fn store(&mut self, cut: &Cut) -> Result<Option<Ending>> {
        let started_at = Instant::now();
        if let Some(ending) = self.write_with_retries(cut).await? {
            return Ok(Some(ending));
        }
        self.cutter.confirm(cut);
        self.has_spilled = !cut.can_commit;
        self.written_at = Instant::now();
        for (topic, ends) in &cut.ends {
            if let Some(member) = self.members.get_mut(topic) {
                member.drop_written(ends)?;
            }
        }
        if cut.can_commit {
            self.commit_at = (self.waiting_bytes() > 0).then(|| Instant::now() + self.commit_interval);
            self.boundaries_stored.clone_from(&cut.boundaries);
            self.report_commit(started_at)?;
            self.plan_compactions().await?;
        }
        self.report_progress();
        Ok(None)
    }

    async fn write_with_retries(&mut self, cut: &Cut) -> Result<Option<Ending>> {
        let mut backoff = Backoff::default();
        loop {
            for topic_id_check in cut.ends.keys().filter_map(|topic| self.members.get(topic)?.topic_id_check.as_ref()) {
                if topic_id_check.is_topic_replaced().await {
                    return Ok(Some(Ending::Restart));
                }
            }
            let mut written = self.write(cut, backoff.tries()).await;
            // A staged commit reads the files of those before it. If a rival has rolled them back, nothing is damaged.
            if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged) {
                written = self.transaction.require_not_rolled_back().await.and(written);
            }
            for member in self.members.values() {
                member.table.storage().metrics().set_outage(outage_message(&written));
            }
            let Err(error) = written else { return Ok(None) };
            self.abort().await;
            // The abort has lost any spilled records, which are no longer in memory.
            if self.members.values().any(Member::is_overtaken) || (self.has_spilled && error.is_transient()) {
                tracing::info!(group = self.name, "reading again from the last commit: {error}");
                return Ok(Some(Ending::Restart));
            }
            if !error.is_transient() {
                return Err(error);
            }
            backoff.after(&error, &self.name, &self.env).await;
        }
    }

    async fn write(&mut self, cut: &Cut, failed_tries: u32) -> Result<()> {
        for (topic, member) in &mut self.members {
            if let Some(ends) = cut.ends.get(topic)
                && member.own_transaction.is_none()
                && self.transaction.staged(&member.table).is_none()
            {
                member.define(ends).await.map_err(|error| member.blame(error))?;
            }
        }
        if failed_tries >= RETRY_LIMIT || !cut.can_commit {
            // Tables are reserved in one order everywhere, so that no two transactions wait for each other.
            let mut tables: Vec<_> = self
                .members
                .values()
                .filter(|member| member.own_transaction.is_none())
                .map(|member| &member.table)
                .collect();
            tables.sort_by_key(|table| table.state().id.clone());
            for table in tables {
                self.transaction.reserve(table).await?;
            }
        }
        let boundaries = cut.can_commit.then_some(&cut.boundaries);
        for (topic, member) in &mut self.members {
            let ends = cut.ends.get(topic).cloned().unwrap_or_default();
            let written = member.write(&mut self.transaction, &ends, boundaries).await;
            written.map_err(|error| member.blame(error))?;
        }
        if cut.can_commit {
            for own in self.members.values_mut().filter_map(|member| member.own_transaction.as_mut()) {
                own.commit().await?;
            }
            self.transaction.commit().await?;
        }
        Ok(())
    }

    /// Gives up all that is written and not committed.
    pub async fn abort(&mut self) {
        for member in self.members.values_mut() {
            member.staging = None;
        }
        let own = self.members.values_mut().filter_map(|member| member.own_transaction.as_mut());
        for transaction in own.chain([&mut self.transaction]) {
            if let Err(error) = std::mem::take(transaction).abort().await {
                tracing::debug!(group = self.name, "a later writer must clear up: {error}");
            }
        }
    }

    /// Logs and counts each table's share of a commit. Fails if a table has made too many dead letters.
    fn report_commit(&mut self, started_at: Instant) -> Result<()> {
        let mut failure: Option<Error> = None;
        for member in self.members.values_mut() {
            let Some(committed) = member.staging.take().map(|staging| staging.committed) else { continue };
            committed.report(&member.table, started_at.elapsed());
            let Err(error) = member.health.check_commit(&member.table.state(), &committed) else {
                continue;
            };
            let error = member.blame(error);
            // The first table stays the one at fault, so that its stop is stored. `Error::all` would name none.
            failure = Some(match failure {
                None => error,
                Some(first) => {
                    let also = error.located(member.table.storage().location()).without_values();
                    first.reworded(|message| format!("{message}. Also, {also}"))
                }
            });
        }
        failure.map_or(Ok(()), Err)
    }

    pub(super) async fn plan_compactions(&mut self) -> Result<()> {
        // A plan would void the transaction that is being written.
        if self.has_spilled {
            return Ok(());
        }
        for member in self.members.values_mut() {
            tokio::select! {
                biased;
                failure = TableRuntime::first_failure(&mut self.runtimes) => return Err(failure),
                planned = member.committer.catch_up(member.backlog) => match planned {
                    Err(error) if error.is_transient() => tracing::debug!(group = self.name, "compaction is put off: {error}"),
                    planned => planned.map_err(|error| member.blame(error))?,
                },
            }
        }
        Ok(())
    }
}
