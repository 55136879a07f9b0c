//! The columns and the key of a run of messages: worked out once, and used for every message that has them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::spelling::Spelling;
use super::{Binlog, Dialect, Rows, mysql_types};
use crate::encoding::json_object::{raw_members, unquoted};
use crate::encoding::{DecodeError, Decoded, Field, Node, Wire};
use crate::format::debezium::declared::envelope_around;
use crate::format::debezium::shape::{KafkaKey, Shape};

pub(super) struct Layout {
    pub shape: Arc<Shape>,
    pub columns: Vec<Column>,
    /// Indexes into `columns`. Empty if the messages name no key, and the `key` setting alone gives it.
    pub key: Vec<usize>,
    /// The types and the key as the first message had them, by which the next is known to have the same.
    sent_types: Option<String>,
    sent_key: Vec<String>,
}

pub(super) struct Column {
    name: String,
    /// The name as JSON usually spells it.
    quoted_name: String,
    pub spelling: Spelling,
}

impl Layout {
    /// The layout before a chunk's first row, which can read a truncate and fits no rows.
    pub fn without_columns<D>(format: &Binlog<D>) -> Decoded<Self> {
        let shape = format.debezium.shape_of_truncates()?;
        let sent_types = Some(String::new());
        Ok(Self { shape: Arc::new(shape), columns: Vec::new(), key: Vec::new(), sent_types, sent_key: Vec::new() })
    }

    pub fn new<D: Dialect>(format: &Binlog<D>, rows: &Rows<'_>) -> Decoded<Self> {
        let types = mysql_types_of(rows)?;
        let row = match &format.declared {
            Some(declared) => declared.clone(),
            None if types.is_empty() => {
                return Err(DecodeError::new("it has no `mysqlType`; set the table's `columns`"));
            }
            None => {
                let fields = types.iter().map(|(name, text)| Field::new(name, mysql_types::node_of(text)));
                Node::plain(Wire::Struct(fields.collect()))
            }
        };
        let key = key_columns(&row, rows)?;
        if key.is_empty() && format.settings.key.is_empty() {
            return Err(DecodeError::new("it names no primary key; give the source table one, or set `key`"));
        }
        let key_type = Node::plain(Wire::Struct(key.iter().map(|&at| row.fields()[at].clone()).collect()));
        let kafka_key = KafkaKey::Typed(Some(&key_type).filter(|_| !key.is_empty()));
        let shape = format.debezium.shape(kafka_key, Some(&envelope_around(&row)))?;
        let column = |(at, field): (usize, &Field)| {
            let is_named = |(name, _): &&(String, String)| *name == field.name;
            let mysql_type = types.get(at).filter(is_named).or_else(|| types.iter().find(is_named));
            let labels = mysql_type.and_then(|(_, text)| mysql_types::labels_of(text));
            let quoted_name = Value::from(field.name.as_str()).to_string();
            Column {
                name: field.name.clone(),
                quoted_name,
                spelling: Spelling::of(&field.node, labels, D::SENDS_STRINGS),
            }
        };
        Ok(Self {
            shape: Arc::new(shape),
            columns: row.fields().iter().enumerate().map(column).collect(),
            key,
            sent_types: rows.types.map(String::from),
            sent_key: rows.key.iter().map(ToString::to_string).collect(),
        })
    }

    /// The column of a name in JSON. A row has its columns in order, so the search starts at the `likely` one.
    #[inline]
    pub fn column_named(&self, quoted: &str, likely: usize) -> Option<usize> {
        if self.columns.get(likely).is_some_and(|column| column.quoted_name == quoted) {
            return Some(likely);
        }
        let name = unquoted(quoted)?;
        (likely..self.columns.len()).chain(0..likely).find(|&at| self.columns[at].name == name)
    }

    /// Whether a search of its text shows that an object has no column of the key. An escape could hide a name.
    #[inline]
    pub fn surely_lacks_key(&self, object: &str) -> bool {
        let is_named = |&column: &usize| object.contains(&self.columns[column].quoted_name);
        object.starts_with('{') && !object.contains('\\') && !self.key.iter().any(is_named)
    }

    #[inline]
    pub fn fits(&self, rows: &Rows<'_>) -> bool {
        let has_same_types = || {
            // TiCDC may write the types in another order each time.
            let sorted = |types: Option<&str>| {
                let mut members =
                    Vec::from_iter(raw_members(types?).ok()?.iter().map(|(name, of)| [*name, *of].concat()));
                members.sort_unstable();
                Some(members)
            };
            sorted(rows.types).is_some_and(|types| Some(types) == sorted(self.sent_types.as_deref()))
        };
        self.sent_key == rows.key && (self.sent_types.as_deref() == rows.types || has_same_types())
    }
}

/// Each column's name and type, in the order of the first row.
fn mysql_types_of(rows: &Rows<'_>) -> Decoded<Vec<(String, String)>> {
    let Some(types) = rows.types else { return Ok(Vec::new()) };
    let mut members = raw_members(types).map_err(|error| error.within("`mysqlType`"))?;
    let first_row = rows.rows.first().and_then(|row| raw_members(row.data).ok()).unwrap_or_default();
    let places: HashMap<&str, usize> = first_row.iter().enumerate().map(|(at, (name, _))| (*name, at)).collect();
    members.sort_by_key(|(name, _)| places.get(name).copied().unwrap_or(usize::MAX));
    let texts = members.into_iter().map(|(name, of)| Some((unquoted(name)?.into(), unquoted(of)?.into())));
    texts.collect::<Option<_>>().ok_or_else(|| DecodeError::new("its `mysqlType` has a type that is no text"))
}

/// Maxwell writes the key's names in lower case, and MySQL's own names have no case.
fn key_columns(row: &Node, rows: &Rows<'_>) -> Decoded<Vec<usize>> {
    let column = |name: &str| {
        let lower_case = name.to_lowercase();
        row.fields().iter().position(|field| field.name.to_lowercase() == lower_case).ok_or_else(|| {
            DecodeError::new(format!("its key has the column `{name:.100}`, which its types or `columns` lack"))
        })
    };
    let columns: Vec<usize> = rows.key.iter().map(|name| column(name)).collect::<Decoded<_>>()?;
    if HashSet::<&usize>::from_iter(&columns).len() < columns.len() {
        return Err(DecodeError::new("its key names a column twice"));
    }
    Ok(columns)
}
