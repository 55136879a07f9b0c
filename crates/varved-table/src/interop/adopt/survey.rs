//! Reading every row before anything is changed.
//!
//! The properties only suggest how keys and folders are spelled. Here each row must have the key and the folder that
//! varved would give it, or its next update would double it. And no key may be there twice, since the index is global.

use std::io::{BufWriter, Read, Seek, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::SpooledTempFile;
use varved_core::key::KeyCodec;
use varved_core::partition::Partitioner;
use varved_core::schema::meta;
use varved_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::definition::Definition;
use super::merge::record_key;
use super::view::HudiSlice;
use super::{AdoptOptions, Source};
use crate::rows::temporary_file_failed;

/// The keys' hashes wait in this many temporary files, each of which is then sorted in memory.
const PILES: usize = 128;
const PILE_MEMORY_BYTES: usize = 256 << 10;

impl Source {
    /// The record key of any live row.
    pub async fn sample_key(&self) -> Result<Option<String>> {
        self.find_key(|_| true).await.map(|found| found.map(|(key, _)| key))
    }

    /// The first such key, and its partition.
    async fn find_key(&self, is_it: impl Fn(&str) -> bool) -> Result<Option<(String, &str)>> {
        for slice in &self.slices {
            let mut batches = self.live_rows(slice.clone());
            while let Some(rows) = batches.try_next().await? {
                if let Some(key) = (0..rows.num_rows()).map(|row| record_key(&rows, row)).find(|key| is_it(key)) {
                    return Ok(Some((key.into(), &slice.partition)));
                }
            }
        }
        Ok(None)
    }

    /// Returns how many rows there are.
    pub async fn survey(&self, options: &AdoptOptions) -> Result<u64> {
        let pile = |_| BufWriter::new(SpooledTempFile::new(PILE_MEMORY_BYTES));
        let (mut piles, mut rows) = (Vec::from_iter((0..PILES).map(pile)), 0);
        let slices = stream::iter(self.slices.clone()).map(|slice| self.hashes_of(slice));
        let mut slices = slices.buffered(self.env.cpu.cores().min(4)).enumerate();
        while let Some((done, hashes)) = slices.next().await {
            for hash in hashes? {
                piles[hash as usize % PILES].write_all(&hash.to_le_bytes()).map_err(temporary_file_failed)?;
                rows += 1;
            }
            options.report("checking", done + 1, self.slices.len());
        }
        let search = move || {
            piles.into_iter().find_map(|pile| repeated(pile).transpose()).transpose().map_err(temporary_file_failed)
        };
        let Some(hash) = self.env.cpu.run(search).await? else { return Ok(rows) };
        let (key, partition) = self.find_key(|key| xxh3_128(key.as_bytes()) == hash).await?.unwrap_or_default();
        let place = if partition.is_empty() { String::new() } else { format!(", one of them in {partition}") };
        Err(self.refuse.needs_copy(format!(
            "it has two rows with the key {key}{place}, and varved's keys are unique in the whole table"
        )))
    }

    async fn hashes_of(&self, slice: HudiSlice) -> Result<Vec<u128>> {
        let partition: Arc<str> = slice.partition.as_str().into();
        let check = |rows: RecordBatch| {
            let (definition, partition) = (self.definition.clone(), partition.clone());
            let checked = self.env.cpu.run(move || checked_hashes(&definition, &partition, &rows));
            async { checked.await.map_err(|error| self.refuse.needs_copy(error)) }
        };
        self.live_rows(slice).and_then(check).try_concat().await
    }
}

fn checked_hashes(definition: &Definition, partition: &str, rows: &RecordBatch) -> Result<Vec<u128>> {
    let Definition { settings, schema, .. } = definition;
    let columns = &rows.columns()[meta::COUNT..];
    let keys = KeyCodec::new(schema)?.record_keys(columns, rows.num_rows());
    let mut partitioner = Partitioner::new(settings, schema).keeping([partition]);
    let mut path = String::new();
    let hash = |row| {
        let (key, ours) = (record_key(rows, row), keys.value(row));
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

fn repeated(pile: BufWriter<SpooledTempFile>) -> std::io::Result<Option<u128>> {
    let (mut file, mut bytes) = (pile.into_inner()?, Vec::new());
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    let hashes: &mut [[u8; 16]] = bytes.as_chunks_mut().0;
    hashes.sort_unstable();
    Ok(hashes.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| u128::from_le_bytes(pair[0])))
}
