//! `varved files`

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
    #[command(flatten)]
    output: Output,
}

impl Files {
    pub async fn run(self) -> Result<()> {
        self.output.list(COLUMNS, self.table.open().await?.files().await?).await
    }
}
