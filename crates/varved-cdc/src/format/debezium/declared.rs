//! Types for JSON that has no schema. The `columns` setting declares the row, and the envelope around it is known.

use std::sync::Arc;

use varved_core::config::Format;

use super::mongodb::DOCUMENT_COLUMN;
use super::position::POSITION_FIELDS;
use super::shape::{DELETED_FIELD, OP_FIELD, is_envelope};
use crate::encoding::{Field, Node, Wire};

/// The types of messages that have no schema.
pub(crate) struct Declared {
    pub row: Arc<Node>,
    envelope: Arc<Node>,
    /// MongoDB's envelope, whose rows are text.
    document_envelope: Arc<Node>,
    /// Whether a column is called `document`.
    has_document: bool,
    /// Whether the columns have the names of an envelope's fields.
    is_like_envelope: bool,
    /// Whether a column is called `before`, so that a plain row can start as an envelope does.
    has_before: bool,
}

impl Declared {
    pub fn new(mut row: Node) -> Self {
        let document_envelope = Arc::new(envelope_around(&Node::plain(Wire::Text)));
        let envelope = Arc::new(envelope_around(&row));
        let is_like_envelope = is_envelope(|name| row.field(name).is_some());
        let has_document = row.field(DOCUMENT_COLUMN).is_some();
        let has_before = row.field("before").is_some();
        // The flattening transform's markers are read even if they are no columns.
        if let Wire::Struct(fields) = &mut row.wire {
            for marker in [DELETED_FIELD, OP_FIELD] {
                if fields.iter().all(|field| field.name != marker) {
                    fields.push(Field::new(marker, Node::plain(Wire::Untyped)));
                }
            }
        }
        Self { row: Arc::new(row), envelope, document_envelope, has_document, is_like_envelope, has_before }
    }

    /// A value's type, where the settings or its first bytes show it.
    #[inline]
    pub fn type_without_parsing(&self, format: Option<Format>, value: &[u8]) -> Option<&Arc<Node>> {
        match format {
            Some(Format::Rows) => Some(&self.row),
            None if self.is_like_envelope => Some(&self.row),
            None if self.has_before => None,
            _ => starts_with_row(value).then_some(&self.envelope),
        }
    }

    /// The envelope for a value with this `before`, `after` and `source.connector`, each as JSON.
    pub fn envelope_for<'a>(
        &self,
        images: [Option<&str>; 2],
        connector: impl FnOnce() -> Option<&'a str>,
    ) -> &Arc<Node> {
        let is_document = match images.into_iter().flatten().find(|image| *image != "null") {
            Some(image) if self.has_document || !image.starts_with('"') => image.starts_with('"'),
            _ => connector() == Some("\"mongodb\""),
        };
        if is_document { &self.document_envelope } else { &self.envelope }
    }
}

/// Whether a value starts as an envelope whose first image is an object, which none of MongoDB's is.
#[inline]
fn starts_with_row(value: &[u8]) -> bool {
    value.starts_with(b"{\"before\":null,\"after\":{") || value.starts_with(b"{\"before\":{")
}

/// Debezium's envelope around a row of this type.
pub(crate) fn envelope_around(row: &Node) -> Node {
    let untyped = |name| Field::new(name, Node::plain(Wire::Untyped));
    let source = Node::plain(Wire::Struct(POSITION_FIELDS.map(untyped).into()));
    let fields = vec![
        Field::new("before", row.clone()),
        Field::new("after", row.clone()),
        Field::new("source", source),
        untyped("op"),
    ];
    Node::plain(Wire::Struct(fields))
}
