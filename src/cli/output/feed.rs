//! The output of `pull --follow`, which appends one pull after another.
//!
//! A file only ever grows by whole rows. A failed write is truncated away, and so is, at the next start, the half row
//! that a killed follower has left. In both cases the consumer has not advanced, so those rows are pulled again.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use varved_core::schema::CHANGE_COLUMN;

use super::{Delivery, Format, Output, Spinner, print, stdout, text};
use crate::{Error, Result, Rows};

pub struct Feed<'a> {
    output: &'a Output,
    file: File,
    /// Whether `--output` names a regular file. Stdout, a pipe or a device is neither locked nor truncated.
    is_regular_file: bool,
    /// The CSV header that was printed last.
    header: Option<String>,
}

/// The part of a file that holds whole rows.
#[derive(Default)]
struct WholeRows {
    bytes: u64,
    last_header: Option<String>,
}

impl Output {
    pub fn feed(&self) -> Result<Feed<'_>> {
        if matches!(self.format(), Format::Parquet | Format::Arrow) {
            return Err(Error::config("--follow prints text: jsonl, csv or table"));
        }
        self.open_feed().map_err(|error| self.failed(error))
    }

    fn open_feed(&self) -> io::Result<Feed<'_>> {
        let Some(path) = self.path() else {
            return Ok(Feed { output: self, file: stdout()?, is_regular_file: false, header: None });
        };
        let file = File::options().append(true).create(true).open(path)?;
        if !file.metadata()?.is_file() {
            return Ok(Feed { output: self, file, is_regular_file: false, header: None });
        }
        file.lock()?;
        let whole = whole_rows(path, self.format())?;
        if whole.bytes < file.metadata()?.len() {
            tracing::warn!("{} ends in half a row, which is cut off", path.display());
            file.set_len(whole.bytes)?;
        }
        file.unlock()?;
        Ok(Feed { output: self, file, is_regular_file: true, header: whole.last_header })
    }
}

/// Scans the file from its start, since only then is it certain which line breaks of CSV lie within quotes.
fn whole_rows(path: &Path, format: Format) -> io::Result<WholeRows> {
    let mut reader = BufReader::new(File::open(path)?);
    let mut whole = WholeRows::default();
    let mut line = Vec::new();
    let mut read_bytes = 0;
    let mut is_in_quotes = false;
    let mut quotes_hold_a_row = false;
    while reader.read_until(b'\n', &mut line)? > 0 {
        read_bytes += line.len() as u64;
        if format == Format::Csv {
            quotes_hold_a_row |= is_in_quotes && (line.starts_with(b"upsert,") || line.starts_with(b"delete,"));
            is_in_quotes ^= line.iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        }
        if line.ends_with(b"\n") && !is_in_quotes {
            let is_whole_row = whole.bytes + line.len() as u64 == read_bytes;
            if is_whole_row && line.starts_with(CHANGE_COLUMN.as_bytes()) {
                whole.last_header = Some(String::from_utf8_lossy(&line).into());
            }
            whole.bytes = read_bytes;
            quotes_hold_a_row = false;
        }
        line.clear();
    }
    // The consumer may have advanced past rows that follow a stray quote, so cutting them off would lose them.
    if quotes_hold_a_row {
        let cause =
            format!("the row at byte {} has a quote that is not closed; mend it, or name a new file", whole.bytes);
        return Err(io::Error::other(cause));
    }
    Ok(whole)
}

impl Feed<'_> {
    /// Prints one pull. A CSV header is printed at the start, and whenever the columns change. When this returns, a
    /// file either has the rows on disk or is as it was before.
    pub async fn append(&mut self, rows: Rows) -> Result<Delivery> {
        let header = text::Csv::header(rows.columns());
        let delivery = if self.is_regular_file { self.store(rows).await? } else { self.print(rows).await? };
        self.header = Some(header);
        Ok(delivery)
    }

    async fn store(&self, rows: Rows) -> Result<Delivery> {
        let failed = |error| self.output.failed(error);
        // Without the lock, truncating a failed write could cut off another follower's rows.
        self.file.lock().map_err(failed)?;
        let bytes_before = self.file.metadata().map_err(failed)?.len();
        let printed = self.print(rows).await;
        let stored = printed.and_then(|delivery| self.file.sync_data().map(|()| delivery).map_err(failed));
        if stored.is_err() {
            self.file.set_len(bytes_before).map_err(failed)?;
        }
        self.file.unlock().map_err(failed)?;
        stored
    }

    async fn print(&self, rows: Rows) -> Result<Delivery> {
        let columns = rows.columns().to_vec();
        let printer = match self.output.format() {
            Format::Csv if self.header == Some(text::Csv::header(&columns)) => {
                Box::new(text::Csv::without_header(columns))
            }
            _ => self.output.printer(columns)?,
        };
        print(rows, printer, &self.file, Spinner::Never).await?.map_err(|error| self.output.failed(error))
    }
}
