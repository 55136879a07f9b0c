//! `varved ledger` shows or moves a table's transaction log.

use clap::Subcommand;

use super::TableArgument;
use super::log::note;
use super::output::print_line;
use super::progress::with_spinner;
use crate::{Result, Table};

#[derive(Subcommand)]
pub enum Ledger {
    /// Print where the ledger is: `store` for the table's own storage, or a database's URL
    Show {
        #[command(flatten)]
        table: TableArgument,
    },
    /// Move the ledger of a table, or of its whole group, to PostgreSQL or back
    Move {
        #[command(flatten)]
        table: TableArgument,
        /// A postgresql:// URL, or `store` for the table's own storage
        #[arg(long, value_name = "URL|store")]
        to: String,
    },
}

/// Reads a `URL|store` argument. `None` stands for the table's own storage.
pub fn ledger_url(text: &str) -> Option<&str> {
    if text == "store" { None } else { Some(text) }
}

impl Ledger {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Show { table } => print_line(table.open().await?.ledger_url().await?.as_deref().unwrap_or("store"))?,
            Self::Move { table, to } => {
                if with_spinner("moving the ledger", Table::move_ledger_in(table.folder()?, ledger_url(&to))).await? {
                    note!("moved the ledger");
                } else {
                    note!("the ledger is there");
                }
            }
        }
        Ok(())
    }
}
