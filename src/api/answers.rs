//! Answers the questions at which a table stops, when its messages cannot show what the source holds.

use varved_table::maintain::resync;
use varved_table::with_retries;
use varved_table::write::{Answer, Writer};

use super::Table;
use crate::{LargeNulls, Result, Snapshots};

impl Table {
    /// Tells a stopped table whether the Debezium snapshot at which it stopped holds every row of the source. Returns
    /// how many stored rows the snapshot lacks. They are deleted if the snapshot is whole.
    pub async fn answer_snapshot(&self, answer: Snapshots) -> Result<u64> {
        self.answer(Answer::Snapshot(answer)).await
    }

    /// Tells the table what it means, from now on, when an update has null in a column that holds a large value. The
    /// config's `large_nulls` overrides this.
    pub async fn answer_large_nulls(&self, answer: LargeNulls) -> Result<()> {
        self.answer(Answer::LargeNulls(answer)).await.map(drop)
    }

    async fn answer(&self, answer: Answer) -> Result<u64> {
        let mut writer = Writer::for_batches(&resync::reading_table(&self.live().await?).await?);
        with_retries!(writer, writer.answer(answer))
    }
}
