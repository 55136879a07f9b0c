//! `varved savepoint` manages the named states of a table that cleaning keeps.

use clap::Subcommand;

use super::TableArgument;
use super::log::note;
use super::output::{Output, print_line};
use crate::Result;

const COLUMNS: &str = "name string, instant string, created string";

#[derive(Subcommand)]
pub enum Savepoint {
    /// Keep the table's present state until the savepoint is deleted, and print the savepoint's name
    Create {
        #[command(flatten)]
        table: TableArgument,
        /// The savepoint's name [default: the newest commit's instant]
        name: Option<String>,
    },
    /// List the savepoints
    List {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        output: Output,
    },
    /// Delete a savepoint; the next clean deletes the files that only it held
    Delete {
        #[command(flatten)]
        table: TableArgument,
        /// The savepoint's name
        name: String,
    },
}

impl Savepoint {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { table, name } => {
                let saved = table.open().await?.create_savepoint(name.as_deref()).await?;
                note!("saved the commit {}", saved.instant);
                print_line(saved.name)
            }
            Self::List { table, output } => output.list(COLUMNS, table.open().await?.savepoints().await?).await,
            Self::Delete { table, name } => table.open().await?.delete_savepoint(&name).await,
        }
    }
}
