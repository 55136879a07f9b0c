//! `varved seek` moves a table's stored Kafka offsets.

use std::sync::Arc;

use clap::{ArgGroup, Args};
use varved_ingest::job::RunMode;
use varved_ingest::source::Source;

use super::TableArgument;
use super::log::note;
use crate::Result;
use crate::Table;
use crate::kafka::Kafka;

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct Seek {
    #[command(flatten)]
    table: TableArgument,
    /// The next offset to read in a partition, such as 0:1500. Repeat the flag for other partitions
    #[arg(long, group = "target", value_name = "PARTITION:OFFSET", value_delimiter = ',', value_parser = partition_and_offset)]
    to: Vec<(i32, i64)>,
    /// Read again from the oldest record that the topic has, even if it is a new topic under the old name
    #[arg(long, group = "target")]
    earliest: bool,
    /// Give up every record that the topic has now, and go on with the next. Without --config, Kafka's timestamps decide
    #[arg(long, group = "target")]
    latest: bool,
}

fn partition_and_offset(text: &str) -> Result<(i32, i64), &'static str> {
    let parsed = text
        .split_once([':', '='])
        .and_then(|(partition, offset)| Some((partition.parse().ok()?, offset.parse().ok()?)));
    parsed.ok_or("give a partition and an offset, such as 0:1500")
}

impl Seek {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        let before = table.offsets().await?;
        if self.latest {
            return self.skip_to_end(&table).await;
        }
        let target =
            if self.earliest { crate::Seek::Earliest } else { crate::Seek::To(self.to.iter().copied().collect()) };
        table.seek(&target).await?;
        if self.earliest {
            note!("the table goes on from the oldest record; its offsets by partition were {before:?}");
        }
        for (partition, offset) in self.to {
            note!("partition {partition} goes on from offset {offset}, not {}", before.get(&partition).unwrap_or(&0));
        }
        Ok(())
    }

    async fn skip_to_end(&self, table: &Table) -> Result<()> {
        let mut ends = None;
        if let Some(config) = self.table.config()?.filter(|config| config.kafka.is_some()) {
            let inner = table.inner();
            let mut kafka = Kafka::connect(Arc::new(config), inner.env(), RunMode::Bounded).await?;
            let found = kafka.ends_of(&inner.state().settings.topic).await;
            kafka.close().await;
            ends = Some(found?);
        }
        table.seek(&crate::Seek::Latest).await?;
        match ends {
            Some(ends) => {
                table.seek(&crate::Seek::To(ends.clone())).await?;
                note!("the table goes on from the topic's end, which by partition is {ends:?}");
            }
            None => note!("the table goes on from the first record that Kafka gets after this"),
        }
        Ok(())
    }
}
