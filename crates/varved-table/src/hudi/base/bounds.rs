//! The least and the greatest value of each page and of a column chunk, by which readers skip them.

use std::cmp::Ordering;

use parquet::basic::{ConvertedType, Type};
use parquet::data_type::ByteArray;
use parquet::errors::Result;
use parquet::file::metadata::ColumnIndexBuilder;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::schema::types::ColumnDescriptor;

/// A longer value is cut, so that the footer stays small.
const MAX_BOUND_BYTES: usize = 64;

pub(super) struct ChunkBounds {
    physical_type: Type,
    is_text: bool,
    pages: ColumnIndexBuilder,
    least: Option<Bound>,
    greatest: Option<Bound>,
    nulls: u64,
}

#[derive(Clone)]
struct Bound {
    bytes: Vec<u8>,
    /// Whether it is one of the values, and was not cut.
    is_exact: bool,
}

impl ChunkBounds {
    pub fn new(column: &ColumnDescriptor) -> Self {
        Self {
            physical_type: column.physical_type(),
            is_text: column.converted_type() == ConvertedType::UTF8,
            pages: ColumnIndexBuilder::new(column.physical_type()),
            least: None,
            greatest: None,
            nulls: 0,
        }
    }

    pub fn add_page<'a>(&mut self, values: impl Iterator<Item = &'a [u8]>, nulls: usize) {
        self.nulls += nulls as u64;
        let extremes = match self.physical_type {
            Type::INT32 => extremes(values, as_int),
            Type::INT64 => extremes(values, as_long),
            _ => extremes(values, |bytes| bytes),
        };
        let Some([least, greatest]) = extremes else {
            return self.pages.append(true, Vec::new(), Vec::new(), nulls as i64, None);
        };
        let least = self.lower_bound(least);
        let greatest = self.upper_bound(greatest);
        if self.least.as_ref().is_none_or(|known| self.compare(&least, known) == Ordering::Less) {
            self.least = Some(least.clone());
        }
        if self.greatest.as_ref().is_none_or(|known| self.compare(&greatest, known) == Ordering::Greater) {
            self.greatest = Some(greatest.clone());
        }
        self.pages.append(false, least.bytes, greatest.bytes, nulls as i64, None);
    }

    fn compare(&self, a: &Bound, b: &Bound) -> Ordering {
        match self.physical_type {
            Type::INT32 => as_int(&a.bytes).cmp(&as_int(&b.bytes)),
            Type::INT64 => as_long(&a.bytes).cmp(&as_long(&b.bytes)),
            _ => a.bytes.cmp(&b.bytes),
        }
    }

    /// The start of a value. A text is cut between two characters.
    fn cut<'a>(&self, value: &'a [u8]) -> &'a [u8] {
        let start = &value[..value.len().min(MAX_BOUND_BYTES)];
        match str::from_utf8(start) {
            Err(error) if self.is_text => &start[..error.valid_up_to()],
            _ => start,
        }
    }

    fn lower_bound(&self, value: &[u8]) -> Bound {
        let start = self.cut(value);
        Bound { bytes: start.to_vec(), is_exact: start.len() == value.len() }
    }

    /// A value that is cut would be too low, so its last character or byte that can be raised is.
    fn upper_bound(&self, value: &[u8]) -> Bound {
        let start = self.cut(value);
        let raised = if start.len() == value.len() {
            None
        } else if self.is_text {
            raised_text(&String::from_utf8_lossy(start))
        } else {
            start.iter().rposition(|&byte| byte < u8::MAX).map(|at| [&start[..at], &[start[at] + 1]].concat())
        };
        Bound { is_exact: raised.is_none(), bytes: raised.unwrap_or_else(|| value.to_vec()) }
    }

    /// The statistics of the whole chunk, and the index of its pages.
    pub fn finish(self) -> Result<(Statistics, ColumnIndexMetaData)> {
        let statistics = match self.physical_type {
            Type::INT32 => Statistics::Int32(self.statistics(as_int)),
            Type::INT64 => Statistics::Int64(self.statistics(as_long)),
            _ => Statistics::ByteArray(self.statistics(|bytes| ByteArray::from(bytes.to_vec()))),
        };
        Ok((statistics, self.pages.build()?))
    }

    fn statistics<T>(&self, value: impl Fn(&[u8]) -> T) -> ValueStatistics<T> {
        let value = |bound: &Option<Bound>| bound.as_ref().map(|bound| value(&bound.bytes));
        let is_exact = |bound: &Option<Bound>| bound.as_ref().is_some_and(|bound| bound.is_exact);
        ValueStatistics::new(value(&self.least), value(&self.greatest), None, Some(self.nulls), false)
            .with_min_is_exact(is_exact(&self.least))
            .with_max_is_exact(is_exact(&self.greatest))
            // Old readers compare signed values, which is right only for numbers.
            .with_backwards_compatible_min_max(self.physical_type != Type::BYTE_ARRAY)
    }
}

#[inline]
fn as_int(bytes: &[u8]) -> i32 {
    bytes.first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes))
}

#[inline]
fn as_long(bytes: &[u8]) -> i64 {
    bytes.first_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes))
}

/// The least and the greatest of the values, in the order of their keys.
fn extremes<'a, K: Ord + Copy>(
    values: impl Iterator<Item = &'a [u8]>,
    key: impl Fn(&'a [u8]) -> K,
) -> Option<[&'a [u8]; 2]> {
    let mut keyed = values.map(|value| (key(value), value));
    let mut least = keyed.next()?;
    let mut greatest = least;
    for next in keyed {
        if next.0 > greatest.0 {
            greatest = next;
        } else if next.0 < least.0 {
            least = next;
        }
    }
    Some([least.1, greatest.1])
}

fn raised_text(text: &str) -> Option<Vec<u8>> {
    let raised_at = |(at, letter)| Some(format!("{}{}", &text[..at], char::from_u32(u32::from(letter) + 1)?));
    text.char_indices().rev().find_map(raised_at).map(String::into_bytes)
}
