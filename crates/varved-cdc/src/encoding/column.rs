//! A column under construction. Unlike Arrow's builders it can be cut back, so a bad record spoils nothing.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, ListArray, MapArray, PrimitiveArray, StringArray, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use varved_core::schema::Kind;
use varved_core::{Error, Result};

use super::{DecodeError, Decoded};

pub(crate) struct ColumnBuilder {
    valid: Vec<bool>,
    pub values: Values,
    /// Whether the column holds text, which `values` does not tell from bytes.
    pub is_text: bool,
    /// The scale of its decimals.
    pub scale: u8,
    /// The timestamps that are finer than the microseconds in `values`, in the order of their rows.
    pub sub_micros: Vec<SubMicro>,
}

/// The nanoseconds by which one row's timestamp lies past a whole microsecond.
pub(crate) struct SubMicro {
    pub row: usize,
    pub nanos: u16,
}

/// A column's values in Arrow's layout. `ends` starts with 0, so row `n` spans `ends[n]..ends[n + 1]`.
pub(crate) enum Values {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Bytes {
        ends: Vec<i32>,
        data: Vec<u8>,
    },
    /// A map is a list of structs of a key and a value.
    List {
        ends: Vec<i32>,
        items: Box<ColumnBuilder>,
    },
    Struct(Vec<ColumnBuilder>),
}

/// A plain value, in the form that its column stores.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cell<'a> {
    Boolean(bool),
    Int(i64),
    Float(f64),
    Decimal(i128),
    Bytes(&'a [u8]),
}

impl Cell<'_> {
    /// Whether the value is what PostgreSQL's connector makes up for a column of a deleted row.
    pub fn is_zero(self) -> bool {
        matches!(self, Self::Int(0) | Self::Decimal(0) | Self::Float(0.0) | Self::Bytes([]) | Self::Boolean(false))
    }
}

impl ColumnBuilder {
    pub fn new(kind: &Kind, rows: usize) -> Self {
        let ends = || {
            let mut ends = Vec::with_capacity(rows + 1);
            ends.push(0);
            ends
        };
        let values = match kind {
            Kind::Boolean => Values::Boolean(Vec::with_capacity(rows)),
            Kind::Int | Kind::Date => Values::Int(Vec::with_capacity(rows)),
            Kind::Long | Kind::Time | Kind::Timestamp | Kind::TimestampTz => Values::Long(Vec::with_capacity(rows)),
            Kind::Float => Values::Float(Vec::with_capacity(rows)),
            Kind::Double => Values::Double(Vec::with_capacity(rows)),
            Kind::Decimal(..) => Values::Decimal(Vec::with_capacity(rows)),
            Kind::String | Kind::Bytes => Values::Bytes { ends: ends(), data: Vec::with_capacity(rows * 8) },
            Kind::List(item) => Values::List { ends: ends(), items: Box::new(Self::new(item, 0)) },
            Kind::Map(value) => {
                let entry = Values::Struct(vec![Self::new(&Kind::String, 0), Self::new(value, 0)]);
                Values::List { ends: ends(), items: Box::new(Self::with_values(entry, 0)) }
            }
            Kind::Struct(fields) => Values::Struct(fields.iter().map(|field| Self::new(&field.kind, rows)).collect()),
        };
        let scale = if let Kind::Decimal(_, scale) = kind { *scale } else { 0 };
        Self { is_text: *kind == Kind::String, scale, ..Self::with_values(values, rows) }
    }

    fn with_values(values: Values, rows: usize) -> Self {
        Self { valid: Vec::with_capacity(rows), values, is_text: false, scale: 0, sub_micros: Vec::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.valid.len()
    }

    #[inline]
    pub fn is_valid(&self, row: usize) -> bool {
        self.valid.get(row) == Some(&true)
    }

    #[inline(always)]
    pub fn push(&mut self, cell: Cell<'_>) -> Decoded<()> {
        match (&mut self.values, cell) {
            (Values::Boolean(values), Cell::Boolean(value)) => values.push(value),
            (Values::Int(values), Cell::Int(value)) => {
                values.push(value.try_into().map_err(|_| DecodeError::new("it does not fit 32 bits"))?)
            }
            (Values::Long(values), Cell::Int(value)) => values.push(value),
            (Values::Float(values), Cell::Float(value)) => values.push(value as f32),
            (Values::Double(values), Cell::Float(value)) => values.push(value),
            (Values::Decimal(values), Cell::Decimal(value)) => values.push(value),
            (Values::Bytes { ends, data }, Cell::Bytes(bytes)) => {
                let end = i32::try_from(data.len() + bytes.len()).map_err(|_| DecodeError::new("it is too large"))?;
                data.extend_from_slice(bytes);
                ends.push(end);
            }
            _ => return Err(DecodeError::new("it has another type in the key than in the row")),
        }
        self.valid.push(true);
        Ok(())
    }

    /// Ends a list or a struct whose members have been pushed. Fields that did not come are null.
    pub fn close(&mut self, is_valid: bool) {
        self.valid.push(is_valid);
        match &mut self.values {
            Values::List { ends, items } => ends.push(items.len() as i32),
            Values::Struct(fields) => fields.iter_mut().for_each(|field| field.pad(self.valid.len())),
            _ => {}
        }
    }

    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::Int(values) => values.push(0),
            Values::Long(values) => values.push(0),
            Values::Float(values) => values.push(0.0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Bytes { ends, data } => ends.push(data.len() as i32),
            Values::List { .. } | Values::Struct(_) => {}
        }
        self.close(false);
    }

    /// Adds nulls until the column has this many rows.
    #[inline]
    pub fn pad(&mut self, rows: usize) {
        while self.len() < rows {
            self.push_null();
        }
    }

    pub fn truncate(&mut self, rows: usize) {
        self.valid.truncate(rows);
        while self.sub_micros.pop_if(|last| last.row >= rows).is_some() {}
        let last_end = |ends: &mut Vec<i32>| {
            ends.truncate(rows + 1);
            ends.last().map_or(0, |&end| end as usize)
        };
        match &mut self.values {
            Values::Boolean(values) => values.truncate(rows),
            Values::Int(values) => values.truncate(rows),
            Values::Long(values) => values.truncate(rows),
            Values::Float(values) => values.truncate(rows),
            Values::Double(values) => values.truncate(rows),
            Values::Decimal(values) => values.truncate(rows),
            Values::Bytes { ends, data } => data.truncate(last_end(ends)),
            Values::List { ends, items } => items.truncate(last_end(ends)),
            Values::Struct(fields) => fields.iter_mut().for_each(|field| field.truncate(rows)),
        }
    }

    /// `None` for a null, and for a nested value.
    #[inline]
    pub fn cell(&self, row: usize) -> Option<Cell<'_>> {
        if !self.is_valid(row) {
            return None;
        }
        Some(match &self.values {
            Values::Boolean(values) => Cell::Boolean(values[row]),
            Values::Int(values) => Cell::Int(values[row].into()),
            Values::Long(values) => Cell::Int(values[row]),
            Values::Float(values) => Cell::Float(values[row].into()),
            Values::Double(values) => Cell::Float(values[row]),
            Values::Decimal(values) => Cell::Decimal(values[row]),
            Values::Bytes { ends, data } => Cell::Bytes(&data[ends[row] as usize..ends[row + 1] as usize]),
            Values::List { .. } | Values::Struct(_) => return None,
        })
    }

    /// `data_type` is the Arrow type of the kind that the builder was made for.
    pub fn finish(self, data_type: &DataType) -> Result<ArrayRef> {
        fn primitive<T: ArrowPrimitiveType>(
            values: Vec<T::Native>,
            nulls: Option<NullBuffer>,
            data_type: &DataType,
        ) -> Result<ArrayRef> {
            Ok(Arc::new(PrimitiveArray::<T>::try_new(trimmed(values).into(), nulls)?.with_data_type(data_type.clone())))
        }
        let nulls = self.valid.contains(&false).then(|| NullBuffer::from(self.valid));
        let offsets = |ends: Vec<i32>| OffsetBuffer::new(trimmed(ends).into());
        Ok(match (self.values, data_type) {
            (Values::Boolean(values), _) => Arc::new(BooleanArray::new(values.into(), nulls)),
            (Values::Int(values), DataType::Date32) => primitive::<Date32Type>(values, nulls, data_type)?,
            (Values::Int(values), _) => primitive::<Int32Type>(values, nulls, data_type)?,
            (Values::Long(values), DataType::Int64) => primitive::<Int64Type>(values, nulls, data_type)?,
            (Values::Long(values), _) => primitive::<TimestampMicrosecondType>(values, nulls, data_type)?,
            (Values::Float(values), _) => primitive::<Float32Type>(values, nulls, data_type)?,
            (Values::Double(values), _) => primitive::<Float64Type>(values, nulls, data_type)?,
            (Values::Decimal(values), _) => primitive::<Decimal128Type>(values, nulls, data_type)?,
            (Values::Bytes { ends, data }, DataType::Utf8) => {
                Arc::new(StringArray::try_new(offsets(ends), trimmed(data).into(), nulls)?)
            }
            (Values::Bytes { ends, data }, _) => {
                Arc::new(BinaryArray::try_new(offsets(ends), trimmed(data).into(), nulls)?)
            }
            (Values::List { ends, items }, DataType::List(item)) => {
                Arc::new(ListArray::try_new(item.clone(), offsets(ends), items.finish(item.data_type())?, nulls)?)
            }
            (Values::List { ends, items }, DataType::Map(entry, _)) => {
                let entries = StructArray::from(items.finish(entry.data_type())?.to_data());
                Arc::new(MapArray::try_new(entry.clone(), offsets(ends), entries, nulls, false)?)
            }
            (Values::Struct(builders), DataType::Struct(fields)) => {
                let columns =
                    builders.into_iter().zip(fields).map(|(builder, field)| builder.finish(field.data_type()));
                Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, nulls)?)
            }
            _ => return Err(Error::internal(format!("a column was built for another type than {data_type}"))),
        })
    }
}

/// Drops spare capacity beyond an eighth, because the memory budget counts only lengths.
fn trimmed<T: Clone>(values: Vec<T>) -> Vec<T> {
    if values.capacity() > values.len() + values.len() / 8 { values.to_vec() } else { values }
}
