//! `varved answer` tells a stopped table a fact about the source that its messages cannot show.

use clap::{ArgGroup, Args, ValueEnum};

use super::TableArgument;
use super::log::note;
use crate::{LargeNulls, Result, Snapshots};

#[derive(Args)]
#[command(group = ArgGroup::new("question").required(true))]
pub struct Answer {
    #[command(flatten)]
    table: TableArgument,
    /// Say whether the Debezium snapshot at which the table stopped holds every row of the source table
    #[arg(long, group = "question", ignore_case = true)]
    snapshot: Option<SnapshotAnswer>,
    /// Say what it means, from now on, when an update has null in a column that holds a large value
    #[arg(long, group = "question", ignore_case = true, value_name = "MEANING")]
    large_nulls: Option<NullAnswer>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SnapshotAnswer {
    /// The snapshot holds every row, so delete the stored rows that it lacks
    Whole,
    /// The snapshot was filtered, so keep the stored rows that it lacks
    Partial,
}

#[derive(Clone, Copy, ValueEnum)]
enum NullAnswer {
    /// The update did not touch the column, so keep the stored value
    Unchanged,
    /// The update set the column to null
    Null,
}

impl Answer {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        match self.snapshot {
            Some(SnapshotAnswer::Whole) => {
                let rows = table.answer_snapshot(Snapshots::Whole).await?;
                note!("deleted the {rows} row(s) that the snapshot lacks");
            }
            Some(SnapshotAnswer::Partial) => {
                let rows = table.answer_snapshot(Snapshots::Partial).await?;
                note!("kept the {rows} row(s) that the snapshot lacks");
            }
            None => {}
        }
        match self.large_nulls {
            Some(NullAnswer::Unchanged) => {
                table.answer_large_nulls(LargeNulls::Unchanged).await?;
                note!("a null over a large value now leaves that value as it is");
            }
            Some(NullAnswer::Null) => {
                table.answer_large_nulls(LargeNulls::Null).await?;
                note!("a null over a large value is now stored");
            }
            None => {}
        }
        Ok(())
    }
}
