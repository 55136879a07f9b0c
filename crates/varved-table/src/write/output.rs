//! A commit's rows in the stored layout: Hudi's meta columns, and then the table's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use varved_core::changes::write_seqno;
use varved_core::key::KeyCodec;
use varved_core::schema::{arrow_schema, meta};
use varved_core::{Instant, Result};

use super::batch::OutputRow;
use super::deduplicate::Deduplicated;
use crate::picked::{Pick, PickedColumn, PickedRows};
use crate::rows::SortedBatch;

/// What the rows of one file have in common.
#[derive(Clone, Default)]
pub struct Destination {
    /// The values of two meta columns. They stay empty for a base file, whose writer fills them in.
    pub partition: String,
    pub file_name: String,
    /// If this is set, the table's other columns are null in the file.
    pub only_columns: Option<Vec<usize>>,
}

/// The arrays that all files of one commit pick their rows from.
pub struct Output {
    deduplicated: Arc<Deduplicated>,
    instant: String,
    sort_keys: Arc<[ArrayRef]>,
    record_keys: Arc<[ArrayRef]>,
    positions: Arc<[ArrayRef]>,
    columns: Vec<Arc<[ArrayRef]>>,
}

impl Output {
    pub fn new(deduplicated: &Arc<Deduplicated>, instant: Instant) -> Self {
        let batch = &deduplicated.batch;
        let column = |at| batch.arrays(|part| part.rows.column(at).clone());
        Self {
            deduplicated: deduplicated.clone(),
            instant: instant.to_string(),
            sort_keys: batch.arrays(|part| Arc::new(part.sort_keys.clone())),
            record_keys: batch.arrays(|part| Arc::new(part.record_keys.clone())),
            positions: batch.arrays(|part| Arc::new(part.positions.clone())),
            columns: (0..batch.schema.columns.len()).map(column).collect(),
        }
    }

    /// Picks rows, which must be in key order.
    pub fn pick(&self, rows: &[OutputRow], destination: &Destination) -> Result<PickedRows> {
        let records: Arc<[Pick]> = rows.iter().map(|row| row.record.pick()).collect();
        let values: Arc<[Pick]> = rows.iter().map(|row| row.values.pick()).collect();
        let picked = |arrays: &Arc<[ArrayRef]>, picks| PickedColumn::Picked { arrays: arrays.clone(), picks };
        let mut columns = vec![
            PickedColumn::constant(&self.instant, rows.len()),
            PickedColumn::Whole(self.seqnos(rows)?),
            picked(&self.record_keys, values.clone()),
            PickedColumn::constant(&destination.partition, rows.len()),
            PickedColumn::constant(&destination.file_name, rows.len()),
            picked(&self.positions, records),
        ];
        let mut filled = self.picks_of_filled_columns(rows, &values);
        for (at, arrays) in self.columns.iter().enumerate() {
            columns.push(if destination.only_columns.as_ref().is_some_and(|only| !only.contains(&at)) {
                PickedColumn::Whole(new_null_array(arrays[0].data_type(), rows.len()))
            } else {
                picked(arrays, filled.remove(&at).map_or_else(|| values.clone(), Arc::from))
            });
        }
        let picked = PickedRows { keys: picked(&self.sort_keys, values), columns };
        debug_assert!(self.has_keys_of_its_values(&picked)?);
        Ok(picked)
    }

    /// Copies rows into one batch.
    pub fn gather(&self, rows: &[OutputRow]) -> Result<SortedBatch> {
        let stored_schema = arrow_schema(&self.deduplicated.batch.schema.stored_columns());
        self.pick(rows, &Destination::default())?.gather(stored_schema)
    }

    /// The picks of each column in which any of the rows takes its value from another row.
    fn picks_of_filled_columns(&self, rows: &[OutputRow], values: &[Pick]) -> BTreeMap<usize, Vec<Pick>> {
        let fills = &self.deduplicated.batch.fills;
        let mut filled = BTreeMap::new();
        for (index, row) in rows.iter().enumerate() {
            // A column's first fill counts, so it is applied last.
            for &(column, source) in fills.get(&row.values).into_iter().flatten().rev() {
                filled.entry(column).or_insert_with(|| values.to_vec())[index] = source.pick();
            }
        }
        filled
    }

    fn seqnos(&self, rows: &[OutputRow]) -> Result<ArrayRef> {
        // Nearly every event is a miss in the CPU's cache. In a loop of their own, the misses overlap.
        let events = rows.iter().map(|row| self.deduplicated.batch.event(row.record));
        let coordinates: Vec<(i32, i64)> = events.map(|event| (event.partition, event.offset)).collect();
        let mut text = Vec::with_capacity(rows.len() * 32);
        let offsets = OffsetBuffer::from_lengths(coordinates.into_iter().map(|(partition, offset)| {
            let start = text.len();
            write_seqno(&mut text, &self.instant, partition, offset);
            text.len() - start
        }));
        Ok(Arc::new(StringArray::try_new(offsets, text.into(), None)?))
    }

    /// The keys were made when the rows were decoded, and nothing since may have changed what they stand for.
    fn has_keys_of_its_values(&self, rows: &PickedRows) -> Result<bool> {
        let codec = KeyCodec::new(&self.deduplicated.batch.schema)?;
        let own = rows.columns[meta::COUNT..].iter().map(PickedColumn::gather).collect::<Result<Vec<_>>>()?;
        let record_keys: ArrayRef = Arc::new(codec.record_keys(&own, rows.keys.rows()));
        let sort_keys: ArrayRef = Arc::new(codec.sort_keys(&own, rows.keys.rows()));
        Ok([record_keys, sort_keys] == [rows.columns[meta::RECORD_KEY].gather()?, rows.keys.gather()?])
    }
}
