//! The Debezium connector behind a topic, and the topics that it keeps beside those of its tables.

use super::TableConfig;

/// The start of the name of every connector's topic of heartbeats.
pub const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";

/// Where a topic's records come from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Connector {
    /// The connector's `topic.prefix`.
    pub name: String,
    /// The table in the source database, such as `public.orders`.
    pub source_table: String,
    /// The topic in which the connector takes requests for snapshots.
    pub signal_topic: String,
    /// The topic in which the connector reports the progress of snapshots.
    pub notification_topic: String,
}

impl Connector {
    pub fn heartbeat_topic(&self) -> String {
        format!("{HEARTBEAT_PREFIX}{}", self.name)
    }
}

impl TableConfig {
    /// The connector of one of this table's topics. Debezium names a topic `<topic.prefix>.<schema>.<table>`, so this
    /// is `None` for a topic of another form, unless the config names the connector.
    pub fn connector_of(&self, topic: &str) -> Option<Connector> {
        let name = self.connector.as_deref().or_else(|| topic.rsplitn(3, '.').nth(2))?;
        let after_name = topic.strip_prefix(name).and_then(|rest| rest.strip_prefix('.')).unwrap_or(topic);
        Some(Connector {
            name: name.into(),
            source_table: self.source_table.as_deref().unwrap_or(after_name).into(),
            signal_topic: self.signal_topic.clone().unwrap_or_else(|| format!("{name}-signal")),
            notification_topic: self.notification_topic.clone().unwrap_or_else(|| format!("{name}-notification")),
        })
    }
}
