//! The fields of a MongoDB document that `columns` names, as typed columns beside the document's text.
//!
//! The text is Extended JSON, in which an object stands for each type that JSON lacks:
//!
//! ```text
//! {"visits": {"$numberLong": "2"},"at": {"$date": 1709168523456},"referrer": {"$oid": "65e0…"}}
//! ```
//!
//! A text column takes a value of any type, since one field may have several. Any other column takes only what it holds
//! exactly, except that a float takes the nearest value.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use varved_core::schema::Kind;
use varved_core::schema::calendar::{self, DAY_US};

use crate::encoding::json_object::{raw_items, raw_members, unquoted};
use crate::encoding::{Cell, ColumnBuilder, DecodeError, Decoded, JsonInput, Logical, Node, Values, Wire, read_value};

const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
const UUID_SUBTYPE: &str = "04";

/// The members of a document or of one within it, as they are written.
struct Members<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Members<'a> {
    fn of(object: &'a str) -> Decoded<Self> {
        if !object.starts_with('{') {
            return Err(DecodeError::new("it is not a document"));
        }
        raw_members(object).map(Self)
    }

    fn get(&self, wanted: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| unquoted(name).is_some_and(|name| name == wanted)).map(|(_, value)| *value)
    }

    fn text(&self, wanted: &str) -> Option<Cow<'a, str>> {
        unquoted(self.get(wanted)?)
    }
}

/// A plain value, without the object that Extended JSON may have put around it.
enum Plain<'a> {
    /// As JSON spells it.
    Json(&'a str),
    Number(Cow<'a, str>),
    Date {
        ms: i64,
    },
    ObjectId(Cow<'a, str>),
    Binary {
        bytes: Vec<u8>,
        is_uuid: bool,
    },
}

impl Plain<'_> {
    fn is_number(&self) -> bool {
        match self {
            Self::Json(json) => json.starts_with(|first: char| first == '-' || first.is_ascii_digit()),
            other => matches!(other, Self::Number(_)),
        }
    }
}

/// Reads a document's fields into their columns. `fields` is a struct, and `targets` has a column for each of its fields.
pub(crate) fn read_fields(
    document: &str,
    fields: &Node,
    targets: &[Option<usize>],
    columns: &mut [ColumnBuilder],
) -> Decoded<()> {
    let as_json;
    let members = match Members::of(document) {
        Ok(members) => members,
        Err(_) => {
            as_json = with_finite_numbers_only(document);
            Members::of(&as_json).map_err(|error| error.within("its document"))?
        }
    };
    for (field, target) in fields.fields().iter().zip(targets) {
        if let Some((value, column)) = members.get(&field.name).zip(*target) {
            read(value, &field.node, &mut columns[column])
                .map_err(|error| error.within(format!("column `{}`", field.name)))?;
        }
    }
    Ok(())
}

/// The connector writes `NaN` and the infinities bare, which no JSON has. This wraps them as Extended JSON does.
fn with_finite_numbers_only(document: &str) -> String {
    let mut json = String::with_capacity(document.len());
    let mut rest = document;
    let mut is_in_text = false;
    while let Some(letter) = rest.chars().next() {
        if let Some(word) = NOT_FINITE.into_iter().find(|word| !is_in_text && rest.starts_with(word)) {
            json.extend(["{\"$numberDouble\": \"", word, "\"}"]);
            rest = &rest[word.len()..];
            continue;
        }
        is_in_text ^= letter == '"';
        let letters = if letter == '\\' { 2 } else { 1 };
        let (taken, after) = rest.split_at(rest.chars().take(letters).map(char::len_utf8).sum());
        json.push_str(taken);
        rest = after;
    }
    json
}

fn read(value: &str, node: &Node, column: &mut ColumnBuilder) -> Decoded<()> {
    if value == "null" {
        column.push_null();
        return Ok(());
    }
    match (&node.wire, &mut column.values) {
        (Wire::Array(item), Values::List { items, .. }) if value.starts_with('[') => {
            raw_items(value)?.into_iter().try_for_each(|value| read(value, item, items))?;
        }
        (Wire::Array(_), _) => return Err(DecodeError::new("it is not an array")),
        (Wire::Map(of), Values::List { items, .. }) => {
            for (name, value) in embedded(value)?.0 {
                let Values::Struct(entry) = &mut items.values else { return Err(DecodeError::new("it is not a map")) };
                entry[0].push(Cell::Bytes(unquoted(name).unwrap_or_default().as_bytes()))?;
                read(value, of, &mut entry[1])?;
                items.close(true);
            }
        }
        (Wire::Struct(fields), Values::Struct(columns)) => {
            let members = embedded(value)?;
            for (field, column) in fields.iter().zip(columns) {
                read(members.get(&field.name).unwrap_or("null"), &field.node, column)?;
            }
        }
        _ => return read_plain(value, node, column),
    }
    column.close(true);
    Ok(())
}

/// The members of an embedded document. An object that stands for a plain value is none.
fn embedded(value: &str) -> Decoded<Members<'_>> {
    let members = Members::of(value)?;
    if unwrapped(&members).is_some() { Err(DecodeError::new("it is not a document")) } else { Ok(members) }
}

/// The value that an object stands for, in the strict spelling of Extended JSON or in a later one.
fn unwrapped<'a>(members: &Members<'a>) -> Option<Plain<'a>> {
    let &(name, inner) = members.0.first()?;
    Some(match &*unquoted(name)? {
        "$numberInt" | "$numberLong" | "$numberDouble" | "$numberDecimal" => Plain::Number(unquoted(inner)?),
        "$oid" => Plain::ObjectId(unquoted(inner)?),
        "$undefined" => Plain::Json("null"),
        "$date" => {
            let of_text = || (calendar::parse_timestamp_ns(&unquoted(inner)?)? / 1_000_000).try_into().ok();
            let of_object = || Members::of(inner).ok()?.text("$numberLong")?.parse().ok();
            Plain::Date { ms: inner.parse().ok().or_else(of_text).or_else(of_object)? }
        }
        "$binary" => {
            let (base64, subtype) = match Members::of(inner) {
                Ok(parts) => (parts.text("base64")?, parts.text("subType")?),
                Err(_) => (unquoted(inner)?, members.text("$type")?),
            };
            Plain::Binary { bytes: BASE64.decode(&*base64).ok()?, is_uuid: subtype == UUID_SUBTYPE }
        }
        _ => return None,
    })
}

fn read_plain(value: &str, node: &Node, column: &mut ColumnBuilder) -> Decoded<()> {
    let plain = Members::of(value).ok().and_then(|members| unwrapped(&members)).unwrap_or(Plain::Json(value));
    let mut read_json = |json: &str| read_value(&mut JsonInput::new(json.as_bytes())?, node, column);
    let misfit = |what: &str| Err(DecodeError::new(format!("it is {what}, which is no {}", node.kind()?)));
    match (plain, &node.logical) {
        (Plain::Json("null"), _) => read_json("null"),
        (plain, Logical::Declared(Kind::String)) => column.push(Cell::Bytes(as_text(plain).as_bytes())),
        (Plain::Binary { bytes, .. }, _) if matches!(node.wire, Wire::Bytes) => column.push(Cell::Bytes(&bytes)),
        (Plain::Binary { .. }, _) => misfit("binary"),
        (Plain::ObjectId(_), _) => misfit("an ObjectId"),
        (Plain::Date { ms }, Logical::Temporal(kind, _)) => match (kind, ms.checked_mul(1000)) {
            (Kind::Timestamp | Kind::TimestampTz, Some(micros)) => column.push(Cell::Int(micros)),
            (Kind::Date, Some(micros)) if micros % DAY_US == 0 => column.push(Cell::Int(micros / DAY_US)),
            _ => misfit("a moment"),
        },
        (Plain::Date { .. }, _) => misfit("a moment"),
        // Applications count in seconds or in milliseconds, so a number is a time only where `columns` gives its unit.
        (plain, Logical::Temporal(_, 1)) if plain.is_number() => misfit("a number"),
        // Text would be taken for base64, which only Connect's converter sends.
        _ if matches!(node.wire, Wire::Bytes) => misfit("not binary"),
        (Plain::Number(word), _) if NOT_FINITE.contains(&&*word) => read_json(&format!("\"{word}\"")),
        (Plain::Number(digits), _) => read_json(&digits),
        (Plain::Json(json), _) => read_json(json),
    }
}

/// A string is itself, and a document or an array is its Extended JSON.
fn as_text(plain: Plain<'_>) -> Cow<'_, str> {
    match plain {
        Plain::Json(json) => unquoted(json).unwrap_or(json.into()),
        Plain::Number(text) | Plain::ObjectId(text) => text,
        Plain::Date { ms } => {
            let mut text = String::new();
            calendar::write_timestamp(&mut text, ms.saturating_mul(1000), "Z");
            text.into()
        }
        Plain::Binary { bytes, is_uuid } => match uuid::Uuid::from_slice(&bytes) {
            Ok(uuid) if is_uuid => uuid.to_string().into(),
            _ => BASE64.encode(bytes).into(),
        },
    }
}
