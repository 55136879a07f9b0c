//! varved turns Debezium change streams in Kafka into Apache Hudi tables.
//!
//! A [`Daemon`] writes the tables of a [`Config`]. A [`Table`] reads one: whole, as of an instant, or as the changes
//! since the last pull. Rows are [Arrow](arrow) batches, and every call needs a tokio runtime.
//!
//! ```no_run
//! use futures::TryStreamExt;
//! use varved::{Instant, Table};
//!
//! # async fn example() -> varved::Result<()> {
//! let table = Table::open("lake/shop_public_orders").await?;
//! let mut pull = table.pull(Instant::EARLIEST, None).await?;
//! while let Some(batch) = pull.rows.try_next().await? {
//!     println!("{} keys changed", batch.num_rows());
//! }
//! // Store `pull.until` with the results, and pass it as `since` next time.
//! # Ok(())
//! # }
//! ```

#![deny(unsafe_code)]

// Each layer uses only those before it: error, env, schema, config, hudi, storage, ledger, table, maintain, cdc,
// source, ingest, hive, query, derive, flight, daemon, api, cli.
mod api;
mod cdc;
#[doc(hidden)]
pub mod cli;
mod config;
mod daemon;
mod derive;
mod env;
mod error;
mod flight;
mod hive;
mod hudi;
mod ingest;
mod ledger;
mod maintain;
mod query;
mod schema;
mod source;
mod storage;
mod table;

pub use api::{Sql, Table, Transaction};
pub use arrow;
pub use config::{Config, LargeNulls, Snapshots};
pub use daemon::Daemon;
pub use error::{Error, ErrorKind, Result};
pub use hudi::Instant;
pub use ingest::{Replayed, UpsertOptions, UpsertProgress};
pub use ledger::OffsetRange;
pub use maintain::redirect::{RedirectOptions, RedirectProgress, RedirectStatus};
pub use maintain::{
    AdoptOptions, Adopted, Alteration, CleanOptions, Cleaned, ClusterOptions, Erased, Finding, HandedBack, RestorePlan,
    Restored, SavepointInfo, Seek, Severity,
};
pub use schema::{Column, Kind};
pub use table::{ConsumerInfo, DeadLetter, FileSlice, Location, Pull, ReadOptions, Rows, TimelineRow, View};

/// For this crate's own tests, benchmarks and fuzz targets. None of it is a promise: any release may change it.
#[doc(hidden)]
pub mod internals {
    pub use crate::cdc::{Decoder, Record, Records, Registry};
    pub use crate::config::{RegistryConfig, Settings, TableType};
    pub use crate::env::{Clock, Env};
    pub use crate::hudi::log::{Block, BlockReader, block_length};
    pub use crate::ledger::{Home, Ledger, Member, Site, move_ledger};
    pub use crate::maintain::{
        alter, cluster, compact, erase, export, redirect, repair, restore, savepoint, upkeep, verify,
    };
    pub use crate::schema::text::write_json_object;
    pub use crate::source::SavedRecord;
    pub use crate::storage::{Created, Storage};
    pub use crate::table::write::{Committed, Force, Origin, Writer};
    pub use crate::table::{Changes, Op, RollBack, Table};
}
