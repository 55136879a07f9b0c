//! Maintenance of a table. Every operation is safe beside a running daemon, and after a crash at any step.

mod alter;
pub mod clean;
mod cluster;
pub mod compact;
mod difference;
mod drop;
pub mod erase;
mod export;
mod merge;
pub(crate) mod prune_ledger;
pub mod redirect;
mod rename;
mod restore;
pub mod resync;
mod row_rewriter;
pub mod savepoint;
mod seek;
mod verify;

use varved_core::Result;

use crate::table::Table;
pub use alter::{Alteration, alter};
pub use clean::{CleanOptions, Cleaned};
pub use cluster::{ClusterOptions, cluster};
pub use drop::drop_table;
pub use erase::{Erased, erase};
pub use export::export;
pub use rename::rename;
pub use restore::{RestorePlan, Restored, plan_restore, restore};
pub(crate) use row_rewriter::source_name;
pub use savepoint::SavepointInfo;
pub use seek::{Seek, seek};
pub use verify::{Finding, Severity, repair, verify};

/// Does the periodic maintenance apart from compaction: takes in Spark's compactions, merges small groups, and cleans.
pub async fn upkeep(table: &Table, options: &CleanOptions) -> Result<Cleaned> {
    if !options.dry_run {
        compact::accept_spark_results(table).await?;
        merge::merge_small_groups(table, options.retain_ms(&table.state())).await?;
    }
    clean::clean(table, options).await
}
