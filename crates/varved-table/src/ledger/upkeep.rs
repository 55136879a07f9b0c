//! What the ledger records of a table's history, and of those who hold on to it. A stored format, like the entries.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use varved_core::Instant;

use super::Offsets;
use crate::storage::StoredFile;

/// Where a table's history begins. Every file that the table needed after this entry is kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryStart {
    /// It has a checkpoint.
    pub entry: u64,
    /// The last commit up to that entry: the earliest instant for time travel and pulls.
    pub commit: Instant,
    /// The first instant that Hudi's active timeline needs: that commit, or a plan that was pending.
    pub active_from: Instant,
    /// The oldest log that was live. Hudi's history needs no earlier instant.
    pub oldest_log: Instant,
    /// When a clean set it.
    pub set_at: Instant,
}

/// Hudi's archived timeline.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The instants before this one are no longer active.
    pub before: Instant,
    /// The floor that it has reached. The entries before that are no longer needed.
    pub entry: u64,
    pub version: u64,
    pub file: StoredFile,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    /// The last commit that it has had.
    pub position: Instant,
    /// When it last said so.
    pub seen: Instant,
}

/// Until a time, the floor stays at or below an entry and a commit.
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

/// Keys that were erased, as keyed hashes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    pub at: Instant,
    /// Where the table stood in its topic.
    pub offsets: Offsets,
    pub topic_id: Option<String>,
    pub secret: String,
    /// Sixteen bits of each key's plain hash, which spare most other keys the keyed one.
    pub hints: BTreeSet<u16>,
    /// Each with the source's position of its row.
    pub keys: BTreeMap<String, Option<String>>,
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
    Copying,
    Sealed,
    Active,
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
