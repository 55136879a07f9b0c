//! Leases: a promise to a remote reader that the cleaner leaves its files alone for a while. An erasure ignores them.

use varved_core::Result;

use crate::ledger::{Change, ReadLease};
use crate::table::Table;
use crate::table::state::TableState;

impl TableState {
    /// Whether a lease keeps the floor from rising to that state.
    pub fn has_lease_below(&self, floor: &TableState, now_ms: i64) -> bool {
        let is_below = |lease: &ReadLease| lease.entry < floor.entry || lease.commit < floor.last_commit;
        self.retention.leases.iter().any(|lease| lease.until.unix_ms() > now_ms && is_below(lease))
    }
}

/// A new lease lasts twice as long as asked, so that it also serves the readers who follow, with no entry of theirs.
pub async fn lease(table: &Table, wanted: ReadLease) -> Result<()> {
    let now_ms = table.env().clock.now_ms();
    let longer = ReadLease { until: wanted.until.plus_ms(wanted.until.unix_ms() - now_ms), ..wanted };
    let covers =
        |held: &ReadLease| held.entry <= wanted.entry && held.commit <= wanted.commit && held.until >= wanted.until;
    if table.state().retention.leases.iter().any(covers) {
        return Ok(());
    }
    let propose = |state: &TableState| match state.retention.start.entry > wanted.entry {
        true => Err(table.outrun()),
        false => Ok((!state.retention.leases.iter().any(covers)).then_some(Change::Lease(longer))),
    };
    table.append(propose).await.map(drop)
}
