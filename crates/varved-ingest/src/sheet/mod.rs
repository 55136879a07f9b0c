//! Files of plain rows, for batch writes: CSV, JSON Lines and Parquet.

mod csv;
pub mod dates;
mod json;
pub mod numbers;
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

pub use totals::Totals;

const SHEET_ROWS: usize = 8192;
pub const SHEET_BYTES: usize = 4 << 20;
/// What a cell takes in memory, even an empty one.
pub const CELL_BYTES: usize = size_of::<Option<String>>();
/// A file may also have the columns that `read --meta` and `pull` add.
pub const MAX_FILE_COLUMNS: usize = MAX_COLUMNS + META_COLUMNS.len() + 1;
/// The start of a file, in which its format and its header are looked for.
const START_BYTES: u64 = 1 << 20;

/// Some rows of a file.
#[derive(Default)]
pub struct Sheet {
    /// The line of each row, or in Parquet its number.
    pub lines: Vec<u64>,
    pub columns: Vec<(String, Cells)>,
    /// In JSON: for each row, the places in `columns` of the members that its line has.
    pub members: Option<Vec<Vec<usize>>>,
    /// The rows that [`Totals::Skip`] has left out.
    pub lines_of_totals: Vec<u64>,
}

pub enum Cells {
    /// As someone typed them, or a spreadsheet saved them.
    Typed(Vec<Option<String>>),
    /// JSON's values as text, and whether any was a string, a list or an object.
    Json(Vec<Option<String>>, bool),
    Values(Kind, ArrayRef),
}

pub type Sheets = Box<dyn Iterator<Item = Result<Sheet>> + Send>;
type Text = Box<dyn BufRead + Send>;

/// A file that can be read more than once.
pub struct RowFile {
    pub name: String,
    file: File,
}

/// One reading of a file.
pub struct Reading {
    pub sheets: Sheets,
    /// `line` or `row`.
    pub unit: &'static str,
    /// Whether it is CSV with semicolons or tabs, as saved where a comma may mark the decimals.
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

pub fn too_wide() -> Error {
    Error::input(format!("it has more than {MAX_COLUMNS} columns, the limit for a table"))
}

fn not_utf8(line: u64) -> Error {
    Error::input(format!("line {line}: it is not UTF-8; save the file as UTF-8"))
}

impl RowFile {
    /// `-` is the standard input. That, like any pipe, is copied to a temporary file.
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

    /// The content tells the format. In CSV, the header is the first row that names all of `key`.
    /// No sheet has more than `most_rows`.
    pub fn read(&self, key: &[String], totals: Totals, most_rows: usize) -> Result<Reading> {
        let most_rows = most_rows.clamp(1, SHEET_ROWS);
        let mut magic = Vec::new();
        self.rewound()?.take(4).read_to_end(&mut magic).map_err(unreadable)?;
        let bytes: Box<dyn Read + Send> = match magic.as_slice() {
            b"PAR1" => {
                return Ok(Reading {
                    sheets: parquet::sheets(self.rewound()?, most_rows)?,
                    unit: "row",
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
                Ok(Reading { sheets: json::sheets(text, most_rows), unit: "line", may_be_continental: false })
            }
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                Err(Error::input("line 1: it is one JSON array; write one object a line, as `jq -c '.[]'` does"))
            }
            _ => {
                let reading = csv::read(text, &start, key, most_rows)?;
                Ok(Reading { sheets: totals::judged(reading.sheets, key, totals), ..reading })
            }
        }
    }

    fn rewound(&self) -> Result<File> {
        self.file.try_clone().and_then(|mut file| file.rewind().map(|()| file)).map_err(unreadable)
    }
}

/// Calls `next` until it gives an empty sheet.
fn sheets_of(mut next: impl FnMut() -> Result<Sheet> + Send + 'static) -> Sheets {
    Box::new(std::iter::from_fn(move || next().map(|sheet| (!sheet.lines.is_empty()).then_some(sheet)).transpose()))
}
