//! Changes a table on demand: batch writes, cleaning, layout and backup.

use std::collections::BTreeMap;
use std::path::PathBuf;

use varved_cdc::redact::redact;
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_sql::query::evaluate;
use varved_table::maintain::resync;
use varved_table::maintain::{self, savepoint};
use varved_table::storage::Storage;

use super::Table;
use crate::{
    Alteration, CleanOptions, Cleaned, ClusterOptions, Instant, Restored, Result, SavepointInfo, UpsertOptions,
};

impl Table {
    /// Writes the rows of Parquet, CSV or JSON Lines files, and returns how many there were. Nothing is written unless
    /// every row is good.
    pub async fn upsert(
        &self,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        options: UpsertOptions,
    ) -> Result<u64> {
        let table = self.live().await?;
        let files = files.into_iter().map(Into::into).collect();
        varved_ingest::upsert(table.storage().clone(), table.env().clone(), files, options).await
    }

    /// Writes files as [`Self::upsert`] does, to a table that need not exist. [`UpsertOptions::key`] then makes it.
    pub async fn upsert_into(
        location: &str,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        options: UpsertOptions,
    ) -> Result<u64> {
        let files = files.into_iter().map(Into::into).collect();
        Self::upsert_in(Storage::open(location, &BTreeMap::new())?, files, options).await
    }

    pub(crate) async fn upsert_in(storage: Storage, files: Vec<PathBuf>, options: UpsertOptions) -> Result<u64> {
        varved_ingest::upsert(storage, Env::system(DEFAULT_MEMORY_BYTES), files, options).await
    }

    /// Merges small file groups, deletes the files that the history no longer needs, and archives old instants. A
    /// daemon does the same by itself.
    pub async fn clean(&self, options: &CleanOptions) -> Result<Cleaned> {
        let table = self.live().await?;
        table.retrying(|| maintain::upkeep(&table, options)).await
    }

    /// Regroups the rows by some columns, so that filters on them skip files. Returns how many file groups it wrote.
    pub async fn cluster(&self, options: &ClusterOptions) -> Result<usize> {
        maintain::cluster(&self.live().await?, options).await
    }

    /// Changes the columns or the partitioning in one commit. Returns its instant, or `None` if nothing had to change.
    ///
    /// During a resync, this changes the table that the resync will leave.
    pub async fn alter(&self, alterations: &[Alteration]) -> Result<Option<Instant>> {
        let table = self.live().await?;
        let instant = maintain::alter(&resync::reading_table(&table).await?, alterations, Some(evaluate)).await?;
        if alterations.iter().any(|alteration| matches!(alteration, Alteration::Drop(_))) {
            maintain::erase::redact_dead_letters(&table, redact).await?;
        }
        Ok(instant)
    }

    /// Keeps the table's present state until the savepoint is deleted. The name defaults to the newest commit's
    /// instant.
    pub async fn create_savepoint(&self, name: Option<&str>) -> Result<SavepointInfo> {
        let table = self.live().await?;
        table.retrying(|| savepoint::create(&table, name)).await
    }

    /// Lists the savepoints, oldest first.
    pub async fn savepoints(&self) -> Result<Vec<SavepointInfo>> {
        savepoint::list(&self.live().await?).await
    }

    /// Deletes a savepoint. The next clean deletes the files that only it held.
    pub async fn delete_savepoint(&self, name: &str) -> Result<()> {
        savepoint::delete(&self.live().await?, name).await
    }

    /// Brings back the rows of a savepoint or an instant, as a new commit. `rewind` also moves the Kafka offsets back.
    pub async fn restore(&self, to: &str, rewind: bool) -> Result<Restored> {
        maintain::restore(&self.live().await?, to, rewind).await
    }

    /// Reports what [`Self::restore`] would do, and changes nothing.
    pub async fn plan_restore(&self, to: &str) -> Result<maintain::RestorePlan> {
        maintain::plan_restore(&self.live().await?, to).await
    }

    /// Copies the newest snapshot, or that of a savepoint or an instant, into a new table. Returns how many rows it
    /// has.
    pub async fn export(&self, destination: &str, as_of: Option<&str>) -> Result<u64> {
        maintain::export(&self.live().await?, as_of, Storage::open(destination, &BTreeMap::new())?).await
    }
}
