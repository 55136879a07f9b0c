//! `varved sql` runs statements from an argument, a file, stdin or a prompt.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use varved_core::config::Size;
use varved_core::env::MIN_MEMORY_BYTES;
use varved_ingest::sheet::utf8_reader;
use varved_sql::query::{is_query, parse};

use super::log::note;
use super::output::Output;
use super::place::WarehouseArgument;
use super::progress::with_spinner;
use super::trim::{Trim, keep_within};
use crate::{Error, Result};

#[derive(Args)]
pub struct Sql {
    #[command(flatten)]
    warehouse: WarehouseArgument,
    /// The statements to run, separated by `;` [default: those on stdin, or a prompt]
    query: Option<String>,
    /// Read the statements from this file
    #[arg(long, value_name = "FILE", conflicts_with = "query")]
    file: Option<PathBuf>,
    /// The memory budget. Sorts, joins and aggregates that need more spill to disk
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = |text: &str| Size::try_from(text.to_string()))]
    memory: Size,
    #[command(flatten)]
    output: Output,
}

impl Sql {
    pub async fn run(self, trim: Trim) -> Result<()> {
        let budget_bytes = (self.memory.0 as usize).max(MIN_MEMORY_BYTES);
        std::thread::spawn(move || keep_within(budget_bytes, trim));
        let mut session = crate::Sql::open_in(self.warehouse.storage()?, budget_bytes)?;
        let text = match (&self.query, &self.file) {
            (Some(query), _) => io::read_to_string(utf8_reader(query.as_bytes())),
            (_, Some(path)) => File::open(path).map(utf8_reader).and_then(io::read_to_string),
            _ if io::stdin().is_terminal() => return self.prompt(&mut session).await,
            _ => io::read_to_string(utf8_reader(io::stdin())),
        };
        let text = text.map_err(|error| Error::input(format!("cannot read the statements: {error}")))?;
        self.answer(&mut session, &text).await
    }

    async fn answer(&self, session: &mut crate::Sql, text: &str) -> Result<()> {
        let statements = parse(text)?;
        if statements.iter().filter(|statement| is_query(statement)).count() > 1 && self.output.holds_one_result() {
            return Err(Error::config("a file, Parquet and Arrow hold the rows of one query; run the others apart"));
        }
        for statement in statements {
            if let Some(rows) = with_spinner("querying", session.execute(statement)).await? {
                self.output.rows(rows).await?;
            }
        }
        Ok(())
    }

    async fn prompt(&self, session: &mut crate::Sql) -> Result<()> {
        let mut editor = DefaultEditor::new().map_err(Error::input)?;
        let mut text = String::new();
        note!("End a statement with `;`. Try SHOW TABLES; and leave with Ctrl-D.");
        loop {
            match editor.readline(if text.is_empty() { "varved> " } else { "     -> " }) {
                Ok(line) if ["\\q", "quit", "exit"].contains(&line.trim().trim_end_matches(';')) => return Ok(()),
                Ok(line) => text = format!("{text}\n{line}").trim().into(),
                Err(ReadlineError::Interrupted) => text.clear(),
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(Error::input(error)),
            }
            if !text.ends_with(';') {
                continue;
            }
            editor.add_history_entry(&text).map_err(Error::input)?;
            tokio::select! {
                answered = self.answer(session, &text) => answered.unwrap_or_else(|error| note!("error: {error}")),
                _ = tokio::signal::ctrl_c() => note!("cancelled"),
            }
            text.clear();
        }
    }
}
