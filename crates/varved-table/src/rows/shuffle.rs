//! Distributing rows into buckets, each of which comes back in key order, in bounded memory.
//!
//! Every input is in key order, so its share of a bucket is a sorted run. The runs wait in a temporary file, in small
//! blocks, and a bucket is the merge of its runs.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::BinaryArray;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::SpooledTempFile;
use varved_core::changes::batch_bytes;
use varved_core::env::lock;
use varved_core::{Error, Result};

use super::{Reader, SortedBatch, SortedStream};

/// How many bytes of rows are distributed at once, and how many may stay in memory before there is a file.
const MEMORY_BYTES: usize = 8 << 20;
/// The size of a block in the file. It is small, because a merge holds one block of every run.
const BLOCK_BYTES: usize = 128 << 10;

/// A partition, and a number within it.
pub type Bucket = (String, u32);
/// Where a run's blocks lie in the file.
type Run = Vec<Range<u64>>;

/// Gives the bucket of each row of a batch.
type BucketOf = Box<dyn Fn(&SortedBatch) -> Vec<Bucket> + Send + Sync>;

pub struct Shuffle {
    spill: Arc<Spill>,
    buckets: BTreeMap<Bucket, Vec<Run>>,
}

/// What the worker threads of a shuffle share.
struct Spill {
    reader: Reader,
    file: Mutex<SpooledTempFile>,
    bucket_of: BucketOf,
}

impl Shuffle {
    pub fn new(reader: &Reader, bucket_of: impl Fn(&SortedBatch) -> Vec<Bucket> + Send + Sync + 'static) -> Self {
        let file = Mutex::new(SpooledTempFile::new(MEMORY_BYTES));
        Self {
            spill: Arc::new(Spill { reader: reader.clone(), file, bucket_of: Box::new(bucket_of) }),
            buckets: BTreeMap::new(),
        }
    }

    /// Takes rows in key order, whose keys are in no other input.
    pub async fn add(&mut self, mut rows: SortedStream) -> Result<()> {
        let mut runs: BTreeMap<Bucket, Run> = BTreeMap::new();
        while let Some(input) = next_batches(&mut rows, MEMORY_BYTES).await? {
            let spill = self.spill.clone();
            for (bucket, block) in self.spill.reader.table.env().cpu.run(move || spill.distribute(&input)).await? {
                runs.entry(bucket).or_default().push(block);
            }
        }
        for (bucket, run) in runs {
            self.buckets.entry(bucket).or_default().push(run);
        }
        Ok(())
    }

    /// Each bucket that has rows, with its rows in key order.
    pub fn finish(self) -> Vec<(Bucket, SortedStream)> {
        let read = |run: Run| {
            let spill = self.spill.clone();
            let block = move |at| {
                let spill = spill.clone();
                spill.reader.table.env().cpu.run(move || spill.read(at))
            };
            stream::iter(run).then(block).boxed()
        };
        let merged = |runs: Vec<Run>| {
            self.spill.reader.merge_over(Vec::new(), BinaryArray::new_null(0), runs.into_iter().map(read).collect())
        };
        self.buckets.into_iter().map(|(bucket, runs)| (bucket, merged(runs))).collect()
    }
}

/// The next batches of a stream, up to about this size together.
pub async fn next_batches(rows: &mut SortedStream, most_bytes: usize) -> Result<Option<Vec<SortedBatch>>> {
    let mut input = Vec::new();
    let mut bytes = 0;
    while bytes < most_bytes {
        let Some(batch) = rows.try_next().await? else {
            // A stream that has ended must not be polled again, and the caller will call once more.
            *rows = stream::empty().boxed();
            break;
        };
        bytes += batch_bytes(&batch.rows);
        input.push(batch);
    }
    Ok((!input.is_empty()).then_some(input))
}

pub fn temporary_file_failed(error: std::io::Error) -> Error {
    Error::input(format!("cannot use a temporary file: {error}; set TMPDIR to a folder with room"))
}

impl Spill {
    /// Writes each bucket's share of these batches to the file, and returns where the blocks lie.
    fn distribute(&self, input: &[SortedBatch]) -> Result<Vec<(Bucket, Range<u64>)>> {
        let mut shares: BTreeMap<Bucket, Vec<(usize, usize)>> = BTreeMap::new();
        for (number, batch) in input.iter().enumerate() {
            for (row, bucket) in (self.bucket_of)(batch).into_iter().enumerate() {
                shares.entry(bucket).or_default().push((number, row));
            }
        }
        let batches: Vec<_> = input.iter().map(|batch| &batch.rows).collect();
        let rows: usize = input.iter().map(SortedBatch::len).sum();
        let bytes: usize = input.iter().map(|batch| batch_bytes(&batch.rows)).sum();
        let block_rows = (BLOCK_BYTES * rows / (bytes + 1)).max(1);
        let mut blocks = Vec::new();
        for (bucket, share) in shares {
            for block in share.chunks(block_rows) {
                blocks.push((bucket.clone(), self.write(&self.reader.gather(&batches, block)?)?));
            }
        }
        Ok(blocks)
    }

    fn write(&self, block: &SortedBatch) -> Result<Range<u64>> {
        let mut writer = StreamWriter::try_new(Vec::new(), block.rows.schema_ref())?;
        writer.write(&block.rows)?;
        let bytes = writer.into_inner()?;
        let mut file = lock(&self.file);
        let start = file.seek(SeekFrom::End(0)).map_err(temporary_file_failed)?;
        file.write_all(&bytes).map_err(temporary_file_failed)?;
        Ok(start..start + bytes.len() as u64)
    }

    fn read(&self, at: Range<u64>) -> Result<SortedBatch> {
        let mut bytes = vec![0; (at.end - at.start) as usize];
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(at.start)).map_err(temporary_file_failed)?;
        file.read_exact(&mut bytes).map_err(temporary_file_failed)?;
        drop(file);
        let rows = StreamReader::try_new(&bytes[..], None)?.next();
        self.reader.keyed(&rows.ok_or_else(|| Error::internal("a spilled block is empty"))??)
    }
}
