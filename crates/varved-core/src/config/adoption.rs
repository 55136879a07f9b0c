//! What an adopted table remembers of the time when Hudi wrote it. These types are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Settings;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adoption {
    /// The last time on Hudi's timeline. Instants up to it are not ours, and are no cause for alarm.
    pub after_ms: i64,
    /// `hoodie.properties` as it was, to hand back.
    pub properties: BTreeMap<String, String>,
    /// The version of Hudi's archived timeline, from which ours counts on.
    pub history_version: u64,
    /// Whether a key of one column is spelled `id:7`.
    pub labels_key: bool,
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
        if self.rollup.is_empty() {
            self.ordering_field = self.ordering_field.take().or_else(|| adopted.ordering_field.clone());
        }
        self.adoption = adopted.adoption.clone();
        self.folders = adopted.folders;
    }
}
