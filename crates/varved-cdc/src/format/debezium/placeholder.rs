//! Recognises what Debezium sends in place of a value that the database left out.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use md5::{Digest, Md5};
use varved_core::schema::decimal;

use crate::encoding::{Cell, ColumnBuilder, Values};

/// The connector's `unavailable.value.placeholder`, in each spelling that a column can give it.
pub(crate) struct Placeholder {
    bytes: Vec<u8>,
    /// Its spellings in a text column: its bytes as Java reads them, with U+FFFD for what is no UTF-8; a binary column
    /// in base64 mode; and an hstore as JSON.
    texts: [Vec<u8>; 3],
    /// Its spelling in an array of UUIDs.
    uuid: Vec<u8>,
}

impl Placeholder {
    pub fn new(bytes: Vec<u8>) -> Self {
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let hstore = serde_json::json!({&text: &text}).to_string();
        let uuid = uuid::Builder::from_md5_bytes(Md5::digest(&bytes).into()).into_uuid().to_string().into();
        Self { texts: [text.into(), BASE64.encode(&bytes).into(), hstore.into()], uuid, bytes }
    }

    /// Whether a column holds the placeholder in this row.
    #[inline]
    pub fn is_at(&self, column: &ColumnBuilder, row: usize) -> bool {
        match (&column.values, column.cell(row)) {
            (_, Some(Cell::Bytes(value))) if column.is_text => self.texts.iter().any(|text| text == value),
            (_, Some(Cell::Bytes(value))) => self.bytes == value,
            (Values::List { ends, items }, _) if column.is_valid(row) => {
                self.is_list(items, ends[row] as usize..ends[row + 1] as usize)
            }
            _ => false,
        }
    }

    fn is_list(&self, items: &ColumnBuilder, range: std::ops::Range<usize>) -> bool {
        let has_one_item = range.len() == 1;
        match &items.values {
            Values::Bytes { .. } if has_one_item => {
                self.is_at(items, range.start) || items.cell(range.start) == Some(Cell::Bytes(&self.uuid))
            }
            // An hstore as a map.
            Values::Struct(entry) => has_one_item && entry.iter().all(|half| self.is_at(half, range.start)),
            // An array of numbers has one for each byte, and Java's bytes have a sign.
            _ => {
                range.len() == self.bytes.len()
                    && range.zip(&self.bytes).all(|(item, &byte)| is_number(items, item, byte as i8))
            }
        }
    }
}

fn is_number(column: &ColumnBuilder, row: usize, number: i8) -> bool {
    match column.cell(row) {
        Some(Cell::Int(value)) => value == i64::from(number),
        Some(Cell::Float(value)) => value == f64::from(number),
        Some(Cell::Decimal(unscaled)) => decimal::shift(number.into(), column.scale.into()) == Some(unscaled),
        // A decimal that is read as text.
        Some(Cell::Bytes(text)) => {
            std::str::from_utf8(text).is_ok_and(|text| decimal::parse(text, 0) == Some(number.into()))
        }
        _ => false,
    }
}
