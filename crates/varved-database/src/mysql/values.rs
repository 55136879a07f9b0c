//! Reading the values of MySQL's binary protocol.

use mysql_async::Value as Sent;
use varved_core::schema::calendar::{DAY_US, days_from_date};

use crate::value::Value;
use crate::{SourceColumn, SourceType};

/// A geometry's WKB follows its SRID, and a point's coordinates follow the WKB's byte order and type.
const SRID_BYTES: usize = 4;
const WKB_HEADER_BYTES: usize = 5;

/// `None` if the value is not of the column's type.
pub(super) fn read<'a>(sent: &'a Sent, column: &SourceColumn) -> Option<Value<'a>> {
    Some(match (sent, column.of.as_ref()?) {
        (Sent::NULL, _) => Value::Null,
        (Sent::Int(number), _) => Value::Int(*number),
        (Sent::UInt(number), _) => Value::Int(number.cast_signed()),
        (Sent::Float(number), _) => Value::Float(*number),
        (Sent::Double(number), _) => Value::Double(*number),
        (&Sent::Date(year, month, day, hour, minute, second, micros), of) => {
            let Some(days) = days_from_date(year.into(), month.into(), day.into()) else {
                // Debezium sends a zero date as null, or as the epoch where the column has no nulls.
                return Some(if column.is_required { Value::Int(0) } else { Value::Null });
            };
            Value::Int(if *of == SourceType::Date {
                days
            } else {
                days * DAY_US + time_us(hour, minute, second, micros)
            })
        }
        (&Sent::Time(is_negative, days, hour, minute, second, micros), _) => {
            let length_us = i64::from(days) * DAY_US + time_us(hour, minute, second, micros);
            Value::Int(if is_negative { -length_us } else { length_us })
        }
        (Sent::Bytes(bytes), SourceType::Bytes) => Value::Bytes(bytes.into()),
        (Sent::Bytes(bytes), SourceType::Bits { .. }) => Value::Bytes(bytes.iter().rev().copied().collect()),
        (Sent::Bytes(bytes), SourceType::Point | SourceType::Geometry) => geometry(bytes)?,
        (Sent::Bytes(bytes), SourceType::Array(_)) => {
            Value::List(bytes.as_chunks().0.iter().map(|number| Value::Float(f32::from_le_bytes(*number))).collect())
        }
        (Sent::Bytes(bytes), _) => Value::Text(std::str::from_utf8(bytes).ok()?.into()),
    })
}

fn time_us(hour: u8, minute: u8, second: u8, micros: u32) -> i64 {
    ((i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second)) * 1_000_000 + i64::from(micros)
}

fn geometry(bytes: &[u8]) -> Option<Value<'_>> {
    let (srid, wkb) = bytes.split_first_chunk::<SRID_BYTES>()?;
    let srid = Some(i32::from_le_bytes(*srid)).filter(|&srid| srid != 0);
    let coordinates = wkb.get(WKB_HEADER_BYTES..)?.as_chunks().0;
    let coordinate =
        |place: usize| coordinates.get(place).map_or(Value::Null, |number| Value::Double(f64::from_le_bytes(*number)));
    Some(Value::named([
        // Only a point's encoding has these two.
        ("x", coordinate(0)),
        ("y", coordinate(1)),
        ("wkb", Value::Bytes(wkb.into())),
        ("srid", srid.map_or(Value::Null, |srid| Value::Int(srid.into()))),
    ]))
}
