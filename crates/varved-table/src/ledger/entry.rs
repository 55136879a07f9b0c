//! What the ledger's entries say. These types are a stored format: fields are only ever added, with defaults.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varved_core::Instant;
use varved_core::config::Settings;
use varved_core::schema::Schema;

use super::{Archive, CommitKind, Consumer, Counted, Erasure, HistoryStart, ReadLease, Redirect, Savepoint, Seen};
use crate::hudi::timeline::Action;
use crate::storage::StoredFile;

/// Changes that take effect together.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub number: u64,
    /// New for every opening of a table, so that a writer knows its own entry when it reads it back.
    pub writer: String,
    pub changes: Vec<TableChange>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableChange {
    /// The table's id.
    pub table: String,
    pub change: Change,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "an entry holds a few changes, so their size does not matter")]
pub enum Change {
    /// Creates the table, or changes its settings.
    Configure(Arc<Settings>),
    Commit(Arc<Commit>),
    /// Plans the compaction of these file groups' slices, as they are now.
    Plan {
        instant: Instant,
        groups: Vec<String>,
        /// The planner's `ENCODER_VERSION`.
        #[serde(default)]
        encoder: u32,
    },
    /// Says how a pending plan is to be executed from now on.
    Assign {
        instant: Instant,
        to: Runner,
    },
    /// Completes a plan, with a new base file for each of its groups.
    Compacted {
        instant: Instant,
        completed: Instant,
        bases: Vec<GroupFile>,
    },
    /// The instant will never commit, so its files may be deleted. A pending plan is withdrawn.
    Abort(Instant),
    /// An operator moved the offsets.
    Seek {
        at: Instant,
        #[serde(rename = "cursor")]
        source: SourceState,
    },
    /// Asks other writers to wait for this one's commit, or with no writer ends that.
    Reserve(Option<String>),
    /// Moves a named consumer, or forgets it.
    Consumer {
        name: String,
        to: Option<Consumer>,
    },
    /// Makes a savepoint, or deletes it.
    Savepoint {
        name: String,
        to: Option<Savepoint>,
    },
    /// Keeps files for a remote reader.
    Lease(ReadLease),
    /// Gives up the history before a floor. Its files are deleted afterwards.
    Clean {
        instant: Instant,
        #[serde(rename = "floor")]
        start: HistoryStart,
        /// The entries up to this one go at once, without waiting for the archive.
        pruned: u64,
    },
    /// Moves instants to Hudi's history. Their files are deleted afterwards.
    Archive(Archive),
    /// Takes a move to its next stage. With none, the table has arrived, or a move is cancelled and cleared up.
    Redirect(Option<Redirect>),
}

/// Where a plan's base files come from. Every try must put the same bytes under their names, so it changes only while
/// nobody can be writing them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runner {
    /// Any varved process merges the slices.
    #[default]
    Varved,
    /// Spark is to merge them, and no result has been picked.
    Spark,
    /// Any varved process copies the files of this result.
    Staged(Vec<Staged>),
}

/// A base file that Spark wrote elsewhere, and that has been checked.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staged {
    pub from: String,
    pub base: GroupFile,
}

/// New rows, and the offsets that they came from.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, remote = "Self")]
pub struct Commit {
    #[serde(flatten)]
    pub kind: CommitKind,
    pub instant: Instant,
    pub completed: Instant,
    /// Each range starts where the table's offsets stood.
    pub offsets: Vec<OffsetRange>,
    /// Where the table stands afterwards.
    #[serde(rename = "cursor")]
    pub source: SourceState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Arc<Schema>>,
    /// Set by `alter` and by `adopt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<Arc<Settings>>,
    /// The partitions whose folders no longer fit those settings.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub void_partitions: Vec<String>,
    /// Logs of existing groups, and base files of new ones. On a Copy-on-Write table all are base files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<GroupFile>,
    /// Key ranges that changed hands, by partition. In a `replacecommit`, all the ranges of those partitions.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub owners: BTreeMap<String, Owners>,
    pub upserts: u64,
    /// The keys that ceased to exist, apart from those that only moved.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deletes: Vec<Arc<DataFile>>,
    /// Rows that are no longer live, and that a later record may need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_rows: Option<Arc<DataFile>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<Arc<DataFile>>,
    /// In a rollup: the records that it counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted: Option<Counted>,
    /// The paths of the files of dead letters that this commit replayed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replayed: Vec<String>,
    /// In place of all that the table had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub side_files: Option<SideFiles>,
    /// No earlier instant can be read after it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ends_history: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub erasures: Vec<Arc<Erasure>>,
}

/// What a table keeps beside its rows. Each list is oldest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SideFiles {
    pub remembered_deletes: Vec<Arc<DataFile>>,
    pub kept_rows: Vec<Arc<DataFile>>,
    pub dead_letters: Vec<Arc<DataFile>>,
}

impl SideFiles {
    pub fn all(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.remembered_deletes.iter().chain(&self.kept_rows).chain(&self.dead_letters)
    }
}

/// What the timeline says of a commit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Summary {
    pub instant: Instant,
    pub completed: Instant,
    pub entry: u64,
    pub is_replace: bool,
    pub upserts: u64,
    pub deletes: u64,
    pub dead_letters: u64,
    pub offsets: Vec<OffsetRange>,
}

impl Commit {
    pub fn summary(&self, entry: u64) -> Summary {
        Summary {
            instant: self.instant,
            completed: self.completed,
            entry,
            is_replace: self.kind.is_replace(),
            upserts: self.upserts,
            deletes: self.deletes.iter().map(|file| file.rows).sum(),
            dead_letters: self.dead_letters.iter().map(|file| file.rows).sum(),
            offsets: self.offsets.clone(),
        }
    }

    pub fn action(&self, settings: &Settings) -> Action {
        if self.kind.is_replace() { Action::ReplaceCommit } else { Action::of_writes(settings) }
    }

    /// Every file that it wrote, apart from filters.
    pub fn data_files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.files
            .iter()
            .map(|written| &written.file)
            .chain(&self.deletes)
            .chain(&self.kept_rows)
            .chain(&self.dead_letters)
            .chain(self.counted.iter().map(|counted| &counted.file))
            .chain(self.side_files.iter().flat_map(SideFiles::all).filter(|file| file.instant == self.instant))
    }
}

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
    /// By partition. A broker that has lost records no longer has these.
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
    /// In a derived table, unless it is only partly up to date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub derived: Option<Derivation>,
    /// In a group: the furthest record of each partition, by which those that are sent again are known.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub marks: BTreeMap<i32, Mark>,
    /// In a group: the transaction topic has nothing before these offsets that is still needed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub boundaries: Offsets,
    /// `None` until a record teaches the table something.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<Arc<Seen>>,
}

impl SourceState {
    pub fn seen(&self) -> Arc<Seen> {
        self.seen.clone().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub place: Option<String>,
    pub source_ms: i64,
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
    /// Of the query, and of its sources' ids and schemas.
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GroupFile {
    pub group: String,
    pub partition: String,
    pub file: Arc<DataFile>,
}

/// A base file or a log, or a file of our own in the shape of a log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataFile {
    pub instant: Instant,
    #[serde(flatten)]
    pub stored: StoredFile,
    pub rows: u64,
    /// How many of the rows were new to the file group.
    pub inserts: u64,
    /// The keys in its delete block.
    pub deletes: u64,
    /// The least and greatest key that it holds or deletes.
    pub range: Option<(SortKey, SortKey)>,
    /// Where its filter lies in its commit's file of filters. Without this, the filter has a file of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter_at: Option<Range<u64>>,
    /// What its rows' own columns take in memory, or 0 if that is unknown.
    #[serde(default)]
    pub plain_bytes: u64,
    /// Of a base file's columns, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bounds: BTreeMap<String, Bounds>,
}

/// What some values of a column lie within.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    /// `None` if all are null.
    pub range: Option<(SortKey, SortKey)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_nulls: bool,
}

impl DataFile {
    /// A file of which only the count of rows is known.
    pub fn new(instant: Instant, stored: StoredFile, rows: u64) -> Self {
        let bounds = BTreeMap::new();
        Self { instant, stored, rows, inserts: 0, deletes: 0, range: None, filter_at: None, plain_bytes: 0, bounds }
    }

    pub fn path(&self) -> &str {
        &self.stored.path
    }

    pub fn holds_dead_letters(&self) -> bool {
        self.path().ends_with(".jsonl")
    }

    pub fn is_base(&self) -> bool {
        self.path().ends_with(".parquet")
    }
}

/// Cuts a partition's keys into ranges. Each entry runs from its key to the next one, and names the open group that
/// takes the range's new keys, if it has one yet. Keys below the first entry have none.
pub type Owners = BTreeMap<SortKey, Option<String>>;

/// A key, as bytes that compare as its values do.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SortKey(pub Vec<u8>);

impl From<SortKey> for String {
    fn from(key: SortKey) -> Self {
        hex::encode(&key.0)
    }
}

impl TryFrom<String> for SortKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text).ok().map(Self).ok_or("a key is not hex")
    }
}
