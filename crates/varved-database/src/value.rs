//! The types and values of both databases, in common terms.

use std::borrow::Cow;

/// A column's type, as far as it decides what Debezium sends. `digits` are those of a second's fraction.
#[derive(Debug, Clone, PartialEq)]
pub enum SourceType {
    Boolean,
    Int,
    /// MySQL's `tinyint(1)`, which is a boolean if Debezium saw it declared as one.
    Flag,
    Long,
    UnsignedLong,
    Float,
    /// MySQL's `float`, of which a snapshot reads only six digits.
    RoughFloat,
    Double,
    /// `None` for a `numeric` whose values each have their own scale.
    Decimal(Option<DecimalSize>),
    Text,
    /// MySQL's `json`, which a snapshot and the binlog spell differently.
    Json,
    Uuid,
    Bytes,
    Date,
    Time {
        digits: u8,
    },
    TimeTz,
    Timestamp {
        digits: u8,
    },
    TimestampTz {
        digits: u8,
    },
    Interval,
    /// `is_padded` says whether the bytes always have room for all the bits.
    Bits {
        length: u32,
        is_padded: bool,
    },
    Hstore,
    Point,
    Circle,
    Line,
    Geometry,
    SparseVector,
    Array(Box<SourceType>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DecimalSize {
    /// `None` for PostgreSQL's `money`.
    pub precision: Option<u32>,
    pub scale: i32,
}

/// One value, as a database gave it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Boolean(bool),
    /// Also days or microseconds since 1970, and microseconds since midnight. The ends of the range are infinite.
    Int(i64),
    Float(f32),
    Double(f64),
    /// Also a decimal's digits.
    Text(Cow<'a, str>),
    /// Also bits, as a little-endian number.
    Bytes(Cow<'a, [u8]>),
    Interval {
        months: i32,
        days: i32,
        micros: i64,
    },
    List(Vec<Value<'a>>),
    /// A struct's fields, or a map's entries.
    Named(Vec<(Cow<'a, str>, Value<'a>)>),
}

/// The kinds of shape in the well-known binary format.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Point = 1,
    LineString = 2,
    Polygon = 3,
}

impl<'a> Value<'a> {
    pub fn named<const N: usize>(fields: [(&'static str, Self); N]) -> Self {
        Self::Named(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// A shape in little-endian WKB. `coordinates` are the x and the y of each point in turn.
    pub fn well_known_binary(shape: Shape, coordinates: &[f64]) -> Self {
        let points = coordinates.len() as u32 / 2;
        let header: &[u32] = match shape {
            Shape::Point => &[shape as u32],
            Shape::LineString => &[shape as u32, points],
            Shape::Polygon => &[shape as u32, 1, points],
        };
        let mut bytes = vec![1];
        bytes.extend(header.iter().flat_map(|number| number.to_le_bytes()));
        bytes.extend(coordinates.iter().flat_map(|coordinate| coordinate.to_le_bytes()));
        Self::Bytes(bytes.into())
    }
}
