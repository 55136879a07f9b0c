//! Taking turns, so that neither a stream nor a long batch write starves the other.
//!
//! Commits are optimistic. A writer that keeps losing puts a reservation in the ledger, and others wait for its commit.
//! It renews that while it works. No clock is shared: whoever sees a reservation go unrenewed for a while ends it.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use varved_core::{Error, Result};

use super::Table;
use super::state::TableState;
use crate::ledger::Change;

const LASTS: Duration = Duration::from_secs(5);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct WriteLease {
    writer: String,
    /// How many commits in a row it may lose before it reserves.
    retry_limit: u32,
    pub losses: u32,
    renewal: JoinSet<()>,
}

impl TableState {
    fn reserved_by(&self) -> Option<&str> {
        self.reservation.as_ref().map(|(writer, _)| writer.as_str())
    }

    /// Whether work that began on an earlier state may still be decided.
    pub fn admits(&self, based_on: &Self) -> Result<()> {
        if self.revision != based_on.revision {
            return Err(Error::conflict("another writer changed the table meanwhile"));
        }
        if self.reservation.is_some() && self.reserved_by() != based_on.reserved_by() {
            return Err(Error::conflict("another writer has reserved the next commit"));
        }
        Ok(())
    }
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
            let reserve = |state: &TableState| {
                Ok(state.reservation.is_none().then(|| Change::Reserve(Some(self.writer.clone()))))
            };
            let state = table.append(reserve).await?;
            if state.reserved_by() == Some(&self.writer) {
                self.renewal = JoinSet::new();
                self.renewal.spawn(renew(table.clone(), self.writer.clone()));
                return Ok(state);
            }
        }
    }

    /// Ends its reservation, if no commit has.
    pub async fn end(&mut self, table: &Table) -> Result<()> {
        (self.losses, self.renewal) = (0, JoinSet::new());
        table
            .append(|state| Ok((state.reserved_by() == Some(&self.writer)).then_some(Change::Reserve(None))))
            .await
            .map(drop)
    }
}

async fn renew(table: Table, writer: String) {
    while table.state().reserved_by() == Some(&writer) {
        sleep(RENEWAL_INTERVAL).await;
        let again = |state: &TableState| {
            Ok((state.reserved_by() == Some(&writer)).then(|| Change::Reserve(Some(writer.clone()))))
        };
        if let Err(error) = table.append(again).await {
            tracing::debug!("cannot renew a reservation: {error}");
        }
    }
}

impl Table {
    /// The newest state, once it is reserved by no writer but this one.
    pub async fn unreserved(&self, writer: Option<&str>) -> Result<Arc<TableState>> {
        let (mut seen, mut since) = (None, Instant::now());
        loop {
            let state = self.publish_head().await?;
            if state.reservation.is_none() || state.reserved_by() == writer {
                return Ok(state);
            }
            if state.reservation != seen {
                (seen, since) = (state.reservation.clone(), Instant::now());
            }
            if since.elapsed() < LASTS {
                sleep(POLL_INTERVAL).await;
            } else {
                self.append(|state| Ok((state.reservation == seen).then_some(Change::Reserve(None)))).await?;
            }
        }
    }
}
