//! Stored rows, as streams of Arrow batches in key order: reading files, merging them, finding rows, writing files.
//!
//! Every data file is in key order, so a merge needs only one batch of each file, and a look-up only one page for each
//! key. [`SortedBatch`] is a batch of such rows. [`Reader`] reads them, and `base`, `log`, `merge`, `lookup` and `positions` each add a
//! way of reading to it.

mod base;
mod encoder;
mod keyed;
mod keys;
mod log;
mod lookup;
mod merge;
mod positions;
mod shuffle;
mod writer;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::interleave;
use arrow::datatypes::{self, DataType, FieldRef, SchemaRef};
use futures::{StreamExt, stream};
use varved_core::Result;
use varved_core::key::KeyCodec;
use varved_core::schema::{ColumnIndex, META_COLUMNS, Schema, arrow_schema, conform, meta};

use crate::prune::Predicate;
use crate::table::Table;
use crate::table::state::TableState;
pub(crate) use base::{PageIndex, read_footer};
pub use encoder::LogSchemas;
pub use keyed::{SortedBatch, SortedStream, constant};
pub use keys::KeySet;
pub(crate) use keys::{FastKey, count_while};
pub use shuffle::Shuffle;
pub use shuffle::{next_batches, temporary_file_failed};
pub use writer::{FileWriter, Written};

/// How far ahead a log is read when it is read on its own.
pub(crate) const READAHEAD_BYTES: usize = 1 << 20;

/// Reads a table's files as rows of one schema, whichever schema they were written in.
///
/// The meta columns are half of a narrow row, so the reader avoids decoding them. A row's partition and file name are
/// left null, since they are those of its file. A record key that is one text column is taken from that column.
#[derive(Clone)]
pub struct Reader {
    pub table: Table,
    pub schema: Arc<Schema>,
    pub stored_schema: SchemaRef,
    codec: Arc<KeyCodec>,
    /// Where each column of `stored_schema` lies.
    places: Arc<ColumnIndex>,
    /// The columns that are left null, or made from the key, in their order.
    unread: Arc<[usize]>,
    makes_record_keys: bool,
    /// The least that one request for a file's bytes fetches.
    least_read_bytes: usize,
    /// Pages of base files that hold no row that passes it are skipped. Rows that fail it may still come from other
    /// pages.
    pub predicate: Option<Arc<Predicate>>,
}

impl Reader {
    pub fn new(table: &Table, schema: &Schema) -> Result<Self> {
        let stored_schema = arrow_schema(&schema.stored_columns());
        let codec = Arc::new(KeyCodec::new(schema)?);
        let makes_record_keys = codec.is_one_text();
        let unread: Arc<[usize]> = if makes_record_keys {
            [meta::RECORD_KEY, meta::PARTITION_PATH, meta::FILE_NAME].into()
        } else {
            [meta::PARTITION_PATH, meta::FILE_NAME].into()
        };
        let places = Arc::new(ColumnIndex::of_names(stored_schema.fields().iter().map(|field| field.name().as_str())));
        let schema = Arc::new(schema.clone());
        Ok(Self {
            table: table.clone(),
            schema,
            stored_schema,
            codec,
            places,
            unread,
            makes_record_keys,
            least_read_bytes: 0,
            predicate: None,
        })
    }

    /// A reader of only the wanted columns. It cannot look keys up, and it can merge only if it is made `with_keys`.
    pub fn narrow(table: &Table, schema: &Schema, is_wanted: impl Fn(&str) -> bool, with_keys: bool) -> Result<Self> {
        let key = if with_keys { schema.key.clone() } else { Vec::new() };
        let columns = schema.columns.iter().filter(|column| is_wanted(&column.name) || key.contains(&column.name));
        let unread = (0..meta::COUNT).filter(|&column| !is_wanted(META_COLUMNS[column])).collect();
        let narrowed = Schema { labels_key: schema.labels_key, ..Schema::new(columns.cloned().collect(), key) };
        let all = Self::new(table, &narrowed)?;
        Ok(Self { unread, makes_record_keys: false, ..all })
    }

    fn reads(&self, name: &str) -> bool {
        self.places.find(name).is_some_and(|at| !self.is_unread(at))
    }

    fn is_unread(&self, column: usize) -> bool {
        self.unread.binary_search(&column).is_ok()
    }

    /// A reader that leaves all of the table's own columns null, apart from the key and this one.
    pub fn only_key_and(&self, names: &[String]) -> Self {
        let fields = self.stored_schema.fields();
        let named: Vec<usize> = names.iter().filter_map(|name| self.places.find(name)).collect();
        let is_wanted = |at: usize| named.contains(&at) || self.is_key(fields[at].name());
        let own = (meta::COUNT..fields.len()).filter(|&at| !is_wanted(at));
        Self { unread: self.unread.iter().copied().chain(own).collect(), ..self.clone() }
    }

    /// A reader that leaves all of the table's own columns null, apart from the key.
    pub fn only_key(&self) -> Self {
        self.only_key_and(&[])
    }

    /// A reader whose texts, apart from keys, are views of the bytes that were read. Its rows are fit only for an encoder,
    /// which then makes the only copy of each text, and none of a row that a later one replaces.
    fn viewing_texts(&self) -> Self {
        let retyped = |(at, field): (usize, &FieldRef)| {
            let is_key = at == meta::RECORD_KEY || self.is_key(field.name());
            let is_viewed = *field.data_type() == DataType::Utf8 && !is_key && !self.is_unread(at);
            let field = field.as_ref().clone();
            if is_viewed { field.with_data_type(DataType::BinaryView) } else { field }
        };
        let fields = Vec::from_iter(self.stored_schema.fields().iter().enumerate().map(retyped));
        Self { stored_schema: Arc::new(datatypes::Schema::new(fields)), ..self.clone() }
    }

    fn views(&self, name: &str) -> bool {
        self.places.find(name).is_some_and(|at| *self.stored_schema.field(at).data_type() == DataType::BinaryView)
    }

    /// The live rows of every slice, one slice after another.
    pub fn all_live(&self, state: &TableState) -> SortedStream {
        let reader = self.clone();
        stream::iter(Vec::from_iter(state.slices.values().cloned())).flat_map(move |slice| reader.live(&slice)).boxed()
    }

    /// A reader of every column as it is stored.
    pub fn whole(self) -> Self {
        Self { unread: Arc::default(), makes_record_keys: false, ..self }
    }

    /// A reader that skips the pages in which no row passes the predicate.
    pub fn skipping(self, predicate: Option<Arc<Predicate>>) -> Self {
        Self { predicate, ..self }
    }

    fn is_key(&self, name: &str) -> bool {
        self.codec.columns().any(|column| self.stored_schema.field(meta::COUNT + column).name() == name)
    }

    /// Converts rows of any schema to the reader's, and gives them their sort keys. They stay in their order.
    pub fn keyed(&self, rows: &RecordBatch) -> Result<SortedBatch> {
        self.with_keys(conform(rows, &self.stored_schema)?.into_parts().1)
    }

    fn with_keys(&self, mut columns: Vec<ArrayRef>) -> Result<SortedBatch> {
        let rows = columns[meta::COMMIT_TIME].len();
        if self.makes_record_keys {
            columns[meta::RECORD_KEY] = Arc::new(self.codec.record_keys(&columns[meta::COUNT..], rows));
        }
        Ok(SortedBatch {
            keys: self.codec.sort_keys(&columns[meta::COUNT..], rows),
            rows: RecordBatch::try_new(self.stored_schema.clone(), columns)?,
        })
    }

    /// Copies rows into one batch. Each is given as the index of its batch and its index in that batch.
    pub fn gather(&self, batches: &[&RecordBatch], rows: &[(usize, usize)]) -> Result<SortedBatch> {
        let column = |(at, field): (usize, &FieldRef)| {
            if self.is_unread(at) {
                return Ok(new_null_array(field.data_type(), rows.len()));
            }
            interleave(&batches.iter().map(|batch| batch.column(at).as_ref()).collect::<Vec<_>>(), rows)
        };
        self.with_keys(self.stored_schema.fields().iter().enumerate().map(column).collect::<Result<_, _>>()?)
    }

    /// The rows' keys alone: every other column of the table's own is null.
    pub fn keys_only(&self, keyed: SortedBatch) -> Result<SortedBatch> {
        let kept: Vec<usize> =
            (0..meta::COUNT).chain(self.codec.columns().map(|column| column + meta::COUNT)).collect();
        Ok(SortedBatch { rows: conform(&keyed.rows.project(&kept)?, &self.stored_schema)?, keys: keyed.keys })
    }
}
