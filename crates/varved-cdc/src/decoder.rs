//! The entry point of the crate: a table's decoder, which hides the format of the table's messages.

use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::config::{Secret, Settings};
use varved_core::env::Env;
use varved_core::schema::Schema;

use crate::format::debezium::Debezium;
use crate::format::{Boundary, MessageFormat, TransactionStamp};
use crate::records::Records;
use crate::registry::Registry;

/// Decodes one table's records. It serves many threads at once.
pub struct Decoder {
    settings: Arc<Settings>,
    registry: Option<Arc<Registry>>,
    format: Box<dyn MessageFormat>,
}

impl Decoder {
    pub fn new(settings: Arc<Settings>, hash_key: Option<&Secret>, registry: Option<Arc<Registry>>) -> Result<Self> {
        let format = Box::new(Debezium::new(settings.clone(), hash_key, registry.clone())?);
        Ok(Self { settings, registry, format })
    }

    /// Tells the decoder which columns and key the table already has.
    pub fn with_table_schema(mut self, schema: &Schema) -> Self {
        self.format.set_table_schema(schema);
        self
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
}
