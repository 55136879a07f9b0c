//! What a table remembers of the history of its source's columns.
//!
//! Debezium sends no DDL with the rows, so each change shows only as a new shape of the records. And shapes do not come
//! in order: a partition can lag, and a connector sends records again after a crash. So a table notes where it has seen
//! each column, and where it has missed it:
//!
//! ```text
//! position   10        20      30
//! shape      (id, v)   (id)    (id, v)
//!                      absent  seen
//! ```
//!
//! In whatever order these three come, the `v` at 30 is a new column, and the value at 10 belongs to one that is gone.
//!
//! These types are a stored format: fields are only ever added, with defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Fill, Schema, SourceShape};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The source's newest shape. It is empty until a record with a schema has arrived.
    pub newest: SourceShape,
    /// The history of each column, by the table's name for it.
    pub lives: BTreeMap<String, ColumnHistory>,
    /// The renames, oldest first. None is ever removed, so a later schema's list starts with an earlier one's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<Alias>,
    /// The keys that the table had before, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_keys: Vec<FormerKey>,
    /// How often `resync` has reloaded the table. Each time, the rest of the lineage starts afresh.
    #[serde(skip_serializing_if = "is_zero")]
    pub reloads: u32,
    pub answers: Answers,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// The history of one column.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnHistory {
    /// The earliest record that is known to have it.
    pub seen: StreamPosition,
    /// The position of a record before `seen` that lacks the column. A value from before it belongs to another column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub absent: Option<String>,
    /// A later record that lacks it, if the source has dropped it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<StreamPosition>,
    #[serde(skip_serializing_if = "Fill::is_null")]
    pub fill: Fill,
    /// How many other columns have had this name.
    pub generation: u32,
    /// Set if rows of this generation were stored before it was known to be a new one. They are the rows after this
    /// position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_after: Option<String>,
}

/// A place in the stream. It is empty for a column that only other writers have brought.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamPosition {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<String>,
    /// The offset in each partition, for records that have no positions.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub offsets: BTreeMap<i32, i64>,
}

/// Another name under which records carry a column, since the source renamed it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    pub name: String,
    /// The table's present name for the column.
    pub column: String,
    /// After this position, the name is free for another column.
    #[serde(default)]
    pub until: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerKey {
    pub columns: Vec<String>,
    /// The position of the first record under the next key.
    pub until: Option<String>,
    /// Whether the table was emptied when the key changed.
    pub was_emptied: bool,
}

/// What `alter` was told about changes that the records leave ambiguous. Each answer waits for the record that needs
/// it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Answers {
    /// The old name of each renamed column, by its new name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub renamed: BTreeMap<String, String>,
    /// Columns that are new, whatever had their place or their name.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub added: BTreeSet<String>,
    /// Columns that stay the same, however often records lack them. This answer is never used up.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kept: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fills: BTreeMap<String, Fill>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<NewKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewKey {
    pub columns: Vec<String>,
    /// Whether the table is emptied, for a snapshot to fill it again.
    pub empties: bool,
}

impl StreamPosition {
    pub fn is_empty(&self) -> bool {
        self.position.is_none() && self.offsets.is_empty()
    }
}

impl Lineage {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn generation(&self, column: &str) -> u32 {
        self.lives.get(column).map_or(0, |life| life.generation)
    }

    /// Whether the source is known to have dropped a column.
    pub fn is_dropped(&self, column: &str) -> bool {
        self.lives.get(column).is_some_and(|life| life.dropped.is_some())
    }

    /// What older rows hold in a column, unless the source has dropped it.
    pub fn fill(&self, column: &str) -> &Fill {
        self.lives.get(column).filter(|life| life.dropped.is_none()).map_or(&Fill::Null, |life| &life.fill)
    }

    /// The present name of a column that had this one in an earlier lineage, if the source has renamed it since.
    pub fn renamed_since(&self, earlier: &Self, name: &str) -> Option<&str> {
        if self.reloads != earlier.reloads {
            return None;
        }
        let mut later = self.aliases.iter().skip(earlier.aliases.len());
        later.find(|alias| alias.name == name).map(|alias| alias.column.as_str())
    }

    /// Whether the column `now` only has the place of the one that an earlier lineage calls `then`, and is another.
    pub fn is_replaced_since(&self, earlier: &Self, then: &str, now: &str) -> bool {
        self.reloads == earlier.reloads && earlier.generation(then) != self.generation(now)
    }

    /// Whether the table has been emptied since an earlier lineage.
    pub fn was_emptied_since(&self, earlier: &Self) -> bool {
        self.former_keys.iter().skip(earlier.former_keys.len()).any(|key| key.was_emptied)
    }
}

impl Schema {
    /// The lineage, for changing. Copies of a schema share one lineage, so this may clone it.
    pub fn lineage_mut(&mut self) -> &mut Lineage {
        Arc::make_mut(&mut self.lineage)
    }

    /// Takes a column out, with its history.
    pub fn remove_column(&mut self, name: &str) {
        self.columns.retain(|column| column.name != name);
        let lineage = self.lineage_mut();
        lineage.lives.remove(name);
        for column in &mut lineage.newest.columns {
            column.stored_as.take_if(|stored| stored == name);
        }
    }

    /// Renames a column. It must not be part of the key, and no other column may have the new name.
    pub fn rename_column(&mut self, from: &str, to: &str) {
        let columns = self.columns.iter_mut().map(|column| &mut column.name);
        let lineage = Arc::make_mut(&mut self.lineage);
        let aliased = lineage.aliases.iter_mut().map(|alias| &mut alias.column);
        let sent = lineage.newest.columns.iter_mut().flat_map(|column| &mut column.stored_as);
        for name in columns.chain(aliased).chain(sent).filter(|name| *name == from) {
            *name = to.into();
        }
        if let Some(life) = lineage.lives.remove(from) {
            lineage.lives.insert(to.into(), life);
        }
    }
}
