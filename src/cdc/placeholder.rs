//! Recognises what Debezium sends in place of a value that the database left out.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use md5::{Digest, Md5};

use super::column::{Cell, ColumnBuilder, Values};
use crate::env::spell_uuid;

pub struct Placeholder {
    bytes: Vec<u8>,
    /// Its spellings in a text column: itself, a binary column in base64 mode, and an hstore as JSON.
    texts: [Vec<u8>; 3],
    /// Its spelling in an array of UUIDs.
    uuid: Vec<u8>,
}

impl Placeholder {
    pub fn new(bytes: Vec<u8>) -> Self {
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let hstore = serde_json::json!({&text: &text}).to_string();
        let uuid = spell_uuid(u128::from_be_bytes(Md5::digest(&bytes).into()), 3).into();
        Self { texts: [bytes.clone(), BASE64.encode(&bytes).into(), hstore.into()], uuid, bytes }
    }

    #[inline]
    pub fn is_at(&self, column: &ColumnBuilder, row: usize) -> bool {
        match (&column.values, column.cell(row)) {
            (_, Some(Cell::Bytes(value))) => self.texts.iter().any(|text| text == value),
            (Values::List { ends, items }, _) if column.is_valid(row) => {
                self.is_list(items, ends[row] as usize..ends[row + 1] as usize)
            }
            _ => false,
        }
    }

    fn is_list(&self, items: &ColumnBuilder, range: std::ops::Range<usize>) -> bool {
        let is_alone = range.len() == 1;
        match &items.values {
            Values::Bytes { .. } => {
                is_alone && (self.is_at(items, range.start) || items.cell(range.start) == Some(Cell::Bytes(&self.uuid)))
            }
            // An hstore as a map.
            Values::Struct(entry) => is_alone && entry.iter().all(|half| self.is_at(half, range.start)),
            // Java's bytes have a sign.
            _ => range
                .map(|item| items.cell(item))
                .eq(self.bytes.iter().map(|&byte| Some(Cell::Int((byte as i8).into())))),
        }
    }
}
