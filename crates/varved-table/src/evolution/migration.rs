//! Rows that were stored under one schema of a table, as rows of a later one.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, ColumnIndex, Schema, convert, meta};
use varved_core::{Instant, Result, position};

use crate::rows::{Reader, SortedBatch};

/// Converts stored rows from one schema to a later one, following renames, replaced columns and new defaults.
#[derive(Clone)]
pub struct RowMigration {
    from: Arc<Schema>,
    to: Arc<Schema>,
    /// A reader of the later schema.
    reader: Reader,
    /// The source of each column of the later schema.
    sources: Arc<[Source]>,
}

/// Where a column's values come from. Each place is among the earlier schema's columns.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Column(usize),
    /// The first of these two that is not null.
    Either(usize, usize),
    /// The source added the column since.
    Added,
    /// The source dropped this column since, and added another of its name.
    Replaced(usize),
}

impl RowMigration {
    /// The reader has the later schema. `altered` gives the name that `alter` has since given to an earlier column, or
    /// `None` if it has dropped the column.
    pub fn new(from: &Arc<Schema>, reader: &Reader, altered: impl Fn(&str) -> Option<String>) -> Self {
        let to = &reader.schema;
        let places = ColumnIndex::of(&to.columns);
        let mut sources = vec![Source::Added; to.columns.len()];
        for (old, column) in from.columns.iter().enumerate() {
            let Some(name) = altered(&column.name) else { continue };
            let renamed = to.lineage.renamed_since(&from.lineage, &name);
            let Some(new) = places.find(renamed.unwrap_or(&name)) else { continue };
            // A column that was renamed to the name of a dropped one takes that one's place.
            if renamed.is_some() || sources[new] == Source::Added {
                let is_same = from.lineage.generation(&column.name) == to.lineage.generation(&to.columns[new].name);
                sources[new] = if is_same { Source::Column(old) } else { Source::Replaced(old) };
            }
        }
        Self { from: from.clone(), to: to.clone(), reader: reader.clone(), sources: sources.into() }
    }

    /// Makes a column fall back on an earlier one, in the rows in which it would be null.
    pub fn fall_back(&mut self, column: &str, earlier: &str) {
        if let Some((new, other)) = self.to.index_of(column).zip(self.from.index_of(earlier))
            && let Source::Column(old) = self.sources[new]
        {
            Arc::make_mut(&mut self.sources)[new] = Source::Either(old, other);
        }
    }

    /// Whether a column has the values that it had, and prints them as it did.
    pub fn keeps(&self, name: &str) -> bool {
        self.to.index_of(name).is_some_and(|new| match self.sources[new] {
            Source::Column(old) => self.from.columns[old].kind.keeps_spelling(&self.to.columns[new].kind),
            _ => false,
        })
    }

    /// The name of an earlier column, if it is still there.
    pub fn new_name(&self, earlier: &str) -> Option<&str> {
        let old = self.from.index_of(earlier)?;
        let takes_it = |source: &Source| match *source {
            Source::Column(place) => place == old,
            Source::Either(first, second) => first == old || second == old,
            Source::Added | Source::Replaced(_) => false,
        };
        self.sources.iter().position(takes_it).map(|new| self.to.columns[new].name.as_str())
    }

    /// Whether any row can gain or lose a value.
    pub fn changes_values(&self) -> bool {
        self.to.columns.iter().zip(self.sources.iter()).any(|(column, source)| match source {
            Source::Added => self.to.lineage.fill(&column.name).is_value(),
            Source::Replaced(_) => true,
            Source::Column(_) | Source::Either(..) => false,
        })
    }

    /// Converts rows. They stay in their order, which is no longer that of their keys if the key has changed.
    pub fn rows(&self, batch: &SortedBatch) -> Result<SortedBatch> {
        let mut columns = batch.rows.columns()[..meta::COUNT].to_vec();
        for (column, source) in self.to.columns.iter().zip(self.sources.iter()) {
            columns.push(self.values(batch, column, *source)?);
        }
        if !self.to.has_keys_of(&self.from) {
            columns[meta::RECORD_KEY] =
                Arc::new(KeyCodec::new(&self.to)?.record_keys(&columns[meta::COUNT..], batch.len()));
        }
        self.reader.keyed(&RecordBatch::try_new(self.reader.stored_schema.clone(), columns)?)
    }

    /// Converts rows, and puts this commit's time on each that gains or loses a value, so that pulls see it.
    pub fn stamped_rows(&self, batch: &SortedBatch, instant: Instant) -> Result<SortedBatch> {
        let carried = self.rows(batch)?;
        if !self.changes_values() {
            return Ok(carried);
        }
        let mut is_changed = vec![false; batch.len()];
        for (new, source) in self.sources.iter().enumerate() {
            let after = carried.rows.column(meta::COUNT + new);
            let before = match *source {
                Source::Column(_) | Source::Either(..) => continue,
                Source::Added => new_null_array(after.data_type(), batch.len()),
                Source::Replaced(old) => batch.rows.column(meta::COUNT + old).clone(),
            };
            for (row, is_changed) in is_changed.iter_mut().enumerate() {
                *is_changed |= before.is_valid(row) || after.is_valid(row);
            }
        }
        carried.stamped(instant, |row, origin| is_changed[row].then_some(origin))
    }

    fn values(&self, batch: &SortedBatch, column: &Column, source: Source) -> Result<ArrayRef> {
        let stored = |old: usize| convert(batch.rows.column(meta::COUNT + old), &self.from.columns[old].kind, column);
        let filled = || self.to.lineage.fill(&column.name).array(column, batch.len());
        match source {
            Source::Column(old) => stored(old),
            Source::Either(first, second) => {
                let first = stored(first)?;
                Ok(zip(&is_not_null(&first)?, &first, &stored(second)?)?)
            }
            Source::Added => filled(),
            Source::Replaced(old) => {
                let since = self.to.lineage.lives.get(&column.name).and_then(|life| life.stored_after.as_deref());
                let positions = batch.text(meta::POSITION).iter();
                let is_newer: Vec<bool> = positions.map(|position| position::precedes(since, position)).collect();
                if !is_newer.contains(&true) {
                    return filled();
                }
                Ok(zip(&BooleanArray::from(is_newer), &stored(old)?, &filled()?)?)
            }
        }
    }
}
