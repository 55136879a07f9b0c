//! Ending the versions that no change names: those of a truncate, and of rows that a restore or a resync took away.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::compute::concat_batches;
use arrow::datatypes::TimestampMicrosecondType;
use foldhash::HashSet;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::schema::{Kind, Schema, meta};
use varved_core::{Result, position};

use super::columns::{self, ENDED_BY, VALID_FROM, VALID_TO};
use super::{row_key, versions};
use crate::ledger::Truncate;
use crate::rows::{KeySet, Reader, SortedBatch, SortedStream, constant, next_batches};
use crate::table::state::TableState;
use crate::write::remove::StoredAt;
use crate::write::stored_rows::as_changes;
use crate::write::{Writer, truncate};

/// What ended a version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EndedBy {
    Update,
    Delete,
    Truncate,
}

impl EndedBy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
        }
    }

    pub fn named(name: &str) -> Self {
        [Self::Delete, Self::Truncate].into_iter().find(|cause| cause.name() == name).unwrap_or(Self::Update)
    }
}

/// The source's time of a truncate, or else the present.
pub fn time_us(truncate: &Truncate, now_us: i64) -> i64 {
    position::time_ms(truncate.position.as_deref()).map_or(now_us, |ms| ms.saturating_mul(1000))
}

/// Ends every version that held when the source was truncated.
pub async fn truncate(writer: &mut Writer, table: &TableState, truncate: &Truncate) -> Result<()> {
    let chronology = table.source.seen().chronology();
    let end_us = time_us(truncate, writer.table().env().clock.now_ms() * 1000);
    let mut scan = Scan::of(writer).await?;
    while let Some(rows) = scan.next().await? {
        let starts = scan.moments(&rows, VALID_FROM)?;
        let ends = scan.moments(&rows, VALID_TO)?;
        let causes = rows.text(meta::COUNT + columns::place_of(&scan.reader.schema, ENDED_BY)?);
        let held_then = |row: usize| {
            let stored = StoredAt::of(&rows, row);
            let is_older = truncate::is_before(&chronology, stored, truncate).unwrap_or(starts.value(row) <= end_us);
            // Another partition may already have brought the insert that followed, which passed for an update.
            let is_replaced_since = || ends.value(row) >= end_us && causes.value(row) == EndedBy::Update.name();
            let is_snapshot_since = stored.partition != truncate.partition && starts.value(row) > end_us;
            is_older && (ends.is_null(row) || is_replaced_since()) && !(is_snapshot_since && stored.partition >= 0)
        };
        versions::commit(writer, scan.ended(rows.filter(held_then)?, end_us, EndedBy::Truncate)?).await?;
    }
    Ok(())
}

/// Ends the current versions of the rows that a state of the table lacks. `reader` reads the table.
pub async fn absent_rows(writer: &mut Writer, reader: &Reader, table: &TableState) -> Result<()> {
    let now_us = writer.table().env().clock.now_ms() * 1000;
    let mut scan = Scan::of(writer).await?;
    while let Some(rows) = scan.next().await? {
        let ends = scan.moments(&rows, VALID_TO)?;
        let current = rows.filter(|row| ends.is_null(row))?;
        let key_at = |row: usize| row_key(current.text(meta::RECORD_KEY).value(row));
        let live = live_keys(reader, table, (0..current.len()).map(key_at).collect()).await?;
        let absent = current.filter(|row| !live.contains(key_at(row)))?;
        // After a change of the table's key, a row goes on under another one, and must not count as deleted.
        let present_keys = columns::under_present_key(&absent, &scan.reader.schema, &table.schema)?;
        let present_keys = present_keys.unwrap_or_else(|| StringArray::new_null(absent.len()));
        let live = live_keys(reader, table, present_keys.iter().flatten().collect()).await?;
        for (cause, goes_on) in [(EndedBy::Delete, false), (EndedBy::Update, true)] {
            let rows = absent.filter(|row| live.contains(present_keys.value(row)) == goes_on)?;
            let mut ended = scan.ended(rows, now_us, cause)?;
            // A restore that rewinds reads the rows' records again, and they must count.
            ended.positions = StringArray::new_null(ended.len());
            versions::commit(writer, ended).await?;
        }
    }
    Ok(())
}

/// Those of these record keys that a state of the table has.
async fn live_keys(reader: &Reader, table: &TableState, record_keys: Vec<&str>) -> Result<HashSet<String>> {
    let keys = KeySet::of_record_keys(record_keys, &table.schema)?;
    let found = reader.only_key().find(table, &keys).await?;
    Ok(found.iter().flat_map(|found| found.rows.text(meta::RECORD_KEY)).flatten().map(String::from).collect())
}

/// Reads all versions, in batches that are worth a commit. What is committed meanwhile does not show.
struct Scan {
    reader: Reader,
    rows: SortedStream,
}

impl Scan {
    async fn of(writer: &mut Writer) -> Result<Self> {
        let state = writer.acquire().await?;
        let reader = Reader::new(writer.table(), &state.schema)?;
        Ok(Self { rows: reader.all_live(&state), reader })
    }

    async fn next(&mut self) -> Result<Option<SortedBatch>> {
        let most_bytes = self.reader.table.env().memory.batch_bytes() / 4;
        let Some(batches) = next_batches(&mut self.rows, most_bytes).await? else { return Ok(None) };
        self.reader
            .keyed(&concat_batches(&self.reader.stored_schema, batches.iter().map(|batch| &batch.rows))?)
            .map(Some)
    }

    fn moments<'a>(&self, rows: &'a SortedBatch, column: &str) -> Result<&'a TimestampMicrosecondArray> {
        let place = columns::place_of(&self.reader.schema, column)?;
        Ok(rows.rows.column(meta::COUNT + place).as_primitive::<TimestampMicrosecondType>())
    }

    /// The same versions, ended at a time, or at their start if that is later.
    fn ended(&self, rows: SortedBatch, end_us: i64, cause: EndedBy) -> Result<ChangeBatch> {
        let schema: &Arc<Schema> = &self.reader.schema;
        let ends = self.moments(&rows, VALID_FROM)?.unary::<_, TimestampMicrosecondType>(|from_us| from_us.max(end_us));
        let mut versions = as_changes(schema.clone(), rows, Op::Upsert)?;
        let mut arrays = versions.rows.columns().to_vec();
        arrays[columns::place_of(schema, VALID_TO)?] = Arc::new(ends.with_data_type(Kind::TimestampTz.arrow()));
        arrays[columns::place_of(schema, ENDED_BY)?] = constant(cause.name(), versions.len());
        versions.rows = RecordBatch::try_new(versions.rows.schema(), arrays)?;
        Ok(versions)
    }
}
