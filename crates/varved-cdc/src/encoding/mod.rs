//! How messages are written, and how their values become columns.
//!
//! Every kind of schema, and the `columns` setting, become one tree of [`Node`]s. An [`Input`] walks a message by that
//! tree, and [`read_value`] moves each value into a [`ColumnBuilder`].
//!
//! The inputs are our own, so that each value is handed over as it was sent. A number is never made a float on the way,
//! nothing is allocated for a value, and a bad message fails alone.

mod avro;
pub(crate) mod avro_schema;
mod column;
pub(crate) mod connect;
mod definition;
mod error;
mod json;
pub(crate) mod json_object;
pub(crate) mod json_schema;
mod label;
mod node;
pub(crate) mod protobuf;
mod value;
pub(crate) mod words;

use std::borrow::Cow;

use varved_core::schema::MAX_NESTING;

pub(crate) use avro::AvroInput;
pub(crate) use column::{Cell, ColumnBuilder, SubMicro, Values};
pub(crate) use definition::Definition;
pub(crate) use error::{DecodeError, Decoded, utf8};
pub(crate) use json::JsonInput;
pub(crate) use label::Label;
pub(crate) use node::{Field, Logical, MAX_SCALE, Node, UNSIGNED_DIGITS, Wire, add_column, check_columns};
pub(crate) use value::{read_field, read_value, unknown_field};

/// How deeply the JSON of a value may nest. A column may nest less, but a deeper one can still be excluded.
const MAX_DEPTH: usize = 64;
/// How deeply the JSON of a schema may nest. Avro takes four levels for each level of a type, and an envelope adds a
/// few.
const MAX_SCHEMA_DEPTH: usize = 4 * (MAX_NESTING + 8);

/// Every use of a named type is a copy, so a small schema could otherwise grow without bound.
const MAX_NODES: usize = 100_000;

/// Counts the types of a schema while it is parsed, and refuses one that is too large or too deep.
#[derive(Default)]
struct NodeBudget {
    nodes: usize,
}

impl NodeBudget {
    fn spend(&mut self, depth: usize) -> Decoded<()> {
        self.nodes += 1;
        if depth > MAX_SCHEMA_DEPTH {
            return Err(DecodeError::new(format!(
                "it is recursive, or nests deeper than the limit of {MAX_NESTING} levels"
            )));
        }
        if self.nodes > MAX_NODES {
            return Err(DecodeError::new(format!("it has more than {MAX_NODES} types")));
        }
        Ok(())
    }
}

/// The encoded content of a key or a value, without its schema or its schema's id.
pub(crate) enum Body<'a> {
    Json(Cow<'a, [u8]>),
    Avro(Cow<'a, [u8]>),
    Protobuf(&'a [u8]),
}

impl Body<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Json(bytes) | Self::Avro(bytes) => bytes,
            Self::Protobuf(message) => message,
        }
    }
}

/// Evaluates `$read`, a [`Decoded`], with `$input` as the [`Input`] of a [`Body`]. It is a macro so that `$read` is
/// compiled for each kind of input, which a closure cannot be.
macro_rules! read_body {
    ($body:expr, |$input:ident| $read:expr) => {
        match $body {
            Body::Json(bytes) => $crate::encoding::JsonInput::new(bytes).and_then(|mut input| {
                let $input = &mut input;
                $read
            }),
            Body::Avro(datum) => {
                let $input = &mut $crate::encoding::AvroInput::new(datum);
                $read
            }
            Body::Protobuf(message) => {
                let $input = &mut $crate::encoding::protobuf::ProtobufInput::new(message);
                $read
            }
        }
    };
}
pub(crate) use read_body;

/// A plain value, as it was sent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scalar<'a> {
    Boolean(bool),
    Int(i64),
    Float(f64),
    /// A JSON number that is no small integer, as it was written.
    Number(&'a str),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A reader of one message.
///
/// To read a value, call `is_null`. Unless the value is null, then call the one method that fits its type.
pub(crate) trait Input: Sized {
    fn is_null(&mut self, node: &Node) -> Decoded<bool>;

    fn scalar(&mut self, node: &Node) -> Decoded<Scalar<'_>>;

    /// Calls `each` at every item of an array.
    fn items(&mut self, each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()>;

    /// Calls `each` at every value of a map, with its key.
    fn entries(&mut self, each: impl FnMut(&mut Self, &str) -> Decoded<()>) -> Decoded<()>;

    /// Calls `each` with the index of every field that is present. A field that the type lacks is skipped, unless
    /// `unknown` returns an error for its name.
    fn fields(
        &mut self,
        node: &Node,
        unknown: impl Fn(&str) -> Decoded<()>,
        each: impl FnMut(&mut Self, usize) -> Decoded<()>,
    ) -> Decoded<()>;

    /// Skips a whole value, null or not.
    fn skip(&mut self, node: &Node) -> Decoded<()>;

    /// A shortcut for a value that is stored just as it is written. It reads nothing unless it returns a cell.
    fn plain_cell(&mut self, _node: &Node, _column: &Values) -> Option<Cell<'_>> {
        None
    }

    /// The whole message, if it is JSON. [`Self::mark`] is an index into it.
    fn json(&self) -> Option<&[u8]> {
        None
    }

    /// Skips the label, if the message is JSON and goes on with it.
    fn skip_label(&mut self, _label: &Label) -> bool {
        false
    }

    /// Where the reader is, for `rewind`.
    fn mark(&self) -> usize;

    fn rewind(&mut self, mark: usize);

    /// Checks that nothing is left.
    fn finish(&mut self) -> Decoded<()>;
}
