//! One table: its state, its commits, and every way to read it.

mod changes;
mod dead_letters;
mod history;
pub mod index;
mod inspect;
mod journal;
pub mod layout;
pub mod position;
pub mod publish;
mod pull;
mod read;
mod recover;
pub mod rows;
pub mod state;
pub mod write;

use std::sync::{Arc, Mutex};

pub use changes::{Changes, Event, Note, Op};
pub use dead_letters::DeadLetter;
pub use history::TimelineRow;
pub use inspect::{FileSlice, Location};
pub use pull::Pull;
pub use read::{ReadOptions, Rows, View};
pub use recover::RollBack;

use crate::env::Env;
use crate::ledger::Ledger;
use crate::storage::Storage;
use state::State;

/// An open table. Clones share what has been read of its ledger.
#[derive(Clone)]
pub struct Table(Arc<Inner>);

struct Inner {
    env: Arc<Env>,
    storage: Storage,
    ledger: Box<dyn Ledger>,
    /// Signs this handle's ledger entries.
    writer: String,
    state: Mutex<Arc<State>>,
    /// The last entry known to be on the timeline. Its lock makes this handle's decisions take turns.
    published: tokio::sync::Mutex<u64>,
}

impl Table {
    pub fn env(&self) -> &Arc<Env> {
        &self.0.env
    }

    pub fn storage(&self) -> &Storage {
        &self.0.storage
    }
}
