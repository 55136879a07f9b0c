//! Prints rows, in any of the five formats, to stdout or to a file.

mod binary;
mod feed;
mod job;
mod listing;
mod text;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use clap::{Args, ValueEnum};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::progress::Bar;
use crate::{Column, Error, Result, Rows};

#[derive(Args, Default)]
pub struct Output {
    /// The output format [default: from the extension of --output, or else table]
    #[arg(long, short, value_enum)]
    format: Option<Format>,
    /// Write to this file instead of stdout. The file appears only once it is complete
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Csv,
    Parquet,
    /// Arrow IPC: the stream format on stdout, the file format in a file
    Arrow,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Complete,
    /// The reader closed the pipe before the end, as `head` does.
    ClosedEarly,
}

/// How long a spinner may show. It must not mix with rows on the screen, and a pipe may lead to the screen too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spinner {
    Never,
    UntilOutput,
    Throughout,
}

impl Spinner {
    fn beside_stdout() -> Self {
        if stdout().and_then(|stdout| stdout.metadata()).is_ok_and(|found| found.is_file()) {
            Self::Throughout
        } else {
            Self::UntilOutput
        }
    }
}

/// Unlike [`io::stdout`], this reports a write to a descriptor that is not open for writing.
fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

/// Turns batches into bytes.
trait Printer {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>>;

    fn finish(&mut self) -> Result<Vec<u8>>;
}

impl Output {
    fn format(&self) -> Format {
        let by_name = || Format::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok();
        self.format.or_else(by_name).unwrap_or(Format::Table)
    }

    /// Whether the output goes to a file or is in a format for programs, which expect it even if it has no rows.
    pub fn is_for_programs(&self) -> bool {
        self.format() != Format::Table || self.output.is_some()
    }

    /// Whether the output is a table for a person to read.
    pub fn is_for_people(&self) -> bool {
        self.format() == Format::Table
    }

    /// Whether a second result would overwrite or corrupt the first.
    pub fn holds_one_result(&self) -> bool {
        self.path().is_some() || matches!(self.format(), Format::Parquet | Format::Arrow)
    }

    /// Prints items as rows. `columns` names their fields, in the style of the `columns` setting.
    pub async fn list(&self, columns: &str, items: Vec<impl Serialize + Send + 'static>) -> Result<()> {
        let values = stream::iter(items).map(|item| serde_json::to_value(item).map_err(Error::internal));
        self.stream(columns, values.boxed()).await
    }

    pub async fn stream(&self, columns: &str, items: BoxStream<'static, Result<serde_json::Value>>) -> Result<()> {
        self.rows(listing::rows(columns, items)?).await
    }

    pub async fn rows(&self, rows: Rows) -> Result<()> {
        self.deliver(rows).await.map(drop)
    }

    /// Prints the rows, and says whether the reader took them all. A file is on disk when this returns.
    pub async fn deliver(&self, rows: Rows) -> Result<Delivery> {
        let printer = self.printer(rows.columns().to_vec())?;
        let failed = |error| self.failed(error);
        let Some(path) = self.path() else {
            return print(rows, printer, stdout().map_err(failed)?, Spinner::beside_stdout()).await?.map_err(failed);
        };
        // A device or a pipe must be written to, not replaced.
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            let device = File::create(path).map_err(failed)?;
            return print(rows, printer, device, Spinner::UntilOutput).await?.map_err(failed);
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let draft = tempfile::Builder::new()
            .prefix(".varved")
            .make_in(folder, |path| File::create_new(path))
            .map_err(failed)?;
        let delivery = print(rows, printer, draft.as_file(), Spinner::Throughout).await?.map_err(failed)?;
        draft.as_file().sync_data().map_err(failed)?;
        draft.persist(path).map_err(|error| failed(error.error))?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)?;
        Ok(delivery)
    }

    fn path(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| path.as_os_str() != "-")
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::input(format!("cannot write {}: {error}", self.path().unwrap_or(Path::new("the output")).display()))
    }

    fn printer(&self, columns: Vec<Column>) -> Result<Box<dyn Printer>> {
        let is_binary = matches!(self.format(), Format::Parquet | Format::Arrow);
        if is_binary && self.path().is_none() && io::stdout().is_terminal() {
            return Err(Error::config("this format is no text; give --output FILE"));
        }
        self.printer_of(self.format(), columns)
    }

    fn printer_of(&self, format: Format, columns: Vec<Column>) -> Result<Box<dyn Printer>> {
        Ok(match format {
            Format::Table => Box::new(text::Aligned::new(columns)),
            Format::Jsonl => Box::new(text::JsonLines(columns)),
            Format::Csv => Box::new(text::Csv::new(columns)),

            Format::Parquet => binary::parquet(&columns)?,
            Format::Arrow if self.output.is_some() => binary::arrow_file(&columns)?,
            Format::Arrow => binary::arrow_stream(&columns)?,
        })
    }
}

/// Prints a line of plain text to stdout. A closed pipe is no error.
pub fn print_line(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Output::default().failed(error)),
        _ => Ok(()),
    }
}

/// Writes all rows to `out`. The outer error comes from reading or formatting them, and the inner one from `out`.
async fn print(
    mut rows: Rows,
    mut printer: Box<dyn Printer>,
    out: impl Write,
    spinner: Spinner,
) -> Result<io::Result<Delivery>> {
    let mut out = BufWriter::new(out);
    let mut written = Ok(());
    let mut bar = if spinner == Spinner::Never { None } else { Some(Bar::spinner("reading")) };
    while written.is_ok()
        && let Some(batch) = rows.try_next().await?
    {
        let bytes = printer.batch(&batch)?;
        if spinner == Spinner::UntilOutput && !bytes.is_empty() {
            bar = None;
        }
        if let Some(bar) = &bar {
            bar.add_rows(batch.num_rows());
        }
        written = out.write_all(&bytes);
    }
    drop(bar);
    let last = printer.finish()?;
    Ok(match written.and_then(|()| out.write_all(&last)).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Delivery::ClosedEarly),
        written => written.map(|()| Delivery::Complete),
    })
}
