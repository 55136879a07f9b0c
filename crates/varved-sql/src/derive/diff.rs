//! The changes that turn a table's stored rows into a query's.
//!
//! Both are sorted together by key, which spills to disk, so neither need fit in memory.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, DynComparator, RecordBatch, StringArray, UInt32Array, make_comparator};
use arrow::compute::{concat_batches, take_record_batch};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use futures::TryStreamExt;
use varved_core::changes::{ChangeBatch, Event, NO_PARTITION, Op};
use varved_core::config::Settings;
use varved_core::env::{Memory, Reservation};
use varved_core::key::KeyCodec;
use varved_core::schema::{Kind, Schema};
use varved_core::{Error, Result};
use varved_ingest::check_rows;
use varved_table::read::Batches;

use super::plan::column_named;
use crate::query::{Session, failure_on_a_row, from_datafusion, stored_batch};

const IS_STORED: &str = "_varved_is_stored";

pub struct Diff {
    sorted: Batches,
    /// The rows of the last key so far, which the next batch may have more of.
    carried: Option<RecordBatch>,
    schema: Arc<Schema>,
    settings: Arc<Settings>,
}

/// As many changes as one commit takes.
#[derive(Default)]
pub struct Portion {
    pub changes: Vec<ChangeBatch>,
    pub is_last: bool,
    reservations: Vec<Reservation>,
}

impl Diff {
    /// Both plans have the table's columns.
    pub async fn start(
        session: &Session,
        [wanted, stored]: [LogicalPlan; 2],
        schema: Arc<Schema>,
        settings: Arc<Settings>,
    ) -> Result<Self> {
        let tagged = |plan: LogicalPlan, is_stored: bool| {
            let columns = schema.columns.iter().map(|column| column_named(&column.name).alias(&column.name));
            LogicalPlanBuilder::from(plan).project(columns.chain([lit(is_stored).alias(IS_STORED)]))
        };
        let order: Vec<Expr> = schema.key.iter().map(String::as_str).chain([IS_STORED]).map(column_named).collect();
        let both = tagged(wanted, false)
            .map_err(from_datafusion)?
            .union(tagged(stored, true).map_err(from_datafusion)?.build().map_err(from_datafusion)?)
            .map_err(from_datafusion)?
            .sort_by(order)
            .map_err(from_datafusion)?
            .build()
            .map_err(from_datafusion)?;
        Ok(Self { sorted: session.batches(both).await?, carried: None, schema, settings })
    }

    pub async fn next_portion(&mut self, memory: &Memory) -> Result<Portion> {
        let mut portion = Portion::default();
        let mut bytes = 0;
        while bytes < memory.batch_bytes() / 2 {
            let Some(part) = self.next().await? else { return Ok(Portion { is_last: true, ..portion }) };
            if !part.is_empty() {
                bytes += part.bytes();
                portion.reservations.push(memory.reserve(part.bytes()));
                portion.changes.push(part);
            }
        }
        Ok(portion)
    }

    /// They may be none, though more follow.
    async fn next(&mut self) -> Result<Option<ChangeBatch>> {
        let next = self.sorted.try_next().await?;
        let parts: Vec<RecordBatch> = self.carried.take().into_iter().chain(next.clone()).collect();
        let Some(first) = parts.first() else { return Ok(None) };
        let rows = concat_batches(first.schema_ref(), &parts)?;
        let compare = |at: usize| make_comparator(rows.column(at), rows.column(at), Default::default());
        let columns: Vec<DynComparator> = (0..self.schema.columns.len()).map(compare).collect::<Result<_, _>>()?;
        let key: Vec<usize> = self.schema.key.iter().filter_map(|name| self.schema.index_of(name)).collect();
        let same_key = |a: &usize, b: &usize| key.iter().all(|&at| columns[at](*a, *b) == Ordering::Equal);

        let places: Vec<usize> = (0..rows.num_rows()).collect();
        let mut keys: Vec<Range<usize>> = places.chunk_by(same_key).map(|run| run[0]..run[0] + run.len()).collect();
        self.carried =
            keys.pop_if(|last| next.is_some() && last.len() <= 2).map(|last| rows.slice(last.start, last.len()));
        let is_stored = rows.column(columns.len()).as_boolean();
        let mut changed = Vec::new();
        for Range { start, end } in keys {
            match (is_stored.value(start), end - start) {
                (true, _) => changed.push((start, Op::Delete)),
                (false, 1) => changed.push((start, Op::Upsert)),
                _ if !is_stored.value(start + 1) => {
                    return Err(Error::input(format!(
                        "its query gives two rows with the same key ({}); to see which, group its rows by that key in `varved sql`",
                        self.schema.key.join(", ")
                    )));
                }
                _ if columns.iter().all(|compare| compare(start, start + 1) == Ordering::Equal) => {}
                _ => changed.push((start, Op::Upsert)),
            }
        }
        self.changes(&rows, &changed).map(Some)
    }

    fn changes(&self, rows: &RecordBatch, changed: &[(usize, Op)]) -> Result<ChangeBatch> {
        let places = UInt32Array::from_iter_values(changed.iter().map(|&(row, _)| row as u32));
        // The library's error would quote the value.
        let rows = stored_batch(&take_record_batch(rows, &places)?, &self.schema.columns)
            .map_err(|_| failure_on_a_row("a value does not fit its column's type"))?;
        for (column, values) in self.schema.columns.iter().zip(rows.columns()) {
            if column.kind == Kind::Bytes && values.null_count() > 0 && self.schema.key.contains(&column.name) {
                return Err(Error::input(format!(
                    "its key column `{}` is null in a row, which a key of bytes cannot be",
                    column.name
                )));
            }
        }
        let record_keys = KeyCodec::new(&self.schema)?.record_keys(rows.columns(), changed.len());
        let events = changed.iter().map(|&(_, op)| Event::new(NO_PARTITION, 0, op)).collect();
        let changes = ChangeBatch::new(self.schema.clone(), true, events, rows, StringArray::new_null(changed.len()))?;
        let changes = ChangeBatch { record_keys, ..changes };
        check_rows(&changes, &self.settings)
            .map_err(|(_, cause)| Error::input(format!("a row cannot be stored: {cause}")))?;
        Ok(changes)
    }
}
