//! How Hudi's reader merges a key's versions, which depends on the table's payload class and on the release of Hudi.

use varved_core::config::EnvelopeColumn;

use super::version::{BY_PAYLOAD, TableVersion};
use crate::hudi::properties::{COMMIT_TIME, EVENT_TIME, Properties};

/// The classes that keep one whole row, chosen by commit time or by columns.
const PLAIN: [&str; 3] = ["OverwriteWithLatestAvroPayload", "DefaultHoodieRecordPayload", "EventTimeAvroPayload"];
const POSTGRES: &str = "org.apache.hudi.common.model.debezium.PostgresDebeziumAvroPayload";
const MYSQL: &str = "org.apache.hudi.common.model.debezium.MySqlDebeziumAvroPayload";

/// The payload classes whose merges varved can repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Plain,
    /// Orders by the LSN, and keeps the values that PostgreSQL left out of an update.
    Postgres,
    /// Orders by the place in the binlog.
    MySql,
}

impl Payload {
    /// The error says what else merges the table's rows.
    pub fn of(properties: &Properties) -> Result<Self, String> {
        let is_plain =
            |class: &str| class.strip_prefix("org.apache.hudi.common.model.").is_some_and(|name| PLAIN.contains(&name));
        let payload = match properties.get("compaction.payload.class").or(properties.get("table.legacy.payload.class"))
        {
            Some(POSTGRES) => Self::Postgres,
            Some(MYSQL) => Self::MySql,
            Some(class) if !is_plain(class) => {
                return Err(format!("it merges rows with the custom payload class {class}"));
            }
            _ => Self::Plain,
        };
        let is_known_strategy = |id: &str| [EVENT_TIME[1].1, COMMIT_TIME[1].1, BY_PAYLOAD].contains(&id);
        let is_known = |name: &str, value: &str| match name {
            "record.merge.mode" => value.ends_with("_TIME_ORDERING") || payload != Self::Plain,
            "table.partial.update.mode" => payload == Self::Postgres,
            _ => is_known_strategy(value),
        };
        for name in [
            "record.merge.mode",
            "table.partial.update.mode",
            "record.merge.strategy.id",
            "compaction.record.merger.strategy",
        ] {
            if let Some(value) = properties.get(name).filter(|value| !is_known(name, value)) {
                return Err(format!("it has hoodie.{name}={value}"));
            }
        }
        Ok(payload)
    }

    /// A Debezium payload's class, and the column by which it orders.
    pub fn class_and_ordering_field(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Plain => None,
            Self::Postgres => Some((POSTGRES, EnvelopeColumn::LSN)),
            Self::MySql => Some((MYSQL, EnvelopeColumn::SEQUENCE)),
        }
    }
}

/// The payload class that a table's writer most likely had, if the table does not say. Hudi 0.x stores none for
/// Copy-on-Write, and its default lets the later commit win, whatever the precombine field says.
pub fn assumed_class(properties: &Properties) -> Option<&'static str> {
    let is_stored = properties.get("compaction.payload.class").or(properties.get("record.merge.mode")).is_some();
    if is_stored || TableVersion::of(properties) != Some(TableVersion::Six) {
        return None;
    }
    Some(match properties.get("table.precombine.field")? {
        EnvelopeColumn::LSN => POSTGRES,
        EnvelopeColumn::SEQUENCE => MYSQL,
        _ => COMMIT_TIME[2].1,
    })
}

/// The rules by which the table's logs are read.
#[derive(Debug, Clone)]
pub struct MergeRules {
    /// The columns whose greatest values win.
    pub ordering_fields: Vec<String>,
    /// Whether they decide against the base file's row too, and not only among the logs.
    pub orders_base: bool,
    pub deletes: Deletes,
    /// A column, and the text in it that makes a row a delete.
    pub delete_marker: Option<(String, String)>,
    /// Whether Debezium's placeholder stands for the value that the row had.
    pub has_placeholders: bool,
}

/// What a logged delete does to the other versions of its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deletes {
    /// It is compared with all of them by its ordering value.
    Ordered,
    /// It loses to an earlier logged row with a greater ordering value, and otherwise only to what comes after it.
    OrderedOnArrival,
    /// It loses only to what comes after it.
    Unordered,
}

impl MergeRules {
    pub fn of(properties: &Properties, version: TableVersion, payload: Payload) -> Self {
        // Hudi 1 can write version 6 too, and then names a path for the timeline, which no earlier release does.
        let is_of_hudi_0 = version == TableVersion::Six && properties.get("timeline.path").is_none();
        let by_payload = payload.class_and_ordering_field().filter(|_| version != TableVersion::Nine);
        let ordering_fields = match by_payload {
            Some((_, field)) => vec![field.into()],
            None if is_of_hudi_0 => properties.declared_ordering(),
            None => properties.ordering_fields(),
        };
        let deletes = match by_payload {
            _ if is_of_hudi_0 => Deletes::OrderedOnArrival,
            Some(_) => Deletes::Unordered,
            None => Deletes::Ordered,
        };
        let marker = |part: &str| properties.get(&format!("record.merge.property.hoodie.payload.delete.{part}"));
        let delete_marker = match payload {
            Payload::Plain => marker("field").zip(marker("marker")),
            Payload::Postgres | Payload::MySql => Some((EnvelopeColumn::OPERATION, "d")),
        };
        Self {
            ordering_fields,
            orders_base: by_payload.is_some() || !properties.ordering_fields().is_empty(),
            deletes,
            delete_marker: delete_marker.map(|(column, text)| (column.into(), text.into())),
            has_placeholders: payload == Payload::Postgres,
        }
    }
}
