//! Messages as they are encoded: one tree of types for Connect's, Avro's and declared schemas, and one way to walk a
//! message by it.
//!
//! The two readers here hand over each value as it was sent. A number is never made a float on the way, nothing is
//! allocated for a row, and a bad message fails alone.

mod avro;
pub mod avro_schema;
pub mod column;
pub mod connect;
mod json;
pub mod value;

use std::fmt;

use varved_core::schema::MAX_NESTING;

use crate::format::debezium::defaults::Definition;
use crate::format::debezium::logical::Logical;
pub use avro::AvroInput;
pub use json::JsonInput;

/// How deeply the JSON of a value may nest. It is more than a table's columns may, so that one can be excluded.
pub const MAX_DEPTH: usize = 64;
/// The same for a schema. Avro takes four levels of JSON for each level of a type, and an envelope adds a few.
const MAX_SCHEMA_DEPTH: usize = 4 * (MAX_NESTING + 8);

/// Why one record cannot be stored. It names columns, and never quotes a value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeError(Box<Cause>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Cause {
    reason: String,
    is_stop: bool,
}

pub type Decoded<T> = Result<T, DecodeError>;

impl DecodeError {
    #[cold]
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(Box::new(Cause { reason: reason.to_string(), is_stop: false }))
    }

    /// The fault lies in the table's settings, so the table stops at the record, whatever `on_bad_record` says.
    #[cold]
    pub fn stop(reason: impl fmt::Display) -> Self {
        Self(Box::new(Cause { reason: reason.to_string(), is_stop: true }))
    }

    pub fn is_stop(&self) -> bool {
        self.0.is_stop
    }

    #[cold]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.reason = format!("{place}: {self}");
        self
    }

    #[cold]
    pub fn no_schema() -> Self {
        Self::new("it has no schema; set the table's `columns`, or the converter's `schemas.enable=true`")
    }

    #[cold]
    fn too_deep() -> Self {
        Self::new(format!("it nests deeper than {MAX_DEPTH} levels, and a column may have {MAX_NESTING}"))
    }

    #[cold]
    fn schema_too_deep() -> Self {
        Self::new(format!("its schema nests deeper than the limit of {MAX_NESTING} levels"))
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason)
    }
}

/// The type of one value in a message.
#[derive(Debug, Clone)]
pub struct Node {
    pub wire: Wire,
    pub logical: Logical,
    /// In Avro: which branch of its union is null, if it may be null.
    pub null_branch: Option<i64>,
    /// Whether it is part of a key, in which no character may be replaced: two keys could become one.
    pub is_key: bool,
    /// In a timestamp: the finest step that can be stored, in nanoseconds. A value between two microseconds makes its
    /// column text.
    pub finest_ns: u16,
}

#[derive(Debug, Clone)]
pub enum Wire {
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
    Enum(Vec<String>),
    Array(Box<Node>),
    Map(Box<Node>),
    Struct(Vec<Field>),
    /// A key and a value, which JSON writes as an array of two.
    Pair(Vec<Field>),
    /// It can be skipped, but not stored.
    Union(Vec<Node>),
}

#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    pub node: Node,
    /// As JSON.
    pub default: Option<String>,
    pub definition: Definition,
    /// `"name":`, which is how it starts in compact JSON.
    label: String,
}

impl Field {
    pub fn new(name: &str, node: Node) -> Self {
        Self {
            name: name.into(),
            node,
            default: None,
            definition: Definition::default(),
            label: format!("{}:", serde_json::Value::from(name)),
        }
    }
}

impl Node {
    pub fn plain(wire: Wire) -> Self {
        Self { wire, logical: Logical::Plain, null_branch: None, is_key: false, finest_ns: 1000 }
    }

    /// Empty unless it is a struct.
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
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar<'a> {
    Boolean(bool),
    Int(i64),
    Float(f64),
    /// A JSON number that is no small integer, as it was written.
    Number(&'a str),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A cursor in one message. Each value is read by `is_null`, and then, unless it is, by one call that fits its type.
pub trait Input: Sized {
    fn is_null(&mut self, node: &Node) -> Decoded<bool>;

    fn scalar(&mut self, node: &Node) -> Decoded<Scalar<'_>>;

    fn items(&mut self, each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()>;

    fn entries(&mut self, each: impl FnMut(&mut Self, &str) -> Decoded<()>) -> Decoded<()>;

    /// Calls `each` with the index of every field that is present. One that the type lacks is skipped, if `unknown` agrees.
    fn fields(
        &mut self,
        node: &Node,
        unknown: impl Fn(&str) -> Decoded<()>,
        each: impl FnMut(&mut Self, usize) -> Decoded<()>,
    ) -> Decoded<()>;

    /// Passes a whole value, null or not.
    fn skip(&mut self, node: &Node) -> Decoded<()>;

    /// Where the cursor is, for `rewind`.
    fn mark(&self) -> usize;

    fn rewind(&mut self, mark: usize);

    /// Checks that nothing is left.
    fn finish(&mut self) -> Decoded<()>;
}
