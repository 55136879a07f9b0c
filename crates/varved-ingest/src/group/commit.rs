//! When a group writes and commits, and what follows a failure.

use std::time::Duration;

use tokio::time::Instant;
use varved_core::env::Backoff;
use varved_core::{Error, ErrorKind, Result};

use super::cutter::Take;
use super::member::Member;
use super::{Ending, Group};

/// After losing this many commits in a row, it reserves its tables.
const RETRY_LIMIT: u32 = 3;
/// Partitions that are far ahead can keep memory short for long, which must not make every record a commit.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);

impl Group {
    pub(super) fn bytes(&self) -> usize {
        self.members.values().flat_map(|member| &member.waiting).map(|(_, reservation)| reservation.bytes()).sum()
    }

    pub(super) fn is_short_of_memory(&self) -> bool {
        self.bytes() >= self.env.memory.batch_bytes() / 2
    }

    fn take(&self, is_careful: bool) -> Take {
        self.cutter.take(&|topic| {
            if is_careful { 1 } else { self.members.get(&topic).map_or(usize::MAX, |member| member.max_records) }
        })
    }

    /// Writes whatever is due, or with `is_last` all that can be committed.
    pub(super) async fn store_due(&mut self, is_last: bool) -> Result<Option<Ending>> {
        let mut is_careful = false;
        loop {
            let is_full = !is_last && self.bytes() >= self.env.memory.batch_bytes();
            let is_pressed =
                (self.is_short_of_memory() || self.is_open) && self.stored_at.elapsed() >= SHORTEST_INTERVAL;
            let is_timely =
                is_last || is_careful || is_full || is_pressed || self.due_at.is_some_and(|at| at <= Instant::now());
            let has_enough = |member: &Member| {
                member.waiting.iter().map(|(part, _)| part.len()).sum::<usize>() >= member.max_records
            };
            if !is_timely && !self.members.values().any(has_enough) {
                return Ok(None);
            }
            let mut take = self.take(is_careful);
            for all in [false, true] {
                if is_full
                    && take.records * 4 < self.cutter.records()
                    && self.cutter.take(&|_| usize::MAX).records * 4 < self.cutter.records()
                {
                    self.cutter.open(all);
                    take = self.take(is_careful);
                }
            }
            let is_worthwhile = match take.is_closed {
                true => {
                    self.is_open
                        || (take.records > 0
                            && (is_timely || self.members.values().any(|member| take.records >= member.max_records)))
                }
                false => is_full && take.records > 0,
            };
            if !is_worthwhile {
                return Ok(None);
            }
            match self.store(&take).await {
                // What comes before the record that stops the group is committed first.
                Err(error) if error.kind() == ErrorKind::Input && !is_careful && !self.is_open && take.is_closed => {
                    is_careful = true
                }
                Ok(None) => {}
                ended => return ended,
            }
        }
    }

    async fn store(&mut self, take: &Take) -> Result<Option<Ending>> {
        let (mut backoff, began) = (Backoff::default(), Instant::now());
        loop {
            for topic_id_check in take.ends.keys().filter_map(|topic| self.members.get(topic)?.topic_id_check.as_ref())
            {
                if topic_id_check.is_topic_replaced().await {
                    return Ok(Some(Ending::Restart));
                }
            }
            let written = self.write(take, backoff.tries() >= RETRY_LIMIT).await;
            for member in self.members.values() {
                member.table.storage().metrics().wait_for(written.as_ref().err().and_then(crate::outage));
            }
            let Err(error) = written else { break };
            self.abort().await;
            // What was written before is no longer in memory.
            if self.members.values().any(Member::is_overtaken) || (self.is_open && error.is_transient()) {
                tracing::info!(group = self.name, "reading again from the last commit: {error}");
                return Ok(Some(Ending::Restart));
            }
            if !error.is_transient() {
                return Err(error);
            }
            backoff.after(&error, &self.name, &self.env).await;
        }
        self.cutter.confirm(take);
        (self.is_open, self.stored_at) = (!take.is_closed, Instant::now());
        for (topic, ends) in &take.ends {
            self.members.get_mut(topic).map(|member| member.forget(ends)).transpose()?;
        }
        if take.is_closed {
            self.due_at = (self.bytes() > 0).then(|| Instant::now() + self.interval);
            self.boundaries_stored.clone_from(&take.boundaries);
            self.conclude(began)?;
            self.plan_compactions().await?;
        }
        self.report();
        Ok(None)
    }

    async fn write(&mut self, take: &Take, is_impatient: bool) -> Result<()> {
        if is_impatient || !take.is_closed {
            // In one order everywhere, so that no two transactions wait for each other.
            let mut tables: Vec<_> = self.members.values().map(|member| &member.table).collect();
            tables.sort_by_key(|table| table.state().id.clone());
            for table in tables {
                self.transaction.join(table, true).await?;
            }
        }
        for (topic, member) in &mut self.members {
            let ends = take.ends.get(topic).cloned().unwrap_or_default();
            let written = member.write(&mut self.transaction, &ends, take.is_closed.then_some(&take.boundaries)).await;
            written.map_err(|error| member.blamed(error))?;
        }
        if take.is_closed {
            self.transaction.commit().await?;
        }
        Ok(())
    }

    /// Gives up all that is written and not committed.
    pub async fn abort(&mut self) {
        self.members.values_mut().for_each(|member| member.staging = None);
        if let Err(error) = std::mem::take(&mut self.transaction).abort().await {
            tracing::debug!(group = self.name, "a later writer must clear up: {error}");
        }
    }

    fn conclude(&mut self, began: Instant) -> Result<()> {
        let mut failures = Vec::new();
        for member in self.members.values_mut() {
            let Some(done) = member.staging.take().map(|staging| staging.done) else { continue };
            let name = &member.table.state().settings.name;
            done.report(&member.table, began.elapsed());
            failures.extend(member.health.judge_commit(name, &done).map(|error| member.blamed(error)));
        }
        Error::all(failures)
    }

    /// A plan would void a transaction that is being written.
    pub(super) async fn plan_compactions(&mut self) -> Result<()> {
        for member in self.members.values_mut().filter(|_| !self.is_open) {
            tokio::select! {
                Some(failure) = self.upkeep.join_next() => return Err(failure.unwrap_or_else(Error::internal)),
                planned = member.committer.catch_up(member.is_drained) => match planned {
                    Err(error) if error.is_transient() => tracing::debug!(group = self.name, "compaction is put off: {error}"),
                    planned => planned.map_err(|error| member.blamed(error))?,
                },
            }
        }
        Ok(())
    }
}
