//! Maxwell's JSON. A message has one row and no types, and its Kafka key names the row's key.

use std::borrow::Cow;

use varved_core::config::Settings;

use super::{Content, Dialect, Members, Message, Operation, Place, Row, Rows, Source};
use crate::encoding::json_object::{raw_items, raw_members, unquoted};
use crate::encoding::{DecodeError, Decoded};
use crate::records::Record;

/// How the types of messages start that hold no row: DDL, and the ends of a bootstrap.
const NOTICES: [&str; 4] = ["database-", "table-", "bootstrap-start", "bootstrap-complete"];

pub(crate) struct Maxwell;

impl Dialect for Maxwell {
    const SENDS_STRINGS: bool = false;

    fn parse<'a>(record: &Record<'a>, members: &Members<'a>, _: &Settings) -> Decoded<Message<'a>> {
        let kind =
            members.text("type").ok_or_else(|| DecodeError::new("it has no `type`, as Maxwell's messages do"))?;
        let time_ms = members.number("ts").and_then(|seconds: i64| seconds.checked_mul(1000));
        let source = Source::of(members, time_ms, members.text("position").and_then(|text| binlog_place(&text)));
        let operation = match &*kind {
            "bootstrap-insert" => Operation::Read,
            "insert" => Operation::Insert,
            "update" => Operation::Update,
            "delete" => Operation::Delete,
            notice if NOTICES.iter().any(|start| notice.starts_with(start)) => {
                return Ok(Message { content: Content::Notice, source });
            }
            _ => return Err(DecodeError::new("its `type` is none of Maxwell's")),
        };
        let data = members.get("data").ok_or_else(|| DecodeError::new("it has no `data`"))?;
        let rows = vec![Row { data, old: members.get("old") }];
        let key = key_names(record, members).unwrap_or_default();
        Ok(Message { content: Content::Rows(Rows { operation, rows, types: None, key }), source })
    }
}

/// The place in a text such as `mysql-bin.000006:800911`.
fn binlog_place(position: &str) -> Option<Place> {
    let (name, offset) = position.rsplit_once(':')?;
    let (_, file) = name.rsplit_once('.')?;
    Some(Place::Binlog { file: file.parse().ok()?, offset: offset.parse().ok()? })
}

/// The columns of the primary key, from the message or from either form of its Kafka key:
/// `{"database": "d", "table": "t", "pk.id": 1}` or `["d", "t", [{"id": 1}]]`.
fn key_names<'a>(record: &Record<'a>, members: &Members<'a>) -> Option<Vec<Cow<'a, str>>> {
    if let Some(names) = members.get("primary_key_columns") {
        return raw_items(names).ok()?.into_iter().map(unquoted).collect();
    }
    let key = str::from_utf8(record.key?).ok()?;
    if key.starts_with('[') {
        let parts = raw_items(raw_items(key).ok()?.get(2)?).ok()?;
        return parts.into_iter().map(|part| unquoted(raw_members(part).ok()?.first()?.0)).collect();
    }
    let column = |name: Cow<'a, str>| match name {
        Cow::Borrowed(name) => name.strip_prefix("pk.").map(Cow::from),
        Cow::Owned(name) => name.strip_prefix("pk.").map(|column| column.to_string().into()),
    };
    Some(raw_members(key).ok()?.into_iter().filter_map(|(name, _)| column(unquoted(name)?)).collect())
}
