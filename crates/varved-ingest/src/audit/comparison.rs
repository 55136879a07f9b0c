//! Both sides' rows of some keys, side by side.

use std::sync::Arc;

use arrow::array::RecordBatch;
use foldhash::HashMap;
use varved_cdc::{Record, Records};
use varved_core::Result;
use varved_core::schema::meta;
use varved_database::{Pace, RawRows};
use varved_table::picked::Pick;
use varved_table::rows::SortedBatch;
use varved_table::write::RowHash;

use super::Audit;
use super::findings::{Difference, Sides};
use super::mapping::{Mapping, SourceRows};

/// The most keys that one query names.
pub(super) const KEYS_PER_QUERY: usize = 1000;

/// The present rows that these handles lead to. Where the source has no key, a handle is the row as it was read.
pub(super) async fn read_again(
    audit: &Audit,
    mapping: &Arc<Mapping>,
    handles: &[&[u8]],
    pace: &mut Pace,
) -> Result<Vec<SourceRows>> {
    let mut batches = Vec::new();
    for handles in handles.chunks(KEYS_PER_QUERY.min(pace.statement_rows() as usize)) {
        if mapping.can_read_again() {
            pace.wait().await;
            pace.count(handles.len() as u64);
            batches.push(decode(audit, mapping, audit.source.rows_again(&mapping.selection, handles).await?));
        } else {
            let mut records = Records::default();
            handles.iter().for_each(|row| records.push(Record { value: Some(row), ..Record::default() }));
            batches.push(decode(audit, mapping, records.into()));
        }
    }
    let batches = futures::future::try_join_all(batches).await;
    if mapping.can_read_again() && !handles.is_empty() {
        audit.require_same_definition(mapping).await?;
    }
    batches
}

/// Starts decoding rows on a worker thread.
pub(super) fn decode(
    audit: &Audit,
    mapping: &Arc<Mapping>,
    rows: RawRows,
) -> impl Future<Output = Result<SourceRows>> + use<> {
    let mapping = mapping.clone();
    audit.table.env().cpu.run(move || mapping.source_rows(rows.encode()?))
}

/// Both sides' rows of some keys, by their record keys.
pub(super) struct Comparison {
    pub sides: Sides,
    /// For each batch of stored rows.
    comparable: Vec<RecordBatch>,
    stored: HashMap<String, (Pick, RowHash)>,
    source: HashMap<String, Pick>,
}

impl Comparison {
    pub fn new(mapping: &Mapping, batches: Vec<SortedBatch>) -> Result<Self> {
        let comparable = batches.iter().map(|rows| mapping.comparable(&rows.rows)).collect::<Result<Vec<_>>>()?;
        let mut stored = HashMap::default();
        for (batch, (rows, comparable)) in batches.iter().zip(&comparable).enumerate() {
            for (row, hash) in mapping.hashes(comparable)?.into_iter().enumerate() {
                stored.insert(rows.text(meta::RECORD_KEY).value(row).into(), ((batch, row), hash));
            }
        }
        Ok(Self {
            sides: Sides { stored: batches, source: Vec::new() },
            comparable,
            stored,
            source: HashMap::default(),
        })
    }

    pub fn set_source_rows(&mut self, batches: Vec<SourceRows>) {
        for (batch, rows) in batches.iter().enumerate() {
            let keys = rows.changes.record_keys.iter().enumerate();
            self.source.extend(keys.filter_map(|(row, key)| Some((key?.into(), (batch, row)))));
        }
        self.sides.source = batches;
    }

    pub fn meta(&self, key: &str, column: usize) -> Option<&str> {
        self.stored.get(key).map(|&((batch, row), _)| self.sides.stored[batch].text(column).value(row))
    }

    pub fn stored_hash(&self, key: &str) -> Option<RowHash> {
        self.stored.get(key).map(|(_, hash)| *hash)
    }

    pub fn source_hash(&self, key: &str) -> Option<RowHash> {
        self.source.get(key).map(|&(batch, row)| self.sides.source[batch].hashes[row])
    }

    /// How the sides differ in a key, if they do.
    pub fn difference(&self, key: &str) -> Option<Difference> {
        if self.stored_hash(key) == self.source_hash(key) {
            return None;
        }
        Some(match (self.stored.get(key), self.source.get(key)) {
            (Some(&(stored, _)), Some(&source)) => {
                let columns =
                    (0..self.comparable[stored.0].num_columns()).filter(|&column| !self.agree(stored, source, column));
                Difference::Changed { stored, source, columns: columns.collect() }
            }
            (Some(&(stored, _)), None) => Difference::Extra(stored),
            (None, source) => Difference::Missing(*source?),
        })
    }

    fn agree(&self, stored: Pick, source: Pick, column: usize) -> bool {
        let rows = &self.sides.source[source.0];
        let in_table_type = rows.comparable.column(column);
        // A value that the table's type does not hold is null there.
        let fits = in_table_type.is_valid(source.1) || rows.changes.rows.column(column).is_null(source.1);
        fits && self.comparable[stored.0].column(column).slice(stored.1, 1).to_data()
            == in_table_type.slice(source.1, 1).to_data()
    }

    /// Of the keys that both sides have with a value in a column: how many there are, and how many have the same.
    pub fn agreement_in(&self, column: usize) -> (usize, usize) {
        let pairs = self.source.iter().filter_map(|(key, source)| Some((self.stored.get(key)?.0, *source)));
        let has_value = |&(stored, source): &(Pick, Pick)| {
            self.comparable[stored.0].column(column).is_valid(stored.1)
                || self.sides.source[source.0].comparable.column(column).is_valid(source.1)
        };
        let pairs = Vec::from_iter(pairs.filter(has_value));
        (pairs.len(), pairs.iter().filter(|&&(stored, source)| self.agree(stored, source, column)).count())
    }
}
