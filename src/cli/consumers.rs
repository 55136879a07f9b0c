//! `varved consumers` manages the named readers of a table's pulls.

use clap::Subcommand;

use super::TableArgument;
use super::output::Output;
use super::pull::position;
use crate::{Instant, Result};

const COLUMNS: &str = "name string, position string, state string, seen string, held_until string";

#[derive(Subcommand)]
pub enum Consumers {
    /// List the consumers, with the position of each and how long history is kept for it
    List {
        #[command(flatten)]
        table: TableArgument,
        #[command(flatten)]
        output: Output,
    },
    /// Advance a consumer past a pull that was made with --no-ack
    Ack {
        #[command(flatten)]
        table: TableArgument,
        /// The consumer's name
        name: String,
        /// The instant at which that pull ended, which it printed
        #[arg(value_name = "INSTANT", value_parser = Instant::or_earliest)]
        until: Instant,
    },
    /// Move a consumer's position, to repeat or skip changes
    Reset {
        #[command(flatten)]
        table: TableArgument,
        /// The consumer's name
        name: String,
        /// Start its next pull after this instant, or at `earliest` or `latest`
        #[arg(long, value_name = "INSTANT", default_value = "earliest", value_parser = position)]
        to: Instant,
    },
    /// Delete a consumer, so that history is no longer kept for it
    Delete {
        #[command(flatten)]
        table: TableArgument,
        /// The consumer's name
        name: String,
    },
}

impl Consumers {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List { table, output } => output.list(COLUMNS, table.open().await?.consumers().await?).await,
            Self::Ack { table, name, until } => table.open().await?.acknowledge_until(&name, until).await,
            Self::Reset { table, name, to } => table.open().await?.reset_consumer(&name, to).await,
            Self::Delete { table, name } => table.open().await?.delete_consumer(&name).await,
        }
    }
}
