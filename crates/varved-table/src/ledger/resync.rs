//! What the ledger records of a resync. These types are a stored format, like the entries.

use serde::{Deserialize, Serialize};
use varved_core::Instant;

use super::SourceState;

/// The kinds of snapshot that a running connector takes on request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotKind {
    /// The connector streams no change of any table until it has read this one.
    Blocking,
    /// The connector reads the table in chunks, between changes. It needs a table of signals in the source.
    Incremental,
}

/// In a table that is being reloaded: the resync, whose rows gather in a staging table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resync {
    /// When it began. This also names the staging table.
    pub at: Instant,
    /// Where the staging table begins to read.
    pub from: SourceState,
    /// The snapshot to ask the connector for.
    pub request: Option<SnapshotKind>,
    /// Whether a daemon that can reach the source database reads the rows itself, and asks for no snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prefers_source: bool,
    pub is_requested: bool,
    /// Whether an operator has said that the whole snapshot is in the topic.
    pub is_declared_whole: bool,
    /// Set if the resync reads another topic, so that a cancel can go back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_topic: Option<LeftTopic>,
}

/// The topic that a table read before its resync, and where it stood in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftTopic {
    pub name: String,
    pub source: SourceState,
}

/// In a staging table: what has come of the snapshot. Each text but the names is a position.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reload {
    /// The source's columns before the resync.
    pub former_columns: Vec<String>,
    /// A row of the last snapshot that was read, wholly or in part, before the resync.
    pub read_before: Option<String>,
    /// Whether a seek or a gap has passed over records, among which a snapshot may have begun.
    pub has_skipped: bool,
    /// The first record that had the staging table's columns.
    pub shape_since: Option<String>,
    /// The latest snapshot that marks its rows, as a blocking one does.
    pub marked: Option<MarkedSnapshot>,
    /// How many rows have come from snapshots that do not, as incremental ones do not.
    pub unmarked_rows: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MarkedSnapshot {
    /// The position of one of its rows.
    pub position: String,
    pub rows: u64,
    pub has_first: bool,
    pub has_last: bool,
}

impl Reload {
    /// What is known once rows of the snapshot that was being read may have been passed over or dropped.
    pub(crate) fn after_gap(self) -> Self {
        let read_before = self.marked.map(|marked| marked.position).or(self.read_before);
        Self { read_before, has_skipped: true, marked: None, unmarked_rows: 0, ..self }
    }
    /// How many rows of snapshots have come.
    pub fn rows(&self) -> u64 {
        self.unmarked_rows + self.marked.as_ref().map_or(0, |marked| marked.rows)
    }
}
