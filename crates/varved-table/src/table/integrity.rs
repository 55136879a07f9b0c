//! Noticing that a table has lost entries or files, before a new entry is written on top of the loss.
//!
//! A folder can be deleted or put back from a backup, also under a running daemon. Two things then show the loss:
//!
//! - The entry that a handle read last is gone, or is another writer's. That is checked here, before each new entry.
//! - The timeline has a completed instant that is later than the ledger. `publish::hudi::guard` checks that when a
//!   table is opened.

use std::sync::Arc;

use futures::future;
use varved_core::{Error, Result};

use super::Table;
use super::log::missing_or_replaced;
use super::state::TableState;
use crate::ledger::{Change, Entry};

/// Checks what a new entry builds on. Returns false if other writers have gone on, so that the entry is too late.
pub(super) async fn can_append(tables: &[&Table], states: &[Arc<TableState>], entry: &Entry) -> Result<bool> {
    let searches = tables.iter().zip(states).map(|(table, state)| find_loss(table, state, entry));
    let last_entry = tables[0].log().require_last_entry(&states[0]);
    let ((), losses) = future::try_join(last_entry, future::try_join_all(searches)).await?;
    for (table, loss) in tables.iter().zip(losses) {
        let Some(loss) = loss else { continue };
        // A clean may have deleted what is missing, but only after a later entry.
        let is_late = table.refresh().await?.entry >= entry.number;
        return if is_late { Ok(false) } else { Err(loss) };
    }
    Ok(true)
}

/// Returns the error for an entry or a file that has gone, though the ledger's last entry may still be there.
async fn find_loss(table: &Table, state: &TableState, entry: &Entry) -> Result<Option<Error>> {
    // A folder is deleted file by file, which can miss the entries that are written meanwhile.
    let oldest = state.retention.pruned + 1;
    if table.log().is_on_disk() && oldest < state.entry && table.ledger().read_start(oldest).await?.is_none() {
        return Ok(Some(missing_or_replaced(&table.ledger().locate(oldest))));
    }
    // A group's ledger, or one in PostgreSQL, outlives the table's folder, so the newest data file is looked for too.
    // A replacing commit skips this check, since it may be what mends the table.
    let is_ledger_apart = table.group_member().is_some() || table.ledger_location().postgres.is_some();
    let adds_rows = |change: &&Change| matches!(change, Change::Commit(commit) if !commit.kind.is_replace());
    if is_ledger_apart
        && state.changes_in(entry).iter().any(adds_rows)
        && let Some(newest) = state.slices.values().flat_map(|slice| slice.files()).max_by_key(|file| file.instant)
        && table.storage().size(newest.path()).await?.is_none()
    {
        return Ok(Some(missing_or_replaced(&table.storage().locate(newest.path())).naming_file(newest.path())));
    }
    Ok(None)
}
