//! Canal's and Maxwell's messages, which both pass on the rows of MySQL's binlog in JSON.
//!
//! Each row is spelled anew as one of Debezium's envelopes, and then takes the same steps as those. So keys, order,
//! schema changes, dead letters and limits have one set of rules.
//!
//! 1. A [`Dialect`], `canal` or `maxwell`, takes a record apart into a [`Message`], with `ddl` for statements.
//! 2. `layout` works out the columns and the key when those change, with `mysql_types` for Canal's types.
//! 3. `envelope` spells each row, with `spelling` for its values.
//! 4. `chunk` collects the rows into batches.

mod canal;
mod chunk;
mod ddl;
mod envelope;
mod layout;
mod maxwell;
mod mysql_types;
mod spelling;

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::config::{Decimals, Settings};
use varved_core::schema::retype::Evaluate;
use varved_core::schema::{Schema, sql};

use super::MessageFormat;
use super::debezium::Debezium;
use crate::encoding::json_object::unquoted;
use crate::encoding::{DecodeError, Decoded, Node, connect};
use crate::records::{Record, Records};

pub(crate) use canal::Canal;
pub(crate) use maxwell::Maxwell;

/// What sets Canal's messages apart from Maxwell's.
pub(crate) trait Dialect: Send + Sync {
    /// Whether every value is sent as a string, and bytes as one character each.
    const SENDS_STRINGS: bool;

    fn parse<'a>(record: &Record<'a>, members: &Members<'a>, settings: &Settings) -> Decoded<Message<'a>>;
}

/// The names and values of a JSON object, as they are written.
pub(crate) struct Members<'a>(Vec<(&'a str, &'a str)>);

/// What one record says.
pub(crate) struct Message<'a> {
    content: Content<'a>,
    source: Source<'a>,
}

enum Content<'a> {
    /// It changes no row.
    Notice,
    Truncate,
    Rows(Rows<'a>),
    /// The table cannot follow it. That is no fault in a message of another source table.
    Refused(DecodeError),
}

struct Rows<'a> {
    operation: Operation,
    rows: Vec<Row<'a>>,
    /// The JSON object of each column's type in MySQL, if the dialect sends one.
    types: Option<&'a str>,
    /// The names of the primary key's columns, perhaps in lower case.
    key: Vec<Cow<'a, str>>,
}

/// One row's JSON objects.
struct Row<'a> {
    data: &'a str,
    /// In an update: what the changed columns held before.
    old: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Read,
    Insert,
    Update,
    Delete,
}

/// Where and when the source made a change.
struct Source<'a> {
    database: Cow<'a, str>,
    table: Cow<'a, str>,
    time_ms: Option<i64>,
    place: Option<Place>,
}

enum Place {
    Binlog {
        file: u64,
        offset: u64,
    },
    /// TiDB's timestamp of a commit.
    Commit(u64),
}

/// Canal's or Maxwell's format for one table.
pub(crate) struct Binlog<D> {
    dialect: PhantomData<D>,
    settings: Arc<Settings>,
    /// The row's type, if the table has `columns`.
    declared: Option<Node>,
    debezium: Debezium,
    /// Cleared once `source_table` is known to name a table of the topic, or has been warned of.
    may_be_misnamed: AtomicBool,
}

impl<D: Dialect> Binlog<D> {
    pub fn new(settings: &Arc<Settings>, debezium: Debezium) -> Result<Self> {
        let columns = settings.columns.as_deref().map(sql::parse_columns).transpose()?;
        // Neither dialect sends a decimal as base64.
        let declared = columns.map(|columns| connect::declared_row(&columns, Some(Decimals::Text)));
        let may_be_misnamed = AtomicBool::new(settings.source_table.is_some());
        Ok(Self { dialect: PhantomData, settings: settings.clone(), declared, debezium, may_be_misnamed })
    }

    /// Warns, once, that the table has had only the rows of other source tables, such as this one.
    fn warn_of_source_table(&self, other: &Source<'_>) {
        if let Some(wanted) = &self.settings.source_table
            && self.may_be_misnamed.swap(false, Ordering::Relaxed)
        {
            let Source { database, table, .. } = other;
            tracing::warn!(
                table = self.settings.name,
                "`source_table` is `{wanted}`, of which no row has come yet; it skips those of others, such as \
                 `{database:.100}.{table:.100}`"
            );
        }
    }
}

impl<D: Dialect> MessageFormat for Binlog<D> {
    fn set_table_schema(&mut self, schema: &Schema) {
        self.debezium.set_table_schema(schema);
        *self.may_be_misnamed.get_mut() &= !schema.is_defined();
    }

    fn prepare_reload(&mut self, replaced: &Schema) {
        self.debezium.prepare_reload(replaced);
    }

    fn set_evaluator(&mut self, evaluate: Evaluate) {
        self.debezium.set_evaluator(evaluate);
    }

    fn decode(&self, records: &Records) -> Result<Vec<ChangeBatch>> {
        chunk::decode(self, records)
    }

    fn is_side_topic(&self, records: &Records) -> Option<bool> {
        records.iter().any(|record| record.value.is_some()).then_some(false)
    }
}

impl<'a> Members<'a> {
    /// A member's value as it is written. `None` for a null too.
    fn get(&self, wanted: &str) -> Option<&'a str> {
        let found = self.0.iter().find(|(name, _)| name[1..name.len() - 1] == *wanted);
        found.map(|(_, value)| *value).filter(|value| *value != "null")
    }

    fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        unquoted(self.get(name)?)
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }
}

impl<'a> Source<'a> {
    fn of(members: &Members<'a>, time_ms: Option<i64>, place: Option<Place>) -> Self {
        let name = |member| members.text(member).unwrap_or_default();
        Self { database: name("database"), table: name("table"), time_ms, place }
    }

    /// Whether `source_table` means this table. Without a database, it means that table in any.
    fn is_named(&self, source_table: &str) -> bool {
        let qualified = source_table.split_once('.');
        let is_same = |a: &str, b: &str| a.eq_ignore_ascii_case(b);
        is_same(&self.table, source_table)
            || qualified
                .is_some_and(|(database, table)| is_same(&self.database, database) && is_same(&self.table, table))
    }
}
