//! Thrift's binary messages, as trees of numbered fields.
//!
//! A table is altered by sending all of it back. A tree keeps the fields that a later Hive has added, where a generated
//! type would drop them.

use std::collections::BTreeMap;
use std::io::Read;

use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TFieldIdentifier, TInputProtocol, TListIdentifier, TMapIdentifier,
    TMessageIdentifier, TMessageType, TOutputProtocol, TSetIdentifier, TStructIdentifier, TType,
};
use thrift::{ProtocolErrorKind, TConfiguration, new_protocol_error};

/// What one reply may take in memory. The largest honest one lists the names of a table's partitions.
const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;
/// About what the first node of a struct's tree takes.
const STRUCT_BYTES: usize = 12 * size_of::<Value>();

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    Bool(bool),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    /// The number's bits, which unlike an `f64` are `Eq`.
    Double(u64),
    /// Text or binary, which the wire does not tell apart.
    Bytes(Vec<u8>),
    Struct(Struct),
    List(TType, Vec<Value>),
    Set(TType, Vec<Value>),
    Map(TType, TType, Vec<(Value, Value)>),
}

/// A field that is absent, or of another type, reads as empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Struct(BTreeMap<i16, Value>);

impl Value {
    pub fn texts<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Self {
        Self::List(TType::String, texts.into_iter().map(|text| text.as_ref().into()).collect())
    }

    pub fn structs(structs: impl IntoIterator<Item = Struct>) -> Self {
        Self::List(TType::Struct, structs.into_iter().map(Self::Struct).collect())
    }

    fn text(&self) -> Option<&str> {
        let Self::Bytes(bytes) = self else { return None };
        std::str::from_utf8(bytes).ok()
    }

    fn kind(&self) -> TType {
        match self {
            Self::Bool(_) => TType::Bool,
            Self::I8(_) => TType::I08,
            Self::I16(_) => TType::I16,
            Self::I32(_) => TType::I32,
            Self::I64(_) => TType::I64,
            Self::Double(_) => TType::Double,
            Self::Bytes(_) => TType::String,
            Self::Struct(_) => TType::Struct,
            Self::List(..) => TType::List,
            Self::Set(..) => TType::Set,
            Self::Map(..) => TType::Map,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<Struct> for Value {
    fn from(fields: Struct) -> Self {
        Self::Struct(fields)
    }
}

impl Struct {
    pub fn with(mut self, id: i16, value: impl Into<Value>) -> Self {
        self.0.insert(id, value.into());
        self
    }

    pub fn without(mut self, id: i16) -> Self {
        self.0.remove(&id);
        self
    }

    pub fn get(&self, id: i16) -> Option<&Value> {
        self.0.get(&id)
    }

    pub fn last_id(&self) -> Option<i16> {
        self.0.keys().next_back().copied()
    }

    pub fn text(&self, id: i16) -> &str {
        self.get(id).and_then(Value::text).unwrap_or_default()
    }

    pub fn child(&self, id: i16) -> &Self {
        static EMPTY: Struct = Struct(BTreeMap::new());
        if let Some(Value::Struct(child)) = self.get(id) { child } else { &EMPTY }
    }

    fn items(&self, id: i16) -> &[Value] {
        if let Some(Value::List(_, items)) = self.get(id) { items } else { &[] }
    }

    pub fn texts(&self, id: i16) -> impl Iterator<Item = &str> {
        self.items(id).iter().filter_map(Value::text)
    }

    pub fn children(&self, id: i16) -> impl Iterator<Item = &Self> {
        self.items(id).iter().filter_map(|item| if let Value::Struct(child) = item { Some(child) } else { None })
    }

    fn pairs(&self, id: i16) -> &[(Value, Value)] {
        if let Some(Value::Map(TType::String, TType::String, pairs)) = self.get(id) { pairs } else { &[] }
    }

    /// One value of a map of texts.
    pub fn parameter(&self, id: i16, name: &str) -> Option<&str> {
        self.pairs(id).iter().find(|(key, _)| key.text() == Some(name))?.1.text()
    }

    /// The map keeps its order, so setting what is already there leaves an equal struct.
    pub fn with_parameter(mut self, id: i16, name: &str, value: &str) -> Self {
        let mut pairs = self.take_pairs(id);
        match pairs.iter_mut().find(|(key, _)| key.text() == Some(name)) {
            Some(pair) => pair.1 = value.into(),
            None => pairs.push((name.into(), value.into())),
        }
        self.with(id, Value::Map(TType::String, TType::String, pairs))
    }

    pub fn without_parameters(mut self, id: i16, is_removed: impl Fn(&str) -> bool) -> Self {
        let mut pairs = self.take_pairs(id);
        pairs.retain(|(key, _)| !key.text().is_some_and(&is_removed));
        self.with(id, Value::Map(TType::String, TType::String, pairs))
    }

    fn take_pairs(&mut self, id: i16) -> Vec<(Value, Value)> {
        if let Some(Value::Map(TType::String, TType::String, pairs)) = self.0.remove(&id) { pairs } else { Vec::new() }
    }
}

pub fn encode_call(method: &str, sequence: i32, arguments: &Struct) -> thrift::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut out = TBinaryOutputProtocol::new(&mut bytes, true);
    out.write_message_begin(&TMessageIdentifier::new(method, TMessageType::Call, sequence))?;
    write_struct(&mut out, arguments)?;
    Ok(bytes)
}

fn write_struct(out: &mut dyn TOutputProtocol, fields: &Struct) -> thrift::Result<()> {
    out.write_struct_begin(&TStructIdentifier::new(""))?;
    for (&id, value) in &fields.0 {
        out.write_field_begin(&TFieldIdentifier { name: None, field_type: value.kind(), id: Some(id) })?;
        write(out, value)?;
    }
    out.write_field_stop()?;
    out.write_struct_end()
}

fn write(out: &mut dyn TOutputProtocol, value: &Value) -> thrift::Result<()> {
    match value {
        Value::Bool(value) => out.write_bool(*value),
        Value::I8(value) => out.write_i8(*value),
        Value::I16(value) => out.write_i16(*value),
        Value::I32(value) => out.write_i32(*value),
        Value::I64(value) => out.write_i64(*value),
        Value::Double(bits) => out.write_double(f64::from_bits(*bits)),
        Value::Bytes(bytes) => out.write_bytes(bytes),
        Value::Struct(fields) => write_struct(out, fields),
        Value::List(kind, items) => {
            out.write_list_begin(&TListIdentifier::new(*kind, items.len() as i32))?;
            items.iter().try_for_each(|item| write(out, item))?;
            out.write_list_end()
        }
        Value::Set(kind, items) => {
            out.write_set_begin(&TSetIdentifier::new(*kind, items.len() as i32))?;
            items.iter().try_for_each(|item| write(out, item))?;
            out.write_set_end()
        }
        Value::Map(keys, values, pairs) => {
            out.write_map_begin(&TMapIdentifier::new(*keys, *values, pairs.len() as i32))?;
            pairs.iter().try_for_each(|(key, value)| write(out, key).and_then(|()| write(out, value)))?;
            out.write_map_end()
        }
    }
}

/// Reads one message, in bounded memory whatever the bytes are.
pub fn decode(input: impl Read) -> thrift::Result<(TMessageIdentifier, Struct)> {
    let limits = TConfiguration::builder().max_string_size(Some(MAX_TEXT_BYTES)).build()?;
    let mut input = TBinaryInputProtocol::with_config(input, true, limits);
    let head = input.read_message_begin()?;
    Ok((head, Reader { input: &mut input, bytes_left: MAX_REPLY_BYTES }.fields(0)?))
}

struct Reader<'a> {
    input: &'a mut dyn TInputProtocol,
    bytes_left: usize,
}

impl Reader<'_> {
    /// Counts memory against the reply's limit.
    fn charge(&mut self, bytes: usize) -> thrift::Result<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or_else(|| {
            new_protocol_error(ProtocolErrorKind::SizeLimit, format!("it takes over {} MiB", MAX_REPLY_BYTES >> 20))
        })?;
        Ok(())
    }

    /// An empty vector for this many items, which are paid for before they are allocated.
    fn room_for<T>(&mut self, count: i32) -> thrift::Result<Vec<T>> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.charge(count.saturating_mul(size_of::<T>()))?;
        Ok(Vec::with_capacity(count))
    }

    fn fields(&mut self, depth: usize) -> thrift::Result<Struct> {
        self.charge(STRUCT_BYTES)?;
        let mut fields = BTreeMap::new();
        loop {
            let field = self.input.read_field_begin()?;
            if field.field_type == TType::Stop {
                return Ok(Struct(fields));
            }
            // The tree's nodes may be half empty.
            self.charge(2 * size_of::<Value>())?;
            fields.insert(field.id.unwrap_or_default(), self.value(field.field_type, depth + 1)?);
        }
    }

    fn items(&mut self, kind: TType, count: i32, depth: usize) -> thrift::Result<Vec<Value>> {
        let mut items = self.room_for(count)?;
        for _ in 0..count {
            items.push(self.value(kind, depth + 1)?);
        }
        Ok(items)
    }

    fn value(&mut self, kind: TType, depth: usize) -> thrift::Result<Value> {
        if depth > MAX_DEPTH {
            return Err(new_protocol_error(ProtocolErrorKind::DepthLimit, "it is nested too deeply"));
        }
        Ok(match kind {
            TType::Bool => Value::Bool(self.input.read_bool()?),
            TType::I08 => Value::I8(self.input.read_i8()?),
            TType::I16 => Value::I16(self.input.read_i16()?),
            TType::I32 => Value::I32(self.input.read_i32()?),
            TType::I64 => Value::I64(self.input.read_i64()?),
            TType::Double => Value::Double(self.input.read_double()?.to_bits()),
            TType::String => {
                let bytes = self.input.read_bytes()?;
                self.charge(bytes.len())?;
                Value::Bytes(bytes)
            }
            TType::Struct => Value::Struct(self.fields(depth)?),
            TType::List => {
                let list = self.input.read_list_begin()?;
                Value::List(writable(list.element_type)?, self.items(list.element_type, list.size, depth)?)
            }
            TType::Set => {
                let set = self.input.read_set_begin()?;
                Value::Set(writable(set.element_type)?, self.items(set.element_type, set.size, depth)?)
            }
            TType::Map => {
                let map = self.input.read_map_begin()?;
                let keys = writable(map.key_type.unwrap_or(TType::Stop))?;
                let values = writable(map.value_type.unwrap_or(TType::Stop))?;
                let mut pairs = self.room_for(map.size)?;
                for _ in 0..map.size {
                    pairs.push((self.value(keys, depth + 1)?, self.value(values, depth + 1)?));
                }
                Value::Map(keys, values, pairs)
            }
            other => return Err(unknown(other)),
        })
    }
}

/// Even an empty container must be of a type that can be written back.
fn writable(kind: TType) -> thrift::Result<TType> {
    if matches!(kind, TType::Stop | TType::Void | TType::Utf7) { Err(unknown(kind)) } else { Ok(kind) }
}

fn unknown(kind: TType) -> thrift::Error {
    new_protocol_error(ProtocolErrorKind::InvalidData, format!("it holds a value of the type {kind}"))
}
