//! Reading a whole table, now or in the past.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::Table;
use super::rows::{KeyedStream, Reader};
use crate::error::Result;
use crate::hudi::Instant;
use crate::ledger::DataFile;
use crate::schema::{Column, arrow_schema, meta};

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
        let is_read = |file: &&Arc<DataFile>| options.view == View::Snapshot || file.is_base();
        let slices = state.slices.values().map(|slice| slice.files().filter(is_read).cloned().collect()).collect();
        let first = if options.meta { 0 } else { meta::COUNT };
        let reader = Reader::new(self, &state.schema)?;
        let batches =
            if options.meta { reader.whole() } else { reader }.scan(slices).and_then(move |batch| async move {
                Ok(batch.rows.project(&(first..batch.rows.num_columns()).collect::<Vec<_>>())?)
            });
        Ok(Rows::new(state.schema.stored_columns().split_off(first), batches.boxed()))
    }
}

impl Reader {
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
