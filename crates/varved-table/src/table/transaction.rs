//! Commits to several tables that take effect in one ledger entry.
//!
//! Each table gets a *staged* handle, on which the usual writer works as ever: it claims instants and writes files, and
//! sees its own commits. But they are only collected, so a transaction holds no rows in memory, however large it is.

use std::sync::{Arc, Mutex};

use varved_core::env::lock;
use varved_core::{Error, Instant, Result};

use super::state::TableState;
use super::write_lease::WriteLease;
use super::{Inner, Table};
use crate::ledger::{Change, Commit, SourceState};
use crate::recovery;

#[derive(Default)]
pub struct Transaction {
    parts: Vec<Part>,
}

struct Part {
    table: Table,
    staged: Table,
    based_on: Arc<TableState>,
    lease: WriteLease,
}

impl Table {
    /// Whether this handle's commits belong to a transaction.
    pub fn is_staged(&self) -> bool {
        self.0.staged.is_some()
    }

    /// Whether two handles can commit together.
    pub fn shares_ledger_with(&self, other: &Self) -> bool {
        self.site().folder.url("").ok() == other.site().folder.url("").ok()
            && self.site().postgres == other.site().postgres
    }
}

impl Part {
    fn changes(&self) -> Vec<Change> {
        self.staged.0.staged.iter().flat_map(|staged| lock(staged).clone()).collect()
    }
}

impl Transaction {
    /// The handle to write to a table through. With `reserves`, other writers of that table wait for the end.
    pub async fn join(&mut self, table: &Table, reserves: bool) -> Result<Table> {
        if let Some(staged) = self.staged(table) {
            return Ok(staged);
        }
        if let Some(other) = self.parts.first().filter(|part| !part.table.shares_ledger_with(table)) {
            let (one, other) = (table.storage().location(), other.table.storage().location());
            return Err(Error::input(format!(
                "{one} and {other} are not of one group, so they cannot commit together"
            )));
        }
        let mut lease = WriteLease::new(table, if reserves { 0 } else { u32::MAX });
        let based_on = lease.take(table).await?;
        let staged = Table(Arc::new(Inner {
            env: table.env().clone(),
            storage: table.storage().clone(),
            home: table.0.home.clone(),
            site: table.site().clone(),
            ledger: table.0.ledger.clone(),
            writer: table.0.writer.clone(),
            state: Mutex::new(Arc::new(TableState { reservation: None, ..TableState::clone(&based_on) })),
            published: tokio::sync::Mutex::new(0),
            is_left_behind: false.into(),
            staged: Some(Mutex::default()),
        }));
        self.parts.push(Part { table: table.clone(), staged: staged.clone(), based_on, lease });
        Ok(staged)
    }

    pub fn staged(&self, table: &Table) -> Option<Table> {
        self.parts.iter().find(|part| part.based_on.id == table.state().id).map(|part| part.staged.clone())
    }

    /// Changes the cursor that a table's last commit here leaves, if it has one.
    pub fn amend(&self, table: &Table, amend: impl FnOnce(&mut SourceState)) {
        let Some(staged) = self.staged(table) else { return };
        let Some(changes) = &staged.0.staged else { return };
        let mut changes = lock(changes);
        if let Some(Change::Commit(last)) = changes.iter_mut().rfind(|change| matches!(change, Change::Commit(_))) {
            amend(&mut Arc::make_mut(last).source);
        }
    }

    /// Returns the entry, unless there was nothing to commit. After an error, [`Self::abort`] says whether it landed.
    pub async fn commit(&mut self) -> Result<Option<u64>> {
        self.parts.sort_by(|a, b| a.based_on.id.cmp(&b.based_on.id));
        let parts: Vec<&Part> = self.parts.iter().filter(|part| !part.changes().is_empty()).collect();
        let propose = |at: usize, state: &TableState| {
            state.admits(&parts[at].based_on)?;
            let (mut changes, mut latest) = (parts[at].changes(), state.latest);
            for change in &mut changes {
                let Change::Commit(commit) = change else { continue };
                if state.aborted.contains(&commit.instant) {
                    return Err(Error::conflict(format!("another writer rolled back instant {}", commit.instant)));
                }
                latest = latest.max(commit.instant).next(parts[at].table.env().clock.now_ms());
                *commit = Arc::new(Commit { completed: latest, ..Commit::clone(commit) });
            }
            Ok(changes)
        };
        let tables: Vec<&Table> = parts.iter().map(|part| &part.table).collect();
        let entry = Table::append_together(&tables, propose).await?.first().map(|state| state.entry);
        for part in &mut self.parts {
            // A reservation runs out by itself.
            part.lease.end(&part.table).await.unwrap_or_else(|error| tracing::debug!("{error}"));
        }
        self.parts.clear();
        Ok(entry)
    }

    /// Rolls it back and deletes its files, unless a commit that seemed to fail has landed: then it returns false.
    pub async fn abort(&mut self) -> Result<bool> {
        let mut is_aborted = true;
        for part in &mut self.parts {
            let instant =
                |change: &Change| if let Change::Commit(commit) = change { Some(commit.instant) } else { None };
            let instants: Vec<Instant> = part.changes().iter().filter_map(instant).collect();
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
