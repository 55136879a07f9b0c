//! Named consumers, whose positions the table keeps.

use varved_table::consumers;

use super::Table;
use crate::{ConsumerInfo, Instant, Pull, Result};

impl Table {
    /// What changed since a consumer's position. A new name gets every row. The position stays until [`Self::acknowledge`].
    pub async fn pull_as(&self, consumer: &str, until: Option<Instant>) -> Result<Pull> {
        consumers::pull(&self.live().await?, consumer, until).await
    }

    /// Moves a consumer past a pull, given that pull's `since` and `until`. It fails if another has moved it meanwhile.
    pub async fn acknowledge(&self, consumer: &str, since: Instant, until: Instant) -> Result<()> {
        consumers::advance(&self.live().await?, consumer, since, until).await
    }

    /// Returns once there is a commit later than this instant. It lists nothing: PostgreSQL tells it, and a store is asked ten times a second.
    pub async fn wait_for_commit_after(&self, instant: Instant) -> Result<()> {
        loop {
            let table = self.live().await?;
            match consumers::wait_for_commit_after(&table, instant).await {
                Err(_) if table.has_moved() => {}
                waited => return waited,
            }
        }
    }

    /// The named consumers.
    pub async fn consumers(&self) -> Result<Vec<ConsumerInfo>> {
        consumers::list(&self.live().await?).await
    }

    /// Makes a consumer's next pull start after this instant, or after the newest commit if that is earlier.
    pub async fn reset_consumer(&self, consumer: &str, to: Instant) -> Result<()> {
        consumers::reset(&self.live().await?, consumer, Some(to)).await
    }

    /// Forgets a consumer, so that the cleaner no longer waits for it.
    pub async fn delete_consumer(&self, consumer: &str) -> Result<()> {
        consumers::reset(&self.live().await?, consumer, None).await
    }
}
