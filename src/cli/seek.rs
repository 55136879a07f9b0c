//! `varved seek` moves a table's stored Kafka offsets.

use clap::{ArgGroup, Args};

use super::TableArgument;
use super::log::note;
use crate::Result;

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
}
