//! The live rows of a slice that Hudi wrote, by the rules of Hudi's own reader.
//!
//! Hudi's files are in no key order, so a slice's logs are held in memory. They are merged among themselves first, and
//! each key's winner then meets the base file's row. So after a delete, a row can still lose to the row that was
//! deleted.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use bytes::Bytes;
use foldhash::HashMap;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use varved_core::key::Sortable;
use varved_core::schema::{Kind, arrow_schema, conform, meta};
use varved_core::{Error, Result};

use super::definition::{DELETED_COLUMN, Definition};
use super::source::Source;
use super::view::{HudiSlice, changed};
use crate::hudi::foreign::log::{self, Block, DECIMAL_SCALE, OrderingValue};
use crate::hudi::foreign::parquet_rows;

/// The version of a key that wins among the logs.
struct Version {
    /// The ordering value, as sortable bytes. Without one, the later version wins.
    ordering: Option<Vec<u8>>,
    /// A batch, and a row in it. `None` for a delete.
    row: Option<(usize, usize)>,
}

/// The merge of one slice.
struct Merge {
    definition: Arc<Definition>,
    logged: Vec<RecordBatch>,
    versions: HashMap<String, Version>,
}

/// Whether a newer version loses to an older one, by their ordering values.
fn loses(newer: Option<&[u8]>, older: Option<&[u8]>) -> bool {
    newer.zip(older).is_some_and(|(newer, older)| newer < older)
}

impl Source {
    /// A slice's live rows, with the stored columns, in no order.
    pub fn live_rows(&self, slice: HudiSlice) -> BoxStream<'_, Result<RecordBatch>> {
        let batches = stream::once(self.open(slice)).map_ok(|batches| {
            stream::try_unfold(batches, |mut batches| {
                self.env.cpu.run(move || Ok(batches.next().transpose()?.map(|batch| (batch, batches))))
            })
        });
        batches.try_flatten().boxed()
    }

    async fn open(&self, slice: HudiSlice) -> Result<Box<dyn Iterator<Item = Result<RecordBatch>> + Send>> {
        let mut merge = Merge { definition: self.definition.clone(), logged: Vec::new(), versions: HashMap::default() };
        for path in slice.logs {
            let bytes = self.whole(&path).await?;
            let timeline = self.timeline.clone();
            let add = move || {
                let blocks = log::blocks(&bytes, |instant| timeline.completion(instant).is_some())?;
                for block in blocks {
                    merge.add(block)?;
                }
                Ok(merge)
            };
            merge = self.env.cpu.run(add).await.map_err(|error| self.refuse.needs_compaction(error.within(path)))?;
        }
        let place = self.storage.locate(slice.base.as_deref().unwrap_or_default());
        let mut base = match &slice.base {
            Some(path) => Some(parquet_rows(self.whole(path).await?).map_err(|error| error.within(&place))?),
            None => None,
        };
        let mut logged = 0..merge.logged.len();
        let next_batch = move || {
            let Some(rows) = base.as_mut().and_then(Iterator::next) else {
                return logged.next().map(|batch| merge.of_logs(batch));
            };
            let kept = rows.map_err(Error::damaged).and_then(|rows| merge.of_base(&rows));
            Some(kept.map_err(|error| error.within(&place)))
        };
        Ok(Box::new(std::iter::from_fn(next_batch)))
    }

    async fn whole(&self, path: &str) -> Result<Bytes> {
        self.storage.get(path).await?.ok_or_else(|| changed(&self.storage))
    }
}

impl Merge {
    fn stored(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        conform(rows, &arrow_schema(&self.definition.schema.stored_columns()))
    }

    fn ordering_column(&self) -> Option<(usize, &Kind)> {
        let Definition { settings, schema, .. } = &*self.definition;
        let at = schema.index_of(settings.ordering_field.as_ref()?)?;
        Some((meta::COUNT + at, &schema.columns[at].kind))
    }

    fn ordering_of(&self, rows: &RecordBatch, row: usize) -> Option<Vec<u8>> {
        let (column, kind) = self.ordering_column()?;
        Sortable::of(kind, rows.column(column), row).map(Sortable::to_bytes)
    }

    /// A delete's ordering value as sortable bytes, or `None` if its type is not the column's.
    fn ordering_of_delete(&self, value: OrderingValue) -> Option<Vec<u8>> {
        Some(match (value, self.ordering_column()?.1) {
            (OrderingValue::Float(number), Kind::Float | Kind::Double) => Sortable::float(number).to_bytes(),
            (OrderingValue::Bytes(bytes), Kind::String | Kind::Bytes) => bytes,
            (OrderingValue::Decimal(number), Kind::Decimal(_, scale)) => {
                let shift = 10i128.checked_pow(scale.abs_diff(DECIMAL_SCALE).into())?;
                Sortable::Wide(if *scale < DECIMAL_SCALE { number / shift } else { number.checked_mul(shift)? })
                    .to_bytes()
            }
            (_, Kind::Float | Kind::Double | Kind::String | Kind::Bytes | Kind::Decimal(..)) => return None,
            (OrderingValue::Integer(number), _) => {
                Sortable::Long(number.checked_mul(self.definition.ordering_factor)?).to_bytes()
            }
            (OrderingValue::Micros(number), _) => Sortable::Long(number).to_bytes(),
            _ => return None,
        })
    }

    fn add(&mut self, block: Block) -> Result<()> {
        match block {
            Block::Deletes(deletes) => {
                for (key, value) in deletes {
                    // A delete that always wins is not weakened by a later one.
                    if self.versions.get(&key).is_none_or(|old| old.row.is_some() || old.ordering.is_some()) {
                        let ordering = value.and_then(|value| self.ordering_of_delete(value));
                        self.offer(key, Version { ordering, row: None });
                    }
                }
            }
            Block::Rows(batches) => {
                for rows in batches {
                    let rows = self.stored(&rows)?;
                    let number = self.logged.len();
                    let deleted = rows.column_by_name(DELETED_COLUMN).and_then(|column| column.as_boolean_opt());
                    for row in 0..rows.num_rows() {
                        let is_delete = deleted.is_some_and(|deleted| deleted.is_valid(row) && deleted.value(row));
                        let version = Version {
                            ordering: self.ordering_of(&rows, row),
                            row: (!is_delete).then_some((number, row)),
                        };
                        self.offer(record_key(&rows, row).into(), version);
                    }
                    self.logged.push(rows);
                }
            }
        }
        Ok(())
    }

    fn offer(&mut self, key: String, new: Version) {
        if self.versions.get(&key).is_none_or(|old| !loses(new.ordering.as_deref(), old.ordering.as_deref())) {
            self.versions.insert(key, new);
        }
    }

    /// The base file's rows that no log overrides. A logged version that loses to one of them is forgotten.
    fn of_base(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = self.stored(rows)?;
        let stays = |row| {
            let Some(logged) = self.versions.get(record_key(&rows, row)) else { return Some(true) };
            let stays = loses(logged.ordering.as_deref(), self.ordering_of(&rows, row).as_deref());
            if stays {
                self.versions.remove(record_key(&rows, row));
            }
            Some(stays)
        };
        Ok(filter_record_batch(&rows, &(0..rows.num_rows()).map(stays).collect())?)
    }

    /// The rows of a logged batch that have won. Call it only after the whole base file has been through `of_base`.
    fn of_logs(&self, batch: usize) -> Result<RecordBatch> {
        let rows = &self.logged[batch];
        let has_won = |row| self.versions.get(record_key(rows, row)).is_some_and(|last| last.row == Some((batch, row)));
        Ok(filter_record_batch(rows, &BooleanArray::from_iter((0..rows.num_rows()).map(|row| Some(has_won(row)))))?)
    }
}

pub fn record_key(rows: &RecordBatch, row: usize) -> &str {
    rows.column(meta::RECORD_KEY).as_string::<i32>().value(row)
}
