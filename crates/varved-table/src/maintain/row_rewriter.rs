//! Carrying rows from one state of a table into a new commit, of the same table or of a copy.
//!
//! `alter`, `restore` and `export` share it. The rows get the later schema, and erased keys are left out.

use std::sync::Arc;

use futures::StreamExt;
use varved_core::config::Settings;
use varved_core::schema::meta;
use varved_core::{Instant, Result};

use crate::evolution::RowMigration;
use crate::layout;
use crate::ledger::{DataFile, Erasure, SideFiles};
use crate::rows::{READAHEAD_BYTES, Reader, SortedBatch, SortedStream};
use crate::table::Table;
use crate::table::state::TableState;
use crate::write::Replacement;

/// Reads the files of one state as rows of a later schema.
#[derive(Clone)]
pub struct RowRewriter {
    pub from: Reader,
    pub columns: RowMigration,
    /// The rows of these erasures' keys are left out.
    erasures: Arc<[Arc<Erasure>]>,
}

impl RowRewriter {
    /// `settings` and the reader `to` belong to the later state.
    pub fn new(
        table: &Table,
        old: &TableState,
        settings: &Settings,
        to: &Reader,
        erasures: &[Arc<Erasure>],
    ) -> Result<Self> {
        let name_now = |name: &str| settings.column_for(source_name(&old.settings, name)).map(String::from);
        Ok(Self::with(Reader::new(table, &old.schema)?, to, erasures, name_now))
    }

    /// `name_now` gives the later name of each of the old columns, unless `alter` has dropped it.
    pub fn with(
        from: Reader,
        to: &Reader,
        erasures: &[Arc<Erasure>],
        name_now: impl Fn(&str) -> Option<String>,
    ) -> Self {
        Self { columns: RowMigration::new(&from.schema, to, name_now), from, erasures: erasures.into() }
    }

    fn batch(&self, batch: &SortedBatch) -> Result<SortedBatch> {
        let converted = self.columns.rows(batch)?;
        let keys = converted.text(meta::RECORD_KEY);
        converted.filter(|row| !self.erasures.iter().any(|erasure| erasure.holds(keys.value(row))))
    }

    /// Converts rows that `from` has read.
    pub fn carry(&self, rows: SortedStream) -> SortedStream {
        let rewriter = self.clone();
        rows.map(move |batch| rewriter.batch(&batch?)).boxed()
    }

    /// A log's rows, in which a key may come twice.
    async fn log(&self, file: &DataFile) -> Result<SortedStream> {
        Ok(self.carry(self.from.log(file, READAHEAD_BYTES).await?.rows))
    }

    /// Writes the remembered deletes and kept rows anew, and keeps the dead letters as they are.
    pub async fn side_files(&self, side: &SideFiles, into: &mut Replacement) -> Result<SideFiles> {
        Ok(SideFiles {
            remembered_deletes: self.logs(&side.remembered_deletes, layout::deletes, into).await?,
            kept_rows: self.logs(&side.kept_rows, layout::kept_rows, into).await?,
            dead_letters: side.dead_letters.clone(),
        })
    }

    /// Writes side logs anew, under the names that `path` gives.
    pub async fn logs(
        &self,
        files: &[Arc<DataFile>],
        path: fn(Instant, usize) -> String,
        into: &mut Replacement,
    ) -> Result<Vec<Arc<DataFile>>> {
        let mut copies = Vec::new();
        for file in files {
            copies.extend(into.own_log(path, self.log(file).await?).await?);
        }
        Ok(copies)
    }
}

/// A name under which the source sends a table's column.
pub fn source_name<'a>(settings: &'a Settings, column: &'a str) -> &'a str {
    let renamed = settings.renamed.iter().find(|(_, now)| now.as_deref() == Some(column));
    renamed.map_or(column, |(source, _)| source)
}
