//! The live rows of a slice that Hudi wrote, by the rules of Hudi's own reader.
//!
//! Hudi's files are in no key order, so a slice's logs are held in memory. They are merged among themselves first, and
//! each key's winner then meets the base file's row. So after a delete, a row can still lose to the row that was
//! deleted. `payload` says where the rules differ from table to table.
//!
//! In two cases Hudi's reader would give rows that the source never had, and the source's are taken: it forgets a large
//! value between two logged updates, and compares the binlog places of deletes as text.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, interleave, take_record_batch};
use bytes::Bytes;
use foldhash::HashMap;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use varved_core::config::DEFAULT_UNAVAILABLE_VALUE;
use varved_core::schema::{arrow_schema, conform, meta};
use varved_core::{Error, Result};

use super::definition::{DELETED_COLUMN, Definition};
use super::payload::Deletes;
use super::ranks::{self, Rank};
use super::source::Source;
use super::view::{HudiSlice, changed};
use crate::hudi::foreign::log::{self, Block, Written};
use crate::hudi::foreign::parquet_rows;

/// A logged batch, and a row in it.
type RowId = (usize, usize);

/// The version of a key that wins among the logs.
struct Version {
    /// Without one, the later version wins.
    rank: Option<Rank>,
    /// `None` for a delete.
    row: Option<RowId>,
    /// The columns in which the row has Debezium's placeholder, each with the row that has the value, once one is known.
    unavailable: Vec<(usize, Option<RowId>)>,
}

/// The merge of one slice.
struct Merge {
    definition: Arc<Definition>,
    /// The logs' rows, and then those of the base file that lend values to them.
    logged: Vec<RecordBatch>,
    versions: HashMap<String, Version>,
}

/// Whether a newer version loses to an older one.
fn loses(newer: Option<&Rank>, older: Option<&Rank>) -> bool {
    newer.zip(older).is_some_and(|(newer, older)| newer < older)
}

impl Version {
    fn delete(rank: Option<Rank>) -> Self {
        Self { rank, row: None, unavailable: Vec::new() }
    }

    /// Takes the values that it lacks from a version that it has beaten.
    fn complete_from(&mut self, beaten: &Self) {
        for (column, source) in self.unavailable.iter_mut().filter(|(_, source)| source.is_none()) {
            let also_lacking = beaten.unavailable.iter().find(|(lacking, _)| lacking == column);
            *source = also_lacking.map_or(beaten.row, |(_, source)| *source);
        }
    }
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
        let mut merge = self.merge_logs(&slice.logs).await?;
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

    async fn merge_logs(&self, paths: &[String]) -> Result<Merge> {
        let mut blocks = Vec::new();
        for path in paths {
            let added = log::add_blocks(&mut blocks, self.whole(path).await?, path);
            added.map_err(|error| self.refuse.needs_compaction(error.within(path)))?;
        }
        blocks.retain(|block| self.timeline.completion(block.instant).is_some());
        let mut merge = Merge { definition: self.definition.clone(), logged: Vec::new(), versions: HashMap::default() };
        let add_all = move || {
            for Written { bytes, origin, .. } in blocks {
                log::decode(&bytes).and_then(|block| merge.add(block)).map_err(|error| error.within(origin))?;
            }
            Ok(merge)
        };
        self.env.cpu.run(add_all).await.map_err(|error| self.refuse.needs_compaction(error))
    }

    async fn whole(&self, path: &str) -> Result<Bytes> {
        self.storage.get(path).await?.ok_or_else(|| changed(&self.storage))
    }
}

impl Merge {
    fn stored(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        conform(rows, &arrow_schema(&self.definition.schema.stored_columns()))
    }

    fn add(&mut self, block: Block) -> Result<()> {
        match block {
            Block::Deletes(deletes) => {
                for (key, values) in deletes {
                    self.offer(key, Version::delete(ranks::of_delete(&self.definition, values)));
                }
            }
            Block::Rows(batches) => {
                for rows in batches {
                    let rows = self.stored(&rows)?;
                    for row in 0..rows.num_rows() {
                        self.offer(record_key(&rows, row).into(), self.version_of(&rows, row));
                    }
                    self.logged.push(rows);
                }
            }
        }
        Ok(())
    }

    /// The version in a row of the batch that is logged next.
    fn version_of(&self, rows: &RecordBatch, row: usize) -> Version {
        let rules = &self.definition.rules;
        let rank = ranks::of_row(&self.definition, rows, row);
        let flags = rows.column_by_name(DELETED_COLUMN).and_then(|column| column.as_boolean_opt());
        let is_flagged = flags.is_some_and(|flags| flags.is_valid(row) && flags.value(row));
        let is_marked = rules.delete_marker.as_ref().is_some_and(|(column, marker)| {
            rows.column_by_name(column).and_then(|values| bytes_in(values, row)) == Some(marker.as_bytes())
        });
        if is_flagged || is_marked {
            return Version::delete(rank);
        }
        let columns = if rules.has_placeholders { meta::COUNT..rows.num_columns() } else { 0..0 };
        let is_unavailable = |&column: &usize| bytes_in(rows.column(column), row).is_some_and(is_placeholder);
        let unavailable = columns.filter(is_unavailable).map(|column| (column, None)).collect();
        Version { rank, row: Some((self.logged.len(), row)), unavailable }
    }

    fn offer(&mut self, key: String, mut new: Version) {
        let deletes = self.definition.rules.deletes;
        if let Some(old) = self.versions.get_mut(&key) {
            let is_ranked = new.row.is_some() || deletes != Deletes::Unordered;
            if is_ranked && loses(new.rank.as_ref(), old.rank.as_ref()) {
                return old.complete_from(&new);
            }
            // A delete that always wins is not weakened by a later one.
            if new.row.is_none() && old.row.is_none() && old.rank.is_none() {
                return;
            }
            new.complete_from(old);
        }
        if new.row.is_none() && deletes != Deletes::Ordered {
            new.rank = None;
        }
        self.versions.insert(key, new);
    }

    /// The base file's rows that no log overrides. A logged version that loses to one of them is forgotten.
    fn of_base(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = self.stored(rows)?;
        let mut lenders = Vec::new();
        let stays = |row| {
            let Some(logged) = self.versions.get_mut(record_key(&rows, row)) else { return Some(true) };
            let rank = ranks::of_row(&self.definition, &rows, row).filter(|_| self.definition.rules.orders_base);
            if loses(logged.rank.as_ref(), rank.as_ref()) {
                self.versions.remove(record_key(&rows, row));
                return Some(true);
            }
            if !logged.unavailable.is_empty() {
                logged.complete_from(&Version {
                    rank,
                    row: Some((self.logged.len(), lenders.len())),
                    unavailable: Vec::new(),
                });
                lenders.push(row as u32);
            }
            Some(false)
        };
        let staying = filter_record_batch(&rows, &(0..rows.num_rows()).map(stays).collect())?;
        if !lenders.is_empty() {
            self.logged.push(take_record_batch(&rows, &UInt32Array::from(lenders))?);
        }
        Ok(staying)
    }

    /// The rows of a logged batch that have won. Call it only after the whole base file has been through `of_base`.
    fn of_logs(&self, batch: usize) -> Result<RecordBatch> {
        let rows = &self.logged[batch];
        let winner = |row| self.versions.get(record_key(rows, row)).filter(|last| last.row == Some((batch, row)));
        let winners: Vec<Option<&Version>> = (0..rows.num_rows()).map(winner).collect();
        let won = filter_record_batch(rows, &winners.iter().map(|winner| Some(winner.is_some())).collect())?;
        let lacking = winners.iter().flatten().flat_map(|winner| &winner.unavailable);
        let mut columns = won.columns().to_vec();
        for column in BTreeSet::from_iter(lacking.map(|(column, _)| *column)) {
            let source_of = |winner: &&Version| {
                let lender =
                    winner.unavailable.iter().find(|(lacking, _)| *lacking == column).and_then(|(_, source)| *source);
                lender.or(winner.row)
            };
            let sources: Vec<RowId> = winners.iter().flatten().filter_map(source_of).collect();
            let arrays: Vec<&dyn Array> = self.logged.iter().map(|rows| rows.column(column).as_ref()).collect();
            columns[column] = interleave(&arrays, &sources)?;
        }
        Ok(RecordBatch::try_new(won.schema(), columns)?)
    }
}

/// A text or a binary value, unless it is null.
fn bytes_in(values: &dyn Array, row: usize) -> Option<&[u8]> {
    let text = values.as_string_opt::<i32>().map(|texts| texts.value(row).as_bytes());
    text.or(values.as_binary_opt::<i32>().map(|all| all.value(row))).filter(|_| values.is_valid(row))
}

/// Streamer stores a list as text, and so its placeholder in brackets.
fn is_placeholder(value: &[u8]) -> bool {
    let inside = value.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]"));
    inside.unwrap_or(value) == DEFAULT_UNAVAILABLE_VALUE.as_bytes()
}

pub fn record_key(rows: &RecordBatch, row: usize) -> &str {
    rows.column(meta::RECORD_KEY).as_string::<i32>().value(row)
}
