//! Supervision: a task for each table, none of which can stop another.

mod derived;
mod group;
mod hot;
mod http;
mod jobs;
mod lag;
mod reload;
mod remedy;
mod replica;
mod service;
mod statuses;
mod stopped;
mod supervisor;
mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use varved_cdc::Registry;
use varved_core::config::{Config, HttpConfig};
use varved_core::env::{Env, lock};
use varved_core::{Error, Result};
use varved_ingest::source::{Files, Source};
use varved_sql::derive::Derived;
use varved_sql::flight;
use varved_sql::query::Engine;
use varved_table::ledger::Database;
use varved_table::storage::Storage;

use crate::catalog::hive::Hive;
use crate::kafka::Kafka;
use hot::Hot;
use jobs::{JobId, Jobs};
use statuses::StatusRegistry;

/// How long a stop waits for the metastore to hear of the last commits. The next start tells it in any case.
const LAST_SYNC: Duration = Duration::from_secs(3);

/// Keeps the tables of a [`Config`] up with their topics.
///
/// ```no_run
/// # async fn example() -> varved::Result<()> {
/// let daemon = varved::Daemon::new(varved::Config::load("varved.toml")?)?;
/// daemon.run_until_caught_up().await
/// # }
/// ```
#[derive(Clone)]
pub struct Daemon(Arc<Reloadable>);

struct Reloadable {
    current: watch::Sender<Arc<Shared>>,
    /// Makes reloads take turns.
    reloading: tokio::sync::Mutex<()>,
}

/// What the tables' tasks share. A reload makes another, which differs only in `config`, `derived` and perhaps `engine`.
#[derive(Clone)]
struct Shared {
    config: Arc<Config>,
    /// Each after those that it reads.
    derived: Vec<Derived>,
    /// If anything here runs queries.
    engine: Option<Arc<Engine>>,
    env: Arc<Env>,
    warehouse: Storage,
    /// A connection stays with the threads that made it, so queries have their own.
    for_queries: Storage,
    registry: Option<Arc<Registry>>,
    hive: Option<Arc<Hive>>,
    /// If Flight may ask for records that are not committed yet.
    hot: Option<Arc<Hot>>,
    statuses: Arc<StatusRegistry>,
    stop: CancellationToken,
    /// The topic of each table's name.
    names: Arc<Mutex<BTreeMap<String, String>>>,
}

impl Shared {
    fn derived_jobs(&self) -> impl Iterator<Item = JobId> {
        self.derived.iter().map(|table| JobId::Derived(table.settings.name.clone()))
    }

    fn with_config(&self, config: impl Into<Arc<Config>>) -> Result<Self> {
        let config = config.into();
        let (derived, mut engine) = (Derived::all_in(&config)?, self.engine.clone());
        if engine.is_none() && (config.flight.is_some() || !derived.is_empty()) {
            let (storage, memory_bytes) = (self.for_queries.clone(), self.env.memory.query_bytes());
            engine = Some(Engine::new(storage, self.env.for_queries(), memory_bytes, true)?);
        }
        Ok(Self { config, derived, engine, ..self.clone() })
    }

    /// A topic that the config names has its table's name before any that a pattern matches.
    fn claim_names(&self) {
        let mut names = lock(&self.names);
        names.retain(|name, topic| self.config.table_named(name, Some(topic)).is_some());
        names.extend(self.config.tables.iter().filter_map(|table| table.fixed_name().zip(table.topic.clone())));
    }
}

impl Daemon {
    /// Checks what can be checked without the network.
    pub fn new(config: Config) -> Result<Self> {
        let (warehouse, env) = (Storage::open(&config.warehouse, &config.storage)?, Env::system(config.memory_bytes()));
        let for_queries = Storage::open(&config.warehouse, &config.storage)?;
        Self::with(config, [warehouse, for_queries], env)
    }

    /// The same in other surroundings, for tests.
    #[doc(hidden)]
    pub fn on(config: Config, warehouse: Storage, env: Arc<Env>) -> Result<Self> {
        Self::with(config, [warehouse.clone(), warehouse], env)
    }

    fn with(config: Config, [warehouse, for_queries]: [Storage; 2], env: Arc<Env>) -> Result<Self> {
        config.kafka.iter().try_for_each(Kafka::check)?;
        config.http.iter().try_for_each(HttpConfig::check)?;
        config.flight.iter().try_for_each(|flight| flight::builder(flight).map(drop))?;
        if let Some(url) = config.ledger.as_ref().map(|ledger| ledger.url.expose()) {
            env.ledger_url.get_or_init(|| url.into());
            Database::at(url, &env).map_err(|error| error.within("`ledger.url`"))?;
        }
        config.spark.iter().for_each(|spark| _ = env.spark.set(spark.launcher()));
        let registry = config.registry.as_ref().map(Registry::new).transpose()?.map(Arc::new);
        let hive = config.hive.as_ref().map(|hive| Hive::new(hive, env.clone())).transpose()?.map(Arc::new);
        let config = Arc::new(config);
        let hot = config.flight.as_ref().map(|_| Arc::new(Hot::new(config.clone(), registry.clone())));
        let (derived, engine, statuses, stop, names) = Default::default();
        let shared =
            Shared { config, derived, engine, env, warehouse, for_queries, registry, hive, hot, statuses, stop, names };
        let shared = shared.with_config(shared.config.clone())?;
        shared.claim_names();
        shared.statuses.follow(&shared.config);
        Ok(Self(Arc::new(Reloadable { current: watch::Sender::new(Arc::new(shared)), reloading: Default::default() })))
    }

    fn shared(&self) -> Arc<Shared> {
        self.0.current.borrow().clone()
    }

    /// Reads from Kafka, keeps the derived tables, and serves HTTP and Flight, until [`Self::stop`].
    ///
    /// A table that fails says why, in the log and on the status page, and waits to be mended. With `kafka.replicas`, it
    /// keeps only its share of the tables, and serves all.
    pub async fn run(&self) -> Result<()> {
        let daemon = self.shared();
        *lock(&daemon.statuses.kafka_trouble) = Some("it is starting".into());
        stopped::recall_all(&daemon).await;
        // The servers end with this call, however it ends.
        let (_http, serving) = (self.serve_http().await?, daemon.stop.child_token());
        let _serving = serving.drop_guard_ref();
        self.check_derived().await?;
        if let (Some(flight), Some(engine), Some(hot)) = (&daemon.config.flight, &daemon.engine, &daemon.hot) {
            flight::serve(&daemon.config, flight, engine, hot.clone(), serving.clone())?;
        }
        let served = service::run(self.0.current.subscribe()).await;
        if let Some(hive) = &daemon.hive
            && let Ok(Err(error)) = tokio::time::timeout(LAST_SYNC, hive.finish()).await
        {
            tracing::warn!("{}", error.without_values());
        }
        served.map_err(|error| error.without_values())
    }

    /// Commits all that the topics hold now, and finishes the compactions that are due. The error names every table
    /// that failed; the others have still been brought up to date. It takes every table, whatever replicas there are.
    pub async fn run_until_caught_up(&self) -> Result<()> {
        let (daemon, _http) = (self.shared(), self.serve_http_if_free().await);
        self.check_derived().await?;
        let connect = daemon.stop.run_until_cancelled(Kafka::connect(daemon.config.clone(), &daemon.env, true));
        let kafka = if daemon.config.has_topics() { connect.await.transpose()? } else { None };
        let Some(kafka) = kafka else { return self.derive_after(Ok(())).await };
        let missing = kafka.missing();
        self.derive_after(self.read_to_end(kafka, missing).await).await
    }

    /// The same from files of saved records, in the shape of `kcat -J`. They may be gzipped, and `-` is the standard input.
    pub async fn ingest(&self, files: impl IntoIterator<Item = impl Into<PathBuf>>) -> Result<()> {
        let (daemon, _http) = (self.shared(), self.serve_http_if_free().await);
        self.check_derived().await?;
        let files = Files::open(daemon.config.clone(), &daemon.env, files.into_iter().map(Into::into).collect())?;
        self.derive_after(self.read_to_end(files, Vec::new()).await).await
    }

    /// Makes a run commit what it has buffered, and return. One that was to read to an end then returns an error.
    pub fn stop(&self) {
        self.shared().stop.cancel();
    }

    async fn serve_http(&self) -> Result<JoinSet<()>> {
        let daemon = self.shared();
        match &daemon.config.http {
            Some(config) => http::serve(daemon.clone(), config).await,
            None => Ok(JoinSet::new()),
        }
    }

    /// A run that ends may be beside a daemon of the same config, which has the port.
    async fn serve_http_if_free(&self) -> Option<JoinSet<()>> {
        self.serve_http().await.inspect_err(|error| tracing::warn!("going on without a status page: {error}")).ok()
    }

    async fn check_derived(&self) -> Result<()> {
        let daemon = self.shared();
        let Some(engine) = &daemon.engine else { return Ok(()) };
        daemon.stop.run_until_cancelled(derived::check(&daemon, engine)).await.unwrap_or(Ok(()))
    }

    /// Brings the derived tables up to date, once the others are, and then the metastore.
    async fn derive_after(&self, ingested: Result<()>) -> Result<()> {
        let daemon = self.shared();
        let mut failures: Vec<Error> = ingested.err().into_iter().collect();
        let running = daemon.derived.iter().filter(|table| !daemon.config.is_paused(&table.config));
        for (engine, table) in daemon.engine.iter().cycle().zip(running) {
            let kept = derived::keep(daemon.clone(), engine.clone(), table.clone(), true, daemon.stop.clone());
            failures.extend(kept.await.err());
        }
        if daemon.stop.is_cancelled() {
            failures.push(Error::unavailable(
                "stopped on request before the end; what was read is committed, and the same command goes on from there",
            ));
        }
        if let Some(hive) = &daemon.hive {
            failures.extend(hive.finish().await.err());
        }
        // The error of a run that is left to itself ends up in a log.
        Error::all(failures).map_err(|error| error.without_values())
    }

    /// Runs the unit of every topic that a bounded source finds.
    async fn read_to_end(&self, mut source: impl Source, mut failures: Vec<Error>) -> Result<()> {
        let daemon = self.shared();
        let mut jobs = Jobs::new(daemon.clone(), true);
        while let Some(found) = daemon.stop.run_until_cancelled(source.next_topic()).await {
            match found {
                Ok(Some(topic)) => {
                    let Some(job) = JobId::reading(&daemon.config, topic.name()) else { continue };
                    jobs.add(&job, Some(topic));
                    jobs.start(&job);
                }
                Ok(None) => break,
                Err(error) => failures.push(error),
            }
        }
        failures.extend(jobs.finish().await);
        source.close().await;
        Error::all(failures)
    }
}
