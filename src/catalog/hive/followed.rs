//! The tables that this process follows, and how it hears of what other processes do to them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_table::table::Table;

/// The pause after asking every ledger for its next entry, and after each one. So many tables are each asked less often.
const ROUND_PAUSE: Duration = Duration::from_secs(5);
const TABLE_PAUSE: Duration = Duration::from_millis(100);
const READ_LIMIT: Duration = Duration::from_secs(60);

/// By name. A table that has been let go stays, for the end of the run.
#[derive(Default)]
pub struct Followed(Mutex<BTreeMap<String, Arc<Slot>>>);

pub struct Slot {
    pub name: String,
    /// At first the daemon's own handle, whose commits therefore show with no read.
    table: Mutex<Table>,
    is_let_go: AtomicBool,
}

impl Followed {
    pub fn insert(&self, table: &Table) -> Arc<Slot> {
        let name = table.state().settings.name.clone();
        let slot = Arc::new(Slot { name: name.clone(), table: Mutex::new(table.clone()), is_let_go: false.into() });
        lock(&self.0).insert(name, slot.clone());
        slot
    }

    pub fn all(&self) -> Vec<Arc<Slot>> {
        lock(&self.0).values().cloned().collect()
    }

    /// Reads what other processes commit, which an idle pipeline does not. It never returns.
    pub async fn watch(&self) {
        loop {
            sleep(ROUND_PAUSE).await;
            for slot in self.all().iter().filter(|slot| slot.is_followed()) {
                if let Err(error) = slot.refresh().await {
                    tracing::debug!(table = slot.name, "cannot look for changes to register: {error}");
                }
                sleep(TABLE_PAUSE).await;
            }
        }
    }
}

impl Slot {
    pub fn table(&self) -> Table {
        lock(&self.table).clone()
    }

    pub fn is_followed(&self) -> bool {
        !self.is_let_go.load(Ordering::Relaxed)
    }

    pub fn let_go(&self) {
        self.is_let_go.store(true, Ordering::Relaxed);
    }

    /// The table at its newest entry, wherever it has moved to.
    pub async fn refresh(&self) -> Result<Table> {
        let old = self.table();
        let late = |_| Error::unavailable(format!("the ledger of {} does not answer", old.storage().location()));
        let table = timeout(READ_LIMIT, old.followed()).await.map_err(late)??;
        if old.has_moved() {
            *lock(&self.table) = table.clone();
        }
        Ok(table)
    }
}
