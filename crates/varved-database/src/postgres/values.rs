//! Reading values in PostgreSQL's binary format, in which every number is big-endian.

use std::borrow::Cow;

use num_bigint::BigUint;
use varved_core::schema::calendar::DAY_US;

use crate::value::{Shape, Value};

/// PostgreSQL counts from the year 2000.
const EPOCH_DAYS: i64 = 10_957;
/// The flag in an extended WKB's type that says that an SRID follows.
const HAS_SRID: u32 = 0x2000_0000;

/// How the bytes of a value are laid out.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Layout {
    Boolean,
    Integer,
    Oid,
    Float,
    Double,
    Text,
    Jsonb,
    Bytes,
    Date,
    TimeTz,
    Timestamp,
    Interval,
    Bits,
    Hstore,
    Point,
    Circle,
    Line,
    Box,
    Segment,
    Path,
    Polygon,
    Ewkb,
    /// pgvector's types, which come as text, since Debezium reads them from that.
    DoubleVector,
    FloatVector,
    SparseVector,
    Array(Box<Layout>),
}

impl Layout {
    /// `None` if the bytes do not have this layout.
    #[inline]
    pub fn read<'a>(&self, mut bytes: &'a [u8]) -> Option<Value<'a>> {
        let input = &mut bytes;
        Some(match self {
            Self::Boolean => Value::Boolean(take::<1>(input)? != [0]),
            Self::Integer => Value::Int(match input.len() {
                2 => i16::from_be_bytes(take(input)?).into(),
                4 => int(input)?.into(),
                _ => long(input)?,
            }),
            Self::Oid => Value::Int(int(input)?.cast_unsigned().into()),
            Self::Float => Value::Float(f32::from_be_bytes(take(input)?)),
            Self::Double => Value::Double(f64::from_be_bytes(take(input)?)),
            Self::Text => Value::Text(text(input)?),
            // The first byte is the format's version.
            Self::Jsonb => Value::Text(text(input.get(1..)?)?),
            Self::Bytes => Value::Bytes((*input).into()),
            Self::Date => Value::Int(match int(input)? {
                i32::MAX => i64::MAX,
                i32::MIN => i64::MIN,
                days => i64::from(days) + EPOCH_DAYS,
            }),
            Self::TimeTz => {
                let micros = long(input)?;
                let seconds_west = i64::from(int(input)?);
                Value::Int(if seconds_west == 0 {
                    micros
                } else {
                    (micros + seconds_west * 1_000_000).rem_euclid(DAY_US)
                })
            }
            Self::Timestamp => Value::Int(match long(input)? {
                i64::MIN => i64::MIN,
                micros => micros.saturating_add(EPOCH_DAYS * DAY_US),
            }),
            Self::Interval => Value::Interval { micros: long(input)?, days: int(input)?, months: int(input)? },
            Self::Bits => {
                // The bits start at the top of the first byte.
                let length = usize::try_from(int(input)?).ok()?;
                let number = BigUint::from_bytes_be(input) >> (8 * input.len()).checked_sub(length)?;
                Value::Bytes(number.to_bytes_le().into())
            }
            Self::Hstore => hstore(input)?,
            Self::Array(item) => array(input, item)?,
            Self::DoubleVector => vector(input, |number| number.parse().ok().map(Value::Double))?,
            Self::FloatVector => vector(input, |number| number.parse().ok().map(Value::Float))?,
            Self::SparseVector => sparse_vector(input)?,
            Self::Ewkb => extended_wkb(input)?,
            shape => shape.read_shape(input)?,
        })
    }

    /// Reads one of the geometric types, which are lists of coordinates.
    fn read_shape(&self, mut input: &[u8]) -> Option<Value<'static>> {
        let is_closed = *self == Self::Path && take::<1>(&mut input)? != [0];
        if matches!(self, Self::Path | Self::Polygon) {
            int(&mut input)?;
        }
        let mut numbers = Vec::from_iter(input.as_chunks().0.iter().map(|bytes| f64::from_be_bytes(*bytes)));
        let label = |text: &'static str| Value::Text(text.into());
        let geometry = |wkb, extensions| Value::named([("wkb", wkb), ("extensions", extensions)]);
        Some(match (self, numbers.as_slice()) {
            (Self::Point, &[x, y]) => point(x, y),
            (Self::Circle, &[x, y, radius]) => {
                Value::named([("center", point(x, y)), ("radius", Value::Double(radius))])
            }
            (Self::Line, &[a, b, c]) => {
                Value::named([("a", Value::Double(a)), ("b", Value::Double(b)), ("c", Value::Double(c))])
            }
            (Self::Box, &[x1, y1, x2, y2]) => {
                let ring = [x1, y1, x1, y2, x2, y2, x2, y1, x1, y1];
                geometry(Value::well_known_binary(Shape::Polygon, &ring), Value::named([("type", label("box"))]))
            }
            (Self::Segment, ends) => {
                geometry(Value::well_known_binary(Shape::LineString, ends), Value::named([("type", label("lseg"))]))
            }
            (Self::Path, points) => {
                let closed = label(if is_closed { "true" } else { "false" });
                let extensions = Value::named([("type", label("path")), ("closed", closed)]);
                geometry(Value::well_known_binary(Shape::LineString, points), extensions)
            }
            (Self::Polygon, &[x, y, ..]) => {
                if !numbers.ends_with(&[x, y]) {
                    numbers.extend([x, y]);
                }
                geometry(Value::well_known_binary(Shape::Polygon, &numbers), Value::named([("type", label("polygon"))]))
            }
            _ => return None,
        })
    }
}

fn point(x: f64, y: f64) -> Value<'static> {
    let wkb = Value::well_known_binary(Shape::Point, &[x, y]);
    Value::named([("x", Value::Double(x)), ("y", Value::Double(y)), ("wkb", wkb)])
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn int(input: &mut &[u8]) -> Option<i32> {
    take(input).map(i32::from_be_bytes)
}

fn long(input: &mut &[u8]) -> Option<i64> {
    take(input).map(i64::from_be_bytes)
}

fn text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    std::str::from_utf8(bytes).ok().map(Cow::from)
}

/// Takes a value that follows its length. A length of -1 stands for null.
fn member<'a>(input: &mut &'a [u8], layout: &Layout) -> Option<Value<'a>> {
    match usize::try_from(int(input)?) {
        Ok(length) => layout.read(input.split_off(..length)?),
        Err(_) => Some(Value::Null),
    }
}

fn array<'a>(mut input: &'a [u8], item: &Layout) -> Option<Value<'a>> {
    let dimensions = int(&mut input)?;
    // Next come a flag for nulls, and the items' type.
    take::<8>(&mut input)?;
    match dimensions {
        0 => Some(Value::List(Vec::new())),
        1 => {
            let length = int(&mut input)?;
            let _lower_bound = int(&mut input)?;
            (0..length).map(|_| member(&mut input, item)).collect::<Option<_>>().map(Value::List)
        }
        // Debezium cannot send an array of arrays.
        _ => Some(Value::Null),
    }
}

fn hstore(mut input: &[u8]) -> Option<Value<'_>> {
    let count = int(&mut input)?;
    let entry = |_| match member(&mut input, &Layout::Text)? {
        Value::Text(key) => Some((key, member(&mut input, &Layout::Text)?)),
        _ => None,
    };
    (0..count).map(entry).collect::<Option<_>>().map(Value::Named)
}

/// Reads `[1,2.5]`.
fn vector(input: &[u8], parse: impl Fn(&str) -> Option<Value<'static>>) -> Option<Value<'static>> {
    text(input)?.trim_matches(['[', ']']).split(',').map(parse).collect::<Option<_>>().map(Value::List)
}

/// Reads `{1:2.5,3:1}/5`.
fn sparse_vector(input: &[u8]) -> Option<Value<'static>> {
    let text = text(input)?;
    let (entries, dimensions) = text.split_once('/')?;
    let entry = |entry: &str| {
        let (index, number) = entry.split_once(':')?;
        Some(Value::named([("key", Value::Int(index.parse().ok()?)), ("value", Value::Double(number.parse().ok()?))]))
    };
    let entries = entries.trim_matches(['{', '}']).split_terminator(',').map(entry).collect::<Option<_>>()?;
    Some(Value::named([("dimensions", Value::Int(dimensions.parse().ok()?)), ("vector", Value::List(entries))]))
}

/// PostGIS's values are sent as they are, with the SRID beside them. Their first byte gives their own byte order.
fn extended_wkb(bytes: &[u8]) -> Option<Value<'_>> {
    let mut input = bytes;
    let number = if take::<1>(&mut input)? == [0] { u32::from_be_bytes } else { u32::from_le_bytes };
    let has_srid = number(take(&mut input)?) & HAS_SRID != 0;
    let srid = if has_srid { Value::Int(number(take(&mut input)?).into()) } else { Value::Null };
    Some(Value::named([("wkb", Value::Bytes(bytes.into())), ("srid", srid)]))
}
