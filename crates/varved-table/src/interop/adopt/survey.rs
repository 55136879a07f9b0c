//! Reading every row before anything is changed.
//!
//! The properties only suggest how keys and folders are spelled. Here each row must have the key and the folder that
//! varved would give it, or its next update would double it. And no key may be there twice, since the index is global.

use std::io::{BufWriter, Read, Seek, Write};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::SpooledTempFile;
use varved_core::env::lock;
use varved_core::key::KeyCodec;
use varved_core::partition::Partitioner;
use varved_core::schema::meta;
use varved_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::AdoptOptions;
use super::buckets::BucketEvidence;
use super::definition::Definition;
use super::merge::record_key;
use super::source::Source;
use super::view::HudiSlice;
use crate::hudi::foreign::bucket;
use crate::rows::temporary_file_failed;

/// To find a repeated key in bounded memory, the keys' hashes are spread over this many temporary files. Each file is
/// then sorted on its own.
const BUCKETS: usize = 128;
const BUCKET_MEMORY_BYTES: usize = 256 << 10;

impl Source {
    /// The record key of any live row.
    pub async fn sample_key(&self) -> Result<Option<String>> {
        let found = self.find_key(|_| true).await?;
        Ok(found.map(|(key, _)| key))
    }

    /// The first live key that passes a test, and its partition.
    async fn find_key(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Option<(String, &str)>> {
        for slice in &self.slices {
            let mut batches = self.live_rows(slice.clone());
            while let Some(rows) = batches.try_next().await? {
                if let Some(key) = (0..rows.num_rows()).map(|row| record_key(&rows, row)).find(|key| is_wanted(key)) {
                    return Ok(Some((key.into(), &slice.partition)));
                }
            }
        }
        Ok(None)
    }

    /// Checks every row's key, folder and bucket, and returns how many rows there are.
    pub async fn survey(&mut self, options: &AdoptOptions) -> Result<u64> {
        let evidence = Arc::default();
        let rows = self.count_unique_rows(&evidence, options).await?;
        if let Some(adoption) = &mut Arc::make_mut(&mut self.definition).settings.adoption {
            lock(&evidence).apply_to(adoption);
        }
        Ok(rows)
    }

    async fn count_unique_rows(&self, evidence: &Arc<Mutex<BucketEvidence>>, options: &AdoptOptions) -> Result<u64> {
        let bucket = |_| BufWriter::new(SpooledTempFile::new(BUCKET_MEMORY_BYTES));
        let mut buckets = Vec::from_iter((0..BUCKETS).map(bucket));
        let mut rows = 0;
        let slices = stream::iter(self.slices.clone()).map(|slice| self.hashes_of(slice, evidence));
        let mut slices = slices.buffered(self.env.cpu.cores().min(4)).enumerate();
        while let Some((done, hashes)) = slices.next().await {
            for hash in hashes? {
                buckets[hash as usize % BUCKETS].write_all(&hash.to_le_bytes()).map_err(temporary_file_failed)?;
                rows += 1;
            }
            options.report("checking", done + 1, self.slices.len());
        }
        let search = move || {
            for bucket in buckets {
                if let Some(hash) = repeated(bucket).map_err(temporary_file_failed)? {
                    return Ok(Some(hash));
                }
            }
            Ok(None)
        };
        let Some(hash) = self.env.cpu.run(search).await? else { return Ok(rows) };
        let (key, partition) = self.find_key(|key| xxh3_128(key.as_bytes()) == hash).await?.unwrap_or_default();
        let place = if partition.is_empty() { String::new() } else { format!(", one of them in {partition}") };
        Err(self.refuse.needs_copy(format!(
            "it has two rows with the key {key}{place}, and varved's keys are unique in the whole table"
        )))
    }

    async fn hashes_of(&self, slice: HudiSlice, evidence: &Arc<Mutex<BucketEvidence>>) -> Result<Vec<u128>> {
        let bucket = bucket::number_in(&slice.group);
        let partition: Arc<str> = slice.partition.as_str().into();
        let check = |rows: RecordBatch| {
            let definition = self.definition.clone();
            let partition = partition.clone();
            let evidence = evidence.clone();
            let checked = self.env.cpu.run(move || {
                let of_rows = BucketEvidence::of(&definition, bucket, &rows)?;
                lock(&evidence).add(of_rows);
                checked_hashes(&definition, &partition, &rows)
            });
            async { checked.await.map_err(|error| self.misspelled(error)) }
        };
        self.live_rows(slice).and_then(check).try_concat().await
    }

    /// The refusal of a row whose key or folder varved would spell otherwise.
    fn misspelled(&self, cause: Error) -> Error {
        if self.definition.settings.time_folders.is_some() {
            self.refuse.needs_generator_settings(cause)
        } else {
            self.refuse.needs_copy(cause)
        }
    }
}

/// The hashes of the rows' keys. It fails if varved would spell a row's key or folder otherwise.
fn checked_hashes(definition: &Definition, partition: &str, rows: &RecordBatch) -> Result<Vec<u128>> {
    let Definition { settings, schema, .. } = definition;
    let columns = &rows.columns()[meta::COUNT..];
    let keys = KeyCodec::new(schema)?.record_keys(columns, rows.num_rows());
    let mut partitioner = Partitioner::new(settings, schema).keeping([partition]);
    let mut path = String::new();
    let hash = |row| {
        let key = record_key(rows, row);
        let ours = keys.value(row);
        if key != ours {
            return Err(Error::input(format!("it has a key spelled {key}, which varved would spell {ours}")));
        }
        partitioner.write(&mut path, |column| (&columns[column], row));
        if path != partition {
            return Err(Error::input(format!(
                "the key {key} is in the folder {partition}, where varved would put it in {path}"
            )));
        }
        Ok(xxh3_128(key.as_bytes()))
    };
    (0..rows.num_rows()).map(hash).collect()
}

/// A hash that is in the file twice.
fn repeated(bucket: BufWriter<SpooledTempFile>) -> std::io::Result<Option<u128>> {
    let mut file = bucket.into_inner()?;
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let hashes: &mut [[u8; 16]] = bytes.as_chunks_mut().0;
    hashes.sort_unstable();
    Ok(hashes.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| u128::from_le_bytes(pair[0])))
}
