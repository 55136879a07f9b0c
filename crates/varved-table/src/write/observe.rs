//! Learning from records: how far each partition has come, and what kind of topic this is.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use varved_core::changes::{ChangeBatch, Event, NO_PARTITION, Op};
use varved_core::position::{CLOCK_SLACK_MS, Chronology, Position};

use super::reload;
use super::snapshots;
use crate::ledger::Seen;
use crate::table::state::TableState;

/// What a table has learnt so far. If it got rows without learning from them, as by adoption, it assumes the worst.
pub fn seen_by(state: &TableState) -> Arc<Seen> {
    if let Some(seen) = &state.source.seen {
        return seen.clone();
    }
    if state.slices.is_empty() {
        return Arc::default();
    }
    let nested = state.schema.columns.iter().filter(|column| column.kind.is_nested());
    let mut seen = Seen { large_columns: nested.map(|column| column.name.clone()).collect(), ..Seen::default() };
    if !state.source.offsets.is_empty() {
        // The source wrote every stored row before the table committed it, and before any snapshot that is to come.
        seen.furthest.insert(NO_PARTITION, format!("@{}", state.last_commit.unix_ms()));
        seen.snapshots.get_or_insert_default().earliest = Some("@0".into());
    }
    Arc::new(seen)
}

/// What the table has learnt after these records, which are in the order of reading.
pub fn observe<'a>(before: &'a Seen, records: impl Iterator<Item = (&'a ChangeBatch, usize)>) -> Seen {
    let mut seen = before.clone();
    let mut chronology = seen.chronology();
    let mut furthest: BTreeMap<i32, Position<'_>> =
        before.furthest.iter().map(|(&partition, text)| (partition, Position::parse(text))).collect();
    let is_from_source = |(&partition, mark): (&i32, &Position<'_>)| partition >= 0 && mark.kafka_ms.is_none();
    let mut has_positions = furthest.iter().any(is_from_source);
    for (part, row) in records {
        let event = &part.events[row];
        note_source_table(&mut seen, event.source_table);
        if seen.source_name.is_none() {
            seen.source_name = part.source_name.as_deref().cloned();
        }
        note_documents(&mut seen, part, row);
        seen.has_other_keys |= event.has_other_key;
        // A refused row counts for its snapshot too, of which it may be the last.
        if let Some(reload) = &mut seen.reload {
            reload::observe(reload, event, part.position(row));
        }
        if !matches!(event.op, Op::Upsert | Op::Delete | Op::Tombstone | Op::Truncate) {
            continue;
        }
        let Some(text) = part.position_or_kafka_time(row) else { continue };
        let position = Position::parse(text);

        // Kafka's timestamps mark the partitions' progress only in a topic that has nothing better.
        if position.kafka_ms.is_some() && has_positions {
            continue;
        }
        if position.kafka_ms.is_none() && !has_positions {
            furthest.retain(|_, mark| mark.kafka_ms.is_none());
            has_positions = true;
        }
        let mark = furthest.get(&event.partition).copied();
        if has_positions && note_position(&mut seen, &chronology, event, position, mark) {
            chronology = seen.chronology();
        }
        if mark.is_none_or(|mark| chronology.compare_across_partitions(position, mark) != Some(Ordering::Less)) {
            furthest.insert(event.partition, position);
        }
    }
    seen.furthest = furthest.into_iter().map(|(partition, position)| (partition, position.text.into())).collect();
    seen
}

/// Learns from a record's position. `mark` is the furthest position of the record's partition so far.
///
/// Returns true if positions compare differently from now on.
#[inline]
fn note_position(
    seen: &mut Seen,
    chronology: &Chronology,
    event: &Event,
    position: Position<'_>,
    mark: Option<Position<'_>>,
) -> bool {
    let has_restarted = mark.is_some_and(|mark| starts_new_binlog(seen, mark, position));
    if has_restarted {
        seen.restarted_ms = position.time_ms;
    }
    if event.is_unmarked_read() {
        seen.scanned_ms = seen.scanned_ms.max(position.time_ms);
    } else if event.snapshot.is_none() {
        seen.latest_ms = seen.latest_ms.max(position.time_ms);
    }
    if seen.is_routed {
        snapshots::observe_shard(seen, chronology, event, position.text);
    }
    let snapshots = seen.snapshots.get_or_insert_default();
    let has_found_first_snapshot = snapshots::observe(snapshots, chronology, event, position.text, mark.is_none());
    has_restarted || has_found_first_snapshot
}

/// Notes whether the topic has the records of several source tables. A record that names none has 0.
pub fn note_source_table(seen: &mut Seen, source_table: u32) {
    if source_table != 0 {
        seen.is_routed |= *seen.source_table.get_or_insert(source_table) != source_table;
    }
}

/// A binlog's places only rise. A place that falls is of a record sent again, unless its time is later than any before.
fn starts_new_binlog(seen: &Seen, mark: Position<'_>, position: Position<'_>) -> bool {
    let latest_ms = seen.latest_ms.max(mark.time_ms);
    let is_later = position
        .time_ms
        .zip(latest_ms)
        .is_some_and(|(time, latest)| time.saturating_sub(latest) > CLOCK_SLACK_MS as i64);
    is_later && position.binlog_file().is_some() && position.order_by_place(mark) == Some(Ordering::Less)
}

/// Tracks the updates that came without a document, until their key's next record explains them.
///
/// MongoDB's connector looks an updated document up later, and sends none if it has been deleted by then. Its delete
/// follows, so nothing is lost. But a connector that never looks documents up sends the same, and no delete.
fn note_documents(seen: &mut Seen, part: &ChangeBatch, row: usize) {
    let event = &part.events[row];
    seen.has_whole_updates |= event.is_update;
    if event.lacks_document && !seen.has_whole_updates {
        if let Some(hash) = part.key_hash(row) {
            seen.awaiting.entry(hash).or_insert((event.partition, event.offset));
        }
    } else if !seen.awaiting.is_empty()
        && matches!(event.op, Op::Upsert | Op::Delete | Op::Tombstone)
        && let Some(hash) = part.key_hash(row)
    {
        seen.awaiting.remove(&hash);
    }
}
