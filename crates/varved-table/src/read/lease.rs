//! Read leases. A lease promises a remote reader that the cleaner leaves its files alone for a while.
//!
//! An erasure ignores leases.

use varved_core::Result;

use crate::ledger::{Change, ReadLease};
use crate::table::Table;
use crate::table::state::TableState;

impl TableState {
    /// Whether a lease keeps the start of the history from moving up to the state `start`.
    pub fn has_lease_below(&self, start: &TableState, now_ms: i64) -> bool {
        let is_below = |lease: &ReadLease| lease.entry < start.entry || lease.commit < start.last_commit;
        self.retention.leases.iter().any(|lease| lease.until.unix_ms() > now_ms && is_below(lease))
    }
}

/// Makes sure that the ledger has a lease that covers the wanted one.
///
/// A new lease lasts twice as long as asked, so that it also serves the readers who follow, with no entry of theirs.
pub async fn lease(table: &Table, wanted: ReadLease) -> Result<()> {
    let now_ms = table.env().clock.now_ms();
    let longer = ReadLease { until: wanted.until.plus_ms(wanted.until.unix_ms() - now_ms), ..wanted };
    let covers =
        |held: &ReadLease| held.entry <= wanted.entry && held.commit <= wanted.commit && held.until >= wanted.until;
    if table.state().retention.leases.iter().any(covers) {
        return Ok(());
    }
    let propose = |state: &TableState| {
        if state.retention.start.entry > wanted.entry {
            return Err(table.overtaken());
        }
        if state.retention.leases.iter().any(covers) {
            return Ok(None);
        }
        Ok(Some(Change::Lease(longer)))
    };
    table.append(propose).await.map(drop)
}
