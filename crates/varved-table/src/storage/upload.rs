//! Writing a file of any size, while computing the checksums by which [`FileReader`](super::FileReader) checks it.

use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload};
use tokio::task::JoinSet;
use varved_core::env::Call;
use varved_core::{Error, Result};

use super::file::PART_BYTES;
use super::{CHUNK_BYTES, Storage, StoredFile};

/// A disk takes parts of any size, and this much is still in the CPU's cache.
const LOCAL_PART_BYTES: usize = 1 << 20;

/// Streams a file to the store: in one put if it is small, else in parts. It copies no bytes.
pub struct Upload {
    storage: Storage,
    file: StoredFile,
    /// The checksum of the last chunk, as far as it is written.
    checksum: crc32fast::Hasher,
    /// The bytes that are not sent yet.
    waiting: Vec<Bytes>,
    waiting_bytes: usize,
    part_bytes: usize,
    parts: Option<Box<dyn MultipartUpload>>,
    /// The part that is being sent while the next one fills.
    sending: JoinSet<object_store::Result<()>>,
}

impl Upload {
    pub fn new(storage: Storage, path: String) -> Self {
        let file = StoredFile { path, size: 0, checksums: String::new() };
        Self {
            part_bytes: if storage.is_local() { LOCAL_PART_BYTES } else { PART_BYTES },
            storage,
            file,
            checksum: Default::default(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            parts: None,
            sending: JoinSet::new(),
        }
    }

    /// Sends a file of up to 32 MiB to an object store in one put. Even two parts would take four requests.
    pub(crate) fn in_large_parts(mut self) -> Self {
        if !self.storage.is_local() {
            self.part_bytes = 4 * PART_BYTES;
        }
        self
    }

    pub async fn write(&mut self, bytes: impl Into<Bytes>) -> Result<()> {
        let mut bytes = bytes.into();
        while !bytes.is_empty() {
            if self.waiting_bytes == self.part_bytes {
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
        let checksum = std::mem::take(&mut self.checksum).finalize();
        self.file.checksums.push_str(&hex::encode(checksum.to_be_bytes()));
    }

    fn take_waiting(&mut self) -> PutPayload {
        if !self.waiting_bytes.is_multiple_of(CHUNK_BYTES) {
            self.end_chunk();
        }
        self.file.size += std::mem::take(&mut self.waiting_bytes) as u64;
        self.waiting.drain(..).collect()
    }

    async fn send_part(&mut self) -> Result<()> {
        self.finish_sending().await?;
        let part = self.take_waiting();
        let parts = match &mut self.parts {
            Some(parts) => parts,
            None => {
                let object = self.storage.object_path(&self.file.path)?;
                let begun = self.storage.for_call(Call::Put).put_multipart(&object).await;
                self.parts.insert(begun.map_err(|error| self.storage.failure("write", &self.file.path, &error))?)
            }
        };
        self.storage.metrics.count(Call::Put);
        self.sending.spawn(parts.put_part(part));
        Ok(())
    }

    async fn finish_sending(&mut self) -> Result<()> {
        let Some(sent) = self.sending.join_next().await else { return Ok(()) };
        sent.map_err(Error::internal)?.map_err(|error| self.storage.failure("write", &self.file.path, &error))
    }

    /// The file exists only once this has returned.
    pub async fn finish(mut self) -> Result<StoredFile> {
        if self.parts.is_none() {
            let whole = self.take_waiting();
            self.storage.put(&self.file.path, whole).await?;
            return Ok(self.file.clone());
        }
        self.send_part().await?;
        self.finish_sending().await?;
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
        if let Some(mut parts) = self.parts.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let sending = std::mem::take(&mut self.sending);
            runtime.spawn(async move {
                // A part that landed after the abort would be kept.
                sending.join_all().await;
                parts.abort().await
            });
        }
    }
}
