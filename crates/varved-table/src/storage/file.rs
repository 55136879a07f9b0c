//! Files that are checked as they are read.
//!
//! The ledger holds a CRC-32 of every 256 KiB of a file. A read is widened to whole chunks and checked before anyone
//! decodes it, so a streaming scan and a read of one page are as safe as a read of the whole.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload};
use serde::{Deserialize, Serialize};
use varved_core::env::Call;
use varved_core::error::Remedy;
use varved_core::{Error, Result};

use super::Storage;

pub const CHUNK_BYTES: usize = 256 << 10;
/// S3 wants 5 MiB at least, and some stores want all parts but the last to be of one size.
const PART_BYTES: usize = 8 << 20;
/// A disk takes any size, and this much is still in the CPU's cache.
const LOCAL_PART_BYTES: usize = 1 << 20;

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
        let (size, mut checksums) = (self.size(path).await?.ok_or_else(missing)?, String::new());
        for start in (0..size).step_by(PART_BYTES) {
            let part = self.get_range(path, start..size.min(start + PART_BYTES as u64)).await?;
            write_checksums(&mut checksums, &part.ok_or_else(missing)?);
        }
        Ok(StoredFile { path: path.into(), size, checksums })
    }
}

/// Streams a file to the store: in one put if it is small, else in parts. It copies no bytes.
pub struct Upload {
    storage: Storage,
    file: StoredFile,
    /// Of the last chunk, as far as it goes.
    checksum: crc32fast::Hasher,
    waiting: Vec<Bytes>,
    waiting_bytes: usize,
    parts: Option<Box<dyn MultipartUpload>>,
}

impl Upload {
    pub fn new(storage: Storage, path: String) -> Self {
        let file = StoredFile { path, size: 0, checksums: String::new() };
        Self { storage, file, checksum: Default::default(), waiting: Vec::new(), waiting_bytes: 0, parts: None }
    }

    pub async fn write(&mut self, bytes: impl Into<Bytes>) -> Result<()> {
        let part_bytes = if self.storage.local_folder.is_some() { LOCAL_PART_BYTES } else { PART_BYTES };
        let mut bytes = bytes.into();
        while !bytes.is_empty() {
            if self.waiting_bytes == part_bytes {
                self.send_part().await?;
            }
            let piece = bytes.split_to(bytes.len().min(CHUNK_BYTES - self.waiting_bytes % CHUNK_BYTES));
            self.checksum.update(&piece);
            self.waiting_bytes += piece.len();
            self.waiting.push(piece);
            if self.waiting_bytes.is_multiple_of(CHUNK_BYTES) {
                self.end_chunk();
            }
        }
        Ok(())
    }

    fn end_chunk(&mut self) {
        self.file.checksums.push_str(&hex::encode(std::mem::take(&mut self.checksum).finalize().to_be_bytes()));
    }

    fn take_waiting(&mut self) -> PutPayload {
        if !self.waiting_bytes.is_multiple_of(CHUNK_BYTES) {
            self.end_chunk();
        }
        self.file.size += std::mem::take(&mut self.waiting_bytes) as u64;
        self.waiting.drain(..).collect()
    }

    async fn send_part(&mut self) -> Result<()> {
        let part = self.take_waiting();
        let parts = match &mut self.parts {
            Some(parts) => parts,
            None => {
                let begun =
                    self.storage.for_call(Call::Put).put_multipart(&self.storage.resolve(&self.file.path)?).await;
                self.parts.insert(begun.map_err(|error| self.storage.failure("write", &self.file.path, &error))?)
            }
        };
        self.storage.metrics.count(Call::Put);
        parts.put_part(part).await.map_err(|error| self.storage.failure("write", &self.file.path, &error))
    }

    /// The file exists only once this has returned.
    pub async fn finish(mut self) -> Result<StoredFile> {
        if self.parts.is_none() {
            let whole = self.take_waiting();
            self.storage.put(&self.file.path, whole).await?;
            return Ok(self.file.clone());
        }
        self.send_part().await?;
        if let Some(parts) = &mut self.parts {
            parts.complete().await.map_err(|error| self.storage.failure("write", &self.file.path, &error))?;
        }
        self.parts = None;
        Ok(self.file.clone())
    }
}

impl Drop for Upload {
    /// A store keeps, and bills for, the parts of an upload that is neither completed nor aborted.
    fn drop(&mut self) {
        if let (Some(mut parts), Ok(runtime)) = (self.parts.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { parts.abort().await });
        }
    }
}

/// What is wrong with a file, in words that follow its name.
type Flaw = String;

pub struct FileReader {
    storage: Storage,
    file: StoredFile,
    /// The least that one request fetches.
    readahead: u64,
    /// The last bytes fetched, and where they start.
    held: (u64, Bytes),
    locator: Option<Box<dyn FileLocator>>,
}

/// Knows what may have become of a file that is not at its path.
#[async_trait]
pub trait FileLocator: Send + Sync {
    fn moved_to(&self, path: &str) -> String;

    /// Whether it was deleted on purpose.
    async fn has_expired(&self, path: &str) -> Result<bool>;
}

impl FileReader {
    pub fn new(storage: Storage, file: StoredFile, readahead_bytes: usize) -> Self {
        Self { storage, file, readahead: readahead_bytes as u64, held: (0, Bytes::new()), locator: None }
    }

    pub fn located_by(self, locator: impl FileLocator + 'static) -> Self {
        Self { locator: Some(Box::new(locator)), ..self }
    }

    pub async fn whole(&mut self) -> Result<Bytes> {
        self.read(0..self.file.size).await
    }

    /// Copies the file, and checks it on the way.
    pub async fn copy_to(mut self, storage: &Storage, path: String) -> Result<StoredFile> {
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
        let chunk = CHUNK_BYTES as u64;
        let held = self.held.0..self.held.0 + self.held.1.len() as u64;
        if range.start < held.start || range.end > held.end {
            // A read that runs on from the last one keeps the bytes that it already has.
            let is_continued = held.contains(&range.start);
            let start = if is_continued { held.end } else { range.start / chunk * chunk };
            let end = range.end.max(start + self.readahead).next_multiple_of(chunk).min(self.file.size);
            let fetched = self.fetch(start..end).await?.map_err(|flaw| self.damaged(flaw))?;
            if is_continued {
                let joined =
                    [&self.held.1[(range.start - held.start) as usize..], &fetched[..(range.end - start) as usize]]
                        .concat();
                self.held = (start, fetched);
                return Ok(joined.into());
            }
            self.held = (start, fetched);
        }
        Ok(self.held.1.slice((range.start - self.held.0) as usize..(range.end - self.held.0) as usize))
    }

    /// Reads several ranges, with one request for those that lie close together.
    pub async fn read_all(&mut self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut order: Vec<usize> = (0..ranges.len()).collect();
        order.sort_by_key(|&at| ranges[at].start);
        let mut found = vec![Bytes::new(); ranges.len()];
        for near in order.chunk_by(|&a, &b| ranges[b].start <= ranges[a].end + CHUNK_BYTES as u64) {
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
    pub async fn flaw(self) -> Result<Option<Flaw>> {
        for start in (0..self.file.size).step_by(PART_BYTES) {
            if let Err(flaw) = self.fetch(start..self.file.size.min(start + PART_BYTES as u64)).await? {
                return Ok(Some(flaw));
            }
        }
        let other_size = self.storage.size(&self.file.path).await?.filter(|&size| size != self.file.size);
        Ok(other_size.map(|size| format!("has {size} bytes, not {}", self.file.size)))
    }

    async fn fetch(&self, range: Range<u64>) -> Result<Result<Bytes, Flaw>> {
        let mut bytes = self.storage.get_range(&self.file.path, range.clone()).await?;
        if let (None, Some(locator)) = (&bytes, &self.locator) {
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
