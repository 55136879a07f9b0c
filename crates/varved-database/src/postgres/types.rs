//! How each of PostgreSQL's types is selected and read.

use super::values::Layout;
use crate::value::{DecimalSize, SourceType};

/// A column's type, or that of an array's items, with any domain taken off.
pub(super) struct BaseType<'a> {
    pub name: &'a str,
    /// PostgreSQL's `typmod`, or -1 for none.
    pub modifier: i32,
    pub is_array: bool,
    pub is_enum: bool,
}

pub(super) struct Reading {
    pub of: SourceType,
    pub layout: Layout,
    cast: Cast,
}

/// What the server does to a value before it sends it.
#[derive(Clone, Copy)]
enum Cast {
    None,
    /// It prints the value. A cast to `text` would spell some otherwise, such as an `inet`.
    Print,
    /// It prints the number in a `money`, whose own text depends on the locale.
    Amount,
}

impl BaseType<'_> {
    /// `None` for a type that Debezium leaves out, or sends in no dependable form.
    pub fn reading(&self) -> Option<Reading> {
        let (of, layout, cast) = self.of_item()?;
        if !self.is_array {
            return Some(Reading { of, layout, cast });
        }
        let is_nested = matches!(of, SourceType::Array(_) | SourceType::Bits { .. } | SourceType::SparseVector);
        let is_sent = !is_nested && !matches!(cast, Cast::Amount);
        is_sent.then(|| Reading { of: SourceType::Array(Box::new(of)), layout: Layout::Array(Box::new(layout)), cast })
    }

    fn of_item(&self) -> Option<(SourceType, Layout, Cast)> {
        let digits = u8::try_from(self.modifier).unwrap_or(6);
        let (of, layout) = match self.name {
            _ if self.is_enum => (SourceType::Text, Layout::Text),
            "bool" => (SourceType::Boolean, Layout::Boolean),
            "int2" | "int4" => (SourceType::Int, Layout::Integer),
            "int8" => (SourceType::Long, Layout::Integer),
            "oid" => (SourceType::Long, Layout::Oid),
            "float4" => (SourceType::Float, Layout::Float),
            "float8" => (SourceType::Double, Layout::Double),
            "text" | "varchar" | "bpchar" | "citext" | "json" | "xml" => (SourceType::Text, Layout::Text),
            "jsonb" => (SourceType::Text, Layout::Jsonb),
            "uuid" => (SourceType::Uuid, Layout::Bytes),
            "bytea" => (SourceType::Bytes, Layout::Bytes),
            "date" => (SourceType::Date, Layout::Date),
            "time" => (SourceType::Time { digits }, Layout::Integer),
            "timetz" => (SourceType::TimeTz, Layout::TimeTz),
            "timestamp" => (SourceType::Timestamp { digits }, Layout::Timestamp),
            "timestamptz" => (SourceType::TimestampTz { digits }, Layout::Timestamp),
            "interval" => (SourceType::Interval, Layout::Interval),
            "bit" | "varbit" => {
                let length = u32::try_from(self.modifier).unwrap_or(i32::MAX.unsigned_abs());
                (SourceType::Bits { length, is_padded: false }, Layout::Bits)
            }
            "hstore" => (SourceType::Hstore, Layout::Hstore),
            "point" => (SourceType::Point, Layout::Point),
            "circle" => (SourceType::Circle, Layout::Circle),
            "line" => (SourceType::Line, Layout::Line),
            "box" => (SourceType::Geometry, Layout::Box),
            "lseg" => (SourceType::Geometry, Layout::Segment),
            "path" => (SourceType::Geometry, Layout::Path),
            "polygon" => (SourceType::Geometry, Layout::Polygon),
            "geometry" | "geography" => (SourceType::Geometry, Layout::Ewkb),
            "money" => {
                let size = DecimalSize { precision: None, scale: 2 };
                return Some((SourceType::Decimal(Some(size)), Layout::Text, Cast::Amount));
            }
            _ => return self.of_printed_item().map(|(of, layout)| (of, layout, Cast::Print)),
        };
        Some((of, layout, Cast::None))
    }

    fn of_printed_item(&self) -> Option<(SourceType, Layout)> {
        Some(match self.name {
            "numeric" => (SourceType::Decimal(self.decimal_size()), Layout::Text),
            "char" | "inet" | "cidr" | "macaddr" | "macaddr8" | "ltree" | "tsvector" | "isbn" | "int4range"
            | "int8range" | "numrange" | "daterange" | "tsrange" | "tstzrange" => (SourceType::Text, Layout::Text),
            "vector" => (SourceType::Array(Box::new(SourceType::Double)), Layout::DoubleVector),
            "halfvec" => (SourceType::Array(Box::new(SourceType::Float)), Layout::FloatVector),
            "sparsevec" => (SourceType::SparseVector, Layout::SparseVector),
            _ => return None,
        })
    }

    /// After 4 is taken off, the modifier has the precision in its upper half, and a signed scale in its lowest 11 bits.
    fn decimal_size(&self) -> Option<DecimalSize> {
        let packed = Some(self.modifier - 4).filter(|&packed| packed >= 0)?;
        Some(DecimalSize { precision: Some(packed.unsigned_abs() >> 16), scale: ((packed & 0x7ff) ^ 0x400) - 0x400 })
    }
}

impl Reading {
    /// The expression that selects a column.
    pub fn expression(&self, column: &str, is_array: bool) -> String {
        let is_number = matches!(self.of, SourceType::Decimal(_));
        match (self.cast, is_array) {
            (Cast::None, _) => column.into(),
            (Cast::Amount, _) => format!("{column}::numeric::numeric(1000, 2)::text"),
            (Cast::Print, false) if is_number => format!("{column}::text"),
            (Cast::Print, false) => format!("CASE WHEN {column} IS NOT NULL THEN format('%s', {column}) END"),
            (Cast::Print, true) => format!("nullif(format('%s', {column}), '')::text[]"),
        }
    }
}
