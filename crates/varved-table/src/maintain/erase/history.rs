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

pub struct History {
    pub eras: Vec<Era>,
}

/// What was written while the table had one schema. A key's bytes depend on its type, so each era is searched on its own.
#[derive(Default)]
pub struct Era {
    pub schema: Arc<Schema>,
    pub files: Vec<Arc<DataFile>>,
    /// Those of the files that hold the halves of key changes.
    pub kept_rows: Vec<Arc<DataFile>>,
    /// The keys that its ledger entries name.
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
        state.owners.values().for_each(|owners| era.add_owners(owners));
        era
    }

    fn add_owners(&mut self, owners: &Owners) {
        self.bounds.extend(owners.keys().cloned());
    }
}

impl History {
    pub async fn of(table: &Table, head: &TableState) -> Result<Self> {
        let floor = table.state_at_history_start(head).await?;
        let mut eras = Vec::new();
        let mut era = Era::of(&floor);
        let mut entries = std::pin::pin!(table.entries(floor.entry.max(1)..=head.entry));
        while let Some(entry) = entries.try_next().await? {
            // The floor's own entry stays, but some of its files are gone.
            let has_files = entry.number > floor.entry;
            for change in head.changes_in(&entry) {
                let written: Vec<Arc<DataFile>> = match change {
                    Change::Commit(commit) => {
                        if let Some(schema) = commit.schema.clone().filter(|_| has_files) {
                            eras.push(std::mem::replace(&mut era, Era { schema, ..Era::default() }));
                        }
                        commit.owners.values().for_each(|owners| era.add_owners(owners));
                        let carried = commit.side_files.iter().flat_map(|side| &side.kept_rows);
                        let kept_rows = commit.kept_rows.iter().chain(carried);
                        era.kept_rows
                            .extend(kept_rows.filter(|file| has_files && file.instant == commit.instant).cloned());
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

    /// Whether any of it may hold the subject.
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
