//! A column chunk that holds one text in every row: a dictionary of one entry, and one run that points to it.
//!
//! The library would hash and compare a file's name once for each of its rows.

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::writer::{SerializedPageWriter, SerializedRowGroupWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use varved_core::varint::write_long;

use super::Pieces;

pub(super) fn append(
    group: &mut SerializedRowGroupWriter<'_, Pieces>,
    column: ColumnDescPtr,
    text: &str,
    rows: usize,
) -> Result<()> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let run_of = |value: u8| {
        // A run starts with twice its length as a varint, which is just how Avro spells the length.
        let mut run = Vec::new();
        write_long(&mut run, rows as i64);
        run.push(value);
        run
    };
    // Every row has the definition level 1, so none is null, and the dictionary index 0, in a width of one bit.
    let definition_levels = sized(&run_of(1));
    let index_width = vec![1];
    let dictionary = Page::DictionaryPage {
        buf: sized(text.as_bytes()).into(),
        num_values: 1,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    };
    let data = Page::DataPage {
        buf: [definition_levels, index_width, run_of(0)].concat().into(),
        num_values: rows as u32,
        encoding: Encoding::RLE_DICTIONARY,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };

    let mut bytes = TrackedWrite::new(Vec::new());
    let mut write = |page: Page| {
        let size = page.buffer().len();
        SerializedPageWriter::new(&mut bytes).write_page(CompressedPage::new(page, size))
    };
    write(dictionary)?;
    let data = write(data)?;
    let bytes = Bytes::from(bytes.into_inner()?);

    let mut pages = OffsetIndexBuilder::new();
    pages.append_row_count(rows as i64);
    pages.append_offset_and_size(data.offset as i64, data.bytes_written as i32);
    let metadata = ColumnChunkMetaData::builder(column)
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
        .set_num_values(rows as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(bytes.len() as i64)
        .set_dictionary_page_offset(Some(0))
        .set_data_page_offset(data.offset as i64)
        .build()?;
    let chunk = ColumnCloseResult {
        bytes_written: bytes.len() as u64,
        rows_written: rows as u64,
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: Some(pages.build()),
    };
    group.append_column(&bytes, chunk)
}
