//! JSON Lines, CSV, and aligned columns for people.

use std::fmt::Write;

use arrow::array::{Array, RecordBatch};
use varved_core::schema::text::{write_json_object, write_text};

use super::Printer;
use crate::{Column, Result};

/// How many rows settle the widths of the columns.
const MEASURED_ROWS: usize = 1000;
/// A longer value is printed whole, and pushes the rest of its own row along.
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

/// As PostgreSQL writes it: a null is nothing, and an empty string is `""`.
pub struct Csv {
    columns: Vec<Column>,
    out: String,
}

impl Csv {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { out: Self::header(&columns), columns }
    }

    pub fn header(columns: &[Column]) -> String {
        let names: Vec<String> =
            columns.iter().map(|column| quoted(&column.name).unwrap_or_else(|| column.name.clone())).collect();
        names.join(",") + "\n"
    }

    pub fn without_header(columns: Vec<Column>) -> Self {
        Self { out: String::new(), columns }
    }
}

/// `None` if it needs no quotes.
fn quoted(text: &str) -> Option<String> {
    (text.is_empty() || text.contains([',', '"', '\n', '\r'])).then(|| format!("\"{}\"", text.replace('"', "\"\"")))
}

impl Printer for Csv {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut value = String::new();
        for row in 0..batch.num_rows() {
            for (at, (column, array)) in self.columns.iter().zip(batch.columns()).enumerate() {
                value.clear();
                write_text(&mut value, &column.kind, array, row);
                self.out += array.is_valid(row).then(|| quoted(&value)).flatten().as_ref().unwrap_or(&value);
                self.out.push(if at + 1 == self.columns.len() { '\n' } else { ',' });
            }
        }
        self.finish()
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        Ok(std::mem::take(&mut self.out).into())
    }
}

pub struct Aligned {
    columns: Vec<Column>,
    waiting: Vec<Vec<String>>,
    widths: Option<Vec<usize>>,
}

impl Aligned {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { waiting: vec![columns.iter().map(|column| column.name.clone()).collect()], columns, widths: None }
    }
}

impl Printer for Aligned {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        for row in 0..batch.num_rows() {
            let cell = |(column, array): (&Column, &arrow::array::ArrayRef)| {
                let mut value = String::from(if array.is_null(row) { "null" } else { "" });
                write_text(&mut value, &column.kind, array, row);
                // A value must not steer the terminal.
                value
                    .chars()
                    .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
                    .collect()
            };
            self.waiting.push(self.columns.iter().zip(batch.columns()).map(cell).collect());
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
