//! Runs a table's pending compactions beside its commits.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::env::Backoff;
use crate::error::Error;
use crate::maintain::compact;
use crate::table::Table;

pub struct Compactor {
    table: Table,
    planned: Notify,
    finished: Notify,
}

impl Compactor {
    pub fn new(table: Table) -> Self {
        Self { table, planned: Notify::new(), finished: Notify::new() }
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

    /// It returns only with what stops the table.
    pub async fn run(self: Arc<Self>) -> Error {
        let mut backoff = Backoff::default();
        loop {
            if self.is_idle() {
                self.finished.notify_one();
                self.planned.notified().await;
                continue;
            }
            match compact::run_pending(&self.table).await {
                Ok(_) => backoff = Backoff::default(),
                Err(error) if error.is_transient() => {
                    backoff.after(&error, &self.table.state().settings.name, self.table.env()).await
                }
                Err(error) => return error.within("compaction"),
            }
        }
    }
}
