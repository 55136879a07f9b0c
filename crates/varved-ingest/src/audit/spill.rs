//! Entries in numbered buckets, which wait in a temporary file so that only one bucket need be in memory.

use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;

use tempfile::SpooledTempFile;
use varved_core::Result;
use varved_core::varint::{read_bytes, write_bytes};
use varved_table::rows::temporary_file_failed;

/// What the unwritten entries of all buckets take together.
const BUFFER_BYTES: usize = 2 << 20;
const SMALLEST_BLOCK_BYTES: usize = 1 << 10;
const LARGEST_BLOCK_BYTES: usize = 16 << 10;
/// A smaller spill makes no file.
const SPOOLED_BYTES: usize = 256 << 10;

pub(super) struct Spill {
    file: SpooledTempFile,
    file_bytes: u64,
    block_bytes: usize,
    buckets: Vec<Bucket>,
}

#[derive(Default)]
struct Bucket {
    blocks: Vec<Range<u64>>,
    unwritten: Vec<u8>,
}

impl Spill {
    pub fn new(buckets: usize) -> Self {
        Self {
            file: SpooledTempFile::new(SPOOLED_BYTES),
            file_bytes: 0,
            block_bytes: (BUFFER_BYTES / buckets).clamp(SMALLEST_BLOCK_BYTES, LARGEST_BLOCK_BYTES),
            buckets: (0..buckets).map(|_| Bucket::default()).collect(),
        }
    }

    /// Adds an entry, which is a list of fields. All entries must have the same number of them.
    pub fn push(&mut self, bucket: usize, fields: &[&[u8]]) -> Result<()> {
        let Bucket { blocks, unwritten } = &mut self.buckets[bucket];
        for field in fields {
            write_bytes(unwritten, field);
        }
        if unwritten.len() >= self.block_bytes {
            self.file.write_all(unwritten).map_err(temporary_file_failed)?;
            blocks.push(self.file_bytes..self.file_bytes + unwritten.len() as u64);
            self.file_bytes += unwritten.len() as u64;
            unwritten.clear();
            unwritten.shrink_to(2 * self.block_bytes);
        }
        Ok(())
    }

    /// A bucket's entries, for [`entries`]. No entry may be added afterwards.
    pub fn read(&mut self, bucket: usize) -> Result<Vec<u8>> {
        let Bucket { blocks, unwritten } = &self.buckets[bucket];
        let mut bytes = Vec::new();
        for block in blocks {
            self.file.seek(SeekFrom::Start(block.start)).map_err(temporary_file_failed)?;
            (&mut self.file).take(block.end - block.start).read_to_end(&mut bytes).map_err(temporary_file_failed)?;
        }
        bytes.extend_from_slice(unwritten);
        Ok(bytes)
    }
}

/// The entries of a bucket, in the order in which they were added.
pub(super) fn entries<const FIELDS: usize>(mut bytes: &[u8]) -> impl Iterator<Item = [&[u8]; FIELDS]> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| [(); FIELDS].map(|()| read_bytes(&mut bytes).unwrap_or_default()))
    })
}
