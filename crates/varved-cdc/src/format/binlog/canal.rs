//! Canal's flat JSON, which TiCDC writes too. One message has all the rows of a binlog event.

use varved_core::config::Settings;
use varved_core::schema::assume::OnUnknownDefault;

use super::ddl::adds_filled_column;
use super::{Content, Dialect, Members, Message, Operation, Place, Row, Rows, Source};
use crate::encoding::json_object::{raw_items, raw_members, unquoted};
use crate::encoding::{DecodeError, Decoded};
use crate::records::Record;

/// The types of messages that are no DDL, and hold no rows.
const NOTICES: [&str; 6] = ["TIDB_WATERMARK", "QUERY", "GTID", "XACOMMIT", "XAROLLBACK", "MHEARTBEAT"];

pub(crate) struct Canal;

impl Dialect for Canal {
    const SENDS_STRINGS: bool = true;

    fn parse<'a>(_: &Record<'a>, members: &Members<'a>, settings: &Settings) -> Decoded<Message<'a>> {
        let kind = members.text("type").ok_or_else(|| DecodeError::new("it has no `type`, as Canal's messages do"))?;
        let extension = members.get("_tidb").map(raw_members).transpose()?;
        let extension = Members(extension.unwrap_or_default());
        let source = Source::of(members, members.number("es"), extension.number("commitTs").map(Place::Commit));
        let is_cut_to_key = extension.get("onlyHandleKey") == Some("true")
            || extension.text("claimCheckLocation").is_some_and(|at| !at.is_empty());
        let content = match &*kind {
            // `ERASE` is `DROP TABLE`. A table that is made again under that name has none of the old rows.
            "TRUNCATE" | "ERASE" if !source.table.is_empty() => Content::Truncate,
            _ if members.get("isDdl") == Some("true") => ddl(members, &source, settings),
            "INSERT" | "UPDATE" if is_cut_to_key => Content::Refused(DecodeError::new(
                "TiCDC has cut its row down to the key; raise `max-message-bytes`, and turn `large-message-handle` off",
            )),
            "INIT" => rows(members, Operation::Read)?,
            "INSERT" => rows(members, Operation::Insert)?,
            "UPDATE" => rows(members, Operation::Update)?,
            "DELETE" => rows(members, Operation::Delete)?,
            notice if NOTICES.contains(&notice) => Content::Notice,
            _ => return Err(DecodeError::new("its `type` is none of Canal's")),
        };
        Ok(Message { content, source })
    }
}

fn rows<'a>(members: &Members<'a>, operation: Operation) -> Decoded<Content<'a>> {
    let list = |name: &str| {
        let items = members.get(name).map(items_of).transpose().map_err(|error| error.within(format!("`{name}`")));
        items.map(Option::unwrap_or_default)
    };
    let data = list("data")?;
    let old = if operation == Operation::Update { list("old")? } else { Vec::new() };
    if data.is_empty() || (!old.is_empty() && old.len() != data.len()) {
        return Err(DecodeError::new("its `data` has no rows, or not as many as its `old`"));
    }
    let row = |(at, data)| Row { data, old: old.get(at).copied().filter(|old| *old != "null") };
    let key = list("pkNames")?.into_iter().map(unquoted).collect::<Option<_>>();
    Ok(Content::Rows(Rows {
        operation,
        rows: data.into_iter().enumerate().map(row).collect(),
        types: members.get("mysqlType"),
        key: key.ok_or_else(|| DecodeError::new("its `pkNames` are no names"))?,
    }))
}

/// The items of a valid array. Most messages have one row, which a search for a second brace shows without parsing it.
fn items_of(array: &str) -> Decoded<Vec<&str>> {
    let is_one_object = array.starts_with("[{") && array.ends_with("}]") && !array[2..].contains('{');
    if is_one_object { Ok(vec![&array[1..array.len() - 1]]) } else { raw_items(array) }
}

/// The next rows show a table's new columns, but nothing shows what the source has put in those for its older rows.
fn ddl<'a>(members: &Members<'a>, source: &Source<'_>, settings: &Settings) -> Content<'a> {
    let statement = members.text("sql").unwrap_or_default();
    if settings.on_unknown_default == Some(OnUnknownDefault::Null) || !adds_filled_column(&statement) {
        return Content::Notice;
    }
    let Source { database, table, .. } = source;
    Content::Refused(DecodeError::stop(format!(
        "it adds a column to `{database:.100}.{table:.100}` that the source fills in its older rows, with values that no \
         message carries; set `on_unknown_default = \"null\"` to go on with nulls there, or `source_table` if that is \
         another table"
    )))
}
