//! Reads JSON Lines, in which each line is an object with its own set of columns.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use varved_cdc::MAX_RECORD_BYTES;
use varved_core::schema::parse::from_json;
use varved_core::{Error, Result};

use super::{
    CELL_BYTES, Cells, MAX_FILE_COLUMNS, SHEET_BYTES, Sheet, Sheets, Text, not_utf8, sheets_of, too_long, too_wide,
    unreadable,
};

struct JsonColumn {
    name: String,
    texts: Vec<Option<String>>,
    has_text: bool,
}

pub fn sheets(mut text: Text, max_rows: usize) -> Sheets {
    let mut line = 0;
    sheets_of(move || next_sheet(&mut text, &mut line, max_rows))
}

fn next_sheet(input: &mut Text, line: &mut u64, max_rows: usize) -> Result<Sheet> {
    let mut lines = Vec::new();
    let mut bytes = 0;
    let mut columns: Vec<JsonColumn> = Vec::new();
    let mut places: HashMap<String, usize> = HashMap::new();
    let mut members_by_row = Vec::new();
    while lines.len() < max_rows && bytes + lines.len() * columns.len() * CELL_BYTES < SHEET_BYTES {
        let mut raw = Vec::new();
        let read = input.take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut raw).map_err(unreadable)?;
        if read == 0 {
            break;
        }
        *line += 1;
        bytes += read;
        let at_line = |cause: &str| Error::input(format!("line {line}: {cause}"));
        let text = std::str::from_utf8(&raw).map_err(|_| not_utf8(*line))?.trim();
        if read == MAX_RECORD_BYTES {
            return Err(too_long(*line));
        }
        if text.is_empty() {
            continue;
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        let members = parser.deserialize_map(Members).and_then(|members| parser.end().map(|()| members));
        let members = members.map_err(|error| {
            at_line(&format!("it is not one JSON object; the fault is at column {}", error.column()))
        })?;
        let mut own_members = Vec::with_capacity(members.len());
        for (name, value) in members {
            let at = *places.entry(name.to_ascii_lowercase()).or_insert_with(|| {
                columns.push(JsonColumn { name, texts: vec![None; lines.len()], has_text: false });
                columns.len() - 1
            });
            if columns.len() > MAX_FILE_COLUMNS {
                return Err(too_wide());
            }
            own_members.push(at);
            let column = &mut columns[at];
            if column.texts.len() > lines.len() {
                return Err(at_line(&format!("it has `{}` twice", column.name)));
            }
            column.has_text |= value.get().starts_with(['"', '[', '{']);
            column.texts.push(from_json(value));
        }
        lines.push(*line);
        members_by_row.push(own_members);
        for column in &mut columns {
            column.texts.resize(lines.len(), None);
        }
    }
    let named_cells = |JsonColumn { name, texts, has_text }| (name, Cells::Json { texts, has_text });
    let columns = columns.into_iter().map(named_cells).collect();
    Ok(Sheet { lines, columns, members: Some(members_by_row), ..Sheet::default() })
}

/// Collects an object's members in order and unparsed, so that numbers keep every digit.
struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
