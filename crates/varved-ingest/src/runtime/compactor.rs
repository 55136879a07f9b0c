//! Runs a table's pending compactions beside its commits.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use varved_core::env::Backoff;
use varved_core::{Error, Instant, Result};
use varved_table::maintain::compact;
use varved_table::table::Table;
use varved_table::table::state::Plan;

pub(super) struct Compactor {
    table: Table,
    planned: Notify,
    finished: Notify,
}

impl Compactor {
    pub fn new(table: Table) -> Self {
        Self { table, planned: Notify::new(), finished: Notify::new() }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn is_idle(&self) -> bool {
        let state = self.table.state();
        state.plans.is_empty() || state.settings.compact_after_commits == Some(0)
    }

    pub fn wake(&self) {
        self.planned.notify_one();
    }

    pub async fn until_idle(&self) {
        while !self.is_idle() {
            self.wake();
            self.finished.notified().await;
        }
    }

    /// Returns only with an error that stops the table. Plans have no file group in common, so they run side by side.
    pub async fn run(self: Arc<Self>) -> Error {
        let mut running = FuturesUnordered::new();
        let mut started = BTreeSet::new();
        loop {
            if self.is_idle() {
                self.finished.notify_one();
                // Where compaction is off, it may be Spark that executes the plans.
                if let Err(error) = compact::accept_spark_results(&self.table).await {
                    tracing::warn!(
                        table = self.table.state().settings.name,
                        "cannot take Spark's compaction yet: {}",
                        error.without_values()
                    );
                }
            } else {
                for plan in self.table.state().plans.values() {
                    if started.insert(plan.instant) {
                        running.push(self.execute(plan.clone()));
                    }
                }
            }
            tokio::select! {
                biased;
                Some(done) = running.next() => match done {
                    Ok(instant) => _ = started.remove(&instant),
                    Err(error) => return error.within("compaction"),
                },
                () = self.planned.notified() => {}
            }
        }
    }

    async fn execute(&self, plan: Arc<Plan>) -> Result<Instant> {
        let mut backoff = Backoff::default();
        loop {
            match compact::execute_anywhere(&self.table, &plan).await {
                Err(error) if error.is_transient() && !self.table.has_moved() => {
                    backoff.after(&error, &self.table.state().settings.name, self.table.env()).await
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    self.table.storage().metrics().compactions.inc();
                    return Ok(plan.instant);
                }
            }
        }
    }
}
