//! Sets of keys, and searching and comparing keys.
//!
//! A key has three forms: the record key, which is Hudi's text; the sort key, whose bytes compare as the key's columns
//! do; and the hash of the record key, which the filters hold. A key's *place* is its index in a [`KeySet`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, BinaryArray};
use foldhash::HashSet;
use varved_core::key::{self, KeyCodec};
use varved_core::schema::Schema;
use varved_core::{Error, Result};

use super::SortedBatch;
use crate::index;
use crate::ledger::SortKey;

/// Distinct keys, in order.
#[derive(Debug)]
pub struct KeySet {
    pub sort_keys: BinaryArray,
    pub hashes: Vec<u64>,
    /// These two are built on first use, since most sets are never searched by hash.
    hash_set: OnceLock<HashSet<u64>>,
    by_hash: OnceLock<ByHash>,
}

/// A set's hashes in ascending order, and the place of each one's key.
#[derive(Debug)]
struct ByHash {
    sorted: Vec<u64>,
    places: Vec<u32>,
}

impl KeySet {
    pub fn new(sort_keys: BinaryArray, hashes: Vec<u64>) -> Self {
        Self { sort_keys, hashes, hash_set: OnceLock::new(), by_hash: OnceLock::new() }
    }

    /// The keys of batches that follow each other in key order.
    pub fn of(batches: &[SortedBatch]) -> Self {
        let keys = batches.iter().flat_map(|batch| batch.keys.iter().flatten().zip(batch.key_set().hashes));
        Self::from_sorted(keys)
    }

    /// Parses record keys as a user gives them.
    pub fn parse(record_keys: &[String], schema: &Schema) -> Result<Self> {
        let codec = KeyCodec::new(schema)?;
        let mut keys = BTreeMap::new();
        for text in record_keys {
            let sort_key = match codec.parse(text) {
                Some(sort_key) if schema.is_defined() => sort_key,
                _ => return Err(not_a_key(text, schema)),
            };
            keys.insert(sort_key, key::hash(&codec.respelled(text)));
        }
        Ok(Self::from_sorted(keys.iter().map(|(key, hash)| (&key[..], *hash))))
    }

    fn by_hash(&self) -> &ByHash {
        self.by_hash.get_or_init(|| {
            let mut pairs: Vec<(u64, u32)> = self.hashes.iter().copied().zip(0..).collect();
            pairs.sort_unstable();
            let (sorted, places) = pairs.into_iter().unzip();
            ByHash { sorted, places }
        })
    }

    pub fn has_hash(&self, hash: u64) -> bool {
        self.hash_set.get_or_init(|| self.hashes.iter().copied().collect()).contains(&hash)
    }

    /// The places of the keys that have these hashes, in order.
    pub fn places_of<'a>(&self, hashes: impl Iterator<Item = &'a u64>) -> Vec<u32> {
        let ByHash { sorted, places } = self.by_hash();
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

    /// Collects pairs of a sort key and a hash, which must be distinct and in key order.
    pub fn from_sorted<'a>(keys: impl Iterator<Item = (&'a [u8], u64)>) -> Self {
        let (sort_keys, hashes): (Vec<&[u8]>, Vec<u64>) = keys.unzip();
        Self::new(BinaryArray::from_vec(sort_keys), hashes)
    }

    /// The record keys as a set, without those that a table with this schema cannot hold.
    pub fn of_record_keys(
        record_keys: impl IntoIterator<Item = impl AsRef<str>>,
        schema: &Schema,
    ) -> Result<Arc<Self>> {
        let codec = KeyCodec::new(schema)?;
        let fits = |text: &String| schema.is_defined() && codec.parse(text).is_some();
        let fitting = record_keys.into_iter().map(|text| text.as_ref().to_string()).filter(fits);
        Self::parse(&Vec::from_iter(fitting), schema).map(Arc::new)
    }

    /// The keys at these places, which are given in order.
    pub fn subset(&self, places: impl IntoIterator<Item = usize>) -> Self {
        Self::from_sorted(places.into_iter().map(|at| (self.sort_keys.value(at), self.hashes[at])))
    }

    /// The places of the keys that lie in a range, both of whose ends are included.
    pub fn within(&self, range: Option<(&SortKey, &SortKey)>) -> Range<usize> {
        let Some((least, greatest)) = range else { return 0..0 };
        let start = count_while(&self.sort_keys, |key| key < &least.0[..]);
        let end = count_while(&self.sort_keys, |key| key <= &greatest.0[..]);
        start..end
    }
}

/// The error for a text that is no key. It shows what the table's keys look like.
fn not_a_key(text: &str, schema: &Schema) -> Error {
    let columns = schema.key.iter().filter_map(|name| schema.find(name).ok());
    let label = |name: &str| {
        if schema.key.len() > 1 || schema.labels_key { format!("{name}:") } else { String::new() }
    };
    let form: Vec<String> = columns.map(|column| format!("{}<{}>", label(&column.name), column.kind)).collect();
    Error::config(format!("`{text}` is no key of this table, whose keys look like {}", form.join(",")))
}

/// Counts the leading keys that pass a test, by binary search, as `partition_point` does for a slice.
pub fn count_while(keys: &BinaryArray, test: impl Fn(&[u8]) -> bool) -> usize {
    let mut low = 0;
    let mut high = keys.len();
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
    #[inline]
    pub fn new(key: &'a [u8]) -> Self {
        let padded = || key.iter().enumerate().fold(0, |prefix, (at, &byte)| prefix | u64::from(byte) << (56 - 8 * at));
        Self(key.first_chunk().map_or_else(padded, |first| u64::from_be_bytes(*first)), key)
    }
}
