//! Parquet's statistics, as bounds of files and of pages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt64Array};
use arrow::datatypes::Schema as ArrowSchema;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::errors::Result;
use parquet::file::metadata::ParquetMetaData;
use varved_core::key::Sortable;
use varved_core::schema::{Column, Kind, META_COLUMNS, Schema, meta};

use super::Predicate;
use crate::ledger::{Bounds, SortKey};

/// The ledger keeps the bounds of this many columns. Those of others are in the files alone.
const LEDGER_COLUMNS: usize = 32;

/// Some rows that follow each other, and their bounds in one column if those are known.
type Stretch = (Range<usize>, Option<Bounds>);

pub fn bounds_of_file(footer: &ParquetMetaData, schema: &Schema) -> BTreeMap<String, Bounds> {
    let Some(stored) = stored_schema(footer) else { return BTreeMap::new() };
    let of_column = |column: &Column| {
        let groups = stretches(footer, &stored, column, false).ok()??;
        let all: Vec<Bounds> = groups.into_iter().map(|(_, bounds)| bounds).collect::<Option<_>>()?;
        let has_nulls = all.iter().any(|bounds| bounds.has_nulls);
        let range = all.into_iter().filter_map(|bounds| bounds.range).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Some((column.name.clone(), Bounds { range, has_nulls }))
    };
    // The bounds of a key of one column are the file's range.
    let columns = schema.columns.iter().filter(|column| schema.key != [column.name.as_str()]);
    let commit_time = of_column(&Column::new(META_COLUMNS[meta::COMMIT_TIME], Kind::String));
    columns.filter_map(of_column).take(LEDGER_COLUMNS).chain(commit_time).collect()
}

impl Predicate {
    /// The ranges of a base file's rows that may match.
    pub fn rows_in(&self, footer: &ParquetMetaData) -> Vec<Range<usize>> {
        let (stored, mut pages) = (stored_schema(footer), BTreeMap::new());
        self.each_column(&mut |column| {
            let found = || stretches(footer, stored.as_ref()?, column, true).ok()?;
            pages.entry(column.name.clone()).or_insert_with(|| found().unwrap_or_default());
        });
        // Each column has pages of its own. Between two cuts, all stay on one page.
        let ends = pages.values().flatten().map(|(rows, _)| rows.end);
        let cuts = Vec::from_iter(ends.chain([0, footer.file_metadata().num_rows() as usize]).collect::<BTreeSet<_>>());
        let may_match = |rows: &Range<usize>| {
            self.holds(&mut |column, test| {
                let pages: &[Stretch] = &pages[&column.name];
                let page = pages.get(pages.partition_point(|(page, _)| page.end <= rows.start));
                page.and_then(|(_, bounds)| bounds.as_ref()).is_none_or(|bounds| test.may_pass(bounds))
            })
        };
        cuts.windows(2).map(|pair| pair[0]..pair[1]).filter(may_match).collect()
    }

    pub fn tests(&self, column: &Column) -> bool {
        let mut is_tested = false;
        self.each_column(&mut |tested| is_tested |= tested.name == column.name);
        is_tested
    }

    fn each_column(&self, visit: &mut impl FnMut(&Column)) {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.each_column(visit)),
            Self::Is(column, _) => visit(column),
        }
    }
}

fn stored_schema(footer: &ParquetMetaData) -> Option<ArrowSchema> {
    parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None).ok()
}

/// A column's row groups, or its pages.
fn stretches(
    footer: &ParquetMetaData,
    stored: &ArrowSchema,
    column: &Column,
    by_page: bool,
) -> Result<Option<Vec<Stretch>>> {
    if column.kind.is_nested() {
        return Ok(None);
    }
    let converter = StatisticsConverter::try_new(&column.name, stored, footer.file_metadata().schema_descr())?;
    let converter = converter.with_missing_null_counts_as_zero(false);
    let (groups, numbers) = (footer.row_groups(), Vec::from_iter(0..footer.num_row_groups()));
    // NaN is the greatest float, but Parquet's bounds leave it out.
    if matches!(column.kind, Kind::Float | Kind::Double)
        && converter.row_group_nan_counts(groups)?.iter().any(|nans| nans != Some(0))
    {
        return Ok(None);
    }
    let (least, greatest, nulls, rows): (ArrayRef, ArrayRef, UInt64Array, _) =
        match footer.page_index().filter(|_| by_page) {
            Some(index) => (
                converter.data_page_mins(index.as_ref(), &numbers)?,
                converter.data_page_maxes(index.as_ref(), &numbers)?,
                converter.data_page_null_counts(index.as_ref(), &numbers)?,
                converter.data_page_row_counts(index.as_ref(), groups, &numbers)?,
            ),
            None => (
                converter.row_group_mins(groups)?,
                converter.row_group_maxes(groups)?,
                converter.row_group_null_counts(groups)?,
                converter.row_group_row_counts(groups)?,
            ),
        };
    let Some(rows) = rows.filter(|rows| [least.len(), greatest.len(), nulls.len()] == [rows.len(); 3]) else {
        return Ok(None);
    };
    let widened = |values: &ArrayRef| arrow::compute::cast(values, &column.kind.arrow());
    let (least, greatest, mut start) = (widened(&least)?, widened(&greatest)?, 0);
    let stretch = |at: usize| {
        let value = |values: &ArrayRef| Sortable::of(&column.kind, values, at).map(|value| SortKey(value.to_bytes()));
        let (range, count) = (value(&least).zip(value(&greatest)), rows.value(at));
        let is_known = nulls.is_valid(at) && (range.is_some() || nulls.value(at) == count);
        start += count as usize;
        (start - count as usize..start, is_known.then(|| Bounds { range, has_nulls: nulls.value(at) > 0 }))
    };
    Ok(Some((0..rows.len()).map(stretch).collect()))
}
