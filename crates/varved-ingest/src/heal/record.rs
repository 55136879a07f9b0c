//! What a daemon remembers of a table's audits.
//!
//! None of it decides anything about the table's rows, so it is a plain file and not a ledger entry. A doubt is stored
//! before the table goes on past its cause, so that a kill loses none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use varved_core::schema::stored_name;
use varved_core::{Error, Result};
use varved_database::SourceTable;
use varved_table::ledger::{OWN_FOLDER, Offsets};
use varved_table::table::Table;
use varved_table::table::state::TableState;
use xxhash_rust::xxh3::xxh3_64;

use crate::audit::{Audited, stored_column};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AuditRecord {
    table_id: String,
    /// When the last audit of all rows ended.
    pub audited_ms: Option<i64>,
    /// The source's time at the start of the last audit that left no difference.
    pub proved_equal_ms: Option<i64>,
    /// How many differences the last audit of all rows could not repair.
    pub differences: u64,
    pub why_unrepaired: Option<String>,
    /// The columns that the last audit did not compare, each with the reason.
    pub skipped_columns: Vec<String>,
    /// How many rows have ever been repaired.
    pub repaired_rows: u64,
    pub last_repair: Option<LastRepair>,
    /// Why an audit is due.
    pub doubt: Option<String>,
    pub(super) unproved: Option<UnprovedRepair>,
    /// The definition at the last audit, or when the table was first seen.
    pub(super) definition: Option<Definition>,
    /// The source's definition for which an audit has last begun a resync.
    pub(super) resynced_for: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastRepair {
    pub at_ms: i64,
    /// Why the source was asked.
    pub cause: String,
    pub missing: u64,
    pub extra: u64,
    pub changed: u64,
}

/// A repair that had no proof. Until the table has passed it, records may come that are older than its rows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct UnprovedRepair {
    /// The source's time after its reading.
    pub read_ms: i64,
    /// The table's offsets at its last audit. `None` if the first audit after the repair is still to come.
    pub audited_at: Option<Offsets>,
}

/// A change of either side's definition may have changed rows without an event.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Definition {
    pub source_hash: u64,
    pub table_hash: u64,
    pub source_columns: Vec<String>,
    /// For each of those: a hash of its type.
    source_types: Vec<u64>,
    /// Whether the source has a column that only the connector can have left out.
    pub has_unsent_column: bool,
}

impl Definition {
    pub fn of(source: &SourceTable, state: &TableState) -> Self {
        let declared = Vec::from_iter(source.columns.iter().map(|column| (&column.name, &column.declared)));
        let source_text = format!("{declared:?} {:?} {}", source.key, source.storage_version);
        // A type that follows its values changes with no change in the source.
        let lineage = &state.schema.lineage;
        let stored = state.schema.columns.iter().map(|column| {
            let kind = if column.is_fitted { String::new() } else { column.kind.to_string() };
            format!("{} {kind} {} {}", column.name, lineage.generation(&column.name), lineage.is_dropped(&column.name))
        });
        let table_text = format!("{:?} {}", Vec::from_iter(stored), lineage.reloads);
        let is_unsent = |name: &str| {
            let is_wanted =
                state.settings.column_for(name).is_some() && !state.settings.withholds(name, &state.schema.key);
            is_wanted && stored_column(state, name).is_none()
        };
        Self {
            source_hash: xxh3_64(source_text.as_bytes()),
            table_hash: xxh3_64(table_text.as_bytes()),
            source_columns: source.columns.iter().map(|column| stored_name(&column.name)).collect(),
            source_types: source.columns.iter().map(|column| xxh3_64(column.declared.as_bytes())).collect(),
            has_unsent_column: source
                .columns
                .iter()
                .any(|column| column.of.is_some() && is_unsent(&stored_name(&column.name))),
        }
    }

    /// The source's columns that had another type in an earlier definition.
    pub fn retyped_since(&self, earlier: &Self) -> Vec<String> {
        let earlier_types = BTreeMap::from_iter(earlier.source_columns.iter().zip(&earlier.source_types));
        let columns = self.source_columns.iter().zip(&self.source_types);
        let retyped = columns.filter(|(name, now)| earlier_types.get(name).is_some_and(|then| then != now));
        retyped.map(|(name, _)| name.clone()).collect()
    }
}

fn path() -> String {
    format!("{OWN_FOLDER}/audit.json")
}

impl AuditRecord {
    /// A file that cannot be parsed, or is another table's, counts as none.
    pub async fn read(table: &Table) -> Result<Self> {
        let stored = table.storage().get(&path()).await?.and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        let table_id = table.state().id.clone();
        Ok(stored.filter(|stored| stored.table_id == table_id).unwrap_or(Self { table_id, ..Self::default() }))
    }

    /// Writes nothing into a folder that has been deleted or replaced.
    pub(super) async fn write(&self, table: &Table) -> Result<()> {
        if !table.is_still_there().await? {
            return Ok(());
        }
        table.storage().put(&path(), serde_json::to_vec(self).map_err(Error::internal)?).await
    }

    pub(super) fn note_repairs(&mut self, audited: &Audited, cause: &str, at_ms: i64) {
        if audited.repaired > 0 {
            let Audited { missing, extra, changed, .. } = *audited;
            self.repaired_rows += audited.repaired;
            self.last_repair = Some(LastRepair { at_ms, cause: cause.into(), missing, extra, changed });
        }
    }
}
