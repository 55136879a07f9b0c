//! An open table with the tasks that run beside its commits. Every kind of job runs its tables this way.

mod cleaner;
mod committer;
mod compactor;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::task::JoinSet;
use varved_core::config::Settings;
use varved_core::env::Env;
use varved_core::{Error, Result};
use varved_table::recovery::{self, RollBack};
use varved_table::storage::Storage;
use varved_table::table::Table;
use varved_table::write::Writer;
use varved_table::write::history;

pub use committer::{Backlog, Committer};
pub(crate) use committer::{Batch, outage_message};
use compactor::Compactor;

/// A recovered table, its compactor and its cleaner. Dropping it aborts both tasks.
pub struct TableRuntime {
    table: Table,
    /// The table's compactor, and then that of its history table if it has one.
    compactors: Vec<Arc<Compactor>>,
    /// Each task ends only with an error that stops the table.
    compacting: JoinSet<Error>,
    cleaning: JoinSet<Error>,
}

impl TableRuntime {
    /// Opens or creates a table, and rolls back whatever earlier writers left unfinished.
    ///
    /// `on_open` is called before recovery, so that the caller can show and watch a table whose recovery fails. No task
    /// runs yet, because the table may still prove to be stopped.
    pub async fn open(
        storage: Storage,
        env: Arc<Env>,
        settings: &Settings,
        on_open: impl FnOnce(&Table),
    ) -> Result<Self> {
        let table = Table::open_or_create(storage, env, settings).await?;
        on_open(&table);
        Self::recovered(table).await
    }

    /// As [`Self::open`], for a table that is open already.
    pub(crate) async fn recovered(table: Table) -> Result<Self> {
        recovery::recover(&table, RollBack::All).await?;
        let mut compactors = vec![Arc::new(Compactor::new(table.clone()))];
        // A history that is no longer kept must still be cleaned, or the ledger that it shares would never be pruned.
        if table.state().settings.history || history::find(&table).await?.is_some() {
            let history = table.history().await?;
            recovery::recover(&history, RollBack::All).await?;
            compactors.push(Arc::new(Compactor::new(history)));
        }
        Ok(Self { table, compactors, compacting: JoinSet::new(), cleaning: JoinSet::new() })
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The table, and then its history table if it has one.
    pub fn tables(&self) -> Vec<Table> {
        self.compactors.iter().map(|compactor| compactor.table().clone()).collect()
    }

    /// Starts the compactor, and returns the committer that plans its work.
    pub fn start_committer(&mut self, writer: Writer) -> Committer {
        for compactor in &self.compactors {
            self.compacting.spawn(compactor.clone().run());
        }
        Committer::new(writer, self.compactors.clone())
    }

    pub fn start_cleaner(&mut self) {
        for table in self.tables() {
            self.cleaning.spawn(async move { match cleaner::run(&table).await {} });
        }
    }

    /// Ends the periodic cleaning with one last round, for a table that has read all its records.
    pub async fn finish_cleaning(&mut self) {
        self.cleaning.shutdown().await;
        for table in self.tables() {
            cleaner::round(&table).await;
        }
    }

    /// Waits until the compactor or the cleaner dies. Nothing is lost if the call is dropped.
    pub async fn failure(&mut self) -> Error {
        poll_fn(|context| self.poll_failure(context)).await
    }

    /// Waits for the first [`Self::failure`] of any of these tables.
    pub(crate) async fn first_failure(runtimes: &mut [Self]) -> Error {
        poll_fn(|context| {
            let mut polls = runtimes.iter_mut().map(|runtime| runtime.poll_failure(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }

    fn poll_failure(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        for task in [&mut self.compacting, &mut self.cleaning] {
            if let Poll::Ready(Some(ended)) = task.poll_join_next(context) {
                return Poll::Ready(ended.unwrap_or_else(Error::internal));
            }
        }
        Poll::Pending
    }
}
