//! Stored rows, as streams of Arrow batches in key order: reading files, merging them, finding rows, writing files.

mod base;
mod log;
mod lookup;
mod merge;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{filter, filter_record_batch};
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;

pub use writer::{FileWriter, Written};

use super::Table;
use crate::error::Result;
use crate::hudi::key::{self, KeyCodec};
use crate::ledger::SortKey;
use crate::schema::{Schema, arrow_schema, conform, meta};

/// Stored rows in key order, with their sort keys.
#[derive(Debug, Clone)]
pub struct Keyed {
    pub keys: BinaryArray,
    pub rows: RecordBatch,
}

pub type KeyedStream = BoxStream<'static, Result<Keyed>>;

impl Keyed {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn text(&self, column: usize) -> &StringArray {
        self.rows.column(column).as_string()
    }

    pub fn filter(&self, keep: impl FnMut(usize) -> bool) -> Result<Self> {
        let mask: BooleanArray = (0..self.len()).map(keep).collect::<Vec<_>>().into();
        Ok(Self { keys: filter(&self.keys, &mask)?.as_binary().clone(), rows: filter_record_batch(&self.rows, &mask)? })
    }

    /// The same rows, with one text in all of a meta column.
    pub fn with_constant(self, column: usize, text: &str) -> Result<Self> {
        let mut columns = self.rows.columns().to_vec();
        columns[column] = constant(text, self.len());
        Ok(Self { rows: RecordBatch::try_new(self.rows.schema(), columns)?, keys: self.keys })
    }

    pub fn key_set(&self) -> KeySet {
        let record_keys = self.text(meta::RECORD_KEY);
        KeySet {
            sort_keys: self.keys.clone(),
            hashes: (0..self.len()).map(|row| key::hash(record_keys.value(row))).collect(),
        }
    }
}

/// Distinct keys, in order.
#[derive(Debug)]
pub struct KeySet {
    pub sort_keys: BinaryArray,
    pub hashes: Vec<u64>,
}

impl KeySet {
    pub fn from_sorted<'a>(keys: impl Iterator<Item = (&'a [u8], u64)>) -> Self {
        let (sort_keys, hashes): (Vec<&[u8]>, Vec<u64>) = keys.unzip();
        Self { sort_keys: BinaryArray::from_vec(sort_keys), hashes }
    }

    /// The keys at these places, which are given in order.
    pub fn subset(&self, places: impl IntoIterator<Item = usize>) -> Self {
        Self::from_sorted(places.into_iter().map(|at| (self.sort_keys.value(at), self.hashes[at])))
    }

    /// Where the keys from the least to the greatest, both included, lie.
    pub fn within(&self, range: Option<(&SortKey, &SortKey)>) -> Range<usize> {
        range.map_or(0..0, |(least, greatest)| {
            count_while(&self.sort_keys, |key| key < &least.0[..])..count_while(&self.sort_keys, |key| {
                key <= &greatest.0[..]
            })
        })
    }
}

/// How many of these sorted keys pass a test that only leading keys pass.
pub fn count_while(keys: &BinaryArray, test: impl Fn(&[u8]) -> bool) -> usize {
    let (mut low, mut high) = (0, keys.len());
    while low < high {
        let middle = low.midpoint(high);
        if test(keys.value(middle)) { low = middle + 1 } else { high = middle }
    }
    low
}

/// A key with its first bytes as a number, which settles most comparisons without following the pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FastKey<'a>(u64, &'a [u8]);

impl<'a> FastKey<'a> {
    pub fn new(key: &'a [u8]) -> Self {
        let padded = || key.iter().enumerate().fold(0, |prefix, (at, &byte)| prefix | u64::from(byte) << (56 - 8 * at));
        Self(key.first_chunk().map_or_else(padded, |first| u64::from_be_bytes(*first)), key)
    }
}

pub fn constant(text: &str, rows: usize) -> ArrayRef {
    let offsets = OffsetBuffer::from_repeated_length(text.len(), rows);
    Arc::new(StringArray::new(offsets, text.repeat(rows).into_bytes().into(), None))
}

/// The bytes of a batch's own rows, even if it is a slice of a larger one.
pub fn batch_bytes(rows: &RecordBatch) -> usize {
    let bytes =
        |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size());
    rows.columns().iter().map(bytes).sum()
}

/// Reads a table's files as rows of one schema, whichever schema they were written in.
#[derive(Clone)]
pub struct Reader {
    pub table: Table,
    pub stored_schema: SchemaRef,
    codec: Arc<KeyCodec>,
}

impl Reader {
    pub fn new(table: &Table, schema: &Schema) -> Result<Self> {
        let stored_schema = arrow_schema(&schema.stored_columns());
        Ok(Self { table: table.clone(), stored_schema, codec: Arc::new(KeyCodec::new(schema)?) })
    }

    fn keyed(&self, rows: &RecordBatch) -> Result<Keyed> {
        let rows = conform(rows, &self.stored_schema)?;
        Ok(Keyed { keys: self.codec.sort_keys(&rows.columns()[meta::COUNT..], rows.num_rows()), rows })
    }

    /// The rows' keys alone: every other column of the table's own is null.
    pub fn keys_only(&self, keyed: Keyed) -> Result<Keyed> {
        let kept: Vec<usize> =
            (0..meta::COUNT).chain(self.codec.columns().map(|column| column + meta::COUNT)).collect();
        Ok(Keyed { rows: conform(&keyed.rows.project(&kept)?, &self.stored_schema)?, keys: keyed.keys })
    }
}
