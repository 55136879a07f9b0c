//! The types that an adopted table has from Hudi's writer, which its readers rely on.
//!
//! Spark knows none of Debezium's logical types. So it stored a `MicroTimestamp` as a `bigint` and a `ZonedTimestamp` as
//! text, and the records that follow the adoption are stored so too. `alter --type` gives such a column its real type.

use std::collections::HashMap;

use varved_core::config::Settings;
use varved_core::schema::{Column, Kind, Schema};

use crate::encoding::{Logical, Node, Wire};

/// The types of an adopted table's columns, by their names in lower case. It is empty for any other table.
#[derive(Default)]
pub(crate) struct AdoptedTypes(HashMap<String, Kind>);

impl AdoptedTypes {
    pub fn of(settings: &Settings, table: &Schema) -> Self {
        if settings.adoption.is_none() {
            return Self::default();
        }
        // A type that varved or its operator has chosen since is none of Hudi's.
        let is_hudis = |column: &&Column| {
            let is_chosen = settings.type_of(&column.name).is_some() || settings.conversion_of(&column.name).is_some();
            !(is_chosen || column.became_text || column.is_fitted)
        };
        let columns = table.columns.iter().filter(is_hudis);
        Self(columns.map(|column| (column.name.to_ascii_lowercase(), column.kind.clone())).collect())
    }

    fn kind_of(&self, settings: &Settings, source_name: &str) -> Option<&Kind> {
        self.0.get(&settings.column_for(source_name)?.to_ascii_lowercase())
    }

    /// Drops a field's logical type, if the table stores the field's values as they are sent.
    pub fn keep_type(&self, settings: &Settings, name: &str, node: &mut Node) {
        let Some(stored) = self.kind_of(settings, name) else { return };
        match (&mut node.wire, stored) {
            (Wire::Array(item), Kind::List(stored_item)) => keep_if_sent_as(stored_item, item),
            (Wire::Array(item), Kind::String) if matches!(item.logical, Logical::Temporal(..)) => unapply(item),
            _ => keep_if_sent_as(stored, node),
        }
    }

    /// Whether a decoded column is a list that the table stores as text, as Hudi Streamer stores all of Debezium's.
    pub fn is_list_as_text(&self, settings: &Settings, column: &Column) -> bool {
        matches!(column.kind, Kind::List(_))
            && !settings.envelope_columns().is_empty()
            && self.kind_of(settings, &column.name) == Some(&Kind::String)
    }
}

fn keep_if_sent_as(stored: &Kind, node: &mut Node) {
    if node.logical == Logical::Plain || matches!(node.wire, Wire::Untyped) {
        return;
    }
    let is_stored = |node: &Node| node.kind().is_ok_and(|kind| kind == *stored);
    if !is_stored(node) && is_stored(&Node::plain(node.wire.clone())) {
        unapply(node);
    }
}

fn unapply(node: &mut Node) {
    node.unapplied = Some(std::mem::replace(&mut node.logical, Logical::Plain));
}

/// What a field's values mean, if they are times that are stored as they are sent. The ledger stores this text.
pub(crate) fn unapplied_type(node: &Node) -> Option<String> {
    match (&node.unapplied, &node.wire) {
        (_, Wire::Array(item)) => unapplied_type(item),
        (Some(Logical::Temporal(kind, 1000)), _) => Some(format!("{kind}(3)")),
        (Some(Logical::Temporal(kind, _)), _) => Some(kind.to_string()),
        _ => None,
    }
}
