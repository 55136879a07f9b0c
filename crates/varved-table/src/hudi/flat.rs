//! Decoding the Avro datums of a log block, if no column is nested.
//!
//! The library decodes a row at a time, and finds out anew for each value what to do with it. But a block says where each
//! datum starts. So this keeps a cursor in every datum, and moves all of them over one column in one tight loop.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BinaryViewArray, BooleanArray, NullBufferBuilder, PrimitiveArray,
    RecordBatch, RecordBatchOptions, StringArray, make_view,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    self, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, SchemaRef,
    TimestampMicrosecondType,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;
use varved_core::schema::{Kind, decimal};
use varved_core::varint::{read_bytes, read_long};

use super::datum::{NULL, PRESENT};

pub(super) struct FlatDecoder {
    fields: Vec<Field>,
    /// The wanted columns.
    schema: SchemaRef,
}

struct Field {
    kind: Kind,
    form: Form,
}

/// What becomes of a column's values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Skipped,
    Copied,
    /// Texts are left in the block, and are not checked to be UTF-8. Values of other types are copied.
    Viewed,
}

/// What is left of each datum.
type Cursors<'a, 'block> = &'a mut [&'block [u8]];

impl FlatDecoder {
    /// `None` unless every column of this Avro schema has a plain type, spelled as varved spells it.
    pub fn new(avro_schema: &[u8], form_of: impl Fn(&str) -> Form) -> Option<Self> {
        #[derive(Deserialize)]
        struct Record {
            fields: Vec<Nullable>,
        }
        #[derive(Deserialize)]
        struct Nullable {
            name: String,
            r#type: [Value; 2],
        }
        let mut fields = Vec::new();
        let mut wanted = Vec::new();
        for Nullable { name, r#type: [null, present] } in serde_json::from_slice::<Record>(avro_schema).ok()?.fields {
            let kind = plain_kind(&present).filter(|_| null == "null")?;
            let form = form_of(&name);
            match (form, &kind) {
                (Form::Skipped, _) => {}
                (Form::Viewed, Kind::String) => wanted.push(datatypes::Field::new(name, DataType::BinaryView, true)),
                _ => wanted.push(datatypes::Field::new(name, kind.arrow(), true)),
            }
            fields.push(Field { kind, form });
        }
        Some(Self { fields, schema: Arc::new(datatypes::Schema::new(wanted)) })
    }

    /// `None` if a datum is no row of the schema. The datums must lie in the block.
    pub fn decode(&self, block: &Bytes, mut datums: Vec<&[u8]>) -> Option<RecordBatch> {
        let mut columns = Vec::with_capacity(self.schema.fields().len());
        for Field { kind, form } in &self.fields {
            match (form, kind) {
                (Form::Skipped, Kind::String | Kind::Bytes) => {
                    values(&mut datums, |datum| read_bytes(datum).map(drop))?;
                }
                (Form::Skipped, _) => drop(column(&mut datums, kind)?),
                (Form::Viewed, Kind::String) => columns.push(Arc::new(views(block, &mut datums)?) as ArrayRef),
                _ => columns.push(column(&mut datums, kind)?),
            }
        }
        if datums.iter().any(|rest| !rest.is_empty()) {
            return None;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(datums.len()));
        RecordBatch::try_new_with_options(self.schema.clone(), columns, &options).ok()
    }
}

fn plain_kind(avro_type: &Value) -> Option<Kind> {
    let name = avro_type.as_str().or(avro_type["type"].as_str())?;
    let number = |attribute: &str| u8::try_from(avro_type[attribute].as_u64()?).ok();
    Some(match (name, avro_type["logicalType"].as_str()) {
        ("boolean", None) => Kind::Boolean,
        ("int", None) => Kind::Int,
        ("long", None) => Kind::Long,
        ("float", None) => Kind::Float,
        ("double", None) => Kind::Double,
        ("string", None) => Kind::String,
        ("bytes", None) => Kind::Bytes,
        ("int", Some("date")) => Kind::Date,
        ("long", Some("timestamp-micros")) => Kind::Timestamp,
        ("fixed", Some("decimal")) => {
            let precision = number("precision").filter(|digits| (1..=decimal::MAX_PRECISION).contains(digits))?;
            number("size").filter(|&size| usize::from(size) == decimal::size_in_bytes(precision))?;
            Kind::Decimal(precision, number("scale").filter(|&scale| scale <= precision)?)
        }
        _ => return None,
    })
}

fn column(datums: Cursors<'_, '_>, kind: &Kind) -> Option<ArrayRef> {
    let read_int = |datum: &mut &[u8]| i32::try_from(read_long(datum)?).ok();
    match kind {
        Kind::Boolean => {
            let (values, nulls) = values(datums, |datum| Some(read_fixed(datum)? != [0]))?;
            Some(Arc::new(BooleanArray::new(values.into(), nulls)))
        }
        Kind::Int => numbers::<Int32Type>(datums, kind, read_int),
        Kind::Date => numbers::<Date32Type>(datums, kind, read_int),
        Kind::Long => numbers::<Int64Type>(datums, kind, read_long),
        Kind::Timestamp => numbers::<TimestampMicrosecondType>(datums, kind, read_long),
        Kind::Float => numbers::<Float32Type>(datums, kind, |datum| read_fixed(datum).map(f32::from_le_bytes)),
        Kind::Double => numbers::<Float64Type>(datums, kind, |datum| read_fixed(datum).map(f64::from_le_bytes)),
        Kind::Decimal(precision, _) => {
            let size = decimal::size_in_bytes(*precision);
            numbers::<Decimal128Type>(datums, kind, |datum| decimal::from_bytes(datum.split_off(..size)?))
        }
        Kind::String => Some(Arc::new(StringArray::try_from_binary(bytes(datums)?).ok()?)),
        Kind::Bytes => Some(Arc::new(bytes(datums)?)),
        _ => None,
    }
}

fn read_fixed<const N: usize>(datum: &mut &[u8]) -> Option<[u8; N]> {
    datum.split_off(..N)?.try_into().ok()
}

/// Takes the next value off every datum. A null has the default value.
#[inline]
fn values<'block, T: Default>(
    datums: Cursors<'_, 'block>,
    read: impl Fn(&mut &'block [u8]) -> Option<T>,
) -> Option<(Vec<T>, Option<NullBuffer>)> {
    let mut values = Vec::with_capacity(datums.len());
    let mut nulls = NullBufferBuilder::new(datums.len());
    for datum in datums {
        let mut rest = *datum;
        match *rest.split_off_first()? {
            PRESENT => values.push(read(&mut rest)?),
            NULL => {
                nulls.append_n_non_nulls(values.len() - nulls.len());
                nulls.append_null();
                values.push(T::default());
            }
            _ => return None,
        }
        *datum = rest;
    }
    nulls.append_n_non_nulls(values.len() - nulls.len());
    Some((values, nulls.finish()))
}

fn numbers<T: ArrowPrimitiveType>(
    datums: Cursors<'_, '_>,
    kind: &Kind,
    read: impl Fn(&mut &[u8]) -> Option<T::Native>,
) -> Option<ArrayRef> {
    let (values, nulls) = values(datums, read)?;
    Some(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(kind.arrow())))
}

fn views(block: &Bytes, datums: Cursors<'_, '_>) -> Option<BinaryViewArray> {
    let read_view = |datum: &mut &[u8]| {
        let value = read_bytes(datum)?;
        let offset = u32::try_from(value.as_ptr().addr() - block.as_ptr().addr()).ok()?;
        Some(make_view(value, 0, offset))
    };
    let (views, nulls) = values(datums, read_view)?;
    BinaryViewArray::try_new(views.into(), vec![block.clone().into()], nulls).ok()
}

fn bytes(datums: Cursors<'_, '_>) -> Option<BinaryArray> {
    let (values, nulls) = values(datums, read_bytes)?;
    let joined = values.concat();
    i32::try_from(joined.len()).ok()?;
    let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| value.len()));
    BinaryArray::try_new(offsets, joined.into(), nulls).ok()
}
