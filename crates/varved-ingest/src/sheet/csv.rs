//! Reads CSV as people save it: any usual delimiter, a title above the header, blank rows, and any line ending.
//!
//! Nothing in such a file marks its header or its delimiter. The table's key settles both: the header is the first row
//! that names every key column, under the delimiter that splits that row into the most fields.

use std::io::BufRead;

use csv_core::{ReadFieldResult, ReaderBuilder};
use varved_cdc::MAX_RECORD_BYTES;
use varved_core::schema::stored_name;
use varved_core::{Error, Result};

use super::{
    CELL_BYTES, Cells, FilePass, MAX_FILE_COLUMNS, SHEET_BYTES, Sheet, Text, not_utf8, sheets_of, too_long, too_wide,
    unreadable,
};

const ROWS_BEFORE_HEADER: usize = 20;
/// A spreadsheet may pad every row with empty values, up to its own width of 16,384.
const MAX_FIELDS: usize = 1 << 16;

#[derive(Default)]
struct Field {
    text: String,
    is_quoted: bool,
}

struct Row {
    line: u64,
    fields: Vec<Field>,
}

/// Wraps `csv_core` to add what it does not report: each row's line, and whether a field was quoted.
struct Rows<R> {
    input: R,
    parser: csv_core::Reader,
    line: u64,
    /// The last byte read, so that `\r\n` counts as one line break.
    previous_byte: u8,
}

impl<R: BufRead> Rows<R> {
    fn new(input: R, delimiter: u8) -> Self {
        Self { input, parser: ReaderBuilder::new().delimiter(delimiter).build(), line: 1, previous_byte: 0 }
    }

    /// Returns the next row that is not blank.
    fn next(&mut self) -> Result<Option<Row>> {
        let mut fields = Vec::new();
        let mut first_line = None;
        let mut row_bytes = 0;
        // These describe the current field, which the parser may deliver in several pieces.
        let mut bytes = Vec::new();
        let mut quotes = 0;
        let mut is_quoted = None;
        let mut out = [0; 512];
        loop {
            let input = self.input.fill_buf().map_err(unreadable)?;
            let (result, read, written) = self.parser.read_field(input, &mut out);
            for &byte in &input[..read] {
                if !matches!(byte, b'\r' | b'\n') {
                    first_line.get_or_insert(self.line);
                    is_quoted.get_or_insert(byte == b'"');
                }
                quotes += usize::from(byte == b'"');
                self.line += u64::from(byte == b'\r' || (byte == b'\n' && self.previous_byte != b'\r'));
                self.previous_byte = byte;
            }
            self.input.consume(read);
            bytes.extend_from_slice(&out[..written]);
            let line = first_line.unwrap_or(self.line);
            let is_whole = matches!(result, ReadFieldResult::Field { .. });
            if first_line.is_some() {
                row_bytes += read;
            }
            let is_in_quotes = is_quoted == Some(true) && quotes % 2 == 1;
            if row_bytes > MAX_RECORD_BYTES && is_in_quotes {
                return Err(Error::input(format!("{}, or a quote is not closed", too_long(line))));
            }
            if row_bytes > MAX_RECORD_BYTES {
                return Err(too_long(line));
            }
            if fields.len() > MAX_FIELDS {
                return Err(too_wide().within(format!("line {line}")));
            }
            if is_whole && is_in_quotes {
                return Err(Error::input(format!(
                    "line {line}: a quote is not closed; one within a value must be doubled"
                )));
            }
            match result {
                ReadFieldResult::End => return Ok(None),
                ReadFieldResult::Field { record_end } => {
                    let text = String::from_utf8(std::mem::take(&mut bytes)).map_err(|_| not_utf8(line))?;
                    fields.push(Field { text, is_quoted: is_quoted.take() == Some(true) });
                    quotes = 0;
                    if record_end && fields.iter().any(|field| !field.text.trim().is_empty()) {
                        return Ok(Some(Row { line, fields }));
                    }
                    if record_end {
                        fields.clear();
                        first_line = None;
                        row_bytes = 0;
                    }
                }
                _ => {}
            }
        }
    }
}

impl Field {
    /// The text without the spaces around it. A leading space hides quotes from the parser, so they are removed here.
    fn unpadded(&self) -> String {
        if self.is_quoted {
            return self.text.clone();
        }
        let text = self.text.trim();
        match text.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
            Some(quoted) => quoted.replace("\"\"", "\""),
            None => text.into(),
        }
    }

    /// The field as a column's name. Where files were joined, a repeated header may start with a byte order mark.
    fn name(&self) -> String {
        self.unpadded().trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}').into()
    }
}

/// Finds the delimiter and the header in the start of a file.
fn find_header(start: &[u8], key: &[String]) -> Result<(u8, Row)> {
    let names_key = |row: &Row| {
        key.iter().all(|name| row.fields.iter().any(|field| stored_name(&field.name()).eq_ignore_ascii_case(name)))
    };
    let header = |delimiter: u8| {
        let mut rows = Rows::new(start, delimiter);
        let row = std::iter::from_fn(|| rows.next().ok()?).take(ROWS_BEFORE_HEADER).find(names_key)?;
        Some((delimiter, row))
    };
    // Of delimiters that give equally many fields the last wins, so the most usual is listed last.
    let found = [b'|', b'\t', b';', b','].into_iter().filter_map(header).max_by_key(|(_, row)| row.fields.len());
    found.ok_or_else(|| match Rows::new(start, b',').next() {
        Err(error) => error,
        Ok(_) => Error::input(format!(
            "line 1: no header in the first {ROWS_BEFORE_HEADER} rows names the key ({})",
            key.join(", ")
        )),
    })
}

/// `start` is a copy of the first bytes of `text`.
pub fn read(text: Text, start: &[u8], key: &[String], max_rows: usize) -> Result<FilePass> {
    let (delimiter, header) = find_header(start, key)?;
    if header.fields.iter().filter(|field| !field.name().is_empty()).count() > MAX_FILE_COLUMNS {
        return Err(too_wide());
    }
    let mut rows = Rows::new(text, delimiter);
    // Skip to the end of the header.
    while rows.next()?.is_some_and(|row| row.line < header.line) {}
    let sheets = sheets_of(move || next_sheet(&mut rows, &header, max_rows));
    Ok(FilePass { sheets, row_noun: "line", may_be_continental: delimiter != b',' })
}

fn next_sheet(rows: &mut Rows<Text>, header: &Row, max_rows: usize) -> Result<Sheet> {
    let names: Vec<String> = header.fields.iter().map(Field::name).collect();
    let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let is_padded =
        width > 1 && header.fields[1..width].iter().all(|field| !field.is_quoted && field.text.starts_with(' '));
    // As in PostgreSQL, `""` is empty text and an empty field is null, unless the file quotes everything.
    let quotes_all = header.fields[..width].iter().all(|field| field.is_quoted);
    let mut lines = Vec::new();
    let mut columns = vec![Vec::new(); width];
    let mut bytes = 0;
    while lines.len() < max_rows
        && bytes < SHEET_BYTES
        && let Some(Row { line, fields }) = rows.next()?
    {
        let is_header_again =
            fields.len() >= width && fields.iter().zip(&names).all(|(field, name)| field.name() == *name);
        if is_header_again && width > 1 {
            continue;
        }
        let is_unnamed =
            |(at, field): (usize, &Field)| names.get(at).is_none_or(String::is_empty) && !field.text.trim().is_empty();
        if fields.len() < width || fields.iter().enumerate().any(is_unnamed) {
            let named = names.iter().filter(|name| !name.is_empty()).count();
            return Err(Error::input(format!(
                "line {line}: it has {} value(s), but the header in line {} names {named}",
                fields.len(),
                header.line
            )));
        }
        for (field, column) in fields.into_iter().zip(&mut columns) {
            let is_text = field.is_quoted && !quotes_all;
            let text = if is_padded { field.unpadded() } else { field.text };
            bytes += CELL_BYTES + text.len();
            column.push((is_text || !text.is_empty()).then_some(text));
        }
        lines.push(line);
    }
    let columns = names.into_iter().zip(columns).filter(|(name, _)| !name.is_empty());
    Ok(Sheet { lines, columns: columns.map(|(name, cells)| (name, Cells::Csv(cells))).collect(), ..Sheet::default() })
}
