//! Supervision: a task for each topic's table, none of which can stop another.

mod supervisor;
mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::cdc::Registry;
use crate::config::Config;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::source::{Files, Kafka, Source};
use crate::storage::Storage;

/// How long the last commits may take after a stop. Whatever they do not store is read again at the next start.
const LAST_COMMITS: Duration = Duration::from_secs(25);

/// Keeps the tables of a [`Config`] up with their topics.
///
/// ```no_run
/// # async fn example() -> varved::Result<()> {
/// let daemon = varved::Daemon::new(varved::Config::load("varved.toml")?)?;
/// daemon.run_until_caught_up().await
/// # }
/// ```
#[derive(Clone)]
pub struct Daemon(Arc<Shared>);

struct Shared {
    config: Arc<Config>,
    env: Arc<Env>,
    warehouse: Storage,
    registry: Option<Arc<Registry>>,
    stop: CancellationToken,
    /// The topic of each table's name.
    names: Mutex<BTreeMap<String, String>>,
}

impl Daemon {
    /// Checks what can be checked without the network.
    pub fn new(config: Config) -> Result<Self> {
        let (warehouse, env) = (Storage::open(&config.warehouse, &config.storage)?, Env::system(config.memory_bytes()));
        Self::on(config, warehouse, env)
    }

    /// The same in other surroundings, for tests.
    #[doc(hidden)]
    pub fn on(config: Config, warehouse: Storage, env: Arc<Env>) -> Result<Self> {
        config.kafka.iter().try_for_each(Kafka::check)?;
        let registry = config.registry.as_ref().map(Registry::new).transpose()?.map(Arc::new);
        let named = config
            .tables
            .iter()
            .filter_map(|table| table.topic.as_ref().map(|topic| (table.settings(topic).name, topic.clone())));
        let names = Mutex::new(named.collect());
        Ok(Self(Arc::new(Shared {
            config: Arc::new(config),
            env,
            warehouse,
            registry,
            stop: CancellationToken::new(),
            names,
        })))
    }

    /// Reads from Kafka until [`Self::stop`]. A table that fails says why in the log, and waits to be mended.
    pub async fn run(&self) -> Result<()> {
        let Some(kafka) = self.connect(false).await? else { return Ok(()) };
        kafka.missing().iter().for_each(|missing| tracing::warn!("waiting for a topic: {missing}"));
        self.supervise(kafka, false, Vec::new()).await
    }

    /// Commits all that the topics hold now, and finishes the compactions that are due. The error names every table
    /// that failed; the others have still been brought up to date.
    pub async fn run_until_caught_up(&self) -> Result<()> {
        let Some(kafka) = self.connect(true).await? else { return Ok(()) };
        let missing = kafka.missing();
        self.supervise(kafka, true, missing).await
    }

    /// The same from files of saved records, in the shape of `kcat -J`. They may be gzipped, and `-` is the standard input.
    pub async fn ingest(&self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Result<()> {
        let files = Files::open(self.0.config.clone(), &self.0.env, files.into_iter().map(Into::into).collect())?;
        self.supervise(files, true, Vec::new()).await
    }

    /// Makes a run commit what it has buffered, and return.
    pub fn stop(&self) {
        self.0.stop.cancel();
    }

    async fn connect(&self, is_bounded: bool) -> Result<Option<Kafka>> {
        self.0
            .stop
            .run_until_cancelled(Kafka::connect(self.0.config.clone(), &self.0.env, is_bounded))
            .await
            .transpose()
    }

    async fn supervise(&self, mut source: impl Source, is_bounded: bool, mut failures: Vec<Error>) -> Result<()> {
        let mut tables = JoinSet::new();
        while let Some(found) = self.0.stop.run_until_cancelled(source.next_topic()).await {
            match found {
                Ok(Some(topic)) => drop(tables.spawn(supervisor::keep(self.0.clone(), topic, is_bounded))),
                Ok(None) => break,
                Err(error) => failures.push(error),
            }
        }
        let too_late = async {
            self.0.stop.cancelled().await;
            tokio::time::sleep(LAST_COMMITS).await;
        };
        let mut too_late = std::pin::pin!(too_late);
        while !tables.is_empty() {
            tokio::select! {
                Some(ended) = tables.join_next() => failures.extend(ended.map_err(Error::internal).flatten().err()),
                () = &mut too_late => {
                    failures.push(Error::unavailable(format!("{} table(s) could not commit in time; the next start reads their records again", tables.len())));
                    tables.shutdown().await;
                }
            }
        }
        if is_bounded && self.0.stop.is_cancelled() {
            tracing::warn!("stopped on request, perhaps before the end");
        }
        source.close().await;
        Error::all(failures)
    }
}
