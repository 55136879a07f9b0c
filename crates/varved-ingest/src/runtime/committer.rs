//! The writing half of a table's pipeline. It does one job at a time, and waits out outages with the job in hand.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::env::Backoff;
use varved_table::maintain::compact;
use varved_table::table::Table;
use varved_table::write::{Committed, Force, Writer};

use crate::buffer::Batch;
use crate::compactor::Compactor;
use crate::outage;

pub struct Committer {
    pub writer: Writer,
    compactor: Arc<Compactor>,
    /// After a job: the records that wait for one in another partition.
    pending: Batch,
}

impl Committer {
    pub fn new(writer: Writer, compactor: Arc<Compactor>) -> Self {
        Self { writer, compactor, pending: Batch::default() }
    }

    fn table(&self) -> &Table {
        self.writer.table()
    }

    pub fn held_parts(&self) -> &[ChangeBatch] {
        &self.pending.parts
    }

    pub fn held(&self) -> BTreeSet<i32> {
        self.pending.parts.iter().flat_map(|part| &part.events).map(|event| event.partition).collect()
    }

    pub fn held_bytes(&self) -> usize {
        self.pending.memory.iter().map(|reservation| reservation.bytes()).sum()
    }

    /// Commits a batch, which may be empty, and sees to what is due between commits.
    pub async fn work(&mut self, batch: Batch, force: Force) -> Result<Committed> {
        self.pending.parts.extend(batch.parts);
        self.pending.memory.extend(batch.memory);
        let (mut done, mut backoff) = (Committed::default(), Backoff::default());
        loop {
            let result = self.try_work(force, &mut done).await;
            self.table().storage().metrics().wait_for(result.as_ref().err().and_then(outage));
            match result {
                Err(error) if error.is_transient() && !self.writer.is_overtaken_by_seek() => {
                    backoff.after(&error, &self.table().state().settings.name, self.table().env()).await;
                }
                result => return result.map(|()| done),
            }
        }
    }

    async fn try_work(&mut self, force: Force, done: &mut Committed) -> Result<()> {
        while !self.pending.parts.is_empty() && compact::is_over_cap(&self.table().state()) {
            self.writer.release().await?;
            self.plan().await?;
            self.compactor.until_idle().await;
        }
        // A table that has asked about a snapshot takes no record until it has the answer.
        self.writer.review(None, done).await?;
        let seen_before = self.table().state().source.seen();
        self.writer.write(&mut self.pending.parts, force, done).await?;
        let is_drained = force == Force::Drained && self.pending.parts.is_empty();
        self.writer.review(is_drained.then_some(&seen_before), done).await?;
        self.pending.memory =
            self.pending.parts.iter().map(|part| self.table().env().memory.reserve(part.bytes())).collect();
        self.plan().await
    }

    async fn plan(&self) -> Result<()> {
        let (settings, now_ms) = (self.table().state().settings.clone(), self.table().env().clock.now_ms());
        compact::plan(self.table(), |slice| compact::is_due(&settings, slice, now_ms)).await?;
        self.compactor.wake();
        Ok(())
    }

    /// For a table whose commits are made without it: plans what is due, and waits while the logs are over their cap.
    pub async fn catch_up(&mut self, is_drained: bool) -> Result<()> {
        let state = self.table().refresh().await?;
        let mut done = Committed::default();
        self.writer.review(is_drained.then(|| state.source.seen()).as_deref(), &mut done).await?;
        done.warn_of_dead_letters(&state.settings.name);
        self.plan().await?;
        if compact::is_over_cap(&self.table().state()) {
            self.compactor.until_idle().await;
        }
        Ok(())
    }

    /// For the end of the records: judges what awaited it, and returns once no compaction is due or pending.
    pub async fn finish_compactions(&mut self) -> Result<()> {
        loop {
            let done = self.work(Batch::default(), Force::Drained).await?;
            done.warn_of_dead_letters(&self.table().state().settings.name);
            if self.compactor.is_idle() {
                return Ok(());
            }
            self.compactor.until_idle().await;
        }
    }
}
