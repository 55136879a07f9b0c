//! The entry point of the crate: a table's decoder, which hides the format of the table's messages.

use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::config::Format;
use varved_core::config::{Secret, Settings};
use varved_core::env::Env;
use varved_core::env::Metrics;
use varved_core::schema::Schema;
use varved_core::schema::retype::Evaluate;

use crate::format::SnapshotReport;
use crate::format::binlog::{Binlog, Canal, Maxwell};
use crate::format::debezium::Debezium;
use crate::format::{Boundary, MessageFormat, TransactionStamp};
use crate::records::Records;
use crate::registry::Registry;

/// Decodes one table's records. It serves many threads at once.
pub struct Decoder {
    settings: Arc<Settings>,
    registry: Option<Arc<Registry>>,
    format: Box<dyn MessageFormat>,
    metrics: Option<Arc<Metrics>>,
}

impl Decoder {
    pub fn new(settings: Arc<Settings>, hash_key: Option<&Secret>, registry: Option<Arc<Registry>>) -> Result<Self> {
        let debezium = Debezium::new(settings.clone(), hash_key, registry.clone())?;
        let format: Box<dyn MessageFormat> = match settings.format {
            Some(Format::Canal) => Box::new(Binlog::<Canal>::new(&settings, debezium)?),
            Some(Format::Maxwell) => Box::new(Binlog::<Maxwell>::new(&settings, debezium)?),
            _ => Box::new(debezium),
        };
        Ok(Self { settings, registry, format, metrics: None })
    }

    /// Tells the decoder which columns and key the table already has.
    pub fn with_table_schema(mut self, schema: &Schema) -> Self {
        self.format.set_table_schema(schema);
        self
    }

    /// A decoder for a topic that holds no table: transactions, heartbeats or notifications.
    pub fn for_side_topic(topic: &str, registry: Option<Arc<Registry>>) -> Result<Self> {
        // With `columns`, messages need no schema.
        let columns = Some("id string".into());
        let settings = Settings { topic: topic.into(), columns, format: Some(Format::Rows), ..Settings::default() };
        Self::new(Arc::new(settings), None, registry)
    }

    /// For a table that takes the columns and the key of its next snapshot. Only the types that an adopted table has from
    /// Hudi's writer are kept of the schema that is replaced.
    pub fn reloading(mut self, replaced: &Schema) -> Self {
        self.format.prepare_reload(replaced);
        self
    }

    /// Supplies what computes the expressions of `alter --using`.
    pub fn with_evaluator(mut self, evaluate: Evaluate) -> Self {
        self.format.set_evaluator(evaluate);
        self
    }

    /// Makes [`Self::decode`] note the last change of each chunk in a table's metrics.
    pub fn reporting_to(self, metrics: Arc<Metrics>) -> Self {
        Self { metrics: Some(metrics), ..self }
    }

    pub fn has_registry(&self) -> bool {
        self.registry.is_some()
    }

    /// Fetches the schemas that the records name, waiting out any outage of the registry.
    pub async fn fetch_schemas(&self, env: &Env, records: &Records) {
        if let Some(registry) = &self.registry {
            registry.fetch_for(env, &self.settings.topic, records).await;
        }
    }

    /// Gives one batch for each run of records with the same schemas. Call [`Self::fetch_schemas`] first.
    pub fn decode(&self, records: &Records) -> Result<Vec<ChangeBatch>> {
        if let Some(metrics) = &self.metrics
            && let Some(change) = self.format.last_change(records)
        {
            metrics.note_change(change);
        }
        self.format.decode(records)
    }

    /// Fetches the records' schemas, and then decodes the records on a worker thread.
    pub async fn decode_on(self: Arc<Self>, env: Arc<Env>, records: Records) -> Result<Vec<ChangeBatch>> {
        self.fetch_schemas(&env, &records).await;
        env.cpu.run(move || self.decode(&records)).await
    }

    /// Whether the records' topic holds no table, but transactions, heartbeats, messages or schema changes.
    /// `None` if no record shows which.
    pub fn is_side_topic(&self, records: &Records) -> Option<bool> {
        self.format.is_side_topic(records)
    }

    /// Gives each record's place in its source transaction. `changes` are the same records, decoded.
    pub fn stamps(&self, records: &Records, changes: &[ChangeBatch]) -> Vec<TransactionStamp> {
        self.format.stamps(records, changes)
    }

    /// Reads the records of a transaction topic. An error says what is wrong with which record.
    pub fn boundaries(&self, records: &Records) -> Vec<Result<Boundary, String>> {
        self.format.boundaries(records)
    }

    /// The time of the latest of these heartbeats, by the connector's clock.
    pub fn latest_heartbeat_ms(&self, records: &Records) -> Option<i64> {
        self.format.latest_heartbeat_ms(records)
    }

    /// What the records of a topic of notifications say of snapshots.
    pub fn snapshot_reports(&self, records: &Records) -> Vec<SnapshotReport> {
        self.format.snapshot_reports(records)
    }
}
