//! The types of a message's values, and the column that each type becomes.

use std::collections::HashSet;

use varved_core::config::Decimals;
use varved_core::schema::{Column, Kind, MAX_COLUMNS, check_limits, stored_name};

use super::protobuf::Layout;
use super::{DecodeError, Decoded, Definition, Label};

/// PostgreSQL's limit on the digits after the point.
pub(crate) const MAX_SCALE: i32 = 16_383;
/// The digits of the largest unsigned number of 64 bits, which needs a decimal column.
pub(crate) const UNSIGNED_DIGITS: u8 = 20;

/// The type of one value in a message.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub wire: Wire,
    pub logical: Logical,
    /// What the value means, if an adopted table stores it as it is sent all the same.
    pub unapplied: Option<Logical>,
    /// In Avro: which branch of its union is null, if it may be null.
    pub null_branch: Option<i64>,
    /// In Protobuf: the number of its field, and how it is written.
    pub protobuf: Layout,
    /// Whether the value is part of a key, in which no character may be replaced: two keys could become one.
    pub is_key: bool,
    /// In a timestamp: the finest step that can be stored, in nanoseconds. A value between two microseconds makes its
    /// column text.
    pub finest_ns: u16,
}

/// How a value is written.
#[derive(Debug, Clone)]
pub(crate) enum Wire {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Text,
    Bytes,
    /// Any plain JSON value.
    Untyped,
    Fixed(usize),
    /// The symbols, which Avro numbers from 0.
    Enum(Vec<String>),
    Array(Box<Node>),
    Map(Box<Node>),
    Struct(Vec<Field>),
    /// A key and a value, which JSON writes as an array of two.
    Pair(Vec<Field>),
    /// A choice among several types, which can be skipped but not stored.
    Union(Vec<Node>),
}

/// What a value on the wire means.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Logical {
    /// Just what its wire type says.
    Plain,
    /// What `columns` says.
    Declared(Kind),
    /// A date, time or timestamp: ISO text, a struct of calendar parts, or a number with this many microseconds in its
    /// unit.
    Temporal(Kind, i64),
    /// `scale` is that of the unscaled bytes, and may be negative. `spelled` is for text without a schema.
    Decimal { precision: u8, scale: i32, spelled: Option<Decimals> },
    /// Too many digits for a decimal column, so it is stored as exact text.
    WideDecimal { scale: i32 },
    /// A struct of a scale and unscaled bytes, or a plain number. It is read as exact text, of which `fitted` makes a decimal.
    VariableDecimal,
    /// Little-endian bytes, stored as the number that they spell.
    Bits(Kind),
}

#[derive(Debug, Clone)]
pub(crate) struct Field {
    pub name: String,
    pub node: Node,
    /// The default as JSON, spelled as the schema spells it.
    pub default: Option<String>,
    pub definition: Definition,
    /// `"name":`, which is how the field starts in compact JSON.
    pub label: Label,
}

impl Field {
    pub fn new(name: &str, node: Node) -> Self {
        Self {
            name: name.into(),
            node,
            default: None,
            definition: Definition::default(),
            label: Label::new(format!("{}:", serde_json::Value::from(name)).as_bytes()),
        }
    }
}

impl Node {
    pub fn plain(wire: Wire) -> Self {
        Self {
            wire,
            logical: Logical::Plain,
            unapplied: None,
            null_branch: None,
            protobuf: Layout::default(),
            is_key: false,
            finest_ns: 1000,
        }
    }

    /// Empty unless the value is a struct or a pair.
    pub fn fields(&self) -> &[Field] {
        match &self.wire {
            Wire::Struct(fields) | Wire::Pair(fields) => fields,
            _ => &[],
        }
    }

    pub fn fields_mut(&mut self) -> &mut [Field] {
        match &mut self.wire {
            Wire::Struct(fields) | Wire::Pair(fields) => fields,
            _ => &mut [],
        }
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields().iter().find(|field| field.name == name)
    }

    /// The type of the column that stores such a value.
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
                    "no column can hold an empty struct, a recursive one or a union of several types; `exclude` it",
                ));
            }
        })
    }
}

/// Adds a column if the limit allows, and returns its index.
pub(crate) fn add_column(columns: &mut Vec<Column>, column: Column) -> Decoded<usize> {
    if columns.len() == MAX_COLUMNS {
        return Err(DecodeError::new(format!("it has more columns than the limit of {MAX_COLUMNS}; `exclude` some")));
    }
    columns.push(column);
    Ok(columns.len() - 1)
}

/// Refuses the columns of a row if no table can have them.
pub(crate) fn check_columns(columns: &[Column]) -> Decoded<()> {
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
