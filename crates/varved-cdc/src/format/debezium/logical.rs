//! Debezium's and Connect's logical types: which column each becomes. `docs/reference/types.md` has the table.

use std::collections::HashSet;

use serde_json::Value;
use varved_core::config::Decimals;
use varved_core::schema::decimal::MAX_PRECISION;
use varved_core::schema::{Column, Kind, MAX_COLUMNS, check_limits, stored_name};

use crate::encoding::{DecodeError, Decoded, Node, Wire};

/// PostgreSQL's limit on the digits after the point.
pub const MAX_SCALE: i32 = 16_383;

/// What a value on the wire means.
#[derive(Debug, Clone, PartialEq)]
pub enum Logical {
    /// Just what its wire type says.
    Plain,
    /// What `columns` says.
    Declared(Kind),
    /// A date, time or timestamp: ISO text, a struct of calendar parts, or a number with this many microseconds in its unit.
    Temporal(Kind, i64),
    /// `scale` is that of the unscaled bytes, and may be negative. `spelled` is for text without a schema.
    Decimal { precision: u8, scale: i32, spelled: Option<Decimals> },
    /// Too many digits for a decimal column, so it is stored as exact text.
    WideDecimal { scale: i32 },
    /// A struct of a scale and unscaled bytes. It is read as exact text, of which `fitted` makes a decimal.
    VariableDecimal,
    /// Little-endian bytes, stored as the number that they spell.
    Bits(Kind),
}

impl Logical {
    pub fn named(name: &str, parameters: &Value, wire: &Wire) -> Decoded<Self> {
        let parameter =
            |name: &str| parameters[name].as_i64().or_else(|| parameters[name].as_str()?.trim().parse().ok());
        let prefixes = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data.", "avro."];
        let short = prefixes
            .into_iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .unwrap_or_default()
            .replace("SourceColumn", "");
        let is_bytes = matches!(wire, Wire::Bytes | Wire::Fixed(_));
        Ok(match short.trim_matches('.') {
            "Date" | "date" | "IsoDate" | "StructuredDate" => Self::Temporal(Kind::Date, 1),
            "Time" | "time-millis" => Self::Temporal(Kind::Time, 1000),
            "MicroTime" | "time-micros" | "IsoTime" | "ZonedTime" | "StructuredTime" | "StructuredZonedTime" => {
                Self::Temporal(Kind::Time, 1)
            }
            "Timestamp" | "local-timestamp-millis" => Self::Temporal(Kind::Timestamp, 1000),
            "MicroTimestamp" | "local-timestamp-micros" | "IsoTimestamp" | "StructuredTimestamp" => {
                Self::Temporal(Kind::Timestamp, 1)
            }
            "timestamp-millis" => Self::Temporal(Kind::TimestampTz, 1000),
            "ZonedTimestamp" | "timestamp-micros" | "StructuredZonedTimestamp" => Self::Temporal(Kind::TimestampTz, 1),
            "Decimal" | "decimal" if is_bytes => {
                Self::decimal(parameter("connect.decimal.precision"), parameter("scale"))?
            }
            "VariableScaleDecimal" if matches!(wire, Wire::Struct(_)) => Self::VariableDecimal,
            "Bits" if is_bytes => match parameter("length") {
                Some(1..64) => Self::Bits(Kind::Long),
                Some(64) => Self::Bits(Kind::Decimal(20, 0)),
                _ => Self::Plain,
            },
            _ => Self::Plain,
        })
    }

    fn decimal(precision: Option<i64>, scale: Option<i64>) -> Decoded<Self> {
        let scale = scale
            .filter(|scale| scale.unsigned_abs() <= MAX_SCALE as u64)
            .ok_or_else(|| DecodeError::new("a decimal has no usable scale"))?;
        // A negative scale stands for zeros before the point.
        let digits = precision
            .filter(|&digits| digits > 0)
            .map_or(MAX_PRECISION.into(), |digits| digits.saturating_sub(scale.min(0)));
        Ok(match u8::try_from(digits.max(scale)) {
            Ok(precision @ ..=MAX_PRECISION) => Self::Decimal { precision, scale: scale as i32, spelled: None },
            _ => Self::WideDecimal { scale: scale as i32 },
        })
    }
}

impl Node {
    /// The type of the column that stores it.
    pub fn kind(&self) -> Decoded<Kind> {
        Ok(match (&self.logical, &self.wire) {
            (Logical::Declared(kind) | Logical::Temporal(kind, _) | Logical::Bits(kind), _) => kind.clone(),
            (Logical::Decimal { precision, scale, .. }, _) => Kind::Decimal(*precision, (*scale).max(0) as u8),
            (Logical::WideDecimal { .. } | Logical::VariableDecimal, _) => Kind::String,
            (Logical::Plain, Wire::Boolean) => Kind::Boolean,
            (Logical::Plain, Wire::Int) => Kind::Int,
            (Logical::Plain, Wire::Long) => Kind::Long,
            (Logical::Plain, Wire::Float) => Kind::Float,
            (Logical::Plain, Wire::Double) => Kind::Double,
            (Logical::Plain, Wire::Text | Wire::Untyped | Wire::Enum(_) | Wire::Null) => Kind::String,
            (Logical::Plain, Wire::Bytes | Wire::Fixed(_)) => Kind::Bytes,
            (Logical::Plain, Wire::Array(item)) => Kind::List(Box::new(item.kind()?)),
            (Logical::Plain, Wire::Map(value)) => Kind::Map(Box::new(value.kind()?)),
            (Logical::Plain, Wire::Struct(fields) | Wire::Pair(fields)) if !fields.is_empty() => {
                let mut columns = Vec::new();
                for field in fields {
                    add_column(&mut columns, Column::new(stored_name(&field.name), field.node.kind()?))?;
                }
                check_names(&columns)?;
                Kind::Struct(columns)
            }
            _ => {
                return Err(DecodeError::new(
                    "no column can hold an empty struct or a union of several types; `exclude` it",
                ));
            }
        })
    }
}

/// Returns the column's index.
pub fn add_column(columns: &mut Vec<Column>, column: Column) -> Decoded<usize> {
    if columns.len() == MAX_COLUMNS {
        return Err(DecodeError::new(format!("it has more columns than the limit of {MAX_COLUMNS}; `exclude` some")));
    }
    columns.push(column);
    Ok(columns.len() - 1)
}

/// Refuses the columns of a row if no table can have them.
pub fn check_columns(columns: &[Column]) -> Decoded<()> {
    check_limits(columns).map_err(DecodeError::new)?;
    check_names(columns)
}

fn check_names(columns: &[Column]) -> Decoded<()> {
    let mut names = HashSet::with_capacity(columns.len());
    match columns.iter().find(|column| !names.insert(column.name.to_ascii_lowercase())) {
        Some(Column { name, .. }) => {
            Err(DecodeError::new(format!("two columns would be stored as `{name}`; leave one out in the connector")))
        }
        None => Ok(()),
    }
}
