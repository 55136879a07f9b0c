//! Reads what messages say of the source's transactions.
//!
//! This is a pass apart from the rows, so that it costs other tables nothing, and so that a record that cannot be
//! stored still counts towards its transaction.

use varved_core::changes::ChangeBatch;
use varved_core::env::SentChange;
use xxhash_rust::xxh3::xxh3_64;

use super::Debezium;
use super::framing::Framing;
use super::walk::{Wanted, walk_body, walk_record};
use crate::encoding::{Body, Node, Scalar};
use crate::format::{Boundary, TransactionStamp};
use crate::records::{Record, Records, Side};

const FIELDS: Wanted = Wanted {
    blocks: &["source", "transaction", "data_collections"],
    is_field: |name| {
        matches!(
            name,
            "op" | "status" | "id" | "ts_ms" | "sequence" | "data_collection" | "data_collection_order" | "event_count"
        )
    },
};

pub(crate) fn stamps(debezium: &Debezium, records: &Records, changes: &[ChangeBatch]) -> Vec<TransactionStamp> {
    let mut framing = Framing::new(Side::Value);
    let positions = changes.iter().flat_map(|batch| (0..batch.len()).map(|row| batch.position(row)));
    records.iter().zip(positions).map(|(record, position)| stamp(debezium, &mut framing, &record, position)).collect()
}

pub(crate) fn boundaries(debezium: &Debezium, records: &Records) -> Vec<Result<Boundary, String>> {
    let mut framing = Framing::new(Side::Value);
    records.iter().map(|record| boundary(debezium, &mut framing, &record)).collect()
}

/// Of the last records of the chunk's partitions, the insert, update or delete that was sent last.
pub(crate) fn last_change(debezium: &Debezium, records: &Records) -> Option<SentChange> {
    let mut lasts: Vec<Record<'_>> = Vec::new();
    // A partition's records come in long runs, in which a tombstone or a marker may follow the last change.
    for record in records.iter().filter(|record| record.value.is_some()) {
        match lasts.iter_mut().rfind(|last| last.partition == record.partition) {
            Some(last) => *last = record,
            None => lasts.push(record),
        }
    }
    let mut framing = Framing::new(Side::Value);
    let stamps = lasts.iter().map(|record| stamp(debezium, &mut framing, record, None));
    let last = stamps.filter(|stamp| stamp.is_change && stamp.source_ms > 0).max_by_key(|stamp| stamp.emitted_ms)?;
    Some(SentChange { source_ms: last.source_ms, sent_ms: last.emitted_ms })
}

/// A record's number among its table's records in its transaction.
pub(crate) fn order_in(value: &Body<'_>, envelope: &Node) -> Option<u64> {
    let mut found = None;
    let mut visit = |block: &str, name: &str, value: Scalar<'_>| {
        if let ("transaction", "data_collection_order", Scalar::Int(order)) = (block, name, value) {
            found = Some(order as u64);
        }
    };
    walk_body(value, Some(envelope), FIELDS, &mut visit).ok()?;
    found
}

fn stamp(debezium: &Debezium, framing: &mut Framing, record: &Record<'_>, position: Option<&str>) -> TransactionStamp {
    // A place of one number is PostgreSQL's LSN, which does not rise across transactions.
    let place = position.and_then(|position| position.split('@').next()).filter(|place| place.contains(':'));
    let mut stamp = TransactionStamp { place: place.map(String::from), ..TransactionStamp::default() };
    // A record that cannot be read here is a dead letter, and belongs to no transaction.
    let _ = walk_record(debezium, framing, record, FIELDS, &mut |block, name, value| match (block, name, value) {
        ("", "op", Scalar::Text(op)) => stamp.is_change = ["c", "u", "d"].contains(&op),
        ("", "ts_ms", Scalar::Int(ms)) => stamp.emitted_ms = ms,
        ("source", "ts_ms", Scalar::Int(ms)) => stamp.source_ms = ms,
        ("source", "sequence", Scalar::Text(pair)) => {
            stamp.place = serde_json::from_str::<[&str; 2]>(pair).ok().map(|pair| pair.join(":"));
        }
        ("transaction", "id", Scalar::Text(id)) => stamp.transaction = Some(transaction_hash(id)),
        ("transaction", "data_collection_order", Scalar::Int(order)) => stamp.order = order as u64,
        _ => {}
    });
    if stamp.emitted_ms == 0 {
        stamp.emitted_ms = stamp.source_ms;
    }
    stamp
}

fn boundary(debezium: &Debezium, framing: &mut Framing, record: &Record<'_>) -> Result<Boundary, String> {
    let Record { partition, offset, .. } = *record;
    let mut is_end = false;
    let mut transaction = None;
    let mut source_ms = 0;
    let mut tables = Vec::new();
    let mut counts = Vec::new();
    let read = walk_record(debezium, framing, record, FIELDS, &mut |block, name, value| match (block, name, value) {
        ("", "status", Scalar::Text(status)) => is_end = status == "END",
        ("", "id", Scalar::Text(id)) => transaction = Some(transaction_hash(id)),
        ("", "ts_ms", Scalar::Int(ms)) => source_ms = ms,
        ("data_collections", "data_collection", Scalar::Text(table)) => tables.push(table.to_string()),
        ("data_collections", "event_count", Scalar::Int(count)) => counts.push(count as u64),
        _ => {}
    });
    read.map_err(|error| format!("partition {partition} offset {offset}: {error}"))?;
    let ends = if is_end { transaction } else { None };
    Ok(Boundary { partition, offset, source_ms, ends, counts: tables.into_iter().zip(counts).collect() })
}

/// Hashes a transaction's id. PostgreSQL's is `txId:lsn`, whose second part differs within a transaction and is left
/// out.
fn transaction_hash(id: &str) -> u64 {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let stable_part = match id.split_once(':') {
        Some((tx_id, lsn)) if is_number(tx_id) && is_number(lsn) => tx_id,
        _ => id,
    };
    xxh3_64(stable_part.as_bytes())
}
