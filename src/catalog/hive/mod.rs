//! Keeps a Hive metastore in step with the tables.
//!
//! Nothing is queued. One task compares what each table is with what it last registered, and mends the difference over
//! one connection. So no commit waits for the metastore, and an outage of any length is caught up in one pass.

mod client;
mod connection;
mod entry;
mod followed;
mod keeper;
mod partitions;
mod place;
mod plan;
mod sync;
mod types;
mod values;
mod wire;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use varved_core::config::HiveConfig;
use varved_core::env::{Backoff, Env, lock};
use varved_core::{Error, Result};
use varved_table::table::Table;

use client::Client;
use followed::{Followed, Slot};
use keeper::CatalogSync;

/// Between looks at the tables' states, which are in memory.
const ROUND_PAUSE: Duration = Duration::from_millis(500);
/// The end of a run starts no new try once it has been failing for this long.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_NAMED_FAILURES: usize = 10;

pub struct Hive {
    config: HiveConfig,
    shared: Arc<Shared>,
    /// Started by the first table, and ended with this.
    task: Mutex<JoinSet<()>>,
}

struct Shared {
    env: Arc<Env>,
    followed: Followed,
    keeper: tokio::sync::Mutex<CatalogSync>,
}

/// The table is kept in step for as long as this lives.
pub struct Following(Arc<Slot>);

impl Drop for Following {
    fn drop(&mut self) {
        self.0.let_go();
    }
}

impl Hive {
    /// Touches no network.
    pub fn new(config: &HiveConfig, env: Arc<Env>) -> Result<Self> {
        let keeper = CatalogSync::new(Client::new(config)?).into();
        let shared = Arc::new(Shared { env, followed: Followed::default(), keeper });
        Ok(Self { config: config.clone(), shared, task: Mutex::default() })
    }

    /// Returns at once. Following a name again takes the place of the earlier table.
    pub fn follow(&self, table: &Table) -> Following {
        let following = Following(self.shared.followed.insert(table));
        let mut task = lock(&self.task);
        // It ends with the runtime that it was started on.
        while task.try_join_next().is_some() {}
        if task.is_empty() {
            let shared = self.shared.clone();
            task.spawn(async move {
                let sync = || futures::future::join(shared.keep(), shared.followed.watch());
                shared.env.keep_running("hive", sync).await;
            });
        }
        following
    }

    /// At the end of a run: brings every table that was followed up to date, within a bounded time.
    pub async fn finish(&self) -> Result<()> {
        let (mut keeper, slots) = (self.shared.keeper.lock().await, self.shared.followed.all());
        let (mut backoff, mut failing_since) = (Backoff::default(), None);
        loop {
            let began = Instant::now();
            let mut failures = keeper.last_round(&slots).await;
            if failures.is_empty() && !keeper.has_synced(&slots) {
                failures = keeper.last_round(&slots).await;
            }
            let may_pass = failures.iter().any(Error::is_transient);
            let is_out_of_time = failing_since.get_or_insert(began).elapsed() >= FINISH_TIMEOUT;
            // A long first round may have failed only at its end, so there is always a second.
            if !may_pass || (is_out_of_time && backoff.tries() > 0) {
                let count = failures.len();
                if count > MAX_NAMED_FAILURES {
                    failures.truncate(MAX_NAMED_FAILURES);
                    failures.push(Error::input(format!("there are {count} failures in all")));
                }
                let behind = "the data is committed, but the Hive metastore is behind until a later run";
                return Error::all(failures).map_err(|error| error.within(behind));
            }
            backoff.wait(&self.shared.env).await;
        }
    }

    /// For `validate`: a line that says what was checked.
    pub async fn check(&self) -> Result<String> {
        let mut client = Client::new(&self.config)?;
        let verb = if client.has_database().await? { "has" } else { "will be given" };
        let (address, database) = (client.address(), client.database());
        Ok(format!("the Hive metastore at thrift://{address} answers, and {verb} the database {database}"))
    }
}

impl Shared {
    async fn keep(&self) {
        let mut backoff = Backoff::default();
        loop {
            let round = self.keeper.lock().await.round(self.followed.all()).await;
            match round {
                Ok(()) => backoff = Backoff::default(),
                Err(_) => backoff.wait(&self.env).await,
            }
            sleep(ROUND_PAUSE).await;
        }
    }
}
