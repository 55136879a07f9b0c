//! The settings that answer in advance what the messages cannot show about a change of columns.

use serde::{Deserialize, Serialize};

/// What a new name in an old column's place means, where a rename looks the same as a drop and an add.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnReplacedColumn {
    Stop,
    Rename,
    Add,
}

/// What it means that a column left the records and came back, where they have no positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnReturningColumn {
    Stop,
    Keep,
    Add,
}

/// What older rows hold in a new column, where the source gave them values and did not send those.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnUnknownDefault {
    Stop,
    Null,
}
