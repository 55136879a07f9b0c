//! Answering what a table asks when its messages cannot show what the source holds.

use varved_table::write::{Answer, Writer};

use super::Table;
use crate::{LargeNulls, Result, Snapshots};

impl Table {
    /// Says whether the snapshot at which the table stopped holds every row. Returns how many stored rows it lacks,
    /// which are deleted if it does.
    pub async fn answer_snapshot(&self, answer: Snapshots) -> Result<u64> {
        self.answer(Answer::Snapshot(answer)).await
    }

    /// Says what a null over a large value means from now on, unless the config's `large_nulls` does.
    pub async fn answer_large_nulls(&self, answer: LargeNulls) -> Result<()> {
        self.answer(Answer::LargeNulls(answer)).await.map(drop)
    }

    async fn answer(&self, answer: Answer) -> Result<u64> {
        let mut writer = Writer::for_batches(&self.live().await?);
        loop {
            let result = writer.answer(answer).await;
            if let Some(result) = writer.finish_or_retry(result).await {
                return result;
            }
        }
    }
}
