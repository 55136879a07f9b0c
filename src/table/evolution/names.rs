//! The table's name for each of a record's columns.
//!
//! `alter` records its renames and drops in the settings, which the decoder applies. The source's own renames are in the
//! table's lineage, and apply when records are committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};

use super::Span;
use crate::config::Settings;
use crate::error::{Error, Remedy, Result};
use crate::schema::{Places, Schema, arrow_schema};
use crate::table::{Changes, Op};

/// For each column whose name changes, its new name, or none if it is left out.
pub type NewNames = BTreeMap<String, Option<String>>;

impl Changes {
    /// The same changes under the names that `alter` has given their columns, and without those that it has dropped.
    pub fn as_altered(self, settings: &Settings) -> Result<Self> {
        if settings.renamed.is_empty() {
            return Ok(self);
        }
        let names = altered_names(settings, &self.schema)?;
        self.with_names(&names)
    }

    pub(super) fn with_names(mut self, names: &NewNames) -> Result<Self> {
        if names.is_empty() {
            return Ok(self);
        }
        let new_name = |name: &String| names.get(name).cloned().unwrap_or_else(|| Some(name.clone()));
        let mut schema = Schema::clone(&self.schema);
        schema.columns.clear();
        let mut arrays = Vec::new();
        for (column, array) in self.schema.columns.iter().zip(self.rows.columns()) {
            let Some(name) = new_name(&column.name) else { continue };
            let mut column = column.clone();
            column.name = name;
            schema.columns.push(column);
            arrays.push(array.clone());
        }
        schema.key = schema.key.iter().filter_map(new_name).collect();
        for sent in schema.sent.iter_mut().flat_map(|sent| &mut Arc::make_mut(sent).columns) {
            sent.stored_as = sent.stored_as.as_ref().and_then(new_name);
        }
        for note in self.events.iter_mut().flat_map(|event| &mut event.note).map(Arc::make_mut) {
            note.unavailable = note.unavailable.iter().filter_map(new_name).collect();
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.len()));
        self.rows = RecordBatch::try_new_with_options(arrow_schema(&schema.columns), arrays, &options)?;
        self.schema = Arc::new(schema);
        Ok(self)
    }
}

fn altered_names(settings: &Settings, incoming: &Schema) -> Result<NewNames> {
    let places = Places::of(&incoming.columns);
    let mut names = NewNames::new();
    for (source, now) in &settings.renamed {
        let Some(place) = places.find(source) else { continue };
        // After `alter --drop b --rename a=b`, the table's `b` is the source's `a`, or its `b` once `a` is no longer sent.
        let mut heirs = settings.renamed.iter().filter(|(_, now)| now.as_ref() == Some(source)).peekable();
        let is_inherited = now.is_none() && heirs.peek().is_some() && !heirs.any(|(heir, _)| places.has(heir));
        if !is_inherited {
            names.insert(incoming.columns[place].name.clone(), now.clone());
        }
    }
    let mut taken = BTreeMap::new();
    for source in incoming.columns.iter().map(|column| &column.name) {
        let Some(name) = names.get(source).map_or(Some(source), Option::as_ref) else { continue };
        if let Some(other) = taken.insert(name.to_ascii_lowercase(), source) {
            let rename = Remedy::new("alter", &["--rename", &format!("{name}={name}_1")]);
            return Err(Error::input(format!(
                "the source's `{other}` and `{source}` would both be stored as `{name}`; give the table's column \
                 another name, as {rename} does"
            ))
            .with_remedies([rename]));
        }
    }
    Ok(names)
}

/// What gives records the table's names, and leaves them only the columns that they say something about.
///
/// A run of tombstones and refused records shows no more than the key.
pub fn under_table_names(table: &Schema, part: &Changes, span: &Span) -> NewNames {
    let incoming = &part.schema;
    let mut names = NewNames::new();
    let stored = Places::of(&table.columns);
    for column in &incoming.columns {
        let name = stored.find(&column.name).map(|place| &table.columns[place].name);
        if let Some(name) = name.filter(|name| **name != column.name) {
            names.insert(column.name.clone(), Some(name.clone()));
        }
    }
    if !table.lineage.aliases.is_empty() {
        let places = Places::of(&incoming.columns);
        for alias in table.lineage.aliases.iter().rev().filter(|alias| !span.passes(alias.until.as_deref())) {
            let is_taken = places.has(&alias.column) || names.values().flatten().any(|name| *name == alias.column);
            if let Some(place) = places.find(&alias.name).filter(|_| !is_taken) {
                let name = stored.has(&alias.column).then(|| alias.column.clone());
                names.insert(incoming.columns[place].name.clone(), name);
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
