//! What a table has learnt from the records that it has read. These types are a stored format, as those of `entry` are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varved_core::changes::SourceName;
use varved_core::config::LargeNulls;
use varved_core::position::Chronology;

use super::DataFile;
use super::Reload;

/// The facts about a topic that later records are judged by. None of it is a value from a row.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    /// The greatest position in each partition. Only a record before one of these can be older than a stored row.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub furthest: BTreeMap<i32, String>,
    /// The latest time of the source in any change. The rows of snapshots have only the time of their reading.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest_ms: Option<i64>,
    /// When an incremental snapshot last read a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scanned_ms: Option<i64>,
    /// When the source last began a new binlog, whose positions start again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_ms: Option<i64>,
    /// When a key was last found in two partitions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scattered_ms: Option<i64>,
    /// The time of the last transaction in which two rows shared a key, as a deferred constraint allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubled_ms: Option<i64>,
    /// The time of a transaction that inserted a key which had a row, and did not delete that row. The source must have
    /// lost its rows without an event. A snapshot or a truncate clears this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inserted_over_ms: Option<i64>,
    /// Whether a row that lost on `ordering_field` has been kept. Such a row is needed until its key changes again, so
    /// from then on a file of kept rows goes only when a writer has renewed those in it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_outranked_rows: bool,
    /// The furthest position of a create that lost on `ordering_field`. A truncate from before it, which may still lie
    /// unread in another partition, would have let it win.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outranked_create: Option<String>,
    /// Whether a partition may hold records older than those read, so that deletes must be remembered.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_catching_up: bool,
    /// The hash of the first source table that a record named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_table: Option<u32>,
    /// The first source table that a record named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_name: Option<SourceName>,
    /// Whether records have named another source table too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_routed: bool,
    /// Whether a row has come under a Kafka key that is not the table's key.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_other_keys: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<SeenSnapshots>,
    /// The columns that have held a value of TOAST size, of a type that may have no placeholder.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub large_columns: BTreeSet<String>,
    /// The columns in which a placeholder has come. A null in one of these is a null.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub placeholder_columns: BTreeSet<String>,
    /// What `varved answer` said of nulls over large values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub large_nulls: Option<LargeNulls>,
    /// Whether an update has come with its row, which shows that MongoDB's connector looks documents up.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_whole_updates: bool,
    /// Until a whole update has come: the updates that had no document and await their key's next record. Each key's
    /// hash maps to the update's partition and offset.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub awaiting: BTreeMap<u64, (i32, i64)>,
    /// In a table with no key: the run of the connector that sent the first row of a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_run: Option<u64>,
    /// Set in the staging table of a resync, and in no other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reload: Option<Reload>,
}

impl Seen {
    pub fn chronology(&self) -> Chronology {
        Chronology::new(self.restarted_ms, self.snapshots.as_ref().and_then(|snapshots| snapshots.initial.as_deref()))
    }
}

/// Where the connector's snapshots began and ended. Each text is a position.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenSnapshots {
    /// The snapshot with which the topic began.
    pub initial: Option<String>,
    /// The earliest change, or first or last row of a snapshot. A snapshot after it is not the first.
    pub earliest: Option<String>,
    /// The latest row that was marked as a snapshot's first.
    pub opened: Option<String>,
    /// The run that ended the latest finished snapshot.
    pub ended: Option<SnapshotRun>,
    /// The last row of the snapshot before that one.
    pub ended_before: Option<String>,
    /// The start of the latest snapshot that the stored rows have been compared with.
    pub settled: Option<String>,
    /// Whether the snapshot that has ended lacks stored rows, so that the table waits for an answer.
    pub is_in_doubt: bool,
    /// The latest run of each partition.
    pub runs: BTreeMap<i32, SnapshotRun>,
    /// In a topic of several source tables: the earliest record of each, by the hash of its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shards: BTreeMap<u32, String>,
    /// In such a topic: the source tables that have had another snapshot since they were compared, with a row of it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub repeats: BTreeMap<u32, String>,
    /// Where snapshots have no place: the latest row that was marked as a snapshot's last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub closed: Option<String>,
}

/// A partition's latest unbroken run of snapshot rows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotRun {
    /// The positions of its first and its last row.
    pub first: String,
    pub last: String,
    pub first_offset: i64,
    pub last_offset: i64,
    /// Whether the run has ended.
    pub is_over: bool,
    /// Whether the partition had earlier records, which have not been compared with the run.
    pub follows_records: bool,
}

/// The fingerprints of the records that one commit added to a rollup or to a table with no key, as
/// sorted little-endian 64-bit numbers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counted {
    pub file: Arc<DataFile>,
    /// The greatest position among those records.
    pub furthest: String,
}
