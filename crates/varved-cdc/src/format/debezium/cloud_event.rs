//! Reads what Debezium's `CloudEventsConverter` writes in JSON, by putting the envelope together again.
//!
//! The converter keeps `before` and `after` in `data`. Every other field becomes an attribute, whose name is
//! `iodebezium` and then the field's letters and digits, which some versions put in lower case: `source.ts_ms` is
//! `iodebeziumtsms`.

use super::declared::envelope_around;
use crate::encoding::json_object::{member, members, schema_and_payload};
use crate::encoding::{DecodeError, Decoded, Field, Node, connect};

const PREFIX: &str = "iodebezium";

pub(crate) struct CloudEvent<'a> {
    attributes: &'a [(String, &'a str)],
    /// The Connect schema of `before` and `after`, unless the converter leaves schemas out.
    pub schema: Option<&'a str>,
    /// The members of the data: `before` and `after`.
    images: Vec<(String, &'a str)>,
}

pub(crate) fn is_cloud_event(has: impl Fn(&str) -> bool) -> bool {
    has("specversion") && has("iodebeziumop")
}

pub(crate) fn not_json() -> DecodeError {
    DecodeError::new(
        "it is a CloudEvent that is not all JSON; set the converter's `serializer.type` and `data.serializer.type` to `json`",
    )
}

/// The envelope around a schema that has only `before` and `after`, as the data of a CloudEvent has.
pub(crate) fn parse_data_schema(schema: &str) -> Decoded<Node> {
    let images = connect::parse(schema)?;
    let row = images.field("after").or(images.field("before"));
    let row = row.ok_or_else(|| DecodeError::new("it is a CloudEvent whose data has neither `before` nor `after`"))?;
    Ok(envelope_around(&row.node))
}

impl<'a> CloudEvent<'a> {
    /// `None` if these members are no CloudEvent of Debezium's.
    pub fn find(attributes: &'a [(String, &'a str)]) -> Decoded<Option<Self>> {
        if !is_cloud_event(|name| member(attributes, name).is_some()) {
            return Ok(None);
        }
        let data = member(attributes, "data").filter(|data| data.starts_with('{')).ok_or_else(not_json)?;
        let data = members(data.as_bytes())?;
        Ok(Some(match schema_and_payload(&data) {
            Some((schema, payload)) => Self {
                attributes,
                schema: Some(schema).filter(|schema| *schema != "null"),
                images: if payload == "null" { Vec::new() } else { members(payload.as_bytes())? },
            },
            None => Self { attributes, schema: None, images: data },
        }))
    }

    /// `before` or `after`, as JSON.
    pub fn image(&self, name: &str) -> Option<&'a str> {
        member(&self.images, name)
    }

    /// A field of the envelope or of its `source`, as JSON.
    pub fn field(&self, name: &str) -> Option<&'a str> {
        let attribute: String = PREFIX.chars().chain(name.chars().filter(char::is_ascii_alphanumeric)).collect();
        let value = member(self.attributes, &attribute).or_else(|| member(self.attributes, &attribute.to_lowercase()));
        value.filter(|value| *value != "null").map(unquote_integer)
    }

    /// The JSON of an envelope of this type.
    pub fn envelope(&self, envelope: &Node) -> Vec<u8> {
        let as_member = |field: &Field| Some(format!("\"{}\":{}", field.name, self.field(&field.name)?));
        let source_fields = envelope.field("source").map_or(&[][..], |source| source.node.fields());
        let source = source_fields.iter().filter_map(as_member).collect::<Vec<_>>().join(",");
        let transaction = match (member(self.attributes, "iodebeziumtxid"), self.field("tx_data_collection_order")) {
            (Some(id), Some(order)) => format!(r#"{{"id":{id},"data_collection_order":{order}}}"#),
            _ => "null".into(),
        };
        let before = self.image("before").unwrap_or("null");
        let after = self.image("after").unwrap_or("null");
        let op = self.field("op").unwrap_or("null");
        format!(r#"{{"before":{before},"after":{after},"source":{{{source}}},"op":{op},"transaction":{transaction}}}"#)
            .into_bytes()
    }
}

/// An attribute holds no integer of 64 bits, so the converter writes those as text.
fn unquote_integer(json: &str) -> &str {
    let text = json.trim_matches('"');
    if text.parse::<i64>().is_ok_and(|number| number.to_string() == text) { text } else { json }
}
