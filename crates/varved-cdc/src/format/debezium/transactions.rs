//! What messages say of the source's transactions. It is read apart from the rows, so that it costs other tables nothing,
//! and so that a record that cannot be stored still counts towards its transaction.

use varved_core::changes::ChangeBatch;
use xxhash_rust::xxh3::xxh3_64;

use crate::encoding::{AvroInput, Decoded, Input, JsonInput, Node, Scalar, Wire};
use crate::format::debezium::framing::{Body, Framing, Side};
use crate::{Decoder, Record, Records};

/// Of one record of a table.
#[derive(Debug, Clone, Default)]
pub struct Stamp {
    pub transaction: Option<u64>,
    /// Its number among its table's records in that transaction.
    pub order: u64,
    /// An insert, an update or a delete, which unlike a snapshot's row must have a transaction.
    pub is_change: bool,
    /// By the connector's clock, and by the source's.
    pub emitted_ms: i64,
    pub source_ms: i64,
    /// Its place in the source's log, if that rises in the order of sending.
    pub place: Option<String>,
}

/// A record of the transaction topic.
#[derive(Debug, Clone, Default)]
pub struct Boundary {
    pub partition: i32,
    pub offset: i64,
    pub source_ms: i64,
    /// Unless it begins one.
    pub ends: Option<u64>,
    /// Each source table's name, and its count of records.
    pub counts: Vec<(String, u64)>,
}

/// PostgreSQL's id is `txId:lsn`, and the second part differs within a transaction.
fn transaction_of(id: &str) -> u64 {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    xxh3_64(id.split_once(':').filter(|(a, b)| is_number(a) && is_number(b)).map_or(id, |(own, _)| own).as_bytes())
}

/// Gives each plain field of the blocks that matter to `take`, with its block's name.
fn walk<I: Input>(
    input: &mut I,
    node: &Node,
    block: &str,
    take: &mut dyn FnMut(&str, &str, Scalar<'_>),
) -> Decoded<()> {
    let mut field = |input: &mut I, name: &str, node: &Node| match (block, name) {
        ("", "source" | "transaction") => walk(input, node, name, take),
        ("", "data_collections") if !input.is_null(node)? => {
            let item = if let Wire::Array(item) = &node.wire { item } else { node };
            input.items(|input| walk(input, item, name, take))
        }
        ("", "data_collections") => Ok(()),
        (
            _,
            "op" | "status" | "id" | "ts_ms" | "sequence" | "data_collection" | "data_collection_order" | "event_count",
        ) => {
            if !input.is_null(node)? {
                take(block, name, input.scalar(node)?);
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
        _ => Err(crate::encoding::DecodeError::new("it is no struct")),
    }
}

impl Decoder {
    fn walk(
        &self,
        framing: &mut Framing,
        record: &Record<'_>,
        take: &mut dyn FnMut(&str, &str, Scalar<'_>),
    ) -> Decoded<()> {
        match (framing.open(self, record)?, &framing.node) {
            (Some(Body::Json(bytes)), _) => walk(&mut JsonInput::new(&bytes)?, &Node::plain(Wire::Untyped), "", take),
            (Some(Body::Avro(datum)), Some(node)) => walk(&mut AvroInput::new(datum), node, "", take),
            _ => Ok(()),
        }
    }

    /// One for each record. `changes` are the same records, decoded.
    pub fn stamps(&self, records: &Records, changes: &[ChangeBatch]) -> Vec<Stamp> {
        let mut framing = Framing::new(Side::Value);
        let stamp = |(record, position): (Record<'_>, Option<&str>)| {
            // PostgreSQL's LSN, which is one number, does not rise across transactions.
            let place = position.and_then(|position| position.split('@').next()).filter(|place| place.contains(':'));
            let mut stamp = Stamp { place: place.map(String::from), ..Stamp::default() };
            // What cannot be read here is a dead letter, and belongs to no transaction.
            let _ = self.walk(&mut framing, &record, &mut |block, name, value| match (block, name, value) {
                ("", "op", Scalar::Text(op)) => stamp.is_change = ["c", "u", "d"].contains(&op),
                ("", "ts_ms", Scalar::Int(ms)) => stamp.emitted_ms = ms,
                ("source", "ts_ms", Scalar::Int(ms)) => stamp.source_ms = ms,
                ("source", "sequence", Scalar::Text(pair)) => {
                    stamp.place = serde_json::from_str::<[&str; 2]>(pair).ok().map(|pair| pair.join(":"));
                }
                ("transaction", "id", Scalar::Text(id)) => stamp.transaction = Some(transaction_of(id)),
                ("transaction", "data_collection_order", Scalar::Int(order)) => stamp.order = order as u64,
                _ => {}
            });
            Stamp { emitted_ms: if stamp.emitted_ms == 0 { stamp.source_ms } else { stamp.emitted_ms }, ..stamp }
        };
        let positions = changes.iter().flat_map(|part| (0..part.len()).map(|row| part.position(row)));
        records.iter().zip(positions).map(stamp).collect()
    }

    /// The error says what is wrong with which record.
    pub fn boundaries(&self, records: &Records) -> Vec<Result<Boundary, String>> {
        let mut framing = Framing::new(Side::Value);
        let boundary = |record: Record<'_>| {
            let Record { partition, offset, .. } = record;
            let mut found = Boundary { partition, offset, ..Boundary::default() };
            let (mut is_end, mut names, mut counts) = (false, Vec::new(), Vec::new());
            let read = self.walk(&mut framing, &record, &mut |block, name, value| match (block, name, value) {
                ("", "status", Scalar::Text(status)) => is_end = status == "END",
                ("", "id", Scalar::Text(id)) => found.ends = Some(transaction_of(id)),
                ("", "ts_ms", Scalar::Int(ms)) => found.source_ms = ms,
                ("data_collections", "data_collection", Scalar::Text(name)) => names.push(name.to_string()),
                ("data_collections", "event_count", Scalar::Int(count)) => counts.push(count as u64),
                _ => {}
            });
            read.map_err(|error| format!("partition {partition} offset {offset}: {error}"))?;
            Ok(Boundary {
                ends: found.ends.filter(|_| is_end),
                counts: names.into_iter().zip(counts).collect(),
                ..found
            })
        };
        records.iter().map(boundary).collect()
    }
}
