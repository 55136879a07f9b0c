//! One file's filter, and its stored form.
//!
//! ```text
//! u8 version | u8 kind | body | u32 CRC-32 of all before it          (little-endian; a list is a u32 count, then items)
//! kind 0, base file:  list of page starts, each a u32 length and a sort key | the bloom filter's own bytes
//! kind 1, log:        list of u64 hashes of its rows, sorted | the same of its deletes
//! ```

use bloomfilter::Bloom;

use crate::error::{Error, Result};
use crate::hudi::base::PAGE_ROWS;
use crate::hudi::key;
use crate::schema::meta;
use crate::table::rows::Keyed;

const VERSION: u8 = 1;
const BASE: u8 = 0;
const LOG: u8 = 1;
/// Fixed, so that equal keys give equal bytes. Its two halves must differ, or false positives soar.
const BLOOM_SEED: &[u8; 32] = b"varved bloom key:its second half";

/// Says which keys a file may mention. It never misses one.
pub enum Filter {
    Base {
        bloom: Bloom<u64>,
        /// The first key of each page.
        page_starts: Vec<Vec<u8>>,
    },
    /// A log lists all the keys that it upserts, not only those that were new. Otherwise a key that is deleted before
    /// a compaction's plan and written again after it would be in no filter.
    Log { rows: Vec<u64>, deletes: Vec<u64> },
}

impl Filter {
    pub fn may_hold(&self, hash: u64) -> bool {
        match self {
            Self::Base { bloom, .. } => bloom.check(&hash.to_le()),
            Self::Log { rows, .. } => contains(rows, hash),
        }
    }

    pub fn may_delete(&self, hash: u64) -> bool {
        matches!(self, Self::Log { deletes, .. } if contains(deletes, hash))
    }

    /// The one page of a base file that can hold a key.
    pub fn page_of(&self, sort_key: &[u8]) -> usize {
        match self {
            Self::Base { page_starts, .. } => {
                page_starts.partition_point(|start| &start[..] <= sort_key).saturating_sub(1)
            }
            Self::Log { .. } => 0,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Base { bloom, page_starts } => {
                bloom.as_slice().len() + page_starts.iter().map(|key| key.len() + 24).sum::<usize>()
            }
            Self::Log { rows, deletes } => (rows.len() + deletes.len()) * 8,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.bytes() + 16);
        let put_count = |out: &mut Vec<u8>, count: usize| out.extend((count as u32).to_le_bytes());
        match self {
            Self::Base { bloom, page_starts } => {
                out.extend([VERSION, BASE]);
                put_count(&mut out, page_starts.len());
                for start in page_starts {
                    put_count(&mut out, start.len());
                    out.extend_from_slice(start);
                }
                out.extend_from_slice(bloom.as_slice());
            }
            Self::Log { rows, deletes } => {
                out.extend([VERSION, LOG]);
                for hashes in [rows, deletes] {
                    put_count(&mut out, hashes.len());
                    hashes.iter().for_each(|hash| out.extend_from_slice(&hash.to_le_bytes()));
                }
            }
        }
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out
    }

    /// `None` if it is damaged, or of another version. Either way it can be built again.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut content, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let input = &mut content;
        match input.split_off(..2)? {
            [VERSION, BASE] => {
                let page_starts =
                    (0..take_count(input)?).map(|_| Some(take_list(input, 1)?.to_vec())).collect::<Option<_>>()?;
                Some(Self::Base { bloom: Bloom::from_slice(input).ok()?, page_starts })
            }
            [VERSION, LOG] => {
                let mut hashes =
                    || Some(take_list(input, 8)?.as_chunks().0.iter().map(|hash| u64::from_le_bytes(*hash)).collect());
                Some(Self::Log { rows: hashes()?, deletes: hashes()? })
            }
            _ => None,
        }
    }
}

fn take_count(input: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(input.split_off(..4)?.try_into().ok()?) as usize)
}

fn take_list<'a>(input: &mut &'a [u8], item_bytes: usize) -> Option<&'a [u8]> {
    let count = take_count(input)?;
    input.split_off(..count.checked_mul(item_bytes)?)
}

/// Searches sorted hashes. They are spread evenly, so a hash's value tells about where it lies.
pub fn contains(sorted: &[u64], hash: u64) -> bool {
    let guess = ((u128::from(hash) * sorted.len() as u128) >> 64) as usize;
    let margin = 2 * sorted.len().isqrt() + 1;
    let near = &sorted[guess.saturating_sub(margin)..sorted.len().min(guess + margin)];
    let is_near = near.first().is_some_and(|&first| first <= hash) && near.last().is_some_and(|&last| hash <= last);
    if is_near { near } else { sorted }.binary_search(&hash).is_ok()
}

/// Collects a file's keys, so that its filter can be sized for their real number.
#[derive(Default)]
pub struct FilterBuilder {
    rows: Vec<u64>,
    deletes: Vec<u64>,
    page_starts: Vec<Vec<u8>>,
}

impl FilterBuilder {
    pub fn add_rows(&mut self, batch: &Keyed) {
        let first_page_start = self.rows.len().next_multiple_of(PAGE_ROWS) - self.rows.len();
        self.page_starts
            .extend((first_page_start..batch.len()).step_by(PAGE_ROWS).map(|row| batch.keys.value(row).to_vec()));
        let record_keys = batch.text(meta::RECORD_KEY);
        self.rows.extend((0..batch.len()).map(|row| key::hash(record_keys.value(row))));
    }

    pub fn add_deletes<'a>(&mut self, record_keys: impl Iterator<Item = &'a str>) {
        self.deletes.extend(record_keys.map(key::hash));
    }

    /// Rows, and deletes.
    pub fn counts(&self) -> (u64, u64) {
        (self.rows.len() as u64, self.deletes.len() as u64)
    }

    pub fn for_base(self, false_positive_rate: f64) -> Result<Filter> {
        let bloom = Bloom::new_for_fp_rate_with_seed(self.rows.len().max(1), false_positive_rate, BLOOM_SEED);
        let mut bloom = bloom.map_err(Error::internal)?;
        self.rows.iter().for_each(|hash| bloom.set(&hash.to_le()));
        Ok(Filter::Base { bloom, page_starts: self.page_starts })
    }

    pub fn for_log(mut self) -> Filter {
        self.rows.sort_unstable();
        self.deletes.sort_unstable();
        Filter::Log { rows: self.rows, deletes: self.deletes }
    }
}
