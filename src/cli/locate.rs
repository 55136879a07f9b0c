//! `varved locate` traces one row to its file, its commit and its Kafka record.

use clap::Args;

use super::TableArgument;
use super::output::Output;
use crate::{Error, Result};

const COLUMNS: &str =
    "key string, file string, commit string, topic string, partition int, offset bigint, position string";

#[derive(Args)]
pub struct Locate {
    #[command(flatten)]
    table: TableArgument,
    /// The row's key, spelled as in _hoodie_record_key: `7`, or `order_id:7,line:2`
    #[arg(allow_negative_numbers = true)]
    key: String,
    #[command(flatten)]
    output: Output,
}

impl Locate {
    pub async fn run(self) -> Result<()> {
        let found = self.table.open().await?.locate(&self.key).await?;
        let location = found
            .ok_or_else(|| Error::input(format!("{} has no row with the key {}", self.table.location, self.key)))?;
        self.output.list(COLUMNS, vec![location]).await
    }
}
