//! Publishing a table as a Hudi table: its timeline, `hoodie.properties` and partition markers.
//!
//! This publisher runs inside the commit. The names and bytes of Hudi's files come from [`crate::hudi`].
//!
//! | Module | Job |
//! |---|---|
//! | `files` | The files that each ledger entry becomes |
//! | [`pending`] | Marking the instants that are being written |
//! | `archive` | Moving old instants to Hudi's history |
//! | [`check`] | Comparing the published files with the ledger |
//! | [`guard`] | Refusing a timeline that has instants which the ledger lacks |
//! | [`moves`] | The timeline and the properties of a table that is redirected or adopted |

mod archive;
pub(crate) mod check;
mod files;
pub(crate) mod guard;
pub(crate) mod moves;
pub(crate) mod pending;

use async_trait::async_trait;
use varved_core::Result;

use super::{Audit, Expired, Publisher};
use crate::hudi::paths;
use crate::hudi::timeline::{self, Action};
use crate::layout;
use crate::ledger::{Change, Entry, HistoryStart};
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;

pub(crate) struct HudiPublisher;

#[async_trait]
impl Publisher for HudiPublisher {
    async fn publish(&self, table: &Table) -> Result<()> {
        table.publish_head().await.map(drop)
    }

    async fn expire(&self, table: &Table, head: &TableState, start: Option<&HistoryStart>) -> Result<Expired> {
        let listed = table.storage().list(timeline::FOLDER).await?;
        let count = match start {
            Some(start) => archive::write_history(table, head, start, &listed).await?,
            None => 0,
        };
        Ok(Expired { count, listed })
    }

    async fn delete_expired(&self, table: &Table, state: &TableState, expired: &Expired) -> Result<Vec<String>> {
        if let Some(archive) = &state.retention.archive {
            archive::clear_timeline(table.storage(), archive, &expired.listed).await?;
        }
        // The instants have only moved to the archive, so a clean counts them apart from the files that it deletes.
        Ok(Vec::new())
    }

    async fn check_entry(&self, table: &Table, entry: &Entry, state: &TableState, audit: &mut Audit) -> Result<()> {
        check::instants(table.storage(), entry, state, audit).await
    }

    async fn check_expired(&self, table: &Table, audit: &mut Audit) -> Result<()> {
        check::history(table.storage(), audit).await
    }

    async fn check_current(&self, table: &Table, previous: &TableState, audit: &mut Audit) -> Result<()> {
        check::table_properties(table.storage(), previous, audit).await?;
        check::partition_markers(table.storage(), audit).await
    }
}

/// Shows readers what one ledger entry has decided. `state` is the table just after that entry.
pub(crate) async fn publish_entry(table: &Table, entry: &Entry, state: &TableState) -> Result<()> {
    let storage = table.storage();
    if state.is_handed_back && has_spark_taken_over(storage, state).await? {
        return Ok(());
    }
    for (path, bytes) in files::of_entry(entry, state) {
        storage.put(&path, bytes).await?;
    }
    if files::leaves_version_6(entry, state) {
        moves::delete_timeline_of_version_6(storage).await?;
    }
    for change in state.changes_in(entry) {
        let Change::Commit(commit) = change else { continue };
        let markers = commit.void_partitions.iter().map(|path| paths::join(path, paths::PARTITION_MARKER));
        let own_markers = markers.filter(|path| layout::is_own(path, &state.settings)).collect();
        storage.delete_all(own_markers).await?;
    }
    Ok(())
}

/// Once Spark has the table, it may have changed or archived the hand-back's files, or rolled its instant back. They
/// must then not be written again.
async fn has_spark_taken_over(storage: &Storage, state: &TableState) -> Result<bool> {
    Ok(storage.size(&layout::handed_back()).await?.is_some()
        || storage.size(&Action::ReplaceCommit.inflight(state.last_commit)).await?.is_none())
}
