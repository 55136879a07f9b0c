//! The library's handle on a table.

mod answers;
mod consumers;
mod erasure;
mod estate;
mod moves;
mod sql;
mod transaction;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::stream::BoxStream;
use varved_cdc::{Decoder, Registry};
use varved_core::config::Config;
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env, lock};
use varved_core::{DeadLetter, Error, Instant, Result};
use varved_ingest::Replayed;
use varved_table::maintain::{self, Finding, Seek, compact};
use varved_table::read::{self, FileSlice, Location, Pull, ReadOptions, Rows, TimelineRow};
use varved_table::storage::Storage;
use varved_table::{dead_letters, table};

pub use sql::Sql;
pub use transaction::Transaction;

/// A table that varved wrote. Every call sees the newest commit, and is safe beside a running daemon.
///
/// Clones are cheap. Reading needs no right to write.
#[derive(Clone)]
pub struct Table {
    opened_at: Storage,
    handle: Arc<Mutex<table::Table>>,
}

impl Table {
    /// Opens a table by its folder, or by an `s3://`, `gs://` or `az://` URL with `object_store`'s environment variables.
    pub async fn open(location: &str) -> Result<Self> {
        Self::open_with(location, []).await
    }

    /// The same with `object_store` options, such as `endpoint`, which override the environment.
    pub async fn open_with<'a>(location: &str, options: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let options = options.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let opened_at = Storage::open(location, &options)?;
        let handle = table::Table::open_in(opened_at.clone(), Env::system(DEFAULT_MEMORY_BYTES)).await?;
        Ok(Self { opened_at, handle: Arc::new(Mutex::new(handle)) })
    }

    pub fn inner(&self) -> table::Table {
        lock(&self.handle).clone()
    }

    /// The table where it is now.
    async fn live(&self) -> Result<table::Table> {
        let table = self.inner().followed().await?;
        *lock(&self.handle) = table.clone();
        Ok(table)
    }

    /// The rows.
    pub async fn read(&self, options: ReadOptions) -> Result<Rows> {
        read::rows(&self.live().await?, options).await
    }

    /// What changed after `since`, up to and including `until` or else the newest commit.
    pub async fn pull(&self, since: Instant, until: Option<Instant>) -> Result<Pull> {
        read::pull(&self.live().await?, since, until).await
    }

    /// Every instant that is not archived, oldest first.
    pub async fn timeline(&self) -> Result<Vec<TimelineRow>> {
        read::timeline(&self.live().await?).await
    }

    /// The live file slices.
    pub async fn files(&self) -> Result<Vec<FileSlice>> {
        read::files(&self.live().await?, None).await
    }

    /// The slices that a read with this [filter](ReadOptions::filter) opens.
    pub async fn files_where(&self, condition: &str) -> Result<Vec<FileSlice>> {
        read::files(&self.live().await?, Some(condition)).await
    }

    /// Where a row is. The key is spelled as in `_hoodie_record_key`: `7`, or `order_id:7,line:2`.
    pub async fn locate(&self, key: &str) -> Result<Option<Location>> {
        read::locate(&self.live().await?, key).await
    }

    /// The next Kafka offset to read, by partition.
    pub async fn offsets(&self) -> Result<BTreeMap<i32, i64>> {
        Ok(self.live().await?.state().source.offsets.clone())
    }

    /// Moves the offsets, and records that in the ledger. A running daemon follows.
    pub async fn seek(&self, to: &Seek) -> Result<()> {
        maintain::seek(&self.live().await?, to).await
    }

    /// Plans the compaction of every slice that has logs and is in no plan, and returns the plan's instant.
    pub async fn plan_compaction(&self) -> Result<Option<Instant>> {
        compact::plan_all(&self.live().await?).await
    }

    /// Compacts every slice that has logs, and returns the instants of the compactions that this took.
    pub async fn compact(&self) -> Result<Vec<Instant>> {
        let table = self.live().await?;
        let mut instants = compact::run_pending(&table).await?;
        compact::plan_all(&table).await?;
        instants.extend(compact::run_pending(&table).await?);
        Ok(instants)
    }

    /// Reads every file and every row, and returns what is wrong.
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        maintain::verify(&self.live().await?).await
    }

    /// Verifies, and mends what the ledger has enough to mend.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        maintain::repair(&self.live().await?).await
    }

    /// The refused records that no replay has settled, oldest first.
    pub async fn dead_letters(&self) -> Result<BoxStream<'static, Result<DeadLetter>>> {
        Ok(dead_letters::list(&self.live().await?).await?.boxed())
    }

    /// Decodes the dead letters again, and commits those that are now good.
    ///
    /// A config brings the registry, the `hash_key`, and the table's settings, which the table then keeps. Without one,
    /// the stored settings serve.
    pub async fn replay_dead_letters(&self, config: Option<&Config>) -> Result<Vec<Replayed>> {
        let table = self.live().await?;
        let topic = table.state().settings.topic.clone();
        let Some(config) = config else {
            return varved_ingest::replay(
                &table,
                &Decoder::new(table.state().settings.clone(), None, None)?.knowing(&table.state().schema),
            )
            .await;
        };
        let own = config
            .table_for(&topic)
            .ok_or_else(|| Error::config(format!("the config has no table for the topic {topic}")))?;
        let registry = config.registry.as_ref().map(Registry::new).transpose()?;
        if let Some(registry) = &registry {
            registry.check().await?;
        }
        let settings = table.configure(&own.settings(&topic)).await?.settings.clone();
        let decoder =
            Decoder::new(settings, own.hash_key.as_ref(), registry.map(Into::into))?.knowing(&table.state().schema);
        let report = varved_ingest::replay(&table, &decoder).await?;
        varved_ingest::replay::apply_privacy(&table, &decoder).await.map(|()| report)
    }
}
