//! Giving a table the rows of another state, in one commit that pulls see as no more than the difference.
//!
//! `restore` takes that state from the table's history, and `resync` from its staging table. A row that both states
//! have with the same values keeps its commit time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, RecordBatch, StringArray, new_null_array};
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, future, stream};
use varved_core::changes::RESTORED;
use varved_core::schema::retype::{Excess, retype};
use varved_core::schema::{ColumnIndex, Schema, meta};
use varved_core::{Error, Instant, Result};

use super::row_rewriter::RowRewriter;
use crate::ledger::Erasure;
use crate::rows::{KeySet, Reader, SortedBatch, SortedStream, next_batches};
use crate::table::state::{Slice, TableState};
use crate::write::Replacement;

/// How a table differs from the state that it is to have.
pub(super) struct Difference {
    /// The slices that only the wanted state has.
    pub wanted: Arc<TableState>,
    /// Reads those slices as rows of the schema that the table will have.
    pub rewriter: RowRewriter,
    /// The slices that only the present table has.
    pub present: Arc<TableState>,
    /// Reads those slices.
    pub present_reader: Reader,
    /// The erasures whose keys must not come back.
    pub erased: Vec<Arc<Erasure>>,
    pub origin: Origin,
}

/// Where the wanted rows come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The table's past, while its offsets stay where they are.
    Restored,
    /// The table's past, whose offsets it goes back to.
    Rewound,
    /// Later records of the topic.
    Reloaded,
}

/// How many rows differ.
pub(super) struct Counts {
    pub upserts: u64,
    pub deletes: u64,
}

impl Difference {
    /// Adds the new file groups and the deletes to a commit.
    pub async fn write(&self, replacement: &mut Replacement) -> Result<Counts> {
        let upserts = Arc::new(AtomicU64::new(0));
        let mut shuffle = replacement.by_partition();
        for slice in self.wanted.slices.values() {
            shuffle.add(self.wanted_rows(slice, &replacement.reader, replacement.instant(), &upserts)).await?;
        }
        replacement.add_shuffled(shuffle).await?;
        for slice in self.present.slices.values() {
            replacement.add_deletes(self.unwanted_rows(slice, &replacement.reader), (RESTORED, 0), None).await?;
            replacement.remove(slice);
        }
        replacement.commit.upserts = upserts.load(Ordering::Relaxed);
        let deletes = replacement.commit.deletes.iter().map(|file| file.rows).sum();
        Ok(Counts { upserts: replacement.commit.upserts, deletes })
    }

    /// Compares the rows, and writes nothing. `reader` has the schema that the table would have.
    pub async fn count(&self, reader: &Reader) -> Result<Counts> {
        let upserts = Arc::new(AtomicU64::new(0));
        for slice in self.wanted.slices.values() {
            self.wanted_rows(slice, reader, Instant::EARLIEST, &upserts).try_for_each(|_| future::ok(())).await?;
        }
        let mut deletes = 0;
        for slice in self.present.slices.values() {
            let rows = self.unwanted_rows(slice, reader);
            deletes += rows.try_fold(0, |count, batch| future::ok(count + batch.len() as u64)).await?;
        }
        Ok(Counts { upserts: upserts.load(Ordering::Relaxed), deletes })
    }

    /// A wanted slice's rows. Those that differ from the table's present rows get `instant` as their commit time.
    fn wanted_rows(&self, slice: &Slice, to: &Reader, instant: Instant, upserts: &Arc<AtomicU64>) -> SortedStream {
        let upserts = upserts.clone();
        let origin = self.origin;
        let present_schema = self.present_reader.schema.clone();
        let to = to.clone();
        let compare = move |batches: Vec<SortedBatch>, present: Vec<SortedBatch>| {
            let present = present.iter().map(|rows| exactly_as(rows, &present_schema, &to));
            let present = present.collect::<Result<Vec<_>>>()?;
            let present = by_key(&present);
            let stamp = |batch: SortedBatch| {
                let (batch, differs) = keep_unchanged(batch, &present, origin)?;
                upserts.fetch_add(differs.iter().filter(|&&differs| differs).count() as u64, Ordering::Relaxed);
                batch.stamped(instant, |row, (partition, offset)| {
                    differs[row].then_some((if origin == Origin::Restored { RESTORED } else { partition }, offset))
                })
            };
            batches.into_iter().map(stamp).collect()
        };
        let rows = self.rewriter.carry(self.rewriter.from.live(slice));
        map_with_rows_of(rows, &self.present_reader, &self.present, compare)
    }

    /// The keys of a present slice that the wanted state lacks.
    fn unwanted_rows(&self, slice: &Slice, to: &Reader) -> SortedStream {
        let erased = self.erased.clone();
        let to = to.clone();
        let compare = move |batches: Vec<SortedBatch>, wanted: Vec<SortedBatch>| {
            let wanted = by_key(&wanted);
            let unwanted = |batch: SortedBatch| {
                let is_erased =
                    |row| erased.iter().any(|erasure| erasure.holds(batch.text(meta::RECORD_KEY).value(row)));
                to.keyed(&batch.filter(|row| !wanted.contains_key(batch.keys.value(row)) || is_erased(row))?.rows)
            };
            batches.into_iter().map(unwanted).collect()
        };
        let keys = self.present_reader.only_key().live(slice);
        map_with_rows_of(keys, &self.rewriter.from.only_key(), &self.wanted, compare)
    }
}

/// Rows by their sort keys.
type RowsByKey<'a> = HashMap<&'a [u8], (&'a SortedBatch, usize)>;

fn by_key(batches: &[SortedBatch]) -> RowsByKey<'_> {
    let rows = batches.iter().flat_map(|batch| (0..batch.len()).map(move |row| (batch, row)));
    rows.map(|(batch, row)| (batch.keys.value(row), (batch, row))).collect()
}

/// Maps some batches at a time, together with the rows that another state has for their keys.
fn map_with_rows_of(
    rows: SortedStream,
    reader: &Reader,
    other: &Arc<TableState>,
    map: impl Fn(Vec<SortedBatch>, Vec<SortedBatch>) -> Result<Vec<SortedBatch>> + Clone + Send + 'static,
) -> SortedStream {
    let reader = reader.clone();
    let other = other.clone();
    let step = move |mut rows: SortedStream| {
        let reader = reader.clone();
        let other = other.clone();
        let map = map.clone();
        async move {
            let env = reader.table.env();
            let Some(batches) = next_batches(&mut rows, env.memory.batch_bytes() / 2).await? else { return Ok(None) };
            let found = reader.find(&other, &Arc::new(KeySet::of(&batches))).await?;
            let mapped = env.cpu.run(move || map(batches, found.into_iter().map(|found| found.rows).collect()));
            Ok::<_, Error>(Some((stream::iter(mapped.await?).map(Ok), rows)))
        }
    };
    stream::try_unfold(rows, step).try_flatten().boxed()
}

/// Rows in another schema, with columns matched by name. A row is left out if that schema cannot hold its very values.
fn exactly_as(batch: &SortedBatch, from: &Schema, to: &Reader) -> Result<SortedBatch> {
    if from.columns == to.schema.columns {
        return Ok(batch.clone());
    }
    let places = ColumnIndex::of(&from.columns);
    let mut columns = batch.rows.columns()[..meta::COUNT].to_vec();
    let mut fits = vec![true; batch.len()];
    for column in &to.schema.columns {
        let Some(old) = places.find(&column.name) else {
            columns.push(new_null_array(&column.kind.arrow(), batch.len()));
            continue;
        };
        let retyped =
            retype(batch.rows.column(meta::COUNT + old), &from.columns[old].kind, &column.kind, Excess::Refuse)?;
        for row in retyped.misfits {
            fits[row] = false;
        }
        columns.push(retyped.values);
    }
    let rows = RecordBatch::try_new(to.stored_schema.clone(), columns)?;
    SortedBatch { keys: batch.keys.clone(), rows }.filter(|row| fits[row])
}

/// Gives each row that the table still has with the same values its present commit time. Also returns, for each row,
/// whether it differs.
fn keep_unchanged(batch: SortedBatch, present: &RowsByKey, origin: Origin) -> Result<(SortedBatch, Vec<bool>)> {
    let same = |row: usize| {
        let &(present, at) = present.get(batch.keys.value(row))?;
        let is_equal = |column: usize| {
            batch.rows.column(column).slice(row, 1).to_data() == present.rows.column(column).slice(at, 1).to_data()
        };
        (meta::COUNT..batch.rows.num_columns()).all(is_equal).then_some((present, at))
    };
    let sources: Vec<Option<(&SortedBatch, usize)>> = (0..batch.len()).map(same).collect();
    let text_of = |column: usize, row: usize| {
        let (from, at) = sources[row].unwrap_or((&batch, row));
        from.text(column).is_valid(at).then(|| from.text(column).value(at))
    };
    let texts = |column: usize| Arc::new((0..batch.len()).map(|row| text_of(column, row)).collect::<StringArray>());
    let merged = batch.clone().with_column(meta::COMMIT_TIME, texts(meta::COMMIT_TIME))?;
    let merged = if origin == Origin::Reloaded {
        // The row keeps the offset and the position of its latest record, by which later records are ordered.
        let seqno = |row| {
            let (_, record) = batch.text(meta::SEQNO).value(row).split_once('_')?;
            Some(format!("{}_{record}", text_of(meta::COMMIT_TIME, row)?))
        };
        merged.with_column(meta::SEQNO, Arc::new((0..batch.len()).map(seqno).collect::<StringArray>()))?
    } else {
        merged.with_column(meta::SEQNO, texts(meta::SEQNO))?.with_column(meta::POSITION, texts(meta::POSITION))?
    };
    Ok((merged, sources.iter().map(Option::is_none).collect()))
}
