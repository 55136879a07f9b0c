//! The background task that keeps a catalog in step with the tables that this process writes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use varved_core::env::{Backoff, Env, lock};
use varved_core::{Error, Result};
use varved_table::table::Table;

use super::Catalog;
use super::followed::{FollowedTable, FollowedTables};
use super::sync::CatalogSync;

/// The pause between rounds. It is short, since an idle round only looks at the tables' states in memory.
const ROUND_PAUSE: Duration = Duration::from_millis(500);
/// The end of a run starts no new try once it has been failing for this long.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_NAMED_FAILURES: usize = 10;

pub struct Follower<C: Catalog> {
    shared: Arc<Shared<C>>,
    /// The background task. The first table starts it, and dropping the follower ends it.
    task: Mutex<JoinSet<()>>,
}

struct Shared<C: Catalog> {
    env: Arc<Env>,
    tables: FollowedTables,
    sync: tokio::sync::Mutex<CatalogSync<C>>,
}

/// A table is kept in step for as long as this guard lives.
pub struct FollowGuard(Arc<FollowedTable>);

impl Drop for FollowGuard {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl<C: Catalog> Follower<C> {
    pub fn new(catalog: C, env: Arc<Env>) -> Self {
        let shared = Shared { env, tables: FollowedTables::default(), sync: CatalogSync::new(catalog).into() };
        Self { shared: Arc::new(shared), task: Mutex::default() }
    }

    /// Returns at once. Following a name again replaces the earlier table of that name.
    pub fn follow(&self, table: &Table) -> FollowGuard {
        let following = FollowGuard(self.shared.tables.insert(table));
        let mut task = lock(&self.task);
        // The task ends with the runtime that it was started on, and must then be started again.
        while task.try_join_next().is_some() {}
        if task.is_empty() {
            let shared = self.shared.clone();
            task.spawn(async move {
                let start = || futures::future::join(shared.run_rounds(), shared.tables.watch());
                shared.env.keep_running(C::TASK, start).await;
            });
        }
        following
    }

    /// Brings every table that was followed up to date, within a bounded time. This is for the end of a run.
    pub async fn finish(&self) -> Result<()> {
        let mut sync = self.shared.sync.lock().await;
        let tables = self.shared.tables.all();
        let mut backoff = Backoff::default();
        let started_at = Instant::now();
        loop {
            let mut failures = sync.last_round(&tables).await;
            if failures.is_empty() && !sync.has_synced(&tables) {
                failures = sync.last_round(&tables).await;
            }
            let may_pass = failures.iter().any(Error::is_transient);
            // A long first round may have failed only at its end, so there is always a second.
            let is_out_of_time = started_at.elapsed() >= FINISH_TIMEOUT && backoff.tries() > 0;
            if !may_pass || is_out_of_time {
                let behind = format!("the data is committed, but {} is behind until a later run", C::SERVER);
                return summarize(failures).map_err(|error| error.within(behind));
            }
            backoff.wait(&self.shared.env).await;
        }
    }
}

impl<C: Catalog> Shared<C> {
    /// Never returns.
    async fn run_rounds(&self) {
        let mut backoff = Backoff::default();
        loop {
            let round = self.sync.lock().await.round(self.tables.all()).await;
            match round {
                Ok(()) => backoff = Backoff::default(),
                Err(_) => backoff.wait(&self.env).await,
            }
            sleep(ROUND_PAUSE).await;
        }
    }
}

/// Fails with the first few failures, if there are any.
fn summarize(mut failures: Vec<Error>) -> Result<()> {
    let count = failures.len();
    if count > MAX_NAMED_FAILURES {
        failures.truncate(MAX_NAMED_FAILURES);
        failures.push(Error::input(format!("there are {count} failures in all")));
    }
    Error::all(failures)
}
