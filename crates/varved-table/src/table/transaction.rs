//! Commits to several tables that take effect in one ledger entry.
//!
//! Each table gets a *staged* handle, on which the usual writer works as ever: it claims instants and writes files, and
//! sees its own commits. But they are only collected, so a transaction holds no rows in memory, however large it is.

use std::sync::Arc;

use varved_core::env::lock;
use varved_core::{Error, Instant, Result};

use super::Table;
use super::append::append_together;
use super::state::TableState;
use super::write_lease::WriteLease;
use crate::ledger::{Change, Commit, SourceState};
use crate::recovery;

#[derive(Default)]
pub struct Transaction {
    parts: Vec<Part>,
}

/// One table's share of a transaction.
struct Part {
    table: Table,
    staged: Table,
    /// The table when it joined.
    based_on: Arc<TableState>,
    lease: WriteLease,
}

impl Part {
    fn changes(&self) -> Vec<Change> {
        self.staged.log().staged.as_ref().map_or_else(Vec::new, |changes| lock(changes).clone())
    }

    /// Returns the staged changes for the newest state, with their commits completed now.
    fn propose(&self, state: &TableState) -> Result<Vec<Change>> {
        state.admits(&self.based_on)?;
        let mut changes = self.changes();
        let mut latest = state.latest;
        for change in &mut changes {
            let Change::Commit(commit) = change else { continue };
            state.require_not_aborted(commit.instant)?;
            latest = latest.max(commit.instant).next(self.table.env().clock.now_ms());
            *commit = Arc::new(Commit { completed: latest, ..Commit::clone(commit) });
        }
        Ok(changes)
    }

    fn instants(&self) -> Vec<Instant> {
        let instant_of = |change: &Change| match change {
            Change::Commit(commit) => Some(commit.instant),
            _ => None,
        };
        self.changes().iter().filter_map(instant_of).collect()
    }
}

impl Transaction {
    /// Returns the handle to write to a table through. If another writer commits to it first, the transaction fails.
    pub async fn join(&mut self, table: &Table) -> Result<Table> {
        self.join_under(WriteLease::new(table, u32::MAX), table).await
    }

    /// Joins a table and reserves it, so that its other writers wait for the transaction's end.
    pub async fn reserve(&mut self, table: &Table) -> Result<Table> {
        self.join_under(WriteLease::new(table, 0), table).await
    }

    async fn join_under(&mut self, mut lease: WriteLease, table: &Table) -> Result<Table> {
        if let Some(staged) = self.staged(table) {
            return Ok(staged);
        }
        if let Some(other) = self.parts.first().filter(|part| !part.table.shares_ledger_with(table)) {
            let one = table.storage().location();
            let other = other.table.storage().location();
            return Err(Error::input(format!(
                "{one} and {other} are not of one group, so they cannot commit together"
            )));
        }
        let based_on = lease.take(table).await?;
        self.add_with_history(table, based_on, lease).await
    }

    /// Joins a table for a writer that has already acquired it in this state.
    pub(crate) async fn join_as_of(&mut self, table: &Table, state: &TableState) -> Result<Table> {
        self.add_with_history(table, Arc::new(state.clone()), WriteLease::new(table, u32::MAX)).await
    }

    async fn add_with_history(&mut self, table: &Table, based_on: Arc<TableState>, lease: WriteLease) -> Result<Table> {
        let has_history = based_on.settings.history;
        let staged = self.add(table, based_on, lease);
        if has_history {
            let history = table.history().await?;
            let mut lease = WriteLease::new(&history, u32::MAX);
            let staged_history = self.add(&history, lease.take(&history).await?, lease);
            staged.0.history.get_or_init(|| async { staged_history }).await;
        }
        Ok(staged)
    }

    fn add(&mut self, table: &Table, based_on: Arc<TableState>, lease: WriteLease) -> Table {
        let log = table.log().staged_from(TableState { reservation: None, ..TableState::clone(&based_on) });
        let staged = Table::new(log, table.storage().clone(), table.0.pointer.clone());
        self.parts.push(Part { table: table.clone(), staged: staged.clone(), based_on, lease });
        staged
    }

    /// The staged handle of a table that has joined.
    pub fn staged(&self, table: &Table) -> Option<Table> {
        self.parts.iter().find(|part| part.based_on.id == table.state().id).map(|part| part.staged.clone())
    }

    /// Changes the source state in a table's last staged commit, if it has one.
    pub fn amend(&self, table: &Table, amend: impl FnOnce(&mut SourceState)) {
        let Some(staged) = self.staged(table) else { return };
        let Some(changes) = &staged.log().staged else { return };
        let mut changes = lock(changes);
        if let Some(Change::Commit(last)) = changes.iter_mut().rfind(|change| matches!(change, Change::Commit(_))) {
            amend(&mut Arc::make_mut(last).source);
        }
    }

    /// Fails with a conflict if another writer has rolled back a staged commit, and so may have deleted its files.
    pub async fn require_not_rolled_back(&self) -> Result<()> {
        for part in &self.parts {
            let state = part.table.refresh().await?;
            for instant in part.instants() {
                state.require_not_aborted(instant)?;
            }
        }
        Ok(())
    }

    /// Returns the entry, unless there was nothing to commit. After an error, [`Self::abort`] says whether it landed.
    pub async fn commit(&mut self) -> Result<Option<u64>> {
        self.parts.sort_by(|a, b| a.based_on.id.cmp(&b.based_on.id));
        let parts: Vec<&Part> = self.parts.iter().filter(|part| !part.changes().is_empty()).collect();
        let propose = |index: usize, state: &TableState| parts[index].propose(state);
        let tables: Vec<&Table> = parts.iter().map(|part| &part.table).collect();
        let entry = append_together(&tables, propose).await?.first().map(|state| state.entry);
        for part in &mut self.parts {
            // A failure does no harm here, since a reservation runs out by itself.
            if let Err(error) = part.lease.end(&part.table).await {
                tracing::debug!("{error}");
            }
        }
        self.parts.clear();
        Ok(entry)
    }

    /// Rolls the transaction back and deletes its files. Returns false if a commit that seemed to fail has landed.
    pub async fn abort(&mut self) -> Result<bool> {
        let mut is_aborted = true;
        for part in &mut self.parts {
            let instants = part.instants();
            for &instant in &instants {
                is_aborted &= recovery::abort(&part.table, instant).await?;
            }
            if is_aborted && !instants.is_empty() {
                recovery::sweep_aborted(&part.table).await?;
            }
            part.lease.end(&part.table).await?;
        }
        self.parts.clear();
        Ok(is_aborted)
    }
}
