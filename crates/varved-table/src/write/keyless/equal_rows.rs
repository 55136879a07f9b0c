//! Finding the rows that have certain values, in a table with no key.
//!
//! No index leads from values to rows, since a change of the table's columns would void it. So a commit that has an
//! update or a delete scans the table once, as the source database did for each of them.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use foldhash::HashMap;
use futures::TryStreamExt;
use varved_core::Result;
use varved_core::key::Sortable;
use varved_core::schema::text::write_text;
use varved_core::schema::without_trailing_zeros;
use varved_core::schema::{Column, Schema, arrow_schema, conform, meta};
use xxhash_rust::xxh3::xxh3_128;

use crate::rows::{Reader, SortedBatch};
use crate::table::state::TableState;

/// A hash of all of a row's values.
pub type RowHash = u128;

/// Hashes rows by the columns that the source still has.
#[derive(Clone)]
pub struct RowHasher {
    columns: Arc<[Column]>,
    arrow_schema: SchemaRef,
}

impl RowHasher {
    pub fn new(schema: &Schema) -> Self {
        let mut columns = schema.own_columns();
        columns.retain(|column| !schema.lineage.is_dropped(&column.name));
        Self::of_columns(columns)
    }

    pub fn of_columns(columns: Vec<Column>) -> Self {
        Self { arrow_schema: arrow_schema(&columns), columns: columns.into() }
    }

    /// Whether the rows of this table, which must have no key either, have every hashed column in the same type.
    pub fn is_for(&self, table: &Schema) -> bool {
        let has = |column: &Column| table.find(&column.name).is_ok_and(|its| its.kind == column.kind);
        table.is_keyless() && self.columns.iter().all(has)
    }

    /// The rows may have other columns too, and narrower types.
    pub fn hashes(&self, rows: &RecordBatch) -> Result<Vec<RowHash>> {
        let rows = conform(rows, &self.arrow_schema)?;
        let in_one_spelling = |(column, values): (&Column, &ArrayRef)| {
            if column.is_fitted { without_trailing_zeros(values) } else { values.clone() }
        };
        let arrays = Vec::from_iter(self.columns.iter().zip(rows.columns()).map(in_one_spelling));
        let mut bytes = Vec::new();
        let mut text = String::new();
        let hash = |row: usize| {
            bytes.clear();
            for (Column { kind, .. }, values) in self.columns.iter().zip(&arrays) {
                bytes.push(u8::from(values.is_valid(row)));
                let start = bytes.len();
                if kind.is_nested() && values.is_valid(row) {
                    text.clear();
                    write_text(&mut text, kind, values, row);
                    bytes.extend(text.as_bytes());
                } else if let Some(value) = Sortable::of(kind, values, row) {
                    value.write(&mut bytes);
                }
                bytes.extend((bytes.len() - start).to_le_bytes());
            }
            xxh3_128(&bytes)
        };
        Ok((0..rows.num_rows()).map(hash).collect())
    }
}

/// One of several equal rows.
pub struct Row {
    pub id: String,
    /// Where the source last wrote or read it.
    pub position: Option<String>,
}

type PositionTest = Box<dyn Fn(Option<&str>) -> bool + Send + Sync>;

/// The stored rows that a commit's records may mean.
pub struct Wanted {
    /// How many rows are needed of each value.
    pub counts: HashMap<RowHash, usize>,
    /// Whether a row at this position is from before a second snapshot. Rows on both sides of that are needed.
    pub is_outdated: PositionTest,
}

/// Live rows by their values: those that were wanted of the table, and those that the commit has added so far.
#[derive(Default)]
pub struct EqualRows(HashMap<RowHash, Vec<Row>>);

impl EqualRows {
    pub async fn find(reader: &Reader, state: &TableState, hasher: RowHasher, wanted: Wanted) -> Result<Self> {
        let mut found = Self::default();
        if wanted.counts.is_empty() {
            return Ok(found);
        }
        let mut counts: HashMap<(RowHash, bool), usize> = HashMap::default();
        for slice in state.slices.values() {
            let mut batches = reader.live(slice);
            while let Some(batch) = batches.try_next().await? {
                let hasher = hasher.clone();
                let rows = batch.rows.clone();
                let hashes = reader.table.env().cpu.run(move || hasher.hashes(&rows)).await?;
                for (index, hash) in hashes.into_iter().enumerate() {
                    let Some(&needed) = wanted.counts.get(&hash) else { continue };
                    let row = row_at(&batch, index);
                    let count = counts.entry((hash, (wanted.is_outdated)(row.position.as_deref()))).or_default();
                    if *count < needed {
                        *count += 1;
                        found.add(hash, row);
                    }
                }
            }
        }
        Ok(found)
    }

    pub fn add(&mut self, hash: RowHash, row: Row) {
        self.0.entry(hash).or_default().push(row);
    }

    /// Takes out the last added of the rows that have these values and pass a test. Returns its id.
    pub fn take(&mut self, hash: RowHash, qualifies: impl Fn(&Row) -> bool) -> Option<String> {
        let rows = self.0.get_mut(&hash)?;
        Some(rows.swap_remove(rows.iter().rposition(qualifies)?).id)
    }
}

fn row_at(batch: &SortedBatch, index: usize) -> Row {
    let positions = batch.text(meta::POSITION);
    let position = positions.is_valid(index).then(|| positions.value(index).into());
    Row { id: batch.text(meta::RECORD_KEY).value(index).into(), position }
}
