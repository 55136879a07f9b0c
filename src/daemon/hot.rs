//! Hot reads. A table that runs here has its newest records in its pipeline. Those of another replica's table are read
//! from Kafka, so that no replica needs another's address.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use varved_cdc::{Decoder, Registry};
use varved_core::changes::ChangeBatch;
use varved_core::config::Config;
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_ingest::Pipelines;
use varved_ingest::source::{Message, Topic};
use varved_sql::flight::Unstored;
use varved_table::read::Scan;
use varved_table::table::Table;
use varved_table::write::{self, Origin};

/// After this long, a read goes on with the records that it has, as it would on an owner that lags.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Hot {
    pub pipelines: Pipelines,
    config: Mutex<Arc<Config>>,
    registry: Option<Arc<Registry>>,
    /// The topics of other replicas' tables.
    elsewhere: Mutex<BTreeMap<String, Arc<dyn Topic>>>,
    /// The consumer reads a topic for one reader at a time. One turn for all topics also bounds the memory.
    turn: tokio::sync::Mutex<()>,
}

impl Hot {
    pub fn new(config: Arc<Config>, registry: Option<Arc<Registry>>) -> Self {
        let (pipelines, elsewhere, turn) = Default::default();
        Self { pipelines, config: Mutex::new(config), registry, elsewhere, turn }
    }

    pub fn follow(&self, config: Arc<Config>) {
        *lock(&self.config) = config;
        lock(&self.elsewhere).clear();
    }

    pub fn set_elsewhere(&self, topic: &Arc<dyn Topic>, is_elsewhere: bool) {
        let mut elsewhere = lock(&self.elsewhere);
        match is_elsewhere {
            true => elsewhere.insert(topic.name().into(), topic.clone()),
            false => elsewhere.remove(topic.name()),
        };
    }

    /// Reads what follows the table's last commit, up to the size of one commit.
    async fn read(&self, table: &Table, topic: &dyn Topic, read: &mut (Origin, Vec<ChangeBatch>)) -> Result<()> {
        let (state, env, (origin, records)) = (table.refresh().await?, table.env(), read);
        let config = lock(&self.config).clone();
        let hash_key = config.table_for(topic.name()).and_then(|config| config.hash_key.as_ref());
        let decoder =
            Arc::new(Decoder::new(state.settings.clone(), hash_key, self.registry.clone())?.knowing(&state.schema));
        let mut subscription = topic.peek(&state.source).await?;
        *origin = subscription.origin.clone();
        let mut bytes = 0;
        while bytes < env.memory.batch_bytes() {
            match subscription.inbox.next().await {
                Message::Records(chunk) => {
                    let parts = decoder.clone().decode_on(env.clone(), chunk).await?;
                    bytes += parts.iter().map(ChangeBatch::bytes).sum::<usize>();
                    records.extend(parts);
                }
                Message::Failed(error) => return Err(error),
                Message::End | Message::Changed | Message::Interrupted | Message::Drained(_) => break,
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Unstored for Hot {
    async fn scan(&self, table: &Table) -> Result<Scan> {
        let settings = table.state().settings.clone();
        let is_ours = lock(&self.config).table_named(&settings.name, Some(&settings.topic)).is_some();
        let topic = lock(&self.elsewhere).get(&settings.topic).filter(|_| is_ours).cloned();
        let Some(topic) = topic else { return self.pipelines.scan(table).await };
        let (mut read, mut turn) = (Default::default(), None);
        let reading = async {
            turn = Some(self.turn.lock().await);
            self.read(table, &*topic, &mut read).await
        };
        let outcome = tokio::time::timeout(TIMEOUT, reading).await;
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::unavailable("they take too long to come"))) {
            tracing::warn!(table = settings.name, "a hot read may lack the newest records: {}", error.without_values());
        }
        let (origin, records) = read;
        if records.is_empty() {
            self.pipelines.scan(table).await
        } else {
            write::preview(table, &origin, records).await
        }
    }
}
