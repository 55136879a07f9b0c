//! How wide and how deep a table can be.

use super::{Column, Kind, ROLLUP_COLUMN};
use crate::{Error, Result};

/// The most columns of a table, with each field of a struct counted as one more. MySQL allows 4,096.
///
/// Parquet's writer holds buffers for every column at once, and this many fit a memory budget of 256 MiB.
pub const MAX_COLUMNS: usize = 5000;

/// The most structs, lists and maps that one column can hold inside each other.
///
/// A struct takes four levels of JSON in an Avro schema, and readers in Rust parse 127 levels. A map takes two levels
/// in Arrow's IPC, whose readers parse 64.
pub const MAX_NESTING: usize = 30;

/// Refuses columns that are too many or too deep to store.
pub fn check_limits(columns: &[Column]) -> Result<()> {
    let mut count = 0;
    for column in columns.iter().filter(|column| column.name != ROLLUP_COLUMN) {
        let Some(fields) = count_fields(&column.kind, MAX_NESTING) else {
            return Err(Error::input(format!(
                "column `{}` nests deeper than the limit of {MAX_NESTING} levels; `exclude` it",
                column.name
            )));
        };
        count += 1 + fields;
    }
    if count > MAX_COLUMNS {
        return Err(Error::input(format!(
            "the table would have {count} columns and nested fields, and the limit is {MAX_COLUMNS}; `exclude` some"
        )));
    }
    Ok(())
}

/// The fields of all structs within a type. `None` if it has more levels than are left.
fn count_fields(kind: &Kind, levels_left: usize) -> Option<usize> {
    match kind {
        Kind::List(inner) | Kind::Map(inner) => count_fields(inner, levels_left.checked_sub(1)?),
        Kind::Struct(fields) => {
            let levels_left = levels_left.checked_sub(1)?;
            fields.iter().map(|field| Some(1 + count_fields(&field.kind, levels_left)?)).sum()
        }
        _ => Some(0),
    }
}
