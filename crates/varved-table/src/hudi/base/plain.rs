//! Values in Parquet's PLAIN encoding, and a dictionary of them.

use std::ops::Range;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use parquet::basic::Type;
use xxhash_rust::xxh3::xxh3_64;

/// Numbers in little-endian order, or else bytes that each follow their length.
pub(super) struct PlainValues {
    pub bytes: Vec<u8>,
    /// Where each value starts in `bytes`, and where the last one ends.
    offsets: Vec<u32>,
    /// The size of the length before each value, which is 0 for numbers.
    length_bytes: usize,
}

impl PlainValues {
    pub fn new(physical_type: Type) -> Self {
        let length_bytes = if physical_type == Type::BYTE_ARRAY { size_of::<u32>() } else { 0 };
        Self { bytes: Vec::new(), offsets: vec![0], length_bytes }
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    #[inline(always)]
    pub fn push(&mut self, value: &[u8]) {
        if self.length_bytes > 0 {
            self.bytes.extend_from_slice(&(value.len() as u32).to_le_bytes());
        }
        self.bytes.extend_from_slice(value);
        self.offsets.push(self.bytes.len() as u32);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.offsets.truncate(1);
    }

    /// A value without its length.
    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.offsets[index] as usize + self.length_bytes..self.offsets[index + 1] as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.spans().map(|span| &self.bytes[span.start + self.length_bytes..span.end])
    }

    /// Where each value lies in `bytes`, with its length.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.offsets.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }
}

/// Distinct values, numbered in the order in which they first came.
pub(super) struct Dictionary {
    pub values: PlainValues,
    indexes: HashTable<u32>,
}

impl Dictionary {
    pub fn new(physical_type: Type) -> Self {
        Self { values: PlainValues::new(physical_type), indexes: HashTable::new() }
    }

    /// The number of a value, which is added if it is new.
    #[inline]
    pub fn index_of(&mut self, value: &[u8]) -> u32 {
        let Self { values, indexes } = self;
        let is_same = |&index: &u32| values.get(index as usize) == value;
        match indexes.entry(xxh3_64(value), is_same, |&index| xxh3_64(values.get(index as usize))) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(free) => {
                let index = values.len() as u32;
                free.insert(index);
                values.push(value);
                index
            }
        }
    }
}
