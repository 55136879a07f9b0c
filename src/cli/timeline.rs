//! `varved timeline` lists a table's commits, compactions and cleans.

use clap::Args;

use super::TableArgument;
use super::output::Output;
use crate::Result;

const COLUMNS: &str = "instant string, completed string, entry bigint, action string, state string, upserts bigint, deletes bigint, \
    dead_letters bigint, offsets array<struct<topic: string, partition: int, from: bigint, to: bigint>>";

#[derive(Args)]
pub struct Timeline {
    #[command(flatten)]
    table: TableArgument,
    #[command(flatten)]
    output: Output,
}

impl Timeline {
    pub async fn run(self) -> Result<()> {
        self.output.list(COLUMNS, self.table.open().await?.timeline().await?).await
    }
}
