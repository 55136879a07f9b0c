//! A `[[table]]` of the config: its keys, which of them go together, and the [`Settings`] that they become.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::check_source_url;
use super::pattern::{Pattern, as_name};
use super::{
    CompactOn, Decimals, Format, LargeNulls, OnBadRecord, Rollup, Secret, Settings, Size, Snapshots, Span, TableType,
    deserializers, is_plain_name, private, reject_first,
};
use crate::schema::assume::{OnReplacedColumn, OnReturningColumn, OnUnknownDefault};
use crate::schema::{partition, sql, stored_name};
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableConfig {
    pub topic: Option<String>,
    pub(super) topic_pattern: Option<String>,
    #[serde(deserialize_with = "deserializers::patterns")]
    except: Vec<String>,
    pub sql: Option<String>,
    pub(super) connector: Option<String>,
    pub(super) source_table: Option<String>,
    pub source: Option<Secret>,
    pub audit_interval: Option<Span>,
    pub history: bool,
    pub iceberg: Option<bool>,
    pub(super) signal_topic: Option<String>,
    pub(super) notification_topic: Option<String>,
    pub group: Option<String>,
    pub(super) transaction_topic: Option<String>,
    pub(super) name: Option<String>,
    #[serde(deserialize_with = "deserializers::names")]
    key: Vec<String>,
    columns: Option<String>,
    #[serde(deserialize_with = "deserializers::choice")]
    format: Option<Format>,
    #[serde(rename = "type", deserialize_with = "deserializers::choice")]
    table_type: Option<TableType>,
    #[serde(deserialize_with = "deserializers::names")]
    partition_by: Vec<String>,
    #[serde(deserialize_with = "deserializers::names")]
    ordering_field: Vec<String>,
    remember_deletes: Option<Span>,
    #[serde(deserialize_with = "deserializers::choice")]
    rollup: BTreeMap<String, Rollup>,
    #[serde(deserialize_with = "deserializers::names")]
    exclude: Vec<String>,
    #[serde(deserialize_with = "deserializers::names")]
    include: Vec<String>,
    types: BTreeMap<String, String>,
    #[serde(deserialize_with = "deserializers::names")]
    hash: Vec<String>,
    pub hash_key: Option<Secret>,
    #[serde(deserialize_with = "deserializers::names")]
    raw: Vec<String>,
    unavailable_value: Option<String>,
    #[serde(deserialize_with = "deserializers::choice")]
    large_nulls: Option<LargeNulls>,
    #[serde(deserialize_with = "deserializers::choice")]
    snapshots: Option<Snapshots>,
    #[serde(deserialize_with = "deserializers::choice")]
    decimals: Option<Decimals>,
    #[serde(deserialize_with = "deserializers::choice")]
    on_bad_record: OnBadRecord,
    #[serde(deserialize_with = "deserializers::choice")]
    on_replaced_column: Option<OnReplacedColumn>,
    #[serde(deserialize_with = "deserializers::choice")]
    on_returning_column: Option<OnReturningColumn>,
    #[serde(deserialize_with = "deserializers::choice")]
    on_unknown_default: Option<OnUnknownDefault>,
    commit_interval: Option<Span>,
    pub commit_records: Option<usize>,
    compact_after_commits: Option<usize>,
    compact_after: Option<Span>,
    #[serde(deserialize_with = "deserializers::choice")]
    compact_on: Option<CompactOn>,
    file_group_size: Option<Size>,
    retain: Option<Span>,
    wait_for_consumers: Option<Span>,
    pub accept_expired_start: bool,
    pub(super) paused: bool,
    /// From the `[source]` section.
    #[serde(skip)]
    pub rows_per_second: Option<u64>,
    #[serde(skip)]
    pub(super) pattern: Option<Pattern>,
}

impl TableConfig {
    pub fn commit_interval(&self) -> Duration {
        let default_seconds = if self.sql.is_some() { 1 } else { 10 };
        self.commit_interval.map_or(Duration::from_secs(default_seconds), |span| span.0)
    }

    /// Whether the table is meant to hold the rows of a source table, in the types that Debezium gives them.
    pub(super) fn mirrors_source(&self) -> bool {
        self.sql.is_none() && self.rollup.is_empty() && !self.reads_binlog()
    }

    fn reads_binlog(&self) -> bool {
        self.format.is_some_and(Format::is_binlog)
    }

    pub(crate) fn compacts_on_spark(&self) -> bool {
        self.compact_on == Some(CompactOn::Spark)
    }

    /// The table's name. A `topic_pattern` has none, since each topic names its own table.
    pub fn fixed_name(&self) -> Option<String> {
        match &self.topic {
            Some(topic) => Some(self.name_for(topic)),
            None => self.name.clone().filter(|_| self.topic_pattern.is_none()),
        }
    }

    pub(super) fn name_for(&self, topic: &str) -> String {
        match (&self.name, &self.pattern) {
            (Some(template), Some(pattern)) => pattern.name_for(topic, template),
            (Some(name), None) => name.clone(),
            (None, _) => as_name(topic),
        }
    }

    /// What the table's ledger records.
    pub fn settings(&self, topic: &str) -> Settings {
        let stored = |names: &[String]| names.iter().map(|name| stored_name(name)).collect();
        Settings {
            name: self.name_for(topic),
            topic: topic.into(),
            sql: self.sql.clone(),
            group: self.group.clone(),
            rollup: self.rollup.iter().map(|(name, rollup)| (stored_name(name), *rollup)).collect(),
            is_matched: self.topic_pattern.is_some(),
            has_source: self.source.is_some(),
            history: self.history,
            key: stored(&self.key),
            columns: self.columns.clone(),
            format: self.format,
            source_table: self.source_table.clone().filter(|_| self.reads_binlog()),
            table_type: self.table_type.unwrap_or_default(),
            is_type_given: self.table_type.is_some(),
            compact_on: self.compact_on,
            partition_by: self
                .partition_by
                .iter()
                .flat_map(|text| text.parse::<partition::Field>())
                .map(|field| field.to_string())
                .collect(),
            ordering_fields: stored(&self.ordering_field),
            remember_deletes_ms: self.remember_deletes.map(Span::ms),
            exclude: stored(&self.exclude),
            include: stored(&self.include),
            types: self
                .types
                .iter()
                .flat_map(|(name, of)| Some((stored_name(name), sql::parse_type(of).ok()?)))
                .collect(),
            hash: stored(&self.hash),
            raw: stored(&self.raw),
            hash_key_digest: self.hash_key.as_ref().map(private::digest),
            unavailable_value: self.unavailable_value.clone(),
            large_nulls: self.large_nulls,
            snapshots: self.snapshots,
            decimals: self.decimals,
            on_bad_record: self.on_bad_record,
            on_replaced_column: self.on_replaced_column,
            on_returning_column: self.on_returning_column,
            on_unknown_default: self.on_unknown_default,
            compact_after_commits: self.compact_after_commits,
            compact_after_ms: self.compact_after.map(Span::ms),
            file_group_bytes: self.file_group_size.map(|size| size.0),
            retain_ms: self.retain.map(Span::ms),
            wait_for_consumers_ms: self.wait_for_consumers.map(Span::ms),
            ..Settings::default()
        }
    }

    /// Checks the keys against each other, and compiles `topic_pattern`.
    pub(super) fn check(&mut self) -> Result<()> {
        self.check_source()?;
        self.check_binlog()?;
        self.check_combinations()?;
        if let Some(url) = &self.source {
            check_source_url(url.expose()).map_err(|error| error.within("`source`"))?;
        }
        for text in &self.partition_by {
            text.parse::<partition::Field>()?;
        }
        for (name, of) in &self.types {
            sql::parse_type(of).map_err(|error| error.within(format!("`types.{name}`")))?;
        }
        let declared = self.columns.as_deref().map(sql::parse_columns).transpose()?;
        self.settings("").check(declared.as_deref())
    }

    /// Checks that the rows come from exactly one of `topic`, `topic_pattern` and `sql`.
    fn check_source(&mut self) -> Result<()> {
        let is_topic_name = |text: &str| {
            !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        match (&self.topic, &self.topic_pattern) {
            (Some(_), Some(_)) => Err(Error::config("`topic` and `topic_pattern` are both set; keep one")),
            _ if self.sql.is_some() => self.check_derived(),
            (None, None) => Err(Error::config("it needs a `topic`, a `topic_pattern` or `sql`")),
            (Some(topic), None) if is_topic_name(topic) => Ok(()),
            (Some(_), None) => Err(Error::config(
                "a `topic` holds only letters, digits, `.`, `_` and `-`; for a regex use `topic_pattern`",
            )),
            (None, Some(pattern)) => {
                self.pattern = Some(Pattern::new(pattern, &self.except, self.name.as_deref())?);
                Ok(())
            }
        }
    }

    fn check_combinations(&self) -> Result<()> {
        reject_first(&[
            (!self.except.is_empty() && self.pattern.is_none(), "`except` has no use without `topic_pattern`"),
            (
                self.source_table.is_some() && self.pattern.is_some(),
                "`source_table` and `topic_pattern` are both set, but each topic has its own source table",
            ),
            (
                self.fixed_name().is_some_and(|name| self.name.is_some() && !is_plain_name(&name)),
                "`name` may hold only letters, digits, `_` and `-`",
            ),
            (
                !self.rollup.is_empty() && !self.ordering_field.is_empty(),
                "a `rollup` counts every record, so it cannot have an `ordering_field`",
            ),
            (
                self.group.as_ref().is_some_and(|name| !is_plain_name(name)),
                "`group` may hold only letters, digits, `_` and `-`",
            ),
            (
                self.transaction_topic.is_some() && self.group.is_none(),
                "`transaction_topic` has no use without `group`",
            ),
            (
                !self.rollup.is_empty() && (self.source.is_some() || self.audit_interval.is_some()),
                "a `rollup` holds other values than its source, so it cannot have a `source` or an `audit_interval`",
            ),
            (!self.rollup.is_empty() && self.history, "a `rollup` cannot have a `history`"),
            (
                self.audit_interval.is_some() && self.source.is_none(),
                "`audit_interval` needs a database to compare with; set `[source] url`",
            ),
            (self.audit_interval.is_some_and(|span| span.0.is_zero()), "`audit_interval` must be more than 0"),
            (self.commit_records == Some(0), "`commit_records` must be at least 1"),
            (self.commit_interval().is_zero(), "`commit_interval` must be more than 0"),
            (self.file_group_size.is_some_and(|size| size.0 == 0), "`file_group_size` must be more than 0"),
            (self.hash_key.is_some() && self.hash.is_empty(), "`hash_key` has no use without `hash`"),
            (self.decimals.is_some() && self.columns.is_none(), "`decimals` has no use without `columns`"),
            (
                self.remember_deletes.is_some() && self.ordering_field.is_empty(),
                "`remember_deletes` has no use without `ordering_field`",
            ),
            (
                self.table_type == Some(TableType::CopyOnWrite)
                    && (self.compact_after.is_some() || self.compact_after_commits > Some(0)),
                "a copy-on-write table has no logs, so `compact_after` and `compact_after_commits` have no use",
            ),
            (
                self.compacts_on_spark()
                    && (self.table_type == Some(TableType::CopyOnWrite) || self.compact_after_commits == Some(0)),
                "`compact_on` has no use in a table that is never compacted",
            ),
            (
                self.compact_after.is_some() && self.compact_after_commits == Some(0),
                "`compact_after` has no use when `compact_after_commits` is 0",
            ),
        ])
    }

    /// Refuses the keys that rest on what only Debezium sends: its types, transactions, signals and exact positions.
    fn check_binlog(&self) -> Result<()> {
        if self.format == Some(Format::Maxwell) && self.columns.is_none() {
            return Err(Error::config("Maxwell's messages carry no types, so `format = \"maxwell\"` needs `columns`"));
        }
        let debezium_only_keys = [
            ("group", self.group.is_some()),
            ("rollup", !self.rollup.is_empty()),
            ("history", self.history),
            ("source", self.source.is_some()),
            ("audit_interval", self.audit_interval.is_some()),
            ("signal_topic", self.signal_topic.is_some()),
        ];
        match debezium_only_keys.iter().find(|(_, is_set)| *is_set && self.reads_binlog()) {
            Some((key, _)) => {
                Err(Error::config(format!("`{key}` needs Debezium's messages, not Canal's or Maxwell's")))
            }
            None => Ok(()),
        }
    }

    fn check_derived(&self) -> Result<()> {
        let topic_only_keys = [
            ("topic", self.topic.is_some()),
            ("topic_pattern", self.topic_pattern.is_some()),
            ("group", self.group.is_some()),
            ("columns", self.columns.is_some()),
            ("format", self.format.is_some()),
            ("ordering_field", !self.ordering_field.is_empty()),
            ("rollup", !self.rollup.is_empty()),
            ("exclude", !self.exclude.is_empty()),
            ("include", !self.include.is_empty()),
            ("types", !self.types.is_empty()),
            ("connector", self.connector.is_some()),
            ("source_table", self.source_table.is_some()),
            ("source", self.source.is_some()),
            ("audit_interval", self.audit_interval.is_some()),
            ("history", self.history),
            ("signal_topic", self.signal_topic.is_some()),
            ("notification_topic", self.notification_topic.is_some()),
            ("hash", !self.hash.is_empty()),
            ("raw", !self.raw.is_empty()),
            ("unavailable_value", self.unavailable_value.is_some()),
            ("large_nulls", self.large_nulls.is_some()),
            ("snapshots", self.snapshots.is_some()),
            ("on_replaced_column", self.on_replaced_column.is_some()),
            ("on_returning_column", self.on_returning_column.is_some()),
            ("on_unknown_default", self.on_unknown_default.is_some()),
            ("accept_expired_start", self.accept_expired_start),
            ("commit_records", self.commit_records.is_some()),
        ];
        match topic_only_keys.iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => {
                Err(Error::config(format!("`{key}` has no use with `sql`, whose query alone makes the rows")))
            }
            None if self.name.is_none() => Err(Error::config("a table with `sql` needs a `name`")),
            None => Ok(()),
        }
    }
}
