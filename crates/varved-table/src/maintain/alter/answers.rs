//! Storing what a user says of a change in the source. The table acts on it when it next reads that change.

use varved_core::schema::lineage::NewKey;
use varved_core::schema::{Fill, Schema, stored_name};
use varved_core::{Error, Result};

use super::Alteration;

/// Records an answer in the schema's lineage. An alteration that is no answer changes nothing.
pub fn record(schema: &mut Schema, answer: &Alteration) -> Result<()> {
    match answer {
        Alteration::SourceRenamed { from, to } => {
            let old = name_in(schema, from);
            let new = name_in(schema, to);
            let has_old = schema.index_of(&old).is_some();
            let has_new = schema.index_of(&new).is_some() && !schema.lineage.is_dropped(&new);
            if has_old && has_new {
                return Err(Error::input(format!(
                    "the table has both `{old}` and `{new}` already; \
                     `varved alter TABLE --drop {new} --rename {old}={new}` makes one column of them"
                )));
            }
            // The table may have met the new name first, in another partition.
            if !has_new {
                schema.find(from)?;
            }
            let answers = &mut schema.lineage_mut().answers;
            answers.added.remove(&new);
            answers.renamed.insert(new, old);
        }
        Alteration::SourceAdded(name) => {
            let name = name_in(schema, name);
            let answers = &mut schema.lineage_mut().answers;
            answers.renamed.remove(&name);
            answers.kept.remove(&name);
            answers.added.insert(name);
        }
        Alteration::SourceKept(name) => {
            let name = schema.find(name)?.name.clone();
            let answers = &mut schema.lineage_mut().answers;
            answers.added.remove(&name);
            answers.kept.insert(name);
        }
        Alteration::Fill { column, value } => {
            let name = name_in(schema, column);
            schema.lineage_mut().answers.fills.insert(name, value.clone().map_or(Fill::Null, Fill::Value));
        }
        Alteration::SourceKey { columns, empty } => {
            let columns = columns.iter().map(|name| name_in(schema, name)).collect();
            schema.lineage_mut().answers.key = Some(NewKey { columns, empties: *empty });
        }
        _ => {}
    }
    Ok(())
}

/// The name that the table has, or will have, for a column of the source.
fn name_in(schema: &Schema, name: &str) -> String {
    schema.find(name).map_or_else(|_| stored_name(name.trim()), |column| column.name.clone())
}
