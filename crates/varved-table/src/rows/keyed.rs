//! A batch of stored rows with their sort keys, and the changes that can be made to its meta columns.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray, StringBuilder};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{filter, filter_record_batch};
use futures::stream::BoxStream;
use varved_core::changes::{NO_PARTITION, parse_seqno, write_seqno};
use varved_core::key;
use varved_core::schema::meta;
use varved_core::{Instant, Result};

use super::KeySet;

/// Stored rows in key order, with their sort keys.
#[derive(Debug, Clone)]
pub struct SortedBatch {
    pub keys: BinaryArray,
    pub rows: RecordBatch,
}

pub type SortedStream = BoxStream<'static, Result<SortedBatch>>;

impl SortedBatch {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A column of text, such as a meta column.
    pub fn text(&self, column: usize) -> &StringArray {
        self.rows.column(column).as_string()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { keys: self.keys.slice(rows.start, rows.len()), rows: self.rows.slice(rows.start, rows.len()) }
    }

    pub fn filter(&self, keep: impl FnMut(usize) -> bool) -> Result<Self> {
        let mask: BooleanArray = (0..self.len()).map(keep).collect::<Vec<_>>().into();
        Ok(Self { keys: filter(&self.keys, &mask)?.as_binary().clone(), rows: filter_record_batch(&self.rows, &mask)? })
    }

    /// The same rows, with one text in every row of a meta column.
    pub fn with_constant(self, column: usize, text: &str) -> Result<Self> {
        let texts = constant(text, self.len());
        self.with_column(column, texts)
    }

    /// The same rows, as if this commit had written those for which `origin` gives a Kafka partition and offset.
    pub fn stamped(self, instant: Instant, origin: impl Fn(usize, (i32, i64)) -> Option<(i32, i64)>) -> Result<Self> {
        let instant = instant.to_string();
        let mut seqno = Vec::new();
        let mut times = StringBuilder::new();
        let mut seqnos = StringBuilder::new();
        for (row, (time, old)) in self.text(meta::COMMIT_TIME).iter().zip(self.text(meta::SEQNO)).enumerate() {
            let known =
                old.and_then(parse_seqno).map_or((NO_PARTITION, 0), |(_, partition, offset)| (partition, offset));
            let Some((partition, offset)) = origin(row, known) else {
                times.append_option(time);
                seqnos.append_option(old);
                continue;
            };
            seqno.clear();
            write_seqno(&mut seqno, &instant, partition, offset);
            times.append_value(&instant);
            seqnos.append_value(String::from_utf8_lossy(&seqno));
        }
        self.with_column(meta::COMMIT_TIME, Arc::new(times.finish()))?
            .with_column(meta::SEQNO, Arc::new(seqnos.finish()))
    }

    pub fn with_column(self, column: usize, values: ArrayRef) -> Result<Self> {
        let mut columns = self.rows.columns().to_vec();
        columns[column] = values;
        Ok(Self { rows: RecordBatch::try_new(self.rows.schema(), columns)?, keys: self.keys })
    }

    pub fn key_set(&self) -> KeySet {
        let record_keys = self.text(meta::RECORD_KEY);
        KeySet::new(self.keys.clone(), (0..self.len()).map(|row| key::hash(record_keys.value(row))).collect())
    }
}

/// A column that has the same text in every row.
pub fn constant(text: &str, rows: usize) -> ArrayRef {
    let offsets = OffsetBuffer::from_repeated_length(text.len(), rows);
    Arc::new(StringArray::new(offsets, text.repeat(rows).into_bytes().into(), None))
}
