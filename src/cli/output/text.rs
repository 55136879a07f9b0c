//! Prints rows as JSON Lines, as CSV, or in aligned columns for people.

use std::borrow::Cow;
use std::fmt::Write;

use arrow::array::{Array, ArrayRef, RecordBatch};
use varved_core::schema::text::{write_json_object, write_text};

use super::Printer;
use crate::{Column, Result};

/// How many rows settle the widths of the columns.
const MEASURED_ROWS: usize = 1000;
/// The widest that a column is padded. A longer value is printed whole, and shifts the rest of its own row.
const MAX_WIDTH: usize = 100;

pub struct JsonLines(pub Vec<Column>);

impl Printer for JsonLines {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut out = String::new();
        for row in 0..batch.num_rows() {
            write_json_object(&mut out, &self.0, batch.columns(), row);
            out.push('\n');
        }
        Ok(out.into())
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// CSV as PostgreSQL writes it: a null is an empty field, and an empty string is `""`.
pub struct Csv {
    columns: Vec<Column>,
    out: String,
}

impl Csv {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { out: Self::header(&columns), columns }
    }

    pub fn header(columns: &[Column]) -> String {
        let names: Vec<Cow<str>> = columns.iter().map(|column| csv_field(&column.name)).collect();
        names.join(",") + "\n"
    }

    pub fn without_header(columns: Vec<Column>) -> Self {
        Self { out: String::new(), columns }
    }
}

/// The text as a CSV field, in quotes only if it needs them.
fn csv_field(text: &str) -> Cow<'_, str> {
    if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
        return format!("\"{}\"", text.replace('"', "\"\"")).into();
    }
    text.into()
}

impl Printer for Csv {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut value = String::new();
        for row in 0..batch.num_rows() {
            for (at, (column, array)) in self.columns.iter().zip(batch.columns()).enumerate() {
                if array.is_valid(row) {
                    value.clear();
                    write_text(&mut value, &column.kind, array, row);
                    self.out += &csv_field(&value);
                }
                self.out.push(if at + 1 == self.columns.len() { '\n' } else { ',' });
            }
        }
        self.finish()
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        Ok(std::mem::take(&mut self.out).into())
    }
}

/// Aligned columns. The first rows are held back until they have settled the widths.
pub struct Aligned {
    columns: Vec<Column>,
    /// The rows that are not printed yet, which at first include the header.
    waiting: Vec<Vec<String>>,
    widths: Option<Vec<usize>>,
}

impl Aligned {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { waiting: vec![columns.iter().map(|column| column.name.clone()).collect()], columns, widths: None }
    }
}

/// A value for the screen. Control characters are escaped, so that data cannot send commands to the terminal.
fn screen_text(column: &Column, array: &ArrayRef, row: usize) -> String {
    if array.is_null(row) {
        return "null".into();
    }
    let mut value = String::new();
    write_text(&mut value, &column.kind, array, row);
    let mut shown = String::with_capacity(value.len());
    for letter in value.chars() {
        if letter.is_control() {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}

impl Printer for Aligned {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        for row in 0..batch.num_rows() {
            let cells = self.columns.iter().zip(batch.columns()).map(|(column, array)| screen_text(column, array, row));
            self.waiting.push(cells.collect());
        }
        if self.widths.is_none() && self.waiting.len() < MEASURED_ROWS { Ok(Vec::new()) } else { self.finish() }
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        let widths = self.widths.get_or_insert_with(|| {
            let width =
                |at: usize| self.waiting.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(MAX_WIDTH);
            let widths: Vec<usize> = (0..self.columns.len()).map(width).collect();
            self.waiting.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
            widths
        });
        let mut out = String::new();
        for row in self.waiting.drain(..) {
            for (at, (value, width)) in row.iter().zip(widths.iter()).enumerate() {
                let _ = if at + 1 == row.len() { writeln!(out, "{value}") } else { write!(out, "{value:width$}  ") };
            }
        }
        Ok(out.into())
    }
}
