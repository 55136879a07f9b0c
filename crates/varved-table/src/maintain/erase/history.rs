//! Every file and key range that a table's history and its savepoints still name.

use std::sync::Arc;

use futures::TryStreamExt;
use varved_core::Result;
use varved_core::schema::Schema;

use super::subject::{Search, Subject};
use crate::ledger::{Change, DataFile, Owners, SortKey};
use crate::read;
use crate::table::Table;
use crate::table::state::TableState;

/// The table's history, cut at each change of schema, and then one era for each savepoint.
pub struct History {
    pub eras: Vec<Era>,
}

/// What was written while the table had one schema. A key's bytes depend on its type, so each era is searched apart.
#[derive(Default)]
pub struct Era {
    pub schema: Arc<Schema>,
    pub files: Vec<Arc<DataFile>>,
    /// The subset of `files` that holds the halves of key changes.
    pub kept_rows: Vec<Arc<DataFile>>,
    /// The keys that the era's ledger entries name as the bounds of key ranges.
    bounds: Vec<SortKey>,
}

impl Era {
    fn of(state: &TableState) -> Self {
        let mut era = Self {
            schema: state.schema.clone(),
            files: state.files().cloned().collect(),
            kept_rows: state.side.kept_rows.clone(),
            bounds: Vec::new(),
        };
        for owners in state.owners.values() {
            era.add_owners(owners);
        }
        era
    }

    fn add_owners(&mut self, owners: &Owners) {
        self.bounds.extend(owners.keys().cloned());
    }
}

impl History {
    pub async fn of(table: &Table, head: &TableState) -> Result<Self> {
        let start = table.state_at_history_start(head).await?;
        let mut eras = Vec::new();
        let mut era = Era::of(&start);
        // A table that has joined a shared ledger begins at an entry of another table, which may be gone.
        let first = start.entry.max(start.retention.pruned + 1);
        let mut entries = std::pin::pin!(table.entries(first..=head.entry));
        while let Some(entry) = entries.try_next().await? {
            // The entry at which the history starts stays in the ledger, but some of its files are gone.
            let has_files = entry.number > start.entry;
            for change in head.changes_in(&entry) {
                let written: Vec<Arc<DataFile>> = match change {
                    Change::Commit(commit) => {
                        if has_files && let Some(schema) = commit.schema.clone() {
                            eras.push(std::mem::replace(&mut era, Era { schema, ..Era::default() }));
                        }
                        for owners in commit.owners.values() {
                            era.add_owners(owners);
                        }
                        let carried = commit.side_files.iter().flat_map(|side| &side.kept_rows);
                        let kept_rows = commit.kept_rows.iter().chain(carried);
                        if has_files {
                            era.kept_rows.extend(kept_rows.filter(|file| file.instant == commit.instant).cloned());
                        }
                        commit.data_files().cloned().collect()
                    }
                    Change::Compacted { bases, .. } => bases.iter().map(|base| base.file.clone()).collect(),
                    _ => continue,
                };
                if has_files {
                    era.files.extend(written);
                } else {
                    let ranges = written.iter().filter_map(|file| file.range.clone());
                    era.bounds.extend(ranges.flat_map(|(least, greatest)| [least, greatest]));
                }
            }
        }
        eras.push(era);
        for savepoint in head.retention.savepoints.values() {
            eras.push(Era::of(&read::saved_state(table, savepoint).await?));
        }
        Ok(Self { eras })
    }

    /// Whether any file or key range of any era may hold the subject.
    pub async fn holds(&self, table: &Table, subject: &Subject<'_>) -> Result<bool> {
        for era in &self.eras {
            let search = Search::new(table, &era.schema, subject)?;
            if era.bounds.iter().any(|bound| search.is_bound(bound)) || search.is_in(&era.files).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
