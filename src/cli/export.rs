//! `varved export` copies one state of a table into a new table.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::Result;

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    table: TableArgument,
    /// The folder or URL of the new table
    #[arg(value_name = "DEST")]
    destination: String,
    /// Copy the table as of this savepoint or instant [default: the newest commit]
    #[arg(long, value_name = "NAME|INSTANT")]
    as_of: Option<String>,
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open_to_read().await?;
        let rows = with_spinner("exporting", table.export(&self.destination, self.as_of.as_deref())).await?;
        note!("wrote {rows} row(s) to {}", self.destination);
        Ok(())
    }
}
