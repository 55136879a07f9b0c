//! What sets the columns of a MongoDB collection apart from those of a table.
//!
//! An envelope holds a document as one text, of which `columns` may name fields. The flattening transform sends the
//! fields themselves, with a schema that is made from each document alone.

use varved_core::config::{Decimals, Settings};
use varved_core::schema::sql;

use super::shape::image_of;
use crate::encoding::{DecodeError, Decoded, Field, Node, Wire, connect};

/// MongoDB's `after` is one string of extended JSON, which becomes this column.
pub(crate) const DOCUMENT_COLUMN: &str = "document";
/// The field of MongoDB's Kafka key, which holds the document's `_id`.
pub(crate) const ID_COLUMN: &str = "id";
/// The column of a flattened document's own field `id`, whose name the key has taken.
pub(crate) const OWN_ID_COLUMN: &str = "id_in_document";

/// Whether a value is MongoDB's envelope, whose row is one text.
pub(crate) fn is_document(value: &Node) -> bool {
    image_of(value).is_some_and(|row| matches!(row.wire, Wire::Text))
}

/// Whether a value's own schema is that of a flattened document. A table's row would have a required key column.
pub(crate) fn is_flattened_document(settings: &Settings, key: Option<&Node>, value: &Node) -> bool {
    let is_required = |field: &Field| field.definition.is_required && !field.name.starts_with("__");
    let has_other_key = key.is_some_and(|key| key.fields().iter().any(|field| field.name != ID_COLUMN));
    settings.columns.is_none()
        && value.field("_id").is_some()
        && !has_other_key
        && !value.fields().iter().any(is_required)
}

/// The column for the field `id` of a flattened document.
pub(crate) fn column_of_own_id(settings: &Settings) -> Decoded<String> {
    if !settings.key.is_empty() {
        return Ok(ID_COLUMN.into());
    }
    if settings.hashes(ID_COLUMN) && !settings.hashes(OWN_ID_COLUMN) && !settings.excludes(OWN_ID_COLUMN) {
        return Err(DecodeError::stop(format!(
            "`hash` names `{ID_COLUMN}`, but the document's own field of that name is stored as `{OWN_ID_COLUMN}`; add \
             that to `hash` or `exclude`"
        )));
    }
    Ok(OWN_ID_COLUMN.into())
}

/// The fields of a document that `columns` names, if there are any.
pub(crate) fn declared_fields(settings: &Settings) -> Decoded<Option<Node>> {
    let Some(columns) = &settings.columns else { return Ok(None) };
    let mut columns = sql::parse_columns(columns).map_err(DecodeError::stop)?;
    columns.retain(|column| ![ID_COLUMN, DOCUMENT_COLUMN].contains(&column.name.as_str()));
    Ok((!columns.is_empty()).then(|| connect::declared_row(&columns, Some(Decimals::Text))))
}

/// Stops a table that would keep a private field all the same, in the text of its documents.
pub(crate) fn check_privacy(settings: &Settings, key: &[String]) -> Decoded<()> {
    let is_in_the_clear = !settings.withholds(DOCUMENT_COLUMN, key) && !settings.hashes(DOCUMENT_COLUMN);
    match settings.private_names().next().filter(|_| is_in_the_clear) {
        Some((setting, name)) => Err(DecodeError::stop(format!(
            "`{setting}` names `{name}`, but the column `{DOCUMENT_COLUMN}` would hold it in the clear; `exclude` that \
             column too, or leave the field out with the connector's `field.exclude.list`"
        ))),
        None => Ok(()),
    }
}
