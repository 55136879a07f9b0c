//! `varved schema` lists a table's columns, or the changes that they have had.

use clap::Args;
use serde_json::json;

use super::TableArgument;
use super::output::Output;
use crate::{Column, Result};

const COLUMNS: &str = "column string, type string, is_key boolean";
const CHANGE_COLUMNS: &str = "instant string, change string, column string, from string, to string";

#[derive(Args)]
pub struct Schema {
    #[command(flatten)]
    table: TableArgument,
    /// List the last 500 changes of the columns and the key, oldest first
    #[arg(long)]
    changes: bool,
    #[command(flatten)]
    output: Output,
}

impl Schema {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        if self.changes {
            return self.output.list(CHANGE_COLUMNS, table.schema_changes().await?).await;
        }
        let (columns, key) = table.schema().await?;
        let row = |Column { name, kind, .. }| json!({"is_key": key.contains(&name), "column": name, "type": kind.to_string()});
        self.output.list(COLUMNS, columns.into_iter().map(row).collect()).await
    }
}
