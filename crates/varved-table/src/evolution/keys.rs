//! Following a change of the key's columns.

use std::sync::Arc;

use arrow::array::{Array, StringArray};
use varved_core::Result;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::key::KeyCodec;
use varved_core::schema::Schema;
use varved_core::schema::lineage::{FormerKey, Lineage};

use super::{SchemaEvolver, Span, questions};

fn has_all(key: &[String], columns: &[String]) -> bool {
    columns.iter().all(|name| key.contains(name))
}

/// Whether a former key is that of these records, which are not known to be newer than its end.
fn is_under(former: &FormerKey, incoming: &Schema, span: &Span) -> bool {
    former.columns == incoming.key && !span.passes(former.until.as_deref())
}

/// Whether records are from before the table gave up its rows.
pub fn is_given_up(table: &Schema, incoming: &Schema, span: &Span) -> bool {
    table.lineage.former_keys.iter().filter(|former| former.was_emptied).any(|former| {
        span.precedes(former.until.as_deref()) || (incoming.key != table.key && is_under(former, incoming, span))
    })
}

impl SchemaEvolver<'_> {
    /// Gives the table the records' key, or the records the table's.
    pub(super) fn follow_key(&mut self, part: &mut ChangeBatch) -> Result<()> {
        let key = part.schema.key.clone();
        if let Some(answer) = &self.schema.lineage.answers.key
            && answer.columns == key
            && (self.schema.key != key || self.changes_key_type(&part.schema))
        {
            let until = self.span.earliest.map(String::from);
            let former = FormerKey { columns: self.schema.key.clone(), until, was_emptied: answer.empties };
            if former.was_emptied {
                let former_keys = self.schema.lineage.former_keys.clone();
                self.schema.lineage =
                    Arc::new(Lineage { former_keys, reloads: self.schema.lineage.reloads, ..Lineage::default() });
                self.schema.columns.clear();
                self.has_rows = false;
            }
            self.schema.key = key;
            let lineage = self.schema.lineage_mut();
            lineage.former_keys.push(former);
            lineage.answers.key = None;
        } else if self.schema.is_defined() && self.schema.key != key {
            let is_reordered = key.len() == self.schema.key.len() && has_all(&key, &self.schema.key);
            let is_former =
                self.schema.lineage.former_keys.iter().any(|former| is_under(former, &part.schema, self.span));
            if !(is_reordered || is_former || self.is_older()) {
                return Err(questions::key_changed(&self.schema, &key));
            }
            Arc::make_mut(&mut part.schema).key = self.schema.key.clone();
        }
        Ok(())
    }

    fn changes_key_type(&self, incoming: &Schema) -> bool {
        self.schema.key_kinds().ne(incoming.key_kinds())
    }
}

/// Computes the keys of records anew. They came with the key `sent`, and are in the table's schema by now.
///
/// Under a former key, a delete does not name its row, and an update may have moved its row from a key that it does not
/// name. Both become dead letters.
pub fn rekey(part: &mut ChangeBatch, sent: &[String], topic: &str) -> Result<()> {
    let codec = KeyCodec::new(&part.schema)?;
    let columns = part.rows.columns();
    part.sort_keys = codec.sort_keys(columns, part.len());
    let record_keys: StringArray = codec.record_keys_if_any(columns, part.len());
    let names_its_row = has_all(sent, &part.schema.key);
    for (row, event) in part.events.iter_mut().enumerate() {
        if let Some(note) = &mut event.note
            && note.old_key.is_some()
        {
            Arc::make_mut(note).old_key = None;
        }
        let is_whole_insert =
            event.op == Op::Upsert && !event.is_update && codec.columns().all(|place| columns[place].is_valid(row));
        if names_its_row || is_whole_insert || !matches!(event.op, Op::Upsert | Op::Delete | Op::Tombstone) {
            continue;
        }
        let reason = format!(
            "it has the former key ({}), and does not show which row under ({}) it changes; take a snapshot of that row",
            sent.join(", "),
            part.schema.key.join(", ")
        );
        event.refuse(event.letter(topic, reason));
    }
    part.record_keys = record_keys;
    Ok(())
}
