//! What the ledger records of a table's history, of those who hold on to it, and of its moves. These types are a
//! stored format, like the entries.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varved_core::Instant;

use super::DataFile;
use crate::storage::StoredFile;

/// Where a table's history begins. Every file that the table needed after this entry is kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryStart {
    /// The first entry of the history. It always has a checkpoint.
    pub entry: u64,
    /// The last commit up to that entry: the earliest instant for time travel and pulls.
    pub commit: Instant,
    /// The first instant that Hudi's active timeline needs: that commit, or a plan that was pending.
    pub active_from: Instant,
    /// The oldest log that was live. Hudi's history needs no earlier instant.
    pub oldest_log: Instant,
    /// When a clean moved the start here.
    pub set_at: Instant,
}

/// Hudi's archived timeline.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The instants before this one are no longer active.
    pub before: Instant,
    /// The history start that the archive has reached. The entries before that are no longer needed.
    pub entry: u64,
    pub version: u64,
    pub file: StoredFile,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    /// The last commit that the consumer has had.
    pub position: Instant,
    /// When the consumer last reported its position.
    pub seen: Instant,
    /// Until its first pull is acknowledged: the commit that this pull reaches, from which the next will go on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_pull: Option<Instant>,
}

/// The deletes that named consumers had yet to pull when an erasure ended the history, those of the erased rows among
/// them. With these and the live rows, a pull needs nothing else of that history.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedDeletes {
    /// The earliest position from which they make a pull complete.
    pub since: Instant,
    /// The erasure's commit.
    pub until: Instant,
    /// Logs of keys alone. The ledger has no key range for them, since it would name an erased key.
    pub files: Vec<Arc<DataFile>>,
}

/// A remote reader's hold on history. Until a time, the history's start stays at or below an entry and a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadLease {
    pub entry: u64,
    pub commit: Instant,
    pub until: Instant,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Savepoint {
    pub commit: Instant,
    pub created: Instant,
    /// The table's state then, in the form of a checkpoint.
    pub file: StoredFile,
}

/// A move to other storage. Both places are URLs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redirect {
    pub from: String,
    pub to: String,
    pub stage: Stage,
    pub writer_only: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The files are copied while the table is written.
    Copying,
    /// Writers wait while the last files are copied.
    Sealed,
    /// The table is at the destination.
    Active,
    /// The move is given up, and its copy is being deleted.
    Cancelled,
}

impl Stage {
    pub fn word(self) -> &'static str {
        match self {
            Self::Copying => "copying",
            Self::Sealed => "sealed",
            Self::Active => "active",
            Self::Cancelled => "cancelled",
        }
    }
}
