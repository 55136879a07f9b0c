//! A reader of one Avro datum.

use varved_core::varint::{read_bytes, read_long};

use super::{DecodeError, Decoded, Input, Node, Scalar, Wire, utf8};

pub(crate) struct AvroInput<'a> {
    whole: &'a [u8],
    rest: &'a [u8],
    /// A budget of items. An item can take no bytes at all, so a short message could otherwise claim billions of them.
    items_left: usize,
    /// The last symbol of an enum, which `scalar` lends out.
    symbol: String,
}

#[cold]
fn malformed() -> DecodeError {
    DecodeError::new("invalid Avro: it does not fit its schema")
}

impl<'a> AvroInput<'a> {
    pub fn new(datum: &'a [u8]) -> Self {
        // A delete's row is read twice, so each item may be counted twice.
        Self { whole: datum, rest: datum, items_left: 2 * datum.len(), symbol: String::new() }
    }

    #[inline]
    fn long(&mut self) -> Decoded<i64> {
        read_long(&mut self.rest).ok_or_else(malformed)
    }

    #[inline]
    fn bytes(&mut self) -> Decoded<&'a [u8]> {
        read_bytes(&mut self.rest).ok_or_else(malformed)
    }

    #[inline]
    fn text(&mut self) -> Decoded<&'a str> {
        utf8(self.bytes()?)
    }

    fn fixed<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        self.rest.split_off(..N).and_then(|bytes| bytes.try_into().ok()).ok_or_else(malformed)
    }

    /// Reads an index, and returns the enum's symbol or the union's branch that it names.
    fn choose<'b, T>(&mut self, among: &'b [T]) -> Decoded<&'b T> {
        usize::try_from(self.long()?).ok().and_then(|at| among.get(at)).ok_or_else(malformed)
    }
}

impl Input for AvroInput<'_> {
    #[inline]
    fn is_null(&mut self, node: &Node) -> Decoded<bool> {
        let Some(null_branch) = node.null_branch else { return Ok(matches!(node.wire, Wire::Null)) };
        match self.long()? {
            branch @ (0 | 1) => Ok(branch == null_branch),
            _ => Err(malformed()),
        }
    }

    #[inline]
    fn scalar(&mut self, node: &Node) -> Decoded<Scalar<'_>> {
        Ok(match &node.wire {
            Wire::Boolean => match self.fixed()? {
                [byte @ (0 | 1)] => Scalar::Boolean(byte == 1),
                _ => return Err(malformed()),
            },
            Wire::Int | Wire::Long => Scalar::Int(self.long()?),
            Wire::Float => Scalar::Float(f32::from_le_bytes(self.fixed()?).into()),
            Wire::Double => Scalar::Float(f64::from_le_bytes(self.fixed()?)),
            Wire::Text => Scalar::Text(self.text()?),
            Wire::Bytes => Scalar::Bytes(self.bytes()?),
            Wire::Fixed(size) => Scalar::Bytes(self.rest.split_off(..*size).ok_or_else(malformed)?),
            Wire::Enum(symbols) => {
                let symbol = self.choose(symbols)?;
                self.symbol.clone_from(symbol);
                Scalar::Text(&self.symbol)
            }
            _ => return Err(malformed()),
        })
    }

    fn items(&mut self, mut each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        loop {
            let count = self.long()?;
            if count == 0 {
                return Ok(());
            }
            if count < 0 {
                // A negative count is followed by the block's size in bytes.
                self.long()?;
            }
            let count = usize::try_from(count.unsigned_abs()).map_err(|_| malformed())?;
            self.items_left = self.items_left.checked_sub(count).ok_or_else(malformed)?;
            (0..count).try_for_each(|_| each(self))?;
        }
    }

    fn entries(&mut self, mut each: impl FnMut(&mut Self, &str) -> Decoded<()>) -> Decoded<()> {
        self.items(|input| input.text().and_then(|key| each(input, key)))
    }

    #[inline]
    fn fields(
        &mut self,
        node: &Node,
        _: impl Fn(&str) -> Decoded<()>,
        mut each: impl FnMut(&mut Self, usize) -> Decoded<()>,
    ) -> Decoded<()> {
        let Wire::Struct(fields) = &node.wire else { return Err(malformed()) };
        (0..fields.len()).try_for_each(|at| each(self, at))
    }

    fn skip(&mut self, node: &Node) -> Decoded<()> {
        if self.is_null(node)? {
            return Ok(());
        }
        match &node.wire {
            Wire::Text | Wire::Bytes => self.bytes().map(drop),
            Wire::Array(item) => self.items(|input| input.skip(item)),
            Wire::Map(value) => self.entries(|input, _| input.skip(value)),
            Wire::Struct(fields) => fields.iter().try_for_each(|field| self.skip(&field.node)),
            Wire::Union(branches) => self.choose(branches).and_then(|branch| self.skip(branch)),
            _ => self.scalar(node).map(drop),
        }
    }

    fn mark(&self) -> usize {
        self.whole.len() - self.rest.len()
    }

    fn rewind(&mut self, mark: usize) {
        self.rest = &self.whole[mark..];
    }

    fn finish(&mut self) -> Decoded<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(malformed()) }
    }
}
