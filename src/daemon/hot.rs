//! Hot reads. A table that runs here has its newest records in its pipeline. Those of another replica's table are read
//! from Kafka, so that no replica needs another's address.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use varved_cdc::{Decoder, Registry};
use varved_core::changes::ChangeBatch;
use varved_core::config::{Config, Settings};
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_ingest::Pipelines;
use varved_ingest::source::{Message, Topic};
use varved_sql::flight::UncommittedRows;
use varved_sql::query::evaluate;
use varved_table::read::Scan;
use varved_table::table::Table;
use varved_table::write::{self, TopicInfo};

/// After this long, a read goes on with the records that it has, as it would on an owner that lags.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct HotReads {
    pub pipelines: Arc<Pipelines>,
    config: Mutex<Arc<Config>>,
    registry: Option<Arc<Registry>>,
    /// The topics of other replicas' tables.
    elsewhere: Mutex<BTreeMap<String, Arc<dyn Topic>>>,
    /// The consumer reads a topic for one reader at a time. One lock for all topics also bounds the memory.
    kafka_lock: tokio::sync::Mutex<()>,
}

/// The records that follow a table's last commit, as far as they have been read.
#[derive(Default)]
struct Tail {
    origin: TopicInfo,
    records: Vec<ChangeBatch>,
}

impl HotReads {
    pub fn new(config: Arc<Config>, registry: Option<Arc<Registry>>) -> Self {
        Self {
            pipelines: Arc::default(),
            config: Mutex::new(config),
            registry,
            elsewhere: Mutex::default(),
            kafka_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn reload(&self, config: Arc<Config>) {
        *lock(&self.config) = config;
        lock(&self.elsewhere).clear();
    }

    pub fn set_elsewhere(&self, topic: &Arc<dyn Topic>, is_elsewhere: bool) {
        let mut elsewhere = lock(&self.elsewhere);
        if is_elsewhere {
            elsewhere.insert(topic.name().into(), topic.clone());
        } else {
            elsewhere.remove(topic.name());
        }
    }

    /// The table's topic, if the table is this config's and another replica runs it.
    fn topic_elsewhere(&self, settings: &Settings) -> Option<Arc<dyn Topic>> {
        lock(&self.config).table_named(&settings.name, Some(&settings.topic))?;
        lock(&self.elsewhere).get(&settings.topic).cloned()
    }

    /// Reads up to the size of one commit. It fills `tail` as it goes, so that a timeout keeps what has come.
    async fn read_tail(&self, table: &Table, topic: &dyn Topic, tail: &mut Tail) -> Result<()> {
        let state = table.refresh().await?;
        let env = table.env();
        let config = lock(&self.config).clone();
        let hash_key = config.table_for(topic.name()).and_then(|config| config.hash_key.as_ref());
        let decoder = Arc::new(
            Decoder::new(state.settings.clone(), hash_key, self.registry.clone())?
                .with_evaluator(evaluate)
                .with_table_schema(&state.schema),
        );
        let mut subscription = topic.peek(&state.source).await?;
        tail.origin = subscription.origin.clone();
        let mut bytes = 0;
        while bytes < env.memory.batch_bytes() {
            match subscription.inbox.next().await {
                Message::Records(chunk) => {
                    let parts = decoder.clone().decode_on(env.clone(), chunk).await?;
                    bytes += parts.iter().map(ChangeBatch::bytes).sum::<usize>();
                    tail.records.extend(parts);
                }
                Message::Failed(error) => return Err(error),
                Message::End | Message::Changed | Message::Interrupted | Message::Drained(_) => break,
            }
        }
        Ok(())
    }
}

#[async_trait]
impl UncommittedRows for HotReads {
    async fn scan(&self, table: &Table) -> Result<Scan> {
        let settings = table.state().settings.clone();
        let Some(topic) = self.topic_elsewhere(&settings) else { return self.pipelines.scan(table).await };
        let mut tail = Tail::default();
        // The wait for the lock counts towards the timeout, and the lock is held until the records are merged.
        let mut kafka_guard = None;
        let reading = async {
            kafka_guard = Some(self.kafka_lock.lock().await);
            self.read_tail(table, &*topic, &mut tail).await
        };
        let outcome = tokio::time::timeout(TIMEOUT, reading).await;
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::unavailable("they take too long to come"))) {
            tracing::warn!(table = settings.name, "a hot read may lack the newest records: {}", error.without_values());
        }
        if tail.records.is_empty() {
            self.pipelines.scan(table).await
        } else {
            write::preview(table, &tail.origin, tail.records).await
        }
    }
}
