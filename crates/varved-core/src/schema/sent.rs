//! What a message's schema says about the source's table, beside the types of its columns.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, UInt32Array, new_null_array};
use arrow::compute::take;
use serde::{Deserialize, Serialize};

use super::{Column, Kind, parse};
use crate::{Error, Result};

/// The source's columns, as one message's schema lists them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceShape {
    /// The columns in the source's order, including those that the table does not store.
    pub columns: Vec<SourceColumn>,
    /// Whether the source can add a column only at the end of a table, as PostgreSQL does.
    pub only_appends: bool,
    #[serde(skip)]
    pub origin: ColumnOrigin,
}

/// What decides which columns a message has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ColumnOrigin {
    /// The source's table, so that other columns mean a migration.
    #[default]
    Table,
    /// The config, which names fields of MongoDB's documents.
    DeclaredFields,
    /// One flattened MongoDB document. The next may have any other fields.
    OneDocument,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceColumn {
    /// The source's name for it.
    pub name: String,
    /// The table's name for it. `None` if it is excluded or dropped.
    pub stored_as: Option<String>,
    #[serde(default, skip_serializing_if = "Fill::is_null")]
    pub fill: Fill,
    /// Its scale, if the source declares it as a decimal that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<u8>,
    /// The type that `alter --type` gave the column, once the source no longer sends the type from before that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub converted_to: Option<Kind>,
    /// What the connector leaves out of the column's values, if anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Loss>,
    /// For a hashed column: the type in which its values come, which the hashes no longer show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hashed_kind: Option<Kind>,
    /// For a column that an adopted table stores as it is sent: what its values mean, such as `timestamp(3)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unapplied_type: Option<String>,
}

/// How the values that the connector sends fall short of the source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// It masks them or cuts them short, so the source's own must not be stored.
    Masked,
    /// It cuts times to milliseconds.
    Microseconds,
}

impl SourceColumn {
    /// The name by which the column is recognised from one shape to the next.
    pub fn label(&self) -> &str {
        self.stored_as.as_deref().unwrap_or(&self.name)
    }
}

impl SourceShape {
    /// The stored columns, by the table's names for them.
    pub fn stored(&self) -> BTreeMap<&str, &SourceColumn> {
        self.columns.iter().filter_map(|column| Some((column.stored_as.as_deref()?, column))).collect()
    }

    /// Whether the source has a column of this name, which the table does not store.
    pub fn withholds(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.stored_as.is_none() && column.name.eq_ignore_ascii_case(name))
    }
}

/// What a column holds in the rows that were written before it was added. The source sends no change for those.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fill {
    #[default]
    Null,
    /// The column's default, as [`super::text`] spells it.
    Value(String),
    /// Values that no message shows: a function made them, or the column is `NOT NULL` and has no default.
    Unknown,
}

impl Fill {
    pub fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub fn is_value(&self) -> bool {
        matches!(self, Self::Value(_))
    }

    /// A column's values in this many older rows.
    pub fn array(&self, column: &Column, rows: usize) -> Result<ArrayRef> {
        let Self::Value(text) = self else { return Ok(new_null_array(&column.kind.arrow(), rows)) };
        let text = match (&column.kind, text.as_str()) {
            // A boolean column may have widened to a number since.
            (Kind::Int | Kind::Long, "true") => "1",
            (Kind::Int | Kind::Long, "false") => "0",
            (_, text) => text,
        };
        let value = parse::column(&column.kind, &[Some(text.into())]).map_err(|_| {
            Error::input(format!("the value for the older rows of `{}` is no {}", column.name, column.kind))
        })?;
        Ok(take(&value, &UInt32Array::from_value(0, rows), None)?)
    }
}
