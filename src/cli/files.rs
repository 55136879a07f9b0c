//! `varved files` lists a table's live file slices.

use clap::Args;

use super::TableArgument;
use super::output::Output;
use crate::Result;

const COLUMNS: &str = "partition string, file_id string, base_instant string, base_file string, base_rows bigint, base_bytes bigint, \
    log_files array<string>, log_bytes bigint";

#[derive(Args)]
pub struct Files {
    #[command(flatten)]
    table: TableArgument,
    /// List only the file slices that `read --where` opens for this condition
    #[arg(long = "where", value_name = "CONDITION")]
    filter: Option<String>,
    #[command(flatten)]
    output: Output,
}

impl Files {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        let slices = match &self.filter {
            Some(condition) => table.files_where(condition).await?,
            None => table.files().await?,
        };
        self.output.list(COLUMNS, slices).await
    }
}
