//! `varved erase` removes rows from every file of a table, history included.

use std::path::PathBuf;

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::{Config, Result};

#[derive(Args)]
pub struct Erase {
    #[command(flatten)]
    table: TableArgument,
    /// The keys of the rows to erase, spelled as in _hoodie_record_key: `7`, or `order_id:7,line:2`
    #[arg(long, required = true, num_args = 1.., allow_negative_numbers = true)]
    key: Vec<String>,
    /// Take the `hash_key` and the schema registry from this config. A hashed key and Avro dead letters need them
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Say what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Erase {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        let config = self.config.map(Config::load).transpose()?;
        let erased = if self.dry_run {
            with_spinner("searching", table.plan_erasure(&self.key, config.as_ref())).await?
        } else {
            with_spinner("erasing", table.erase(&self.key, config.as_ref())).await?
        };
        let verb = if self.dry_run { "would erase" } else { "erased" };
        let history = if erased.ends_history {
            "that ends the history, so earlier pulls must start again from `earliest`"
        } else {
            "no file mentions the key(s), so the history stays"
        };
        note!("{verb} {} live row(s); {history}", erased.rows);
        for name in &erased.derived_tables {
            note!("{verb} the past of the derived table {name}, which may have copied them");
        }
        Ok(())
    }
}
