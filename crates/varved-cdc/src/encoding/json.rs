//! A strict JSON reader that is steered by a schema.
//!
//! Converters write fields in the schema's order and without spaces, so the next field is first looked for by one
//! comparison of bytes. Any other order or spacing works too.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;

use super::{
    Cell, DecodeError, Decoded, Field, Input, Label, Logical, MAX_DEPTH, MAX_SCHEMA_DEPTH, Node, Scalar, Values, Wire,
    utf8, words,
};

pub(crate) struct JsonInput<'a> {
    text: &'a str,
    at: usize,
    /// The last string that had escapes, without them.
    unescaped: String,
    /// Whether `unescaped` has U+FFFD in place of half a surrogate pair.
    has_replaced: bool,
    /// The bytes of the last base64 string.
    decoded: Vec<u8>,
}

impl<'a> JsonInput<'a> {
    pub fn new(bytes: &'a [u8]) -> Decoded<Self> {
        utf8(bytes).map(Self::of_text)
    }

    pub fn of_text(text: &'a str) -> Self {
        Self { text, at: 0, unescaped: String::new(), has_replaced: false, decoded: Vec::new() }
    }

    #[cold]
    fn expected(&self, what: &str) -> DecodeError {
        if self.at >= self.text.len() {
            return DecodeError::new(format!("invalid JSON: it ends where {what} should follow"));
        }
        DecodeError::new(format!("invalid JSON: expected {what} at byte {}", self.at))
    }

    #[inline]
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// The next byte after any spaces, or 0 at the end.
    #[inline(always)]
    fn peek(&mut self) -> u8 {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(&byte) if byte > b' ' => return byte,
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.at += 1,
                _ => return 0,
            }
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        // Not `at += usize::from(found)`: where a caller branches on `found` too, optimised builds of Rust 1.95 lose
        // it.
        if self.peek() != byte {
            return false;
        }
        self.at += 1;
        true
    }

    #[inline(always)]
    fn require(&mut self, byte: u8, what: &str) -> Decoded<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.expected(what)) }
    }

    #[inline(always)]
    fn word(&mut self, word: &str) -> Decoded<()> {
        if !self.rest().starts_with(word.as_bytes()) {
            return Err(self.expected("a value"));
        }
        self.at += word.len();
        Ok(())
    }

    /// Walks an array's or an object's members.
    #[inline]
    fn members(&mut self, [open, close]: [u8; 2], mut each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.require(open, if open == b'[' { "an array" } else { "an object" })?;
        if self.eat(close) {
            return Ok(());
        }
        loop {
            each(self)?;
            if !self.eat(b',') {
                return self.require(close, "a comma or a closing bracket");
            }
        }
    }

    /// Moves to the next quote, backslash or control character.
    #[inline(always)]
    fn skip_plain_text(&mut self) {
        self.at += words::plain_text_length(self.rest());
    }

    /// Reads a string. A string with escapes gives `None`, and is left in `self.unescaped` if `keep` is set.
    #[inline(always)]
    fn string(&mut self, keep: bool) -> Decoded<Option<&'a str>> {
        self.require(b'"', "a string")?;
        let start = self.at;
        self.skip_plain_text();
        if self.rest().first() == Some(&b'"') {
            self.at += 1;
            return Ok(Some(&self.text[start..self.at - 1]));
        }
        self.escaped_string(start, keep).map(|()| None)
    }

    #[inline(never)]
    fn escaped_string(&mut self, mut start: usize, keep: bool) -> Decoded<()> {
        self.unescaped.clear();
        self.has_replaced = false;
        loop {
            if keep {
                self.unescaped.push_str(&self.text[start..self.at]);
            }
            match self.rest().first() {
                Some(b'"') => return self.word("\""),
                Some(b'\\') => {
                    let letter = self.escape().ok_or_else(|| self.expected("an escape"))?;
                    if keep {
                        self.unescaped.push(letter);
                    }
                }
                _ => return Err(self.expected("the end of a string")),
            }
            start = self.at;
            self.skip_plain_text();
        }
    }

    fn escape(&mut self) -> Option<char> {
        let plain = match self.rest().get(1)? {
            b'u' => return self.unicode_escape(),
            &byte @ (b'"' | b'\\' | b'/') => char::from(byte),
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            _ => return None,
        };
        self.at += 2;
        Some(plain)
    }

    /// Half of a surrogate pair, which SQL Server allows in text, has no form in UTF-8 and becomes U+FFFD.
    fn unicode_escape(&mut self) -> Option<char> {
        let first = self.code_unit()?;
        if let Some(letter) = char::from_u32(first.into()) {
            return Some(letter);
        }
        let after_first = self.at;
        if let Some(Ok(letter)) = self.code_unit().and_then(|second| char::decode_utf16([first, second]).next()) {
            return Some(letter);
        }
        self.at = after_first;
        self.has_replaced = true;
        Some(char::REPLACEMENT_CHARACTER)
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digits = self.rest().strip_prefix(b"\\u")?.get(..4)?;
        let unit =
            digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))?;
        self.at += 6;
        Some(unit)
    }

    /// Reads digits, and returns their value, which may have wrapped, and their count.
    #[inline(always)]
    fn digits(&mut self) -> Decoded<(u64, usize)> {
        let (value, count) = words::leading_digits(self.rest());
        self.at += count;
        if count == 0 { Err(self.expected("a value")) } else { Ok((value, count)) }
    }

    #[inline(always)]
    fn number(&mut self) -> Decoded<Scalar<'a>> {
        let start = self.at;
        let is_negative = self.rest().first() == Some(&b'-');
        self.at += usize::from(is_negative);
        let leads_with_zero = self.rest().first() == Some(&b'0');
        let (value, count) = self.digits()?;
        if leads_with_zero && count > 1 {
            return Err(self.expected("a number without leading zeros"));
        }
        let whole_end = self.at;
        if self.rest().first() == Some(&b'.') {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.rest().first(), Some(b'e' | b'E')) {
            self.at += 1 + usize::from(matches!(self.rest().get(1), Some(b'+' | b'-')));
            self.digits()?;
        }
        // Any 18 digits fit an `i64`. `-0` stays text, so that a float keeps its sign.
        if self.at == whole_end && count <= 18 && !(is_negative && value == 0) {
            return Ok(Scalar::Int(if is_negative { -(value as i64) } else { value as i64 }));
        }
        Ok(Scalar::Number(&self.text[start..self.at]))
    }

    #[inline(always)]
    fn skip_value(&mut self, levels_left: usize) -> Decoded<()> {
        match self.peek() {
            b'"' => self.string(false).map(drop),
            b'{' | b'[' => self.skip_nested(levels_left),
            b't' => self.word("true"),
            b'f' => self.word("false"),
            b'n' => self.word("null"),
            _ => self.number().map(drop),
        }
    }

    fn skip_nested(&mut self, levels_left: usize) -> Decoded<()> {
        let levels_left = levels_left.checked_sub(1).ok_or_else(DecodeError::too_deep)?;
        if self.peek() == b'[' {
            return self.members(*b"[]", |input| input.skip_value(levels_left));
        }
        self.members(*b"{}", |input| {
            input.string(false)?;
            input.require(b':', "a colon")?;
            input.skip_value(levels_left)
        })
    }

    /// The next value, as it is written.
    pub fn raw_value(&mut self) -> Decoded<&'a str> {
        self.raw(MAX_DEPTH)
    }

    /// The next value as it is written, if it is a schema, which may nest deeper than other values.
    pub fn raw_schema(&mut self) -> Decoded<&'a str> {
        self.raw(MAX_SCHEMA_DEPTH)
    }

    /// The next value as it is written, if it is this valid object. Comparing is much faster than parsing it again.
    #[inline]
    pub fn known_object(&mut self, object: &str) -> Option<&'a str> {
        let is_next = object.starts_with('{') && self.rest().starts_with(object.as_bytes());
        let found = is_next.then(|| &self.text[self.at..self.at + object.len()])?;
        self.at += found.len();
        Some(found)
    }

    /// Calls `each` at the value of every member of an object. Names are kept as they are written, with their quotes,
    /// so that nothing is copied.
    #[inline]
    pub fn raw_entries(&mut self, mut each: impl FnMut(&mut Self, &'a str) -> Decoded<()>) -> Decoded<()> {
        self.members(*b"{}", |input| {
            input.peek();
            let start = input.at;
            input.string(false)?;
            let name = &input.text[start..input.at];
            input.require(b':', "a colon")?;
            each(input, name)
        })
    }

    fn raw(&mut self, levels: usize) -> Decoded<&'a str> {
        self.peek();
        let start = self.at;
        self.skip_value(levels)?;
        Ok(&self.text[start..self.at])
    }

    /// Parses a schema. `serde_json` stops at 127 levels, which are too few for an envelope around the deepest column.
    pub fn schema(text: &'a str) -> Decoded<Value> {
        let mut input = Self::of_text(text);
        let schema = input.tree(MAX_SCHEMA_DEPTH)?;
        input.finish()?;
        Ok(schema)
    }

    fn tree(&mut self, levels_left: usize) -> Decoded<Value> {
        let levels_inside = || levels_left.checked_sub(1).ok_or_else(DecodeError::schema_too_deep);
        match self.peek() {
            b'[' => {
                let mut items = Vec::new();
                self.items(|input| input.tree(levels_inside()?).map(|item| items.push(item)))?;
                Ok(items.into())
            }
            b'{' => {
                let mut object = serde_json::Map::new();
                self.entries(|input, name| {
                    object.insert(name.into(), input.tree(levels_inside()?)?);
                    Ok(())
                })?;
                Ok(object.into())
            }
            b'"' => Ok(self.string(true)?.unwrap_or(&self.unescaped).into()),
            _ => self.raw_value()?.parse().map_err(|_| self.expected("a number within range")),
        }
    }
}

/// Finds a field by its name, at a cost that does not grow with the width of the struct.
#[derive(Default)]
struct FieldIndex<'n>(Option<HashMap<&'n str, usize>>);

impl<'n> FieldIndex<'n> {
    /// Up to this many fields, a search is faster than making a map.
    const FEW: usize = 128;

    #[inline]
    fn find(&mut self, fields: &'n [Field], likely: usize, name: &str) -> Option<usize> {
        if fields.get(likely).is_some_and(|field| field.name == name) {
            return Some(likely);
        }
        if fields.len() <= Self::FEW {
            return fields.iter().position(|field| field.name == name);
        }
        let by_name = || fields.iter().enumerate().map(|(at, field)| (field.name.as_str(), at)).collect();
        self.0.get_or_insert_with(by_name).get(name).copied()
    }
}

impl Input for JsonInput<'_> {
    #[inline(always)]
    fn is_null(&mut self, _: &Node) -> Decoded<bool> {
        if self.peek() == b'n' { self.word("null").map(|()| true) } else { Ok(false) }
    }

    #[inline(always)]
    fn scalar(&mut self, node: &Node) -> Decoded<Scalar<'_>> {
        match self.peek() {
            b'"' => {
                let text = match self.string(true)? {
                    Some(plain) => plain,
                    None if node.is_key && self.has_replaced => {
                        return Err(DecodeError::new("it holds half of a surrogate pair, which no key can"));
                    }
                    None => &self.unescaped,
                };
                if !matches!(node.wire, Wire::Bytes | Wire::Fixed(_)) {
                    return Ok(Scalar::Text(text));
                }
                self.decoded.clear();
                BASE64.decode_vec(text, &mut self.decoded).map_err(|_| DecodeError::new("it is not base64"))?;
                Ok(Scalar::Bytes(&self.decoded))
            }
            b't' => self.word("true").map(|()| Scalar::Boolean(true)),
            b'f' => self.word("false").map(|()| Scalar::Boolean(false)),
            b'{' | b'[' if matches!(node.wire, Wire::Untyped) => self.raw_value().map(Scalar::Text),
            b'{' | b'[' => Err(DecodeError::new("it is an object or an array, where a plain value should be")),
            _ => self.number(),
        }
    }

    fn items(&mut self, each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.members(*b"[]", each)
    }

    fn entries(&mut self, mut each: impl FnMut(&mut Self, &str) -> Decoded<()>) -> Decoded<()> {
        self.members(*b"{}", |input| {
            let plain = input.string(true)?;
            let unescaped = std::mem::take(&mut input.unescaped);
            input.require(b':', "a colon")?;
            each(input, plain.unwrap_or(&unescaped))
        })
    }

    #[inline]
    fn fields(
        &mut self,
        node: &Node,
        unknown: impl Fn(&str) -> Decoded<()>,
        mut each: impl FnMut(&mut Self, usize) -> Decoded<()>,
    ) -> Decoded<()> {
        let fields = node.fields();
        let mut next = 0;
        if matches!(node.wire, Wire::Pair(_)) {
            return self.items(|input| {
                next += 1;
                if next > fields.len() { Err(input.expected("a key and a value alone")) } else { each(input, next - 1) }
            });
        }
        let mut index = FieldIndex::default();
        self.members(*b"{}", |input| {
            if !fields.get(next).is_some_and(|field| input.skip_label(&field.label)) {
                let plain = input.string(true)?;
                input.require(b':', "a colon")?;
                let name = plain.unwrap_or(&input.unescaped);
                let Some(found) = index.find(fields, next, name) else {
                    return unknown(name).and_then(|()| input.skip_value(MAX_DEPTH));
                };
                next = found;
            }
            next += 1;
            each(input, next - 1)
        })
    }

    #[inline]
    fn skip(&mut self, _: &Node) -> Decoded<()> {
        self.skip_value(MAX_DEPTH)
    }

    #[inline(always)]
    fn plain_cell(&mut self, node: &Node, column: &Values) -> Option<Cell<'_>> {
        if !matches!(node.logical, Logical::Plain | Logical::Declared(_)) {
            return None;
        }
        match (column, self.rest()) {
            (Values::Bytes { .. }, [b'"', rest @ ..]) if matches!(node.wire, Wire::Text | Wire::Untyped) => {
                let (text, [b'"', ..]) = rest.split_at(words::plain_text_length(rest)) else { return None };
                self.at += text.len() + 2;
                Some(Cell::Bytes(text))
            }
            (Values::Int(_) | Values::Long(_), rest @ [b'1'..=b'9', ..]) => {
                // Any 18 digits fit an `i64`.
                let (number, count @ ..=18) = words::leading_digits(rest) else { return None };
                let (b',' | b'}') = rest.get(count)? else { return None };
                self.at += count;
                Some(Cell::Int(number as i64))
            }
            _ => None,
        }
    }

    fn json(&self) -> Option<&[u8]> {
        Some(self.text.as_bytes())
    }

    #[inline(always)]
    fn skip_label(&mut self, label: &Label) -> bool {
        let Some(rest) = label.strip_from(self.rest()) else { return false };
        self.at = self.text.len() - rest.len();
        true
    }

    fn mark(&self) -> usize {
        self.at
    }

    fn rewind(&mut self, mark: usize) {
        self.at = mark;
    }

    fn finish(&mut self) -> Decoded<()> {
        self.peek();
        if self.at == self.text.len() { Ok(()) } else { Err(self.expected("the end")) }
    }
}
