//! Giving decoded records the types that the `types` setting and `alter --type` ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::nullif;

use super::{ChangeBatch, Event, Op};
use crate::Result;
use crate::config::Settings;
use crate::schema::retype::{Evaluate, Excess, Retyped, retype};
use crate::schema::{Column, Schema, arrow_schema};

/// The rows that have a value which its new type does not hold, each with the reason for its dead letter.
pub type Misfits = BTreeMap<usize, String>;

impl ChangeBatch {
    /// The same changes in the types that the settings give their columns. The caller must refuse the misfits.
    pub fn retyped(self, settings: &Settings, evaluate: Option<Evaluate>) -> Result<(Self, Misfits)> {
        let mut misfits = Misfits::new();
        if settings.types.is_empty() && settings.conversions.is_empty() {
            return Ok((self, misfits));
        }
        let mut schema = Schema::clone(&self.schema);
        let mut arrays = self.rows.columns().to_vec();
        for (place, sent) in self.schema.columns.iter().enumerate() {
            let known = settings.conversion_of(&sent.name);
            let conversion = known.filter(|conversion| conversion.applies_to(sent));
            if let (Some(followed), None, Some(shape)) = (known, conversion, &mut schema.sent) {
                let columns = Arc::make_mut(shape).columns.iter_mut();
                for column in columns.filter(|column| column.stored_as.as_ref() == Some(&sent.name)) {
                    column.converted_to = Some(followed.to.clone());
                }
            }
            let (kind, Retyped { values, misfits: rows }) = match (conversion, settings.type_of(&sent.name)) {
                (Some(conversion), _) => {
                    (&conversion.to, conversion.apply(&self.schema.columns, &self.rows, place, evaluate)?)
                }
                (None, Some(kind)) => (kind, retype(&arrays[place], &sent.kind, kind, Excess::Refuse)?),
                (None, None) => continue,
            };
            let is_key = schema.key.contains(&sent.name);
            for row in rows.into_iter().filter(|&row| needs_value(&self.events[row], &sent.name, is_key)) {
                let reason = || format!("column `{}` has a value that is no {kind}", sent.name);
                misfits.entry(row).or_insert_with(reason);
            }
            // An expression may make a value of the null in a record that has no row.
            let is_empty = |event: &Event| Some(matches!(event.op, Op::Refused | Op::Truncate));
            arrays[place] = nullif(&values, &self.events.iter().map(is_empty).collect::<BooleanArray>())?;
            schema.columns[place] = Column::new(&sent.name, kind.clone());
        }
        if schema == *self.schema {
            return Ok((self, misfits));
        }
        let rows = RecordBatch::try_new(arrow_schema(&schema.columns), arrays)?;
        let retyped = Self::new(Arc::new(schema), self.has_row_shape, self.events, rows, self.positions)?;
        Ok((Self { excluded: self.excluded, source_name: self.source_name, ..retyped }, misfits))
    }
}

/// Whether a record cannot do without its value in a column. A delete's values may be made up, and a placeholder is
/// replaced by the stored value.
fn needs_value(event: &Event, column: &str, is_key: bool) -> bool {
    let is_placeholder = event.note.iter().flat_map(|note| &note.unavailable).any(|name| name == column);
    match event.op {
        Op::Upsert => !is_placeholder,
        Op::Delete | Op::Tombstone => is_key,
        Op::Truncate | Op::Refused | Op::Skip => false,
    }
}
