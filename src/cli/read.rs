//! `varved read`

use clap::{Args, ValueEnum};

use super::TableArgument;
use super::output::Output;
use crate::{Instant, ReadOptions, Result, View};

#[derive(Args)]
pub struct Read {
    #[command(flatten)]
    table: TableArgument,
    /// Which files to read
    #[arg(long, value_enum, default_value = "snapshot")]
    view: ViewName,
    /// Read the table as it was then: Hudi's 17 or 14 digits, or a date and time
    #[arg(long, value_name = "INSTANT")]
    as_of: Option<Instant>,
    /// Add the _hoodie_* and _varved_* columns
    #[arg(long)]
    meta: bool,
    /// Only the rows that pass this, such as "region = 'eu' and total >= 100"
    #[arg(long = "where", value_name = "CONDITION")]
    filter: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum ViewName {
    /// Every committed change
    Snapshot,
    /// Parquet files alone, without the changes since the last compaction
    ReadOptimized,
}

impl Read {
    pub async fn run(self) -> Result<()> {
        let view = match self.view {
            ViewName::Snapshot => View::Snapshot,
            ViewName::ReadOptimized => View::ReadOptimized,
        };
        let options =
            self.as_of.into_iter().fold(ReadOptions::default().view(view).meta(self.meta), ReadOptions::as_of);
        let options = self.filter.into_iter().fold(options, ReadOptions::filter);
        self.output.rows(self.table.open().await?.read(options).await?).await
    }
}
