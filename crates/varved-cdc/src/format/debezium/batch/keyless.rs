//! The records of a source table that has no key.
//!
//! Each gets an id of its own, which stands in for the key of the row that it adds. Only the writer can tell which
//! stored row an update or a delete means, so those keep all of their old row.

use varved_core::DeadLetter;
use varved_core::changes::{Event, Note, Op, Sending};
use varved_core::position;
use xxhash_rust::xxh3::xxh3_64;

use super::super::transactions;
use super::{BatchBuilder, Bodies};

use crate::encoding::{Cell, DecodeError, Decoded};
use crate::records::{RUN_HEADER, Record};

impl BatchBuilder<'_> {
    /// Fills the key's column. An id begins with the source's time, so that new rows go to the newest file group.
    pub(super) fn add_row_id(&mut self, record: &Record<'_>) -> Decoded<()> {
        let position = self.position.text();
        let time_ms = position::time_ms(position).unwrap_or(0);
        // Offsets start again in a topic that is made anew, so the position is part of the hash.
        let origin = format!("{} {} {}", record.partition, record.offset, position.unwrap_or_default());
        let id = format!("{time_ms:011x}{:016x}", xxh3_64(origin.as_bytes()));
        self.columns[self.shape.key_columns[0]].push(Cell::Bytes(id.as_bytes()))
    }

    /// A hash of the plain values of the row that has just been read. Those of hashed columns stay out, as it is stored.
    fn row_hash(&self) -> u64 {
        let is_counted = |at: &usize| !self.shape.key_columns.contains(at) && !self.shape.hashed.contains(at);
        let cells = (0..self.columns.len()).filter(is_counted).map(|at| self.columns[at].cell(self.events.len()));
        xxh3_64(format!("{:?}", Vec::from_iter(cells)).as_bytes())
    }

    pub(super) fn keyless_note(
        &self,
        record: &Record<'_>,
        bodies: Bodies<'_, '_>,
        event: &Event,
        unavailable: Vec<String>,
    ) -> Decoded<Note> {
        let lacks_old_row = || {
            DecodeError::incomplete(
                "it changes a row of a table with no key, and lacks the old row; give the source table REPLICA IDENTITY FULL",
            )
        };
        if event.lacks_old_row || (event.op == Op::Delete && !event.has_deleted_row) {
            return Err(lacks_old_row());
        }
        let shape = self.shape.value.as_ref().ok_or_else(lacks_old_row)?;
        let mut former_key = None;
        if event.is_update {
            let old_row = self.read_before(bodies, &shape.for_upsert).and_then(Self::into_row);
            former_key = Some(old_row.ok_or_else(|| DecodeError::new("its `before` cannot be read"))?);
        }
        let envelope = bodies.value.zip(shape.envelope.as_ref());
        let sending = Sending {
            row_hash: self.row_hash(),
            value_hash: xxh3_64(record.value.unwrap_or_default()),
            run: record.header(RUN_HEADER).map(xxh3_64),
            order: envelope.and_then(|(body, envelope)| transactions::order_in(body, &envelope.node)),
        };
        // The row that a record finds no match for may have been erased, so its letter keeps no bytes.
        let letter = event.letter(&self.debezium.settings.topic, String::new());
        let letter = DeadLetter { key_fingerprint: None, ..letter };
        Ok(Note { letter, unavailable, former_key, sending: Some(sending), ..Note::default() })
    }
}
