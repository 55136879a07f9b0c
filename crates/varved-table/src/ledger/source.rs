//! How far a table has read its source. These types are a stored format, like the entries.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varved_core::Instant;

use super::Resync;
use super::Seen;

/// The Kafka offsets of one partition that a commit covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OffsetRange {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// The first offset.
    pub from: i64,
    /// The offset after the last.
    pub to: i64,
}

/// The next offset to read, by partition.
pub type Offsets = BTreeMap<i32, i64>;

/// Where a table stands in its topic, and what it must remember of the records before that.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceState {
    pub offsets: Offsets,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The last record read in each partition. A broker that has lost records no longer has these.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub last_records: BTreeMap<i32, LastRecord>,
    /// How many seeks there have been. Records that were read before a seek are void after it.
    pub seeks: u64,
    /// The topic's ends when it was found to have grown. Until they are reached, one key can have records waiting in
    /// two partitions, and only their positions order them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settles_at: Offsets,
    /// For a partition whose last record was a delete: the key's hash, by which its tombstone is known.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub last_deletes: BTreeMap<i32, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncate: Option<Truncate>,
    /// The source's position when the schema last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_position: Option<String>,
    /// What a derived table's rows come from. `None` while it is only partly up to date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub derived: Option<Derivation>,
    /// In a group: the furthest record of each partition, by which those that are sent again are known.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub marks: BTreeMap<i32, Mark>,
    /// In a group: the transaction topic has nothing before these offsets that is still needed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub boundaries: Offsets,
    /// Set by a seek to the latest record, until a reader has asked Kafka where the topic ended at this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skips_to_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resync: Option<Arc<Resync>>,
    /// `None` until a record teaches the table something.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<Arc<Seen>>,
}

impl SourceState {
    pub fn seen(&self) -> Arc<Seen> {
        self.seen.clone().unwrap_or_default()
    }
}

/// The furthest record that a group's table has read in a partition.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub place: Option<String>,
    pub source_ms: i64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_truncate: bool,
    /// A hash of its transaction's id, and its number in that transaction. The two halves of a key change share a place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_transaction: Option<(u64, u64)>,
}

/// The last record that a table has read in a partition, with the epoch of the leader that wrote it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastRecord {
    pub offset: i64,
    pub epoch: i32,
}

/// What a derived table's rows are the result of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Derivation {
    /// A hash of the query, and of its sources' ids and schemas.
    pub fingerprint: u64,
    /// The last commit of each source, by its name.
    pub sources: BTreeMap<String, Instant>,
}

/// The latest truncate in the source's order. Older rows may still be waiting in other partitions.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Truncate {
    pub partition: i32,
    pub offset: i64,
    pub position: Option<String>,
}
