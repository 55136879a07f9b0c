//! Which columns a scan reads, how fast it goes, and where its rows go.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use varved_cdc::{FULL_CHUNK_BYTES, Record, Records};
use varved_core::Result;

use crate::encoding::{Encoding, struct_schema};
use crate::{SourceColumn, SourceTable};

/// One statement reads about this much, so that it ends within a fraction of a second.
const STATEMENT_BYTES: u64 = 16 << 20;
/// The first statement is small, since nothing shows yet how wide the rows are.
const FIRST_STATEMENT_ROWS: u64 = 1000;
/// What the client holds for each row beside its bytes.
const ROW_OVERHEAD_BYTES: usize = 100;

/// Some columns of a source table, each with the encoding that Debezium gives it. Clones are cheap.
#[derive(Clone)]
pub struct Selection {
    pub table: Arc<SourceTable>,
    /// Each column's place in the table.
    columns: Arc<[(usize, Encoding)]>,
}

impl Selection {
    pub fn new(table: Arc<SourceTable>, columns: Vec<(usize, Encoding)>) -> Self {
        Self { table, columns: columns.into() }
    }

    /// The rows' type, as a schema in Kafka Connect's JSON.
    pub fn schema(&self) -> String {
        struct_schema(self.columns().map(|(column, encoding)| (column.name.as_str(), encoding))).to_string()
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = (&SourceColumn, &Encoding)> {
        self.columns.iter().map(|(place, encoding)| (&self.table.columns[*place], encoding))
    }

    /// The expressions that a query selects, and the places of the key's among them.
    pub(crate) fn select_list(&self) -> (String, Vec<usize>) {
        let mut expressions = Vec::from_iter(self.columns().map(|(column, _)| column.expression.as_str()));
        let mut key_places = Vec::new();
        for wanted in self.table.key_columns().map(|column| column.as_key.expression.as_str()) {
            let known = expressions.iter().position(|expression| *expression == wanted);
            key_places.push(known.unwrap_or(expressions.len()));
            if known.is_none() {
                expressions.push(wanted);
            }
        }
        (expressions.join(", "), key_places)
    }
}

/// Rows as the database sent them. Encoding them is work for a worker thread, so it waits for the caller.
pub struct RawRows(Box<dyn FnOnce() -> Result<Records> + Send>);

pub type RowSink = mpsc::Sender<RawRows>;

impl RawRows {
    /// `encode` writes a row's key and its values.
    pub(crate) fn new<Row: Send + 'static>(
        rows: Vec<Row>,
        encode: impl Fn(&Row, &mut Vec<u8>, &mut Vec<u8>) -> Result<()> + Send + 'static,
    ) -> Self {
        Self(Box::new(move || {
            let mut records = Records::default();
            let mut key = Vec::new();
            let mut values = Vec::new();
            for row in &rows {
                key.clear();
                values.clear();
                encode(row, &mut key, &mut values)?;
                records.push(Record { key: Some(&key), value: Some(&values), ..Record::default() });
            }
            Ok(records)
        }))
    }

    /// Each record has a row for [`varved_cdc::RowDecoder`] as its value. Its key is what the database finds the row
    /// by, and is empty in a table that has none.
    pub fn encode(self) -> Result<Records> {
        self.0()
    }
}

impl From<Records> for RawRows {
    fn from(records: Records) -> Self {
        Self(Box::new(|| Ok(records)))
    }
}

/// Gathers rows until they are worth a job on a worker thread.
pub(crate) struct RowBuffer<Row> {
    rows: Vec<Row>,
    bytes: usize,
}

impl<Row> RowBuffer<Row> {
    pub fn new() -> Self {
        Self { rows: Vec::new(), bytes: 0 }
    }

    /// Returns whether the buffer is full.
    pub fn push(&mut self, row: Row, bytes: usize) -> bool {
        self.rows.push(row);
        self.bytes += bytes + ROW_OVERHEAD_BYTES;
        self.bytes >= FULL_CHUNK_BYTES
    }

    pub fn last(&self) -> Option<&Row> {
        self.rows.last()
    }

    /// Empties the buffer, and counts its rows as read.
    pub fn take(&mut self, pace: &mut Pace) -> Vec<Row> {
        pace.count(self.rows.len() as u64);
        pace.rows += self.rows.len() as u64;
        pace.bytes += std::mem::take(&mut self.bytes) as u64;
        let room = Vec::with_capacity(self.rows.len());
        std::mem::replace(&mut self.rows, room)
    }
}

/// Keeps a reading under a rate, and its statements short.
pub struct Pace {
    rows_per_second: Option<u64>,
    /// When the rows so far are paid for.
    free_at: Instant,
    /// What the scan has read, which tells how wide the rows are.
    rows: u64,
    bytes: u64,
}

impl Pace {
    pub fn new(rows_per_second: Option<u64>) -> Self {
        Self { rows_per_second, free_at: Instant::now(), rows: 0, bytes: 0 }
    }

    /// Notes that rows have been read.
    pub fn count(&mut self, rows: u64) {
        if let Some(rate) = self.rows_per_second {
            // A pause earns at most one second's rows.
            let paid_from = self.free_at.max(Instant::now() - Duration::from_secs(1));
            self.free_at = paid_from + Duration::from_secs_f64(rows as f64 / rate as f64);
        }
    }

    /// Waits until the rate allows more rows.
    pub async fn wait(&self) {
        if self.rows_per_second.is_some() {
            sleep_until(self.free_at).await;
        }
    }

    /// About what one of the rows so far took in memory.
    pub fn row_bytes(&self) -> usize {
        (self.bytes / self.rows.max(1)) as usize
    }

    /// How many rows the next statement may read.
    pub fn statement_rows(&self) -> u64 {
        let by_size = (STATEMENT_BYTES * self.rows).checked_div(self.bytes).unwrap_or(FIRST_STATEMENT_ROWS);
        let by_rate = self.rows_per_second.map_or(u64::MAX, |rate| rate / 4);
        by_size.min(by_rate).max(1)
    }
}
