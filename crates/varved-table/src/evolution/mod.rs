//! Following the source's changes of columns, which show only as new shapes of its records.
//!
//! A *run* is a stretch of records that have one shape. Partitions are not read in step, so a run may be older than one
//! that the table has already followed. Positions in the source's log say which shape is the newer.
//!
//! | File | Job |
//! |---|---|
//! | `span` | Where a run of records lies in the source's history |
//! | `names` | The table's name for each of a record's columns |
//! | `evolver` | The schema and [lineage](varved_core::schema::lineage) after a run, with the four files below |
//! | `renames`, `columns`, `keys` | Renamed columns, added and dropped ones, and a new key |
//! | `generated` | Whether a new column's default comes from a function |
//! | `questions` | What the table says when the records leave a change open |
//! | `adapt` | Records of any shape as rows of that schema |
//! | `migration` | Stored rows as rows of that schema |

mod adapt;
mod columns;
mod evolver;
mod generated;
mod keys;
mod migration;
mod names;
pub(crate) mod questions;
mod renames;
mod span;

pub(crate) use adapt::Adapter;
pub(crate) use evolver::SchemaEvolver;
pub use migration::RowMigration;
pub(crate) use span::Span;
