//! Rows that were stored under one schema of a table, as rows of a later one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use varved_core::key::KeyCodec;
use varved_core::schema::retype::{Conversion, Evaluate, Excess, Retyped, holds, retype};
use varved_core::schema::text::write_text;
use varved_core::schema::{Column, ColumnIndex, Schema, convert, meta};
use varved_core::{Instant, Result, position};

use super::questions;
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
    /// What `alter --type` does to columns, by their place in the later schema.
    conversions: Arc<BTreeMap<usize, Conversion>>,
    evaluate: Option<Evaluate>,
    /// Whether a value that a conversion cannot take becomes null, rather than an error.
    drops_misfits: bool,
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
                let is_replaced = to.lineage.is_replaced_since(&from.lineage, &column.name, &to.columns[new].name);
                sources[new] = if is_replaced { Source::Replaced(old) } else { Source::Column(old) };
            }
        }
        Self {
            from: from.clone(),
            to: to.clone(),
            reader: reader.clone(),
            sources: sources.into(),
            conversions: Arc::default(),
            evaluate: None,
            drops_misfits: false,
        }
    }

    /// Converts these columns, which have the same names in both schemas, as `alter --type` does.
    pub fn converting(self, conversions: &BTreeMap<String, Conversion>, evaluate: Option<Evaluate>) -> Self {
        let by_place =
            conversions.iter().filter_map(|(name, conversion)| Some((self.to.index_of(name)?, conversion.clone())));
        Self { conversions: Arc::new(by_place.collect()), evaluate, ..self }
    }

    /// The same migration for rows that are no longer live, whose values the source never had to convert.
    pub fn for_dead_rows(&self) -> Self {
        Self { drops_misfits: true, ..self.clone() }
    }

    /// Whether a column's values may become other values, and not just be spelled in another type.
    fn may_alter(&self, new: usize, old: usize) -> bool {
        let has_expression = self.conversions.get(&new).is_some_and(|conversion| conversion.using.is_some());
        let old_kind = &self.from.columns[old].kind;
        let new_kind = &self.to.columns[new].kind;
        has_expression || (old_kind != new_kind && !holds(new_kind, old_kind))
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
            Source::Column(old) => {
                !self.may_alter(new, old) && self.from.columns[old].kind.keeps_spelling(&self.to.columns[new].kind)
            }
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

    /// Whether any row can gain, lose or change a value.
    pub fn changes_values(&self) -> bool {
        self.sources.iter().enumerate().any(|(new, source)| match *source {
            Source::Added => self.to.lineage.fill(&self.to.columns[new].name).is_value(),
            Source::Replaced(_) => true,
            Source::Column(old) => self.may_alter(new, old),
            Source::Either(..) => false,
        })
    }

    /// Converts rows. They stay in their order, which is no longer that of their keys if the key has changed.
    pub fn rows(&self, batch: &SortedBatch) -> Result<SortedBatch> {
        let mut columns = batch.rows.columns()[..meta::COUNT].to_vec();
        for (new, (column, &source)) in self.to.columns.iter().zip(self.sources.iter()).enumerate() {
            columns.push(match (self.conversions.get(&new), source) {
                (Some(conversion), Source::Column(old)) => self.converted(batch, old, conversion)?,
                _ => self.values(batch, column, source)?,
            });
        }
        if !self.to.has_keys_of(&self.from) {
            columns[meta::RECORD_KEY] =
                Arc::new(KeyCodec::new(&self.to)?.record_keys(&columns[meta::COUNT..], batch.len()));
        }
        self.reader.keyed(&RecordBatch::try_new(self.reader.stored_schema.clone(), columns)?)
    }

    /// Converts rows, and puts this commit's time on each that gains, loses or changes a value, so that pulls see it.
    pub fn stamped_rows(&self, batch: &SortedBatch, instant: Instant) -> Result<SortedBatch> {
        let carried = self.rows(batch)?;
        if !self.changes_values() {
            return Ok(carried);
        }
        let mut is_changed = vec![false; batch.len()];
        for (new, source) in self.sources.iter().enumerate() {
            let after = carried.rows.column(meta::COUNT + new);
            let before = match *source {
                Source::Column(old) if self.may_alter(new, old) => {
                    let before = batch.rows.column(meta::COUNT + old);
                    let old_kind = &self.from.columns[old].kind;
                    let new_kind = &self.to.columns[new].kind;
                    let exact = retype(before, old_kind, new_kind, Excess::Refuse)?;
                    // Text such as `007` is lost in a number, though it converts exactly.
                    let as_before = retype(after, new_kind, old_kind, Excess::Refuse)?.values;
                    for row in exact.misfits {
                        is_changed[row] = true;
                    }
                    for (row, is_changed) in is_changed.iter_mut().enumerate() {
                        let differs =
                            |a: &ArrayRef, b: &ArrayRef| a.slice(row, 1).to_data() != b.slice(row, 1).to_data();
                        *is_changed |= differs(&exact.values, after) || differs(before, &as_before);
                    }
                    continue;
                }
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

    fn converted(&self, batch: &SortedBatch, old: usize, conversion: &Conversion) -> Result<ArrayRef> {
        let Column { name, kind, .. } = &self.from.columns[old];
        let own_columns = batch.rows.project(&Vec::from_iter(meta::COUNT..batch.rows.num_columns()))?;
        let Retyped { values, misfits } = conversion.apply(&self.from.columns, &own_columns, old, self.evaluate)?;
        let Some(&row) = misfits.first().filter(|_| !self.drops_misfits) else { return Ok(values) };
        let mut value = String::new();
        write_text(&mut value, kind, own_columns.column(old), row);
        Err(questions::value_does_not_convert(name, conversion, batch.text(meta::RECORD_KEY).value(row), &value))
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
