//! What Debezium makes of each type: the schema that it declares, and the value that it sends.
//!
//! A connector has modes, such as `decimal.handling.mode`, and nothing says which it was given. But the type that a table
//! stores shows that, so it serves as a [`Hint`].

mod spelling;
mod write;

use serde_json::{Value as Json, json};
use varved_core::schema::{Column, Kind};

use crate::value::{DecimalSize, SourceType};

/// What a table's column shows of the connector's modes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Hint<'a> {
    /// The stored type, unless a setting has chosen that.
    pub stored: Option<&'a Kind>,
    /// Whether `raw` names the column.
    pub is_raw: bool,
    /// Whether the stored type is text only because the values needed that.
    pub became_text: bool,
    pub binary_text: BinaryText,
}

/// How `binary.handling.mode` spells bytes as text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BinaryText {
    #[default]
    Base64,
    UrlSafeBase64,
    Hex,
}

/// How one column's values are sent.
#[derive(Debug, Clone, PartialEq)]
pub enum Encoding {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Text,
    Uuid,
    Bytes,
    BytesAsText(BinaryText),
    Decimal(DecimalSize),
    UnsignedDecimal,
    VariableDecimal,
    DecimalAsText,
    Date,
    Time(TimeUnit),
    ZonedTime,
    Timestamp(TimeUnit),
    ZonedTimestamp {
        digits: u8,
    },
    /// What the decoder makes of a `ZonedTimestamp`, without the detour through text.
    Instant,
    Duration,
    IntervalAsText,
    Bits {
        length: u32,
        is_padded: bool,
    },
    MapAsJson,
    List(Box<Encoding>),
    Map(Box<Encoding>),
    Struct(Vec<(&'static str, Encoding)>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Milli,
    Micro,
    Nano,
}

impl TimeUnit {
    fn of(digits: u8, hint: Hint<'_>) -> Self {
        match hint.stored {
            Some(Kind::Long) if !hint.is_raw => Self::Nano,
            _ if digits <= 3 => Self::Milli,
            _ => Self::Micro,
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Milli => "",
            Self::Micro => "Micro",
            Self::Nano => "Nano",
        }
    }
}

impl Encoding {
    pub fn of(source: &SourceType, hint: Hint<'_>) -> Self {
        let is_text = hint.stored == Some(&Kind::String);
        let is_double = hint.stored == Some(&Kind::Double);
        match *source {
            SourceType::Boolean => Self::Boolean,
            SourceType::Flag if hint.stored == Some(&Kind::Boolean) => Self::Boolean,
            SourceType::Int | SourceType::Flag => Self::Int,
            SourceType::UnsignedLong if matches!(hint.stored, Some(Kind::Decimal(..))) => Self::UnsignedDecimal,
            SourceType::Long | SourceType::UnsignedLong => Self::Long,
            SourceType::Float | SourceType::RoughFloat => Self::Float,

            SourceType::Double => Self::Double,
            SourceType::Decimal(_) if is_double => Self::Double,
            SourceType::Decimal(Some(_)) if is_text => Self::DecimalAsText,
            SourceType::Decimal(Some(size)) => Self::Decimal(size),
            SourceType::Decimal(None) if is_text && !hint.became_text => Self::DecimalAsText,
            SourceType::Decimal(None) => Self::VariableDecimal,
            SourceType::Text | SourceType::Json => Self::Text,
            SourceType::Uuid => Self::Uuid,
            SourceType::Bytes if is_text && !hint.became_text => Self::BytesAsText(hint.binary_text),
            SourceType::Bytes => Self::Bytes,
            SourceType::Date => Self::Date,
            SourceType::Time { digits } => Self::Time(TimeUnit::of(digits, hint)),
            SourceType::TimeTz => Self::ZonedTime,
            SourceType::Timestamp { digits } => Self::Timestamp(TimeUnit::of(digits, hint)),
            SourceType::TimestampTz { digits } if hint.is_raw => Self::ZonedTimestamp { digits },
            SourceType::TimestampTz { .. } => Self::Instant,
            SourceType::Interval if is_text => Self::IntervalAsText,
            SourceType::Interval => Self::Duration,
            SourceType::Bits { length: 1, .. } => Self::Boolean,
            SourceType::Bits { length, is_padded } => Self::Bits { length, is_padded },
            SourceType::Hstore if matches!(hint.stored, Some(Kind::Map(_))) => Self::Map(Box::new(Self::Text)),
            SourceType::Hstore => Self::MapAsJson,
            SourceType::Point => Self::point(),
            SourceType::Circle => Self::Struct(vec![("center", Self::point()), ("radius", Self::Double)]),
            SourceType::Line => Self::Struct(vec![("a", Self::Double), ("b", Self::Double), ("c", Self::Double)]),
            SourceType::Geometry => Self::geometry(hint.stored),
            SourceType::SparseVector => {
                let entry = Self::Struct(vec![("key", Self::Int), ("value", Self::Double)]);
                Self::Struct(vec![("dimensions", Self::Int), ("vector", Self::List(Box::new(entry)))])
            }
            SourceType::Array(ref item) => {
                let stored = if let Some(Kind::List(item)) = hint.stored { Some(&**item) } else { None };
                // `raw` applies to a column's own type, and not to that of its items.
                Self::List(Box::new(Self::of(item, Hint { stored, is_raw: false, ..hint })))
            }
        }
    }

    fn point() -> Self {
        Self::Struct(vec![("x", Self::Double), ("y", Self::Double), ("wkb", Self::Bytes), ("srid", Self::Int)])
    }

    /// Only later releases of Debezium have the field `extensions`.
    fn geometry(stored: Option<&Kind>) -> Self {
        let mut fields = vec![("wkb", Self::Bytes), ("srid", Self::Int)];
        let is_extensions = |field: &Column| field.name == "extensions";
        if !matches!(stored, Some(Kind::Struct(stored)) if !stored.iter().any(is_extensions)) {
            fields.push(("extensions", Self::Map(Box::new(Self::Text))));
        }
        Self::Struct(fields)
    }

    /// The type, as a schema in Kafka Connect's JSON.
    pub(crate) fn schema(&self) -> Json {
        let plain = |name: &str| json!({"type": name});
        let logical = |wire: &str, name: &str| json!({"type": wire, "name": format!("io.debezium.{name}")});
        match self {
            Self::Boolean => plain("boolean"),
            Self::Int => plain("int32"),
            Self::Long | Self::Duration => plain("int64"),
            Self::Float => plain("float"),
            Self::Double => plain("double"),
            Self::Text | Self::Uuid | Self::BytesAsText(_) | Self::DecimalAsText => plain("string"),
            Self::IntervalAsText | Self::MapAsJson => plain("string"),
            Self::Bytes => plain("bytes"),
            Self::Decimal(DecimalSize { precision, scale }) => json!({
                "type": "bytes",
                "name": "org.apache.kafka.connect.data.Decimal",
                "parameters": {"scale": scale, "connect.decimal.precision": precision},
            }),
            Self::UnsignedDecimal => Self::Decimal(DecimalSize { precision: Some(20), scale: 0 }).schema(),
            Self::VariableDecimal => {
                let mut schema = struct_schema([("scale", &Self::Int), ("value", &Self::Bytes)]);
                schema["name"] = "io.debezium.data.VariableScaleDecimal".into();
                schema
            }
            Self::Date => logical("int32", "time.Date"),
            Self::Time(TimeUnit::Milli) => logical("int32", "time.Time"),
            Self::Time(unit) => logical("int64", &format!("time.{}Time", unit.prefix())),
            Self::ZonedTime => logical("string", "time.ZonedTime"),
            Self::Timestamp(unit) => logical("int64", &format!("time.{}Timestamp", unit.prefix())),
            Self::ZonedTimestamp { .. } => logical("string", "time.ZonedTimestamp"),
            Self::Instant => logical("int64", "time.ZonedTimestamp"),
            Self::Bits { length, .. } => {
                json!({"type": "bytes", "name": "io.debezium.data.Bits", "parameters": {"length": length}})
            }
            Self::List(item) => json!({"type": "array", "items": item.schema()}),
            Self::Map(value) => json!({"type": "map", "keys": plain("string"), "values": value.schema()}),
            Self::Struct(fields) => struct_schema(fields.iter().map(|(name, encoding)| (*name, encoding))),
        }
    }
}

pub(crate) fn struct_schema<'a>(fields: impl IntoIterator<Item = (&'a str, &'a Encoding)>) -> Json {
    let field = |(name, encoding): (&str, &Encoding)| {
        let mut schema = encoding.schema();
        schema["field"] = name.into();
        schema
    };
    json!({"type": "struct", "fields": Vec::from_iter(fields.into_iter().map(field))})
}
