//! Stored rows, as streams of Arrow batches in key order: reading files, merging them, finding rows, writing files.

mod base;
mod keys;
mod log;
mod lookup;
mod merge;
mod shuffle;
mod writer;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray, StringBuilder, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{filter, filter_record_batch, interleave};
use arrow::datatypes::{FieldRef, SchemaRef};
use futures::stream::BoxStream;
use varved_core::changes::{NO_PARTITION, parse_seqno, write_seqno};
use varved_core::key::{self, KeyCodec};
use varved_core::schema::{META_COLUMNS, Places, Schema, arrow_schema, conform, meta};
use varved_core::{Instant, Result};

use crate::prune::Predicate;
use crate::table::Table;
pub use base::read_footer;
pub use keys::{FastKey, KeySet, count_while};
pub use shuffle::{Shuffle, next_hand, temporary_file_failed};
pub use writer::{FileWriter, Written};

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
        let texts = constant(text, self.len());
        self.with_column(column, texts)
    }

    /// The same rows, as if this commit had written those for which `origin` gives a Kafka partition and offset.
    pub fn stamped(self, instant: Instant, origin: impl Fn(usize, (i32, i64)) -> Option<(i32, i64)>) -> Result<Self> {
        let (instant, mut seqno) = (instant.to_string(), Vec::new());
        let (mut times, mut seqnos) = (StringBuilder::new(), StringBuilder::new());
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

pub fn constant(text: &str, rows: usize) -> ArrayRef {
    let offsets = OffsetBuffer::from_repeated_length(text.len(), rows);
    Arc::new(StringArray::new(offsets, text.repeat(rows).into_bytes().into(), None))
}

/// Reads a table's files as rows of one schema, whichever schema they were written in.
///
/// Meta columns are half of a narrow row. So a row's partition and file name, which are its file's, are left null, and a
/// record key that is one text column is taken from that.
#[derive(Clone)]
pub struct Reader {
    pub table: Table,
    pub schema: Arc<Schema>,
    pub stored_schema: SchemaRef,
    codec: Arc<KeyCodec>,
    /// Where each column of `stored_schema` lies.
    places: Arc<Places>,
    /// The meta columns that are left null, or made from the key.
    unread: Arc<[usize]>,
    makes_record_keys: bool,
    /// Pages of base files that hold no such row are passed over. Other rows that fail it still come.
    pub predicate: Option<Arc<Predicate>>,
}

impl Reader {
    pub fn new(table: &Table, schema: &Schema) -> Result<Self> {
        let (stored_schema, codec) = (arrow_schema(&schema.stored_columns()), Arc::new(KeyCodec::new(schema)?));
        let makes_record_keys = codec.is_one_text();
        let unread =
            [meta::RECORD_KEY, meta::PARTITION_PATH, meta::FILE_NAME][usize::from(!makes_record_keys)..].into();
        let places = Arc::new(Places::of_names(stored_schema.fields().iter().map(|field| field.name().as_str())));
        let schema = Arc::new(schema.clone());
        Ok(Self {
            table: table.clone(),
            schema,
            stored_schema,
            codec,
            places,
            unread,
            makes_record_keys,
            predicate: None,
        })
    }

    /// A reader of some columns alone. It cannot look keys up, and merges only `with_keys`.
    pub fn narrow(table: &Table, schema: &Schema, is_wanted: impl Fn(&str) -> bool, with_keys: bool) -> Result<Self> {
        let key = if with_keys { schema.key.clone() } else { Vec::new() };
        let columns = schema.columns.iter().filter(|column| is_wanted(&column.name) || key.contains(&column.name));
        let unread = (0..meta::COUNT).filter(|&column| !is_wanted(META_COLUMNS[column])).collect();
        let all = Self::new(
            table,
            &Schema { labels_key: schema.labels_key, ..Schema::new(columns.cloned().collect(), key) },
        )?;
        Ok(Self { unread, makes_record_keys: false, ..all })
    }

    fn reads(&self, name: &str) -> bool {
        self.places.find(name).is_some_and(|at| !self.unread.contains(&at))
    }

    /// A reader of every column as it is stored.
    pub fn whole(self) -> Self {
        Self { unread: Arc::default(), makes_record_keys: false, ..self }
    }

    pub fn skipping(self, predicate: Option<Arc<Predicate>>) -> Self {
        Self { predicate, ..self }
    }

    fn is_key(&self, name: &str) -> bool {
        self.codec.columns().any(|column| self.stored_schema.field(meta::COUNT + column).name() == name)
    }

    /// Rows of any shape as rows of this one. They stay in their order.
    pub fn keyed(&self, rows: &RecordBatch) -> Result<Keyed> {
        self.with_keys(conform(rows, &self.stored_schema)?.into_parts().1)
    }

    fn with_keys(&self, mut columns: Vec<ArrayRef>) -> Result<Keyed> {
        let rows = columns[meta::COMMIT_TIME].len();
        if self.makes_record_keys {
            columns[meta::RECORD_KEY] = Arc::new(self.codec.record_keys(&columns[meta::COUNT..], rows));
        }
        Ok(Keyed {
            keys: self.codec.sort_keys(&columns[meta::COUNT..], rows),
            rows: RecordBatch::try_new(self.stored_schema.clone(), columns)?,
        })
    }

    /// Rows by their batch and their number in it.
    pub fn gather(&self, batches: &[&RecordBatch], rows: &[(usize, usize)]) -> Result<Keyed> {
        let column = |(at, field): (usize, &FieldRef)| match self.unread.contains(&at) {
            true => Ok(new_null_array(field.data_type(), rows.len())),
            false => interleave(&batches.iter().map(|batch| batch.column(at).as_ref()).collect::<Vec<_>>(), rows),
        };
        self.with_keys(self.stored_schema.fields().iter().enumerate().map(column).collect::<Result<_, _>>()?)
    }

    /// The rows' keys alone: every other column of the table's own is null.
    pub fn keys_only(&self, keyed: Keyed) -> Result<Keyed> {
        let kept: Vec<usize> =
            (0..meta::COUNT).chain(self.codec.columns().map(|column| column + meta::COUNT)).collect();
        Ok(Keyed { rows: conform(&keyed.rows.project(&kept)?, &self.stored_schema)?, keys: keyed.keys })
    }
}
