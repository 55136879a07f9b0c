//! Noticing that a ledger has lost entries, before anything is read from it or written over it.
//!
//! A folder can be deleted or put back from a backup, also under a running daemon. Two things then show the loss:
//!
//! - The timeline has a completed instant that is later than the ledger. That is checked when a table is opened.
//! - The entry that a handle read last is gone, or is another writer's. That is checked before each new entry.

use std::sync::Arc;

use futures::future;
use varved_core::{Error, Result};

use super::Table;
use super::state::TableState;
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::ledger::{Change, Entry};
use crate::recovery;

impl Table {
    /// Fails if the timeline shows a commit that the ledger lacks.
    pub(crate) async fn require_no_lost_commit(&self) -> Result<()> {
        let state = self.state();
        let last_commit = format!("{}/{}", timeline::FOLDER, state.last_commit);
        let listed = self.storage().list_after(timeline::FOLDER, &last_commit).await?;
        if !listed.iter().any(|path| is_ahead_of(&state, path)) {
            return Ok(());
        }
        // An entry comes before its completed file, so the ledger is read again after the listing.
        match self.refresh().await {
            _ if self.has_moved() => Ok(()),
            state => self.require_none_ahead(&*state?, &listed).await,
        }
    }

    /// The state must have been read after the listing of the timeline.
    pub(crate) async fn require_none_ahead(&self, state: &TableState, listed: &[String]) -> Result<()> {
        let Some(path) = listed.iter().find(|path| is_ahead_of(state, path)) else { return Ok(()) };
        let instant = TimelineFile::parse(path).map(|file| file.instant).unwrap_or_default();
        if !recovery::claims(self).await?.contains(&instant) {
            return Err(self.unknown_instant(path));
        }
        Err(Error::damaged(format!(
            "{} is missing, since instant {instant} is completed; restore it from a backup, or delete {} to give up that commit",
            self.ledger().locate(state.entry + 1),
            self.storage().locate(path)
        )))
    }

    pub(crate) fn unknown_instant(&self, path: &str) -> Error {
        Error::input(format!(
            "another engine has written to {}, or its ledger was put back from an older backup: the ledger does not know \
             the instant of {path}; undo that, or load the topic into a new table",
            self.storage().location()
        ))
    }

    /// Fails if the ledger no longer has the entry that this state ends with, unless a clean has pruned it.
    pub(crate) async fn require_last_entry(&self, state: &TableState) -> Result<()> {
        if state.entry == 0 {
            return Ok(());
        }
        // A move may put the entry back, and open the floor, between the two calls. So they are made twice.
        for _ in 0..2 {
            let start = self.ledger().read_start(state.entry).await?;
            let is_same = start.is_some_and(|start| String::from_utf8_lossy(&start).contains(&state.entry_writer));
            if is_same || self.gc_boundary().await? > state.entry {
                return Ok(());
            }
        }
        Err(gone_back(&self.ledger().locate(state.entry)))
    }

    /// Whether a call to the ledger costs next to nothing.
    pub(crate) fn has_ledger_on_disk(&self) -> bool {
        self.site().postgres.is_none() && self.site().folder.is_local()
    }

    /// Checks what a new entry builds on. False if other writers have gone on, so that the entry is too late.
    pub(crate) async fn can_append(tables: &[&Self], states: &[Arc<TableState>], entry: &Entry) -> Result<bool> {
        let missing = tables.iter().zip(states).map(|(table, state)| table.missing_foundation(state, entry));
        let ((), missing) =
            future::try_join(tables[0].require_last_entry(&states[0]), future::try_join_all(missing)).await?;
        for (table, missing) in tables.iter().zip(missing) {
            let Some(loss) = missing else { continue };
            // Only a later entry lets a clean delete it.
            let is_late = table.refresh().await?.entry >= entry.number;
            return if is_late { Ok(false) } else { Err(loss) };
        }
        Ok(true)
    }

    /// The error for something that has gone, though the ledger's last entry may be there.
    async fn missing_foundation(&self, state: &TableState, entry: &Entry) -> Result<Option<Error>> {
        // A folder is deleted file by file, which can miss the entries that are written meanwhile.
        let oldest = state.retention.pruned + 1;
        if self.has_ledger_on_disk() && oldest < state.entry && self.ledger().read_start(oldest).await?.is_none() {
            return Ok(Some(gone_back(&self.ledger().locate(oldest))));
        }
        // A group's ledger, or one in PostgreSQL, outlives the table's folder. A replacement may be what mends the table.
        let is_ledger_apart = self.0.home.member.is_some() || self.site().postgres.is_some();
        let adds_rows = |change: &&Change| matches!(change, Change::Commit(commit) if !commit.kind.is_replace());
        if is_ledger_apart
            && state.changes_in(entry).iter().any(adds_rows)
            && let Some(newest) = state.slices.values().flat_map(|slice| slice.files()).max_by_key(|file| file.instant)
            && self.storage().size(newest.path()).await?.is_none()
        {
            return Ok(Some(gone_back(&self.storage().locate(newest.path())).naming_file(newest.path())));
        }
        Ok(None)
    }
}

fn gone_back(location: &str) -> Error {
    Error::damaged(format!(
        "{location} is missing or replaced, as when a table is deleted or put back from a backup while it is open; \
         once all of its files are in place, start again, and it goes on from what is stored"
    ))
}

/// Whether a file on the timeline completes an instant that the state does not have.
fn is_ahead_of(state: &TableState, path: &str) -> bool {
    let Some(TimelineFile { instant, action: Some(action), completed: Some(completed) }) = TimelineFile::parse(path)
    else {
        return false;
    };
    // Spark may complete a plan before the ledger does.
    let is_compaction = action == Action::Commit && !state.settings.is_copy_on_write();
    instant > state.latest || (completed > state.latest && !is_compaction)
}
