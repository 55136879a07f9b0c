//! Logs as Hudi writes them: rows in any order, as Avro or Parquet, and deletes that may have an ordering value.

use arrow::array::RecordBatch;
use arrow_avro::reader::Decoder;
use bytes::Bytes;
use varved_core::schema::decimal;
use varved_core::varint::{read_bytes, read_long};
use varved_core::{Error, Instant, Result};

use crate::hudi::log::{self, DATA_BLOCK, DELETE_BLOCK, Frame, INSTANT_HEADER, SCHEMA_HEADER, take_length, take_sized};

const COMMAND_BLOCK: i32 = 0;
const PARQUET_BLOCK: i32 = 5;
const TARGET_INSTANT_HEADER: i32 = 1;
const COMPACTED_HEADER: i32 = 4;
const PARTIAL_HEADER: i32 = 7;
/// The scale of a decimal ordering value.
pub(crate) const DECIMAL_SCALE: u8 = 15;

pub enum Block {
    Rows(Vec<RecordBatch>),
    /// Record keys, each with a value for each ordering field. A delete without any always wins.
    Deletes(Vec<(String, Vec<OrderingValue>)>),
}

pub enum OrderingValue {
    /// A whole number, in the column's own unit.
    Integer(i64),
    Micros(i64),
    Float(f64),
    Bytes(Vec<u8>),
    Decimal(i128),
}

/// A block that is not decoded yet.
pub struct Written<Origin> {
    pub instant: Instant,
    pub bytes: Bytes,
    pub origin: Origin,
}

/// Adds a log's blocks to those of the slice's earlier logs. A rollback block, as table version 6 has them, takes the
/// earlier blocks of its target out.
pub fn add_blocks<Origin: Clone>(blocks: &mut Vec<Written<Origin>>, mut log: Bytes, origin: &Origin) -> Result<()> {
    while !log.is_empty() {
        let length = Some(log::block_length(&log)?).filter(|&length| length <= log.len());
        let bytes = log.split_to(length.ok_or_else(log::torn)?);
        let frame = Frame::of(&bytes)?;
        let instant_in = |header| {
            let text = frame.header(header).and_then(|text| str::from_utf8(text).ok());
            text.and_then(Instant::in_name).ok_or_else(log::torn)
        };
        if frame.kind == COMMAND_BLOCK {
            let target = instant_in(TARGET_INSTANT_HEADER)?;
            blocks.retain(|block| block.instant != target);
        } else {
            let instant = instant_in(INSTANT_HEADER)?;
            blocks.push(Written { instant, bytes, origin: origin.clone() });
        }
    }
    Ok(())
}

/// Decodes one whole block.
pub fn decode(block: &Bytes) -> Result<Block> {
    let frame = Frame::of(block)?;
    let unknown = |what: &str| Err(Error::input(format!("it holds {what}, which varved does not read")));
    let mut content = frame.content;
    match frame.kind {
        _ if frame.header(PARTIAL_HEADER) == Some(b"true") => unknown("updates of only some columns"),
        _ if frame.header(COMPACTED_HEADER).is_some() => unknown("the result of a log compaction"),
        PARQUET_BLOCK => {
            let batches = super::parquet_rows(block.slice_ref(content))?;
            batches.collect::<Result<_, _>>().map(Block::Rows).map_err(Error::damaged)
        }
        DATA_BLOCK => {
            take_length::<4>(&mut content)?;
            rows(decoder(frame.header(SCHEMA_HEADER).ok_or_else(log::torn)?)?, content).map(Block::Rows)
        }
        DELETE_BLOCK if take_length::<4>(&mut content)? == 3 => {
            deletes(take_sized::<4>(&mut content)?).ok_or_else(log::torn).map(Block::Deletes)
        }
        DELETE_BLOCK => unknown("deletes in Java's own encoding"),
        other => unknown(&format!("a block of type {other}")),
    }
}

pub(super) fn decoder(schema: &[u8]) -> Result<Decoder> {
    // Arrow would turn such text into 16 bytes, where the base files have it as text.
    let schema = String::from_utf8_lossy(schema).replace(r#""logicalType":"uuid""#, r#""was":"uuid""#);
    log::new_decoder(schema.as_bytes(), None)
}

fn rows(mut decoder: Decoder, mut content: &[u8]) -> Result<Vec<RecordBatch>> {
    let count = take_length::<4>(&mut content)?;
    let mut batches = Vec::new();
    for row in 1..=count {
        let datum = take_sized::<4>(&mut content)?;
        if decoder.decode(datum).map_err(Error::damaged)? != datum.len() {
            return Err(log::torn());
        }
        if row == count || decoder.batch_is_full() {
            batches.extend(decoder.flush().map_err(Error::damaged)?);
        }
    }
    Ok(batches)
}

fn deletes(mut datum: &[u8]) -> Option<Vec<(String, Vec<OrderingValue>)>> {
    let input = &mut datum;
    let mut deletes = Vec::new();
    while let count @ 1.. = read_long(input)? {
        for _ in 0..count {
            let mut text = || if read_long(input)? == 0 { Some(&[][..]) } else { read_bytes(input) };
            let key = text()?;
            let _partition = text()?;
            deletes.push((String::from_utf8(key.to_vec()).ok()?, ordering_values(input)?));
        }
    }
    input.is_empty().then_some(deletes)
}

/// A union of null, a wrapper for each plain type, and a list of those for several ordering fields. The int 0 stands for
/// no value, and a list with a null in it is taken for none.
fn ordering_values(input: &mut &[u8]) -> Option<Vec<OrderingValue>> {
    const INT: i64 = 2;
    const LIST: i64 = 12;
    let branch = read_long(input)?;
    if branch != LIST {
        let value = wrapped_value(branch, input)?;
        let is_none = branch == INT && matches!(value, Some(OrderingValue::Integer(0)));
        return Some(value.filter(|_| !is_none).into_iter().collect());
    }
    let mut values = Vec::new();
    let has_list = read_long(input)? != 0;
    while has_list && let count @ 1.. = read_long(input)? {
        for _ in 0..count {
            values.push(wrapped_value(read_long(input)?, input)?);
        }
    }
    Some(values.into_iter().collect::<Option<_>>().unwrap_or_default())
}

/// The branches are null, boolean, int, long, float, double, bytes, string, date, decimal, time and timestamp. In a list,
/// a local date follows.
fn wrapped_value(branch: i64, input: &mut &[u8]) -> Option<Option<OrderingValue>> {
    Some(Some(match branch {
        0 => return Some(None),
        1 => OrderingValue::Integer(i64::from(*input.split_off_first()?)),
        2 | 3 | 8 | 12 => OrderingValue::Integer(read_long(input)?),
        4 => OrderingValue::Float(f32::from_le_bytes(input.split_off(..4)?.try_into().ok()?).into()),
        5 => OrderingValue::Float(f64::from_le_bytes(input.split_off(..8)?.try_into().ok()?)),
        6 | 7 => OrderingValue::Bytes(read_bytes(input)?.to_vec()),
        9 => OrderingValue::Decimal(decimal::from_bytes(read_bytes(input)?)?),
        10 | 11 => OrderingValue::Micros(read_long(input)?),
        _ => return None,
    }))
}
