//! Converts Arrow arrays from other programs to varved's column types, without changing any value.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};

use super::decimal::MAX_PRECISION;
use super::{Column, Kind, conform_array, fields, stored_name};
use crate::{Error, Result};

fn cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() }).map_err(Error::input)
}

/// The column type that values of a foreign type are stored as.
pub fn kind_of(foreign: &DataType) -> Result<Kind> {
    adopt(&new_null_array(foreign, 0)).map(|(kind, _)| kind)
}

/// Whether lists, maps and structs nest more than `levels` deep. The search itself goes no deeper than that.
pub fn is_deeper_than(foreign: &DataType, levels: usize) -> bool {
    use DataType::*;
    let members: &[FieldRef] = match foreign {
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => {
            std::slice::from_ref(item)
        }
        Struct(members) => members,
        Map(entries, _) => return is_deeper_than(entries.data_type(), levels),
        _ => return false,
    };
    levels == 0 || members.iter().any(|member| is_deeper_than(member.data_type(), levels - 1))
}

/// Converts an array to the column type that holds its values, and returns that type too.
pub fn adopt(array: &ArrayRef) -> Result<(Kind, ArrayRef)> {
    use DataType::*;
    let kind = match array.data_type() {
        Null => return Ok((Kind::String, new_null_array(&Utf8, array.len()))),
        Dictionary(_, values) => return adopt(&cast(array, values)?),
        List(_) | Map(..) | Struct(_) => return adopt_nested(array),
        LargeList(item) | FixedSizeList(item, _) | ListView(item) => {
            return adopt_nested(&cast(array, &List(item.clone()))?);
        }
        Time32(_) | Time64(_) => {
            return Ok((Kind::Time, cast(&cast_exactly(array, &Time64(TimeUnit::Microsecond))?, &Int64)?));
        }
        Timestamp(unit, zone) => {
            let kind = if zone.is_some() { Kind::TimestampTz } else { Kind::Timestamp };
            let convert = if *unit == TimeUnit::Microsecond { conform_array } else { cast_exactly };
            return Ok((kind.clone(), convert(array, &kind.arrow())?));
        }
        Boolean => Kind::Boolean,
        Int8 | Int16 | Int32 | UInt8 | UInt16 => Kind::Int,
        Int64 | UInt32 => Kind::Long,
        UInt64 => Kind::Decimal(20, 0),
        Float16 | Float32 => Kind::Float,
        Float64 => Kind::Double,
        Utf8 | LargeUtf8 | Utf8View => Kind::String,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Kind::Bytes,
        Date32 | Date64 => Kind::Date,
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) | Decimal256(digits, scale)
            if (0..=MAX_PRECISION as i8).contains(scale) =>
        {
            Kind::Decimal(MAX_PRECISION.min(*digits), *scale as u8)
        }
        other => return Err(Error::input(format!("a table cannot hold its type, {other}"))),
    };
    Ok((kind.clone(), cast(array, &kind.arrow())?))
}

/// Casts times to another unit, and fails if that would round any.
fn cast_exactly(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let converted = cast(array, to)?;
    if cast(&converted, array.data_type())?.to_data() != array.to_data() {
        return Err(Error::input("it has times finer than a microsecond; round them first"));
    }
    Ok(converted)
}

fn adopt_nested(array: &ArrayRef) -> Result<(Kind, ArrayRef)> {
    let nulls = array.nulls().cloned();
    if let Some(list) = array.as_list_opt::<i32>() {
        let (item, items) = adopt(list.values())?;
        let list = ListArray::try_new(item.element_field(), list.offsets().clone(), items, nulls)?;
        return Ok((Kind::List(Box::new(item)), Arc::new(list)));
    }
    if let Some(map) = array.as_map_opt() {
        let (value, values) = adopt(map.values())?;
        let entries =
            StructArray::try_new(value.entry_fields(), vec![cast(map.keys(), &DataType::Utf8)?, values], None)?;
        let entry = Arc::new(Field::new_struct("key_value", value.entry_fields(), false));
        return Ok((
            Kind::Map(Box::new(value)),
            Arc::new(MapArray::try_new(entry, map.offsets().clone(), entries, nulls, false)?),
        ));
    }
    let mut columns = Vec::new();
    let mut arrays = Vec::new();
    for (field, member) in array.as_struct().fields().iter().zip(array.as_struct().columns()) {
        let (kind, member) = adopt(member)?;
        columns.push(Column::new(stored_name(field.name()), kind));
        arrays.push(member);
    }
    let members = StructArray::try_new(fields(&columns), arrays, nulls).map_err(Error::input)?;
    Ok((Kind::Struct(columns), Arc::new(members)))
}
