//! What the metastore should say of a table: a pure function of its state.

use std::collections::BTreeSet;

use varved_core::schema::{Column, Kind};
use varved_core::{Error, Instant, Result};
use varved_table::table::Table;

use super::place::{self, Place};

#[derive(Debug, Clone)]
pub struct Plan {
    pub shape: Shape,
    pub commit: Instant,
    pub completed: Instant,
}

/// All that a reader by name depends on. Most commits leave it as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub views: Vec<View>,
    pub location: String,
    /// Where the table is, and where it has been.
    pub places: Vec<Place>,
    /// Without the partition keys.
    pub columns: Vec<Column>,
    pub keys: Vec<Column>,
    /// The partitions that have live files. An unpartitioned table has none.
    pub folders: BTreeSet<String>,
    pub are_escaped: bool,
}

/// One of the names under which a table is registered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    pub name: String,
    pub merges_logs: bool,
    pub is_read_optimized: bool,
}

impl Plan {
    /// `None` until the first row has told the table's columns.
    pub fn of(table: &Table) -> Result<Option<Self>> {
        let state = table.state();
        if !state.schema.is_defined() {
            return Ok(None);
        }
        let url = table.storage().url("")?;
        if url.scheme() == "az" {
            return Err(Error::input(format!(
                "Hadoop cannot read {url}; write it as abfss://<container>@<account>.dfs.core.windows.net/<path>"
            )));
        }
        let location = place::location(url.as_str());
        let former = state.former_places.iter().map(|url| Place::new(&place::location(url)));
        let places = former.chain([Place::new(&location)]).collect();

        let mut columns = state.schema.file_columns(state.settings.has_partition_column());
        let take_key = |name: String| match columns.iter().position(|column| column.name == name) {
            Some(at) => columns.remove(at),
            None => Column::new(name, Kind::String),
        };
        let keys: Vec<Column> = state.settings.partition_folders().into_iter().map(take_key).collect();
        let folders = state.slices.values().filter(|_| !keys.is_empty()).map(|slice| slice.partition.clone()).collect();

        let name =
            state.settings.name.to_ascii_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let view = |suffix: &str, merges_logs| View {
            name: format!("{name}{suffix}"),
            merges_logs,
            is_read_optimized: suffix == "_ro",
        };
        let views = match state.settings.is_copy_on_write() {
            true => vec![view("", false)],
            false => vec![view("", true), view("_ro", false), view("_rt", true)],
        };
        let completed = state.last_summary.as_ref().map_or(state.last_commit, |summary| summary.completed);
        let shape = Shape {
            views,
            location,
            places,
            columns,
            keys,
            folders,
            are_escaped: !state.settings.folders.is_unescaped,
        };
        Ok(Some(Self { shape, commit: state.last_commit, completed }))
    }
}
