//! Reads the source database, for audits. It runs nothing but queries.
//!
//! This crate is a part of varved, and its interface may change in any release. Programs use the crate `varved`.
//!
//! Rows come out as Debezium would have sent them, so that the decoder gives them the table's types:
//!
//! ```text
//! postgres, mysql ──Value──▶ Encoding ──Avro──▶ varved_cdc::RowDecoder
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `source` | The entry point: a few connections to one database |
//! | `table` | What a source table looks like, and finding one by its name |
//! | `value` | The types and values of both databases, in common terms |
//! | `encoding` | What Debezium makes of each type |
//! | `scan` | Which columns to read, and how fast |
//! | `postgres`, `mysql` | Each database's catalog, queries and wire format |

#![deny(unsafe_code)]

mod encoding;
mod mysql;
mod postgres;
mod scan;
mod source;
mod table;
mod value;

use async_trait::async_trait;
use varved_core::Result;

pub use encoding::{BinaryText, Encoding, Hint};
pub use scan::{Pace, RawRows, RowSink, Selection};
pub use source::{Source, Sources};
pub use table::{SourceColumn, SourceTable, TableName};
pub use value::SourceType;

/// A moment in the source. A read that ended before it shows no later change.
#[derive(Debug, Clone)]
pub struct Moment {
    /// By the clock that stamps the source's changes. On a standby, it is the time of the last change that has arrived.
    pub time_ms: i64,
    pub is_on_standby: bool,
    /// In PostgreSQL: the end of the log.
    lsn: Option<String>,
}

/// What the database knows of the connectors that read its log, measured against a [`Moment`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Followers {
    /// There are none, and none can come back for the changes so far.
    None,
    /// All have said that Kafka has every change up to the moment.
    Delivered,
    /// All are connected, and none is known to be behind.
    Connected,
    /// One has yet to be sent the log up to the moment.
    Behind,
    /// One is not connected.
    Disconnected,
    /// The login may not see them.
    Unknown,
}

/// The databases of a server on which a connection sees the tables of only one.
pub struct Databases {
    pub connected: String,
    pub others: Vec<String>,
}

/// One connection to a source database. [`Source`] says what each call does.
#[async_trait]
pub(crate) trait Database: Send {
    async fn table_names(&mut self) -> Result<Vec<TableName>>;

    async fn databases(&mut self) -> Result<Option<Databases>>;
    async fn describe(&mut self, name: &TableName) -> Result<SourceTable>;

    async fn now(&mut self) -> Result<Moment>;

    async fn followers(&mut self, moment: &Moment) -> Result<Followers>;

    async fn scan(&mut self, selection: &Selection, pace: &mut Pace, sink: &RowSink) -> Result<()>;

    async fn rows_again(&mut self, selection: &Selection, keys: &[&[u8]]) -> Result<RawRows>;

    async fn rows_with(&mut self, selection: &Selection, keys: &[Vec<String>]) -> Result<RawRows>;
}
