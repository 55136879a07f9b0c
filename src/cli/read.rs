//! `varved read` prints a table's rows.

use clap::{Args, ValueEnum};

use super::TableArgument;
use super::output::Output;
use crate::{Instant, ReadOptions, Result, View};

#[derive(Args)]
pub struct Read {
    #[command(flatten)]
    table: TableArgument,
    /// Which view of the table to read
    #[arg(long, value_enum, default_value = "snapshot")]
    view: ViewName,
    /// Read the table as it was at this time: a Hudi instant of 17 or 14 digits, or a date and time
    #[arg(long, value_name = "INSTANT")]
    as_of: Option<Instant>,
    /// Add the _hoodie_* and _varved_* columns
    #[arg(long)]
    meta: bool,
    /// Print only the rows that match this condition, such as "region = 'eu' and total >= 100"
    #[arg(long = "where", value_name = "CONDITION")]
    filter: Option<String>,
    /// Print only these columns, in this order
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    columns: Vec<String>,
    /// Print at most this many rows. They come in no stated order
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum ViewName {
    /// The rows with every committed change applied
    Snapshot,
    /// The Parquet base files alone, without the changes since the last compaction
    ReadOptimized,
}

impl Read {
    pub async fn run(self) -> Result<()> {
        let view = match self.view {
            ViewName::Snapshot => View::Snapshot,
            ViewName::ReadOptimized => View::ReadOptimized,
        };
        let mut options = ReadOptions::default().view(view).meta(self.meta).columns(self.columns);
        if let Some(rows) = self.limit {
            options = options.limit(rows);
        }
        if let Some(instant) = self.as_of {
            options = options.as_of(instant);
        }
        if let Some(condition) = self.filter {
            options = options.filter(condition);
        }
        self.output.rows(self.table.open_to_read().await?.read(options).await?).await
    }
}
