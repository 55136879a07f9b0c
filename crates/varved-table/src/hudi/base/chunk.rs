//! Encoding one column of texts, bytes or integers for one row group.
//!
//! Every chunk chooses anew how it is stored. It starts with a dictionary, and gives that up if its first values
//! hardly repeat. Its first page then decides how it is compressed.

use parquet::basic::Encoding;
use parquet::errors::Result;
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnDescPtr;

use super::bounds::ChunkBounds;
use super::pages::{Body, Pages};
use super::plain::{Dictionary, PlainValues};
use super::snappy::Compressor;
use super::{PAGE_BYTES, PAGE_ROWS, Pieces, runs};

/// A reader of any page needs the whole dictionary. Once it is this large, the rest of the chunk is plain.
const MAX_DICTIONARY_BYTES: usize = 512 << 10;
/// If this many values all differ, the column is unlikely to have few enough for a dictionary.
const TRIAL_VALUES: usize = 128;

pub(super) struct ChunkWriter {
    column: ColumnDescPtr,
    /// `None` once new pages are plain.
    dictionary: Option<Dictionary>,
    /// `None` until the first page ends.
    compressor: Option<Compressor>,
    /// `None` for a column that no reader filters by.
    bounds: Option<ChunkBounds>,
    page: OpenPage,
    pages: Pages,
}

/// The rows that are not in a finished page yet. Their values are either `indexes` into the dictionary, or `values`.
struct OpenPage {
    rows: usize,
    null_rows: Vec<usize>,
    indexes: Vec<u32>,
    values: PlainValues,
}

impl ChunkWriter {
    pub fn new(column: ColumnDescPtr) -> Self {
        let values = PlainValues::new(column.physical_type());
        Self {
            dictionary: Some(Dictionary::new(column.physical_type())),
            compressor: None,
            bounds: Some(ChunkBounds::new(&column)),
            page: OpenPage { rows: 0, null_rows: Vec::new(), indexes: Vec::new(), values },
            pages: Pages::default(),
            column,
        }
    }

    pub fn without_bounds(self) -> Self {
        Self { bounds: None, ..self }
    }

    /// About how much memory the chunk takes so far.
    pub fn bytes(&self) -> usize {
        let dictionary_bytes = self.dictionary.as_ref().map_or(0, |dictionary| dictionary.values.bytes.len());
        self.pages.bytes + self.page.values.bytes.len() + dictionary_bytes
    }

    /// Adds rows. A number is given as its little-endian bytes.
    pub fn write(&mut self, mut cells: impl ExactSizeIterator<Item = Option<impl AsRef<[u8]>>>) -> Result<()> {
        while cells.len() > 0 {
            if self.dictionary.is_some() {
                self.fill_with_indexes(&mut cells);
            } else {
                self.fill_with_values(&mut cells);
            }
            if self.is_page_full() {
                self.end_page()?;
            }
        }
        Ok(())
    }

    fn is_page_full(&self) -> bool {
        self.page.rows == PAGE_ROWS || self.page.values.bytes.len() >= PAGE_BYTES || self.is_dictionary_full()
    }

    fn is_dictionary_full(&self) -> bool {
        self.dictionary.as_ref().is_some_and(|dictionary| dictionary.values.bytes.len() >= MAX_DICTIONARY_BYTES)
    }

    /// Takes cells until the page or the dictionary is full, or the dictionary has failed its trial.
    fn fill_with_indexes(&mut self, cells: impl Iterator<Item = Option<impl AsRef<[u8]>>>) {
        let Some(dictionary) = &mut self.dictionary else { return };
        let page = &mut self.page;
        for cell in cells.take(PAGE_ROWS - page.rows) {
            match cell {
                Some(value) => page.indexes.push(dictionary.index_of(value.as_ref())),
                None => page.null_rows.push(page.rows),
            }
            page.rows += 1;
            if dictionary.values.bytes.len() >= MAX_DICTIONARY_BYTES {
                return;
            }
            let all_differ = page.indexes.len() == TRIAL_VALUES && dictionary.values.len() == TRIAL_VALUES;
            if all_differ && self.compressor.is_none() {
                return self.drop_unused_dictionary();
            }
        }
    }

    /// Takes cells until the page is full.
    fn fill_with_values(&mut self, cells: impl Iterator<Item = Option<impl AsRef<[u8]>>>) {
        let page = &mut self.page;
        for cell in cells.take(PAGE_ROWS - page.rows) {
            match cell {
                Some(value) => page.values.push(value.as_ref()),
                None => page.null_rows.push(page.rows),
            }
            page.rows += 1;
            if page.values.bytes.len() >= PAGE_BYTES {
                return;
            }
        }
    }

    /// Makes the open page plain. No finished page may have used the dictionary.
    fn drop_unused_dictionary(&mut self) {
        let Some(dictionary) = self.dictionary.take() else { return };
        for index in self.page.indexes.drain(..) {
            self.page.values.push(dictionary.values.get(index as usize));
        }
    }

    fn end_page(&mut self) -> Result<()> {
        let compressor = match self.compressor {
            Some(compressor) => compressor,
            None => self.choose_by_first_page()?,
        };
        self.compressor = Some(compressor);
        self.note_bounds();

        let page = &mut self.page;
        let mut head = runs::definition_levels(page.rows, &page.null_rows);
        let mut encoding = Encoding::PLAIN;
        if let Some(dictionary) = &self.dictionary {
            let width = dictionary.values.len().next_power_of_two().ilog2().max(1) as usize;
            head.push(width as u8);
            runs::write(&mut head, &page.indexes, width);
            encoding = Encoding::RLE_DICTIONARY;
        }
        self.pages.add_data(body(compressor, &head, &page.values)?, page.rows, encoding)?;
        page.rows = 0;
        page.null_rows.clear();
        page.indexes.clear();
        page.values.clear();
        if self.is_dictionary_full() {
            self.end_dictionary()?;
        }
        Ok(())
    }

    /// Keeps the dictionary if a third of the page's values are repeats, and chooses the chunk's compressor.
    fn choose_by_first_page(&mut self) -> Result<Compressor> {
        let distinct = self.dictionary.as_ref().map_or(0, |dictionary| dictionary.values.len());
        if distinct > 0 && distinct * 3 <= self.page.indexes.len() * 2 {
            return Ok(Compressor::Library);
        }
        self.drop_unused_dictionary();
        Compressor::for_values_like(&self.page.values)
    }

    fn note_bounds(&mut self) {
        let Some(bounds) = &mut self.bounds else { return };
        let nulls = self.page.null_rows.len();
        let Some(dictionary) = &self.dictionary else { return bounds.add_page(self.page.values.iter(), nulls) };
        let mut is_used = vec![false; dictionary.values.len()];
        for &index in &self.page.indexes {
            is_used[index as usize] = true;
        }
        let used = dictionary.values.iter().zip(is_used).filter_map(|(value, is_used)| is_used.then_some(value));
        bounds.add_page(used, nulls);
    }

    fn end_dictionary(&mut self) -> Result<()> {
        let Some(Dictionary { values, .. }) = self.dictionary.take() else { return Ok(()) };
        self.pages.set_dictionary(body(Compressor::Library, &[], &values)?, values.len())
    }

    /// Writes the chunk, which must have a row, as the next column of a row group.
    pub fn append_to(mut self, group: &mut SerializedRowGroupWriter<'_, Pieces>) -> Result<()> {
        if self.page.rows > 0 {
            self.end_page()?;
        }
        self.end_dictionary()?;
        let codec = self.compressor.unwrap_or(Compressor::None).codec();
        self.pages.append_to(group, self.column, codec, self.bounds)
    }
}

fn body(compressor: Compressor, head: &[u8], values: &PlainValues) -> Result<Body> {
    Ok(Body { compressed: compressor.compress(head, values)?, uncompressed_bytes: head.len() + values.bytes.len() })
}
