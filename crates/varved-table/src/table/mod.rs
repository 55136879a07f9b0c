//! An open table: where it is, what is live in it, and how its ledger is read and appended to.

mod erased;
mod intact;
pub(crate) mod journal;
mod open;
pub mod state;
mod transaction;
pub(crate) mod write_lease;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use varved_core::Result;
use varved_core::env::Env;

use crate::ledger::{Change, Ledger, LedgerLocation, Membership, TablePointer};
use crate::storage::{FileLocator, FileReader, Storage, StoredFile};
use crate::{layout, read};
pub use erased::ErasedKeys;
use state::TableState;
pub use transaction::Transaction;

/// An open table. Clones share what has been read of its ledger.
#[derive(Clone)]
pub struct Table(Arc<Inner>);

struct Inner {
    env: Arc<Env>,
    storage: Storage,
    home: TablePointer,
    site: LedgerLocation,
    ledger: Arc<dyn Ledger>,
    /// Signs this handle's ledger entries.
    writer: String,
    state: Mutex<Arc<TableState>>,
    /// The last entry known to be on the timeline. Its lock makes this handle's decisions take turns.
    published: tokio::sync::Mutex<u64>,
    /// Whether its ledger, or its folder, has been found to be no longer the table's.
    is_left_behind: AtomicBool,
    /// In a [`Transaction`]: its decisions, which nobody else sees yet.
    staged: Option<Mutex<Vec<Change>>>,
}

impl Table {
    pub fn env(&self) -> &Arc<Env> {
        &self.0.env
    }

    pub fn storage(&self) -> &Storage {
        &self.0.storage
    }

    /// Its place in a group's shared ledger, if it is in a group.
    pub fn group_member(&self) -> Option<&Membership> {
        self.0.home.member.as_ref()
    }

    pub fn open_file(&self, file: &StoredFile, readahead_bytes: usize) -> FileReader {
        FileReader::new(self.storage().clone(), file.clone(), readahead_bytes).located_by(self.clone())
    }
}

#[async_trait]
impl FileLocator for Table {
    /// A file that only a savepoint needs has been moved out of stock readers' sight.
    fn moved_to(&self, path: &str) -> String {
        layout::held(path)
    }

    async fn has_expired(&self, path: &str) -> Result<bool> {
        let head = self.refresh().await?;
        let holds = |state: &TableState| state.files().any(|file| file.path() == path);
        let is_below_floor = layout::instant_of(path).is_some_and(|instant| instant <= head.retention.start.commit);
        if !is_below_floor || holds(&head) || holds(&self.state_at_history_start(&head).await?) {
            return Ok(false);
        }
        for savepoint in head.retention.savepoints.values() {
            if savepoint.file.path == path || holds(&read::saved_state(self, savepoint).await?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
