//! How a table is doing, and what its columns are and were.

use varved_core::Result;
use varved_core::schema::Column;
use varved_ingest::status::{self, TableReport};
use varved_table::table::schema_changes::SchemaChange;

use super::Table;

impl Table {
    /// Says whether the table has stopped and why, and up to what time of its source it is complete. This needs no daemon.
    pub async fn status(&self) -> Result<TableReport> {
        status::report_of(self.opened_at.name(), &self.live().await?).await
    }

    /// Returns the table's columns, and the names of those that make its key. A table whose source has no key has none.
    pub async fn schema(&self) -> Result<(Vec<Column>, Vec<String>)> {
        let schema = self.live().await?.state().schema.clone();
        Ok((schema.own_columns(), if schema.is_keyless() { Vec::new() } else { schema.key.clone() }))
    }

    /// Lists the last 500 changes of the table's columns and key, oldest first.
    pub async fn schema_changes(&self) -> Result<Vec<SchemaChange>> {
        Ok(self.live().await?.state().schema_changes.latest.clone())
    }
}
