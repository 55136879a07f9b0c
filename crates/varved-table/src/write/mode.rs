//! The kinds of write, which differ in where their records come from.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::{DataFile, Derivation};

/// Where the records of a commit come from.
#[derive(Clone)]
pub enum WriteMode {
    /// The topic's next records, which move the offsets.
    Stream(Force, NextPositions),
    /// Rows from no topic. In a derived table, the derivation says what they bring it up to.
    Batch(Option<Derivation>),
    /// Rows that no merge rule applies to: those of a repair, and the versions in a history table.
    Settled,
    /// The dead letters of the file at `path`. They are older than the stored rows may be, so they must also be
    /// compared with the `deletes` that were committed since.
    Replay { path: String, deletes: Vec<Arc<DataFile>> },
}

impl WriteMode {
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(..))
    }

    pub fn is_replay(&self) -> bool {
        matches!(self, Self::Replay { .. })
    }
}

/// Whether records stop waiting for those of other partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Force {
    No,
    /// Every partition that does not wait has been read to its end. One that does may have more than the batch holds.
    Drained,
    /// Nothing more will come.
    All,
}

/// By partition: the position of the first record that has been read and is left for a later commit.
pub type NextPositions = BTreeMap<i32, String>;
