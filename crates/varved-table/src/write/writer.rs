//! The [`Writer`] and its dealings with the ledger: its lease, its pending instant, and what follows a failure.
//!
//! Work that ends in a commit has this shape:
//!
//! ```text
//! with_retries!(writer, work(&mut writer))     // acquire, begin, write files, commit
//! ```

use std::sync::Arc;
use std::time::Duration;

use varved_core::env::Backoff;
use varved_core::schema::Schema;
use varved_core::{Error, ErrorKind, Instant, Result};

use super::attempt::Attempt;
use super::deduplicate::Deduplicated;
use super::{Replacement, TopicInfo};
use crate::hudi::timeline::Action;
use crate::ledger::Commit;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::schema_changes;
use crate::table::state::TableState;
use crate::table::write_lease::WriteLease;

/// How many commits in a row a writer may lose before it reserves the next. A stream's commit is cheap to redo, so
/// it may lose more often.
const STREAM_RETRY_LIMIT: u32 = 3;
const BATCH_RETRY_LIMIT: u32 = 1;
/// How often work is tried again after a transient error.
const TRANSIENT_RETRY_LIMIT: u32 = 10;
/// For this long after a commit, another writer is unlikely to have made one.
const FRESH_FOR: Duration = Duration::from_millis(250);

/// Commits to one table. It holds no lock: the ledger settles any race.
pub struct Writer {
    pub(super) table: Table,
    pub(super) origin: TopicInfo,
    /// The most records that one commit covers.
    pub(super) max_records: usize,
    /// The instant that was begun last, until it is committed or rolled back.
    pub(super) unfinished: Option<Arc<Attempt>>,
    /// The instant of a `load` that failed, and may have committed all the same.
    pub(super) doubtful_load: Option<Arc<Attempt>>,
    pub(super) lease: WriteLease,
    backoff: Backoff,
    /// When the last commit ended, unless work has begun since.
    committed_at: Option<tokio::time::Instant>,
}

impl Writer {
    /// A writer of a topic's records.
    pub fn new(table: &Table, origin: TopicInfo, max_records: usize) -> Self {
        let lease = WriteLease::new(table, STREAM_RETRY_LIMIT);
        Self {
            table: table.clone(),
            origin,
            max_records,
            unfinished: None,
            doubtful_load: None,
            lease,
            backoff: Default::default(),
            committed_at: None,
        }
    }

    /// A writer of rows from no topic, which runs beside the stream's writer.
    pub fn for_batches(table: &Table) -> Self {
        let origin = TopicInfo { seeks: table.state().source.seeks, ..TopicInfo::default() };
        Self { lease: WriteLease::new(table, BATCH_RETRY_LIMIT), ..Self::new(table, origin, usize::MAX) }
    }

    /// A batch writer that reserves the table from the start, for work that is too long to redo.
    pub(crate) fn reserving(table: &Table) -> Self {
        Self { lease: WriteLease::new(table, 0), ..Self::for_batches(table) }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Whether an operator has moved the offsets, or the table itself, since the source was started.
    pub fn is_overtaken_by_seek(&self) -> bool {
        self.origin.is_overtaken(&self.table)
    }

    /// Rolls back the instant that failed last, if it did not commit after all, and waits for the write lease.
    /// Returns the newest state.
    pub async fn acquire(&mut self) -> Result<Arc<TableState>> {
        self.roll_back().await?;
        self.lease.take(&self.table).await
    }

    /// As [`Self::acquire`], but right after a commit it spares a distant ledger the question of what is new. If another
    /// writer has got in meanwhile, the next commit loses, as it would to one that came a moment later.
    pub(super) async fn acquire_optimistically(&mut self) -> Result<Arc<TableState>> {
        let is_fresh = self.committed_at.take().is_some_and(|at| at.elapsed() < FRESH_FOR);
        let state = self.table.state();
        if is_fresh && !self.table.log().is_on_disk() && self.unfinished.is_none() && state.reservation.is_none() {
            return Ok(state);
        }
        self.acquire().await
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

    /// Returns `None` if the work should be tried again. Otherwise clears up, and hands the result back.
    pub async fn finish_or_retry<T>(&mut self, result: Result<T>) -> Option<Result<T>> {
        let is_transient = result.as_ref().is_err_and(|error| error.is_transient());
        if is_transient && self.backoff.tries() < TRANSIENT_RETRY_LIMIT && !self.table.has_moved() {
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

    /// Claims an instant, and marks it pending.
    pub(super) async fn begin(&mut self, state: &TableState, action: Action) -> Result<Arc<Attempt>> {
        let instant = self.table.claim_instant(state).await?;
        self.begin_claimed(instant, action).await
    }

    /// Marks an instant pending, which this writer has claimed.
    pub(super) async fn begin_claimed(&mut self, instant: Instant, action: Action) -> Result<Arc<Attempt>> {
        let attempt = self.unfinished.insert(Arc::new(Attempt::new(instant, action)));
        attempt.mark_pending(&self.table).await?;
        Ok(attempt.clone())
    }

    pub(super) fn pending_attempt(&self) -> Result<&Attempt> {
        self.unfinished.as_deref().ok_or_else(|| Error::internal("a commit has no instant"))
    }

    /// Commits the pending instant, unless the table has changed since `state`.
    pub(super) async fn commit(&mut self, state: &TableState, commit: Commit) -> Result<()> {
        self.commit_records(state, commit, None).await
    }

    /// As [`Self::commit`], with the records that the commit was made of, which a history table needs.
    pub(super) async fn commit_records(
        &mut self,
        state: &TableState,
        commit: Commit,
        records: Option<&Arc<Deduplicated>>,
    ) -> Result<()> {
        let schema_changes = schema_changes::made_by(&commit, state);
        let committed = if state.settings.history {
            self.commit_with_history(state, commit, records).await
        } else {
            self.pending_attempt()?.commit(&self.table, state, commit).await
        };
        if let Err(error) = committed {
            if error.kind() == ErrorKind::Conflict {
                self.lease.losses += 1;
            }
            return Err(error);
        }
        for change in schema_changes {
            tracing::info!(table = state.settings.name, "schema change: {change}");
        }
        self.unfinished = None;
        self.lease.losses = 0;
        self.committed_at = Some(tokio::time::Instant::now());
        Ok(())
    }

    pub(crate) async fn begin_replacement(
        &mut self,
        state: &Arc<TableState>,
        schema: &Arc<Schema>,
    ) -> Result<Replacement> {
        let attempt = self.begin(state, Action::ReplaceCommit).await?;
        Ok(Replacement::new(Reader::new(&self.table, schema)?, state.clone(), schema.clone(), attempt))
    }

    pub(crate) async fn replace(&mut self, replacement: Replacement) -> Result<()> {
        let state = replacement.based_on.clone();
        self.commit(&state, replacement.finish().await?).await
    }
}

/// Awaits some work of a [`Writer`], and begins it again after a conflict or a short outage. Gives the work's result.
///
/// This is a macro because the compiler cannot yet show that the future of an async closure may move between threads.
#[macro_export]
macro_rules! with_retries {
    ($writer:ident, $work:expr) => {
        loop {
            let result = $work.await;
            if let Some(result) = $writer.finish_or_retry(result).await {
                break result;
            }
        }
    };
}
