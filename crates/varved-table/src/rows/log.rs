//! Reading a log, a block at a time. A log has at most one delete block, which comes first, and then its rows in key
//! order.

use std::sync::Arc;

use arrow::array::BinaryArray;
use futures::{StreamExt, stream};
use varved_core::{Error, Result, key};

use super::{KeySet, Reader, SortedBatch, SortedStream};
use crate::hudi::log::{self, Block, BlockReader};
use crate::ledger::DataFile;
use crate::storage::FileReader;

/// A log whose deletes have been read, and whose rows are still to come.
pub struct OpenLog {
    /// The record keys that the log deletes.
    pub deleted: Vec<String>,
    pub deleted_sort_keys: BinaryArray,
    pub rows: SortedStream,
}

impl Reader {
    pub async fn log(&self, file: &DataFile, readahead_bytes: usize) -> Result<OpenLog> {
        self.log_of(file, readahead_bytes, None).await
    }

    /// Opens a log. With `only`, rows of other keys are passed over without being decoded, unless their hashes collide.
    pub(super) async fn log_of(
        &self,
        file: &DataFile,
        readahead_bytes: usize,
        only: Option<Arc<KeySet>>,
    ) -> Result<OpenLog> {
        let reader = self.clone();
        let mut blocks = BlockReader::of(Box::new(move |column| reader.reads(column)));
        let reader = self.clone();
        blocks.viewed = Some(Box::new(move |column| reader.views(column)));
        if let Some(keys) = only {
            blocks.choose = Some(Box::new(move |record_key| keys.has_hash(key::hash_bytes(record_key))));
        }
        let bytes = self.table.open_file(&file.stored, readahead_bytes.max(self.least_read_bytes));
        let mut scan = LogScan { reader: self.clone(), file: bytes, at: 0, blocks };
        let (deleted, deleted_sort_keys) = match file.deletes {
            0 => (Vec::new(), BinaryArray::new_null(0)),
            _ => scan.decode_next(deletes).await?,
        };
        Ok(OpenLog { deleted, deleted_sort_keys, rows: stream::try_unfold(scan, LogScan::next).boxed() })
    }
}

fn deletes(reader: &Reader, block: Block) -> Result<(Vec<String>, BinaryArray)> {
    let Block::Deletes(deleted) = block else { return Err(Error::damaged("its deletes are missing")) };
    let sort_keys = deleted.iter().map(|key| reader.codec.parse(key)).collect::<Option<Vec<_>>>();
    let sort_keys = sort_keys.ok_or_else(|| Error::damaged("it deletes a key of another type"))?;
    Ok((deleted, BinaryArray::from_iter_values(sort_keys)))
}

fn rows(reader: &Reader, block: Block) -> Result<SortedBatch> {
    let Block::Rows(rows) = block else { return Err(Error::damaged("it has deletes among its rows")) };
    reader.keyed(&rows)
}

struct LogScan {
    reader: Reader,
    file: FileReader,
    /// The offset of the next block.
    at: u64,
    blocks: BlockReader,
}

impl LogScan {
    async fn next(mut self) -> Result<Option<(SortedBatch, Self)>> {
        if self.at == self.file.size() {
            return Ok(None);
        }
        Ok(Some((self.decode_next(rows).await?, self)))
    }

    /// Reads the next block, and then decodes it and runs `finish` on a worker thread.
    async fn decode_next<T: Send + 'static>(&mut self, finish: fn(&Reader, Block) -> Result<T>) -> Result<T> {
        let prefix = self.file.read(self.at..self.at + log::PREFIX_BYTES as u64).await?;
        let length = log::block_length(&prefix).map_err(|error| self.unreadable(error))?;
        let end = self.at.saturating_add(length as u64);
        let block = self.file.read(self.at..end).await?;
        self.at = end;
        let reader = self.reader.clone();
        let mut blocks = std::mem::take(&mut self.blocks);
        let decoded =
            self.reader.table.env().cpu.run(move || Ok((finish(&reader, blocks.decode(&block)?)?, blocks))).await;
        let (content, blocks) = decoded.map_err(|error| self.unreadable(error))?;
        self.blocks = blocks;
        Ok(content)
    }

    fn unreadable(&self, error: Error) -> Error {
        self.file.damaged(format!("cannot be read: {error}"))
    }
}
