//! The first commit of an adopted table, which has rows before it has a ledger.
//!
//! A [`Writer`](super::Writer) cannot make it. A writer rolls back with an abort, which is a ledger entry too, and that
//! would make the table varved's while its rows are not.

use std::sync::Arc;

use varved_core::Result;

use super::Replacement;
use super::attempt::Attempt;
use crate::hudi::foreign::version_6;
use crate::hudi::metadata;
use crate::hudi::timeline::Action;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;

impl Replacement {
    /// `state` has the settings, the schema, the offsets and the last time that the table starts with.
    pub async fn first(table: &Table, state: TableState) -> Result<Self> {
        let reader = Reader::new(table, &state.schema)?;
        let state = Arc::new(state);
        let attempt = Arc::new(Attempt::new(table.claim_instant(&state).await?, Action::ReplaceCommit));
        attempt.mark_pending(table).await?;
        let mut first = Self::new(reader, state.clone(), state.schema.clone(), attempt);
        let commit = &mut first.commit;
        commit.settings = Some(state.settings.clone());
        commit.schema = Some(state.schema.clone());
        // The earlier history has no record of its deletes, so no pull can start there.
        commit.ends_history = true;
        Ok(first)
    }

    /// Marks the commit as pending on a timeline of version 6 too, so that Hudi's writer rolls it back if it is cut short.
    /// Its files would otherwise count as committed, once that writer has archived the instants around them.
    pub async fn mark_pending_in_version_6(&self) -> Result<()> {
        let [requested, inflight] = version_6::pending_replace(self.instant());
        let storage = self.reader.table.storage();
        storage.put(&requested, metadata::requested_replace()).await?;
        storage.put(&inflight, Vec::new()).await
    }

    pub async fn commit_first(mut self) -> Result<()> {
        self.commit.upserts = self.commit.files.iter().map(|written| written.file.rows).sum();
        let table = self.reader.table.clone();
        let attempt = self.attempt.clone();
        let based_on = self.based_on.clone();
        attempt.commit(&table, &based_on, self.finish().await?).await
    }

    /// Deletes all that a first commit wrote, without committing it.
    pub async fn discard(self) -> Result<()> {
        let table = &self.reader.table;
        self.attempt.delete(table).await?;
        table.storage().delete_all(version_6::pending_replace(self.instant()).into()).await
    }
}
