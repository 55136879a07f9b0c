//! JSON Lines: an object a line.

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

pub fn sheets(mut text: Text, most_rows: usize) -> Sheets {
    let mut line = 0;
    sheets_of(move || next_sheet(&mut text, &mut line, most_rows))
}

fn next_sheet(input: &mut Text, line: &mut u64, most_rows: usize) -> Result<Sheet> {
    let (mut lines, mut bytes) = (Vec::new(), 0);
    let mut columns: Vec<(String, Vec<Option<String>>, bool)> = Vec::new();
    let mut places: HashMap<String, usize> = HashMap::new();
    let mut members_by_row = Vec::new();
    while lines.len() < most_rows && bytes + lines.len() * columns.len() * CELL_BYTES < SHEET_BYTES {
        let mut raw = Vec::new();
        let read = input.take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut raw).map_err(unreadable)?;
        (*line, bytes) = (*line + u64::from(read > 0), bytes + read);
        let refuse = |cause: &str| Error::input(format!("line {line}: {cause}"));
        let text = match std::str::from_utf8(&raw).map_err(|_| not_utf8(*line))?.trim() {
            _ if read == 0 => break,
            _ if read == MAX_RECORD_BYTES => return Err(too_long(*line)),
            "" => continue,
            text => text,
        };
        let mut parser = serde_json::Deserializer::from_str(text);
        let members = parser.deserialize_map(Members).and_then(|members| parser.end().map(|()| members));
        let members = members.map_err(|error| {
            refuse(&format!("it is not one JSON object; the fault is at column {}", error.column()))
        })?;
        let mut own_members = Vec::with_capacity(members.len());
        for (name, value) in members {
            let at = *places.entry(name.to_ascii_lowercase()).or_insert_with(|| {
                columns.push((name, vec![None; lines.len()], false));
                columns.len() - 1
            });
            if columns.len() > MAX_FILE_COLUMNS {
                return Err(too_wide());
            }
            own_members.push(at);
            let (name, cells, has_text) = &mut columns[at];
            if cells.len() > lines.len() {
                return Err(refuse(&format!("it has `{name}` twice")));
            }
            *has_text |= value.get().starts_with(['"', '[', '{']);
            cells.push(from_json(value));
        }
        lines.push(*line);
        members_by_row.push(own_members);
        columns.iter_mut().for_each(|(_, cells, _)| cells.resize(lines.len(), None));
    }
    Ok(Sheet {
        lines,
        columns: columns.into_iter().map(|(name, cells, has_text)| (name, Cells::Json(cells, has_text))).collect(),
        members: Some(members_by_row),
        ..Sheet::default()
    })
}

/// Keeps an object's members in order, and as they are written.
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
