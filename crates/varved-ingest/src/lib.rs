//! varved's pipelines, from a source of records to commits, and their supervision.
//!
//! This crate is a part of varved, and its interface may change in any release. Programs use the crate `varved`.
//!
//! | Module | What it does |
//! |---|---|
//! | [`source`] | Delivers a topic's records, from Kafka or from files |
//! | [`job`] | Runs a table or a group, and starts it again after a failure |
//! | [`status`] | Tells how each table is doing, why it has stopped, and what mends it |
//! | [`runtime`] | Opens and recovers a table, and runs its compactor and cleaner |
//! | `pipeline` | Decodes, buffers and commits the records of one table |
//! | `group` | Does so for several tables, which commit whole source transactions together |
//! | `health` | Stops a table whose records are nearly all bad |
//! | [`audit`] | Compares a table with its source database, and repairs it |
//! | [`heal`] | Asks the source database wherever the messages cannot show the truth |
//! | [`mod@replay`], `mentions` | Replay and search dead letters |
//! | [`sheet`], `upsert` | Load files of rows into a table |

#![deny(unsafe_code)]

pub mod audit;
mod group;
pub mod heal;
mod health;
pub mod job;
mod mentions;
mod pipeline;
pub mod replay;
pub mod runtime;
pub mod sheet;
pub mod source;
pub mod status;
mod upsert;

pub use mentions::{DeadLetterSearch, letter_passes};
pub use pipeline::Pipelines;
pub use replay::{Replayed, replay};
pub use upsert::{UpsertOptions, UpsertProgress, check_rows, upsert, upsert_to};
