//! The connectors' heartbeats, and the source's time that each vouches for.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use varved_cdc::{Decoder, Records, Registry};
use varved_core::Result;
use varved_core::config::Connector;
use varved_core::env::{Env, lock};
use varved_core::position::CLOCK_SLACK_MS;
use varved_table::ledger::SourceState;

use super::{Claim, QUIET_MS, latest_change_ms};
use crate::source::{Cluster, SideTopic, Topic};
use crate::status::{RunState, StatusRegistry, TableStatus};

/// Only a partition's last heartbeat matters, but the markers of Kafka's transactions take offsets too.
const LAST_RECORDS: i64 = 4;

/// The latest heartbeat of each connector.
pub struct Heartbeats {
    registry: Option<Arc<Registry>>,
    env: Arc<Env>,
    /// By the name of the topic of heartbeats.
    topics: BTreeMap<String, HeartbeatTopic>,
}

struct HeartbeatTopic {
    reader: SideTopic,
    latest_ms: Option<i64>,
}

impl Heartbeats {
    pub fn new(registry: Option<Arc<Registry>>, env: Arc<Env>) -> Self {
        Self { registry, env, topics: BTreeMap::new() }
    }

    fn topic(&mut self, name: &str) -> Result<&mut HeartbeatTopic> {
        Ok(match self.topics.entry(name.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(HeartbeatTopic {
                reader: SideTopic::new(name, self.registry.clone(), self.env.clone())?,
                latest_ms: None,
            }),
        })
    }

    /// Reads a connector's new heartbeats, and returns the time of its latest. An outage only leaves that time older.
    pub(super) async fn poll(&mut self, connector: &Connector, cluster: &dyn Cluster) -> Option<i64> {
        let HeartbeatTopic { reader, latest_ms } = self.topic(&connector.heartbeat_topic()).ok()?;
        let note =
            |decoder: &Decoder, records: &Records| *latest_ms = decoder.latest_heartbeat_ms(records).max(*latest_ms);
        if let Err(error) = reader.poll(cluster, LAST_RECORDS, note).await {
            tracing::debug!("cannot read the heartbeats of {}: {error}", connector.name);
        }
        *latest_ms
    }

    /// For a bounded run: reads a connector's heartbeats once, before any of its tables asks where its topic ends.
    pub async fn read_first(&mut self, connector: &Connector, cluster: &dyn Cluster) {
        if !self.topics.contains_key(&connector.heartbeat_topic()) {
            self.poll(connector, cluster).await;
        }
    }

    /// Reads the heartbeats that files hold, which come between the tables' records.
    pub async fn read_saved(mut self, topic: Arc<dyn Topic>) -> Result<Self> {
        let mut subscription = topic.subscribe(&SourceState::default()).await?;
        let HeartbeatTopic { reader, latest_ms } = self.topic(topic.name())?;
        let note =
            |decoder: &Decoder, records: &Records| *latest_ms = decoder.latest_heartbeat_ms(records).max(*latest_ms);
        reader.read_to_end(&mut subscription.inbox, note).await?;
        Ok(self)
    }

    pub fn extend(&mut self, other: Self) {
        self.topics.extend(other.topics);
    }

    /// At the end of a bounded run: stores how complete each table is that has read all of its topic.
    pub async fn store_completeness(&self, statuses: &StatusRegistry) -> Result<()> {
        let all = statuses.all();
        for status in all.iter().filter(|status| status.details().has_read_all) {
            let is_running = status.details().state() == RunState::Running;
            let Some(table) = status.details().table.clone().filter(|_| is_running) else { continue };
            let connector = status.details().connector.clone();
            let heartbeat_ms = connector.and_then(|connector| {
                let heartbeat_ms = self.topics.get(&connector.heartbeat_topic())?.latest_ms?;
                let is_of_connector = |other: &&Arc<TableStatus>| {
                    other.details().connector.as_ref().is_some_and(|its| its.name == connector.name)
                };
                Some(vouched_ms(heartbeat_ms, all.iter().filter(is_of_connector)))
            });
            status.details().completeness.note(heartbeat_ms.is_some(), None);
            if let Some(complete_to_ms) = heartbeat_ms.max(latest_change_ms(&table.state())) {
                status.add_claim(Claim { complete_to_ms, ..Claim::default() });
                status.meet_claims(&table).await?;
                status.store_claim(&table).await?;
            }
        }
        Ok(())
    }
}

/// The source's time that a heartbeat vouches for, once the connector's tables have read what was sent around it.
pub(super) fn vouched_ms<'a>(heartbeat_ms: i64, tables: impl Iterator<Item = &'a Arc<TableStatus>>) -> i64 {
    let last = tables.filter_map(|status| *lock(&status.metrics.last_change)).max_by_key(|change| change.sent_ms);
    let recent = last.filter(|last| last.sent_ms > heartbeat_ms.saturating_sub(QUIET_MS));
    let delay_ms = recent.map_or(0, |last| last.sent_ms.saturating_sub(last.source_ms));
    if delay_ms > CLOCK_SLACK_MS as i64 { heartbeat_ms.saturating_sub(delay_ms) } else { heartbeat_ms }
}
