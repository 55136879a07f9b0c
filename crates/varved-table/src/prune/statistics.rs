//! Parquet's statistics, as bounds of files and of pages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use arrow::array::{Array, ArrayRef};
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

/// A row group or a page of one column.
struct Stretch {
    rows: Range<usize>,
    /// `None` if the statistics do not give them.
    bounds: Option<Bounds>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Granularity {
    RowGroup,
    /// Row groups stand in for pages if the file has no page index.
    Page,
}

/// The bounds of a base file's columns that the ledger keeps, by name.
pub fn bounds_of_file(footer: &ParquetMetaData, schema: &Schema) -> BTreeMap<String, Bounds> {
    let Some(stored) = stored_schema(footer) else { return BTreeMap::new() };
    let of_column = |column: &Column| {
        let groups = stretches(footer, &stored, column, Granularity::RowGroup).ok()??;
        let all: Vec<Bounds> = groups.into_iter().map(|group| group.bounds).collect::<Option<_>>()?;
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
        let stored = stored_schema(footer);
        let mut pages = BTreeMap::new();
        self.each_column(&mut |column| {
            let found = || stretches(footer, stored.as_ref()?, column, Granularity::Page).ok()?;
            pages.entry(column.name.clone()).or_insert_with(|| found().unwrap_or_default());
        });
        // Each column has pages of its own. So the file is cut wherever any page ends, and between two cuts every
        // column stays on one page.
        let ends = pages.values().flatten().map(|page| page.rows.end);
        let cuts = Vec::from_iter(ends.chain([0, footer.file_metadata().num_rows() as usize]).collect::<BTreeSet<_>>());
        let may_match = |rows: &Range<usize>| {
            self.holds(&mut |column, test| {
                let pages: &[Stretch] = &pages[&column.name];
                let page = pages.get(pages.partition_point(|page| page.rows.end <= rows.start));
                page.and_then(|page| page.bounds.as_ref()).is_none_or(|bounds| test.may_pass(bounds))
            })
        };
        cuts.windows(2).map(|pair| pair[0]..pair[1]).filter(may_match).collect()
    }

    /// Whether the predicate reads this column.
    pub fn tests(&self, column: &Column) -> bool {
        let mut is_tested = false;
        self.each_column(&mut |tested| is_tested |= tested.name == column.name);
        is_tested
    }

    fn each_column(&self, visit: &mut impl FnMut(&Column)) {
        match self {
            Self::All(parts) | Self::Any(parts) => {
                for part in parts {
                    part.each_column(visit);
                }
            }
            Self::Is(column, _) => visit(column),
        }
    }
}

fn stored_schema(footer: &ParquetMetaData) -> Option<ArrowSchema> {
    parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None).ok()
}

/// A column's row groups or pages. Returns `None` if its statistics cannot be trusted.
fn stretches(
    footer: &ParquetMetaData,
    stored: &ArrowSchema,
    column: &Column,
    granularity: Granularity,
) -> Result<Option<Vec<Stretch>>> {
    if column.kind.is_nested() {
        return Ok(None);
    }
    let converter = StatisticsConverter::try_new(&column.name, stored, footer.file_metadata().schema_descr())?;
    let converter = converter.with_missing_null_counts_as_zero(false);
    let groups = footer.row_groups();
    let numbers = Vec::from_iter(0..footer.num_row_groups());
    // NaN is the greatest float, but Parquet's bounds leave it out.
    if matches!(column.kind, Kind::Float | Kind::Double)
        && converter.row_group_nan_counts(groups)?.iter().any(|nans| nans != Some(0))
    {
        return Ok(None);
    }
    let least;
    let greatest;
    let nulls;
    let rows;
    if granularity == Granularity::Page
        && let Some(index) = footer.page_index()
    {
        least = converter.data_page_mins(index.as_ref(), &numbers)?;
        greatest = converter.data_page_maxes(index.as_ref(), &numbers)?;
        nulls = converter.data_page_null_counts(index.as_ref(), &numbers)?;
        rows = converter.data_page_row_counts(index.as_ref(), groups, &numbers)?;
    } else {
        least = converter.row_group_mins(groups)?;
        greatest = converter.row_group_maxes(groups)?;
        nulls = converter.row_group_null_counts(groups)?;
        rows = converter.row_group_row_counts(groups)?;
    }
    let Some(rows) = rows.filter(|rows| [least.len(), greatest.len(), nulls.len()] == [rows.len(); 3]) else {
        return Ok(None);
    };
    let widened = |values: &ArrayRef| arrow::compute::cast(values, &column.kind.arrow());
    let least = widened(&least)?;
    let greatest = widened(&greatest)?;
    let mut stretches = Vec::with_capacity(rows.len());
    let mut start = 0;
    for at in 0..rows.len() {
        let value = |values: &ArrayRef| Sortable::of(&column.kind, values, at).map(|value| SortKey(value.to_bytes()));
        let range = value(&least).zip(value(&greatest));
        let count = rows.value(at);
        let is_known = nulls.is_valid(at) && (range.is_some() || nulls.value(at) == count);
        let bounds = is_known.then(|| Bounds { range, has_nulls: nulls.value(at) > 0 });
        let end = start + count as usize;
        stretches.push(Stretch { rows: start..end, bounds });
        start = end;
    }
    Ok(Some(stretches))
}
