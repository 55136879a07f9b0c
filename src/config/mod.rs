//! The config file: what it may say, and whether that makes sense.

mod load;
mod settings;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;

use crate::env::{DEFAULT_MEMORY_BYTES, MIN_MEMORY_BYTES};
use crate::error::{Error, Result};
use crate::schema::{partition, sql, stored_name};
pub use settings::{Decimals, Format, OnBadRecord, Settings, TableType};
pub use units::{Size, Span};

/// A daemon's config. `docs/config.md` lists the keys.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) warehouse: String,
    memory: Option<Size>,
    pub(crate) kafka: Option<KafkaConfig>,
    #[serde(default, deserialize_with = "load::options")]
    pub(crate) storage: BTreeMap<String, Secret>,
    pub(crate) registry: Option<RegistryConfig>,
    #[serde(default, rename = "table")]
    pub(crate) tables: Vec<TableConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaConfig {
    #[serde(deserialize_with = "load::joined")]
    pub brokers: String,
    pub group: Option<String>,
    #[serde(default, deserialize_with = "load::options")]
    pub options: BTreeMap<String, Secret>,
    pub oauth: Option<OauthConfig>,
}

/// Where SASL/OAUTHBEARER gets its token: a file, or an OAuth 2 server's client-credentials grant.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OauthConfig {
    pub token_file: Option<String>,
    pub token_url: Option<Secret>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub scope: Option<String>,
    pub ca_file: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegistryConfig {
    /// It may hold a password.
    pub url: Secret,
    #[serde(default)]
    pub kind: RegistryKind,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ca_file: Option<String>,
}

/// Which registry it is, and so how messages name their schemas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RegistryKind {
    #[default]
    Confluent,
    #[serde(rename = "apicurio-2")]
    Apicurio2,
    #[serde(rename = "apicurio-3")]
    Apicurio3,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableConfig {
    pub topic: Option<String>,
    topic_pattern: Option<String>,
    name: Option<String>,
    #[serde(deserialize_with = "load::names")]
    key: Vec<String>,
    columns: Option<String>,
    format: Option<Format>,
    #[serde(rename = "type")]
    table_type: TableType,
    #[serde(deserialize_with = "load::names")]
    partition_by: Vec<String>,
    ordering_field: Option<String>,
    remember_deletes: Option<Span>,
    #[serde(deserialize_with = "load::names")]
    exclude: Vec<String>,
    #[serde(deserialize_with = "load::names")]
    hash: Vec<String>,
    pub hash_key: Option<Secret>,
    #[serde(deserialize_with = "load::names")]
    raw: Vec<String>,
    unavailable_value: Option<String>,
    decimals: Option<Decimals>,
    on_bad_record: OnBadRecord,
    commit_interval: Option<Span>,
    pub commit_records: Option<usize>,
    compact_after_commits: Option<usize>,
    compact_after: Option<Span>,
    file_group_size: Option<Size>,
    retain: Option<Span>,
    wait_for_consumers: Option<Span>,
    #[serde(skip)]
    pattern: Option<Regex>,
}

/// Text that must not reach a log.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<redacted>")
    }
}

impl Config {
    /// Reads a TOML or YAML file, with the environment's `VARVED_*` variables and `${NAME}` references.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        load::file(path, &load::environment()).and_then(Self::checked).map_err(|error| error.within(path.display()))
    }

    /// Reads TOML text. The environment plays no part.
    pub fn from_toml(text: &str) -> Result<Self> {
        load::text(text, config::FileFormat::Toml, &BTreeMap::new())?.checked()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory.map_or(DEFAULT_MEMORY_BYTES, |size| size.0 as usize)
    }

    /// The table of a topic: the one that names it, or else the first whose pattern matches.
    #[doc(hidden)]
    pub fn table_for(&self, topic: &str) -> Option<&TableConfig> {
        let named = self.tables.iter().find(|table| table.topic.as_deref() == Some(topic));
        // Kafka's own topics and Debezium's heartbeats start with two underscores.
        let matches = |table: &&TableConfig| {
            !topic.starts_with("__") && table.pattern.as_ref().is_some_and(|pattern| pattern.is_match(topic))
        };
        named.or_else(|| self.tables.iter().find(matches))
    }

    fn checked(mut self) -> Result<Self> {
        if self.warehouse.trim().is_empty() {
            return Err(Error::config("`warehouse` is empty; give a folder or a URL"));
        }
        if self.memory_bytes() < MIN_MEMORY_BYTES {
            return Err(Error::config(format!("`memory` must be at least \"{}MiB\"", MIN_MEMORY_BYTES >> 20)));
        }
        if self.tables.is_empty() {
            return Err(Error::config("there is no table; add a [[table]] with a `topic`"));
        }
        if self.kafka.as_ref().is_some_and(|kafka| kafka.brokers.trim().is_empty()) {
            return Err(Error::config("`kafka.brokers` is empty; give an address such as \"localhost:9092\""));
        }
        let (mut names, mut topics) = (BTreeSet::new(), BTreeSet::new());
        for (number, table) in self.tables.iter_mut().enumerate() {
            let place = format!(
                "table {}",
                table.topic.as_ref().or(table.topic_pattern.as_ref()).unwrap_or(&(number + 1).to_string())
            );
            table.check().map_err(|error| error.within(&place))?;
            let Some(topic) = &table.topic else { continue };
            if !topics.insert(topic.clone()) {
                return Err(Error::config(format!(
                    "two tables read the topic `{topic}`; run a second daemon for the other"
                )));
            }
            if !names.insert(table.name_for(topic)) {
                return Err(Error::config(format!(
                    "two tables are named `{}`; give one another `name`",
                    table.name_for(topic)
                )));
            }
        }
        Ok(self)
    }
}

impl TableConfig {
    pub fn commit_interval(&self) -> Duration {
        self.commit_interval.map_or(Duration::from_secs(10), |span| span.0)
    }

    fn name_for(&self, topic: &str) -> String {
        self.name.clone().unwrap_or_else(|| topic.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"))
    }

    /// What the table's ledger records.
    pub fn settings(&self, topic: &str) -> Settings {
        let stored = |names: &[String]| names.iter().map(|name| stored_name(name)).collect();
        Settings {
            name: self.name_for(topic),
            topic: topic.into(),
            is_matched: self.topic_pattern.is_some(),
            key: stored(&self.key),
            columns: self.columns.clone(),
            format: self.format,
            table_type: self.table_type,
            partition_by: self
                .partition_by
                .iter()
                .flat_map(|text| text.parse::<partition::Field>())
                .map(|field| field.to_string())
                .collect(),
            ordering_field: self.ordering_field.as_deref().map(stored_name),
            remember_deletes_ms: self.remember_deletes.map(Span::ms),
            exclude: stored(&self.exclude),
            hash: stored(&self.hash),
            raw: stored(&self.raw),
            hash_key_digest: self.hash_key.as_ref().map(settings::digest),
            unavailable_value: self.unavailable_value.clone(),
            decimals: self.decimals,
            on_bad_record: self.on_bad_record,
            compact_after_commits: self.compact_after_commits,
            compact_after_ms: self.compact_after.map(Span::ms),
            file_group_bytes: self.file_group_size.map(|size| size.0),
            retain_ms: self.retain.map(Span::ms),
            wait_for_consumers_ms: self.wait_for_consumers.map(Span::ms),
            ..Settings::default()
        }
    }

    fn check(&mut self) -> Result<()> {
        let is_made_of = |text: &str, others: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        match (&self.topic, &self.topic_pattern) {
            (Some(_), Some(_)) => return Err(Error::config("`topic` and `topic_pattern` are both set; keep one")),
            (None, None) => return Err(Error::config("it needs a `topic` or a `topic_pattern`")),
            (Some(topic), None) if !is_made_of(topic, "._-") => {
                return Err(Error::config(
                    "a `topic` holds only letters, digits, `.`, `_` and `-`; for a regex use `topic_pattern`",
                ));
            }
            (None, Some(pattern)) => {
                let whole = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
                self.pattern =
                    Some(whole.map_err(|error| Error::config(format!("`topic_pattern` is no regex: {error}")))?);
            }
            _ => {}
        }
        let unusable = [
            (
                self.name.is_some() && self.pattern.is_some(),
                "`name` and `topic_pattern` are both set, but each topic names its own table",
            ),
            (
                self.name.as_ref().is_some_and(|name| !is_made_of(name, "_-")),
                "`name` may hold only letters, digits, `_` and `-`",
            ),
            (self.commit_records == Some(0), "`commit_records` must be at least 1"),
            (self.commit_interval().is_zero(), "`commit_interval` must be more than 0"),
            (self.file_group_size.is_some_and(|size| size.0 == 0), "`file_group_size` must be more than 0"),
            (self.hash_key.is_some() && self.hash.is_empty(), "`hash_key` has no use without `hash`"),
            (self.decimals.is_some() && self.columns.is_none(), "`decimals` has no use without `columns`"),
            (
                self.remember_deletes.is_some() && self.ordering_field.is_none(),
                "`remember_deletes` has no use without `ordering_field`",
            ),
            (
                self.table_type == TableType::CopyOnWrite
                    && (self.compact_after.is_some() || self.compact_after_commits > Some(0)),
                "a copy-on-write table has no logs, so `compact_after` and `compact_after_commits` have no use",
            ),
            (
                self.compact_after.is_some() && self.compact_after_commits == Some(0),
                "`compact_after` has no use when `compact_after_commits` is 0",
            ),
        ];
        if let Some((_, why)) = unusable.iter().find(|(is_so, _)| *is_so) {
            return Err(Error::config(why));
        }
        self.partition_by.iter().try_for_each(|text| text.parse::<partition::Field>().map(drop))?;
        let declared = self.columns.as_deref().map(sql::parse_columns).transpose()?;
        self.settings("").check(declared.as_deref())
    }
}
