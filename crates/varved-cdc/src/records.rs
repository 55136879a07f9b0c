//! Kafka records as they came, many to one buffer.

use std::ops::Range;

/// Debezium sends a change of key as a delete and a create. Each has a header that holds the other's key.
pub(crate) const NEW_KEY_HEADER: &str = "__debezium.newkey";
pub(crate) const OLD_KEY_HEADER: &str = "__debezium.oldkey";
/// An id that is new at each start of the connector.
pub(crate) const RUN_HEADER: &str = "__debezium.context.runId";

/// The most bytes of records that are decoded as one job.
pub const FULL_CHUNK_BYTES: usize = 1 << 20;

/// Whether decoding reads a header of a record, which may have a key. Sources drop the others.
pub fn is_wanted_header(name: &[u8], has_key: bool) -> bool {
    let is_key_change = [NEW_KEY_HEADER, OLD_KEY_HEADER].iter().any(|wanted| wanted.as_bytes() == name);
    let is_run = !has_key && name == RUN_HEADER.as_bytes();
    is_key_change || is_run || name.ends_with(b"_schema_id") || name.starts_with(b"apicurio.")
}

pub type Headers = Vec<(String, Vec<u8>)>;

/// One of the two halves of a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Key,
    Value,
}

/// A chunk of records of one topic, in the order of reading.
#[derive(Debug, Default)]
pub struct Records {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
}

/// A record whose key and value are ranges of the chunk's buffer.
#[derive(Debug)]
struct Slot {
    partition: i32,
    offset: i64,
    timestamp_ms: Option<i64>,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    headers: Headers,
    is_marker: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    /// Kafka's timestamp for the record, which is usually when its producer sent it.
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(String, Vec<u8>)],
    /// Whether this only stands for offsets that hold no record, such as a transaction's end.
    pub is_marker: bool,
}

impl<'a> Record<'a> {
    pub(crate) fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.headers.iter().rfind(|(found, _)| found == name).map(|(_, value)| &value[..])
    }
}

impl Records {
    /// An empty chunk, with room for about as many records as this one has. The room shrinks only by an eighth at a time,
    /// since a short chunk is often followed by a full one, and growing a buffer copies it.
    pub fn empty_like(&self) -> Self {
        let room = |used: usize, capacity: usize| (used + used / 16).max(capacity - capacity / 8);
        Self {
            bytes: Vec::with_capacity(room(self.bytes.len(), self.bytes.capacity().min(FULL_CHUNK_BYTES))),
            slots: Vec::with_capacity(room(self.slots.len(), self.slots.capacity())),
        }
    }

    pub fn push(&mut self, record: Record<'_>) {
        let mut append = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        let key = record.key.map(&mut append);
        let value = record.value.map(&mut append);
        let Record { partition, offset, timestamp_ms, headers, is_marker, .. } = record;
        self.slots.push(Slot { partition, offset, timestamp_ms, key, value, headers: headers.to_vec(), is_marker });
    }

    pub fn push_marker(&mut self, partition: i32, offset: i64) {
        self.push(Record { partition, offset, is_marker: true, ..Record::default() });
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The memory that the records take, apart from their headers.
    pub fn bytes(&self) -> usize {
        self.bytes.len() + self.slots.len() * size_of::<Slot>()
    }

    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        self.slots.iter().map(|slot| Record {
            partition: slot.partition,
            offset: slot.offset,
            timestamp_ms: slot.timestamp_ms,
            key: slot.key.clone().map(|range| &self.bytes[range]),
            value: slot.value.clone().map(|range| &self.bytes[range]),
            headers: &slot.headers,
            is_marker: slot.is_marker,
        })
    }
}
