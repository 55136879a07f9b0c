//! Records of any shape that the source has had, as rows of the table's schema.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::SchemaRef;
use varved_core::changes::{ChangeBatch, NewNames, Op};
use varved_core::schema::{Column, ColumnIndex, Schema, arrow_schema, conform, convert};
use varved_core::{Result, position};

use super::names::under_table_names;
use super::{Span, keys};

/// Renames, converts and fills the columns of runs, until they have one schema.
pub struct Adapter<'a> {
    schema: &'a Arc<Schema>,
    /// Shared by all adapted runs, since for a wide table it is larger than a short run's rows.
    arrow_schema: SchemaRef,
    topic: &'a str,
}

impl<'a> Adapter<'a> {
    /// The schema must have followed every run that it is given.
    pub fn new(schema: &'a Arc<Schema>, topic: &'a str) -> Self {
        Self { schema, arrow_schema: arrow_schema(&schema.columns), topic }
    }

    /// Gives a run the schema, unless it has the table's columns already, or its records have no key.
    pub fn adapt(&self, part: &mut ChangeBatch, is_routed: bool) -> Result<()> {
        if !self.schema.is_defined() || !part.schema.is_defined() {
            return Ok(());
        }
        let span = Span::of(part, is_routed);
        let names = under_table_names(self.schema, part, &span);
        if names.is_empty() && self.fits(&part.schema, &span) {
            return Ok(());
        }
        let mut adapted = self.adapted(part, &names, &span)?;
        let notes = adapted.events.iter_mut().flat_map(|event| &mut event.note);
        for row in notes.filter(|note| note.former_key.is_some()).flat_map(|note| &mut Arc::make_mut(note).former_key) {
            *row = self.adapted(row, &names, &span)?;
        }
        *part = adapted;
        Ok(())
    }

    fn adapted(&self, part: &ChangeBatch, names: &NewNames, span: &Span) -> Result<ChangeBatch> {
        let mut named = part.clone().with_names(names)?;
        let is_given_up = keys::is_given_up(self.schema, &named.schema, span);
        if is_given_up {
            for event in named.events.iter_mut().filter(|event| event.op != Op::Refused) {
                event.op = Op::Skip;
            }
        }
        let places = ColumnIndex::of(if is_given_up { &[] } else { &named.schema.columns });
        let mut columns = Vec::new();
        let mut arrays = Vec::new();
        for column in &self.schema.columns {
            if let Some(array) = self.values(column, &named, places.find(&column.name), span)? {
                columns.push(column.clone());
                arrays.push(array);
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(named.len()));
        let rows = RecordBatch::try_new_with_options(arrow_schema(&columns), arrays, &options)?;
        named.rows = conform(&rows, &self.arrow_schema)?;
        let sent = std::mem::replace(&mut named.schema, self.schema.clone());
        let has_labels = sent.key.len() > 1 || sent.labels_key;
        if !self.schema.has_keys_of(&sent) || (has_labels && sent.key != part.schema.key) {
            keys::rekey(&mut named, &sent.key, self.topic)?;
        }
        Ok(named)
    }

    /// Whether a run is in the table's schema as it is.
    fn fits(&self, incoming: &Schema, span: &Span) -> bool {
        let is_same = |(stored, sent): (&Column, &Column)| {
            stored.name == sent.name
                && stored.kind == sent.kind
                && !position::precedes(span.earliest, self.absent(stored))
        };
        self.schema.columns.len() == incoming.columns.len()
            && self.schema.columns.iter().zip(&incoming.columns).all(is_same)
            && self.schema.has_keys_of(incoming)
            && !keys::is_given_up(self.schema, incoming, span)
    }

    /// The position before which a value under this column's name belongs to another column.
    fn absent(&self, column: &Column) -> Option<&str> {
        let absent = self.schema.lineage.lives.get(&column.name)?.absent.as_deref()?;
        if self.schema.key.contains(&column.name) { None } else { Some(absent) }
    }

    /// A column's values in these records, which hold it at `place` if at all. `None` if all are null.
    fn values(
        &self,
        column: &Column,
        part: &ChangeBatch,
        place: Option<usize>,
        span: &Span,
    ) -> Result<Option<ArrayRef>> {
        let absent = self.absent(column);
        let fill = self.schema.lineage.fill(&column.name);
        let place = match place {
            Some(place) if !span.precedes(absent) => place,
            _ => {
                let has_older_rows =
                    part.schema.sent.is_some() && part.events.iter().any(|event| event.op == Op::Upsert);
                if fill.is_value() && has_older_rows {
                    return fill.array(column, part.len()).map(Some);
                }
                return Ok(None);
            }
        };
        let values = convert(part.rows.column(place), &part.schema.columns[place].kind, column)?;
        if !position::precedes(span.earliest, absent) {
            return Ok(Some(values));
        }
        let is_outdated: Vec<bool> =
            part.positions.iter().map(|position| position::precedes(position, absent)).collect();
        Ok(Some(zip(&BooleanArray::from(is_outdated), &fill.array(column, part.len())?, &values)?))
    }
}
