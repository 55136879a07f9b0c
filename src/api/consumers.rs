//! Named consumers, whose positions the table keeps.

use varved_table::consumers;

use super::Table;
use crate::{ConsumerInfo, Instant, Pull, Result};

impl Table {
    /// Returns what changed since the stored position of a named consumer. A new name gets every row.
    ///
    /// The position does not move until [`Self::acknowledge`] is called, so a job that crashes gets the changes again.
    pub async fn pull_as(&self, consumer: &str, until: Option<Instant>) -> Result<Pull> {
        consumers::pull(&self.live().await?, consumer, until).await
    }

    /// Advances a consumer past a pull, given that pull's `since` and `until`. Fails if another caller has moved the
    /// consumer meanwhile.
    pub async fn acknowledge(&self, consumer: &str, since: Instant, until: Instant) -> Result<()> {
        consumers::advance(&self.live().await?, consumer, since, until).await
    }

    /// Advances a consumer to where a pull of its ended, wherever it stands. Fails if that would move it back.
    pub async fn acknowledge_until(&self, consumer: &str, until: Instant) -> Result<()> {
        consumers::acknowledge(&self.live().await?, consumer, until).await
    }

    /// Waits until the table has a commit later than this instant. This lists no files: a ledger in PostgreSQL sends a
    /// notification, and one in the table's storage is polled ten times a second.
    pub async fn wait_for_commit_after(&self, instant: Instant) -> Result<()> {
        loop {
            let table = self.live().await?;
            match consumers::wait_for_commit_after(&table, instant).await {
                Err(_) if table.has_moved() => {}
                waited => return waited,
            }
        }
    }

    /// Lists the named consumers and their positions.
    pub async fn consumers(&self) -> Result<Vec<ConsumerInfo>> {
        consumers::list(&self.live().await?).await
    }

    /// Makes a consumer's next pull start after this instant, or after the newest commit if that is earlier.
    pub async fn reset_consumer(&self, consumer: &str, to: Instant) -> Result<()> {
        consumers::reset(&self.live().await?, consumer, Some(to)).await
    }

    /// Deletes a consumer, so that cleaning no longer keeps history for it.
    pub async fn delete_consumer(&self, consumer: &str) -> Result<()> {
        consumers::reset(&self.live().await?, consumer, None).await
    }
}
