//! Predicates, and what they let a scan leave unread: partitions by their paths, files and pages by their bounds.
//!
//! A base file's row that fails a predicate can be left out whatever the logs say: either it is live and unwanted, or
//! a log has replaced it. A log can be left out only with its whole slice, since its rows hide older ones.

mod parse;
mod statistics;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use varved_core::key::{self, KeyCodec, Sortable};
use varved_core::partition::{self, PartitionBounds};
use varved_core::schema::{Column, META_COLUMNS, Schema, meta};

use crate::ledger::{Bounds, DataFile, SortKey};
use crate::rows::KeySet;
use crate::table::state::{Slice, TableState};
pub use parse::Respell;
pub(crate) use statistics::bounds_of_file;

/// A condition on a row.
#[derive(Debug, Clone)]
pub enum Predicate {
    All(Vec<Predicate>),
    Any(Vec<Predicate>),
    Is(Column, Test),
}

/// A condition on one value.
#[derive(Debug, Clone)]
pub enum Test {
    Null,
    NotNull,
    /// The value must compare with a literal in one of these ways. The literal is given twice: as sortable bytes, and
    /// as an array of one value.
    Compares(&'static [Ordering], Vec<u8>, ArrayRef),
}

impl Test {
    /// A comparison by an operator of SQL. Returns `None` for an unknown operator, and for a null or nested literal.
    pub fn comparing(column: &Column, operator: &str, literal: ArrayRef) -> Option<Self> {
        use Ordering::{Equal, Greater, Less};
        let orders: &[Ordering] = match operator {
            "=" | "==" => &[Equal],
            "!=" | "<>" => &[Less, Greater],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Greater, Equal],
            _ => return None,
        };
        Some(Self::Compares(orders, Sortable::of(&column.kind, &literal, 0)?.to_bytes(), literal))
    }

    /// Whether a value in this range, both of whose ends are included, may pass.
    fn may_pass_between(&self, least: &[u8], greatest: &[u8]) -> bool {
        match self {
            Self::Null => false,
            Self::NotNull => true,
            Self::Compares(orders, literal, _) => {
                orders.iter().any(|order| (least.cmp(literal)..=greatest.cmp(literal)).contains(order))
            }
        }
    }

    fn may_pass(&self, bounds: &Bounds) -> bool {
        let for_values = |(least, greatest): &(SortKey, SortKey)| self.may_pass_between(&least.0, &greatest.0);
        (bounds.has_nulls && matches!(self, Self::Null)) || bounds.range.as_ref().is_some_and(for_values)
    }

    /// Whether a value may pass, given what a partition's path says of it.
    fn may_pass_in(&self, told: &PartitionBounds) -> bool {
        match (told, self) {
            (PartitionBounds::Null | PartitionBounds::Blank, Self::Null) => true,
            (PartitionBounds::Null, _) | (PartitionBounds::InBucket { .. }, Self::Null) => false,
            (PartitionBounds::Blank, _) => self.may_pass_between(&[], &[]),
            (PartitionBounds::Between(least, greatest), _) => self.may_pass_between(least, greatest),
            (PartitionBounds::InBucket { bucket, of }, Self::Compares([Ordering::Equal], literal, _)) => {
                partition::bucket(literal, *of) == *bucket
            }
            (PartitionBounds::InBucket { .. }, _) => true,
        }
    }
}

impl Predicate {
    /// Evaluates the predicate, with `passes` to decide each test.
    fn holds(&self, passes: &mut impl FnMut(&Column, &Test) -> bool) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.holds(passes)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(passes)),
            Self::Is(column, test) => passes(column, test),
        }
    }

    /// Whether each row passes.
    pub fn matches(&self, rows: &RecordBatch) -> Vec<bool> {
        let mut bytes = Vec::new();
        let mut passes = |column: &Column, test: &Test, row| {
            let Some(array) = rows.column_by_name(&column.name).filter(|array| array.is_valid(row)) else {
                return matches!(test, Test::Null);
            };
            bytes.clear();
            if let Some(value) = Sortable::of(&column.kind, array, row) {
                value.write(&mut bytes);
            }
            test.may_pass_between(&bytes, &bytes)
        };
        (0..rows.num_rows()).map(|row| self.holds(&mut |column, test| passes(column, test, row))).collect()
    }

    /// The files of a slice that a scan must merge, oldest first.
    pub fn files_of(&self, slice: &Slice, TableState { settings, schema, .. }: &TableState) -> Vec<Arc<DataFile>> {
        // A folder of the timestamp key generator does not spell its column's value, so only the files' bounds serve there.
        let fields =
            if settings.time_folders.is_some() { Vec::new() } else { partition::parse(&slice.partition, settings) };
        let in_partition = |column: &Column, test: &Test| {
            let of_column = fields.iter().filter(|(field, _)| field.column == column.name);
            of_column
                .filter_map(|(field, value)| {
                    PartitionBounds::from_folder(field.transform, value, &column.kind, settings.folders)
                })
                .all(|told| test.may_pass_in(&told))
        };
        let in_file = |file: &DataFile, column: &Column, test: &Test| match &file.range {
            _ if file.rows == 0 => false,
            // A log's rows all have its instant as their commit time. A base file's rows may be of any earlier commit.
            _ if column.name == META_COLUMNS[meta::COMMIT_TIME] && !file.bounds.contains_key(&column.name) => {
                let instant = file.instant.to_string();
                test.may_pass_between(if file.is_base() { &[] } else { instant.as_bytes() }, instant.as_bytes())
            }
            Some((least, greatest)) if schema.key == [column.name.as_str()] => {
                matches!(test, Test::Null) || test.may_pass_between(&least.0, &greatest.0)
            }
            _ => file.bounds.get(&column.name).is_none_or(|bounds| test.may_pass(bounds)),
        };
        let may_match = |file: &&Arc<DataFile>| {
            self.holds(&mut |column, test| in_partition(column, test) && in_file(file, column, test))
        };
        // Files before the first that may match hold only rows that are unwanted, and hide none.
        slice.files().skip_while(|file| !may_match(file)).cloned().collect()
    }

    /// All the keys that can match, if the predicate gives every column of the key a list of values.
    pub fn keys(&self, schema: &Schema) -> Option<KeySet> {
        const MAX_KEYS: usize = 10_000;
        let mut rows: Vec<Vec<ArrayRef>> =
            vec![schema.columns.iter().map(|column| new_null_array(&column.kind.arrow(), 1)).collect()];
        for name in &schema.key {
            let at = schema.index_of(name)?;
            let values = self.values_of(name)?;
            if values.len() * rows.len() > MAX_KEYS {
                return None;
            }
            let with = |row: &Vec<ArrayRef>, value: &ArrayRef| {
                [&row[..at], std::slice::from_ref(value), &row[at + 1..]].concat()
            };
            rows = rows.iter().flat_map(|row| values.iter().map(|value| with(row, value))).collect();
        }
        if !schema.is_defined() {
            return None;
        }
        let codec = KeyCodec::new(schema).ok()?;
        let key = |row: &Vec<ArrayRef>| {
            (codec.sort_keys(row, 1).value(0).to_vec(), key::hash(codec.record_keys(row, 1).value(0)))
        };
        let keys: BTreeMap<Vec<u8>, u64> = rows.iter().map(key).collect();
        Some(KeySet::from_sorted(keys.iter().map(|(key, hash)| (&key[..], *hash))))
    }

    /// The values to which the predicate confines a column, if it does.
    fn values_of(&self, name: &str) -> Option<Vec<ArrayRef>> {
        match self {
            Self::All(parts) => parts.iter().find_map(|part| part.values_of(name)),
            Self::Any(parts) => {
                Some(parts.iter().map(|part| part.values_of(name)).collect::<Option<Vec<_>>>()?.concat())
            }
            Self::Is(column, Test::Compares([Ordering::Equal], _, literal)) if column.name == name => {
                Some(vec![literal.clone()])
            }
            Self::Is(..) => None,
        }
    }
}
