//! `varved hand-back` leaves a table to Spark's Hudi writer.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::output::print_line;
use super::progress::with_spinner;
use crate::Result;

#[derive(Args)]
pub struct HandBack {
    #[command(flatten)]
    table: TableArgument,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl HandBack {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        let handed_back = if self.dry_run {
            table.plan_hand_back().await?
        } else {
            with_spinner("handing back", table.hand_back()).await?
        };
        let file_groups = handed_back.file_groups;
        print_line(format!("write {file_groups} file group(s) anew, without logs and with Hudi's bloom filter"))?;
        if let Some(checkpoint) = &handed_back.checkpoint {
            print_line(format!("leave Streamer the checkpoint {checkpoint}"))?;
        }
        for warning in &handed_back.warnings {
            note!("warning: {warning}");
        }
        match handed_back.instant {
            Some(instant) => note!("handed back as {instant}; Spark may write to {} now", self.table.location),
            None => note!("nothing was changed"),
        }
        Ok(())
    }
}
