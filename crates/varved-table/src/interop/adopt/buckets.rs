//! Finding out how a table's bucket index placed its rows, so that a hand-back can place them so again.
//!
//! Only the writer's config says how many buckets there are. Without that, the last bucket is taken to have a file
//! group, and the survey's rows must bear that out.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use arrow::array::RecordBatch;
use varved_core::config::{Adoption, BucketIndex};
use varved_core::{Error, Result};

use super::definition::Definition;
use super::merge::record_key;
use super::source::Source;
use crate::hudi::foreign::bucket::{self, Bucketer};
use crate::hudi::properties::Properties;

const NUMBER_SETTING: &str = "hoodie.bucket.index.num.buckets";
/// Rows that fill only the first half of the buckets also fit half as many. With this many different hashes, that
/// happens once in a million tables.
const CONVINCING_HASHES: usize = 20;

impl Source {
    pub fn bucket_index(&self, properties: &Properties) -> Result<Option<BucketIndex>> {
        let numbers: Option<Vec<u32>> = self.slices.iter().map(|slice| bucket::number_in(&slice.group)).collect();
        let Some(last) = numbers.and_then(|numbers| numbers.into_iter().max()) else {
            let hashes_consistently = self.listed.iter().any(|path| path.starts_with(bucket::FOLDER));
            return Ok(hashes_consistently.then(BucketIndex::default));
        };
        let parse =
            |text: &String| text.parse().map_err(|_| Error::config(format!("`{text}` is no number of buckets")));
        let given = properties.0.get(NUMBER_SETTING).map(parse).transpose()?;
        let buckets = given.or(NonZeroU32::new(last + 1));
        Ok(Some(BucketIndex { buckets, fields: properties.list("bucket.index.hash.field") }))
    }
}

/// What some rows say of a definition's number of buckets.
#[derive(Default)]
pub struct BucketEvidence {
    /// Whether a row is not in the bucket that the definition gives it.
    has_stray_row: bool,
    /// A few of the rows' hashes.
    hashes: BTreeSet<u32>,
}

impl BucketEvidence {
    /// Looks at rows that lie in the file group of this bucket.
    pub fn of(definition: &Definition, bucket: Option<u32>, rows: &RecordBatch) -> Result<Self> {
        let mut evidence = Self::default();
        let Some(BucketIndex { buckets: Some(buckets), fields }) = definition.settings.bucket_index() else {
            return Ok(evidence);
        };
        let bucketer = Bucketer::new(&definition.schema, fields, *buckets)?;
        for row in 0..rows.num_rows() {
            let hash = bucketer.hash_of(record_key(rows, row));
            evidence.has_stray_row |= Some(hash % *buckets) != bucket;
            evidence.note_hash(hash);
        }
        Ok(evidence)
    }

    pub fn add(&mut self, other: Self) {
        self.has_stray_row |= other.has_stray_row;
        other.hashes.into_iter().for_each(|hash| self.note_hash(hash));
    }

    fn note_hash(&mut self, hash: u32) {
        if self.hashes.len() < CONVINCING_HASHES {
            self.hashes.insert(hash);
        }
    }

    /// Forgets a number of buckets that the rows contradict, or a guess that too few of them support.
    pub fn apply_to(&self, adoption: &mut Adoption) {
        let is_supported = adoption.properties.contains_key(NUMBER_SETTING) || self.hashes.len() == CONVINCING_HASHES;
        if let Some(index) = &mut adoption.bucket_index
            && (self.has_stray_row || !is_supported)
        {
            index.buckets = None;
        }
    }
}
