//! `varved consumers`

use clap::Subcommand;

use super::TableArgument;
use super::output::Output;
use super::pull::position;
use crate::{Instant, Result};

const COLUMNS: &str = "name string, position string, state string, seen string, held_until string";

#[derive(Subcommand)]
pub enum Consumers {
    /// List the consumers, where each stands, and how long the cleaner waits for it
    List {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        output: Output,
    },
    /// Move a consumer
    Reset {
        #[command(flatten)]
        table: TableArgument,
        /// The consumer
        name: String,
        /// Its next pull starts after this instant; also `earliest` or `latest`
        #[arg(long, value_name = "INSTANT", default_value = "earliest", value_parser = position)]
        to: Instant,
    },
    /// Forget a consumer, so that the cleaner no longer waits for it
    Delete {
        #[command(flatten)]
        table: TableArgument,
        /// The consumer
        name: String,
    },
}

impl Consumers {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List { table, output } => output.list(COLUMNS, table.open().await?.consumers().await?).await,
            Self::Reset { table, name, to } => table.open().await?.reset_consumer(&name, to).await,
            Self::Delete { table, name } => table.open().await?.delete_consumer(&name).await,
        }
    }
}
