//! Polling a topic in which a connector talks of itself, such as its heartbeats.

use std::sync::Arc;
use std::time::Duration;

use varved_cdc::{Decoder, Records, Registry};
use varved_core::env::Env;
use varved_core::{Error, ErrorKind, Result};
use varved_table::ledger::{Offsets, SourceState};

use super::{Cluster, Inbox, Message};

/// A poll waits no longer for Kafka or for the schema registry.
const POLL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct SideTopic {
    name: String,
    decoder: Decoder,
    env: Arc<Env>,
    read_to: Offsets,
}

impl SideTopic {
    pub fn new(name: &str, registry: Option<Arc<Registry>>, env: Arc<Env>) -> Result<Self> {
        Ok(Self { name: name.into(), decoder: Decoder::for_side_topic(name, registry)?, env, read_to: Offsets::new() })
    }

    /// Visits the records that have come since the last poll, but only the last `most` of each partition. A topic that
    /// is missing, or that may not be read, has none. After an error, the next poll visits the same records again.
    pub async fn poll(
        &mut self,
        cluster: &dyn Cluster,
        most: i64,
        visit: impl FnMut(&Decoder, &Records),
    ) -> Result<()> {
        let polled = tokio::time::timeout(POLL_TIMEOUT, self.read_new(cluster, most, visit)).await;
        match polled.unwrap_or_else(|_| Err(Error::unavailable(format!("reading {} takes too long", self.name)))) {
            Err(error) if error.kind() == ErrorKind::Input => Ok(()),
            polled => polled,
        }
    }

    async fn read_new(
        &mut self,
        cluster: &dyn Cluster,
        most: i64,
        visit: impl FnMut(&Decoder, &Records),
    ) -> Result<()> {
        let mut starts = Offsets::new();
        let mut ends = Offsets::new();
        for (partition, extent) in cluster.extent(&self.name).await? {
            let read_to = self.read_to.get(&partition).copied().filter(|&offset| offset <= extent.end);
            starts.insert(partition, extent.start.max(extent.end.saturating_sub(most)).max(read_to.unwrap_or(0)));
            ends.insert(partition, extent.end);
        }
        if starts != ends {
            let from = SourceState { offsets: starts, ..SourceState::default() };
            let mut subscription = cluster.topic(&self.name).peek(&from).await?;
            self.read_to_end(&mut subscription.inbox, visit).await?;
            ends = subscription.origin.ends;
        }
        self.read_to = ends;
        Ok(())
    }

    /// Visits the records of a subscription that has an end.
    pub async fn read_to_end(&self, inbox: &mut Inbox, mut visit: impl FnMut(&Decoder, &Records)) -> Result<()> {
        loop {
            match inbox.next().await {
                Message::Records(records) => {
                    self.decoder.fetch_schemas(&self.env, &records).await;
                    visit(&self.decoder, &records);
                }
                Message::Drained(_) => {}
                Message::End => return Ok(()),
                Message::Failed(error) => return Err(error),
                Message::Changed | Message::Interrupted => {
                    return Err(Error::conflict(format!("the reading of {} was cut short", self.name)));
                }
            }
        }
    }
}
