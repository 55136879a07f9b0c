//! Logs as Hudi writes them: rows in any order, as Avro or Parquet, and deletes that may have an ordering value.

use arrow::array::RecordBatch;
use arrow_avro::reader::Decoder;
use bytes::Bytes;
use varved_core::schema::decimal;
use varved_core::varint::{read_bytes, read_long};
use varved_core::{Error, Instant, Result};

use crate::hudi::log::{self, DATA_BLOCK, DELETE_BLOCK, Frame, INSTANT_HEADER, SCHEMA_HEADER, take_length, take_sized};

const PARQUET_BLOCK: i32 = 5;
const COMPACTED_HEADER: i32 = 4;
const PARTIAL_HEADER: i32 = 7;
/// The scale of a decimal ordering value.
pub(crate) const DECIMAL_SCALE: u8 = 15;

pub enum Block {
    Rows(Vec<RecordBatch>),
    /// Record keys. A delete without an ordering value always wins.
    Deletes(Vec<(String, Option<OrderingValue>)>),
}

pub enum OrderingValue {
    /// A whole number, in the column's own unit.
    Integer(i64),
    Micros(i64),
    Float(f64),
    Bytes(Vec<u8>),
    Decimal(i128),
}

/// Decodes a log's blocks in order, apart from those whose instant is not wanted.
pub fn blocks(log: &Bytes, is_wanted: impl Fn(Instant) -> bool) -> Result<Vec<Block>> {
    let mut rest = &log[..];
    let mut blocks = Vec::new();
    while !rest.is_empty() {
        let block = rest.split_off(..log::block_length(rest)?).ok_or_else(log::torn)?;
        let frame = Frame::of(block)?;
        let instant = frame.header(INSTANT_HEADER).and_then(|text| Instant::in_name(str::from_utf8(text).ok()?));
        if is_wanted(instant.ok_or_else(log::torn)?) {
            blocks.push(decode(&frame, log)?);
        }
    }
    Ok(blocks)
}

fn decode(frame: &Frame<'_>, log: &Bytes) -> Result<Block> {
    let unknown = |what: &str| Err(Error::input(format!("it holds {what}, which varved does not read")));
    let mut content = frame.content;
    match frame.kind {
        _ if frame.header(PARTIAL_HEADER) == Some(b"true") => unknown("updates of only some columns"),
        _ if frame.header(COMPACTED_HEADER).is_some() => unknown("the result of a log compaction"),
        PARQUET_BLOCK => {
            let batches = super::parquet_rows(log.slice_ref(content))?;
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

fn deletes(mut datum: &[u8]) -> Option<Vec<(String, Option<OrderingValue>)>> {
    let input = &mut datum;
    let mut deletes = Vec::new();
    while let count @ 1.. = read_long(input)? {
        for _ in 0..count {
            let mut text = || if read_long(input)? == 0 { Some(&[][..]) } else { read_bytes(input) };
            let key = text()?;
            let _partition = text()?;
            deletes.push((String::from_utf8(key.to_vec()).ok()?, ordering_value(input)?));
        }
    }
    input.is_empty().then_some(deletes)
}

/// A union of null and a wrapper for each type: boolean, int, long, float, double, bytes, string, date, decimal, time
/// and timestamp. The int 0 stands for no value.
fn ordering_value(input: &mut &[u8]) -> Option<Option<OrderingValue>> {
    Some(Some(match read_long(input)? {
        0 => return Some(None),
        1 => OrderingValue::Integer(i64::from(*input.split_off_first()?)),
        2 => return read_long(input).map(|value| (value != 0).then_some(OrderingValue::Integer(value))),
        3 | 8 => OrderingValue::Integer(read_long(input)?),
        4 => OrderingValue::Float(f32::from_le_bytes(input.split_off(..4)?.try_into().ok()?).into()),
        5 => OrderingValue::Float(f64::from_le_bytes(input.split_off(..8)?.try_into().ok()?)),
        6 | 7 => OrderingValue::Bytes(read_bytes(input)?.to_vec()),
        9 => OrderingValue::Decimal(decimal::from_bytes(read_bytes(input)?)?),
        10 | 11 => OrderingValue::Micros(read_long(input)?),
        _ => return None,
    }))
}
