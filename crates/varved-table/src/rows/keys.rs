//! Sets of keys, and searching and comparing keys.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use arrow::array::{Array, BinaryArray};
use varved_core::key::{self, KeyCodec};
use varved_core::schema::Schema;
use varved_core::{Error, Result};

use super::Keyed;
use crate::index;
use crate::ledger::SortKey;

/// Distinct keys, in order.
#[derive(Debug)]
pub struct KeySet {
    pub sort_keys: BinaryArray,
    pub hashes: Vec<u64>,
    /// The hashes in their own order, and the place of each.
    by_hash: OnceLock<(Vec<u64>, Vec<u32>)>,
}

impl KeySet {
    pub fn new(sort_keys: BinaryArray, hashes: Vec<u64>) -> Self {
        Self { sort_keys, hashes, by_hash: OnceLock::new() }
    }

    /// The keys of batches that follow each other.
    pub fn of(batches: &[Keyed]) -> Self {
        let keys = batches.iter().flat_map(|batch| batch.keys.iter().flatten().zip(batch.key_set().hashes));
        Self::from_sorted(keys)
    }

    /// From record keys as a user gives them.
    pub fn parse(record_keys: &[String], schema: &Schema) -> Result<Self> {
        let (codec, mut keys) = (KeyCodec::new(schema)?, BTreeMap::new());
        for text in record_keys {
            let Some(sort_key) = codec.parse(text).filter(|_| schema.is_defined()) else {
                let columns = schema.key.iter().filter_map(|name| schema.find(name).ok());
                let label = |name: &str| {
                    if schema.key.len() > 1 || schema.labels_key { format!("{name}:") } else { String::new() }
                };
                let form: Vec<String> =
                    columns.map(|column| format!("{}<{}>", label(&column.name), column.kind)).collect();
                return Err(Error::config(format!(
                    "`{text}` is no key of this table, whose keys look like {}",
                    form.join(",")
                )));
            };
            keys.insert(sort_key, key::hash(&codec.respelled(text)));
        }
        Ok(Self::from_sorted(keys.iter().map(|(key, hash)| (&key[..], *hash))))
    }

    fn by_hash(&self) -> &(Vec<u64>, Vec<u32>) {
        self.by_hash.get_or_init(|| {
            let mut pairs: Vec<(u64, u32)> = self.hashes.iter().copied().zip(0..).collect();
            pairs.sort_unstable();
            pairs.into_iter().unzip()
        })
    }

    pub fn has_hash(&self, hash: u64) -> bool {
        index::contains(&self.by_hash().0, hash)
    }

    /// The places of the keys that have these hashes, in order.
    pub fn places_of<'a>(&self, hashes: impl Iterator<Item = &'a u64>) -> Vec<u32> {
        let (sorted, places) = self.by_hash();
        let equal =
            |&hash: &u64| sorted.partition_point(|&other| other < hash)..sorted.partition_point(|&other| other <= hash);
        let mut found: Vec<u32> = hashes
            .filter(|&&hash| index::contains(sorted, hash))
            .flat_map(|hash| &places[equal(hash)])
            .copied()
            .collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    pub fn from_sorted<'a>(keys: impl Iterator<Item = (&'a [u8], u64)>) -> Self {
        let (sort_keys, hashes): (Vec<&[u8]>, Vec<u64>) = keys.unzip();
        Self::new(BinaryArray::from_vec(sort_keys), hashes)
    }

    /// The keys at these places, which are given in order.
    pub fn subset(&self, places: impl IntoIterator<Item = usize>) -> Self {
        Self::from_sorted(places.into_iter().map(|at| (self.sort_keys.value(at), self.hashes[at])))
    }

    /// Where the keys from the least to the greatest, both included, lie.
    pub fn within(&self, range: Option<(&SortKey, &SortKey)>) -> Range<usize> {
        range.map_or(0..0, |(least, greatest)| {
            count_while(&self.sort_keys, |key| key < &least.0[..])..count_while(&self.sort_keys, |key| {
                key <= &greatest.0[..]
            })
        })
    }
}

/// How many of these sorted keys pass a test that only leading keys pass.
pub fn count_while(keys: &BinaryArray, test: impl Fn(&[u8]) -> bool) -> usize {
    let (mut low, mut high) = (0, keys.len());
    while low < high {
        let middle = low.midpoint(high);
        if test(keys.value(middle)) { low = middle + 1 } else { high = middle }
    }
    low
}

/// A key with its first bytes as a number, which settles most comparisons without following the pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FastKey<'a>(u64, &'a [u8]);

impl<'a> FastKey<'a> {
    pub fn new(key: &'a [u8]) -> Self {
        let padded = || key.iter().enumerate().fold(0, |prefix, (at, &byte)| prefix | u64::from(byte) << (56 - 8 * at));
        Self(key.first_chunk().map_or_else(padded, |first| u64::from_be_bytes(*first)), key)
    }
}
