//! What a stop leaves open that the source database can settle.

use std::collections::BTreeMap;

/// A daemon that has a connection to the source answers these itself, in place of an operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Doubt {
    /// What the rows from before this column hold in it.
    OlderRows(String),
    /// Whether the column `added` is new, or one of these pairs of an old and a new name is a rename.
    Rename { pairs: Vec<(String, String)>, added: String },
    /// Whether this column, which left the records and came back, is the same.
    Returned(String),
    /// What the rows are under another type or another key.
    Shape,
    /// Whether the rows that a second snapshot lacks are gone.
    Snapshot,
    /// What lost records changed. Reading can go on at these offsets, or with none at the topic's oldest.
    Gap(Option<BTreeMap<i32, i64>>),
}
