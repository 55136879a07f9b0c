//! Commits of rows that come from no topic: batch writes, and the results of a derived table's query.

use std::sync::Arc;

use varved_core::changes::ChangeBatch;
use varved_core::schema::Schema;
use varved_core::{Error, Instant, Result};

use super::input::{CommitInput, stored_row_bytes};
use super::mode::WriteMode;
use super::{Committed, Writer};
use crate::ledger::Derivation;
use crate::table::{Table, Transaction};
use crate::with_retries;

/// A batch write that takes several commits, which readers see all at once or not at all.
pub struct BatchTransaction {
    transaction: Transaction,
    /// Its commits wait for [`Self::finish`].
    pub writer: Writer,
}

impl BatchTransaction {
    /// Commits what was written, or rolls it back if the writing failed.
    pub async fn finish(mut self, written: Result<()>) -> Result<()> {
        if let Err(error) = written {
            // Any later writer clears up what the release and the abort cannot.
            if let Err(cause) = self.writer.release().await.and(self.transaction.abort().await) {
                tracing::debug!("{cause}");
            }
            return Err(error);
        }
        let Err(error) = self.transaction.commit().await else { return Ok(()) };
        // A commit whose answer was lost may have succeeded, and then the abort finds nothing to undo.
        match self.transaction.abort().await {
            Ok(true) => Err(error),
            Ok(false) => Ok(()),
            Err(_) => Err(Error::unavailable(format!("it is unknown whether the rows were committed: {error}"))),
        }
    }
}

/// The memory to set aside for each stored row that a commit of this size reads. It is 0 if all stored rows fit.
pub fn lookup_bytes(table: &Table, commit_bytes: usize) -> usize {
    let state = table.state();
    let row_bytes = stored_row_bytes(&state);
    let rows: u64 = state.slices.values().flat_map(|slice| slice.files()).map(|file| file.rows).sum();
    if rows as usize * row_bytes < commit_bytes / 2 { 0 } else { row_bytes }
}

impl Writer {
    /// Begins a transaction, whose end the table's other writers wait for.
    /// A table that has no columns yet gets those of `first_rows`.
    pub async fn begin_transaction(&mut self, first_rows: &[ChangeBatch]) -> Result<BatchTransaction> {
        self.define_before_transaction(first_rows).await?;
        self.release().await?;
        let mut transaction = Transaction::default();
        let staged = transaction.reserve(&self.table).await?;
        Ok(BatchTransaction { transaction, writer: Self::for_batches(&staged) })
    }

    /// Gives a table that has no columns yet those of these rows, in a commit of its own. Spark would take a failed
    /// transaction's files as committed, were they older than the table's first commit.
    pub async fn define_before_transaction(&mut self, rows: &[ChangeBatch]) -> Result<()> {
        if self.table.state().schema.is_defined() {
            return Ok(());
        }
        with_retries!(self, self.define_for(rows))
    }

    async fn define_for(&mut self, rows: &[ChangeBatch]) -> Result<()> {
        let state = self.acquire().await?;
        self.commit_schema_first(&state, &CommitInput::whole(&state, rows)?).await.map(drop)
    }

    /// Commits rows. After a failure it may be called again with the same rows, and they are still committed once.
    pub async fn load(&mut self, rows: &[ChangeBatch]) -> Result<()> {
        loop {
            let state = self.acquire().await?;
            if self.doubtful_load.take().is_some_and(|attempt| attempt.has_committed()) {
                return Ok(());
            }
            if self.is_overtaken_by_seek() {
                return Err(Error::input(
                    "an `alter`, a `restore`, a `seek` or a move changed the table meanwhile; run this again",
                ));
            }
            let input = CommitInput::whole(&state, rows)?;
            if !self.commit_schema_first(&state, &input).await? {
                let result = self.commit_rows(&state, input, WriteMode::Batch(None), &mut Committed::default()).await;
                self.doubtful_load = self.unfinished.clone();
                return result.map(drop);
            }
        }
    }

    /// Takes columns out of a derived table, and out of its files, so that their names are free again.
    pub async fn shrink_to(&mut self, schema: Schema) -> Result<()> {
        let state = self.acquire().await?;
        if schema == *state.schema {
            return Ok(());
        }
        let mut replacement = self.begin_replacement(&state, &Arc::new(schema)).await?;
        replacement.commit.source.derived = None;
        replacement.rewrite_all().await?;
        self.replace(replacement).await
    }

    /// Gives a table a grown schema, which no record has brought. `excluded` are the columns that its settings keep out.
    pub async fn grow_to(&mut self, schema: &Arc<Schema>, excluded: &[String]) -> Result<()> {
        loop {
            let state = self.acquire().await?;
            let grown = Arc::new(state.schema.grown_to(schema, false)?);
            if grown == state.schema {
                return Ok(());
            }
            super::check_settings(&state.settings, &state.schema, &grown, excluded)?;
            let mut input = CommitInput::whole(&state, &[])?;
            input.schema = grown;
            if !self.commit_schema_first(&state, &input).await? {
                self.commit_rows(&state, input, WriteMode::Batch(None), &mut Committed::default()).await?;
            }
        }
    }

    /// Commits a derived table's changes, unless it is no longer as the commit `after` left it. Returns the new commit.
    pub async fn derive(&mut self, rows: &[ChangeBatch], after: Instant, from: Option<Derivation>) -> Result<Instant> {
        let state = self.acquire().await?;
        if state.last_commit != after {
            return Err(Error::conflict("another commit came first"));
        }
        let mut done = Committed::default();
        let began = tokio::time::Instant::now();
        self.commit_rows(&state, CommitInput::whole(&state, rows)?, WriteMode::Batch(from), &mut done).await?;
        done.report(self.table(), began.elapsed());
        Ok(done.instant)
    }
}
