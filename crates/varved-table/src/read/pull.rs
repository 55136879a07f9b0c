//! Incremental pulls: what changed between two instants, as one row for each key.

use varved_core::{Instant, Result};

use super::{Rows, Selection, scan};
use crate::table::Table;

/// The changes between two instants.
#[non_exhaustive]
pub struct Pull {
    /// One row for each key: `_change` (`upsert` or `delete`), `_hoodie_commit_time`, then the table's own columns.
    /// A delete has only its key, and may be of a key that the consumer never saw.
    pub rows: Rows,
    /// The instant after which the changes begin.
    pub since: Instant,
    /// The last commit that the rows cover. Pass it as `since` to get what follows.
    pub until: Instant,
}

/// Reads the changes after `since`, up to `until` or else to the newest commit.
pub async fn pull(table: &Table, since: Instant, until: Option<Instant>) -> Result<Pull> {
    let scan = scan(table, table.refresh().await?, Selection::pull(since, until)).await?;
    Ok(Pull { rows: scan.rows(), since, until: scan.until() })
}
