//! `varved redirect`

use clap::{Args, Subcommand};

use super::TableArgument;
use super::ledger::back_end;
use super::log::note;
use super::output::Output;
use super::progress::{Bar, during};
use crate::{Error, RedirectOptions, RedirectProgress, Result};

#[derive(Subcommand)]
pub enum Redirect {
    /// Move a table while it is written, or go on with a move that was cut short
    Start {
        #[command(flatten)]
        table: TableArgument,
        /// An empty folder or URL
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
    /// Give up a move that is not active yet, and delete its copy
    Cancel {
        #[command(flatten)]
        table: TableArgument,
    },
    /// Bring a table back to the folder that it has left
    Drop {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(Args)]
pub struct Source {
    /// Let other Hudi clients go on reading the last state of the folder that the table leaves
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
                let options = ledger.iter().map(|text| back_end(text)).fold(source.options(), RedirectOptions::ledger);
                table.open().await?.redirect(&destination, &options).await?;
                note!("the table is at {destination}, and {} leads there", table.table);
            }
            Self::Drop { table, source } => {
                table.open().await?.drop_redirect(&source.options()).await?;
                note!("the table is at {}", table.table);
            }
            Self::Cancel { table } => match during("cancelling", table.open().await?.cancel_redirect()).await? {
                true => note!("cancelled the redirect, and deleted its copy"),
                false => {
                    return Err(Error::input(
                        "no redirect is under way; `varved redirect drop` undoes one that is active",
                    ));
                }
            },
            Self::Status { table, output } => {
                let status = table.open().await?.redirect_status().await?;
                let problem = status.problem.clone();
                output
                    .list(
                        "state string, location string, destination string, writer_only boolean, problem string",
                        vec![status],
                    )
                    .await?;
                return problem.map_or(Ok(()), |problem| Err(Error::input(problem)));
            }
        }
        Ok(())
    }
}
