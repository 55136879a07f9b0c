//! Reloading, renaming and dropping a table.

use std::collections::BTreeMap;

use varved_core::Result;
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_table::maintain;
use varved_table::maintain::resync::{self, ResyncOptions};
use varved_table::storage::Storage;

use super::Table;

impl Table {
    /// Begins to reload the table from a new snapshot, which a daemon then carries out. Readers see the old rows until
    /// one commit replaces them, and a pull reports only the rows that differ.
    pub async fn resync(&self, options: &ResyncOptions) -> Result<()> {
        resync::begin(&self.live().await?, options).await
    }

    /// Says that the whole snapshot is in the topic, for a resync that cannot tell by itself. A daemon ends the resync
    /// once it has read the topic. Any row that the snapshot lacks is then deleted.
    pub async fn finish_resync(&self) -> Result<()> {
        resync::declare_whole(&self.live().await?).await
    }

    /// Gives up a resync, so that the table goes on from where it stood. Returns false if there was none.
    pub async fn cancel_resync(&self) -> Result<bool> {
        resync::cancel(&self.live().await?).await
    }

    /// Gives the table another name in its warehouse, which copies its files. The old name goes on leading to it.
    pub async fn rename(&self, name: &str) -> Result<()> {
        maintain::rename(&self.live().await?, &self.opened_at, name).await
    }

    /// Deletes the table at a location, with all its history. If that is interrupted, call it again.
    pub async fn drop_at(location: &str) -> Result<()> {
        Self::drop_in(&Storage::open(location, &BTreeMap::new())?).await
    }

    pub(crate) async fn drop_in(folder: &Storage) -> Result<()> {
        maintain::drop_table(folder, &Env::system(DEFAULT_MEMORY_BYTES)).await
    }
}
