//! One table of a group: its waiting records, and its share of the transaction that is being written.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use varved_core::changes::{ChangeBatch, Event, Op};
use varved_core::env::Reservation;
use varved_core::{Error, Result};
use varved_table::ledger::{Mark, Offsets};
use varved_table::table::{Table, Transaction};
use varved_table::write::{Committed, Force, TopicInfo, Writer};

use super::cutter::Ends;
use crate::health::HealthCheck;
use crate::pipeline::first_source_ms;
use crate::runtime::{Backlog, Committer};
use crate::source::{Progress, TopicIdCheck};

pub struct Member {
    pub table: Table,
    pub origin: TopicInfo,
    pub progress: watch::Sender<Progress>,
    /// `None` for a source of files.
    pub topic_id_check: Option<Arc<dyn TopicIdCheck>>,
    pub max_records: usize,
    pub health: HealthCheck,
    /// The group commits the records, so this only does what is due between commits.
    pub committer: Committer,
    pub waiting: Vec<Waiting>,
    pub staging: Option<Staging>,
    pub backlog: Backlog,
    /// During a resync, `table` is the staging table. That has a ledger of its own, so it commits just before the group.
    pub own_transaction: Option<Transaction>,
}

/// Records that are not written yet.
pub struct Waiting {
    part: ChangeBatch,
    reservation: Reservation,
}

/// What the table has written into the group's open transaction.
pub struct Staging {
    writer: Writer,
    /// Records that wait for one in another partition.
    held: Vec<ChangeBatch>,
    /// How far its cuts have reached.
    reached: Ends,
    pub committed: Committed,
}

fn is_before(ends: &Ends, event: &Event) -> bool {
    ends.get(&event.partition).is_some_and(|end| event.offset < end.offset)
}

impl Member {
    /// Names this table as the one at fault.
    pub fn blame(&self, error: Error) -> Error {
        error.in_table(&self.table.state().settings.name)
    }

    /// Whether the table's records must be read again, from what is stored now.
    pub fn is_overtaken(&self) -> bool {
        self.origin.is_overtaken(&self.table)
    }

    pub fn push(&mut self, part: ChangeBatch) {
        let reservation = self.table.env().memory.reserve(part.bytes());
        self.waiting.push(Waiting { part, reservation });
        self.backlog = Backlog::Unknown;
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting.iter().map(|waiting| waiting.reservation.bytes()).sum()
    }

    pub fn has_full_commit(&self) -> bool {
        self.waiting.iter().map(|waiting| waiting.part.len()).sum::<usize>() >= self.max_records
    }

    /// Updates the metrics, and tells the source what is stored and which partitions to pause.
    pub fn report_progress(&self, held: BTreeSet<i32>) {
        let oldest_source_ms = first_source_ms(self.waiting.iter().map(|waiting| &waiting.part));
        self.table.storage().metrics().set_buffered(self.waiting_bytes(), oldest_source_ms);
        let stored = self.table.state().source.offsets.clone();
        self.progress.send_replace(Progress { stored, held, wants_drained: true, joins_partitions: true });
    }

    /// Makes a new table's first commit, if the waiting records up to these ends have a row to take its columns from.
    pub async fn define(&mut self, ends: &Ends) -> Result<()> {
        let is_row = |event: &Event| event.op == Op::Upsert && is_before(ends, event);
        match self.waiting.iter().find(|waiting| waiting.part.events.iter().any(is_row)) {
            Some(Waiting { part, .. }) if !self.table.state().schema.is_defined() => {
                let rows = part.filter(|event| is_before(ends, event))?;
                self.committer.writer.define_before_transaction(&[rows]).await
            }
            _ => Ok(()),
        }
    }

    /// Whether the table has applied this truncate, or a later one.
    pub fn has_truncated_since(&self, position: Option<&str>) -> bool {
        let state = self.table.state();
        let applied = state.source.truncate.as_ref().and_then(|truncate| truncate.position.as_deref());
        state.source.seen().chronology().order(position, applied).is_some_and(Ordering::is_le)
    }

    /// Writes the waiting records up to these ends. `boundaries` is given with the transaction's last write.
    pub async fn write(
        &mut self,
        transaction: &mut Transaction,
        ends: &Ends,
        boundaries: Option<&Offsets>,
    ) -> Result<()> {
        let transaction = self.own_transaction.as_mut().unwrap_or(transaction);
        if self.staging.is_none() && !ends.is_empty() {
            let writer = Writer::new(&transaction.join(&self.table).await?, self.origin.clone(), usize::MAX);
            self.staging =
                Some(Staging { writer, held: Vec::new(), reached: Ends::new(), committed: Committed::default() });
        }
        let Some(Staging { writer, held, reached, committed }) = &mut self.staging else { return Ok(()) };
        for Waiting { part, .. } in &self.waiting {
            if part.events.iter().any(|event| is_before(ends, event)) {
                held.push(part.filter(|event| is_before(ends, event))?);
            }
        }
        reached.extend(ends.clone());
        // Both halves of a key change are in one source transaction, so at its end there is nothing to wait for.
        let force = if boundaries.is_some() { Force::All } else { Force::No };
        let written = writer.write(held, force, committed).await;
        if written.is_err() {
            // Any later writer clears up what this one cannot.
            let _ = writer.release().await;
        }
        if let Some(boundaries) = boundaries {
            transaction.amend(&self.table, |source_state| {
                for (&partition, end) in reached.iter() {
                    // A rival may have stored more of the partition, and its mark must stay with its offset.
                    if source_state.offsets.get(&partition).is_none_or(|&stored| stored <= end.offset) {
                        source_state.marks.insert(partition, Mark::clone(&end.mark));
                    }
                }
                source_state.boundaries.clone_from(boundaries);
            });
        }
        written
    }

    /// Drops the waiting records up to these ends, which have been written.
    pub fn drop_written(&mut self, ends: &Ends) -> Result<()> {
        self.waiting.retain(|waiting| !waiting.part.events.iter().all(|event| is_before(ends, event)));
        for Waiting { part, reservation } in &mut self.waiting {
            if part.events.iter().any(|event| is_before(ends, event)) {
                *part = part.filter(|event| !is_before(ends, event))?;
                *reservation = self.table.env().memory.reserve(part.bytes());
            }
        }
        Ok(())
    }
}
