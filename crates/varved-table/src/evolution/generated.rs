//! Telling a default that a function makes from a literal one.
//!
//! For a function, Debezium sends `0` or an empty text as the column's default, just as it sends those literals. So the
//! first values in the new column must tell the two apart.

use arrow::array::AsArray;
use foldhash::HashMap;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::key::Sortable;
use varved_core::schema::{Fill, SourceColumn};

use super::SchemaEvolver;

impl SchemaEvolver<'_> {
    /// What older rows hold in a new column, which these records have at `place`.
    pub(super) fn fill_in(&self, part: &ChangeBatch, place: usize, declared: &SourceColumn) -> Fill {
        // Only PostgreSQL always adds its columns at the end.
        let is_postgres = part.schema.sent.as_ref().is_some_and(|sent| sent.only_appends);
        let has_values = part.events.iter().any(|event| event.op == Op::Upsert);
        let is_generated = match &declared.fill {
            // Deletes show no value. A later try may have read records that do.
            Fill::Value(default) if !has_values => is_postgres && matches!(default.as_str(), "" | "0"),
            Fill::Value(default) if default.is_empty() => starts_with_uuid(part, place),
            Fill::Value(default) if default == "0" => is_postgres && self.may_be_serial(part, place),
            _ => false,
        };
        if is_generated { Fill::Unknown } else { declared.fill.clone() }
    }

    /// Whether a sequence could have given all these values. PostgreSQL numbers the rows that exist from 1, and gives
    /// each new row the next number.
    fn may_be_serial(&self, part: &ChangeBatch, place: usize) -> bool {
        let greatest = self.older_rows.end() + part.len() as u64;
        let mut keys_by_number = HashMap::default();
        for (row, event) in part.events.iter().enumerate().filter(|(_, event)| event.op == Op::Upsert) {
            let value = Sortable::of(&part.schema.columns[place].kind, part.rows.column(place), row);
            let Some(Sortable::Long(number @ 1..)) = value else { return false };
            let is_insert = event.is_create && event.snapshot.is_none();
            let least = if is_insert { *self.older_rows.start() } else { 1 };
            let key = part.sort_keys.value(row);
            let is_unique = *keys_by_number.entry(number).or_insert(key) == key;
            if !is_unique || !(least..=greatest).contains(&number.unsigned_abs()) {
                return false;
            }
        }
        true
    }
}

/// Whether the first value in a column is a UUID, with or without its dashes.
fn starts_with_uuid(part: &ChangeBatch, place: usize) -> bool {
    let first = part.rows.column(place).as_string_opt::<i32>().and_then(|texts| texts.iter().flatten().next());
    first.is_some_and(|text| {
        matches!(text.len(), 32 | 36) && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    })
}
