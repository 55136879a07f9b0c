//! Reads a list of keys: record keys, one on each line, or any file of rows that has the key's columns.

use std::io;
use std::path::Path;

use arrow::array::ArrayRef;
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, Schema, convert, parse, stored_name};
use varved_core::{Error, Result};

use super::{Cells, RowFile, SHEET_ROWS, Sheet, Totals, unreadable, utf8_reader};

/// The record keys that a file lists, for a table with this schema.
pub fn keys_in(path: &Path, schema: &Schema) -> Result<Vec<String>> {
    let file = RowFile::open(path)?;
    let read = || {
        let columns = schema.key.iter().map(|name| schema.find(name).cloned()).collect::<Result<_>>()?;
        let key_schema = Schema { columns, ..schema.clone() };
        let Ok(pass) = file.read(&schema.key, Totals::Keep, SHEET_ROWS) else {
            return keys_on_lines(&file, &key_schema);
        };
        let mut keys = Vec::new();
        for sheet in pass.sheets {
            keys.extend(keys_of_rows(&sheet?, &key_schema)?);
        }
        Ok(keys)
    };
    read().map_err(|error: Error| error.within(&file.name))
}

/// A spreadsheet may have quoted each key, and put empty cells after it.
fn keys_on_lines(file: &RowFile, schema: &Schema) -> Result<Vec<String>> {
    let text = io::read_to_string(utf8_reader(file.rewound()?)).map_err(unreadable)?;
    let codec = KeyCodec::new(schema)?;
    let mut keys = Vec::new();
    for (line, text) in (1..).zip(text.replace("\r\n", "\n").split(['\r', '\n'])) {
        let cell = text.trim_start().trim_end_matches([',', ';', '\t', ' ']);
        let quoted = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"'));
        let key = quoted.map_or_else(|| cell.to_string(), |quoted| quoted.replace("\"\"", "\""));
        if key.is_empty() {
            continue;
        }
        if codec.parse(&key).is_none() {
            return Err(Error::config(format!(
                "line {line}: `{key:.100}` is no key of this table, and no header names the key ({})",
                schema.key.join(", ")
            )));
        }
        keys.push(key);
    }
    Ok(keys)
}

fn keys_of_rows(sheet: &Sheet, schema: &Schema) -> Result<Vec<String>> {
    let values: Vec<ArrayRef> = schema.columns.iter().map(|column| values_of(sheet, column)).collect::<Result<_>>()?;
    let keys = KeyCodec::new(schema)?.record_keys_if_any(&values, sheet.lines.len());
    Ok(keys.iter().flatten().map(String::from).collect())
}

fn values_of(sheet: &Sheet, column: &Column) -> Result<ArrayRef> {
    let Column { name, kind, .. } = column;
    let found = sheet.columns.iter().find(|(its_name, _)| stored_name(its_name).eq_ignore_ascii_case(name));
    match found.map(|(_, cells)| cells) {
        None => Err(Error::input(format!("it lacks the key's column `{name}`"))),
        Some(Cells::Parquet(its_kind, values)) => convert(values, its_kind, column),
        Some(Cells::Csv(texts) | Cells::Json { texts, .. }) => {
            let trimmed = |text: &Option<String>| {
                text.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(String::from)
            };
            let texts: Vec<Option<String>> = texts.iter().map(trimmed).collect();
            parse::column(kind, &texts).map_err(|_| {
                let bad = (0..texts.len()).find(|&row| parse::column(kind, &texts[row..=row]).is_err()).unwrap_or(0);
                Error::input(format!("line {}: its `{name}` is no {kind}", sheet.lines[bad]))
            })
        }
    }
}
