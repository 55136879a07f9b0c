//! The rows of one commit.
//!
//! They stay in the arrays that they were decoded into. The write path passes [`RowId`]s around, and values are copied
//! only once, by the encoder of their file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use foldhash::{HashMap, HashSet};
use varved_core::Result;
use varved_core::changes::{ChangeBatch, Event, Op, batch_bytes};
use varved_core::key::{self, Sortable};
use varved_core::position::Position;
use varved_core::schema::{Schema, arrow_schema, conform};

use crate::picked::Pick;
use crate::rows::KeySet;

/// Where a row is in its [`Batch`]. The ids of records sort in the order of reading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId {
    part: u32,
    row: u32,
}

impl RowId {
    #[inline]
    pub fn pick(self) -> Pick {
        (self.part as usize, self.row as usize)
    }
}

/// A row to be written.
#[derive(Clone, Copy)]
pub struct OutputRow {
    /// The source of its offset and position.
    pub record: RowId,
    /// The source of its values.
    pub values: RowId,
}

impl From<RowId> for OutputRow {
    #[inline]
    fn from(id: RowId) -> Self {
        Self { record: id, values: id }
    }
}

/// Cells that are taken from another row: by row, a column and the row that has its value.
pub type Fills = HashMap<RowId, Vec<(usize, RowId)>>;

/// The row that has the value of a cell.
pub fn source_of(fills: &Fills, id: RowId, column: usize) -> RowId {
    let filled = fills.get(&id).and_then(|fills| fills.iter().find(|(filled, _)| *filled == column));
    filled.map_or(id, |&(_, source)| source)
}

pub struct Batch {
    pub schema: Arc<Schema>,
    /// The records, and after them the rows that they imply or that were looked up.
    parts: Vec<ChangeBatch>,
    /// How many of the parts hold records.
    record_parts: usize,
    /// The parts that hold the delete of a key that an update gave up.
    former_key_parts: HashSet<u32>,
    /// By update: the delete of its former key.
    former_keys: HashMap<RowId, RowId>,
    pub fills: Fills,
}

impl Batch {
    pub fn new(schema: Arc<Schema>, parts: Vec<ChangeBatch>) -> Self {
        Self {
            schema,
            record_parts: parts.len(),
            former_key_parts: HashSet::default(),
            parts,
            former_keys: HashMap::default(),
            fills: HashMap::default(),
        }
    }

    /// Gives every part the batch's schema, and adds the rows that the records' notes have.
    pub fn conform(&mut self) -> Result<()> {
        let parts = std::mem::take(&mut self.parts).into_iter();
        self.parts = parts.map(|part| part.conformed(&self.schema)).collect::<Result<_>>()?;
        let former_key = |id: RowId| Some((id, self.event(id).note.as_ref()?.former_key.as_ref()?.rows.clone()));
        let former_keys: Vec<(RowId, RecordBatch)> = self.records().filter_map(former_key).collect();
        for (update, key) in former_keys {
            self.add_former_key(update, &key);
        }
        Ok(())
    }

    /// Makes an update delete the key that its row had before. `key` is one row, of the key's columns.
    pub fn add_former_key(&mut self, update: RowId, key: &RecordBatch) {
        if let Some(delete) = self.add_delete(update, key) {
            self.former_keys.insert(update, delete);
            self.former_key_parts.insert(delete.part);
        }
    }

    /// Adds a delete with a record's coordinates. A row that the schema cannot hold is left out, since it is no stored
    /// row.
    fn add_delete(&mut self, record: RowId, row: &RecordBatch) -> Option<RowId> {
        let (part, index) = self.locate(record);
        let Event { partition, offset, .. } = part.events[index];
        let event = Event { gives_up_key: true, ..Event::new(partition, offset, Op::Delete) };
        let row = conform(row, &arrow_schema(&self.schema.columns)).ok()?;
        let position = part.positions.slice(index, 1);
        let delete = ChangeBatch::new(self.schema.clone(), true, vec![event], row, position).ok()?;
        delete.key_hash(0)?;
        self.add_stored(delete).next()
    }

    /// The parts, in the order that [`RowId::pick`] counts them.
    pub fn parts(&self) -> &[ChangeBatch] {
        &self.parts
    }

    pub fn record_parts(&self) -> &[ChangeBatch] {
        &self.parts[..self.record_parts]
    }

    /// The delete of the key that an update gave up.
    pub fn former_key(&self, update: RowId) -> Option<RowId> {
        self.former_keys.get(&update).copied()
    }

    /// The ids of the records, in the order of reading.
    pub fn records(&self) -> impl Iterator<Item = RowId> {
        (0..self.record_parts).flat_map(|part| row_ids(part, self.parts[part].len()))
    }

    /// Adds stored rows, and returns their ids.
    pub fn add_stored(&mut self, stored: ChangeBatch) -> impl Iterator<Item = RowId> + use<> {
        let rows = stored.len();
        self.parts.push(stored);
        row_ids(self.parts.len() - 1, rows)
    }

    /// Adds a copy of a row, as if it were from another partition.
    pub fn add_copy(&mut self, id: RowId, partition: i32) -> RowId {
        let (part, row) = self.locate(id);
        let mut copy = part.slice(row, row + 1);
        copy.events[0].partition = partition;
        self.parts.push(copy);
        RowId { part: self.parts.len() as u32 - 1, row: 0 }
    }

    /// Whether a row is new with this commit: a record, or the delete that one implies.
    pub fn is_change(&self, id: RowId) -> bool {
        self.is_record(id) || self.former_key_parts.contains(&id.part)
    }

    pub fn is_record(&self, id: RowId) -> bool {
        (id.part as usize) < self.record_parts
    }

    pub fn locate(&self, id: RowId) -> (&ChangeBatch, usize) {
        (&self.parts[id.part as usize], id.row as usize)
    }

    pub fn event(&self, id: RowId) -> &Event {
        let (part, row) = self.locate(id);
        &part.events[row]
    }

    pub fn sort_key(&self, id: RowId) -> &[u8] {
        let (part, row) = self.locate(id);
        part.sort_keys.value(row)
    }

    pub fn record_key(&self, id: RowId) -> &str {
        let (part, row) = self.locate(id);
        part.record_keys.value(row)
    }

    pub fn position(&self, id: RowId) -> Option<&str> {
        let (part, row) = self.locate(id);
        part.position(row)
    }

    /// Kafka's timestamp, for a row that has no position.
    pub fn kafka_ms(&self, id: RowId) -> Option<i64> {
        let (part, row) = self.locate(id);
        Position::parse(part.position_or_kafka_time(row)?).kafka_ms
    }

    /// A row's sort key, and the hash by which the index knows the key.
    #[inline]
    pub fn key_and_hash(&self, id: RowId) -> (&[u8], u64) {
        (self.sort_key(id), key::hash(self.record_key(id)))
    }

    /// The keys of rows that are in key order.
    pub fn key_set(&self, rows: &[RowId]) -> KeySet {
        KeySet::from_sorted(rows.iter().map(|&id| self.key_and_hash(id)))
    }

    /// The array that holds a cell's value, and the value's index in it.
    pub fn cell(&self, id: RowId, column: usize) -> (&dyn Array, usize) {
        let (part, row) = self.locate(source_of(&self.fills, id, column));
        (part.rows.column(column), row)
    }

    pub fn value(&self, id: RowId, column: usize) -> Option<Sortable<'_>> {
        let (array, row) = self.cell(id, column);
        Sortable::of(&self.schema.columns[column].kind, array, row)
    }

    /// About what one row takes in memory. With fills, it is nearer to what the stored rows take.
    pub fn row_bytes(&self) -> usize {
        let mean = |parts: &[ChangeBatch]| {
            parts.iter().map(|part| batch_bytes(&part.rows)).sum::<usize>()
                / parts.iter().map(ChangeBatch::len).sum::<usize>().max(1)
        };
        let (records, stored) = self.parts.split_at(self.record_parts);
        mean(records).max(mean(stored)).max(1)
    }

    /// One array of every part, in the order that [`RowId::pick`] counts them.
    pub fn arrays(&self, of: impl Fn(&ChangeBatch) -> ArrayRef) -> Arc<[ArrayRef]> {
        self.parts.iter().map(of).collect()
    }
}

fn row_ids(part: usize, rows: usize) -> impl Iterator<Item = RowId> {
    (0..rows as u32).map(move |row| RowId { part: part as u32, row })
}
