//! Reading a whole table, now or in the past.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, future};
use serde::{Deserialize, Serialize};
use varved_core::schema::ColumnIndex;
use varved_core::schema::{Column, arrow_schema};
use varved_core::{Instant, Result};

use super::{Batches, Scan};
use super::{Selection, scan};
use crate::prune::Predicate;
use crate::table::Table;

/// Which files a read merges.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum View {
    /// Base files and logs: every committed change.
    #[default]
    Snapshot,
    /// Base files alone: faster, but without the changes since each file group was last compacted.
    ReadOptimized,
}

/// What `Table::read` returns. The default is the newest snapshot, with the table's own columns.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    view: View,
    as_of: Option<Instant>,
    meta: bool,
    filter: Option<String>,
    columns: Vec<String>,
    limit: Option<usize>,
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

    /// Reads only these columns, in this order.
    pub fn columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: columns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Ends after this many rows.
    pub fn limit(self, rows: usize) -> Self {
        Self { limit: Some(rows), ..self }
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
    pub fn new(columns: Vec<Column>, batches: BoxStream<'static, Result<RecordBatch>>) -> Self {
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

/// Reads the table's rows.
pub async fn rows(table: &Table, options: ReadOptions) -> Result<Rows> {
    let selection = Selection { view: options.view, until: options.as_of, ..Selection::default() };
    let scan = scan(table, table.refresh().await?, selection).await?;
    let predicate = options.filter.map(|text| Predicate::parse(&text, &scan.state.schema)).transpose()?.map(Arc::new);
    let columns = shown_columns(&scan, &options.columns, options.meta)?;
    // The filter may test columns that are not shown, so those are read too, and dropped after it.
    let mut read = scan.columns(true);
    read.retain(|column| {
        columns.contains(column) || predicate.as_ref().is_some_and(|predicate| predicate.tests(column))
    });
    let places = ColumnIndex::of(&read);
    let shown: Vec<usize> = columns.iter().filter_map(|column| places.find(&column.name)).collect();
    let batches = scan.read(scan.parts(predicate.as_deref()), scan.wanting(arrow_schema(&read), predicate.clone()));
    let passed = batches.map(move |batch| {
        let batch = batch?;
        let Some(predicate) = &predicate else { return Ok(batch.project(&shown)?) };
        Ok(filter_record_batch(&batch.project(&shown)?, &predicate.matches(&batch).into())?)
    });
    let batches = first_rows(passed.boxed(), options.limit.unwrap_or(usize::MAX));
    Ok(Rows::new(columns, batches.try_filter(|rows| future::ready(rows.num_rows() > 0)).boxed()))
}

/// The columns that a user has named, after the meta columns if those are wanted. With no name, all columns.
fn shown_columns(scan: &Scan, names: &[String], meta: bool) -> Result<Vec<Column>> {
    if names.is_empty() {
        return Ok(scan.columns(meta));
    }
    let all = scan.columns(true);
    let own = scan.columns(false);
    let mut shown: Vec<Column> = all.iter().filter(|column| meta && !own.contains(column)).cloned().collect();
    for name in names {
        let column = match all.iter().find(|column| column.name == *name) {
            Some(column) => column,
            None => scan.state.schema.find(name)?,
        };
        if !shown.contains(column) {
            shown.push(column.clone());
        }
    }
    Ok(shown)
}

/// Ends a stream after this many rows, without reading another batch.
fn first_rows(batches: Batches, limit: usize) -> Batches {
    let step = |(mut batches, left): (Batches, usize)| async move {
        let Some(batch) = (if left == 0 { None } else { batches.try_next().await? }) else { return Ok(None) };
        let taken = batch.num_rows().min(left);
        Ok(Some((batch.slice(0, taken), (batches, left - taken))))
    };
    futures::stream::try_unfold((batches, limit), step).boxed()
}
