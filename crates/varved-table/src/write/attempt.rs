//! One try at a commit. It has an instant of its own: stock readers merge any file that bears a committed instant, so
//! files of a failed try must never share one with a later try.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use varved_core::env::lock;
use varved_core::{Instant, Result};

use crate::hudi::timeline::Action;
use crate::ledger::{Change, Commit};
use crate::publish::hudi::pending;
use crate::recovery;
use crate::table::Table;
use crate::table::state::TableState;

pub struct Attempt {
    pub instant: Instant,
    action: Action,
    /// Every path that a put may have been sent to.
    paths: Mutex<Vec<String>>,
    /// Whether an entry that commits the attempt may have been sent.
    is_proposed: AtomicBool,
    has_committed: AtomicBool,
}

impl Attempt {
    pub fn new(instant: Instant, action: Action) -> Self {
        Self { instant, action, paths: Mutex::default(), is_proposed: false.into(), has_committed: false.into() }
    }

    /// Whether a rollback found that the attempt had committed after all.
    pub fn has_committed(&self) -> bool {
        self.has_committed.load(Ordering::Relaxed)
    }

    /// Records a path before it is written to, so that a rollback deletes it, and returns the path.
    pub fn track_path(&self, path: String) -> String {
        lock(&self.paths).push(path.clone());
        path
    }

    /// Puts the instant on the timeline as pending, so that a later writer knows to roll it back.
    pub async fn mark_pending(&self, table: &Table) -> Result<()> {
        pending::mark(table.storage(), self.action, self.instant).await
    }

    /// Commits, unless the table has changed under the work since `based_on`.
    pub async fn commit(&self, table: &Table, based_on: &TableState, commit: Commit) -> Result<()> {
        self.is_proposed.store(true, Ordering::Relaxed);
        let instant = self.instant;
        let propose = |state: &TableState| {
            state.require_not_aborted(instant)?;
            state.admits(based_on)?;
            let completed = state.latest.max(instant).next(table.env().clock.now_ms());
            Ok(Some(Change::Commit(Arc::new(Commit { instant, completed, ..commit.clone() }))))
        };
        table.append(propose).await.map(drop)
    }

    /// Removes the attempt, unless the ledger says that it committed after all.
    pub async fn roll_back(&self, table: &Table) -> Result<()> {
        // On a full disk, the abort's entry needs the room that these files take.
        if !self.is_proposed.load(Ordering::Relaxed) {
            self.delete_files(table).await?;
        }
        if recovery::abort(table, self.instant).await? {
            self.delete(table).await?;
        } else {
            self.has_committed.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Deletes the attempt's files, and then those that mark it as pending.
    pub async fn delete(&self, table: &Table) -> Result<()> {
        self.delete_files(table).await?;
        pending::unmark(table.storage(), self.action, self.instant).await
    }

    async fn delete_files(&self, table: &Table) -> Result<()> {
        let paths = lock(&self.paths).clone();
        table.storage().delete_all(paths).await
    }
}
