//! Finds the schema and the body of a key or a value.
//!
//! A Connect schema is most of its message, and rarely changes. So the bytes before the last payload are remembered,
//! and a message that starts with the same bytes costs one comparison.

use std::borrow::Cow;
use std::sync::Arc;

use varved_core::config::Format;
use varved_core::schema::Kind;

use crate::Decoder;
use crate::encoding::{DecodeError, Decoded, Field, Input, JsonInput, Node, Wire, connect};
use crate::format::debezium::cloud_event::{self, CloudEvent};
use crate::format::debezium::notice::{could_be_notice, could_be_notice_json};
use crate::format::debezium::shape::{DELETED_FIELD, OP_FIELD, is_envelope};
use crate::records::Record;
use crate::registry::SchemaId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Key,
    Value,
}

pub enum Body<'a> {
    Json(Cow<'a, [u8]>),
    Avro(&'a [u8]),
}

impl Body<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Json(bytes) => bytes,
            Self::Avro(datum) => datum,
        }
    }
}

/// The schema of the last key, or of the last value.
pub struct Framing {
    side: Side,
    /// `None` for a key that has no schema.
    pub node: Option<Arc<Node>>,
    /// Set whenever `node` becomes another.
    pub has_changed: bool,
    /// Whether the last value's fields leave it open that it is a [`Notice`](super::notice::Notice).
    pub could_be_notice: bool,
    known_by: KnownBy,
}

#[derive(PartialEq)]
enum KnownBy {
    Nothing,
    Prefix(Vec<u8>),
    Id(SchemaId),
    /// The message has no schema, so the `columns` setting gave it.
    Columns,
}

/// The members of a JSON object, each with its value as it is written.
pub fn members(bytes: &[u8]) -> Decoded<Vec<(String, &str)>> {
    let mut input = JsonInput::new(bytes)?;
    let mut found = Vec::new();
    input.entries(|input, name| {
        // A CloudEvent has its schema in `data`.
        let value = if matches!(name, "schema" | "data") { input.raw_schema() } else { input.raw_value() };
        value.map(|value| found.push((name.to_string(), value)))
    })?;
    input.finish().map(|()| found)
}

/// The schema and the payload, if these members are Connect's wrapping.
pub fn unwrap<'a>(members: &[(String, &'a str)]) -> Option<(&'a str, &'a str)> {
    let schema = member(members, "schema")
        .filter(|schema| members.len() == 2 && (schema.starts_with('{') || *schema == "null"))?;
    Some((schema, member(members, "payload")?))
}

/// The value of one of an object's [`members`].
pub fn member<'a>(members: &[(String, &'a str)], wanted: &str) -> Option<&'a str> {
    members.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
}

impl Framing {
    pub fn new(side: Side) -> Self {
        Self { side, node: None, has_changed: false, could_be_notice: false, known_by: KnownBy::Nothing }
    }

    fn set(&mut self, node: &Arc<Node>, known_by: KnownBy) {
        if !self.node.as_ref().is_some_and(|old| Arc::ptr_eq(old, node)) {
            self.node = Some(node.clone());
            self.has_changed = true;
        }
        self.could_be_notice = known_by != KnownBy::Columns && could_be_notice(node);
        self.known_by = known_by;
    }

    pub fn forget(&mut self) {
        self.has_changed |= self.node.take().is_some();
        self.known_by = KnownBy::Nothing;
    }

    /// Whether the last message brought its own schema, or named one.
    pub fn has_own_schema(&self) -> bool {
        self.node.is_some() && !matches!(self.known_by, KnownBy::Columns)
    }

    /// `None` if there is no body, or a null one.
    #[inline]
    pub fn open<'a>(&mut self, decoder: &Decoder, record: &Record<'a>) -> Decoded<Option<Body<'a>>> {
        let Some(bytes) = (if self.side == Side::Key { record.key } else { record.value }) else { return Ok(None) };
        if let KnownBy::Prefix(prefix) = &self.known_by
            && let Some(payload) =
                bytes.strip_prefix(&prefix[..]).and_then(|rest| rest.trim_ascii_end().strip_suffix(b"}"))
        {
            return Ok((payload.trim_ascii() != b"null").then_some(Body::Json(payload.into())));
        }
        if let Some((id, datum)) = SchemaId::find(decoder.registry_kind(), self.side, record)? {
            if !matches!(&self.known_by, KnownBy::Id(known) if *known == id) {
                self.set_own(decoder, &decoder.registered(id, self.side)?, KnownBy::Id(id))?;
            }
            return Ok(Some(Body::Avro(datum)));
        }
        self.open_json(decoder, bytes)
    }

    /// Takes the schema that a message brought or named.
    fn set_own(&mut self, decoder: &Decoder, node: &Arc<Node>, known_by: KnownBy) -> Decoded<()> {
        if decoder.settings.format != Some(Format::Rows)
            && cloud_event::is_cloud_event(|name| node.field(name).is_some())
        {
            return Err(cloud_event::not_json());
        }
        self.set(node, known_by);
        Ok(())
    }

    fn open_json<'a>(&mut self, decoder: &Decoder, bytes: &'a [u8]) -> Decoded<Option<Body<'a>>> {
        let inside = bytes.trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
        let may_be_wrapped =
            inside.is_some_and(|inside| inside.starts_with(b"\"schema\"") || inside.starts_with(b"\"payload\""));
        let members = if may_be_wrapped { members(bytes)? } else { Vec::new() };
        match unwrap(&members) {
            Some((_, "null")) => Ok(None),
            Some(("null", payload)) => self.open_without_schema(decoder, payload.as_bytes()).map(Some),
            Some((schema, payload)) => {
                let payload_at = payload.as_ptr().addr() - bytes.as_ptr().addr();
                let known_by = if members[0].0 == "schema" {
                    KnownBy::Prefix(bytes[..payload_at].into())
                } else {
                    KnownBy::Nothing
                };
                self.set_own(decoder, &decoder.connect_schemas.get(schema, connect::parse)?, known_by)?;
                Ok(Some(Body::Json(payload.as_bytes().into())))
            }
            None => self.open_without_schema(decoder, bytes).map(Some),
        }
    }

    fn open_without_schema<'a>(&mut self, decoder: &Decoder, bytes: &'a [u8]) -> Decoded<Body<'a>> {
        let format = decoder.settings.format;
        if self.side == Side::Key {
            self.forget();
            return Ok(Body::Json(bytes.into()));
        }
        if let Some(node) = decoder.declared.as_ref().and_then(|declared| declared.at_a_glance(format, bytes)) {
            self.set(node, KnownBy::Columns);
            return Ok(Body::Json(bytes.into()));
        }
        if decoder.declared.is_none() && !bytes.trim_ascii_start().starts_with(b"{") {
            let mut input = JsonInput::new(bytes)?;
            input.raw_value().and(input.finish())?;
            return Err(DecodeError::no_schema());
        }
        let members = members(bytes)?;
        if format != Some(Format::Rows)
            && let Some(event) = CloudEvent::find(&members)?
        {
            return self.open_cloud_event(decoder, &event);
        }
        let declared = decoder.declared.as_ref().ok_or_else(DecodeError::no_schema)?;
        let get = |name: &str| member(&members, name);
        let node = if format == Some(Format::Debezium) || is_envelope(|name| get(name).is_some()) {
            let connector = || member(&self::members(get("source")?.as_bytes()).ok()?, "connector");
            declared.envelope_for([get("before"), get("after")], connector)
        } else {
            &declared.row
        };
        self.set(node, KnownBy::Columns);
        self.could_be_notice =
            could_be_notice_json(&members) && members.iter().any(|(name, _)| declared.row.field(name).is_none());
        Ok(Body::Json(bytes.into()))
    }

    fn open_cloud_event(&mut self, decoder: &Decoder, event: &CloudEvent<'_>) -> Decoded<Body<'static>> {
        let (node, known_by) = match (event.schema, &decoder.declared) {
            (Some(schema), _) => (decoder.cloud_event_schemas.get(schema, connect::parse_images)?, KnownBy::Nothing),
            (None, Some(declared)) => {
                let images = [event.image("before"), event.image("after")];
                (declared.envelope_for(images, || event.field("connector")).clone(), KnownBy::Columns)
            }
            (None, None) => {
                return Err(DecodeError::new(
                    "it is a CloudEvent whose data has no schema; set the table's `columns`, or the converter's \
                     `json.schemas.enable=true`",
                ));
            }
        };
        self.set(&node, known_by);
        Ok(Body::Json(event.envelope(&node).into()))
    }
}

/// The types of messages that have no schema.
pub struct Declared {
    pub row: Arc<Node>,
    envelope: Arc<Node>,
    /// MongoDB's envelope, whose rows are text, if there is a column for those.
    document_envelope: Option<Arc<Node>>,
    /// Whether the columns have the names of an envelope's fields.
    is_like_envelope: bool,
    has_before: bool,
}

impl Declared {
    pub fn new(mut row: Node) -> Self {
        let has_document = row.field("document").is_some_and(|field| field.node.kind() == Ok(Kind::String));
        let document_envelope = has_document.then(|| Arc::new(connect::declared_envelope(&Node::plain(Wire::Text))));
        let envelope = Arc::new(connect::declared_envelope(&row));
        let is_like_envelope = is_envelope(|name| row.field(name).is_some());
        let has_before = row.field("before").is_some();
        // The flattening transform's markers are read even if they are no columns.
        if let Wire::Struct(fields) = &mut row.wire {
            for marker in [DELETED_FIELD, OP_FIELD] {
                if fields.iter().all(|field| field.name != marker) {
                    fields.push(Field::new(marker, Node::plain(Wire::Untyped)));
                }
            }
        }
        Self { row: Arc::new(row), envelope, document_envelope, is_like_envelope, has_before }
    }

    /// A value's type, where the settings or its first bytes show it.
    #[inline]
    fn at_a_glance(&self, format: Option<Format>, value: &[u8]) -> Option<&Arc<Node>> {
        match format {
            Some(Format::Rows) => Some(&self.row),
            None if self.is_like_envelope => Some(&self.row),
            None if self.has_before => None,
            _ => (value.starts_with(b"{\"before\":") && self.document_envelope.is_none()).then_some(&self.envelope),
        }
    }

    /// The envelope for a value with this `before`, `after` and `source.connector`, each as JSON.
    fn envelope_for<'a>(&self, images: [Option<&str>; 2], connector: impl FnOnce() -> Option<&'a str>) -> &Arc<Node> {
        let Some(document_envelope) = &self.document_envelope else { return &self.envelope };
        let is_document = match images.into_iter().flatten().find(|image| *image != "null") {
            Some(image) => image.starts_with('"'),
            None => connector() == Some("\"mongodb\""),
        };
        if is_document { document_envelope } else { &self.envelope }
    }
}
