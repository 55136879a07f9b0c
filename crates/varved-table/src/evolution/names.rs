//! The table's name for each of a record's columns.
//!
//! `alter` records its renames and drops in the settings, which the decoder applies. The source's own renames are in
//! the table's lineage, and apply when records are committed.

use arrow::array::Array;
use varved_core::changes::{ChangeBatch, NewNames, Op};
use varved_core::schema::{ColumnIndex, ColumnOrigin, Schema};

use super::Span;

/// The renames that give records the table's names, and leave them only the columns that they say something about.
///
/// A run of tombstones and refused records shows no more than the key.
pub fn under_table_names(table: &Schema, part: &ChangeBatch, span: &Span) -> NewNames {
    let incoming = &part.schema;
    let mut names = NewNames::new();
    let stored = ColumnIndex::of(&table.columns);
    for column in &incoming.columns {
        let name = stored.find(&column.name).map(|place| &table.columns[place].name);
        if let Some(name) = name.filter(|name| **name != column.name) {
            names.insert(column.name.clone(), Some(name.clone()));
        }
    }
    if !table.lineage.aliases.is_empty() {
        let places = ColumnIndex::of(&incoming.columns);
        for alias in table.lineage.aliases.iter().rev().filter(|alias| !span.passes(alias.until.as_deref())) {
            let is_taken = places.has(&alias.column) || names.values().flatten().any(|name| *name == alias.column);
            if !is_taken && let Some(place) = places.find(&alias.name) {
                let name = stored.has(&alias.column).then(|| alias.column.clone());
                names.insert(incoming.columns[place].name.clone(), name);
            }
        }
    }
    if incoming.column_origin() == ColumnOrigin::OneDocument {
        // The flattening transform calls every null a string, which must not become the column's type.
        for (column, values) in incoming.columns.iter().zip(part.rows.columns()) {
            if values.null_count() == values.len() && !incoming.key.contains(&column.name) {
                names.insert(column.name.clone(), None);
            }
        }
    }
    if span.is_empty() {
        let has_keys = table.has_keys_of(incoming) || part.events.iter().any(|event| event.op == Op::Tombstone);
        let unshown = incoming.columns.iter().filter(|column| !(has_keys && incoming.key.contains(&column.name)));
        names.extend(unshown.map(|column| (column.name.clone(), None)));
    }
    names
}
