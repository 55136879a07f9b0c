//! One file's filter, and its stored form.
//!
//! ```text
//! u8 version | u8 kind | body | u32 CRC-32 of all before it          (little-endian; a list is a u32 count, then items)
//! kind 0, base file:  list of page starts, each a u32 length and a sort key | the bloom filter's words
//! kind 1, log:        list of u64 hashes of its rows, sorted | the same of its deletes
//! kind 2, small base: list of page starts | list of u64 hashes of its rows, sorted
//! ```

use varved_core::key;
use varved_core::schema::meta;

use super::bloom::Bloom;
use crate::hudi::base::PAGE_ROWS;
use crate::picked::{PickedColumn, PickedRows};
use crate::rows::SortedBatch;

const VERSION: u8 = 1;
const BASE: u8 = 0;
const LOG: u8 = 1;
const SMALL_BASE: u8 = 2;
const SMALL_BASE_ROWS: usize = 32_768;

/// Says which keys a file may mention. It never misses one.
pub enum Filter {
    Base {
        bloom: Bloom,
        /// The first key of each page.
        page_starts: Vec<Vec<u8>>,
    },
    /// A base file with few rows lists their hashes. See `index::probe`.
    SmallBase { rows: Vec<u64>, page_starts: Vec<Vec<u8>> },
    /// A log lists all the keys that it upserts, not only those that were new. Otherwise a key that is deleted before
    /// a compaction's plan and written again after it would be in no filter.
    Log { rows: Vec<u64>, deletes: Vec<u64> },
}

impl Filter {
    pub fn may_hold(&self, hash: u64) -> bool {
        match self {
            Self::Base { bloom, .. } => bloom.may_hold(hash),
            Self::SmallBase { rows, .. } | Self::Log { rows, .. } => contains(rows, hash),
        }
    }

    /// The sorted hashes of the file's rows. A bloom filter lists none.
    pub fn listed(&self) -> &[u64] {
        match self {
            Self::Base { .. } => &[],
            Self::SmallBase { rows, .. } | Self::Log { rows, .. } => rows,
        }
    }

    pub fn may_delete(&self, hash: u64) -> bool {
        matches!(self, Self::Log { deletes, .. } if contains(deletes, hash))
    }

    /// The one page of a base file that can hold a key.
    pub fn page_of(&self, sort_key: &[u8]) -> usize {
        match self {
            Self::Base { page_starts, .. } | Self::SmallBase { page_starts, .. } => {
                page_starts.partition_point(|start| &start[..] <= sort_key).saturating_sub(1)
            }
            Self::Log { .. } => 0,
        }
    }

    /// About how much memory the filter takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Base { bloom, page_starts } => {
                bloom.bytes() + page_starts.iter().map(|key| key.len() + 24).sum::<usize>()
            }
            Self::SmallBase { rows, .. } => rows.len() * 8,
            Self::Log { rows, deletes } => (rows.len() + deletes.len()) * 8,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.bytes() + 16);
        match self {
            Self::Base { bloom, page_starts } => {
                out.extend([VERSION, BASE]);
                put_page_starts(&mut out, page_starts);
                bloom.encode(&mut out);
            }
            Self::SmallBase { rows, page_starts } => {
                out.extend([VERSION, SMALL_BASE]);
                put_page_starts(&mut out, page_starts);
                put_hashes(&mut out, rows);
            }
            Self::Log { rows, deletes } => {
                out.extend([VERSION, LOG]);
                put_hashes(&mut out, rows);
                put_hashes(&mut out, deletes);
            }
        }
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out
    }

    /// Returns `None` for a filter that is damaged, or of another version. Either way it can be built again.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut content, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let input = &mut content;
        Some(match input.split_off(..2)? {
            [VERSION, BASE] => Self::Base { page_starts: take_page_starts(input)?, bloom: Bloom::decode(input)? },
            [VERSION, SMALL_BASE] => {
                Self::SmallBase { page_starts: take_page_starts(input)?, rows: take_hashes(input)? }
            }
            [VERSION, LOG] => Self::Log { rows: take_hashes(input)?, deletes: take_hashes(input)? },
            _ => return None,
        })
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u32).to_le_bytes());
}

fn put_page_starts(out: &mut Vec<u8>, page_starts: &[Vec<u8>]) {
    put_count(out, page_starts.len());
    for start in page_starts {
        put_count(out, start.len());
        out.extend_from_slice(start);
    }
}

fn put_hashes(out: &mut Vec<u8>, hashes: &[u64]) {
    put_count(out, hashes.len());
    for hash in hashes {
        out.extend_from_slice(&hash.to_le_bytes());
    }
}

fn take_page_starts(input: &mut &[u8]) -> Option<Vec<Vec<u8>>> {
    (0..take_count(input)?).map(|_| Some(take_list(input, 1)?.to_vec())).collect()
}

fn take_hashes(input: &mut &[u8]) -> Option<Vec<u64>> {
    Some(take_list(input, 8)?.as_chunks().0.iter().map(|hash| u64::from_le_bytes(*hash)).collect())
}

fn take_count(input: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(input.split_off(..4)?.try_into().ok()?) as usize)
}

fn take_list<'a>(input: &mut &'a [u8], item_bytes: usize) -> Option<&'a [u8]> {
    let count = take_count(input)?;
    input.split_off(..count.checked_mul(item_bytes)?)
}

/// An interpolation search in sorted hashes. They are spread evenly, so a hash's value tells about where it lies.
pub fn contains(sorted: &[u64], hash: u64) -> bool {
    let Some(last) = sorted.len().checked_sub(1) else { return false };
    let places_between = |low: u64, high: u64| ((u128::from(high - low) * sorted.len() as u128) >> 64) as usize;
    let mut at = places_between(0, hash);
    // Each guess is off by about the square root of the distance that it spans.
    for _ in 0..2 {
        at = match sorted[at] {
            found if found <= hash => last.min(at + places_between(found, hash)),
            found => at.saturating_sub(places_between(hash, found)),
        };
    }
    let from = at.saturating_sub(8);
    let to = last.min(at + 8);
    let is_near = (from == 0 || sorted[from] <= hash) && (to == last || hash <= sorted[to]);
    let candidates = if is_near { &sorted[from..=to] } else { sorted };
    candidates.binary_search(&hash).is_ok()
}

/// Collects a file's keys, so that its filter can be sized for their real number.
#[derive(Default)]
pub struct FilterBuilder {
    rows: Vec<u64>,
    deletes: Vec<u64>,
    page_starts: Vec<Vec<u8>>,
}

impl FilterBuilder {
    pub fn add_batch(&mut self, batch: SortedBatch) {
        let PickedRows { keys, columns } = batch.into();
        self.add_rows(&keys, &columns[meta::RECORD_KEY]);
    }

    pub fn add_rows(&mut self, sort_keys: &PickedColumn, record_keys: &PickedColumn) {
        let first_page_start = self.rows.len().next_multiple_of(PAGE_ROWS) - self.rows.len();
        let page_starts = (first_page_start..sort_keys.rows()).step_by(PAGE_ROWS);
        self.page_starts.extend(page_starts.map(|row| sort_keys.bytes_at(row).to_vec()));
        self.rows.extend(record_keys.bytes().into_iter().map(|text| key::hash_bytes(text.unwrap_or_default())));
    }

    pub fn add_deletes<'a>(&mut self, record_keys: impl Iterator<Item = &'a str>) {
        self.deletes.extend(record_keys.map(key::hash));
    }

    pub fn row_count(&self) -> u64 {
        self.rows.len() as u64
    }

    pub fn delete_count(&self) -> u64 {
        self.deletes.len() as u64
    }

    pub fn for_base(mut self, bloom_noise: u64) -> Filter {
        if self.rows.len() <= SMALL_BASE_ROWS && bloom_noise == 0 {
            self.rows.sort_unstable();
            return Filter::SmallBase { rows: self.rows, page_starts: self.page_starts };
        }
        Filter::Base { bloom: Bloom::of(&self.rows, bloom_noise), page_starts: self.page_starts }
    }

    pub fn for_log(mut self) -> Filter {
        self.rows.sort_unstable();
        self.deletes.sort_unstable();
        Filter::Log { rows: self.rows, deletes: self.deletes }
    }
}
