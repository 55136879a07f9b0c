//! Tables whose source has no key, such as an audit log.
//!
//! Such a table is a multiset: equal rows may stand in it any number of times. The decoder gives each record an id of
//! its own, which is the key of the row that the record adds. This module turns the records into ordinary changes of
//! those keys, before they are deduplicated:
//!
//! - An update or a delete holds all of its old row, and removes one row that has those values. `equal_rows` finds them.
//! - A record that the connector has sent again does nothing. `repeats` recognises it.
//! - A row of a second snapshot takes over an equal row from before that snapshot, so no row is stored twice.
//!
//! Records with no Kafka key go to any partition, so they are taken in the order of their positions. One whose old row
//! is missing holds its partition back while another partition may still bring that row.

mod equal_rows;
mod matcher;
mod repeats;
mod row_ids;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use varved_core::changes::{ChangeBatch, Event, Note, Op};
use varved_core::position::Chronology;
use varved_core::schema::{Column, Kind, ROW_ID_COLUMN, Schema, arrow_schema};
use varved_core::{DeadLetter, Result};

use super::TopicInfo;
use super::batch::Batch;
use super::counted::{self, CountedRecord};
use super::deduplicate::{self, Deduplicated};
use super::mode::WriteMode;
use crate::rows::Reader;
use crate::table::state::TableState;
use equal_rows::EqualRows;
pub use equal_rows::{RowHash, RowHasher};
use matcher::{Decisions, Effect, Matcher};
use repeats::Repeats;

const NO_SUCH_ROW: &str = "it changes a row of a table with no key, and no stored row has its old values; `varved resync` \
                           reloads the table";

/// One record, with what the matching needs of it.
struct Record {
    event: Event,
    position: Option<String>,
    /// The id of the row that it adds, and that row's values.
    adds: Option<(String, RowHash)>,
    /// The values of the row that it removes.
    removes: Option<RowHash>,
}

/// As [`deduplicate::deduplicate`], for the records of a table with no key.
pub async fn deduplicate(
    reader: &Reader,
    state: &Arc<TableState>,
    origin: &TopicInfo,
    parts: Vec<ChangeBatch>,
    mode: &WriteMode,
) -> Result<Deduplicated> {
    let cpu = reader.table.env().cpu;
    let schema = reader.schema.clone();
    let parts: Vec<ChangeBatch> = parts.into_iter().map(|part| part.conformed(&schema)).collect::<Result<_>>()?;
    let hasher = RowHasher::new(&schema);
    let (records, parts) = {
        let hasher = hasher.clone();
        cpu.run(move || Ok((records_in(&parts, &hasher)?, parts))).await?
    };
    let seen = state.source.seen();
    let changes = records.iter().filter(|record| record.event.snapshot.is_none());
    let positions = changes.filter_map(|record| record.position.as_deref());
    let earlier = counted::load(&reader.table, state, &seen.chronology(), positions).await?;
    let rows = EqualRows::find(reader, state, hasher, matcher::wanted_rows(&seen, &records)).await?;

    let matcher =
        Matcher::new(state.clone(), origin.starts.keys().copied().collect(), mode.clone(), rows, Repeats::new(earlier));
    let topic = state.settings.topic.clone();
    let (decisions, parts) = cpu
        .run(move || {
            let decisions = matcher.decide(&records, source_order(&seen.chronology(), &records));
            let parts = keyed_parts(parts, &decisions, &topic)?;
            Ok((decisions, parts))
        })
        .await?;

    let mut deduplicated = deduplicate::deduplicate(reader, state, origin, Batch::new(schema, parts), mode).await?;
    let Decisions { effects, fingerprints, held_from, snapshot_run } = decisions;
    let taken = fingerprints.into_iter().zip(effects).filter(|(_, effect)| !matches!(effect, Effect::Held));
    for (record, (fingerprints, _)) in deduplicated.batch.records().zip(taken) {
        deduplicated.counted.extend(fingerprints.into_iter().map(|fingerprint| CountedRecord { record, fingerprint }));
    }
    deduplicated.held_from.extend(held_from);
    deduplicated.seen.snapshot_run = snapshot_run;
    Ok(deduplicated)
}

/// Every record of the parts, in the order of reading.
fn records_in(parts: &[ChangeBatch], hasher: &RowHasher) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for part in parts {
        let hashes = hasher.hashes(&part.rows)?;
        for (row, event) in part.events.iter().enumerate() {
            let old_row = event.note.as_ref().and_then(|note| note.former_key.as_ref());
            let removes = match (event.op, old_row) {
                (Op::Delete, _) => Some(hashes[row]),
                (Op::Upsert, Some(old_row)) => hasher.hashes(&old_row.rows)?.pop(),
                _ => None,
            };
            let adds = (event.op == Op::Upsert).then(|| (part.record_keys.value(row).into(), hashes[row]));
            records.push(Record {
                event: event.clone(),
                position: part.position(row).map(String::from),
                adds,
                removes,
            });
        }
    }
    Ok(records)
}

/// The indexes of the records in the order in which the source made them. Each partition keeps its own order.
fn source_order(chronology: &Chronology, records: &[Record]) -> Vec<usize> {
    let mut queues: BTreeMap<i32, VecDeque<usize>> = BTreeMap::new();
    for (index, record) in records.iter().enumerate() {
        queues.entry(record.event.partition).or_default().push_back(index);
    }
    let is_earlier = |a: usize, b: usize| match (&records[a].position, &records[b].position) {
        (None, _) => true,
        (a, b) => chronology.precedes(a.as_deref(), b.as_deref()),
    };
    let mut order = Vec::with_capacity(records.len());
    loop {
        let unfinished = queues.values_mut().filter(|queue| !queue.is_empty());
        let Some(earliest) = unfinished.reduce(|a, b| if is_earlier(b[0], a[0]) { b } else { a }) else { return order };
        order.extend(earliest.pop_front());
    }
}

/// The records as changes of the rows that they were matched with, without those that are held.
fn keyed_parts(parts: Vec<ChangeBatch>, decisions: &Decisions, topic: &str) -> Result<Vec<ChangeBatch>> {
    let mut effects = decisions.effects.iter();
    let mut keyed = Vec::new();
    for mut part in parts {
        let mut ids: Vec<Option<&str>> = part.record_keys.iter().collect();
        for ((event, id), effect) in part.events.iter_mut().zip(&mut ids).zip(&mut effects) {
            match effect {
                Effect::AsItIs | Effect::Held => {}
                Effect::Nothing => *event = Event::new(event.partition, event.offset, Op::Skip),
                Effect::Unmatched => {
                    event.refuse(DeadLetter { is_incomplete: true, ..event.letter(topic, NO_SUCH_ROW.into()) })
                }
                Effect::Adds => event.note = event.note.take().filter(|note| !note.unavailable.is_empty()),
                Effect::TakesOver(row) => {
                    *id = Some(row);
                    event.note = None;
                }
                Effect::Removes(row) => {
                    *id = Some(row);
                    *event = Event {
                        source_table: event.source_table,
                        ..Event::new(event.partition, event.offset, Op::Delete)
                    };
                }
                Effect::Replaces(row) => {
                    let note = Note {
                        former_key: Some(delete_of(row, &part.schema)?),
                        ..event.note.as_deref().cloned().unwrap_or_default()
                    };
                    event.note = Some(Arc::new(note));
                }
            }
        }
        let mut columns = part.rows.columns().to_vec();
        if let Some(place) = part.schema.index_of(ROW_ID_COLUMN) {
            columns[place] = Arc::new(StringArray::from(ids));
        }
        let rows = RecordBatch::try_new(part.rows.schema(), columns)?;
        let rekeyed = ChangeBatch::new(part.schema, part.has_row_shape, part.events, rows, part.positions)?;
        let part = ChangeBatch { source_name: part.source_name, ..rekeyed };
        let is_held =
            |event: &Event| decisions.held_from.get(&event.partition).is_some_and(|&from| event.offset >= from);
        keyed.push(part.filter(|event| !is_held(event))?);
    }
    keyed.retain(|part| !part.is_empty());
    Ok(keyed)
}

/// The delete of one row, as a note holds it.
fn delete_of(id: &str, table: &Schema) -> Result<ChangeBatch> {
    let schema = Schema::new(vec![Column::new(ROW_ID_COLUMN, Kind::String)], table.key.clone());
    let ids: ArrayRef = Arc::new(StringArray::from(vec![id]));
    let rows = RecordBatch::try_new(arrow_schema(&schema.columns), vec![ids])?;
    ChangeBatch::new(Arc::new(schema), false, vec![Event::new(0, 0, Op::Delete)], rows, StringArray::new_null(1))
}
