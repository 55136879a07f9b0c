//! Named consumers, whose positions the table keeps.

use super::Table;
use crate::{ConsumerInfo, Instant, Pull, Result};

impl Table {
    /// What changed since a consumer's position. A new name gets every row. The position stays until [`Self::acknowledge`].
    pub async fn pull_as(&self, consumer: &str, until: Option<Instant>) -> Result<Pull> {
        self.0.pull_as(consumer, until).await
    }

    /// Moves a consumer past a pull, given that pull's `since` and `until`. It fails if another has moved it meanwhile.
    pub async fn acknowledge(&self, consumer: &str, since: Instant, until: Instant) -> Result<()> {
        self.0.advance_consumer(consumer, since, until).await
    }

    /// Returns once there is a commit later than this instant. It asks ten times a second, and lists nothing.
    pub async fn wait_for_commit_after(&self, instant: Instant) -> Result<()> {
        self.0.wait_for_commit_after(instant).await
    }

    /// The named consumers.
    pub async fn consumers(&self) -> Result<Vec<ConsumerInfo>> {
        self.0.consumers().await
    }

    /// Makes a consumer's next pull start after this instant, or after the newest commit if that is earlier.
    pub async fn reset_consumer(&self, consumer: &str, to: Instant) -> Result<()> {
        self.0.reset_consumer(consumer, Some(to)).await
    }

    /// Forgets a consumer, so that the cleaner no longer waits for it.
    pub async fn delete_consumer(&self, consumer: &str) -> Result<()> {
        self.0.reset_consumer(consumer, None).await
    }
}
