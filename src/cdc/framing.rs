//! Finds the schema and the body of a key or a value.
//!
//! A Connect schema is most of its message, and rarely changes. So the bytes before the last payload are remembered,
//! and a message that starts with the same bytes costs one comparison.

use std::borrow::Cow;
use std::sync::Arc;

use super::Decoder;
use super::records::Record;
use super::registry::SchemaId;
use super::shape::{image_of, is_envelope};
use super::wire::{Decoded, Field, Input, JsonInput, Node, Refusal, Wire, connect};
use crate::config::Format;
use crate::schema::{Kind, stored_name};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Key,
    Value,
}

pub enum Body<'a> {
    Json(Cow<'a, [u8]>),
    Avro(&'a [u8]),
}

/// The schema of the last key, or of the last value.
pub struct Framing {
    side: Side,
    pub node: Option<Arc<Node>>,
    /// Set whenever `node` becomes another.
    pub has_changed: bool,
    /// For keys: the values' schema, which types a key that has none.
    pub value_schema: Option<Arc<Node>>,
    known_by: KnownBy,
}

#[derive(PartialEq)]
enum KnownBy {
    Nothing,
    Prefix(Vec<u8>),
    Id(SchemaId),
    /// A key without a schema.
    Names,
}

/// The members of a JSON object, each with its value as it is written.
pub fn members(bytes: &[u8]) -> Decoded<Vec<(String, &str)>> {
    let mut input = JsonInput::new(bytes)?;
    let mut found = Vec::new();
    input.entries(|input, name| input.raw_value().map(|value| found.push((name.to_string(), value))))?;
    input.finish().map(|()| found)
}

/// The schema and the payload, if these members are Connect's wrapping.
pub fn unwrap<'a>(members: &[(String, &'a str)]) -> Option<(&'a str, &'a str)> {
    let find = |wanted: &str| members.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value);
    let schema =
        find("schema").filter(|schema| members.len() == 2 && (schema.starts_with('{') || *schema == "null"))?;
    Some((schema, find("payload")?))
}

impl Framing {
    pub fn new(side: Side) -> Self {
        Self { side, node: None, has_changed: false, value_schema: None, known_by: KnownBy::Nothing }
    }

    fn set(&mut self, node: &Arc<Node>, known_by: KnownBy) {
        if !self.node.as_ref().is_some_and(|old| Arc::ptr_eq(old, node)) {
            (self.node, self.has_changed) = (Some(node.clone()), true);
        }
        self.known_by = known_by;
    }

    pub fn forget(&mut self) {
        self.has_changed |= self.node.take().is_some();
        self.known_by = KnownBy::Nothing;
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
                self.set(&decoder.registered(&id)?, KnownBy::Id(id));
            }
            return Ok(Some(Body::Avro(datum)));
        }
        self.open_json(decoder, bytes)
    }

    fn open_json<'a>(&mut self, decoder: &Decoder, bytes: &'a [u8]) -> Decoded<Option<Body<'a>>> {
        let inside = bytes.trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
        let may_be_wrapped =
            inside.is_some_and(|inside| inside.starts_with(b"\"schema\"") || inside.starts_with(b"\"payload\""));
        let members = if may_be_wrapped { members(bytes)? } else { Vec::new() };
        match unwrap(&members) {
            Some((_, "null")) => Ok(None),
            Some(("null", payload)) => self.open_declared(decoder, payload.as_bytes()).map(Some),
            Some((schema, payload)) => {
                let payload_at = payload.as_ptr().addr() - bytes.as_ptr().addr();
                let known_by = if members[0].0 == "schema" {
                    KnownBy::Prefix(bytes[..payload_at].into())
                } else {
                    KnownBy::Nothing
                };
                self.set(&decoder.connect_schema(schema)?, known_by);
                Ok(Some(Body::Json(payload.as_bytes().into())))
            }
            None => self.open_declared(decoder, bytes).map(Some),
        }
    }

    fn open_declared<'a>(&mut self, decoder: &Decoder, bytes: &'a [u8]) -> Decoded<Body<'a>> {
        let Some(declared) = &decoder.declared else {
            if let Some(value) = self.value_schema.clone() {
                return self.open_declared_key(decoder, image_of(&value).unwrap_or(&value), bytes);
            }
            let mut input = JsonInput::new(bytes)?;
            input.raw_value().and(input.finish())?;
            return Err(Refusal::new(
                "it has no schema; set the table's `columns`, or the converter's `schemas.enable=true`",
            ));
        };
        if self.side == Side::Key {
            return self.open_declared_key(decoder, &declared.row, bytes);
        }
        let is_enveloped = match decoder.settings.format {
            Some(format) => format == Format::Debezium,
            None if is_envelope(|name| declared.row.field(name).is_some()) => false,
            None if bytes.starts_with(b"{\"before\":") && declared.row.field("before").is_none() => true,
            None => {
                members(bytes).map(|members| is_envelope(|wanted| members.iter().any(|(name, _)| name == wanted)))?
            }
        };
        self.set(if is_enveloped { &declared.envelope } else { &declared.row }, KnownBy::Nothing);
        Ok(Body::Json(bytes.into()))
    }

    /// A key without a schema names its columns, or is the bare value of the one column that `key` names.
    fn open_declared_key<'a>(&mut self, decoder: &Decoder, row: &Node, bytes: &'a [u8]) -> Decoded<Body<'a>> {
        let known = self.node.as_deref().filter(|_| self.known_by == KnownBy::Names);
        let is_object = bytes.trim_ascii_start().starts_with(b"{");
        if !known.is_some_and(|node| if is_object { has_fields_of(node, bytes) } else { node.fields().is_empty() }) {
            let node = match (is_object, decoder.settings.key.as_slice()) {
                (true, configured) => {
                    let field = |(name, _): &(String, &str)| match row.field(name) {
                        Some(declared) => Ok(declared.clone()),
                        None if !configured.is_empty() => Ok(Field::new(name, Node::plain(Wire::Untyped))),
                        None => Err(Refusal::new(format!(
                            "its Kafka key has the field `{name:.100}`, which its row or `columns` lacks"
                        ))),
                    };
                    Node::plain(Wire::Struct(members(bytes)?.iter().map(field).collect::<Decoded<_>>()?))
                }
                (false, configured) => {
                    let only = row.fields().iter().find(|field| configured == [stored_name(&field.name)]);
                    only.ok_or_else(|| Refusal::new("its Kafka key names no columns; set `key`"))?.node.clone()
                }
            };
            self.set(&Arc::new(node), KnownBy::Names);
        }
        let is_number = || self.node.as_ref().is_some_and(|node| matches!(node.kind(), Ok(Kind::Int | Kind::Long)));
        if is_object || bytes.starts_with(b"\"") || is_number() {
            return Ok(Body::Json(bytes.into()));
        }
        let text = std::str::from_utf8(bytes).map_err(|_| Refusal::new("it is not valid UTF-8"))?;
        Ok(Body::Json(serde_json::Value::from(text).to_string().into_bytes().into()))
    }
}

fn has_fields_of(node: &Node, bytes: &[u8]) -> bool {
    let mut count = 0;
    let walk = |mut input: JsonInput<'_>| {
        input.fields(
            node,
            |_| Err(Refusal::new("")),
            |input, _| {
                count += 1;
                input.skip(node)
            },
        )
    };
    JsonInput::new(bytes).and_then(walk).is_ok() && count == node.fields().len()
}

/// The types of messages that have no schema.
pub struct Declared {
    row: Arc<Node>,
    envelope: Arc<Node>,
}

impl Declared {
    pub fn new(mut row: Node) -> Self {
        let envelope = Arc::new(connect::declared_envelope(&row));
        if let (None, Wire::Struct(fields)) = (row.field(super::shape::DELETED_FIELD).map(drop), &mut row.wire) {
            fields.push(Field::new(super::shape::DELETED_FIELD, Node::plain(Wire::Untyped)));
        }
        Self { row: Arc::new(row), envelope }
    }
}
