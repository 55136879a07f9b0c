//! Giving decoded records the names and types that a table's settings ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};

use super::ChangeBatch;
use crate::config::{Rollup, Settings};
use crate::error::Remedy;
use crate::schema::decimal::MAX_PRECISION;
use crate::schema::{Column, ColumnIndex, Kind, ROLLUP_COLUMN, Schema, arrow_schema, conform};
use crate::{Error, Result};

/// For each column whose name changes, its new name, or none if it is left out.
pub type NewNames = BTreeMap<String, Option<String>>;

impl ChangeBatch {
    /// The same changes in the types that hold a rollup's results.
    pub fn for_rollup(mut self, settings: &Settings) -> Result<Self> {
        if settings.rollup.is_empty() {
            return Ok(self);
        }
        let mut schema = Schema::clone(&self.schema);
        let mut needs_state = false;
        for column in schema.columns.iter_mut().filter(|column| column.kind.is_number()) {
            column.kind = match (settings.rollup.get(&column.name), &column.kind) {
                (None | Some(Rollup::Min | Rollup::Max), _) => continue,
                (Some(Rollup::Sum), Kind::Int | Kind::Long) => Kind::Long,
                (Some(Rollup::Sum), Kind::Decimal(_, scale)) => Kind::Decimal(MAX_PRECISION, *scale),
                _ => Kind::Double,
            };
            needs_state |= column.kind == Kind::Double;
        }
        if needs_state && schema.index_of(ROLLUP_COLUMN).is_none() {
            schema.columns.push(Column::new(ROLLUP_COLUMN, Kind::String));
        }
        self.rows = conform(&self.rows, &arrow_schema(&schema.columns))?;
        Ok(Self { schema: Arc::new(schema), ..self })
    }

    /// The same changes under the names that `alter` has given their columns, and without those that it has dropped.
    pub fn as_altered(self, settings: &Settings) -> Result<Self> {
        if settings.renamed.is_empty() {
            return Ok(self);
        }
        let names = altered_names(settings, &self.schema)?;
        self.with_names(&names)
    }

    pub fn with_names(mut self, names: &NewNames) -> Result<Self> {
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

/// The names that `alter` has given these columns. Fails if two of them would get the same name.
fn altered_names(settings: &Settings, incoming: &Schema) -> Result<NewNames> {
    let places = ColumnIndex::of(&incoming.columns);
    let mut names = NewNames::new();
    for (source, now) in &settings.renamed {
        let Some(place) = places.find(source) else { continue };
        // After `alter --drop b --rename a=b`, the table's `b` is the source's `a`, or its `b` once `a` is no longer
        // sent.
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
