//! Values from text: the inverse of [`super::text`]. A value is exact, or refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, ListArray, MapArray, PrimitiveArray, StringArray, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, Date32Type, Decimal128Type, Field, Float32Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::value::RawValue;

use super::{Kind, calendar, decimal, fields};

/// The index of the first text that is not of its column's type.
pub type Misfit = usize;
type Cell = Option<String>;

/// Parses texts into an array of this type. A missing text is a null.
pub fn column(kind: &Kind, texts: &[Cell]) -> Result<ArrayRef, Misfit> {
    Ok(match kind {
        Kind::Boolean => Arc::new(BooleanArray::from(parse_each(texts, boolean)?)),
        Kind::Int => primitive::<Int32Type>(kind, texts, |text| decimal::parse(text, 0)?.try_into().ok())?,
        Kind::Long => primitive::<Int64Type>(kind, texts, |text| decimal::parse(text, 0)?.try_into().ok())?,
        Kind::Float => primitive::<Float32Type>(kind, texts, float)?,
        Kind::Double => primitive::<Float64Type>(kind, texts, float)?,
        Kind::String => Arc::new(StringArray::from_iter(texts)),
        Kind::Bytes => Arc::new(BinaryArray::from_iter(parse_each(texts, |text| BASE64.decode(text).ok())?)),
        Kind::Date => primitive::<Date32Type>(kind, texts, calendar::parse_date)?,
        Kind::Time => primitive::<Int64Type>(kind, texts, |text| micros(calendar::parse_time_ns(text)?.into()))?,
        Kind::Timestamp | Kind::TimestampTz => {
            primitive::<TimestampMicrosecondType>(kind, texts, |text| micros(calendar::parse_timestamp_ns(text)?))?
        }
        Kind::Decimal(precision, scale) => primitive::<Decimal128Type>(kind, texts, |text| {
            decimal::parse(text, (*scale).into()).filter(|&value| decimal::fits(value, *precision))
        })?,
        Kind::List(item) => {
            let lists = parse_each(texts, |text| serde_json::from_str::<Vec<&RawValue>>(text).ok())?;
            let (ends, items) = flattened(item, &lists)?;
            Arc::new(ListArray::new(item.element_field(), ends, items, Some(nulls(texts))))
        }
        Kind::Map(value) => {
            let maps = parse_each(texts, object)?;
            let keys =
                StringArray::from_iter_values(maps.iter().flatten().flat_map(BTreeMap::keys).collect::<Vec<_>>());
            let lists: Vec<_> = maps.into_iter().map(|map| Some(map?.into_values().collect())).collect();
            let (ends, values) = flattened(value, &lists)?;
            let entries = StructArray::new(value.entry_fields(), vec![Arc::new(keys), values], None);
            let entry = Field::new_struct("key_value", value.entry_fields(), false);
            Arc::new(MapArray::new(Arc::new(entry), ends, entries, Some(nulls(texts)), false))
        }
        Kind::Struct(columns) => {
            let is_known = |name: &String| columns.iter().any(|column| column.name == *name);
            let objects = parse_each(texts, |text| object(text).filter(|members| members.keys().all(is_known)))?;
            let members = columns.iter().map(|member| {
                let texts = objects.iter().map(|object| from_json(object.as_ref()?.get(&member.name)?));
                column(&member.kind, &texts.collect::<Vec<_>>())
            });
            let members = members.collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new(fields(columns), members, Some(nulls(texts))).map_err(|_| 0usize)?)
        }
    })
}

/// A JSON string's content, or any other value as it is written, so that no number passes through a float.
pub fn from_json(value: &RawValue) -> Cell {
    serde_json::from_str(value.get()).unwrap_or_else(|_| Some(value.get().into()))
}

/// `None` if the time is finer than a microsecond, or out of range.
fn micros(nanos: i128) -> Option<i64> {
    if nanos % 1000 != 0 {
        return None;
    }
    i64::try_from(nanos / 1000).ok()
}

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// Parses a float. A number that overflows the type is refused, where the standard library would give infinity.
fn float<F: std::str::FromStr + Copy + Into<f64>>(text: &str) -> Option<F> {
    text.parse().ok().filter(|&value: &F| value.into().is_finite() || !text.contains(|c: char| c.is_ascii_digit()))
}

fn object(text: &str) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str(text).ok()
}

fn nulls(texts: &[Cell]) -> NullBuffer {
    texts.iter().map(Option::is_some).collect()
}

fn parse_each<'a, T>(texts: &'a [Cell], parse: impl Fn(&'a str) -> Option<T>) -> Result<Vec<Option<T>>, Misfit> {
    texts.iter().enumerate().map(|(row, text)| text.as_deref().map(|text| parse(text).ok_or(row)).transpose()).collect()
}

fn primitive<T: ArrowPrimitiveType>(
    kind: &Kind,
    texts: &[Cell],
    parse: impl Fn(&str) -> Option<T::Native>,
) -> Result<ArrayRef, Misfit> {
    Ok(Arc::new(PrimitiveArray::<T>::from_iter(parse_each(texts, parse)?).with_data_type(kind.arrow())))
}

/// Parses the items of all lists into one array, and returns it after the offsets at which the lists end.
fn flattened(item: &Kind, lists: &[Option<Vec<&RawValue>>]) -> Result<(OffsetBuffer<i32>, ArrayRef), Misfit> {
    let ends = OffsetBuffer::<i32>::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
    let texts: Vec<Cell> = lists.iter().flatten().flatten().map(|value| from_json(value)).collect();
    let items = column(item, &texts).map_err(|misfit| ends.partition_point(|&end| end as usize <= misfit) - 1)?;
    Ok((ends, items))
}
