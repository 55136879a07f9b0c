//! One side's rows, each reduced to its key and a hash of its values, in buckets by a hash of the key.
//!
//! Each bucket also has a sum of its hashes. Where the two sides' sums agree, the bucket is never read back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use varved_core::schema::{META_COLUMNS, meta};
use varved_core::{Error, Result, key};
use varved_database::{Pace, RawRows};
use varved_table::rows::{Reader, SortedBatch};
use varved_table::table::Table;
use varved_table::table::state::TableState;
use varved_table::write::RowHash;
use varved_table::write::stored_row_bytes;

use super::Audit;
use super::mapping::{Mapping, SourceRows};
use super::spill::{Spill, entries};

const ROWS_PER_BUCKET: u64 = 20_000;
/// The least is for a source whose size is not known.
const FEWEST_BUCKETS: u64 = 128;
const MOST_BUCKETS: u64 = 16_384;

/// About what a row takes in a bucket, if its handle is a key.
const FINGERPRINT_BYTES: usize = 300;

pub(super) fn buckets_for(state: &TableState, mapping: &Mapping) -> usize {
    let rows = state.estimated_rows().max(mapping.source().estimated_rows);
    let weight = if mapping.can_read_again() { 1 } else { stored_row_bytes(state).div_ceil(FINGERPRINT_BYTES) };
    (rows.saturating_mul(weight as u64) / ROWS_PER_BUCKET).clamp(FEWEST_BUCKETS, MOST_BUCKETS) as usize
}

/// One row.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint<'a> {
    /// What the sides are matched by: the record key, or in a table with no key the hash.
    pub identity: &'a [u8],
    pub hash: &'a [u8],
    /// What leads back to the row. In the table, that is the id of a row with no key. In the source, it is the row's key,
    /// or the row itself if it has none.
    pub handle: &'a [u8],
    /// In the source: how many batches were read before the row's.
    pub batch: u32,
}

pub(super) struct Fingerprints {
    spill: Spill,
    sums: Vec<u128>,
    rows: u64,
    batches: u32,
}

impl Fingerprints {
    fn new(buckets: usize) -> Self {
        Self { spill: Spill::new(buckets), sums: vec![0; buckets], rows: 0, batches: 0 }
    }

    pub async fn of_table(table: &Table, state: &TableState, mapping: &Arc<Mapping>, buckets: usize) -> Result<Self> {
        let mut fingerprints = Self::new(buckets);
        let is_keyless = mapping.schema.is_keyless();
        let is_wanted = |name: &str| {
            name == META_COLUMNS[meta::RECORD_KEY] || mapping.compared.iter().any(|column| column.name == name)
        };
        let hash = |rows: Result<SortedBatch>| {
            let mapping = mapping.clone();
            table
                .env()
                .cpu
                .run(move || rows.and_then(|rows| Ok((mapping.hashes(&mapping.comparable(&rows.rows)?)?, rows))))
        };
        let mut batches = Reader::narrow(table, &state.schema, is_wanted, true)?.all_live(state).map(hash).buffered(2);
        while let Some((hashes, rows)) = batches.try_next().await? {
            for (hash, record_key) in hashes.into_iter().zip(rows.text(meta::RECORD_KEY)) {
                let record_key = record_key.unwrap_or_default().as_bytes();
                if is_keyless {
                    fingerprints.add(&hash.to_le_bytes(), hash, record_key)?;
                } else {
                    fingerprints.add(record_key, hash, &[])?;
                }
            }
        }
        Ok(fingerprints)
    }

    pub async fn of_source(audit: &Audit, mapping: &Arc<Mapping>, pace: &mut Pace, buckets: usize) -> Result<Self> {
        let cpu = audit.table.env().cpu;
        audit.progress.rows.store(0, Ordering::Relaxed);
        audit.progress.estimated_rows.store(mapping.source().estimated_rows, Ordering::Relaxed);
        let (sink, mut raw_rows) = mpsc::channel(1);
        let decode = |rows: RawRows| {
            let mapping = mapping.clone();
            cpu.run(move || mapping.source_rows(rows.encode()?))
        };
        let gather = async {
            let mut fingerprints = Self::new(buckets);
            let mut batches =
                stream::poll_fn(|context| raw_rows.poll_recv(context)).map(decode).buffered(cpu.cores().min(4) + 1);
            while let Some(rows) = batches.try_next().await? {
                fingerprints.add_source_rows(&rows, mapping)?;
                audit.progress.rows.store(fingerprints.rows, Ordering::Relaxed);
            }
            Ok(fingerprints)
        };
        let ((), fingerprints) = tokio::try_join!(audit.source.scan(&mapping.selection, pace, sink), gather)?;
        Ok(fingerprints)
    }

    fn add_source_rows(&mut self, rows: &SourceRows, mapping: &Mapping) -> Result<()> {
        let is_keyless = mapping.schema.is_keyless();
        let is_read_again = mapping.can_read_again();
        for ((&hash, record_key), record) in rows.hashes.iter().zip(&rows.changes.record_keys).zip(rows.records.iter())
        {
            let handle = if is_read_again { record.key } else { record.value }.unwrap_or_default();
            match record_key {
                _ if is_keyless => self.add(&hash.to_le_bytes(), hash, handle)?,
                Some(record_key) => self.add(record_key.as_bytes(), hash, handle)?,
                None => return Err(Error::input("a row of the source has a null key, or one that cannot be stored")),
            }
        }
        self.batches += 1;
        Ok(())
    }

    #[inline]
    fn add(&mut self, identity: &[u8], hash: RowHash, handle: &[u8]) -> Result<()> {
        let identity_hash = key::hash_bytes(identity);
        let bucket = (identity_hash % self.sums.len() as u64) as usize;
        // The key is part of the sum, since the hashes of rows that the table cannot hold are all the same.
        self.sums[bucket] = self.sums[bucket].wrapping_add(hash ^ u128::from(identity_hash) << 32);
        self.rows += 1;
        self.spill.push(bucket, &[identity, &hash.to_le_bytes(), handle, &self.batches.to_le_bytes()])
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn batches(&self) -> u32 {
        self.batches
    }

    pub fn buckets(&self) -> usize {
        self.sums.len()
    }

    pub fn agree_with(&self, other: &Self) -> bool {
        self.sums == other.sums
    }

    /// The buckets in which two sides differ.
    pub fn buckets_unlike(&self, other: &Self) -> Vec<usize> {
        (0..self.buckets()).filter(|&bucket| self.sums[bucket] != other.sums[bucket]).collect()
    }
}

impl Mapping {
    /// Whether the source can be asked for a row by its key.
    pub(super) fn can_read_again(&self) -> bool {
        !self.source().key.is_empty() && !self.schema.is_keyless()
    }
}

/// Visits each identity in one bucket of several sides, with the rows that each side has of it.
pub(super) fn join<const SIDES: usize>(
    sides: [&mut Fingerprints; SIDES],
    bucket: usize,
    mut visit: impl FnMut([&[Fingerprint<'_>]; SIDES]) -> Result<()>,
) -> Result<()> {
    let bytes = sides.into_iter().map(|side| side.spill.read(bucket)).collect::<Result<Vec<_>>>()?;
    let sorted = Vec::from_iter(bytes.iter().map(|bytes| {
        let mut rows = Vec::from_iter(entries(bytes).map(|[identity, hash, handle, batch]| Fingerprint {
            identity,
            hash,
            handle,
            batch: batch.try_into().map_or(0, u32::from_le_bytes),
        }));
        rows.sort_unstable_by_key(|row| (row.identity, row.handle));
        rows
    }));
    let mut rests: [&[Fingerprint<'_>]; SIDES] = std::array::from_fn(|side| sorted[side].as_slice());
    while let Some(least) = rests.iter().filter_map(|rest| rest.first()).map(|row| row.identity).min() {
        visit(rests.each_mut().map(|rest| {
            let count = rest.iter().take_while(|row| row.identity == least).count();
            rest.split_off(..count).unwrap_or_default()
        }))?;
    }
    Ok(())
}
