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
use crate::query::{Session, failure_on_a_row, from_datafusion, project, stored_batch};

const IS_STORED: &str = "_varved_is_stored";

/// The two plans that a diff compares. Both have the table's columns.
pub struct Sides {
    /// The query's rows.
    pub wanted: LogicalPlan,
    pub stored: LogicalPlan,
}

pub struct Diff {
    /// The rows of both sides by key. Within a key, the query's row comes before the stored one.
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
    pub async fn start(session: &Session, sides: Sides, schema: Arc<Schema>, settings: Arc<Settings>) -> Result<Self> {
        let tagged = |plan: LogicalPlan, is_stored: bool| {
            let columns = schema.columns.iter().map(|column| column_named(&column.name).alias(&column.name));
            project(plan, columns.chain([lit(is_stored).alias(IS_STORED)]))
        };
        let order: Vec<Expr> = schema.key.iter().map(String::as_str).chain([IS_STORED]).map(column_named).collect();
        let both = LogicalPlanBuilder::from(tagged(sides.wanted, false)?).union(tagged(sides.stored, true)?);
        let both = both.and_then(|both| both.sort_by(order)?.build()).map_err(from_datafusion)?;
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

    /// The changes in the next batch of sorted rows. They may be empty although more follow.
    async fn next(&mut self) -> Result<Option<ChangeBatch>> {
        let next = self.sorted.try_next().await?;
        let parts: Vec<RecordBatch> = self.carried.take().into_iter().chain(next.clone()).collect();
        let Some(first) = parts.first() else { return Ok(None) };
        let rows = concat_batches(first.schema_ref(), &parts)?;
        let compare = |at: usize| make_comparator(rows.column(at), rows.column(at), Default::default());
        let columns: Vec<DynComparator> = (0..self.schema.columns.len()).map(compare).collect::<Result<_, _>>()?;
        let key: Vec<usize> = self.schema.key.iter().filter_map(|name| self.schema.index_of(name)).collect();
        let same_key = |a: &usize, b: &usize| key.iter().all(|&at| columns[at](*a, *b) == Ordering::Equal);

        let row_numbers: Vec<usize> = (0..rows.num_rows()).collect();
        let mut keys: Vec<Range<usize>> =
            row_numbers.chunk_by(same_key).map(|run| run[0]..run[0] + run.len()).collect();
        // A key with over two rows is an error below, so it need not be carried.
        if next.is_some()
            && let Some(last) = keys.pop_if(|last| last.len() <= 2)
        {
            self.carried = Some(rows.slice(last.start, last.len()));
        }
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
        let row_numbers = UInt32Array::from_iter_values(changed.iter().map(|&(row, _)| row as u32));
        // The library's error would quote the value.
        let rows = stored_batch(&take_record_batch(rows, &row_numbers)?, &self.schema.columns)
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
