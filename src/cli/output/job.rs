//! Piping rows into a command of the user's.

use std::ffi::OsString;
use std::io;
use std::process::{Command, Stdio};

use super::{Delivery, Format, Output, Spinner, print};
use crate::cli::log::note;
use crate::{Error, Result, Rows};

impl Output {
    /// Runs a program with the rows on its stdin. Fails unless it exits 0.
    pub async fn pipe_into(&self, words: &[OsString], rows: Rows) -> Result<()> {
        let (program, arguments) = words.split_first().ok_or_else(|| Error::config("give a command after `--`"))?;
        let name = program.display();
        let failed = |error: io::Error| Error::input(format!("cannot run {name}: {error}"));
        let printer = self.printer_of(self.format.unwrap_or(Format::Jsonl), rows.columns().to_vec())?;
        let mut job = Command::new(program).args(arguments).stdin(Stdio::piped()).spawn().map_err(failed)?;
        let stdin = job.stdin.take().ok_or_else(|| Error::internal("a job has no stdin"))?;
        let delivery = print(rows, printer, &stdin, Spinner::Never).await.and_then(|written| written.map_err(failed));
        if delivery.is_err() {
            // The end of its input would tell the job that it has had all the rows.
            let _ = job.kill();
        }
        drop(stdin);
        let status = tokio::task::spawn_blocking(move || job.wait()).await.map_err(Error::internal)?.map_err(failed)?;
        let delivery = delivery?;
        if !status.success() {
            return Err(Error::input(format!("{name} has failed with {status}")));
        }
        if delivery == Delivery::ClosedEarly {
            note!("{name} has succeeded without reading all the changes");
        }
        Ok(())
    }
}
