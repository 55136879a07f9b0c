//! The list of a table's changes of schema. It is worked out from the commits, and outlives them in the checkpoints.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use varved_core::Instant;
use varved_core::schema::{Column, ColumnIndex, Schema};

use super::state::TableState;
use crate::ledger::Commit;
use crate::maintain::source_name;

/// Every checkpoint holds the list, so its length has a bound.
const MOST_LISTED: usize = 500;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SchemaChanges {
    /// The latest changes, oldest first.
    pub latest: Vec<SchemaChange>,
    /// How many there have been in all.
    pub count: u64,
}

/// One change of one column, or of the key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchemaChange {
    /// The commit that made it.
    pub instant: Instant,
    /// `added`, `dropped`, `dropped in the source`, `replaced`, `renamed`, `retyped` or `key`.
    pub change: String,
    /// The column's name afterwards, or its last name. A change of the key has none.
    pub column: Option<String>,
    /// The type, the name or the key before.
    pub from: Option<String>,
    /// The type, the name or the key afterwards.
    pub to: Option<String>,
}

impl fmt::Display for SchemaChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.column {
            Some(column) => write!(f, "column `{column}` was {}", self.change)?,
            None => f.write_str("the key changed")?,
        }
        match (&self.from, &self.to) {
            (Some(from), Some(to)) => write!(f, " from {from} to {to}"),
            (None, Some(kind)) | (Some(kind), None) => write!(f, " ({kind})"),
            (None, None) => Ok(()),
        }
    }
}

impl SchemaChanges {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn add(&mut self, changes: Vec<SchemaChange>) {
        self.count += changes.len() as u64;
        self.latest.extend(changes);
        self.latest.drain(..self.latest.len().saturating_sub(MOST_LISTED));
    }
}

/// The changes that a commit makes to a table in this state. A table's first columns are no change.
pub(crate) fn made_by(commit: &Commit, state: &TableState) -> Vec<SchemaChange> {
    let old = &state.schema;
    let Some(new) = commit.schema.as_ref().filter(|new| old.is_defined() && new.is_defined()) else {
        return Vec::new();
    };
    let settings = commit.settings.as_ref().unwrap_or(&state.settings);
    let mut changes = Vec::new();
    let mut note = |change: &str, column: Option<&str>, from: Option<String>, to: Option<String>| {
        let column = column.map(String::from);
        changes.push(SchemaChange { instant: commit.instant, change: change.into(), column, from, to });
    };
    let type_of = |column: &Column| Some(column.kind.to_string());

    let places = ColumnIndex::of(&new.columns);
    let mut carried_on = BTreeSet::new();
    for before in old.own_columns() {
        let altered = if commit.settings.is_some() && settings.renamed != state.settings.renamed {
            settings.column_for(source_name(&state.settings, &before.name))
        } else {
            Some(before.name.as_str())
        };
        let name = altered.map(|name| new.lineage.renamed_since(&old.lineage, name).unwrap_or(name));
        let Some(after) = name.and_then(|name| places.find(name)).map(|place| &new.columns[place]) else {
            note("dropped", Some(&before.name), type_of(&before), None);
            continue;
        };
        carried_on.insert(after.name.as_str());
        if after.name != before.name {
            note("renamed", Some(&after.name), Some(before.name.clone()), Some(after.name.clone()));
        }
        if new.lineage.is_replaced_since(&old.lineage, &before.name, &after.name) {
            note("replaced", Some(&after.name), type_of(&before), type_of(after));
        } else if after.kind != before.kind {
            note("retyped", Some(&after.name), type_of(&before), type_of(after));
        }
        if new.lineage.is_dropped(&after.name) && !old.lineage.is_dropped(&before.name) {
            note("dropped in the source", Some(&after.name), None, None);
        }
    }
    for added in new.own_columns().iter().filter(|column| !carried_on.contains(column.name.as_str())) {
        note("added", Some(&added.name), None, type_of(added));
    }
    if new.key != old.key {
        note("key", None, Some(key_of(old)), Some(key_of(new)));
    }
    changes
}

fn key_of(schema: &Schema) -> String {
    if schema.is_keyless() { "none".into() } else { format!("({})", schema.key.join(", ")) }
}
