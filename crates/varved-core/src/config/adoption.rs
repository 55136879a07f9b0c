//! What an adopted table remembers of the time when Hudi wrote it. These types are a stored format.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::Settings;
use crate::schema::Kind;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adoption {
    /// The last time on Hudi's timeline. Instants up to it are not ours, and are no cause for alarm.
    pub after_ms: i64,
    /// `hoodie.properties` as it was, in the terms of table version 8, to hand back.
    pub properties: BTreeMap<String, String>,
    /// The version of Hudi's archived timeline, from which ours counts on.
    pub history_version: u64,
    /// Whether a key of one column is spelled `id:7`.
    pub labels_key: bool,
    /// Whether the table had version 6, whose timeline lies in another folder and has another format.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub had_version_6: bool,
    /// The columns that Hudi Streamer filled from Debezium's envelope, as varved goes on doing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub envelope_columns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket_index: Option<BucketIndex>,
}

/// How Hudi's writer chose a row's file group. varved has an index of its own, and needs this only to hand back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketIndex {
    /// How many buckets each partition has. `None` if no one number explains where the rows were.
    pub buckets: Option<NonZeroU32>,
    /// The columns of the key that are hashed. Empty stands for all.
    pub fields: Vec<String>,
}

/// A column that Hudi Streamer adds to the rows of a Debezium topic.
pub struct EnvelopeColumn {
    pub name: &'static str,
    pub kind: Kind,
    /// The envelope's block that has the value, which is empty for the envelope itself.
    pub block: &'static str,
    pub field: &'static str,
}

impl EnvelopeColumn {
    pub const OPERATION: &str = "_change_operation_type";
    pub const LSN: &str = "_event_lsn";
    /// MySQL's place as one text, `000002.1578`: the binlog file's number and the offset in it.
    pub const SEQUENCE: &str = "_event_seq";
    pub const ALL: &[Self] = &[
        Self::new(Self::OPERATION, Kind::String, "", "op"),
        Self::new("_upstream_event_processed_ts_ms", Kind::Long, "", "ts_ms"),
        Self::new("db_shard_source_partition", Kind::String, "source", "name"),
        Self::new("db_schema_source_partition", Kind::String, "source", "schema"),
        Self::new("_event_origin_ts_ms", Kind::Long, "source", "ts_ms"),
        Self::new("_event_tx_id", Kind::Long, "source", "txId"),
        Self::new(Self::LSN, Kind::Long, "source", "lsn"),
        Self::new("_event_xmin", Kind::Long, "source", "xmin"),
        Self::new("_event_bin_file", Kind::String, "source", "file"),
        Self::new("_event_pos", Kind::Long, "source", "pos"),
        Self::new("_event_row", Kind::Int, "source", "row"),
        Self::new(Self::SEQUENCE, Kind::String, "source", Self::SEQUENCE),
    ];

    const fn new(name: &'static str, kind: Kind, block: &'static str, field: &'static str) -> Self {
        Self { name, kind, block, field }
    }
}

/// How partition folders are spelled. The default is Hive's way: `region=a%2Fb`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Folders {
    /// Whether a folder is named by the value alone, without the column's name.
    pub is_bare: bool,
    pub is_unescaped: bool,
    /// How many slashes each value has, such as 2 in `2026/03/01`.
    pub slashes: usize,
}

impl Folders {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Settings {
    pub fn labels_key(&self) -> bool {
        self.adoption.as_ref().is_some_and(|adoption| adoption.labels_key)
    }

    pub fn bucket_index(&self) -> Option<&BucketIndex> {
        self.adoption.as_ref()?.bucket_index.as_ref()
    }

    /// The columns that come from Debezium's envelope, and not from the source's row.
    pub fn envelope_columns(&self) -> &[String] {
        self.adoption.as_ref().map_or(&[], |adoption| &adoption.envelope_columns)
    }

    /// Whether the table follows a convention of Hudi's writers that a process must know, or else it would store wrong
    /// rows, or publish the table wrongly.
    pub fn has_writer_conventions(&self) -> bool {
        let has_any = |adoption: &Adoption| {
            adoption.had_version_6 || !adoption.envelope_columns.is_empty() || adoption.bucket_index.is_some()
        };
        self.ordering_fields.len() > 1 || self.time_folders.is_some() || self.adoption.as_ref().is_some_and(has_any)
    }

    /// Takes the settings that the config leaves out from an adopted table. No config made that table, so none needs to
    /// repeat what the table says of itself.
    pub(super) fn inherit(&mut self, adopted: &Self) {
        if self.key.is_empty() {
            self.key = adopted.key.clone();
        }
        if self.partition_by.is_empty() {
            self.partition_by = adopted.partition_by.clone();
        }
        if !self.is_type_given {
            self.table_type = adopted.table_type;
        }
        if self.rollup.is_empty() && !self.has_ordering() {
            self.ordering_fields = adopted.ordering_fields.clone();
        }
        self.adoption = adopted.adoption.clone();
        self.folders = adopted.folders;
        self.time_folders = adopted.time_folders.clone();
    }
}
