//! `varved compact` merges a table's log files into Parquet base files.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::Result;

#[derive(Args)]
pub struct Compact {
    #[command(flatten)]
    table: TableArgument,
    /// Only schedule the compaction. The daemon or a later `compact` runs it
    #[arg(long)]
    plan_only: bool,
}

impl Compact {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        let (verb, instants) = if self.plan_only {
            ("planned", Vec::from_iter(table.plan_compaction().await?))
        } else {
            ("completed", with_spinner("compacting", table.compact()).await?)
        };
        for instant in &instants {
            note!("{verb} the compaction {instant}");
        }
        if instants.is_empty() {
            note!("there is nothing more to compact");
        }
        Ok(())
    }
}
