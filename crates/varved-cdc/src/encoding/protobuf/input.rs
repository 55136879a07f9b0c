//! A reader of one Protobuf message.
//!
//! Fields may come in any order or not at all. So a message is first split into a slot for each field of its type, and
//! the slots are then visited in the type's order. The reader's place is a slot, and not a byte.

use num_bigint::BigInt;
use varved_core::schema::{calendar, decimal};

use super::Coding;
use super::wire::{Raw, WireType, first_fields, from_zigzag, malformed, read_field, read_raw};
use crate::encoding::value::MAX_DECIMAL_BYTES;
use crate::encoding::{DecodeError, Decoded, Field, Input, Logical, MAX_SCALE, Node, Scalar, Wire, utf8};

/// Room for an envelope with its `source` and two rows of a narrow table.
const USUAL_SLOTS: usize = 64;

pub(crate) struct ProtobufInput<'a> {
    /// The slots of the whole message, and of the fields of each message that has been entered. They stay, so that a
    /// mark remains good, until the item of a list that they are in has been read.
    slots: Vec<Slot<'a>>,
    /// The slot of the value to read next.
    current: usize,
    /// The last value that had to be spelled out, which `scalar` lends out.
    text: String,
}

#[derive(Clone, Copy)]
enum Slot<'a> {
    Absent,
    One(Raw<'a>),
    /// The items of a list may lie anywhere in their message, alone or packed together.
    Repeated {
        message: &'a [u8],
        number: u32,
        item: WireType,
    },
}

impl<'a> ProtobufInput<'a> {
    pub fn new(message: &'a [u8]) -> Self {
        let mut slots = Vec::with_capacity(USUAL_SLOTS);
        slots.push(Slot::One(Raw::Bytes(message)));
        Self { slots, current: 0, text: String::new() }
    }

    /// The current value, out of any wrapper. `None` if it was left out.
    #[inline]
    fn raw(&self, node: &Node) -> Decoded<Option<Raw<'a>>> {
        match self.slots[self.current] {
            Slot::Absent => Ok(None),
            Slot::One(Raw::Bytes(wrapper)) if node.protobuf.is_wrapped => first_fields(wrapper).map(|[value]| value),
            Slot::One(raw) if !node.protobuf.is_wrapped => Ok(Some(raw)),
            _ => Err(malformed()),
        }
    }

    /// Has `read` read a value that no slot holds yet.
    fn visit(&mut self, value: Option<Raw<'a>>, read: impl FnOnce(&mut Self) -> Decoded<()>) -> Decoded<()> {
        let slot = self.slots.len();
        self.slots.push(value.map_or(Slot::Absent, Slot::One));
        self.current = slot;
        let outcome = read(self);
        self.slots.truncate(slot);
        outcome
    }

    /// A `uint64` may be too large for [`Scalar::Int`].
    fn unsigned(&mut self, number: u64) -> Scalar<'_> {
        if let Ok(small) = i64::try_from(number) {
            return Scalar::Int(small);
        }
        self.text = number.to_string();
        Scalar::Number(&self.text)
    }

    fn symbol(&mut self, node: &Node, numbers: &[i32], number: u64) -> Decoded<Scalar<'_>> {
        let Wire::Enum(symbols) = &node.wire else { return Err(malformed()) };
        let at = numbers.iter().position(|&known| known == number as i32);
        let at = at.ok_or_else(|| DecodeError::new("it is a number that its enum has no symbol for"))?;
        self.text.clone_from(&symbols[at]);
        Ok(Scalar::Text(&self.text))
    }

    /// Microseconds, or text for a time that is finer.
    fn timestamp(&mut self, message: &[u8]) -> Decoded<Scalar<'_>> {
        let [seconds, nanos] = first_fields(message)?;
        let seconds = number_of(seconds, WireType::Varint)? as i64;
        let nanos = number_of(nanos, WireType::Varint)?;
        let micros = seconds.checked_mul(1_000_000).and_then(|micros| micros.checked_add((nanos / 1000) as i64));
        let micros = micros.filter(|_| nanos < 1_000_000_000).ok_or_else(malformed)?;
        if nanos.is_multiple_of(1000) {
            return Ok(Scalar::Int(micros));
        }
        self.text.clear();
        calendar::write_fine_timestamp(&mut self.text, micros, (nanos % 1000) as u16);
        Ok(Scalar::Text(&self.text))
    }

    /// The unscaled bytes, or digits if the value has another scale than its field.
    fn decimal(&mut self, node: &Node, message: &'a [u8]) -> Decoded<Scalar<'_>> {
        let [unscaled, _precision, scale] = first_fields(message)?;
        let unscaled = bytes_of(unscaled)?;
        let scale = number_of(scale, WireType::Varint)? as i32;
        if matches!(node.logical, Logical::Decimal { scale: own, .. } | Logical::WideDecimal { scale: own } if own == scale)
        {
            return Ok(Scalar::Bytes(unscaled));
        }
        if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > MAX_SCALE.unsigned_abs() {
            return Err(malformed());
        }
        self.text.clear();
        decimal::write(&mut self.text, &BigInt::from_signed_bytes_be(unscaled).to_string(), scale);
        Ok(Scalar::Number(&self.text))
    }
}

#[inline]
fn number_of(value: Option<Raw<'_>>, expected: WireType) -> Decoded<u64> {
    match value {
        None => Ok(0),
        Some(Raw::Number(wire_type, number)) if wire_type == expected => Ok(number),
        Some(_) => Err(malformed()),
    }
}

#[inline]
fn bytes_of(value: Option<Raw<'_>>) -> Decoded<&[u8]> {
    match value {
        None => Ok(&[]),
        Some(Raw::Bytes(bytes)) => Ok(bytes),
        Some(Raw::Number(..)) => Err(malformed()),
    }
}

#[inline]
fn text_of(value: Option<Raw<'_>>) -> Decoded<&str> {
    utf8(bytes_of(value)?)
}

/// The slot of a field before any of its message has been read.
#[inline]
fn empty_slot<'a>(field: &Field, message: &'a [u8]) -> Slot<'a> {
    let number = field.node.protobuf.number;
    match &field.node.wire {
        Wire::Array(item) if !item.protobuf.is_wrapped => {
            Slot::Repeated { message, number, item: item.protobuf.coding.wire_type() }
        }
        Wire::Array(_) | Wire::Map(_) => Slot::Repeated { message, number, item: WireType::Delimited },
        _ => Slot::Absent,
    }
}

/// The index of the field with this number. Serializers keep the fields' order, so the search starts at `from`.
#[inline]
fn find(fields: &[Field], from: usize, number: u32) -> Option<usize> {
    (from..fields.len()).chain(0..from).find(|&at| fields[at].node.protobuf.number == number)
}

impl Input for ProtobufInput<'_> {
    #[inline]
    fn is_null(&mut self, node: &Node) -> Decoded<bool> {
        Ok(node.protobuf.is_nullable && matches!(self.slots[self.current], Slot::Absent))
    }

    #[inline]
    fn scalar(&mut self, node: &Node) -> Decoded<Scalar<'_>> {
        let value = self.raw(node)?;
        let coding = &node.protobuf.coding;
        let number = || number_of(value, coding.wire_type());
        Ok(match coding {
            Coding::Boolean => Scalar::Boolean(number()? != 0),
            Coding::Int32 | Coding::SignedFixed32 => Scalar::Int((number()? as i32).into()),
            Coding::Int64 | Coding::SignedFixed64 => Scalar::Int(number()? as i64),
            Coding::Unsigned | Coding::Fixed32 | Coding::Fixed64 => self.unsigned(number()?),
            Coding::ZigZag => Scalar::Int(from_zigzag(number()?)),
            Coding::Float => Scalar::Float(f32::from_bits(number()? as u32).into()),
            Coding::Double => Scalar::Float(f64::from_bits(number()?)),
            Coding::Text => Scalar::Text(text_of(value)?),
            Coding::Bytes => Scalar::Bytes(bytes_of(value)?),
            Coding::Enum(numbers) => self.symbol(node, numbers, number()?)?,
            Coding::Timestamp => self.timestamp(bytes_of(value)?)?,
            Coding::Decimal => self.decimal(node, bytes_of(value)?)?,
            Coding::Message | Coding::Repeated => return Err(malformed()),
        })
    }

    fn items(&mut self, mut each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        let Slot::Repeated { mut message, number, item } = self.slots[self.current] else { return Err(malformed()) };
        while !message.is_empty() {
            match read_field(&mut message)? {
                (other, _) if other != number => {}
                (_, Raw::Bytes(mut packed)) if item != WireType::Delimited => {
                    while !packed.is_empty() {
                        self.visit(Some(read_raw(&mut packed, item)?), &mut each)?;
                    }
                }
                (_, raw) => self.visit(Some(raw), &mut each)?,
            }
        }
        Ok(())
    }

    fn entries(&mut self, mut each: impl FnMut(&mut Self, &str) -> Decoded<()>) -> Decoded<()> {
        self.items(|input| {
            let Slot::One(Raw::Bytes(entry)) = input.slots[input.current] else { return Err(malformed()) };
            let [key, value] = first_fields(entry)?;
            let key = text_of(key)?;
            input.visit(value, |input| each(input, key))
        })
    }

    #[inline]
    fn fields(
        &mut self,
        node: &Node,
        unknown: impl Fn(&str) -> Decoded<()>,
        mut each: impl FnMut(&mut Self, usize) -> Decoded<()>,
    ) -> Decoded<()> {
        let Wire::Struct(fields) = &node.wire else { return Err(malformed()) };
        let mut message = bytes_of(self.raw(node)?)?;
        let first_slot = self.slots.len();
        self.slots.extend(fields.iter().map(|field| empty_slot(field, message)));
        let mut at = 0;
        while !message.is_empty() {
            let (number, raw) = read_field(&mut message)?;
            let Some(found) = find(fields, at, number) else {
                unknown(&number.to_string())?;
                continue;
            };
            at = found;
            if let oneof @ Some(_) = fields[at].node.protobuf.oneof {
                // Of the fields of a `oneof`, the last counts.
                for other in
                    (0..fields.len()).filter(|&other| other != at && fields[other].node.protobuf.oneof == oneof)
                {
                    self.slots[first_slot + other] = Slot::Absent;
                }
            }
            match &mut self.slots[first_slot + at] {
                Slot::Repeated { .. } => {}
                // Of a plain value the last counts. The parts of a message would have to be merged.
                Slot::One(_) if fields[at].node.protobuf.coding == Coding::Message => {
                    return Err(DecodeError::new("a field comes twice"));
                }
                slot => *slot = Slot::One(raw),
            }
        }
        (0..fields.len()).try_for_each(|at| {
            self.current = first_slot + at;
            each(self, at)
        })
    }

    #[inline]
    fn skip(&mut self, _: &Node) -> Decoded<()> {
        Ok(())
    }

    fn mark(&self) -> usize {
        self.current
    }

    fn rewind(&mut self, mark: usize) {
        self.current = mark;
    }

    fn finish(&mut self) -> Decoded<()> {
        Ok(())
    }
}
