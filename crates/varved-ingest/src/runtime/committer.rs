//! The writing half of a table's pipeline. It commits one batch at a time, keeps that batch through an outage, and
//! plans compactions between commits.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::changes::ChangeBatch;
use varved_core::env::{Backoff, Reservation};
use varved_core::{ErrorKind, Result};
use varved_table::maintain::compact;
use varved_table::table::Table;
use varved_table::write::{Committed, Force, Writer};

use super::compactor::Compactor;

/// Changes, with their reservations in the memory budget.
#[derive(Default)]
pub(crate) struct Batch {
    pub parts: Vec<ChangeBatch>,
    pub memory: Vec<Reservation>,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        self.memory.iter().map(Reservation::bytes).sum()
    }
}

/// What is known of the records that a table has yet to commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    /// Every record that the topic had at the last look is committed.
    Empty,
    Unknown,
}

pub struct Committer {
    pub writer: Writer,
    compactors: Vec<Arc<Compactor>>,
    /// The records being committed. Between commits, those that are held for a record in another partition.
    pending: Batch,
}

impl Committer {
    pub(super) fn new(writer: Writer, compactors: Vec<Arc<Compactor>>) -> Self {
        Self { writer, compactors, pending: Batch::default() }
    }

    fn table(&self) -> &Table {
        self.writer.table()
    }

    /// The records that wait for a record in another partition.
    pub(crate) fn held(&self) -> &Batch {
        &self.pending
    }

    /// The partitions to pause. None is while the table waits for its first row, which any partition may bring.
    pub(crate) fn held_partitions(&self) -> BTreeSet<i32> {
        if !self.table().state().schema.is_defined() {
            return BTreeSet::new();
        }
        self.pending.parts.iter().flat_map(|part| &part.events).map(|event| event.partition).collect()
    }

    /// Commits a batch, which may be empty, and does what is due between commits.
    pub(crate) async fn commit(&mut self, batch: Batch, force: Force) -> Result<Committed> {
        self.pending.parts.extend(batch.parts);
        self.pending.memory.extend(batch.memory);
        let mut committed = Committed::default();
        let mut backoff = Backoff::default();
        loop {
            let result = self.try_commit(force, &mut committed).await;
            self.table().storage().metrics().set_outage(outage_message(&result));
            match result {
                Err(error) if error.is_transient() && !self.writer.is_overtaken_by_seek() => {
                    backoff.after(&error, &self.table().state().settings.name, self.table().env()).await;
                }
                result => return result.map(|()| committed),
            }
        }
    }

    async fn try_commit(&mut self, force: Force, committed: &mut Committed) -> Result<()> {
        while !self.pending.parts.is_empty() && self.is_over_cap() {
            self.writer.release().await?;
            self.plan_compactions().await?;
            self.until_compacted().await;
        }
        // This fails while the operator has yet to say whether a second snapshot is whole, so no record is taken.
        self.writer.settle_deferred(None, committed).await?;
        let seen_before = self.table().state().source.seen();
        self.writer.write(&mut self.pending.parts, force, committed).await?;
        let is_drained = force == Force::Drained && self.pending.parts.is_empty();
        self.writer.settle_deferred(is_drained.then_some(&seen_before), committed).await?;
        self.pending.memory =
            self.pending.parts.iter().map(|part| self.table().env().memory.reserve(part.bytes())).collect();
        self.plan_compactions().await
    }

    async fn plan_compactions(&self) -> Result<()> {
        let now_ms = self.table().env().clock.now_ms();
        for compactor in &self.compactors {
            let settings = compactor.table().state().settings.clone();
            compact::plan(compactor.table(), |slice| compact::is_due(&settings, slice, now_ms)).await?;
            compactor.wake();
        }
        Ok(())
    }

    fn is_over_cap(&self) -> bool {
        self.compactors.iter().any(|compactor| compact::is_over_cap(&compactor.table().state()))
    }

    async fn until_compacted(&self) {
        for compactor in &self.compactors {
            compactor.until_idle().await;
        }
    }

    /// For a table that commits by other means, as groups and derived tables do: plans the compactions that are due,
    /// and waits while the logs are over their cap.
    pub async fn catch_up(&mut self, backlog: Backlog) -> Result<()> {
        let state = self.table().refresh().await?;
        let seen_when_drained = match backlog {
            Backlog::Empty => Some(state.source.seen()),
            Backlog::Unknown => None,
        };
        let mut committed = Committed::default();
        self.writer.settle_deferred(seen_when_drained.as_deref(), &mut committed).await?;
        committed.warn_of_dead_letters(&state.settings.name);
        self.plan_compactions().await?;
        if self.is_over_cap() {
            self.until_compacted().await;
        }
        Ok(())
    }

    /// Decides whatever waited for the end of the records, and returns once no compaction is due or pending.
    pub async fn finish_compactions(&mut self) -> Result<()> {
        loop {
            let committed = self.commit(Batch::default(), Force::Drained).await?;
            committed.warn_of_dead_letters(&self.table().state().settings.name);
            if self.compactors.iter().all(|compactor| compactor.is_idle()) {
                return Ok(());
            }
            self.until_compacted().await;
        }
    }
}

/// What the status shows while a failed write is waited out. A lost race is not worth showing.
pub(crate) fn outage_message(written: &Result<()>) -> Option<String> {
    match written {
        Err(error) if error.kind() == ErrorKind::Unavailable => Some(error.without_values().to_string()),
        _ => None,
    }
}
