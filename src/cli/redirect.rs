//! `varved redirect` moves a live table to other storage.

use clap::{Args, Subcommand};

use super::TableArgument;
use super::ledger::ledger_url;
use super::log::note;
use super::output::Output;
use super::progress::{Bar, with_spinner};
use crate::{Error, RedirectOptions, RedirectProgress, Result};

const STATUS_COLUMNS: &str = "state string, location string, destination string, writer_only boolean, problem string";

#[derive(Subcommand)]
pub enum Redirect {
    /// Move a table while it is being written, or resume a move that was interrupted
    Start {
        #[command(flatten)]
        table: TableArgument,
        /// The table's new folder or URL, which must be empty
        #[arg(value_name = "DEST")]
        destination: String,
        #[command(flatten)]
        source: Source,
        /// Keep the ledger in this database, or in the destination's `store` [default: as it is now]
        #[arg(long, value_name = "URL|store")]
        ledger: Option<String>,
    },
    /// Say where a table is, and whether it is being moved
    Status {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        output: Output,
    },
    /// Abandon a move that has not taken effect yet, and delete its copy
    Cancel {
        #[command(flatten)]
        table: TableArgument,
    },
    /// Undo a move, and bring the table back to the folder that it left
    Drop {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(Args)]
pub struct Source {
    /// Redirect only writers, so that other Hudi clients can still read the table's last state in the folder that it
    /// leaves
    #[arg(long)]
    writer_only: bool,
}

impl Source {
    fn options(&self) -> RedirectOptions {
        let bar = Bar::new("files");
        RedirectOptions::default()
            .writer_only(self.writer_only)
            .on_progress(move |RedirectProgress { stage, files, of, .. }| bar.show(stage, files, of))
    }
}

impl Redirect {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Start { table, destination, source, ledger } => {
                let mut options = source.options();
                if let Some(ledger) = &ledger {
                    options = options.ledger(ledger_url(ledger));
                }
                table.open().await?.redirect(&destination, &options).await?;
                note!("the table is at {destination}, and {} leads there", table.location);
            }
            Self::Drop { table, source } => {
                table.open().await?.drop_redirect(&source.options()).await?;
                note!("the table is at {}", table.location);
            }
            Self::Cancel { table } => {
                let was_under_way = with_spinner("cancelling", table.open().await?.cancel_redirect()).await?;
                if !was_under_way {
                    return Err(Error::input(
                        "no redirect is under way; `varved redirect drop` undoes one that is active",
                    ));
                }
                note!("cancelled the redirect, and deleted its copy");
            }
            Self::Status { table, output } => {
                let status = table.open().await?.redirect_status().await?;
                let problem = status.problem.clone();
                output.list(STATUS_COLUMNS, vec![status]).await?;
                if let Some(problem) = problem {
                    return Err(Error::input(problem));
                }
            }
        }
        Ok(())
    }
}
