//! Merging sorted files into the rows that are live, in bounded memory.
//!
//! Each file is a run of batches in key order. A step holds one batch of every run, and finds the least of their last
//! keys. No run has a smaller key still to come, so everything up to that key can be merged now, and at least one batch
//! is used up.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, RecordBatch};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use varved_core::Result;

use super::{FastKey, Reader, SortedBatch, SortedStream, count_while};
use crate::hudi::base::ROW_GROUP_BYTES;
use crate::ledger::DataFile;
use crate::storage::{CHUNK_BYTES, PARALLEL_REQUESTS};
use crate::table::state::Slice;

/// What the logs of one merge may read ahead, together.
const MERGE_READAHEAD_BYTES: usize = 4 << 20;

/// Keys in order, with their rows, or with none if they are deletes.
struct Batch {
    keys: BinaryArray,
    rows: Option<RecordBatch>,
}

/// Some rows of a batch. It keeps a range, since slicing every column at every step takes measurable time.
struct Piece {
    batch: Arc<Batch>,
    range: Range<usize>,
}

/// A sorted input of a merge.
struct Run {
    current: Option<Piece>,
    rest: BoxStream<'static, Result<Piece>>,
}

impl Run {
    fn of_rows(rows: SortedStream) -> Self {
        Self { current: None, rest: rows.map_ok(|keyed| Piece::new(keyed.keys, Some(keyed.rows))).fuse().boxed() }
    }

    fn of_deletes(keys: BinaryArray) -> Self {
        Self { current: Some(Piece::new(keys, None)), rest: stream::empty().boxed() }
    }

    /// Gives the run a piece that has rows, or `None` if the run has ended.
    async fn fill(&mut self) -> Result<()> {
        while self.current.as_ref().is_none_or(|piece| piece.range.is_empty()) {
            self.current = self.rest.try_next().await?;
            if self.current.is_none() {
                break;
            }
        }
        Ok(())
    }
}

impl Piece {
    fn new(keys: BinaryArray, rows: Option<RecordBatch>) -> Self {
        Self { range: 0..keys.len(), batch: Arc::new(Batch { keys, rows }) }
    }
}

impl Reader {
    /// The live rows of these files, which are given oldest first.
    pub fn merge(&self, files: Vec<Arc<DataFile>>) -> SortedStream {
        self.merge_runs(files, Vec::new())
    }

    /// The live rows of a slice.
    pub fn live(&self, slice: &Slice) -> SortedStream {
        self.merge(slice.files().cloned().collect())
    }

    /// The live rows of these files, after these deletes and then these rows, each of which is in key order.
    pub fn merge_over(&self, files: Vec<Arc<DataFile>>, deletes: BinaryArray, rows: Vec<SortedStream>) -> SortedStream {
        let mut newer = vec![Run::of_deletes(deletes)];
        newer.extend(rows.into_iter().map(Run::of_rows));
        self.merge_runs(files, newer)
    }

    fn merge_runs(&self, files: Vec<Arc<DataFile>>, newer: Vec<Run>) -> SortedStream {
        let reader = self.clone();
        let opener = self.clone();
        let readahead = (MERGE_READAHEAD_BYTES / files.len().max(1)).min(MERGE_READAHEAD_BYTES / 4);
        let runs = stream::iter(files)
            .map(move |file| opener.clone().runs(file, readahead))
            .buffered(PARALLEL_REQUESTS)
            .chain(stream::iter([Ok(newer)]))
            .try_concat();
        let steps =
            stream::once(runs).map_ok(move |runs| stream::try_unfold(Merge { reader: reader.clone(), runs }, step));
        steps.try_flatten().try_filter_map(future::ok).boxed()
    }

    async fn runs(self, file: Arc<DataFile>, readahead: usize) -> Result<Vec<Run>> {
        if file.is_base() {
            return Ok(vec![Run::of_rows(self.base(&file, None))]);
        }
        let log = self.log(&file, readahead).await?;
        Ok(vec![Run::of_deletes(log.deleted_sort_keys), Run::of_rows(log.rows)])
    }

    /// About how much memory merging these files into a new base file takes.
    pub fn merge_bytes<'a>(files: impl Iterator<Item = &'a Arc<DataFile>>) -> usize {
        let mut total = 0;
        let mut buffers = 0;
        for file in files {
            total += file.stored.size as usize;
            buffers += (file.stored.size as usize).min(CHUNK_BYTES) * 3 + (file.deletes * 64 + file.rows * 10) as usize;
        }
        buffers + (total * 4).min(5 * ROW_GROUP_BYTES + MERGE_READAHEAD_BYTES)
    }
}

struct Merge {
    reader: Reader,
    /// The runs that have not ended, oldest first.
    runs: Vec<Run>,
}

/// Merges the keys that are ready. It gives no rows if all of them are deleted, and `None` once every run has ended.
async fn step(Merge { reader, mut runs }: Merge) -> Result<Option<(Option<SortedBatch>, Merge)>> {
    future::try_join_all(runs.iter_mut().map(Run::fill)).await?;
    runs.retain(|run| run.current.is_some());
    let last_keys = runs.iter().flat_map(|run| &run.current).map(|piece| piece.batch.keys.value(piece.range.end - 1));
    let Some(bound) = last_keys.min().map(<[u8]>::to_vec) else { return Ok(None) };

    let mut pieces = Vec::new();
    for Piece { batch, range } in runs.iter_mut().flat_map(|run| &mut run.current) {
        let ready = count_while(&batch.keys, |key| key <= &bound[..]);
        if ready > range.start {
            pieces.push(Piece { batch: batch.clone(), range: range.start..ready });
            range.start = ready;
        }
    }
    let merged = match pieces.as_slice() {
        [Piece { batch, range }] => batch.rows.as_ref().map(|rows| SortedBatch {
            keys: batch.keys.slice(range.start, range.len()),
            rows: rows.slice(range.start, range.len()),
        }),
        _ => {
            let cpu = reader.table.env().cpu;
            let reader = reader.clone();
            cpu.run(move || newest_rows(&reader, &pieces)).await?
        }
    };
    Ok(Some((merged, Merge { reader, runs })))
}

/// For each key, the row of the last piece that has it, unless that is a delete.
fn newest_rows(reader: &Reader, pieces: &[Piece]) -> Result<Option<SortedBatch>> {
    const DELETED: u32 = u32::MAX;
    let mut batches = Vec::new();
    let mut versions = Vec::with_capacity(pieces.iter().map(|piece| piece.range.len()).sum());
    for Piece { batch, range } in pieces {
        let number = if batch.rows.is_some() { batches.len() as u32 } else { DELETED };
        batches.extend(&batch.rows);
        versions.extend(range.clone().map(|row| (FastKey::new(batch.keys.value(row)), number, row as u32)));
    }
    // A stable sort finds the runs, and keeps a key's versions in the order of the pieces.
    versions.sort_by_key(|&(key, _, _)| key);
    let newest = versions.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
    let live: Vec<(usize, usize)> =
        newest.filter(|last| last.1 != DELETED).map(|last| (last.1 as usize, last.2 as usize)).collect();
    if live.is_empty() {
        return Ok(None);
    }
    reader.gather(&batches, &live).map(Some)
}
