//! A ledger's first entry, for a table that has rows already.
//!
//! No writer serves here: an abort is an entry too, and would make the table ours while its rows are not.

use std::sync::Arc;

use varved_core::Result;

use super::Replacement;
use super::attempt::Attempt;
use crate::hudi::timeline::Action;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;

impl Replacement {
    /// `state` has the settings, the schema, the offsets and the last time that the table starts with.
    pub async fn first(table: &Table, state: TableState) -> Result<Self> {
        let (state, reader) = (Arc::new(state.clone()), Reader::new(table, &state.schema)?);
        let attempt = Arc::new(Attempt::new(table.claim_instant(&state).await?, Action::ReplaceCommit));
        attempt.mark_pending(table).await?;
        let mut first = Self::new(reader, state.clone(), state.schema.clone(), attempt);
        let commit = &mut first.commit;
        (commit.settings, commit.schema) = (Some(state.settings.clone()), Some(state.schema.clone()));
        // What came before has no record of its deletes, so no pull can start there.
        commit.ends_history = true;
        Ok(first)
    }

    pub async fn decide_first(mut self) -> Result<()> {
        self.commit.upserts = self.commit.files.iter().map(|written| written.file.rows).sum();
        let (table, attempt, based_on) = (self.reader.table.clone(), self.attempt.clone(), self.based_on.clone());
        attempt.commit(&table, &based_on, self.finish().await?).await
    }

    /// Deletes all that it wrote.
    pub async fn discard(self) -> Result<()> {
        self.attempt.delete(&self.reader.table).await
    }
}
