//! Reading a whole table, now or in the past.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};

use super::Table;
use super::prune::Predicate;
use super::rows::{Keyed, KeyedStream, Reader};
use super::state::{Slice, State};
use crate::error::Result;
use crate::hudi::Instant;
use crate::hudi::partition::transforms_in;
use crate::ledger::DataFile;
use crate::schema::{Column, Schema, arrow_schema, meta};

/// How many slices are being opened while one is read.
const SLICES_AHEAD: usize = 3;

/// Which files a read merges.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum View {
    /// Base files and logs: every committed change.
    #[default]
    Snapshot,
    /// Base files alone: faster, but without the changes since each file group was last compacted.
    ReadOptimized,
}

/// What [`Table::read`](crate::Table::read) returns. The default is the newest snapshot, with the table's own columns.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    view: View,
    as_of: Option<Instant>,
    meta: bool,
    filter: Option<String>,
}

impl ReadOptions {
    /// Chooses the view.
    pub fn view(self, view: View) -> Self {
        Self { view, ..self }
    }

    /// Reads the table as the commits up to and including this instant left it, in the schema of that time.
    pub fn as_of(self, instant: Instant) -> Self {
        Self { as_of: Some(instant), ..self }
    }

    /// Puts the `_hoodie_*` and `_varved_*` columns before the table's own.
    pub fn meta(self, meta: bool) -> Self {
        Self { meta, ..self }
    }

    /// Keeps only the rows that pass a condition such as `region = 'eu' and total >= 100`, and leaves unread the
    /// partitions, files and pages that hold none. It may have comparisons, `between`, `in`, `is null`, `and` and `or`.
    pub fn filter(self, condition: impl Into<String>) -> Self {
        Self { filter: Some(condition.into()), ..self }
    }
}

/// A stream of Arrow batches, in no stated order. A damaged or missing file ends it with an error.
pub struct Rows {
    columns: Vec<Column>,
    batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub(crate) fn new(columns: Vec<Column>, batches: BoxStream<'static, Result<RecordBatch>>) -> Self {
        Self { columns, batches }
    }

    /// The columns, with the types that Arrow's do not tell apart, such as a time of day and a 64-bit integer.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The schema of every batch.
    pub fn schema(&self) -> SchemaRef {
        arrow_schema(&self.columns)
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(context)
    }
}

impl Table {
    pub async fn read(&self, options: ReadOptions) -> Result<Rows> {
        let mut state = self.refresh().await?;
        if let Some(instant) = options.as_of {
            state = self.state_as_of(state, instant).await?;
        }
        let predicate = options.filter.map(|text| Predicate::parse(&text, &state.schema)).transpose()?.map(Arc::new);
        let reader = Reader::new(self, &state.schema)?.skipping(predicate.clone());
        let reader = if options.meta || predicate.is_some() { reader.whole() } else { reader };
        let columns = match options.meta {
            true => state.schema.file_columns(state.settings.has_partition_column()),
            false => state.schema.columns.clone(),
        };
        let schema = arrow_schema(&columns);
        let batches =
            reader.select(state.files_for(options.view, predicate.as_deref()), &state.schema).and_then(move |batch| {
                let passes = predicate.as_ref().map(|predicate| predicate.matches(&batch.rows));
                let passed = passes.map_or_else(|| Ok(batch.clone()), |passes| batch.filter(|row| passes[row]));
                future::ready(passed.and_then(|passed| shown(&passed, &schema)))
            });
        Ok(Rows::new(columns, batches.try_filter(|rows| future::ready(rows.num_rows() > 0)).boxed()))
    }
}

/// Some of the rows' columns, by name.
pub fn shown(batch: &Keyed, schema: &SchemaRef) -> Result<RecordBatch> {
    let transforms = || {
        Arc::new(batch.text(meta::PARTITION_PATH).iter().map(|path| transforms_in(path?)).collect::<StringArray>()) as _
    };
    let columns =
        schema.fields().iter().map(|field| batch.rows.column_by_name(field.name()).cloned().unwrap_or_else(transforms));
    let options = arrow::array::RecordBatchOptions::new().with_row_count(Some(batch.len()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)?)
}

impl State {
    /// For each slice that may have such rows, the files to merge.
    pub fn files_for(&self, view: View, predicate: Option<&Predicate>) -> Vec<Vec<Arc<DataFile>>> {
        let of_slice = |slice: &Arc<Slice>| {
            let mut files =
                predicate.map_or_else(|| slice.files().cloned().collect(), |some| some.files_of(slice, &self.schema));
            files.retain(|file| view == View::Snapshot || file.is_base());
            files
        };
        self.slices.values().map(of_slice).filter(|files| !files.is_empty()).collect()
    }
}

impl Reader {
    /// Like [`Self::scan`], but by the index if the reader's predicate names its keys.
    pub fn select(&self, slices: Vec<Vec<Arc<DataFile>>>, schema: &Schema) -> KeyedStream {
        let Some(keys) = self.predicate.as_ref().and_then(|predicate| predicate.keys(schema)).map(Arc::new) else {
            return self.scan(slices);
        };
        let reader = self.clone().skipping(None);
        let find = move |files| {
            let (reader, keys) = (reader.clone(), keys.clone());
            async move { reader.find_in(files, &keys).await }
        };
        stream::iter(slices)
            .map(find)
            .buffered(SLICES_AHEAD)
            .map_ok(|found| stream::iter(found).map(Ok))
            .try_flatten()
            .boxed()
    }

    /// The live rows of each slice's files, slice after slice.
    pub fn scan(&self, slices: Vec<Vec<Arc<DataFile>>>) -> KeyedStream {
        let reader = self.clone();
        let opened = stream::iter(slices).map(move |files| reader.merge(files).into_future()).buffered(SLICES_AHEAD);
        opened
            .flat_map(|(first, rest)| match first {
                Some(first) => stream::iter([first]).chain(rest).boxed(),
                None => stream::empty().boxed(),
            })
            .boxed()
    }
}
