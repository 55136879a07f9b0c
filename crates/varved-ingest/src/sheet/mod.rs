//! Reads the files of a batch write: CSV, JSON Lines and Parquet.
//!
//! A file is read in `Sheet`s, which are batches of rows small enough to hold in memory. Text stays text here, since
//! only the table's columns and the file's other values tell what it means.

mod csv;
pub(crate) mod dates;
mod json;
mod key_list;
pub(crate) mod numbers;
mod parquet;
mod totals;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use arrow::array::ArrayRef;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use varved_cdc::MAX_RECORD_BYTES;
use varved_core::schema::{Kind, MAX_COLUMNS, META_COLUMNS};
use varved_core::{Error, Result};

pub use key_list::keys_in;
pub(crate) use totals::Totals;

const SHEET_ROWS: usize = 8192;
pub(crate) const SHEET_BYTES: usize = 4 << 20;
/// The memory that a cell takes, even an empty one.
pub(crate) const CELL_BYTES: usize = size_of::<Option<String>>();
/// A file may also have the columns that `read --meta` and `pull` add.
pub(crate) const MAX_FILE_COLUMNS: usize = MAX_COLUMNS + META_COLUMNS.len() + 1;
/// How much of a file's start is searched for its format and its header.
const START_BYTES: u64 = 1 << 20;

/// A batch of consecutive rows of a file.
#[derive(Default)]
pub(crate) struct Sheet {
    /// The line of each row, or in Parquet its number.
    pub lines: Vec<u64>,
    /// Each column's name in the file, and its cells.
    pub columns: Vec<(String, Cells)>,
    /// Only in JSON: for each row, the indexes in `columns` of the members that its line has.
    pub members: Option<Vec<Vec<usize>>>,
    /// The rows that [`Totals::Skip`] has left out.
    pub lines_of_totals: Vec<u64>,
}

/// The values of one column of a sheet.
pub(crate) enum Cells {
    /// Text as someone typed it, or as a spreadsheet saved it.
    Csv(Vec<Option<String>>),
    Json {
        texts: Vec<Option<String>>,
        /// Whether any value was a string, a list or an object.
        has_text: bool,
    },
    /// Values that come with their type.
    Parquet(Kind, ArrayRef),
}

pub(crate) type Sheets = Box<dyn Iterator<Item = Result<Sheet>> + Send>;
type Text = Box<dyn BufRead + Send>;

/// A file that can be read more than once.
pub(crate) struct RowFile {
    pub name: String,
    file: File,
}

/// One pass over a file.
pub(crate) struct FilePass {
    pub sheets: Sheets,
    /// What errors call a row of this file: `line` or `row`.
    pub row_noun: &'static str,
    /// Whether the file is CSV with another delimiter than a comma, as is usual where a comma marks the decimals.
    pub may_be_continental: bool,
}

/// Reads a text file as UTF-8, without its byte order mark. A file that the mark shows to be UTF-16 is converted.
/// In any other file all bytes pass through unchanged, even invalid ones, so that the caller can say where they are.
pub fn utf8_reader(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

fn unreadable(error: io::Error) -> Error {
    Error::input(format!("cannot read it: {error}"))
}

fn too_long(line: u64) -> Error {
    Error::input(format!("line {line}: it is longer than {} MiB, the limit for a row", MAX_RECORD_BYTES >> 20))
}

pub(crate) fn too_wide() -> Error {
    Error::input(format!("it has more than {MAX_COLUMNS} columns, the limit for a table"))
}

fn not_utf8(line: u64) -> Error {
    Error::input(format!("line {line}: it is not UTF-8; save the file as UTF-8"))
}

impl RowFile {
    /// Opens a file, or the standard input for `-`. A pipe can be read only once, so it is copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self> {
        let spool = |from: &mut dyn Read| {
            let mut copy = tempfile::tempfile()?;
            io::copy(from, &mut copy).map(|_| copy)
        };
        let file = match path.to_str() {
            Some("-") => spool(&mut io::stdin()),
            _ => File::open(path)
                .and_then(|mut file| if file.metadata()?.is_file() { Ok(file) } else { spool(&mut file) }),
        };
        let name = path.display().to_string();
        Ok(Self { file: file.map_err(|error| unreadable(error).within(&name))?, name })
    }

    /// Reads the file from its start, in sheets of at most `max_rows`. The content tells the format.
    /// In CSV, the header is the first row that names all of `key`.
    pub fn read(&self, key: &[String], totals: Totals, max_rows: usize) -> Result<FilePass> {
        let max_rows = max_rows.clamp(1, SHEET_ROWS);
        let mut magic = Vec::new();
        self.rewound()?.take(4).read_to_end(&mut magic).map_err(unreadable)?;
        let bytes: Box<dyn Read + Send> = match magic.as_slice() {
            b"PAR1" => {
                return Ok(FilePass {
                    sheets: parquet::sheets(self.rewound()?, max_rows)?,
                    row_noun: "row",
                    may_be_continental: false,
                });
            }
            b"PK\x03\x04" | b"\xd0\xcf\x11\xe0" => {
                return Err(Error::input("it is a workbook or an archive; save it as CSV"));
            }
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(self.rewound()?)),
            _ => Box::new(self.rewound()?),
        };
        let mut decoded = utf8_reader(bytes);
        let mut start = Vec::new();
        decoded.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(unreadable)?;
        let text: Text = Box::new(BufReader::new(io::Cursor::new(start.clone()).chain(decoded)));
        match start.trim_ascii_start() {
            [] | [b'{', ..] => {
                Ok(FilePass { sheets: json::sheets(text, max_rows), row_noun: "line", may_be_continental: false })
            }
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                Err(Error::input("line 1: it is one JSON array; write one object a line, as `jq -c '.[]'` does"))
            }
            _ => {
                let pass = csv::read(text, &start, key, max_rows)?;
                Ok(FilePass { sheets: totals::apply(pass.sheets, key, totals), ..pass })
            }
        }
    }

    fn rewound(&self) -> Result<File> {
        self.file.try_clone().and_then(|mut file| file.rewind().map(|()| file)).map_err(unreadable)
    }
}

/// Calls `next` until it gives an empty sheet.
fn sheets_of(mut next: impl FnMut() -> Result<Sheet> + Send + 'static) -> Sheets {
    Box::new(std::iter::from_fn(move || match next() {
        Ok(sheet) if sheet.lines.is_empty() => None,
        result => Some(result),
    }))
}
