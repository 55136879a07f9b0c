//! Hudi's bucket index: a hash of the key chooses the file group, whose id starts with the bucket's number.

use std::num::NonZeroU32;

use varved_core::Result;
use varved_core::key::KeyCodec;
use varved_core::schema::Schema;

/// The folder in which a bucket index keeps its ranges of hashes, or its numbers of buckets, if they vary.
pub const FOLDER: &str = ".hoodie/.bucket_index/";
const DIGITS: usize = 8;

/// The bucket that a file id names, if it is of a bucket index. A random id starts so once in 400,000 times.
pub fn number_in(file_id: &str) -> Option<u32> {
    let digits = file_id.get(..DIGITS).filter(|digits| digits.starts_with("0000"))?;
    digits.parse().ok()
}

/// A random file id, as that of a bucket.
pub fn file_id(bucket: u32, random_id: &str) -> String {
    format!("{bucket:0DIGITS$}{}", random_id.get(DIGITS..).unwrap_or_default())
}

/// Gives record keys their buckets, as Hudi 1 does.
pub struct Bucketer {
    codec: KeyCodec,
    /// For each column of the key, whether it is hashed.
    is_hashed: Vec<bool>,
    buckets: NonZeroU32,
}

impl Bucketer {
    /// `fields` are the columns of the key that are hashed. Empty stands for all.
    pub fn new(schema: &Schema, fields: &[String], buckets: NonZeroU32) -> Result<Self> {
        let is_hashed = schema.key.iter().map(|name| fields.is_empty() || fields.contains(name)).collect();
        Ok(Self { codec: KeyCodec::new(schema)?, is_hashed, buckets })
    }

    pub fn bucket_of(&self, record_key: &str) -> u32 {
        self.hash_of(record_key) % self.buckets
    }

    pub fn hash_of(&self, record_key: &str) -> u32 {
        // Hudi takes any key with a comma and a colon for one of several columns, and finds none of them in a plain text.
        let hash = if !record_key.contains(',') || !record_key.contains(':') {
            list_hash([Some(record_key)])
        } else if self.is_hashed.len() == 1 {
            list_hash([])
        } else {
            let values = self.codec.values(record_key).unwrap_or_default();
            let hashed = values.iter().zip(&self.is_hashed).filter(|(_, is_hashed)| **is_hashed);
            list_hash(hashed.map(|(value, _)| value.as_deref()))
        };
        hash & i32::MAX.cast_unsigned()
    }
}

/// Java's `hashCode` of a list of strings.
fn list_hash<'a>(texts: impl IntoIterator<Item = Option<&'a str>>) -> u32 {
    let step = |hash: u32, next: u32| hash.wrapping_mul(31).wrapping_add(next);
    let text_hash = |text: &str| text.encode_utf16().map(u32::from).fold(0, step);
    texts.into_iter().map(|text| text.map_or(0, text_hash)).fold(1, step)
}
