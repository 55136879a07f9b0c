//! JSON Lines: an object a line. A member that a line lacks is null.

use std::io::{BufRead, Read};

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Cells, SHEET_BYTES, SHEET_ROWS, Sheet, Sheets, Text, not_utf8, sheets_of, unreadable};
use crate::cdc::MAX_RECORD_BYTES;
use crate::error::{Error, Result};
use crate::schema::parse::from_json;

pub fn sheets(mut text: Text) -> Sheets {
    let mut line = 0;
    sheets_of(move || next_sheet(&mut text, &mut line))
}

fn next_sheet(input: &mut Text, line: &mut u64) -> Result<Sheet> {
    let (mut lines, mut bytes) = (Vec::new(), 0);
    let mut columns: Vec<(String, Vec<Option<String>>, bool)> = Vec::new();
    while lines.len() < SHEET_ROWS && bytes < SHEET_BYTES {
        let mut raw = Vec::new();
        let read = input.take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut raw).map_err(unreadable)?;
        (*line, bytes) = (*line + u64::from(read > 0), bytes + read);
        let refuse = |cause: &str| Error::input(format!("line {line}: {cause}"));
        let text = match std::str::from_utf8(&raw).map_err(|_| not_utf8(*line))?.trim() {
            _ if read == 0 => break,
            _ if read == MAX_RECORD_BYTES => {
                return Err(refuse(&format!("it is longer than {} MiB", MAX_RECORD_BYTES >> 20)));
            }
            "" => continue,
            text => text,
        };
        let mut parser = serde_json::Deserializer::from_str(text);
        let members = parser.deserialize_map(Members).and_then(|members| parser.end().map(|()| members));
        let members = members.map_err(|error| {
            refuse(&format!("it is not one JSON object; the fault is at column {}", error.column()))
        })?;
        for (name, value) in members {
            let at = columns.iter().position(|(known, ..)| known.eq_ignore_ascii_case(&name)).unwrap_or_else(|| {
                columns.push((name, vec![None; lines.len()], false));
                columns.len() - 1
            });
            let (name, cells, has_text) = &mut columns[at];
            if cells.len() > lines.len() {
                return Err(refuse(&format!("it has `{name}` twice")));
            }
            *has_text |= value.get().starts_with(['"', '[', '{']);
            cells.push(from_json(value));
        }
        lines.push(*line);
        columns.iter_mut().for_each(|(_, cells, _)| cells.resize(lines.len(), None));
    }
    Ok(Sheet {
        lines,
        columns: columns.into_iter().map(|(name, cells, has_text)| (name, Cells::Json(cells, has_text))).collect(),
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
