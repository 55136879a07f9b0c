//! Files that are checked as they are read.
//!
//! The ledger holds a CRC-32 of every 256 KiB of a file. A read is widened to whole chunks and checked before anyone
//! decodes it, so a streaming scan and a read of one page are as safe as a read of the whole.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use varved_core::error::Remedy;
use varved_core::{Error, Result};

use super::{Storage, Upload};

pub const CHUNK_BYTES: usize = 256 << 10;
/// The size of an upload's parts. S3 wants 5 MiB at least, and some stores want all parts but the last to be of one
/// size.
pub(super) const PART_BYTES: usize = 8 << 20;

/// What the ledger knows of a file's bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredFile {
    pub path: String,
    pub size: u64,
    /// Eight hex digits for each chunk.
    pub checksums: String,
}

fn write_checksums(out: &mut String, bytes: &[u8]) {
    for chunk in bytes.chunks(CHUNK_BYTES) {
        out.push_str(&hex::encode(crc32fast::hash(chunk).to_be_bytes()));
    }
}

impl Storage {
    /// Reads a file that another program wrote, for its size and checksums.
    pub async fn survey(&self, path: &str) -> Result<StoredFile> {
        let missing = || Error::damaged(format!("{} is missing", self.locate(path))).naming_file(path);
        let size = self.size(path).await?.ok_or_else(missing)?;
        let mut checksums = String::new();
        for start in (0..size).step_by(PART_BYTES) {
            let part = self.get_range(path, start..size.min(start + PART_BYTES as u64)).await?;
            write_checksums(&mut checksums, &part.ok_or_else(missing)?);
        }
        Ok(StoredFile { path: path.into(), size, checksums })
    }
}

/// What is wrong with a file, in words that follow its name.
type Flaw = String;

/// Reads ranges of a [`StoredFile`], and checks each against its checksums.
pub struct FileReader {
    storage: Storage,
    file: StoredFile,
    /// The least that one request fetches.
    readahead_bytes: u64,
    /// The last bytes fetched.
    buffer: Bytes,
    /// Where in the file `buffer` starts.
    buffer_start: u64,
    locator: Option<Box<dyn FileLocator>>,
}

/// Knows what may have become of a file that is not at its path.
#[async_trait]
pub trait FileLocator: Send + Sync {
    fn moved_to(&self, path: &str) -> String;

    /// Whether the file was deleted on purpose.
    async fn has_expired(&self, path: &str) -> Result<bool>;
}

impl FileReader {
    pub fn new(storage: Storage, file: StoredFile, readahead_bytes: usize) -> Self {
        Self {
            storage,
            file,
            readahead_bytes: readahead_bytes as u64,
            buffer: Bytes::new(),
            buffer_start: 0,
            locator: None,
        }
    }

    pub(crate) fn located_by(self, locator: impl FileLocator + 'static) -> Self {
        Self { locator: Some(Box::new(locator)), ..self }
    }

    pub async fn whole(&mut self) -> Result<Bytes> {
        self.read(0..self.file.size).await
    }

    /// Copies the file, and checks it on the way.
    pub(crate) async fn copy_to(mut self, storage: &Storage, path: String) -> Result<StoredFile> {
        let mut upload = Upload::new(storage.clone(), path);
        for start in (0..self.file.size).step_by(PART_BYTES) {
            upload.write(self.read(start..self.file.size.min(start + PART_BYTES as u64)).await?).await?;
        }
        upload.finish().await
    }

    pub fn size(&self) -> u64 {
        self.file.size
    }

    /// An error that names the file.
    pub fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        let verify = Remedy::new("verify", &[]);
        Error::damaged(format!("{} {cause}; run {verify}", self.storage.locate(&self.file.path)))
            .with_remedies([verify])
            .naming_file(&self.file.path)
    }

    pub async fn read(&mut self, range: Range<u64>) -> Result<Bytes> {
        if range.start > range.end || range.end > self.file.size {
            return Err(self.damaged("points past its own end"));
        }
        let buffered = self.buffer_start..self.buffer_start + self.buffer.len() as u64;
        if range.start < buffered.start || range.end > buffered.end {
            // A read that runs on from the last one keeps the bytes that it already has. That copies the whole range, so a
            // long range rather fetches its first chunk again.
            let chunk = CHUNK_BYTES as u64;
            let is_long = range.end - range.start > 4 * chunk && range.start + chunk >= buffered.end;
            let is_continued = buffered.contains(&range.start) && !is_long;
            let start = if is_continued { buffered.end } else { range.start / chunk * chunk };
            let end = range.end.max(start + self.readahead_bytes).next_multiple_of(chunk).min(self.file.size);
            let fetched = self.fetch(start..end).await?.map_err(|flaw| self.damaged(flaw))?;
            let previous = std::mem::replace(&mut self.buffer, fetched);
            self.buffer_start = start;
            if is_continued {
                let head = &previous[(range.start - buffered.start) as usize..];
                let tail = &self.buffer[..(range.end - start) as usize];
                return Ok([head, tail].concat().into());
            }
        }
        Ok(self.buffer.slice((range.start - self.buffer_start) as usize..(range.end - self.buffer_start) as usize))
    }

    /// Reads several ranges, with one request for those that lie close together.
    pub(crate) async fn read_all(&mut self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut order: Vec<usize> = (0..ranges.len()).collect();
        order.sort_by_key(|&at| ranges[at].start);
        let mut found = vec![Bytes::new(); ranges.len()];
        let widest_gap = self.readahead_bytes.max(CHUNK_BYTES as u64);
        for near in order.chunk_by(|&a, &b| ranges[b].start <= ranges[a].end + widest_gap) {
            let start = ranges[near[0]].start;
            let end = near.iter().map(|&at| ranges[at].end).max().unwrap_or(start);
            let bytes = self.read(start..end).await?;
            for &at in near {
                found[at] = bytes.slice((ranges[at].start - start) as usize..(ranges[at].end - start) as usize);
            }
        }
        Ok(found)
    }

    /// Checks every byte, and that no more follow. Returns what is wrong, if anything is.
    pub(crate) async fn flaw(self) -> Result<Option<Flaw>> {
        for start in (0..self.file.size).step_by(PART_BYTES) {
            if let Err(flaw) = self.fetch(start..self.file.size.min(start + PART_BYTES as u64)).await? {
                return Ok(Some(flaw));
            }
        }
        let other_size = self.storage.size(&self.file.path).await?.filter(|&size| size != self.file.size);
        Ok(other_size.map(|size| format!("has {size} bytes, not {}", self.file.size)))
    }

    /// Fetches whole chunks and checks them. The outer error is a failure to read, and the inner one is damage.
    async fn fetch(&self, range: Range<u64>) -> Result<Result<Bytes, Flaw>> {
        let mut bytes = self.storage.get_range(&self.file.path, range.clone()).await?;
        if bytes.is_none()
            && let Some(locator) = &self.locator
        {
            bytes = self.storage.get_range(&locator.moved_to(&self.file.path), range.clone()).await?;
            if bytes.is_none() && locator.has_expired(&self.file.path).await? {
                let file = self.storage.locate(&self.file.path);
                return Err(Error::conflict(format!(
                    "{file} expired while it was being read; try again, or raise `retain`"
                ))
                .naming_file(&self.file.path));
            }
        }
        let Some(bytes) = bytes else { return Ok(Err("is missing".into())) };
        if (bytes.len() as u64) < range.end - range.start {
            return Ok(Err(format!("is cut short: it should have {} bytes", self.file.size)));
        }
        let mut found = String::new();
        write_checksums(&mut found, &bytes);
        let first = range.start as usize / CHUNK_BYTES * 8;
        if self.file.checksums.get(first..first + found.len()) != Some(&found) {
            return Ok(Err("fails its checksum".into()));
        }
        Ok(Ok(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn any_range_of_an_upload_in_parts_reads_back() {
        let folder = tempfile::tempdir().unwrap();
        let storage = Storage::open(folder.path().to_str().unwrap(), &Default::default()).unwrap();
        let mut content: Vec<u8> = (0..PART_BYTES + 600_000).map(|at| (at % 251) as u8).collect();
        let mut upload = Upload::new(storage.clone(), "file".into());
        for piece in content.chunks(3_000_001) {
            upload.write(piece.to_vec()).await.unwrap();
        }
        let file = upload.finish().await.unwrap();

        let mut reader = FileReader::new(storage.clone(), file.clone(), 0);
        for range in [5..10, 10..300_000, 299_000..900_000, 0..1, PART_BYTES - 1..content.len(), 7..7] {
            assert_eq!(reader.read(range.start as u64..range.end as u64).await.unwrap(), content[range]);
        }

        content[PART_BYTES] ^= 1;
        storage.put("file", content).await.unwrap();
        let mut reader = FileReader::new(storage, file, 0);
        assert!(reader.whole().await.unwrap_err().to_string().contains("file fails its checksum"));
        assert_eq!(reader.flaw().await.unwrap().as_deref(), Some("fails its checksum"));
    }
}
