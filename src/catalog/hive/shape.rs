//! What the metastore should say of a table, worked out from the table's state alone.

use std::collections::BTreeSet;

use varved_core::Result;
use varved_core::schema::{Column, Kind};
use varved_table::table::Table;
use varved_table::table::state::TableState;

use crate::catalog::location::{Location, for_hadoop, known_locations};
use crate::catalog::name_in_catalog;

/// All that a reader by name depends on. Most commits leave it as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub views: Vec<View>,
    pub location: String,
    /// Where the table is, and where it has been.
    pub known_locations: Vec<Location>,
    /// The columns other than the partition keys.
    pub columns: Vec<Column>,
    /// The partition keys.
    pub keys: Vec<Column>,
    /// The partitions that have live files. An unpartitioned table has none.
    pub folders: BTreeSet<String>,
    /// Whether the values in `folders` are percent-encoded.
    pub are_escaped: bool,
    pub iceberg_name: Option<String>,
}

/// One of the names under which a table is registered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    pub name: String,
    pub merges_logs: bool,
    pub is_read_optimized: bool,
}

impl Shape {
    /// `iceberg_name` is the name of the table's Iceberg entry, if it has one.
    pub fn of(table: &Table, state: &TableState, iceberg_name: Option<String>) -> Result<Self> {
        table.storage().require_named_account()?;
        let location = for_hadoop(table.storage().url("")?.as_str());
        let known_locations = known_locations(table, state)?;
        let mut columns = state.schema.file_columns(state.settings.has_partition_column());
        let take_key = |name: String| match columns.iter().position(|column| column.name == name) {
            // Such a folder is named by a part of the column's time, which is no value of the column's type.
            Some(at) if state.settings.time_folders.is_some() => Column::new(columns.remove(at).name, Kind::String),
            Some(at) => columns.remove(at),
            None => Column::new(name, Kind::String),
        };
        let keys: Vec<Column> = state.settings.partition_folders().into_iter().map(take_key).collect();
        let mut folders = BTreeSet::new();
        if !keys.is_empty() {
            folders = state.slices.values().map(|slice| slice.partition.clone()).collect();
        }
        let are_escaped = !state.settings.folders.is_unescaped;
        Ok(Self {
            views: views_of(state),
            location,
            known_locations,
            columns,
            keys,
            folders,
            are_escaped,
            iceberg_name,
        })
    }
}

/// As in Hudi's own sync, a merge-on-read table also has a read-optimized name and a real-time name.
fn views_of(state: &TableState) -> Vec<View> {
    let name = name_in_catalog(state);
    if state.settings.is_copy_on_write() {
        return vec![View { name, merges_logs: false, is_read_optimized: false }];
    }
    vec![
        View { name: name.clone(), merges_logs: true, is_read_optimized: false },
        View { name: format!("{name}_ro"), merges_logs: false, is_read_optimized: true },
        View { name: format!("{name}_rt"), merges_logs: true, is_read_optimized: false },
    ]
}
