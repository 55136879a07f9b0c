//! The config file: what it may say, and whether that makes sense.

mod adoption;
mod connector;
mod deserializers;
mod flight;
mod groups;
mod hive;
mod http;
mod iceberg;
mod load;
mod names;
mod pattern;
mod private;
mod settings;
mod source;
mod spark;
mod table;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde::Deserialize;

use crate::env::{DEFAULT_MEMORY_BYTES, MIN_MEMORY_BYTES};
use crate::{Error, Result};
pub use adoption::{Adoption, BucketIndex, EnvelopeColumn, Folders};
pub use connector::{Connector, HEARTBEAT_PREFIX};
pub use flight::FlightConfig;
pub use hive::HiveConfig;
pub use http::HttpConfig;
pub use iceberg::{GlueConfig, IcebergConfig};
pub use names::{is_near_miss, listed, nearest};
pub use settings::{
    CompactOn, DEFAULT_UNAVAILABLE_VALUE, Decimals, Format, LargeNulls, OnBadRecord, Rollup, Settings, Snapshots,
    TableType,
};
pub use source::{SourceConfig, check_source_url};
pub use spark::SparkConfig;
pub use table::TableConfig;
pub use units::{Size, Span};

/// A daemon's config. `docs/reference/config.md` lists the keys.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub warehouse: String,
    memory: Option<Size>,
    pub kafka: Option<KafkaConfig>,
    #[serde(default, deserialize_with = "deserializers::options")]
    pub storage: BTreeMap<String, Secret>,
    pub registry: Option<RegistryConfig>,
    pub http: Option<HttpConfig>,
    pub flight: Option<FlightConfig>,
    pub ledger: Option<LedgerConfig>,
    pub source: Option<SourceConfig>,
    pub hive: Option<HiveConfig>,
    #[serde(default, deserialize_with = "deserializers::section")]
    pub iceberg: Option<IcebergConfig>,
    pub glue: Option<GlueConfig>,
    pub spark: Option<SparkConfig>,
    #[serde(default, rename = "table")]
    pub tables: Vec<TableConfig>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaConfig {
    #[serde(deserialize_with = "deserializers::joined")]
    pub brokers: String,
    pub group: Option<String>,
    /// Whether the processes of one consumer group divide the tables between them.
    #[serde(default)]
    pub replicas: bool,
    #[serde(default, deserialize_with = "deserializers::options")]
    pub options: BTreeMap<String, Secret>,
    pub oauth: Option<OauthConfig>,
    #[serde(default, deserialize_with = "deserializers::section")]
    pub aws: Option<MskConfig>,
}

impl KafkaConfig {
    /// Whether varved makes or fetches the tokens of a SASL/OAUTHBEARER login.
    pub fn has_tokens(&self) -> bool {
        self.oauth.is_some() || self.aws.is_some()
    }
    /// The consumer group that gets a copy of the stored offsets.
    pub fn group(&self) -> &str {
        self.group.as_deref().unwrap_or("varved")
    }

    /// The consumer group that replicas join. It is not [`Self::group`], because a group with members accepts offsets
    /// only from those members, and not during a rebalance.
    pub fn replica_group(&self) -> String {
        format!("{}.replicas", self.group())
    }
}

/// Where SASL/OAUTHBEARER gets its token: a file, or an OAuth 2 server's client-credentials grant.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OauthConfig {
    pub token_file: Option<String>,
    pub token_url: Option<Secret>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub scope: Option<String>,
    pub ca_file: Option<String>,
}

/// The login to Amazon MSK with IAM.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MskConfig {
    pub region: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegistryConfig {
    /// The URL is a secret because it may hold a password. Only AWS Glue's registry can do without one.
    pub url: Option<Secret>,
    pub region: Option<String>,
    #[serde(default, deserialize_with = "deserializers::choice")]
    pub kind: RegistryKind,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ca_file: Option<String>,
}

impl RegistryConfig {
    fn check(&self) -> Result<()> {
        let is_glue = self.kind == RegistryKind::Glue;
        let has_http_login = self.username.is_some() || self.password.is_some() || self.ca_file.is_some();
        reject_first(&[
            (!is_glue && self.url.is_none(), "`[registry]` needs a `url`, or `kind = \"glue\"`"),
            (!is_glue && self.region.is_some(), "`registry.region` has no use without `kind = \"glue\"`"),
            (
                is_glue && has_http_login,
                "AWS Glue's registry takes AWS's credentials, so `username`, `password` and `ca_file` have no use",
            ),
        ])
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LedgerConfig {
    /// The URL is a secret because it may hold a password.
    pub url: Secret,
}

/// The kind of schema registry, which decides how messages name their schemas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RegistryKind {
    #[default]
    Confluent,
    #[serde(rename = "apicurio-2")]
    Apicurio2,
    #[serde(rename = "apicurio-3")]
    Apicurio3,
    Glue,
}

/// Text that must not reach a log.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Whether the secret can be sent as a bearer token in a header.
    fn is_valid_token(&self) -> bool {
        !self.0.is_empty() && self.0.bytes().all(|byte| byte.is_ascii_graphic())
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

    pub fn memory_bytes(&self) -> usize {
        self.memory.map_or(DEFAULT_MEMORY_BYTES, |size| size.0 as usize)
    }

    pub fn has_topics(&self) -> bool {
        self.tables.iter().any(|table| table.sql.is_none())
    }

    /// The `[kafka]` section, if there are tables to share out through it.
    pub fn replicas(&self) -> Option<&KafkaConfig> {
        self.kafka.as_ref().filter(|kafka| kafka.replicas && !self.tables.is_empty())
    }

    /// Whether this config may create a table of this name, which does not exist yet.
    pub fn may_make(&self, name: &str) -> bool {
        self.tables.iter().any(|table| table.fixed_name().is_none_or(|fixed| fixed.eq_ignore_ascii_case(name)))
    }

    /// The table of a topic: the one that names it, or else the first whose pattern matches.
    #[doc(hidden)]
    pub fn table_for(&self, topic: &str) -> Option<&TableConfig> {
        let named = self.tables.iter().find(|table| table.topic.as_deref() == Some(topic));
        let matches = |table: &&TableConfig| table.pattern.as_ref().is_some_and(|pattern| pattern.matches(topic));
        named.or_else(|| self.tables.iter().find(matches))
    }

    /// The table of this name that reads `topic`. Without a topic, the derived table of this name.
    pub fn table_named(&self, name: &str, topic: Option<&str>) -> Option<&TableConfig> {
        match topic {
            Some(topic) => self.table_for(topic).filter(|table| table.name_for(topic) == name),
            None => self.tables.iter().find(|table| table.sql.is_some() && table.name.as_deref() == Some(name)),
        }
    }

    /// Whether a table of this config is published as Iceberg.
    pub fn publishes_iceberg(&self, table: &TableConfig) -> bool {
        self.iceberg.is_some() && table.iceberg != Some(false)
    }

    /// The first key outside the tables in which two configs differ.
    pub fn fixed_key_that_differs(&self, other: &Self) -> Option<&'static str> {
        let Self {
            warehouse,
            memory: _,
            kafka,
            storage,
            registry,
            http,
            flight,
            ledger,
            hive,
            iceberg,
            glue,
            spark,
            source: _,
            tables: _,
        } = self;
        let same = [
            ("warehouse", *warehouse == other.warehouse),
            ("memory", self.memory_bytes() == other.memory_bytes()),
            ("kafka", *kafka == other.kafka),
            ("storage", *storage == other.storage),
            ("registry", *registry == other.registry),
            ("http", *http == other.http),
            ("flight", *flight == other.flight),
            ("ledger", *ledger == other.ledger),
            ("hive", *hive == other.hive),
            ("iceberg", *iceberg == other.iceberg),
            ("glue", *glue == other.glue),
            ("spark", *spark == other.spark),
        ];
        same.into_iter().find(|(_, is_same)| !is_same).map(|(key, _)| key)
    }

    fn checked(mut self) -> Result<Self> {
        if self.warehouse.trim().is_empty() {
            return Err(Error::config("`warehouse` is empty; give a folder or a URL"));
        }
        if self.memory_bytes() < MIN_MEMORY_BYTES {
            return Err(Error::config(format!("`memory` must be at least \"{}MiB\"", MIN_MEMORY_BYTES >> 20)));
        }
        if let Some(registry) = &self.registry {
            registry.check()?;
        }
        if let Some(flight) = &self.flight {
            flight.check()?;
        }
        if let Some(http) = &self.http {
            http.address()?;
        }
        if let Some(hive) = &self.hive {
            hive.check()?;
        }
        if let Some(iceberg) = &self.iceberg {
            iceberg.check()?;
        } else if self.tables.iter().any(|table| table.iceberg == Some(true)) {
            return Err(Error::config("`iceberg = true` in a table needs an `[iceberg]` section, which may be empty"));
        }
        if let Some(glue) = &self.glue {
            glue.check(self.iceberg.is_some())?;
        }
        let has_server = self.flight.is_some() || self.iceberg.as_ref().is_some_and(IcebergConfig::has_catalog);
        if self.tables.is_empty() && !has_server {
            return Err(Error::config("there is no table; add a [[table]] with a `topic`"));
        }
        if self.kafka.as_ref().is_some_and(|kafka| kafka.brokers.trim().is_empty()) {
            return Err(Error::config("`kafka.brokers` is empty; give an address such as \"localhost:9092\""));
        }
        self.share_source()?;
        self.check_tables()?;
        SparkConfig::check(self.spark.as_ref(), &self.tables)?;
        self.check_groups()?;
        Ok(self)
    }

    /// Checks each table, and that no two share a topic or a name.
    fn check_tables(&mut self) -> Result<()> {
        let mut names = BTreeSet::new();
        let mut topics = BTreeSet::new();
        for (index, table) in self.tables.iter_mut().enumerate() {
            let label = table.topic.as_ref().or(table.topic_pattern.as_ref()).or(table.name.as_ref());
            let label = label.cloned().unwrap_or_else(|| (index + 1).to_string());
            table.check().map_err(|error| error.within(format!("table {label}")))?;
            let Some(name) = table.fixed_name() else { continue };
            if let Some(topic) = &table.topic
                && !topics.insert(topic.clone())
            {
                return Err(Error::config(format!(
                    "two tables read the topic `{topic}`; run a second daemon for the other"
                )));
            }
            let history_name = table.history.then(|| history_name(&name));
            for name in [name].into_iter().chain(history_name) {
                if !names.insert(name.clone()) {
                    return Err(Error::config(format!("two tables are named `{name}`; give one another `name`")));
                }
            }
        }
        Ok(())
    }
}

/// The name of the table that keeps a table's history.
pub fn history_name(table: &str) -> String {
    format!("{table}_history")
}

/// Whether a text can name a table or a group, and so a folder.
pub fn is_plain_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Fails with the message of the first mistake that was made. Each is a condition and its message.
fn reject_first(mistakes: &[(bool, &str)]) -> Result<()> {
    match mistakes.iter().find(|(is_made, _)| *is_made) {
        Some((_, message)) => Err(Error::config(message)),
        None => Ok(()),
    }
}
