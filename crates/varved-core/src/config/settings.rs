//! The part of a table's config that its ledger stores, so that a table describes itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Adoption, Folders, nearest};
use crate::DeadLetter;
use crate::error::Remedy;
use crate::schema::Kind;
use crate::schema::assume::{OnReplacedColumn, OnReturningColumn, OnUnknownDefault};
use crate::schema::partition::{Field, Transform};
use crate::schema::retype::Conversion;
use crate::schema::sql::Declared;
use crate::schema::{PARTITION_COLUMN, Schema};
use crate::time_folders::TimeFolders;
use crate::{Error, Result};

const DEFAULT_FILE_GROUP_BYTES: u64 = 128 << 20;
const DAY_MS: i64 = 24 * 3600 * 1000;
pub const DEFAULT_UNAVAILABLE_VALUE: &str = "__debezium_unavailable_value";

/// A table's stored settings. Columns have their stored names here, which may differ from the source's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub name: String,
    /// The Kafka topic. It is empty in a derived table, and may be in one from `upsert` or `adopt` until a daemon feeds
    /// it.
    pub topic: String,
    /// The query of a derived table, which has no topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
    /// The tables of one group share a ledger.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    pub table_type: TableType,
    /// Whether the config sets `type`, as opposed to leaving the default. This is not stored.
    #[serde(skip)]
    pub is_type_given: bool,
    /// Whether a `topic_pattern` made the table, so that its settings may name columns that only other tables have.
    pub is_matched: bool,
    /// Whether the daemon can ask the source database for what a record lacks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_source: bool,
    /// Whether every commit also writes the table's history table.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub history: bool,
    /// Whether the history table has yet to take in the rows that were written while it was not kept.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_history_due: bool,
    /// In a history table: the name of the table whose versions it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history_of: Option<String>,
    /// The key's columns. It is empty if the Kafka key names them.
    pub key: Vec<String>,
    pub columns: Option<String>,
    pub format: Option<Format>,
    /// In Canal's and Maxwell's messages: the one source table whose rows are stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_table: Option<String>,
    pub partition_by: Vec<String>,
    /// The columns whose greatest values win, of which the first that differs decides.
    #[serde(rename = "ordering_field", with = "comma_separated")]
    pub ordering_fields: Vec<String>,
    pub remember_deletes_ms: Option<i64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rollup: BTreeMap<String, Rollup>,
    pub exclude: Vec<String>,
    /// The only columns that are stored, beside the key. Empty stands for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<String>,
    /// The types in which some columns are stored, whatever the source sends.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub types: BTreeMap<String, Kind>,
    pub hash: Vec<String>,
    /// Columns that are stored as they are sent, without their logical type.
    pub raw: Vec<String>,
    /// Whether files may still hold values of a column that has since become private.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_purge_due: bool,
    /// False if the rows were written when `hash` matched only a name's exact case.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hashes_any_case: bool,
    /// The key for `hash`, in a table that was made when the config needed none.
    pub generated_hash_key: Option<String>,
    /// Tells whether the config's `hash_key` is still the same, without storing it.
    pub hash_key_digest: Option<String>,
    pub unavailable_value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub large_nulls: Option<LargeNulls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Snapshots>,
    pub decimals: Option<Decimals>,
    pub on_bad_record: OnBadRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_replaced_column: Option<OnReplacedColumn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_returning_column: Option<OnReturningColumn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_unknown_default: Option<OnUnknownDefault>,
    pub compact_after_commits: Option<usize>,
    pub compact_after_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compact_on: Option<CompactOn>,
    pub file_group_bytes: Option<u64>,
    pub retain_ms: Option<i64>,
    pub wait_for_consumers_ms: Option<i64>,
    /// The partitionings that the table has had. This field and the next three are set by `alter`, and never by a
    /// config.
    pub former_partition_by: Vec<Vec<String>>,
    /// Whether the folders have a level for transforms, although there may be none now.
    pub keeps_partition_column: bool,
    /// What has become of the source's columns: a new name, or none.
    pub renamed: BTreeMap<String, Option<String>>,
    /// The latest change of each column's type.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub conversions: BTreeMap<String, Conversion>,
    /// The topic that the table read before `resync` gave it another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub former_topic: Option<String>,
    /// What `adopt` found in the table. It sets `folders` and `time_folders` too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
    #[serde(skip_serializing_if = "Folders::is_default")]
    pub folders: Folders,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_folders: Option<TimeFolders>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CompactOn {
    Varved,
    Spark,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TableType {
    #[default]
    MergeOnRead,
    CopyOnWrite,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Debezium,
    Rows,
    Canal,
    Maxwell,
}

/// How a column's values are merged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rollup {
    Sum,
    Min,
    Max,
    Avg,
    Var,
}

/// What a null over a stored value of TOAST size means, in a type that has no placeholder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LargeNulls {
    /// The update left the value alone.
    Unchanged,
    /// The update set it to null.
    Null,
}

/// Whether a repeated snapshot holds every row of the source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Snapshots {
    /// It does, so the rows that it lacks are deleted.
    Whole,
    /// It may be filtered, so the rows that it lacks stay.
    Partial,
}

/// How a decimal is spelled in a JSON string that has no schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Decimals {
    Base64,
    Text,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnBadRecord {
    #[default]
    DeadLetter,
    Stop,
}

impl Settings {
    pub fn file_group_bytes(&self) -> u64 {
        self.file_group_bytes.unwrap_or(DEFAULT_FILE_GROUP_BYTES)
    }

    pub fn remember_deletes_ms(&self) -> i64 {
        self.remember_deletes_ms.unwrap_or(DAY_MS)
    }

    pub fn retain_ms(&self) -> i64 {
        self.retain_ms.unwrap_or(DAY_MS)
    }

    pub fn wait_for_consumers_ms(&self) -> i64 {
        self.wait_for_consumers_ms.unwrap_or(7 * DAY_MS)
    }

    pub fn has_ordering(&self) -> bool {
        !self.ordering_fields.is_empty()
    }

    pub fn orders_by(&self, column: &str) -> bool {
        self.ordering_fields.iter().any(|name| name == column)
    }

    /// Whether every record is merged with its key's stored row.
    pub fn reads_stored_rows(&self) -> bool {
        self.has_ordering() || !self.rollup.is_empty()
    }

    /// Whether a dead letter only waits for the daemon to read its row from the source, and so is no fault.
    pub fn heals(&self, letter: &DeadLetter) -> bool {
        self.has_source && letter.is_incomplete
    }

    /// Refuses a command that would make a history table tell of versions that never were.
    pub fn require_no_history_table(&self) -> Result<()> {
        let Some(of) = &self.history_of else { return Ok(()) };
        Err(Error::input(format!("{} holds the history of {of}, and changes only with that table", self.name)))
    }

    pub fn is_copy_on_write(&self) -> bool {
        self.table_type == TableType::CopyOnWrite
    }

    pub fn partition_fields(&self) -> Vec<Field> {
        self.partition_by.iter().flat_map(|text| text.parse()).collect()
    }

    pub fn has_partition_column(&self) -> bool {
        self.keeps_partition_column || self.partition_fields().iter().any(|field| field.transform != Transform::Plain)
    }

    /// The partition columns as Hudi knows them, one for each level of folders.
    pub fn partition_folders(&self) -> Vec<String> {
        let plain = self.partition_fields().into_iter().filter(|field| field.transform == Transform::Plain);
        let mut folders: Vec<String> = plain.map(|field| field.column).collect();
        if self.has_partition_column() {
            folders.push(PARTITION_COLUMN.into());
        }
        folders
    }

    /// The table's name for a column of the source, unless it was dropped.
    pub fn column_for<'a>(&'a self, source: &'a str) -> Option<&'a str> {
        self.renamed.get(source).map_or(Some(source), Option::as_deref)
    }

    /// The type that `types` gives a column.
    pub fn type_of(&self, column: &str) -> Option<&Kind> {
        self.types.iter().find(|(name, _)| self.is_same_column(name, column)).map(|(_, kind)| kind)
    }

    pub fn conversion_of(&self, column: &str) -> Option<&Conversion> {
        self.conversions.iter().find(|(name, _)| name.eq_ignore_ascii_case(column)).map(|(_, conversion)| conversion)
    }

    /// The bytes of Debezium's placeholder. As in Debezium, `hex:` may lead.
    pub fn unavailable_value(&self) -> Result<Vec<u8>> {
        let text = self.unavailable_value.as_deref().unwrap_or(DEFAULT_UNAVAILABLE_VALUE);
        let bytes = match text.strip_prefix("hex:") {
            Some(digits) => hex::decode(digits).unwrap_or_default(),
            None => text.into(),
        };
        if bytes.is_empty() {
            return Err(Error::config("`unavailable_value` must be some text, or `hex:` and pairs of hex digits"));
        }
        Ok(bytes)
    }

    /// These settings as the successor of the stored ones. Once a table has columns, some can no longer change.
    pub fn reconciled_with(mut self, stored: Option<&Self>, schema: &Schema) -> Result<Self> {
        if let Some(stored) = stored
            && stored.adoption.is_some()
        {
            self.inherit(stored);
        }
        self.is_type_given = false;
        if let Some(stored) = stored {
            self.keep_fixed(stored, schema)?;
        }
        let defaults = Self::default();
        let stored = stored.unwrap_or(&defaults);
        self.is_history_due = self.history && (stored.is_history_due || (!stored.history && schema.is_defined()));
        self.reconcile_hash(stored, schema)?;
        self.reconcile_exclude(stored, schema)?;
        Ok(self)
    }

    /// Refuses a change of what the stored rows depend on, and takes over what no config sets.
    fn keep_fixed(&mut self, stored: &Self, schema: &Schema) -> Result<()> {
        let has_rows = schema.is_defined();
        let cannot_change = |setting: &str, old: &str, new: &str| {
            Err(Error::config(format!(
                "`{setting}` is {new}, but the table was made with {old}; put it back, or choose a new `name`"
            )))
        };
        if self.history_of != stored.history_of {
            let holds = stored
                .history_of
                .as_ref()
                .map_or("is no history table".into(), |of| format!("holds the history of {of}"));
            return Err(Error::config(format!("the table {} exists, and {holds}; choose another `name`", stored.name)));
        }
        if has_rows && self.sql.is_some() != stored.sql.is_some() {
            let describe = |settings: &Self| if settings.sql.is_some() { "a query" } else { "none" };
            return cannot_change("sql", describe(stored), describe(self));
        }
        if has_rows && !self.keeps_rollups_of(stored, schema) {
            return cannot_change("rollup", &json!(stored.rollup).to_string(), &json!(self.rollup).to_string());
        }
        if !stored.topic.is_empty() && self.topic != stored.topic {
            return Err(other_topic(stored, &self.topic));
        }
        if has_rows && self.table_type != stored.table_type {
            return cannot_change("type", &json!(stored.table_type).to_string(), &json!(self.table_type).to_string());
        }
        if has_rows && self.partition_by != stored.partition_by {
            // A config may lag behind `alter`.
            if !stored.former_partition_by.contains(&self.partition_by) {
                return Err(Error::config(format!(
                    "`partition_by` is {:?}, but the table was made with {:?}; put it back, or run `varved alter` first",
                    self.partition_by, stored.partition_by
                )));
            }
            self.partition_by = stored.partition_by.clone();
        }
        // Hudi's properties hold the name.
        self.name = stored.name.clone();
        self.former_partition_by = stored.former_partition_by.clone();
        self.renamed = stored.renamed.clone();
        self.conversions = stored.conversions.clone();
        self.former_topic = stored.former_topic.clone();
        self.keeps_partition_column = stored.keeps_partition_column;
        Ok(())
    }

    /// Whether every stored rollup stays as it is. More columns may be rolled up later, and a rollup that never had an
    /// effect may go.
    fn keeps_rollups_of(&self, stored: &Self, schema: &Schema) -> bool {
        let has_effect = |name: &str, rollup: &Rollup| {
            let Some(index) = schema.index_of(name) else { return false };
            let is_usable = schema.columns[index].kind.is_number() || matches!(rollup, Rollup::Min | Rollup::Max);
            is_usable && schema.key.iter().all(|key| key != name)
        };
        stored.rollup.iter().all(|(name, rollup)| self.rollup.get(name) == Some(rollup) || !has_effect(name, rollup))
    }

    /// Checks the column names against each other, and against `columns` if there is one.
    pub fn check(&self, declared: Option<&[Declared]>) -> Result<()> {
        self.unavailable_value()?;

        let partition_columns: Vec<String> = self.partition_fields().into_iter().map(|field| field.column).collect();
        let rolled_up: Vec<String> = self.rollup.keys().cloned().collect();
        let typed: Vec<String> = self.types.keys().cloned().collect();
        let lists = [
            ("types", &typed[..]),
            ("rollup", &rolled_up[..]),
            ("key", &self.key[..]),
            ("partition_by", &partition_columns),
            ("ordering_field", &self.ordering_fields),
            ("hash", &self.hash),
        ];
        let declared: Option<Vec<String>> =
            declared.map(|columns| columns.iter().map(|column| column.column().name).collect());
        let declared: Option<Vec<&str>> = declared.as_ref().map(|names| names.iter().map(String::as_str).collect());
        for (setting, names) in lists {
            for (at, name) in names.iter().enumerate() {
                let is_named =
                    |column: &&str| column == name || (setting == "hash" && self.is_same_column(name, column));
                let clash = if names[..at].contains(name) {
                    "twice".into()
                } else if self.excludes(name) {
                    "and so does `exclude`".into()
                } else if !matches!(setting, "key" | "types") && self.withholds(name, &self.key) {
                    "but `include` does not".into()
                } else if setting == "types" && self.hashes(name) {
                    "and so does `hash`, which stores text".into()
                } else if matches!(setting, "ordering_field" | "rollup") && self.hashes(name) {
                    "and so does `hash`, which would destroy its order".into()
                } else if setting == "rollup" && self.key.contains(name) {
                    "which is part of the key".into()
                } else if let Some(columns) = &declared
                    && !columns.iter().any(is_named)
                {
                    let nearest = nearest(name, columns.iter().copied()).unwrap_or_default();
                    format!("but `columns` does not; the nearest is `{nearest}`")
                } else {
                    continue;
                };
                return Err(Error::config(format!("`{setting}` names `{name}` {clash}")));
            }
        }
        let Some(columns) = declared else { return Ok(()) };
        if let Some(name) = self.raw.iter().find(|name| !columns.contains(&name.as_str())) {
            let nearest = nearest(name, columns).unwrap_or_default();
            return Err(Error::config(format!(
                "`raw` names `{name}` but `columns` does not; the nearest is `{nearest}`"
            )));
        }
        Ok(())
    }
}

impl Format {
    /// Whether it is Canal's or Maxwell's, which both pass on MySQL's binlog with no envelope of Debezium's.
    pub fn is_binlog(self) -> bool {
        matches!(self, Self::Canal | Self::Maxwell)
    }
}

/// The refusal of a config that gives a stored table another topic.
fn other_topic(stored: &Settings, configured: &str) -> Error {
    let topic = &stored.topic;
    if stored.former_topic.as_deref() == Some(configured) {
        return Error::config(format!(
            "the table reads {topic} now, and no longer {configured}; give it a [[table]] with `topic = \"{topic}\"` and \
             `name = \"{}\"`, put {configured} in the `except` of any pattern that matches it, and reload",
            stored.name
        ));
    }
    let resync = Remedy::new("resync", &["--topic", configured]);
    Error::config(format!(
        "`topic` is {configured:?}, but the table was made with {topic:?}; put it back, or choose a new `name`. If the \
         source table was renamed, run {resync}"
    ))
    .with_remedies([resync])
}

/// Stores a list of columns as Hudi does: as one text with commas between, or as null. No stored name has a comma.
mod comma_separated {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(names: &[String], to: S) -> Result<S::Ok, S::Error> {
        (!names.is_empty()).then(|| names.join(",")).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<String>, D::Error> {
        let joined = Option::<String>::deserialize(from)?;
        Ok(joined.iter().flat_map(|names| names.split(',')).map(String::from).collect())
    }
}
