//! Opens Kafka keys, and decides whether each one is the row's key.
//!
//! A key that names its columns, by a schema or as a JSON object, is trusted. Two other forms are common:
//!
//! - A plain value, such as `7`. Nothing says which column it is, or that it is a column at all.
//! - `StringConverter`'s text, such as `Struct{id=a,line=2}`. It escapes nothing, so a value can look like more fields.
//!
//! Both need the `key` setting, and are compared with the row wherever the record has one. A key that differs, or has
//! no single reading, is passed on as one with no fields. The row then gives the key, and a tombstone has none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde_json::Value;
use varved_core::config::Format;
use varved_core::schema::{Kind, stored_name};

use super::Debezium;
use super::framing::Framing;
use super::mongodb::{ID_COLUMN, is_document};
use super::shape::image_of;
use crate::encoding::json_object::members;
use crate::encoding::{
    Body, ColumnBuilder, DecodeError, Decoded, Field, Input, JsonInput, Node, Wire, read_body, read_value, utf8, words,
};
use crate::records::{Record, Side};

const STRUCT_START: &str = "Struct{";

/// Follows the keys of one chunk of records.
pub(crate) struct Keys {
    framing: Framing,
    /// The type that the last key is read by.
    pub node: Option<Arc<Node>>,
    /// Set whenever `node` becomes another.
    pub has_changed: bool,
    /// The values' schema, which types a key that has none.
    value_schema: Option<Arc<Node>>,
    /// The type that the last key without a schema was given.
    inferred: Option<Arc<Node>>,
    /// The type of a key that is not the row's.
    no_fields: Arc<Node>,
}

/// A key, with its type.
struct Key<'a> {
    node: Arc<Node>,
    body: Body<'a>,
}

impl Keys {
    pub fn new(value_schema: Option<Arc<Node>>) -> Self {
        Self {
            framing: Framing::new(Side::Key),
            node: None,
            has_changed: false,
            value_schema,
            inferred: None,
            no_fields: Arc::new(Node::plain(Wire::Struct(Vec::new()))),
        }
    }

    /// Takes the schema of the values from here on.
    pub fn set_value_schema(&mut self, value_schema: &Arc<Node>) {
        if !self.value_schema.as_ref().is_some_and(|old| Arc::ptr_eq(old, value_schema)) {
            self.value_schema = Some(value_schema.clone());
            self.inferred = None;
        }
    }

    /// Opens a record's key, and gives `None` for a null one. `value` is the same record's.
    ///
    /// If the key cannot be used but the row can supply the `key` columns, the result is a key with no fields.
    #[inline]
    pub fn open<'a>(
        &mut self,
        debezium: &Debezium,
        record: &Record<'a>,
        value: Option<&Body<'_>>,
    ) -> Decoded<Option<Body<'a>>> {
        match self.open_strictly(debezium, record, value) {
            Err(_) if value.is_some() && !debezium.settings.key.is_empty() => {
                self.set_node(&self.no_fields.clone());
                Ok(Some(Body::Json(b"{}".into())))
            }
            opened => opened.map_err(|error| error.within("its key")),
        }
    }

    /// Opens a key, and refuses it unless it is certainly the row's.
    #[inline]
    fn open_strictly<'a>(
        &mut self,
        debezium: &Debezium,
        record: &Record<'a>,
        value: Option<&Body<'_>>,
    ) -> Decoded<Option<Body<'a>>> {
        let Some(body) = self.framing.open(debezium, record)? else { return Ok(None) };
        let key = match (&self.framing.node, body) {
            (Some(node), body) if matches!(node.wire, Wire::Struct(_)) => {
                if !self.has_node(node) {
                    self.set_node(&node.clone());
                }
                return Ok(Some(body));
            }
            (Some(node), body) => match text_with_schema(node, &body) {
                Some(text) if text.starts_with(STRUCT_START) => self.struct_text(debezium, &text)?,
                _ => Key { node: node.clone(), body },
            },
            (None, Body::Json(bytes)) if bytes.trim_ascii_start().starts_with(b"{") => {
                let is_like_last = self
                    .inferred
                    .as_ref()
                    .is_some_and(|known| self.has_node(known) && is_one_plain_field(known, &bytes));
                if !is_like_last {
                    let node = self.object_type(debezium, &bytes)?;
                    self.set_node(&node);
                }
                return Ok(Some(Body::Json(bytes)));
            }
            (None, body) => {
                let text = utf8(body.bytes())?;
                if text.starts_with(STRUCT_START) {
                    self.struct_text(debezium, text)?
                } else {
                    self.plain_value(debezium, text)?
                }
            }
        };
        self.check_against_row(debezium, &key, value)?;
        self.set_node(&key.node);
        Ok(Some(key.body))
    }

    fn has_node(&self, node: &Arc<Node>) -> bool {
        self.node.as_ref().is_some_and(|last| Arc::ptr_eq(last, node))
    }

    fn set_node(&mut self, node: &Arc<Node>) {
        if !self.has_node(node) {
            self.node = Some(node.clone());
            self.has_changed = true;
        }
    }

    /// The row whose columns type a key without a schema.
    fn row<'n>(&'n self, debezium: &'n Debezium) -> Decoded<&'n Node> {
        match (&debezium.declared, &self.value_schema) {
            (Some(declared), _) => Ok(&declared.row),
            (None, Some(value)) => Ok(image_of(value).unwrap_or(value)),
            (None, None) => Err(DecodeError::no_schema()),
        }
    }

    /// The type of a JSON object that has no schema.
    fn object_type(&mut self, debezium: &Debezium, object: &[u8]) -> Decoded<Arc<Node>> {
        if let Some(known) = self.inferred.as_ref().filter(|known| has_fields_of(known, object)) {
            return Ok(known.clone());
        }
        let row = self.row(debezium)?;
        let field = |(name, _): &(String, &str)| match row.field(name) {
            Some(column) => Ok(column.clone()),
            None if name == ID_COLUMN && self.are_of_documents() => Ok(Field::new(name, Node::plain(Wire::Text))),
            None if !debezium.settings.key.is_empty() => Ok(Field::new(name, Node::plain(Wire::Untyped))),
            None => Err(DecodeError::new(format!(
                "its Kafka key has the field `{name:.100}`, which its row or `columns` lacks"
            ))),
        };
        let fields = members(object)?.iter().map(field).collect::<Decoded<_>>()?;
        Ok(self.inferred.insert(Arc::new(Node::plain(Wire::Struct(fields)))).clone())
    }

    /// Whether these are the keys of MongoDB's envelopes, whose `id` is text and need not be in `columns`. Before the
    /// first value, the table's own key shows that.
    fn are_of_documents(&self) -> bool {
        let has_text_id =
            |row: &Node| row.field(ID_COLUMN).is_some_and(|id| matches!(id.node.kind(), Ok(Kind::String)));
        self.value_schema.as_deref().is_some_and(|value| is_document(value) || has_text_id(value))
    }

    /// Reads text as the value of the one column that `key` names.
    fn plain_value(&mut self, debezium: &Debezium, text: &str) -> Decoded<Key<'static>> {
        let node = match &self.inferred {
            Some(known) if !matches!(known.wire, Wire::Struct(_)) => known.clone(),
            _ => {
                let is_the_key = |field: &&Field| debezium.settings.key == [stored_name(&field.name)];
                let column = self.row(debezium)?.fields().iter().find(is_the_key).ok_or_else(names_no_columns)?;
                Arc::new(column.node.clone())
            }
        };
        self.inferred = Some(node.clone());
        let json = if text.starts_with('"') { text.into() } else { as_json(&node, text) };
        Ok(Key { node, body: Body::Json(json.into_bytes().into()) })
    }

    /// Reads `StringConverter`'s text, if its fields are just the columns that `key` names.
    fn struct_text(&mut self, debezium: &Debezium, text: &str) -> Decoded<Key<'static>> {
        let wanted = &debezium.settings.key;
        if wanted.is_empty() {
            return Err(names_no_columns());
        }
        let row = self.row(debezium)?;
        let fields = struct_fields(text, row).unwrap_or_default();
        let names: BTreeSet<String> = fields.iter().map(|(name, _)| stored_name(name)).collect();
        if fields.len() != wanted.len() || !wanted.iter().all(|name| names.contains(name)) {
            return Err(DecodeError::new(
                "it is `StringConverter`'s text, and has no single reading as the columns of `key`",
            ));
        }
        let member = |(name, value): &(&str, String)| {
            let json = match row.field(name) {
                Some(column) => as_json(&column.node, value),
                None => Value::from(value.as_str()).to_string(),
            };
            format!("{}:{json}", Value::from(*name))
        };
        let object = format!("{{{}}}", fields.iter().map(member).collect::<Vec<_>>().join(",")).into_bytes();
        Ok(Key { node: self.object_type(debezium, &object)?, body: Body::Json(object.into()) })
    }

    /// Refuses a key that differs from its row's, and every such key after one has.
    fn check_against_row(&self, debezium: &Debezium, key: &Key<'_>, value: Option<&Body<'_>>) -> Decoded<()> {
        let differs = || DecodeError::new("this topic's Kafka keys are not the values of `key`");
        if debezium.has_other_keys.load(Ordering::Relaxed) {
            return Err(differs());
        }
        let Some((body, schema)) = value.zip(self.value_schema.as_deref()) else { return Ok(()) };
        let is_envelope = debezium.settings.format != Some(Format::Rows) && image_of(schema).is_some();
        let names = &debezium.settings.key;
        let in_row = read_body!(body, |input| key_of_value(input, schema, is_envelope, names));
        // A value that cannot be read is refused later, for its own reason.
        for part in in_row.unwrap_or_default() {
            let in_key = read_body!(&key.body, |input| part_of_key(input, &key.node, &part))?;
            if in_key.cell(0) != part.value.cell(0) {
                debezium.has_other_keys.store(true, Ordering::Relaxed);
                return Err(differs());
            }
        }
        Ok(())
    }
}

fn names_no_columns() -> DecodeError {
    DecodeError::new("its Kafka key names no columns; set `key`")
}

/// The text of a key whose schema says that it is a string.
fn text_with_schema(node: &Node, body: &Body<'_>) -> Option<String> {
    match body {
        Body::Json(json) if matches!(node.wire, Wire::Text) => serde_json::from_slice(json).ok(),
        _ => None,
    }
}

/// Whether a JSON object is the commonest kind of key: this struct's only field, with a whole number or plain ASCII.
#[inline]
fn is_one_plain_field(node: &Node, object: &[u8]) -> bool {
    let (Wire::Struct(fields), [b'{', inside @ .., b'}']) = (&node.wire, object) else { return false };
    let [field] = fields.as_slice() else { return false };
    match field.label.strip_from(inside) {
        Some([b'"', text @ .., b'"']) => text.is_ascii() && words::plain_text_length(text) == text.len(),
        Some(number @ [b'1'..=b'9', ..]) => number.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

/// Whether a JSON object has just the fields of this struct.
fn has_fields_of(node: &Node, object: &[u8]) -> bool {
    let mut count = 0;
    let walk = |mut input: JsonInput<'_>| {
        input.fields(
            node,
            |_| Err(DecodeError::new("")),
            |input, _| {
                count += 1;
                input.skip(node)
            },
        )
    };
    matches!(node.wire, Wire::Struct(_))
        && JsonInput::new(object).and_then(walk).is_ok()
        && count == node.fields().len()
}

/// Splits `Struct{a=1,b=x}` wherever a comma is followed by what could be a field's name and `=`.
fn struct_fields<'a>(text: &'a str, row: &Node) -> Option<Vec<(&'a str, String)>> {
    let could_be_name = |name: &str| {
        let is_word = !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        is_word || row.field(name).is_some()
    };
    let mut fields: Vec<(&str, String)> = Vec::new();
    for piece in text.strip_prefix(STRUCT_START)?.strip_suffix('}')?.split(',') {
        match piece.split_once('=') {
            Some((name, value)) if could_be_name(name) => fields.push((name, value.into())),
            _ => fields.last_mut()?.1.extend([",", piece]),
        }
    }
    Some(fields)
}

/// A value in Java's spelling, as JSON for a column of this type.
fn as_json(column: &Node, text: &str) -> String {
    let is_literal = matches!(text, "true" | "false") || text.parse::<serde_json::Number>().is_ok();
    match column.kind() {
        Ok(Kind::String | Kind::Bytes) => Value::from(text).to_string(),
        _ if is_literal => text.into(),
        _ => Value::from(text).to_string(),
    }
}

/// One column of a row's key, which is not null.
struct KeyPart {
    name: String,
    kind: Kind,
    value: ColumnBuilder,
}

/// The key's columns in a value: those of the new row, or else of the old one.
fn key_of_value(input: &mut impl Input, node: &Node, is_envelope: bool, names: &[String]) -> Decoded<Vec<KeyPart>> {
    if !is_envelope {
        return key_of_row(input, node, names);
    }
    let mut before = Vec::new();
    let mut after = Vec::new();
    if !input.is_null(node)? {
        input.fields(
            node,
            |_| Ok(()),
            |input, at| {
                let field = &node.fields()[at];
                match field.name.as_str() {
                    "before" => before = key_of_row(input, &field.node, names)?,
                    "after" => after = key_of_row(input, &field.node, names)?,
                    _ => input.skip(&field.node)?,
                }
                Ok(())
            },
        )?;
    }
    Ok(if after.is_empty() { before } else { after })
}

fn key_of_row(input: &mut impl Input, row: &Node, names: &[String]) -> Decoded<Vec<KeyPart>> {
    let mut parts = Vec::new();
    if !matches!(row.wire, Wire::Struct(_)) {
        input.skip(row)?;
    } else if !input.is_null(row)? {
        input.fields(
            row,
            |_| Ok(()),
            |input, at| {
                let field = &row.fields()[at];
                if !names.contains(&stored_name(&field.name)) {
                    return input.skip(&field.node);
                }
                let kind = field.node.kind()?;
                let mut value = ColumnBuilder::new(&kind, 1);
                read_value(input, &field.node, &mut value)?;
                if value.is_valid(0) {
                    parts.push(KeyPart { name: field.name.clone(), kind, value });
                }
                Ok(())
            },
        )?;
    }
    Ok(parts)
}

/// What a Kafka key holds for one column, in that column's type.
fn part_of_key(input: &mut impl Input, key: &Node, part: &KeyPart) -> Decoded<ColumnBuilder> {
    let mut value = ColumnBuilder::new(&part.kind, 1);
    let Wire::Struct(fields) = &key.wire else {
        read_value(input, key, &mut value)?;
        input.finish()?;
        return Ok(value);
    };
    input.fields(
        key,
        |_| Ok(()),
        |input, at| match &fields[at] {
            field if field.name == part.name => read_value(input, &field.node, &mut value),
            other => input.skip(&other.node),
        },
    )?;
    Ok(value)
}
