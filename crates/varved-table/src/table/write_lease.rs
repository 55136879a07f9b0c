//! Sharing a table among writers, so that neither a stream nor a long batch write starves the other.
//!
//! Commits are optimistic. A writer that keeps losing puts a reservation in the ledger, and others wait for its commit.
//! It renews the reservation while it works. No clock is shared: whoever sees a reservation go unrenewed for a while
//! ends it.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use varved_core::Result;

use super::Table;
use super::state::TableState;
use crate::ledger::Change;

/// How long a reservation may go unrenewed before another writer ends it.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(5);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct WriteLease {
    writer: String,
    /// How many commits in a row the writer may lose before it reserves the next.
    retry_limit: u32,
    /// How many commits in a row the writer has lost.
    pub losses: u32,
    /// The task that renews the reservation. Dropping the set stops it.
    renewal: JoinSet<()>,
}

impl WriteLease {
    pub fn new(table: &Table, retry_limit: u32) -> Self {
        Self { writer: table.env().uuid(), retry_limit, losses: 0, renewal: JoinSet::new() }
    }

    /// Returns the newest state, once no other writer has it reserved.
    pub async fn take(&mut self, table: &Table) -> Result<Arc<TableState>> {
        loop {
            let state = table.unreserved(Some(&self.writer)).await?;
            if self.losses < self.retry_limit {
                return Ok(state);
            }
            let reserve = |state: &TableState| match state.reservation {
                None => Ok(Some(Change::Reserve(Some(self.writer.clone())))),
                Some(_) => Ok(None),
            };
            let state = table.append(reserve).await?;
            if state.reserved_by() == Some(&self.writer) {
                self.renewal = JoinSet::new();
                self.renewal.spawn(renew(table.clone(), self.writer.clone()));
                return Ok(state);
            }
        }
    }

    /// Ends the writer's reservation, unless a commit has ended it.
    pub async fn end(&mut self, table: &Table) -> Result<()> {
        self.losses = 0;
        self.renewal = JoinSet::new();
        table.append(|state| Ok(pass_reservation(state, &self.writer, None))).await.map(drop)
    }
}

/// The change that gives a writer's reservation to `next`, or `None` if the writer no longer holds it.
fn pass_reservation(state: &TableState, writer: &str, next: Option<&str>) -> Option<Change> {
    if state.reserved_by() == Some(writer) { Some(Change::Reserve(next.map(String::from))) } else { None }
}

async fn renew(table: Table, writer: String) {
    while table.state().reserved_by() == Some(&writer) {
        sleep(RENEWAL_INTERVAL).await;
        let again = |state: &TableState| Ok(pass_reservation(state, &writer, Some(&writer)));
        if let Err(error) = table.append(again).await {
            tracing::debug!("cannot renew a reservation: {error}");
        }
    }
}

impl Table {
    /// Returns the newest state, once no writer but the given one has it reserved.
    pub(crate) async fn unreserved(&self, writer: Option<&str>) -> Result<Arc<TableState>> {
        let mut seen = None;
        let mut seen_at = Instant::now();
        loop {
            let state = self.publish_head().await?;
            if state.reservation.is_none() || state.reserved_by() == writer {
                return Ok(state);
            }
            if state.reservation != seen {
                seen = state.reservation.clone();
                seen_at = Instant::now();
            }
            if seen_at.elapsed() < RESERVATION_TIMEOUT {
                sleep(POLL_INTERVAL).await;
            } else {
                let end_if_unrenewed = |state: &TableState| {
                    if state.reservation == seen { Ok(Some(Change::Reserve(None))) } else { Ok(None) }
                };
                self.append(end_if_unrenewed).await?;
            }
        }
    }
}
