//! The bloom filter and key range that Hudi's own `BLOOM` index reads from a base file's footer.

use arrow::array::{Array, StringArray};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parquet::file::metadata::KeyValue;

/// With [`BITS_PER_KEY`], this many hashes give one false positive in a million.
const HASHES: i32 = 20;
const BITS_PER_KEY: usize = 29;

/// The footer's entries for a file that has these record keys.
pub(crate) fn of_record_keys(batches: &[StringArray]) -> Vec<KeyValue> {
    let keys = || batches.iter().flatten().flatten();
    let bits = (batches.iter().map(Array::len).sum::<usize>().max(1) * BITS_PER_KEY).min(i32::MAX as usize);
    // Java compares strings by their UTF-16 units.
    let order = |a: &&str, b: &&str| a.encode_utf16().cmp(b.encode_utf16());
    let entries = [
        ("org.apache.hudi.bloomfilter", Some(filter(keys(), HASHES, bits as i32))),
        ("hoodie_min_record_key", keys().min_by(order).map(String::from)),
        ("hoodie_max_record_key", keys().max_by(order).map(String::from)),
    ];
    entries.into_iter().filter_map(|(name, value)| Some(KeyValue::new(name.into(), value?))).collect()
}

fn filter<'a>(keys: impl Iterator<Item = &'a str>, hashes: i32, bits: i32) -> String {
    const VERSION: i32 = -1;
    const MURMUR: u8 = 1;
    let mut vector = vec![0u8; (bits as usize).div_ceil(8)];
    for key in keys {
        let mut hash = 0;
        for _ in 0..hashes {
            hash = murmur(key.as_bytes(), hash);
            let bit = (hash % bits).unsigned_abs() as usize;
            vector[bit / 8] |= 1 << (bit % 8);
        }
    }
    let header = [&VERSION.to_be_bytes()[..], &hashes.to_be_bytes(), &[MURMUR], &bits.to_be_bytes()].concat();
    BASE64_STANDARD.encode([header, vector].concat())
}

/// MurmurHash2, but Hudi takes the last few bytes as signed, and the last one first.
fn murmur(bytes: &[u8], seed: i32) -> i32 {
    const FACTOR: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks();
    let mut hash = seed as u32 ^ bytes.len() as u32;
    for &word in words {
        let mixed = u32::from_le_bytes(word).wrapping_mul(FACTOR);
        hash = hash.wrapping_mul(FACTOR) ^ (mixed ^ mixed >> 24).wrapping_mul(FACTOR);
    }
    if !tail.is_empty() {
        let shifted = tail.iter().rev().enumerate().map(|(at, &byte)| (byte as i8 as u32) << (8 * at));
        hash = shifted.fold(hash, |hash, byte| hash ^ byte).wrapping_mul(FACTOR);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(FACTOR);
    (hash ^ hash >> 15) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_and_filters_are_those_of_hudi() {
        assert_eq!(murmur("abcdeé".as_bytes(), 0), -658_972_452);
        assert_eq!(filter(["1"].into_iter(), 2, 29), "/////wAAAAIBAAAAHQhAAAA=");
    }
}
