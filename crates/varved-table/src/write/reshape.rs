//! The commits that a new schema needs before any row can be written in it.

use std::sync::Arc;

use varved_core::Result;
use varved_core::schema::{Growth, Schema};

use super::Writer;
use super::input::CommitInput;
use crate::hudi::timeline::Action;
use crate::ledger::{Commit, CommitKind, SourceState};
use crate::table::state::TableState;

impl Writer {
    /// Defines the table or rewrites its files, if the input's schema needs that. Returns whether it made a commit,
    /// after which `state` is out of date.
    pub(super) async fn commit_schema_first(&mut self, state: &Arc<TableState>, input: &CommitInput) -> Result<bool> {
        if input.schema.is_defined() && !state.schema.is_defined() {
            let source_state = SourceState { schema_position: input.schema_position.clone(), ..state.source.clone() };
            self.define(state, &input.schema, source_state).await?;
            return Ok(true);
        }
        if state.schema.growth_to(&input.schema) == Growth::InPlace {
            return Ok(false);
        }
        tracing::info!(table = state.settings.name, "rewriting the table's files, since a column's type changed");
        let mut replacement = self.begin_replacement(state, &input.schema).await?;
        replacement.commit.source.schema_position = input.schema_position.clone();
        replacement.rewrite_all().await?;
        self.replace(replacement).await?;
        Ok(true)
    }

    /// Makes the table's first commit. It has no files, since Spark takes any file that is older than the first
    /// completed commit as committed.
    pub(crate) async fn define(&mut self, state: &TableState, schema: &Arc<Schema>, source: SourceState) -> Result<()> {
        self.begin(state, Action::of_writes(&state.settings)).await?;
        let commit = Commit { source, schema: Some(schema.clone()), kind: CommitKind::Define, ..Commit::default() };
        self.commit(state, commit).await
    }
}
