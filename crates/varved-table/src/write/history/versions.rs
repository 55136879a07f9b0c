//! Making versions of a commit's changes, and ending the versions that they replace.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringArray, StringBuilder,
    TimestampMicrosecondArray, new_null_array,
};
use arrow::compute::interleave;
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use foldhash::HashMap;
use varved_core::changes::{ChangeBatch, Event, NO_PARTITION, Op, parse_seqno};
use varved_core::position::{Chronology, Position};
use varved_core::schema::{Kind, Schema, VERSION_KEY_COLUMN, arrow_schema, convert, meta};
use varved_core::{Result, key};

use super::LATEST;
use super::columns::{self, ENDED_BY, VALID_FROM, VALID_TO, VERSION};
use super::ends::EndedBy;
use crate::picked::Pick;
use crate::rows::{FastKey, KeySet, Reader, SortedBatch};
use crate::table::state::TableState;
use crate::write::batch::{Batch, OutputRow, source_of};
use crate::write::deduplicate::Deduplicated;
use crate::write::input::{CommitInput, stored_row_bytes};
use crate::write::mode::WriteMode;
use crate::write::remove::StoredAt;
use crate::write::{Committed, Writer, truncate};

/// What new versions are made from.
#[derive(Clone)]
pub enum Changes {
    /// The records of a commit.
    Records(Arc<Deduplicated>),
    /// Rows as the table holds them, most of which the history has already.
    StoredRows(Arc<(Batch, Vec<OutputRow>)>),
}

impl Changes {
    fn batch(&self) -> &Batch {
        match self {
            Self::Records(records) => &records.batch,
            Self::StoredRows(stored) => &stored.0,
        }
    }

    /// In the order of their record keys, and those of one key in their own order.
    fn sorted(&self) -> Vec<OutputRow> {
        let rows = match self {
            Self::Records(records) => &records.changes,
            Self::StoredRows(stored) => &stored.1,
        };
        let key = |row: &OutputRow| FastKey::new(self.batch().record_key(row.record).as_bytes());
        let mut keyed = Vec::from_iter(rows.iter().enumerate().map(|(at, row)| (key(row), at)));
        keyed.sort_unstable();
        keyed.into_iter().map(|(_, at)| rows[at]).collect()
    }
}

/// Commits the versions that some changes make. `table` is the table's state after them.
pub async fn write(writer: &mut Writer, table: &Arc<TableState>, changes: Changes) -> Result<()> {
    let env = writer.table().env().clone();
    let unsorted = changes.clone();
    let sorted = env.cpu.run(move || Ok(unsorted.sorted())).await?;
    let batch = changes.batch();
    // Each change reads one version and writes two, beside the commit's own records.
    let change_bytes = 3 * batch.row_bytes().max(stored_row_bytes(&writer.table().state()));
    let most_changes = (env.memory.batch_bytes() / change_bytes).max(1);
    let mut rest = sorted.as_slice();
    while !rest.is_empty() {
        let last_key = batch.record_key(rest[most_changes.min(rest.len()) - 1].record);
        let (share, later) = rest.split_at(rest.partition_point(|row| batch.record_key(row.record) <= last_key));
        write_share(writer, table, &changes, share.into()).await?;
        rest = later;
    }
    Ok(())
}

async fn write_share(
    writer: &mut Writer,
    table: &Arc<TableState>,
    changes: &Changes,
    share: Arc<[OutputRow]>,
) -> Result<()> {
    let history = writer.acquire().await?;
    let env = writer.table().env().clone();
    let find_keys = {
        let changes = changes.clone();
        let share = share.clone();
        move || Ok(latest_keys(changes.batch(), &share))
    };
    let keys = Arc::new(env.cpu.run(find_keys).await?);
    let found = Reader::new(writer.table(), &history.schema)?.find(&history, &keys).await?;
    let maker = VersionMaker {
        changes: changes.clone(),
        latest: found.into_iter().map(|found| found.rows).collect(),
        schema: history.schema.clone(),
        chronology: table.source.seen().chronology(),
        table: table.clone(),
        now_us: env.clock.now_ms() * 1000,
    };
    let versions = env.cpu.run(move || maker.make(&share)).await?;
    commit(writer, versions).await
}

/// Commits versions that have the history table's columns.
pub async fn commit(writer: &mut Writer, versions: ChangeBatch) -> Result<()> {
    if versions.is_empty() {
        return Ok(());
    }
    let state = writer.acquire().await?;
    let input = CommitInput::whole(&state, &[versions])?;
    writer.commit_rows(&state, input, WriteMode::Settled, &mut Committed::default()).await.map(drop)
}

/// The keys of the latest versions of the rows that some sorted changes are about.
fn latest_keys(batch: &Batch, changes: &[OutputRow]) -> KeySet {
    let mut keys = StringBuilder::new();
    for of_key in changes.chunk_by(|a, b| batch.record_key(a.record) == batch.record_key(b.record)) {
        let _ = keys.write_str(LATEST);
        keys.append_value(batch.record_key(of_key[0].record));
    }
    let keys = keys.finish();
    let hashes = keys.iter().flatten().map(key::hash).collect();
    KeySet::new(BinaryArray::from(keys), hashes)
}

/// One version of a row.
#[derive(Clone)]
struct Version<'a> {
    /// Where its values lie among [`Values`].
    values: Pick,
    /// The columns whose values lie in another row.
    fills: Vec<(usize, Pick)>,
    number: i64,
    from_us: i64,
    end: Option<(i64, EndedBy)>,
    /// The Kafka partition and offset of the record that made it.
    origin: (i32, i64),
    /// The position of the row's last change in the source's log. A record that is not past it has been sent again.
    position: Option<&'a str>,
}

impl Version<'_> {
    fn cell(&self, column: usize) -> Pick {
        self.fills.iter().find(|(filled, _)| *filled == column).map_or(self.values, |&(_, from)| from)
    }
}

/// The arrays of one column of the history table: those of the changes, those of the stored versions, and one null.
struct Values {
    place_in_history: usize,
    place_in_table: Option<usize>,
    /// Whether the source still has the column, so that a new row says something about it.
    is_live: bool,
    arrays: Vec<ArrayRef>,
}

impl Values {
    fn agree(&self, a: Pick, b: Pick) -> bool {
        let cell = |(array, row): Pick| self.arrays[array].slice(row, 1).to_data();
        cell(a) == cell(b)
    }
}

struct VersionMaker {
    changes: Changes,
    /// The latest stored version of each row that has one.
    latest: Vec<SortedBatch>,
    /// The history table's schema.
    schema: Arc<Schema>,
    table: Arc<TableState>,
    chronology: Chronology,
    now_us: i64,
}

impl VersionMaker {
    fn make(&self, changes: &[OutputRow]) -> Result<ChangeBatch> {
        let batch = self.changes.batch();
        let values = self.values()?;
        let mut stored = self.stored_versions(batch.parts().len())?;
        let mut output = Output::default();
        for of_key in changes.chunk_by(|a, b| batch.record_key(a.record) == batch.record_key(b.record)) {
            let row_key = batch.record_key(of_key[0].record);
            let mut latest = stored.remove(row_key);
            let mut has_changed = false;
            for &change in of_key {
                let Some((ended, next)) = self.apply(change, latest.as_ref(), &values) else { continue };
                if let Some(ended) = ended {
                    output.push(ended.number, row_key, ended);
                }
                latest = Some(next);
                has_changed = true;
            }
            if let Some(latest) = latest.filter(|_| has_changed) {
                output.push(0, row_key, latest);
            }
        }
        output.finish(&self.schema, &values)
    }

    fn values(&self) -> Result<Vec<Values>> {
        let batch = self.changes.batch();
        let mut all = Vec::new();
        for (place_in_history, column) in self.schema.columns.iter().enumerate() {
            if columns::is_own(&column.name) {
                continue;
            }
            let place_in_table = batch.schema.index_of(columns::name_in_table(&column.name));
            let in_table = place_in_table.map(|place| &batch.schema.columns[place]);
            let mut arrays = Vec::new();
            for part in batch.parts() {
                arrays.push(match place_in_table.zip(in_table) {
                    Some((place, own)) => convert(part.rows.column(place), &own.kind, column)?,
                    None => new_null_array(&column.kind.arrow(), part.len()),
                });
            }
            arrays.extend(self.latest.iter().map(|rows| rows.rows.column(meta::COUNT + place_in_history).clone()));
            arrays.push(new_null_array(&column.kind.arrow(), 1));
            let is_live = in_table.is_some_and(|own| !batch.schema.lineage.is_dropped(&own.name));
            all.push(Values { place_in_history, place_in_table, is_live, arrays });
        }
        Ok(all)
    }

    /// The latest stored versions, by their rows' keys. Their arrays come after `first_array` others.
    fn stored_versions(&self, first_array: usize) -> Result<HashMap<&str, Version<'_>>> {
        let mut versions = HashMap::default();
        versions.reserve(self.latest.iter().map(SortedBatch::len).sum());
        for (number, rows) in self.latest.iter().enumerate() {
            let own = |name| columns::place_of(&self.schema, name).map(|place| rows.rows.column(meta::COUNT + place));
            let keys = own(VERSION_KEY_COLUMN)?.as_string::<i32>();
            let numbers = own(VERSION)?.as_primitive::<Int64Type>();
            let starts = own(VALID_FROM)?.as_primitive::<TimestampMicrosecondType>();
            let ends = own(VALID_TO)?.as_primitive::<TimestampMicrosecondType>();
            let causes = own(ENDED_BY)?.as_string::<i32>();
            let positions = rows.text(meta::POSITION);
            for (row, seqno) in rows.text(meta::SEQNO).iter().enumerate() {
                let origin = seqno.and_then(parse_seqno).map(|(_, partition, offset)| (partition, offset));
                let version = Version {
                    values: (first_array + number, row),
                    fills: Vec::new(),
                    number: numbers.value(row),
                    from_us: starts.value(row),
                    end: ends.is_valid(row).then(|| (ends.value(row), EndedBy::named(causes.value(row)))),
                    origin: origin.unwrap_or((NO_PARTITION, 0)),
                    position: positions.is_valid(row).then(|| positions.value(row)),
                };
                versions.insert(super::row_key(keys.value(row)), version);
            }
        }
        Ok(versions)
    }

    /// The version that a change replaces, if any, and the row's latest after it. `None` if the change makes no version.
    fn apply<'a>(
        &'a self,
        change: OutputRow,
        latest: Option<&Version<'a>>,
        values: &[Values],
    ) -> Option<(Option<Version<'a>>, Version<'a>)> {
        let batch = self.changes.batch();
        let event = batch.event(change.record);
        let position = batch.position(change.record);
        let is_record = matches!(self.changes, Changes::Records(_));
        if is_record && latest.is_some_and(|latest| self.is_sent_again(position, latest)) {
            return None;
        }
        let time_us = self.time_us(change);
        let truncated_us = self.truncated_us(event, position).filter(|_| is_record);
        // A change that is read after the truncate that followed it is what really ended the version before it.
        let is_current = |version: &&Version<'_>| match version.end {
            Some((end_us, EndedBy::Truncate)) => truncated_us.is_some() && time_us <= end_us,
            end => end.is_none(),
        };
        let current = latest.filter(is_current);
        let since_us = current.map(|current| current.from_us).or(latest.and_then(|latest| Some(latest.end?.0)));
        let time_us = time_us.max(since_us.unwrap_or(i64::MIN));
        let is_in_log =
            event.snapshot.is_none() && position.is_some_and(|text| !Position::parse(text).place.is_empty());
        let position_after = if is_in_log || !is_record { position } else { latest.and_then(|latest| latest.position) };
        if batch.event(change.values).op != Op::Upsert {
            let ended = Version { end: Some((time_us, EndedBy::Delete)), position: position_after, ..current?.clone() };
            return Some((None, ended));
        }
        let next = Version {
            values: change.values.pick(),
            fills: self.fills(change, current, values),
            number: latest.map_or(1, |latest| latest.number + 1),
            from_us: time_us,
            end: truncated_us.map(|end_us| (end_us.max(time_us), EndedBy::Truncate)),
            origin: (event.partition, event.offset),
            position: position_after,
        };
        // An update that changes no value is a version all the same, but a second reading of the row is none.
        let is_new_event = |current: &Version<'_>| is_record && is_in_log && position != current.position;
        let has_same_values = |current: &Version<'_>| {
            let mut live = values.iter().enumerate().filter(|(_, values)| values.is_live);
            live.all(|(column, values)| values.agree(current.cell(column), next.cell(column)))
        };
        match current {
            Some(current) if !is_new_event(current) && has_same_values(current) => None,
            Some(current) => Some((Some(Version { end: Some((time_us, EndedBy::Update)), ..current.clone() }), next)),
            None if is_record
                && is_in_log
                && latest.is_some_and(|latest| position == latest.position && has_same_values(latest)) =>
            {
                None
            }
            None => Some((latest.cloned(), next)),
        }
    }

    fn is_sent_again(&self, position: Option<&str>, latest: &Version<'_>) -> bool {
        let Some((new, old)) = position.map(Position::parse).zip(latest.position.map(Position::parse)) else {
            return false;
        };
        // PostgreSQL commits the changes of one row in the order of their times, so a later time proves a new change.
        let is_later_commit = new.is_lsn() && new.time_ms > old.time_ms;
        !is_later_commit && self.chronology.precedes_in_log(position, latest.position)
    }

    /// The source's time of a change. For one that came from no record, it is the present.
    fn time_us(&self, change: OutputRow) -> i64 {
        let (part, row) = self.changes.batch().locate(change.record);
        let position =
            part.position_or_kafka_time(row).map(Position::parse).filter(|_| part.events[row].partition >= 0);
        let time_ms = position.and_then(|position| position.time_ms.filter(|&ms| ms > 0).or(position.sent_ms()));
        time_ms.map_or(self.now_us, |ms| ms.saturating_mul(1000))
    }

    /// The time of the table's last truncate, if the source made this change before it.
    fn truncated_us(&self, event: &Event, position: Option<&str>) -> Option<i64> {
        let truncate = self.table.source.truncate.as_ref().filter(|_| event.partition >= 0)?;
        let change =
            StoredAt { partition: event.partition, offset: event.offset, position: position.unwrap_or_default() };
        let is_before = truncate::is_before(&self.chronology, change, truncate)?;
        is_before.then(|| super::ends::time_us(truncate, self.now_us))
    }

    /// The cells that a change takes from other rows: those that the table filled in, and those that it still lacks.
    fn fills(&self, change: OutputRow, current: Option<&Version<'_>>, values: &[Values]) -> Vec<(usize, Pick)> {
        let batch = self.changes.batch();
        let lacking = batch.event(change.values).note.as_ref().map_or(&[][..], |note| &note.unavailable);
        if lacking.is_empty() && (batch.fills.is_empty() || !batch.fills.contains_key(&change.values)) {
            return Vec::new();
        }
        let fill = |(column, values): (usize, &Values)| {
            let place = values.place_in_table?;
            let source = source_of(&batch.fills, change.values, place);
            if source != change.values {
                return Some((column, source.pick()));
            }
            let null = (values.arrays.len() - 1, 0);
            let is_lacking = lacking.contains(&batch.schema.columns[place].name);
            is_lacking.then(|| (column, current.map_or(null, |current| current.cell(column))))
        };
        values.iter().enumerate().filter_map(fill).collect()
    }
}

/// The versions that a commit writes.
#[derive(Default)]
struct Output<'a> {
    keys: StringBuilder,
    versions: Vec<Version<'a>>,
}

impl<'a> Output<'a> {
    /// `slot` is the version's number, or 0 for a row's latest.
    fn push(&mut self, slot: i64, row_key: &str, version: Version<'a>) {
        let _ = write!(self.keys, "{slot}:");
        self.keys.append_value(row_key);
        self.versions.push(version);
    }

    fn finish(mut self, schema: &Arc<Schema>, values: &[Values]) -> Result<ChangeBatch> {
        let versions = &self.versions;
        let moments = |of: fn(&Version<'_>) -> Option<i64>| {
            Arc::new(
                TimestampMicrosecondArray::from_iter(versions.iter().map(of)).with_data_type(Kind::TimestampTz.arrow()),
            )
        };
        let causes = StringArray::from_iter(versions.iter().map(|version| Some(version.end?.1.name())));
        let own: [(&str, ArrayRef); 5] = [
            (VERSION, Arc::new(Int64Array::from_iter_values(versions.iter().map(|version| version.number)))),
            (VALID_FROM, moments(|version| Some(version.from_us))),
            (VALID_TO, moments(|version| Some(version.end?.0))),
            (ENDED_BY, Arc::new(causes)),
            (VERSION_KEY_COLUMN, Arc::new(self.keys.finish())),
        ];
        let mut arrays = Vec::new();
        for (name, array) in own {
            arrays.push((columns::place_of(schema, name)?, array));
        }
        for (column, values) in values.iter().enumerate() {
            let picks = Vec::from_iter(versions.iter().map(|version| version.cell(column)));
            let sources = Vec::from_iter(values.arrays.iter().map(AsRef::as_ref));
            arrays.push((values.place_in_history, interleave(&sources, &picks)?));
        }
        arrays.sort_by_key(|(place, _)| *place);
        let rows =
            RecordBatch::try_new(arrow_schema(&schema.columns), arrays.into_iter().map(|(_, array)| array).collect())?;
        let events =
            versions.iter().map(|version| Event::new(version.origin.0, version.origin.1, Op::Upsert)).collect();
        let positions = versions.iter().map(|version| version.position).collect();
        ChangeBatch::new(schema.clone(), true, events, rows, positions)
    }
}
