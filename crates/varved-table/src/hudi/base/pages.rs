//! The finished pages of a column chunk, until its row group is written.

use std::collections::VecDeque;
use std::io::{self, Read};

use bytes::{Buf, Bytes};
use parquet::basic::{Compression, Encoding, PageType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder, PageEncodingStats};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::writer::{SerializedPageWriter, SerializedRowGroupWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::Pieces;
use super::bounds::ChunkBounds;

/// The body of a page.
pub(super) struct Body {
    pub compressed: Vec<u8>,
    pub uncompressed_bytes: usize,
}

#[derive(Default)]
pub(super) struct Pages {
    dictionary: Option<Bytes>,
    data: Vec<DataPage>,
    /// The size of all pages, with their headers.
    pub bytes: usize,
    uncompressed_bytes: usize,
}

struct DataPage {
    bytes: Bytes,
    rows: usize,
    encoding: Encoding,
}

impl Pages {
    pub fn add_data(&mut self, body: Body, rows: usize, encoding: Encoding) -> Result<()> {
        let page = Page::DataPage {
            buf: body.compressed.into(),
            num_values: rows as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        let bytes = self.with_header(page, body.uncompressed_bytes)?;
        self.data.push(DataPage { bytes, rows, encoding });
        Ok(())
    }

    pub fn set_dictionary(&mut self, body: Body, values: usize) -> Result<()> {
        let page = Page::DictionaryPage {
            buf: body.compressed.into(),
            num_values: values as u32,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        };
        self.dictionary = Some(self.with_header(page, body.uncompressed_bytes)?);
        Ok(())
    }

    fn with_header(&mut self, page: Page, uncompressed_bytes: usize) -> Result<Bytes> {
        const HEADER_BYTES: usize = 32;
        let mut out = TrackedWrite::new(Vec::with_capacity(HEADER_BYTES + page.buffer().len()));
        let written = SerializedPageWriter::new(&mut out).write_page(CompressedPage::new(page, uncompressed_bytes))?;
        self.bytes += written.compressed_size;
        self.uncompressed_bytes += written.uncompressed_size;
        Ok(out.into_inner()?.into())
    }

    /// Writes the pages as the next column of a row group.
    pub fn append_to(
        self,
        group: &mut SerializedRowGroupWriter<'_, Pieces>,
        column: ColumnDescPtr,
        codec: Compression,
        bounds: Option<ChunkBounds>,
    ) -> Result<()> {
        let data_offset = self.dictionary.as_ref().map_or(0, Bytes::len);
        let mut offset_index = OffsetIndexBuilder::new();
        let mut offset = data_offset;
        for page in &self.data {
            offset_index.append_row_count(page.rows as i64);
            offset_index.append_offset_and_size(offset as i64, page.bytes.len() as i32);
            offset += page.bytes.len();
        }
        let rows: usize = self.data.iter().map(|page| page.rows).sum();
        let page_counts = self.counts_by_encoding();
        let encodings = page_counts.iter().map(|pages| pages.encoding).chain([Encoding::RLE]).collect();
        let mut metadata = ColumnChunkMetaData::builder(column)
            .set_compression(codec)
            .set_encodings(encodings)
            .set_page_encoding_stats(page_counts)
            .set_num_values(rows as i64)
            .set_total_compressed_size(self.bytes as i64)
            .set_total_uncompressed_size(self.uncompressed_bytes as i64)
            .set_dictionary_page_offset(self.dictionary.as_ref().map(|_| 0))
            .set_data_page_offset(data_offset as i64);
        let mut column_index = None;
        if let Some(bounds) = bounds {
            let (statistics, of_pages) = bounds.finish()?;
            metadata = metadata.set_statistics(statistics);
            column_index = Some(of_pages);
        }
        let chunk = ColumnCloseResult {
            bytes_written: self.bytes as u64,
            rows_written: rows as u64,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index,
            offset_index: Some(offset_index.build()),
        };
        group.append_column(&self, chunk)
    }

    /// From these counts a reader learns whether the dictionary has every value of the chunk.
    fn counts_by_encoding(&self) -> Vec<PageEncodingStats> {
        let dictionary =
            PageEncodingStats { page_type: PageType::DICTIONARY_PAGE, encoding: Encoding::PLAIN, count: 1 };
        let data = self.data.chunk_by(|a, b| a.encoding == b.encoding).map(|alike| PageEncodingStats {
            page_type: PageType::DATA_PAGE,
            encoding: alike[0].encoding,
            count: alike.len() as i32,
        });
        self.dictionary.as_ref().map(|_| dictionary).into_iter().chain(data).collect()
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.bytes as u64
    }
}

/// The library copies a chunk through this trait, and reads it once from its start.
impl ChunkReader for Pages {
    type T = UnreadPages;

    fn get_read(&self, _start: u64) -> Result<UnreadPages> {
        let data = self.data.iter().map(|page| &page.bytes);
        Ok(UnreadPages(self.dictionary.iter().chain(data).cloned().collect()))
    }

    fn get_bytes(&self, _start: u64, _length: usize) -> Result<Bytes> {
        Err(ParquetError::NYI("reading a part of an unwritten column chunk".into()))
    }
}

pub(super) struct UnreadPages(VecDeque<Bytes>);

impl Read for UnreadPages {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Some(page) = self.0.front_mut() else { return Ok(0) };
        let count = page.reader().read(out)?;
        if page.is_empty() {
            self.0.pop_front();
        }
        Ok(count)
    }
}
