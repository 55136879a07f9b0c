//! Columns and their types, as the ledger stores them and as Arrow holds them.
//!
//! Only types that every stock Hudi reader can read are here, and every column may be null.

pub mod assume;
pub mod calendar;
mod conform;
pub mod decimal;
mod evolve;
pub mod foreign;
mod limits;
pub mod lineage;
mod numerals;
pub mod parse;
pub mod partition;
pub mod retype;
mod sent;
pub mod sql;
pub mod text;

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{self, DataType, Field, FieldRef, Fields, SchemaRef, TimeUnit};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};
pub use conform::{conform, conform_array, convert};
pub use evolve::Growth;
pub use limits::{MAX_COLUMNS, MAX_NESTING, check_limits};
use lineage::Lineage;
pub use numerals::without_trailing_zeros;
pub use sent::{ColumnOrigin, Fill, Loss, SourceColumn, SourceShape};

/// The zone of every timestamp in Arrow. Unlike `UTC`, it needs no zone database.
const ZONE: &str = "+00:00";

/// The columns that lead every stored row.
pub const META_COLUMNS: [&str; 6] = [
    "_hoodie_commit_time",
    "_hoodie_commit_seqno",
    "_hoodie_record_key",
    "_hoodie_partition_path",
    "_hoodie_file_name",
    "_varved_position",
];

/// Where each of [`META_COLUMNS`] lies in a stored row.
pub mod meta {
    pub const COMMIT_TIME: usize = 0;
    pub const SEQNO: usize = 1;
    pub const RECORD_KEY: usize = 2;
    pub const PARTITION_PATH: usize = 3;
    pub const FILE_NAME: usize = 4;
    pub const POSITION: usize = 5;
    /// Where the table's own columns start.
    pub const COUNT: usize = 6;
}

/// The stored column, and the folder, that hold the results of a table's partition transforms.
pub const PARTITION_COLUMN: &str = "_varved_partition";

/// The stored column that holds what a rollup's means and variances are made from.
pub const ROLLUP_COLUMN: &str = "_varved_rollup";

/// The stored column that is the key of a table whose source has none. It tells equal rows apart.
pub const ROW_ID_COLUMN: &str = "_varved_row";
/// The stored column that is the key of a history table.
pub const VERSION_KEY_COLUMN: &str = "_varved_version_key";

/// The field that Debezium's router adds to the key when it sends the rows of several tables to one topic.
pub const SHARD_COLUMN: &str = "__dbz__physicalTableIdentifier";

/// The column of a pull that says `upsert` or `delete`.
pub const CHANGE_COLUMN: &str = "_change";

/// The type of a column.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// True or false.
    Boolean,
    /// A 32-bit integer.
    Int,
    /// A 64-bit integer.
    Long,
    /// A 32-bit float.
    Float,
    /// A 64-bit float.
    Double,
    /// UTF-8 text.
    String,
    /// Any bytes.
    Bytes,
    /// Days since 1970.
    Date,
    /// Microseconds since midnight, held as a 64-bit integer.
    Time,
    /// A wall-clock time in microseconds, held as if it were in UTC.
    Timestamp,
    /// A moment, in microseconds since 1970.
    TimestampTz,
    /// An exact number: its precision (38 at most), then its scale.
    Decimal(u8, u8),
    /// A list of values.
    List(Box<Kind>),
    /// A map from text to values.
    Map(Box<Kind>),
    /// Named fields.
    Struct(Vec<Column>),
}

impl Kind {
    /// The Arrow type that holds it.
    pub fn arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long | Self::Time => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::String => DataType::Utf8,
            Self::Bytes => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp | Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some(ZONE.into())),
            Self::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale as i8),
            Self::List(item) => DataType::List(item.element_field()),
            Self::Map(value) => {
                let entries = Field::new("key_value", DataType::Struct(value.entry_fields()), false);
                DataType::Map(Arc::new(entries), false)
            }
            Self::Struct(columns) => DataType::Struct(fields(columns)),
        }
    }

    fn element_field(&self) -> FieldRef {
        Arc::new(Field::new("element", self.arrow(), true))
    }

    fn entry_fields(&self) -> Fields {
        vec![Field::new("key", DataType::Utf8, false), Field::new("value", self.arrow(), true)].into()
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Int | Self::Long | Self::Float | Self::Double | Self::Decimal(..))
    }

    pub fn is_date_or_timestamp(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampTz)
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Map(_) | Self::Struct(_))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal(precision, scale) => write!(f, "decimal({precision},{scale})"),
            Self::List(item) => write!(f, "array<{item}>"),
            Self::Map(value) => write!(f, "map<string,{value}>"),
            Self::Struct(columns) => {
                let fields: Vec<String> =
                    columns.iter().map(|column| format!("{}: {}", column.name, column.kind)).collect();
                write!(f, "struct<{}>", fields.join(", "))
            }
            plain => f.write_str(&format!("{plain:?}").to_lowercase()),
        }
    }
}

/// A named, nullable column.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Column {
    /// Its name: ASCII letters, digits and `_`.
    pub name: String,
    /// Its type.
    pub kind: Kind,
    /// Whether this text column held another type before. If so, it accepts values of other types as their text.
    #[serde(default, rename = "was_integer", skip_serializing_if = "std::ops::Not::not")]
    pub became_text: bool,
    /// Whether its type widens to fit its values, because the source's type has no fixed size, like a plain `numeric`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fitted: bool,
    /// Whether the source has cut this decimal's scale. If so, the values of older records are rounded to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rounded: bool,
}

impl Column {
    /// A column with this name and type.
    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, became_text: false, is_fitted: false, is_rounded: false }
    }

    /// Whether varved adds the column for its own use.
    #[doc(hidden)]
    pub fn is_internal(&self) -> bool {
        [ROLLUP_COLUMN, ROW_ID_COLUMN, VERSION_KEY_COLUMN].contains(&self.name.as_str())
    }

    /// Whether the column stays in a table that is handed back. varved's own do not, since Spark's writer refuses rows
    /// that lack a column.
    pub fn is_for_spark(&self) -> bool {
        self.name != META_COLUMNS[meta::POSITION] && self.name != ROLLUP_COLUMN
    }
}

fn fields(columns: &[Column]) -> Fields {
    columns.iter().map(|column| Field::new(&column.name, column.kind.arrow(), true)).collect()
}

/// The Arrow schema of these columns.
pub fn arrow_schema(columns: &[Column]) -> SchemaRef {
    Arc::new(datatypes::Schema::new(fields(columns)))
}

/// Finds columns by name, in any case, at a cost that does not grow with their number.
pub struct ColumnIndex(HashMap<String, usize>);

impl ColumnIndex {
    pub fn of(columns: &[Column]) -> Self {
        Self::of_names(columns.iter().map(|column| column.name.as_str()))
    }

    pub fn of_names<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self(names.enumerate().map(|(place, name)| (name.to_ascii_lowercase(), place)).collect())
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return self.0.get(&name.to_ascii_lowercase()).copied();
        }
        self.0.get(name).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }
}

/// A table's own columns, and which of them make its key. It is empty until the first row arrives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    /// Whether a key of one column is spelled `id:7`, as in some adopted tables.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub labels_key: bool,
    /// In a table's schema: the history of its source's columns.
    #[serde(default, skip_serializing_if = "Lineage::is_empty")]
    pub lineage: Arc<Lineage>,
    /// In the schema of decoded records: what they say of the source's columns.
    #[serde(skip)]
    pub sent: Option<Arc<SourceShape>>,
}

impl Schema {
    pub fn new(columns: Vec<Column>, key: Vec<String>) -> Self {
        Self { columns, key, ..Self::default() }
    }

    /// Whether the table has columns yet.
    pub fn is_defined(&self) -> bool {
        !self.key.is_empty()
    }

    /// Whether the source table has no key, so that [`ROW_ID_COLUMN`] stands in for one.
    pub fn is_keyless(&self) -> bool {
        self.key == [ROW_ID_COLUMN]
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// The column that a user means by a name, whatever its case.
    pub fn find(&self, name: &str) -> Result<&Column> {
        let stored = stored_name(name.trim());
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(&stored)).ok_or_else(|| {
            let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
            Error::config(format!("the table has no column `{name}`; its columns are {}", names.join(", ")))
        })
    }

    /// The columns that a user sees.
    pub fn own_columns(&self) -> Vec<Column> {
        self.columns.iter().filter(|column| !column.is_internal()).cloned().collect()
    }

    /// The columns of a data file: those of a stored row, and [`PARTITION_COLUMN`] after the meta columns if it has
    /// one.
    pub fn file_columns(&self, has_partition_column: bool) -> Vec<Column> {
        let mut columns = self.stored_columns();
        if has_partition_column {
            columns.insert(meta::COUNT, Column::new(PARTITION_COLUMN, Kind::String));
        }
        columns
    }

    /// What decided which columns the records of this schema have.
    pub fn column_origin(&self) -> ColumnOrigin {
        self.sent.as_ref().map(|sent| sent.origin).unwrap_or_default()
    }

    /// The columns of a stored row: [`META_COLUMNS`], then the table's own.
    pub fn stored_columns(&self) -> Vec<Column> {
        let meta = META_COLUMNS.iter().map(|name| Column::new(*name, Kind::String));
        meta.chain(self.columns.iter().cloned()).collect()
    }
}

/// The name under which a source's column is stored. Avro allows only ASCII letters, digits and `_`.
pub fn stored_name(source_name: &str) -> String {
    let mut name = String::new();
    for letter in source_name.chars() {
        match letter {
            _ if letter.is_ascii_alphanumeric() => name.push(letter),
            _ if letter.is_ascii() => name.push('_'),
            _ => name += &format!("_u{:04x}", u32::from(letter)),
        }
    }
    let lower = name.to_ascii_lowercase();
    if lower.starts_with("_hoodie_") || lower.starts_with("_varved_") || lower == CHANGE_COLUMN {
        name.insert_str(0, "source");
    } else if name.chars().next().is_none_or(|first| first.is_ascii_digit()) {
        name.insert(0, '_');
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_legal_in_avro() {
        let stored = ["id", "unit price", "2fa", "größe", "_hoodie_is_deleted", "_change", ""].map(stored_name);
        let want = ["id", "unit_price", "_2fa", "gr_u00f6_u00dfe", "source_hoodie_is_deleted", "source_change", "_"];
        assert_eq!(stored, want);
        assert_eq!(want.map(stored_name), want);
    }
}
