//! `varved erase`

use std::path::PathBuf;

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::during;
use crate::{Config, Result};

#[derive(Args)]
pub struct Erase {
    #[command(flatten)]
    table: TableArgument,
    /// The keys, as in _hoodie_record_key: `7`, or `order_id:7,line:2`
    #[arg(long, required = true, num_args = 1.., allow_negative_numbers = true)]
    key: Vec<String>,
    /// A config with the `hash_key`, if the key is hashed, and the registry, if dead letters are in Avro
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Say what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Erase {
    pub async fn run(self) -> Result<()> {
        let (table, config) = (self.table.open().await?, self.config.map(Config::load).transpose()?);
        let (erased, verb) = match self.dry_run {
            true => (during("searching", table.plan_erasure(&self.key, config.as_ref())).await?, "would erase"),
            false => (during("erasing", table.erase(&self.key, config.as_ref())).await?, "erased"),
        };
        let history = match erased.ends_history {
            true => "that ends the history, so earlier pulls must start again from `earliest`",
            false => "no file mentions the key(s), so the history stays",
        };
        note!("{verb} {} live row(s); {history}", erased.rows);
        for name in &erased.derived_tables {
            note!("{verb} the past of the derived table {name}, which may have copied them");
        }
        Ok(())
    }
}
