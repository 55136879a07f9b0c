//! A column chunk that holds one text in every row: a dictionary of one entry, and one run that points to it.
//!
//! It costs nothing for each row, where any other way would hash and compare a file's name a million times.

use parquet::basic::{Compression, Encoding, Type};
use parquet::errors::Result;
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnDescPtr;

use super::pages::{Body, Pages};
use super::plain::PlainValues;
use super::{Pieces, runs};

pub(super) fn append(
    group: &mut SerializedRowGroupWriter<'_, Pieces>,
    column: ColumnDescPtr,
    text: &str,
    rows: usize,
) -> Result<()> {
    const INDEX_WIDTH: usize = 1;
    let mut dictionary = PlainValues::new(Type::BYTE_ARRAY);
    dictionary.push(text.as_bytes());
    let mut data = runs::definition_levels(rows, &[]);
    data.push(INDEX_WIDTH as u8);
    runs::write_run(&mut data, 0, rows, INDEX_WIDTH);

    let uncompressed = |bytes: Vec<u8>| Body { uncompressed_bytes: bytes.len(), compressed: bytes };
    let mut pages = Pages::default();
    pages.set_dictionary(uncompressed(dictionary.bytes), 1)?;
    pages.add_data(uncompressed(data), rows, Encoding::RLE_DICTIONARY)?;
    pages.append_to(group, column, Compression::UNCOMPRESSED, None)
}
