//! Comparing a table with its source database.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use varved_core::config::{Config, Secret, check_source_url};
use varved_core::env::Env;
use varved_core::schema::{arrow_schema, conform};
use varved_core::{Error, Result};
use varved_database::Source;
use varved_ingest::audit::{self, AuditProgress, Audited, NewColumns, Repair, Witnesses, find_source_table};
use varved_ingest::job::RunMode;
use varved_ingest::source::Source as _;
use varved_sql::query::evaluate;
use varved_table::read::Rows;
use varved_table::table;

use super::Table;
use crate::kafka::Kafka;

/// How [`Table::audit`] works. It needs a source, or a config that has one.
#[derive(Clone, Default)]
pub struct AuditOptions {
    source: Option<Secret>,
    source_table: Option<String>,
    config: Option<Config>,
    repair: bool,
    rows_per_second: Option<u64>,
    wait: Option<Duration>,
    settled: bool,
}

impl AuditOptions {
    /// The source database: `postgresql://…` or `mysql://…`.
    pub fn source(self, url: &str) -> Self {
        Self { source: Some(url.into()), ..self }
    }

    /// The table's name in the source, such as `public.orders`. By default it is the one that its records have named.
    pub fn source_table(self, name: impl Into<String>) -> Self {
        Self { source_table: Some(name.into()), ..self }
    }

    /// A config supplies the source, the `hash_key`, and Kafka, which shows whether the table has read all of its topic.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Writes the source's rows where the table differs.
    pub fn repair(self, repair: bool) -> Self {
        Self { repair, ..self }
    }

    /// Reads no more rows than this from the source in a second.
    pub fn rows_per_second(self, rows: u64) -> Self {
        Self { rows_per_second: Some(rows.max(1)), ..self }
    }

    /// How long the table may stand still while the audit waits for it to pass the reading.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// Says that no change is on its way, so that every difference counts at once.
    pub fn settled(self, settled: bool) -> Self {
        Self { settled, ..self }
    }
}

/// An audit that is running. Dropping it ends the audit.
pub struct Audit {
    differences: Option<Rows>,
    progress: Arc<AuditProgress>,
    task: JoinSet<Result<Audited>>,
}

impl Audit {
    /// Takes the differences: a row for each, with the key's columns, `_difference` and `_columns`. The audit waits for
    /// them to be read, or dropped. A failure only ends them early, and [`Self::finish`] returns it.
    pub fn differences(&mut self) -> Option<Rows> {
        self.differences.take()
    }

    /// Waits for the end of the audit.
    pub async fn finish(mut self) -> Result<Audited> {
        self.differences = None;
        self.task.join_next().await.ok_or_else(|| Error::internal("an audit has no task"))?.map_err(Error::internal)?
    }

    /// Gives what the audit is doing, how many of the source's rows it has read, and about how many there are.
    pub(crate) fn watcher(&self) -> impl Fn() -> (&'static str, u64, u64) + use<> {
        let progress = self.progress.clone();
        move || {
            (progress.stage(), progress.rows.load(Ordering::Relaxed), progress.estimated_rows.load(Ordering::Relaxed))
        }
    }
}

impl Table {
    /// Begins to compare the table with its source database, value by value. Both may be written meanwhile.
    pub async fn audit(&self, options: AuditOptions) -> Result<Audit> {
        let memory_bytes = options.config.as_ref().map(Config::memory_bytes);
        let mut table = self.live().await?;
        if let Some(memory_bytes) = memory_bytes {
            let env = Env::system(memory_bytes);
            table = table::Table::open_in(table.storage().clone(), env).await?;
        }
        let state = table.state();
        if options.repair {
            state.require_no_resync()?;
        }
        let configured = options.config.as_ref().and_then(|config| config.table_for(&state.settings.topic));
        let of_all_tables = options.config.as_ref().and_then(|config| config.source.clone()).unwrap_or_default();
        let url = options.source.clone().or(configured.and_then(|table| table.source.clone())).or(of_all_tables.url);
        let url = url.ok_or_else(|| Error::config("give --source URL, or a config that has `[source] url`"))?;
        check_source_url(url.expose())?;
        let source = Source::new(&url);
        let name = options.source_table.as_deref().or(configured.and_then(|table| table.source_table()));
        let kafka = connect_to_kafka(&options, &table).await;
        let cluster = kafka.as_ref().map(Kafka::cluster);
        let audit = audit::Audit {
            source_table: find_source_table(&source, &state, name, &[]).await?,
            hash_key: configured.and_then(|table| table.hash_key.clone()),
            evaluate: Some(evaluate),
            rows_per_second: options.rows_per_second.or(of_all_tables.rows_per_second),
            repair: if options.repair { Repair::Once } else { Repair::No },
            new_columns: NewColumns::default(),
            retyped_columns: Vec::new(),
            witnesses: Witnesses { cluster, status: None, is_settled: options.settled, wait: options.wait },
            progress: Arc::default(),
            table,
            source,
        };
        let columns = audit.columns().await?;
        let schema = arrow_schema(&columns);
        let (sender, mut receiver) = mpsc::channel(1);
        // A key may widen before the audit has read the rows.
        let batches =
            stream::poll_fn(move |context| receiver.poll_recv(context)).map(move |rows| conform(&rows, &schema));
        let progress = audit.progress.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let audited = audit.run(Some(&sender)).await;
            if let Some(mut kafka) = kafka {
                kafka.close().await;
            }
            audited
        });
        Ok(Audit { differences: Some(Rows::new(columns, batches.boxed())), progress, task })
    }
}

/// The config's Kafka, if the table reads from there. The audit can do without it.
async fn connect_to_kafka(options: &AuditOptions, table: &table::Table) -> Option<Kafka> {
    let is_needed = !options.settled && table.state().source.cluster_id.is_some();
    let config = options.config.clone().filter(|config| is_needed && config.kafka.is_some())?;
    let connected = Kafka::connect(Arc::new(config), table.env(), RunMode::Bounded).await;
    connected.inspect_err(|error| tracing::warn!("going on without Kafka: {error}")).ok()
}
