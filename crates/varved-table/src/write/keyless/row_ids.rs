//! Giving the rows of a resync the ids that their equals have in the table, so that pulls see only the difference.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, stream};
use varved_core::schema::{ROW_ID_COLUMN, meta};
use varved_core::{Error, Instant, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::super::Writer;
use super::equal_rows::{RowHash, RowHasher};
use crate::rows::{Reader, SortedBatch, SortedStream};
use crate::table::Table;

/// About what one row takes in [`Share::free_ids`].
const BYTES_PER_ID: u64 = 200;
/// An id begins with the source's time, in this many hexadecimal digits.
const TIME_DIGITS: usize = 11;

/// The rows whose hashes leave one remainder. The tables are read once for each share, so that its ids fit in memory.
struct Share {
    remainder: u64,
    shares: u64,
    hasher: RowHasher,
    /// The ids of the table's rows that no staged row has taken yet.
    free_ids: HashMap<RowHash, Vec<String>>,
}

impl Writer {
    /// In a staging table: gives each row the id of an equal row of `table`, as far as that has any.
    pub(crate) async fn take_row_ids_of(&mut self, table: &Table) -> Result<()> {
        let staged = self.acquire().await?;
        let present = table.state();
        if !staged.schema.is_keyless() || !RowHasher::new(&staged.schema).is_for(&present.schema) {
            return Ok(());
        }
        let rows = present.estimated_rows();
        let shares = (rows * BYTES_PER_ID).div_ceil(table.env().memory.batch_bytes() as u64).max(1);

        let mut replacement = self.begin_replacement(&staged, &staged.schema).await?;
        let instant = replacement.instant();
        let staged_reader = replacement.reader.clone();
        let present_reader = Reader::new(table, &present.schema)?;
        let rows_of_share = move |remainder: u64| {
            let hasher = RowHasher::new(&staged.schema);
            let mut share = Share { remainder, shares, hasher, free_ids: HashMap::default() };
            let present_rows = present_reader.all_live(&present);
            let staged_rows = staged_reader.all_live(&staged);
            let reader = staged_reader.clone();
            async move {
                share.gather_ids(present_rows).await?;
                Ok::<_, Error>(staged_rows.map(move |batch| share.with_ids(&reader, batch?, instant)))
            }
        };
        replacement.replace_rows(stream::iter(0..shares).then(rows_of_share).try_flatten().boxed()).await?;
        self.replace(replacement).await
    }
}

impl Share {
    fn has(&self, hash: RowHash) -> bool {
        hash as u64 % self.shares == self.remainder
    }

    async fn gather_ids(&mut self, mut rows: SortedStream) -> Result<()> {
        while let Some(batch) = rows.try_next().await? {
            for (row, hash) in self.hasher.hashes(&batch.rows)?.into_iter().enumerate() {
                if self.has(hash) {
                    self.free_ids.entry(hash).or_default().push(batch.text(meta::RECORD_KEY).value(row).into());
                }
            }
        }
        Ok(())
    }

    /// The share's rows among these, under their new ids, and so in no order.
    fn with_ids(&mut self, reader: &Reader, batch: SortedBatch, instant: Instant) -> Result<SortedBatch> {
        let mut hashes = self.hasher.hashes(&batch.rows)?;
        let batch = batch.filter(|row| self.has(hashes[row]))?;
        hashes.retain(|&hash| self.has(hash));
        let id_of = |(row, hash): (usize, &RowHash)| {
            let taken = self.free_ids.get_mut(hash).and_then(Vec::pop);
            taken.unwrap_or_else(|| fresh_id(batch.text(meta::RECORD_KEY).value(row), instant))
        };
        let ids: ArrayRef = Arc::new(StringArray::from_iter_values(hashes.iter().enumerate().map(id_of)));
        let mut columns = batch.rows.columns().to_vec();
        columns[batch.rows.schema().index_of(ROW_ID_COLUMN)?] = ids.clone();
        columns[meta::RECORD_KEY] = ids;
        reader.keyed(&RecordBatch::try_new(batch.rows.schema(), columns)?)
    }
}

/// A row with no equal cannot keep its id, since an earlier try may have given it one that another row now takes.
fn fresh_id(id: &str, instant: Instant) -> String {
    let time = id.get(..TIME_DIGITS).unwrap_or_default();
    format!("{time}{:016x}", xxh3_64_with_seed(id.as_bytes(), instant.unix_ms() as u64))
}
