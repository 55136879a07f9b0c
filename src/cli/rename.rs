//! `varved rename` gives a table another name in its warehouse.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::Result;

#[derive(Args)]
pub struct Rename {
    #[command(flatten)]
    table: TableArgument,
    /// The new name
    name: String,
}

impl Rename {
    pub async fn run(self) -> Result<()> {
        with_spinner("renaming", self.table.open().await?.rename(&self.name)).await?;
        note!(
            "the table is {} now. Its old name leads there, so a config that has that name goes on writing it",
            self.name
        );
        Ok(())
    }
}
