//! Reads what messages say of the source's transactions.
//!
//! This is a pass apart from the rows, so that it costs other tables nothing, and so that a record that cannot be
//! stored still counts towards its transaction.

use varved_core::changes::ChangeBatch;
use xxhash_rust::xxh3::xxh3_64;

use super::Debezium;
use super::framing::Framing;
use crate::encoding::{AvroInput, Body, DecodeError, Decoded, Input, JsonInput, Node, Scalar, Wire};
use crate::format::{Boundary, TransactionStamp};
use crate::records::{Record, Records, Side};

/// Takes the name of a block (empty for the message itself), the name of a field in it, and the field's value.
type Visitor<'a> = dyn FnMut(&str, &str, Scalar<'_>) + 'a;

pub(crate) fn stamps(debezium: &Debezium, records: &Records, changes: &[ChangeBatch]) -> Vec<TransactionStamp> {
    let mut framing = Framing::new(Side::Value);
    let positions = changes.iter().flat_map(|batch| (0..batch.len()).map(|row| batch.position(row)));
    records.iter().zip(positions).map(|(record, position)| stamp(debezium, &mut framing, &record, position)).collect()
}

pub(crate) fn boundaries(debezium: &Debezium, records: &Records) -> Vec<Result<Boundary, String>> {
    let mut framing = Framing::new(Side::Value);
    records.iter().map(|record| boundary(debezium, &mut framing, &record)).collect()
}

fn stamp(debezium: &Debezium, framing: &mut Framing, record: &Record<'_>, position: Option<&str>) -> TransactionStamp {
    // A place of one number is PostgreSQL's LSN, which does not rise across transactions.
    let place = position.and_then(|position| position.split('@').next()).filter(|place| place.contains(':'));
    let mut stamp = TransactionStamp { place: place.map(String::from), ..TransactionStamp::default() };
    // A record that cannot be read here is a dead letter, and belongs to no transaction.
    let _ = walk_record(debezium, framing, record, &mut |block, name, value| match (block, name, value) {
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
    let read = walk_record(debezium, framing, record, &mut |block, name, value| match (block, name, value) {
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

fn walk_record(
    debezium: &Debezium,
    framing: &mut Framing,
    record: &Record<'_>,
    visit: &mut Visitor<'_>,
) -> Decoded<()> {
    match (framing.open(debezium, record)?, &framing.node) {
        (Some(Body::Json(bytes)), _) => walk(&mut JsonInput::new(&bytes)?, &Node::plain(Wire::Untyped), "", visit),
        (Some(Body::Avro(datum)), Some(node)) => walk(&mut AvroInput::new(datum), node, "", visit),
        _ => Ok(()),
    }
}

/// Visits the fields of a block that tell of transactions, and skips the others.
fn walk<I: Input>(input: &mut I, node: &Node, block: &str, visit: &mut Visitor<'_>) -> Decoded<()> {
    let mut field = |input: &mut I, name: &str, node: &Node| match (block, name) {
        ("", "source" | "transaction") => walk(input, node, name, visit),
        ("", "data_collections") if !input.is_null(node)? => {
            let item = if let Wire::Array(item) = &node.wire { item } else { node };
            input.items(|input| walk(input, item, name, visit))
        }
        ("", "data_collections") => Ok(()),
        (
            _,
            "op" | "status" | "id" | "ts_ms" | "sequence" | "data_collection" | "data_collection_order" | "event_count",
        ) => {
            if !input.is_null(node)? {
                visit(block, name, input.scalar(node)?);
            }
            Ok(())
        }
        _ => input.skip(node),
    };
    match &node.wire {
        _ if input.is_null(node)? => Ok(()),
        Wire::Struct(fields) => {
            input.fields(node, |_| Ok(()), |input, at| field(input, &fields[at].name, &fields[at].node))
        }
        Wire::Untyped => input.entries(|input, name| field(input, name, node)),
        _ => Err(DecodeError::new("it is no struct")),
    }
}
