//! What messages mean: the trait that a format implements, and the limits and types that all formats share.

pub(crate) mod binlog;
pub(crate) mod debezium;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StringArray};
use aws_lc_rs::hmac;
use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::env::SentChange;
use varved_core::schema::retype::Evaluate;
use varved_core::schema::text::write_text;
use varved_core::schema::{Kind, Schema};

use crate::records::Records;

/// The largest key and value, together, that are decoded.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
/// The longest key of a row. The ledger stores keys as the bounds of ranges, so they must stay small.
pub const MAX_KEY_BYTES: usize = 4096;

/// A layout of change messages, such as Debezium's, set up for one table.
///
/// A method takes a whole chunk, so that dynamic dispatch is paid once a chunk and the loop over its records is
/// compiled for one format. Many threads decode chunks of one table at once. The methods with a body are for
/// what only some connectors send.
pub(crate) trait MessageFormat: Send + Sync {
    /// Tells the format which columns and key the table already has, since a message may not say.
    fn set_table_schema(&mut self, schema: &Schema);

    /// Prepares for a snapshot that replaces a table with this schema. Records may then lack a key even if others have one.
    fn prepare_reload(&mut self, replaced: &Schema);

    /// Supplies what computes the expressions of `alter --using`.
    fn set_evaluator(&mut self, evaluate: Evaluate);

    /// Decodes a chunk into batches, in the order of its records, with a new batch wherever the schemas change.
    ///
    /// Every record gives an event, so that its offset is committed, and a record with many rows gives one for each, in
    /// one batch. A bad record gives an event with a dead letter, and does not fail the chunk.
    fn decode(&self, records: &Records) -> Result<Vec<ChangeBatch>>;

    /// Whether the records' topic holds no table, but the connector's own notices. `None` if no record shows which.
    fn is_side_topic(&self, records: &Records) -> Option<bool>;

    /// Gives one stamp for each record of a table. `changes` are the same records, decoded.
    fn stamps(&self, records: &Records, _changes: &[ChangeBatch]) -> Vec<TransactionStamp> {
        vec![TransactionStamp::default(); records.len()]
    }

    /// Gives one boundary, or what is wrong, for each record of a transaction topic.
    fn boundaries(&self, records: &Records) -> Vec<Result<Boundary, String>> {
        vec![Err("its format has no transactions".into()); records.len()]
    }

    /// The times of the latest insert, update or delete among a table's records.
    fn last_change(&self, _records: &Records) -> Option<SentChange> {
        None
    }

    /// The time of the latest record of a topic of heartbeats.
    fn latest_heartbeat_ms(&self, _records: &Records) -> Option<i64> {
        None
    }

    /// What the records of a topic of notifications say of snapshots.
    fn snapshot_reports(&self, _records: &Records) -> Vec<SnapshotReport> {
        Vec::new()
    }
}

/// The connector's word on the progress of a snapshot.
#[derive(Debug, Clone)]
pub struct SnapshotReport {
    /// The id of the signal that asked for the snapshot, if it had one.
    pub id: String,
    pub sent_ms: i64,
    pub event: SnapshotEvent,
}

#[derive(Debug, Clone)]
pub enum SnapshotEvent {
    Started,
    /// Every row of a source table has been read.
    TableSent {
        source_table: String,
        /// `None` where the connector does not count them, as MongoDB's does not.
        rows: Option<u64>,
    },
}

/// Where one record of a table stands among the source's transactions.
#[derive(Debug, Clone, Default)]
pub struct TransactionStamp {
    /// A hash of the transaction's id.
    pub transaction: Option<u64>,
    /// The record's number among its table's records in that transaction.
    pub order: u64,
    /// Whether it is an insert, an update or a delete, which unlike a snapshot's row must have a transaction.
    pub is_change: bool,
    /// The time of the change by the connector's clock.
    pub emitted_ms: i64,
    /// The time of the change by the source's clock.
    pub source_ms: i64,
    /// The record's place in the source's log, if places rise in the order of sending.
    pub place: Option<String>,
}

/// The begin or the end of a transaction: a record of the transaction topic.
#[derive(Debug, Clone, Default)]
pub struct Boundary {
    pub partition: i32,
    pub offset: i64,
    pub source_ms: i64,
    /// The transaction that the record ends. `None` if the record begins one.
    pub ends: Option<u64>,
    /// Each source table's name, and its count of records.
    pub counts: Vec<(String, u64)>,
}

/// HMAC-SHA-256 of each value's text, in hex. A null stays null.
pub fn keyed_hashes(key: &hmac::Key, kind: &Kind, values: &dyn Array) -> ArrayRef {
    let mut text = String::new();
    let hash = |row| {
        text.clear();
        write_text(&mut text, kind, values, row);
        values.is_valid(row).then(|| hex::encode(hmac::sign(key, text.as_bytes()).as_ref()))
    };
    Arc::new((0..values.len()).map(hash).collect::<StringArray>())
}
