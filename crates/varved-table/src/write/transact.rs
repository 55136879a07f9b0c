//! A writer's dealings with the ledger: its turn, its instant, and what follows a failure.
//!
//! Work that ends in a commit has this shape:
//!
//! ```text
//! loop {
//!     let result = work(&mut writer).await;     // settle, begin, write files, decide
//!     if let Some(result) = writer.conclude(result).await { return result }
//! }
//! ```

use std::sync::Arc;

use varved_core::schema::Schema;
use varved_core::{Error, ErrorKind, Result};

use super::attempt::Attempt;
use super::{Origin, Replacement, Writer};
use crate::hudi::timeline::Action;
use crate::ledger::Commit;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;
use crate::table::write_lease::WriteLease;

/// How many commits in a row a writer may lose before it reserves the next. Work that is cheap to redo is patient.
const STREAM_RETRY_LIMIT: u32 = 3;
const BATCH_RETRY_LIMIT: u32 = 1;
const TRIES: u32 = 10;

impl Writer {
    /// A writer of a topic's records.
    pub fn new(table: &Table, origin: Origin, max_records: usize) -> Self {
        let lease = WriteLease::new(table, STREAM_RETRY_LIMIT);
        Self {
            table: table.clone(),
            origin,
            max_records,
            unfinished: None,
            doubtful_load: None,
            lease,
            backoff: Default::default(),
        }
    }

    /// A writer beside the stream.
    pub fn for_batches(table: &Table) -> Self {
        let origin = Origin { seeks: table.state().source.seeks, ..Origin::default() };
        Self { lease: WriteLease::new(table, BATCH_RETRY_LIMIT), ..Self::new(table, origin, usize::MAX) }
    }

    /// One whose work is so long that it reserves the table from the start.
    pub fn reserving(table: &Table) -> Self {
        Self { lease: WriteLease::new(table, 0), ..Self::for_batches(table) }
    }

    /// Rolls back the instant that failed last, if it did not commit after all, and waits for this writer's turn.
    /// Returns the newest state.
    pub async fn acquire(&mut self) -> Result<Arc<TableState>> {
        self.roll_back().await?;
        self.lease.take(&self.table).await
    }

    /// Rolls back as [`Self::acquire`] does, and gives up any reservation.
    pub async fn release(&mut self) -> Result<()> {
        self.roll_back().await?;
        self.lease.end(&self.table).await?;
        self.table.unreserved(None).await.map(drop)
    }

    async fn roll_back(&mut self) -> Result<()> {
        if let Some(attempt) = &self.unfinished {
            attempt.roll_back(&self.table).await?;
            self.unfinished = None;
        }
        Ok(())
    }

    /// `None` if the work should be tried again. Otherwise it clears up, and hands the result back.
    pub async fn finish_or_retry<T>(&mut self, result: Result<T>) -> Option<Result<T>> {
        if result
            .as_ref()
            .is_err_and(|error| error.is_transient() && self.backoff.tries() < TRIES && !self.table.has_moved())
        {
            self.backoff.wait_briefly(self.table.env()).await;
            return None;
        }
        self.backoff = Default::default();
        // Any later writer clears up what this cannot.
        if let Err(error) = self.roll_back().await.and(self.lease.end(&self.table).await) {
            tracing::debug!("{error}");
        }
        Some(result)
    }

    pub(super) async fn begin(&mut self, state: &TableState, action: Action) -> Result<Arc<Attempt>> {
        let attempt = self.unfinished.insert(Arc::new(Attempt::new(self.table.claim_instant(state).await?, action)));
        attempt.mark_pending(&self.table).await?;
        Ok(attempt.clone())
    }

    pub(super) async fn commit(&mut self, state: &TableState, commit: Commit) -> Result<()> {
        let attempt = self.unfinished.as_ref().ok_or_else(|| Error::internal("a commit has no instant"))?;
        let decided = attempt.commit(&self.table, state, commit).await;
        self.lease.losses += u32::from(decided.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict));
        decided?;
        (self.unfinished, self.lease.losses) = (None, 0);
        Ok(())
    }

    pub async fn begin_replacement(&mut self, state: &Arc<TableState>, schema: &Arc<Schema>) -> Result<Replacement> {
        let attempt = self.begin(state, Action::ReplaceCommit).await?;
        Ok(Replacement::new(Reader::new(&self.table, schema)?, state.clone(), schema.clone(), attempt))
    }

    pub async fn replace(&mut self, replacement: Replacement) -> Result<()> {
        let state = replacement.based_on.clone();
        self.commit(&state, replacement.finish().await?).await
    }
}
