//! Notes: what the writer must know of the few records that cannot be stored without a look at the table.
//!
//! Such a record has placeholders in it, changes its key, or has a key that two of the source's rows may share.

use std::sync::Arc;

use varved_core::DeadLetter;
use varved_core::changes::{ChangeBatch, Event, KeyDoubt, Note, Op};
use xxhash_rust::xxh3::xxh3_64;

use super::{BatchBuilder, Bodies};
use crate::encoding::{Body, DecodeError, Wire, json_object};
use crate::format::debezium::envelope::RowReader;
use crate::format::debezium::shape::Targets;
use crate::records::{OLD_KEY_HEADER, Record};

impl BatchBuilder<'_> {
    /// The note of the record that has just been read, if it needs one. `unavailable` are its columns with
    /// placeholders.
    #[inline]
    pub(super) fn note(
        &self,
        record: &Record<'_>,
        bodies: Bodies<'_, '_>,
        event: &Event,
        has_old_row: bool,
        unavailable: Vec<String>,
    ) -> Option<Arc<Note>> {
        // A rollup counts an update under its new key, and leaves what it has counted under the old one.
        let follows_keys = self.debezium.settings.rollup.is_empty();
        let may_change_key = follows_keys && event.is_update && has_old_row && !self.has_whole_kafka_key(bodies);
        let former_key = if may_change_key { self.former_key(bodies) } else { None };
        let key_doubt = self.key_doubt(event, former_key.is_some());
        let old_key_header = if event.op == Op::Upsert { record.header(OLD_KEY_HEADER) } else { None };
        let old_key = old_key_header.and_then(|header| self.key_in_header(header));
        if former_key.is_none() && key_doubt.is_none() && old_key.is_none() && unavailable.is_empty() {
            return None;
        }
        // The writer gives the reason, if it has to refuse the record.
        let letter = self.dead_letter(record, &DecodeError::new(""));
        Some(Arc::new(Note { letter, unavailable, old_key, former_key, key_doubt, ..Note::default() }))
    }

    pub(super) fn dead_letter(&self, record: &Record<'_>, error: &DecodeError) -> DeadLetter {
        let key_fingerprint = record.key.map(|_| self.key_fingerprint(record));
        let position = self.position.text().map(String::from);
        DeadLetter { key_fingerprint, position, ..self.debezium.dead_letter(record, error) }
    }

    #[inline]
    pub(super) fn key_fingerprint(&self, record: &Record<'_>) -> u64 {
        match (record.key, &self.debezium.hash_key) {
            (None, _) => 0,
            (Some(key), None) => xxh3_64(key),
            // Dead letters keep the fingerprint, and a plain hash would let guesses of a hashed key be tested.
            (Some(key), Some(secret)) => xxh3_64(aws_lc_rs::hmac::sign(secret, key).as_ref()),
        }
    }

    pub(super) fn has_whole_kafka_key(&self, bodies: Bodies<'_, '_>) -> bool {
        bodies.key.is_some() && self.shape.key.as_ref().is_some_and(|key| key.is_complete)
    }

    #[inline]
    pub(super) fn placeholder_columns(&self) -> Vec<String> {
        let row = self.events.len();
        let columns = self.shape.large_columns.iter();
        let unavailable = columns.filter(|&&at| self.debezium.placeholder.is_at(&self.columns[at], row));
        unavailable.map(|&at| self.shape.columns[at].name.clone()).collect()
    }

    /// Why the record's key may not name one row of the source, if there is a reason.
    #[inline]
    fn key_doubt(&self, event: &Event, changes_key: bool) -> Option<KeyDoubt> {
        let row = self.events.len();
        // With `ordering_field` or a rollup, many of the source's rows are meant to share a key.
        let must_be_unique = !self.debezium.settings.reads_stored_rows();
        if event.op == Op::Tombstone {
            if self.shape.key.as_ref().is_some_and(|key| !matches!(key.node.wire, Wire::Struct(_))) {
                return Some(KeyDoubt::Plain);
            }
        } else if (must_be_unique || changes_key)
            && let Some(identity) = &self.shape.identity
        {
            return Some(KeyDoubt::Configured(identity.clone()));
        }
        let has_null_part = self.shape.key_columns.iter().any(|&at| !self.columns[at].is_valid(row));
        (must_be_unique && has_null_part).then_some(KeyDoubt::NullPart)
    }

    /// The delete of the key that an update's `before` has, if its `after` has another.
    fn former_key(&self, bodies: Bodies<'_, '_>) -> Option<ChangeBatch> {
        let key_columns = &self.shape.key_columns;
        let all_columns = &self.shape.value.as_ref()?.for_upsert;
        let targets: Targets = all_columns.iter().map(|target| target.filter(|at| key_columns.contains(at))).collect();
        let old = self.read_before(bodies, &targets)?;
        let cell_before = |at: &usize| old.columns[*at].cell(0);
        let is_sent = key_columns.iter().any(|at| cell_before(at).is_some());
        let is_changed = key_columns.iter().any(|at| cell_before(at) != self.columns[*at].cell(self.events.len()));
        if is_sent && is_changed { old.into_row() } else { None }
    }

    /// A builder of its own, whose one row holds these columns of the record's `before`.
    pub(super) fn read_before(&self, bodies: Bodies<'_, '_>, targets: &Targets) -> Option<Self> {
        let mut one_row = Self::new(self.debezium, self.shape.clone(), 1);
        let mut reader = RowReader::new(&self.debezium.settings, &self.shape, &mut one_row.columns, 0);
        reader.read_old_row(self.shape.value.as_ref()?, bodies.value?, targets).ok()?;
        if let Some((body, key)) = bodies.key.zip(self.shape.key.as_ref()) {
            reader.read_missing_key_columns(key, body).ok()?;
        }
        Some(one_row)
    }

    /// The sort key and the hash of the key in a header, which is JSON whatever the messages are.
    fn key_in_header(&self, header: &[u8]) -> Option<(Vec<u8>, u64)> {
        let members = json_object::members(header).ok()?;
        let json = json_object::schema_and_payload(&members).map_or(header, |(_, payload)| payload.as_bytes());
        let body = Body::Json(json.into());
        let key = self.shape.key.as_ref().filter(|key| key.is_complete)?;
        let mut one_row = Self::new(self.debezium, self.shape.clone(), 1);
        RowReader::new(&self.debezium.settings, &self.shape, &mut one_row.columns, 0)
            .read_key(key, &body, &key.targets)
            .ok()?;
        let changes = one_row.into_row()?;
        Some((changes.sort_keys.value(0).to_vec(), changes.key_hash(0)?))
    }

    pub(super) fn into_row(mut self) -> Option<ChangeBatch> {
        self.has_accepted = true;
        self.add(Event::new(0, 0, Op::Delete));
        let (row, misfits) = self.finish().ok()?;
        misfits.is_empty().then_some(row)
    }
}
