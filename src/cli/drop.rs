//! `varved drop` deletes a table.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::{Error, Result, Table};

#[derive(Args)]
pub struct DropTable {
    #[command(flatten)]
    table: TableArgument,
    /// Confirm that the rows, the history and the savepoints are to be deleted for good
    #[arg(long)]
    yes: bool,
}

impl DropTable {
    pub async fn run(self) -> Result<()> {
        let folder = self.table.folder()?;
        if !self.yes {
            let rows = self.table.open().await?.status().await?.estimated_rows;
            let location = folder.location();
            return Err(Error::config(format!(
                "this deletes {location} for good, with about {rows} row(s); add --yes to do it"
            )));
        }
        with_spinner("deleting", Table::drop_in(&folder)).await?;
        note!(
            "dropped {}. If a config still reads its topic, the daemon shows it as stopped, and makes it again at its next start",
            folder.location()
        );
        Ok(())
    }
}
