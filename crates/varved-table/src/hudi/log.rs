//! Log blocks. A log is a run of them, big-endian throughout:
//!
//! ```text
//! "#HUDI#" | i64 bytes that follow | i32 1 | i32 type | header | i64 length | content | i32 0 | i64 bytes before
//! header:   i32 entries, each: i32 key | i32 length | UTF-8
//! data:     i32 3 | i32 rows, each: i32 length | Avro datum
//! delete:   i32 3 | i32 length | Avro datum of HoodieDeleteRecordList
//! ```

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow_avro::reader::{Decoder, DecoderMode, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, SchemaStore};
use bytes::Bytes;
use varved_core::{Error, Instant, Result, varint};

use super::base::Encoded;
use super::datum;
use super::flat::{FlatDecoder, Form};
use crate::picked::{Cells, PickedColumn};

const MAGIC: &[u8] = b"#HUDI#";
/// The bytes from which [`block_length`] tells a block's length.
pub(crate) const PREFIX_BYTES: usize = MAGIC.len() + 8;
/// The most rows in a data block.
pub(crate) const MAX_BLOCK_ROWS: usize = 4096;
/// About how large a data block is. A merge holds blocks of every log, so they are small.
const BLOCK_BYTES: usize = 256 << 10;
const FORMAT_VERSION: i32 = 1;
const CONTENT_VERSION: i32 = 3;
pub(super) const DELETE_BLOCK: i32 = 1;
pub(super) const DATA_BLOCK: i32 = 3;
pub(super) const INSTANT_HEADER: i32 = 0;
pub(super) const SCHEMA_HEADER: i32 = 2;
/// The branch `IntWrapper` of a delete's ordering value. Its value 0 means that commit time decides.
const INT_WRAPPER: i64 = 2;

fn put_i32(out: &mut Vec<u8>, value: i32) {
    out.extend_from_slice(&value.to_be_bytes());
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    put_i32(out, bytes.len() as i32);
    out.extend_from_slice(bytes);
}

/// Writes a length of `N` bytes, and then the bytes that `write` adds.
#[inline]
fn put_sized_by<const N: usize, T>(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&[0; N]);
    let start = out.len();
    let result = write(out);
    let length = (out.len() - start) as u64;
    out[start - N..start].copy_from_slice(&length.to_be_bytes()[8 - N..]);
    result
}

/// Encodes the blocks of one log.
pub struct BlockWriter {
    instant: String,
    avro_schema: Arc<str>,
}

impl BlockWriter {
    pub fn new(instant: Instant, avro_schema: Arc<str>) -> Self {
        Self { instant: instant.to_string(), avro_schema }
    }

    /// Encodes at least one row, in blocks of about the same size.
    pub fn data(&self, columns: &[PickedColumn]) -> Result<Encoded> {
        let rows = columns[0].rows();
        let cells = columns.iter().map(PickedColumn::cells).collect::<Result<Vec<_>>>()?;
        let plain_bytes = Vec::from_iter(cells.iter().map(Cells::plain_bytes));
        let all_bytes: usize = plain_bytes.iter().sum();
        let block_rows = rows.div_ceil(all_bytes.div_ceil(BLOCK_BYTES)).min(MAX_BLOCK_ROWS);
        let mut blocks = Vec::new();
        for start in (0..rows).step_by(block_rows) {
            let mut in_block = start..rows.min(start + block_rows);
            cells.iter().for_each(|cells| cells.prefetch(in_block.clone()));
            // A branch and a varint can take three bytes more than a plain value.
            let likely_bytes = in_block.len() * (all_bytes / rows + 3 * columns.len());
            let (block, written) = self.block(DATA_BLOCK, likely_bytes, |out| {
                put_i32(out, in_block.len() as i32);
                in_block.try_for_each(|row| put_sized_by::<4, _>(out, |out| datum::write_row(out, &cells, row)))
            });
            written?;
            blocks.push(block);
        }
        Ok(Encoded { pieces: blocks, plain_bytes })
    }

    pub fn deletes<'a>(&self, partition: &str, keys: impl ExactSizeIterator<Item = &'a str>) -> Vec<u8> {
        let mut datum = Vec::new();
        varint::write_long(&mut datum, keys.len() as i64);
        for key in keys {
            for text in [key, partition] {
                varint::write_long(&mut datum, 1);
                varint::write_bytes(&mut datum, text.as_bytes());
            }
            varint::write_long(&mut datum, INT_WRAPPER);
            varint::write_long(&mut datum, 0);
        }
        varint::write_long(&mut datum, 0);
        let (block, ()) = self.block(DELETE_BLOCK, datum.len(), |out| put_sized(out, &datum));
        block
    }

    /// Frames the body that `write_body` writes. Returns the block, and what `write_body` returned.
    fn block<T>(&self, kind: i32, likely_bytes: usize, write_body: impl FnOnce(&mut Vec<u8>) -> T) -> (Vec<u8>, T) {
        const FRAME_BYTES: usize = 128;
        let mut block = Vec::with_capacity(likely_bytes + self.avro_schema.len() + FRAME_BYTES);
        block.extend_from_slice(MAGIC);
        let result = put_sized_by::<8, _>(&mut block, |out| {
            put_i32(out, FORMAT_VERSION);
            put_i32(out, kind);
            let headers = [(INSTANT_HEADER, &*self.instant), (SCHEMA_HEADER, &*self.avro_schema)];
            put_i32(out, headers.len() as i32);
            for (key, value) in headers {
                put_i32(out, key);
                put_sized(out, value.as_bytes());
            }
            let result = put_sized_by::<8, _>(out, |out| {
                put_i32(out, CONTENT_VERSION);
                write_body(out)
            });
            put_i32(out, 0);
            out.extend((out.len() as u64).to_be_bytes());
            result
        });
        (block, result)
    }
}

pub(super) fn torn() -> Error {
    Error::damaged("a log block is torn")
}

/// Takes a big-endian number of `N` bytes off the front of the input.
pub(super) fn take_length<const N: usize>(input: &mut &[u8]) -> Result<usize> {
    let bytes = input.split_off(..N).ok_or_else(torn)?;
    usize::try_from(bytes.iter().fold(0u64, |sum, &byte| sum << 8 | u64::from(byte))).map_err(|_| torn())
}

/// Takes a length of `N` bytes, and then that many bytes, off the front of the input.
pub(super) fn take_sized<'a, const N: usize>(input: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = take_length::<N>(input)?;
    input.split_off(..length).ok_or_else(torn)
}

fn require(holds: bool) -> Result<()> {
    if holds { Ok(()) } else { Err(torn()) }
}

/// The whole length of the block that starts with these bytes.
pub fn block_length(prefix: &[u8]) -> Result<usize> {
    let mut rest = prefix.strip_prefix(MAGIC).ok_or_else(torn)?;
    take_length::<8>(&mut rest)?.checked_add(PREFIX_BYTES).ok_or_else(torn)
}

/// A block's parts, of any type.
pub(super) struct Frame<'a> {
    pub kind: i32,
    headers: Vec<Header<'a>>,
    pub content: &'a [u8],
}

struct Header<'a> {
    key: i32,
    value: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn of(block: &'a [u8]) -> Result<Self> {
        require(block_length(block)? == block.len())?;
        let input = &mut &block[PREFIX_BYTES..];
        require(take_length::<4>(input)? == FORMAT_VERSION as usize)?;
        let kind = take_length::<4>(input)? as i32;
        let header_count = take_length::<4>(input)?;
        let mut headers = Vec::new();
        for _ in 0..header_count {
            let key = take_length::<4>(input)? as i32;
            let value = take_sized::<4>(input)?;
            headers.push(Header { key, value });
        }
        let content = take_sized::<8>(input)?;
        require(take_length::<4>(input)? == 0 && take_length::<8>(input)? == block.len() - 8)?;
        Ok(Self { kind, headers, content })
    }

    pub fn header(&self, wanted: i32) -> Option<&'a [u8]> {
        self.headers.iter().find(|header| header.key == wanted).map(|header| header.value)
    }
}

/// What a block holds.
pub enum Block {
    Rows(RecordBatch),
    /// Record keys.
    Deletes(Vec<String>),
}

/// Decodes the blocks of one log, and parses their schema once.
#[derive(Default)]
pub struct BlockReader {
    decoder: Option<CachedDecoder>,
    /// Says by its name whether a column is wanted.
    columns: Option<Predicate<str>>,
    /// Says by its name whether a column of texts may be given as views of the block.
    pub viewed: Option<Predicate<str>>,
    /// Says by its record key whether a row is wanted.
    pub choose: Option<Predicate<[u8]>>,
}

/// The decoder of the last data block, with the schema that it was made from.
struct CachedDecoder {
    schema: Vec<u8>,
    decoder: RowDecoder,
}

enum RowDecoder {
    Flat(FlatDecoder),
    /// For a schema that has nested columns.
    Library(Box<Decoder>),
}

impl RowDecoder {
    fn new(schema: &[u8], wanted: Option<&Predicate<str>>, viewed: Option<&Predicate<str>>) -> Result<Self> {
        let form_of = |name: &str| match (wanted, viewed) {
            (Some(is_wanted), _) if !is_wanted(name) => Form::Skipped,
            (_, Some(is_viewed)) if is_viewed(name) => Form::Viewed,
            _ => Form::Copied,
        };
        match FlatDecoder::new(schema, form_of) {
            Some(flat) => Ok(Self::Flat(flat)),
            None => Ok(Self::Library(Box::new(new_decoder(schema, wanted)?))),
        }
    }

    fn decode(&mut self, block: &Bytes, datums: Vec<&[u8]>) -> Result<RecordBatch> {
        let decoder = match self {
            Self::Flat(flat) => return flat.decode(block, datums).ok_or_else(torn),
            Self::Library(decoder) => decoder,
        };
        for datum in datums {
            require(decoder.decode(datum).map_err(Error::damaged)? == datum.len())?;
        }
        Ok(decoder.flush().map_err(Error::damaged)?.unwrap_or_else(|| RecordBatch::new_empty(decoder.schema())))
    }
}

type Predicate<T> = Box<dyn Fn(&T) -> bool + Send + Sync>;

impl BlockReader {
    /// A reader of some columns.
    pub fn of(columns: Predicate<str>) -> Self {
        Self { columns: Some(columns), ..Self::default() }
    }

    pub fn decode(&mut self, block: &Bytes) -> Result<Block> {
        let frame = Frame::of(block)?;
        let schema = frame.header(SCHEMA_HEADER);
        let content = &mut { frame.content };
        require(take_length::<4>(content)? == CONTENT_VERSION as usize)?;
        match frame.kind {
            DATA_BLOCK => self.rows(block, schema.ok_or_else(torn)?, content).map(Block::Rows),
            DELETE_BLOCK => deleted_keys(take_sized::<4>(content)?).ok_or_else(torn).map(Block::Deletes),
            other => Err(Error::damaged(format!("a log block has the type {other}, which varved does not write"))),
        }
    }

    fn rows(&mut self, block: &Bytes, schema: &[u8], content: &mut &[u8]) -> Result<RecordBatch> {
        // A decoder that failed holds half a row, so it is kept only after a success.
        let mut cached = match self.decoder.take() {
            Some(cached) if cached.schema == schema => cached,
            _ => CachedDecoder {
                schema: schema.to_vec(),
                decoder: RowDecoder::new(schema, self.columns.as_ref(), self.viewed.as_ref())?,
            },
        };
        let count = take_length::<4>(content)?;
        require((1..=MAX_BLOCK_ROWS).contains(&count))?;
        let mut datums = Vec::with_capacity(count);
        for _ in 0..count {
            let datum = take_sized::<4>(content)?;
            if self.choose.as_ref().is_none_or(|choose| record_key(datum).is_none_or(choose)) {
                datums.push(datum);
            }
        }
        require(content.is_empty())?;
        let rows = cached.decoder.decode(block, datums)?;
        self.decoder = Some(cached);
        Ok(rows)
    }
}

/// A row starts with its commit time, sequence number and record key, each a string that is not null.
fn record_key(mut datum: &[u8]) -> Option<&[u8]> {
    let _commit_time = take_present_string(&mut datum)?;
    let _seqno = take_present_string(&mut datum)?;
    take_present_string(&mut datum)
}

/// Takes a union of null and string off the front of the input. `None` unless it holds a string.
#[inline]
fn take_present_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    if varint::read_long(input)? != 1 {
        return None;
    }
    varint::read_bytes(input)
}

pub(super) fn new_decoder(schema: &[u8], wanted: Option<&Predicate<str>>) -> Result<Decoder> {
    #[derive(serde::Deserialize)]
    struct Field {
        name: String,
    }
    #[derive(serde::Deserialize)]
    struct Record {
        fields: Vec<Field>,
    }
    let columns = serde_json::from_slice::<Record>(schema).map_err(Error::damaged)?.fields;
    let mut store = SchemaStore::new();
    let schema = AvroSchema::new(String::from_utf8(schema.to_vec()).map_err(Error::damaged)?);
    let fingerprint = store.register(schema).map_err(Error::damaged)?;
    let mut builder = ReaderBuilder::new().with_writer_schema_store(store).with_active_fingerprint(fingerprint);
    if let Some(is_wanted) = wanted
        && !columns.iter().all(|column| is_wanted(&column.name))
    {
        builder = builder.with_projection((0..columns.len()).filter(|&at| is_wanted(&columns[at].name)).collect());
    }
    builder
        .with_decoder_mode(DecoderMode::UnframedDatum)
        .with_batch_size(MAX_BLOCK_ROWS)
        .build_decoder()
        .map_err(Error::damaged)
}

fn deleted_keys(mut datum: &[u8]) -> Option<Vec<String>> {
    let input = &mut datum;
    let mut keys = Vec::new();
    while let count @ 1.. = varint::read_long(input)? {
        for _ in 0..count {
            let key = take_present_string(input)?;
            let _partition = take_present_string(input)?;
            keys.push(String::from_utf8(key.to_vec()).ok()?);
            if varint::read_long(input)? != INT_WRAPPER {
                return None;
            }
            let _ordering_value = varint::read_long(input)?;
        }
    }
    input.is_empty().then_some(keys)
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, ArrayRef, Int64Builder, ListBuilder, MapBuilder, StringBuilder, StructArray};
    use arrow::compute::concat_batches;
    use varved_core::schema::{Column, Kind, arrow_schema, conform, conform_array, parse};

    use super::*;
    use crate::hudi::avro;

    /// Three rows of every plain type: its extremes, with a null between them.
    fn plain_columns() -> Vec<(Kind, ArrayRef)> {
        let widest = "9".repeat(38);
        let extremes = [
            (Kind::Boolean, "false", "true"),
            (Kind::Int, "-2147483648", "2147483647"),
            (Kind::Long, "-9223372036854775808", "9223372036854775807"),
            (Kind::Float, "-0.1", "3e38"),
            (Kind::Double, "-1e-300", "0.25"),
            (Kind::String, "", "née"),
            (Kind::Date, "0001-01-01", "9999-12-31"),
            (Kind::TimestampTz, "0001-01-01T00:00:00Z", "2026-12-31T23:59:59.999999Z"),
            (Kind::Decimal(3, 2), "-9.99", "1.28"),
            (Kind::Decimal(38, 0), "-1", &widest),
        ];
        let parsed = |(kind, least, greatest): (Kind, &str, &str)| {
            let values = parse::column(&kind, &[Some(least.into()), None, Some(greatest.into())]).unwrap();
            (kind, values)
        };
        let mut columns = Vec::from(extremes.map(parsed));
        columns.push((Kind::Bytes, conform_array(&columns[5].1, &Kind::Bytes.arrow()).unwrap()));
        columns
    }

    fn rows_of(columns: Vec<(Kind, ArrayRef)>) -> (Vec<Column>, RecordBatch) {
        let described = |(at, (kind, _)): (usize, &(Kind, ArrayRef))| Column::new(format!("c{at}"), kind.clone());
        let schema = Vec::from_iter(columns.iter().enumerate().map(described));
        let arrays = columns.iter().map(|(kind, values)| conform_array(values, &kind.arrow()).unwrap()).collect();
        let rows = RecordBatch::try_new(arrow_schema(&schema), arrays).unwrap();
        (schema, rows)
    }

    /// The library must read what we write, and so must the decoder that a log's reader chooses.
    fn assert_reads_back(schema: &[Column], rows: &RecordBatch) {
        let avro_schema = avro::schema("t", schema);
        let columns = Vec::from_iter(rows.columns().iter().cloned().map(PickedColumn::Whole));
        let blocks = BlockWriter::new(Instant::default(), avro_schema.as_str().into()).data(&columns).unwrap().pieces;
        let library = RowDecoder::Library(Box::new(new_decoder(avro_schema.as_bytes(), None).unwrap()));
        let decoder = Some(CachedDecoder { schema: avro_schema.into(), decoder: library });
        let with_library = BlockReader { decoder, ..BlockReader::default() };
        let with_views = BlockReader { viewed: Some(Box::new(|_| true)), ..BlockReader::default() };
        for mut reader in [BlockReader::default(), with_library, with_views] {
            let read = |block: &Vec<u8>| match reader.decode(&block.clone().into()).unwrap() {
                Block::Rows(read) => conform(&read, &rows.schema()).unwrap(),
                Block::Deletes(_) => panic!("rows were written"),
            };
            assert_eq!(&concat_batches(&rows.schema(), &Vec::from_iter(blocks.iter().map(read))).unwrap(), rows);
        }
    }

    #[test]
    fn plain_columns_read_back_in_one_block_and_in_many() {
        let (schema, rows) = rows_of(plain_columns());
        assert!(FlatDecoder::new(avro::schema("t", &schema).as_bytes(), |_| Form::Copied).is_some());
        assert_reads_back(&schema, &rows);
        assert_reads_back(&schema, &concat_batches(&rows.schema(), vec![&rows; 3001]).unwrap().slice(1, 9000));
    }

    #[test]
    fn nested_columns_read_back() {
        let mut lists = ListBuilder::new(Int64Builder::new());
        lists.extend([Some(vec![]), None, Some(vec![Some(-1), None])]);
        let mut maps = MapBuilder::new(None, StringBuilder::new(), Int64Builder::new());
        maps.append(true).unwrap();
        maps.append(false).unwrap();
        maps.keys().append_value("k");
        maps.values().append_null();
        maps.append(true).unwrap();
        let (fields, inner) = rows_of(plain_columns());
        let (_, members, _) = StructArray::from(inner.clone()).into_parts();
        let structs = StructArray::new(inner.schema().fields().clone(), members, Some(vec![true, true, false].into()));
        assert_eq!(structs.null_count(), 1);
        let (schema, rows) = rows_of(vec![
            (Kind::List(Box::new(Kind::Long)), Arc::new(lists.finish())),
            (Kind::Map(Box::new(Kind::Long)), Arc::new(maps.finish())),
            (Kind::Struct(fields), Arc::new(structs)),
        ]);
        assert_reads_back(&schema, &rows);
        assert_reads_back(&schema, &rows.slice(1, 2));
    }
}
