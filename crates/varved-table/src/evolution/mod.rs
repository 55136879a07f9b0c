//! Following the source's changes of columns, which show only as new shapes of its records.
//!
//! | File | Job |
//! |---|---|
//! | `span` | Where a run of records lies in the source's history |
//! | `names` | The table's name for each of a record's columns |
//! | `follow` | The schema and [lineage](varved_core::schema::lineage) after a run, with `renames`, `lives` and `keys` for their parts |
//! | `questions` | What the table says when the records leave a change open |
//! | `adapt` | Records of any shape as rows of that schema |
//! | `carry` | Stored rows as rows of that schema |

mod adapt;
mod carry;
mod columns;
mod evolver;
mod generated;
mod keys;
mod names;
pub mod questions;
mod renames;
mod span;

pub use adapt::Adapter;
pub use carry::Carry;
pub use evolver::SchemaEvolver;
pub use span::Span;
