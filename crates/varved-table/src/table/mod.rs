//! One table: its state, its commits, and every way to read it.

mod consumers;
mod dead_letters;
mod erased;
mod history;
mod inspect;
mod intact;
mod journal;
pub mod layout;
mod lease;
mod open;
mod place;
mod prune_ledger;
mod pull;
mod read;
mod recover;
mod scan;
pub mod state;
mod transaction;
pub(crate) mod write_lease;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use varved_core::Result;
use varved_core::env::Env;

use crate::ledger::{Change, Ledger, LedgerLocation, TablePointer};
use crate::storage::{FileLocator, FileReader, Storage, StoredFile};
pub use consumers::{ConsumerInfo, check_name};
pub use erased::ErasedKeys;
pub use history::TimelineRow;
pub use inspect::{FileSlice, Location};
pub use pull::Pull;
pub use read::{ReadOptions, Rows, View};
pub use recover::{LATE_PUTS, RollBack};
pub use scan::{Batches, Part, Pending, Scan, Selection, Wanted};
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
            if savepoint.file.path == path || holds(&self.saved_state(savepoint).await?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
