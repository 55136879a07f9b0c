//! The loop over a chunk's records, which starts a new batch wherever the schemas change.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use varved_core::changes::{ChangeBatch, Op};
use varved_core::{Error, Result};

use super::Debezium;
use super::batch::BatchBuilder;
use super::framing::Framing;
use super::key::Keys;
use super::mongodb::is_document;
use super::shape::KafkaKey;

use crate::encoding::{Body, DecodeError, Decoded};
use crate::format::MAX_RECORD_BYTES;
use crate::records::{Record, Records, Side};

/// What a record turns out to be, once its schemas are found.
enum Opened<'a> {
    Change {
        key: Option<Body<'a>>,
        value: Option<Body<'a>>,
    },
    /// A record about something other than a row.
    Notice,
    /// A tombstone whose key cannot be read. That does no harm if the tombstone only follows a delete.
    TombstoneWithoutKey(DecodeError),
}

pub(crate) fn decode(debezium: &Debezium, records: &Records) -> Result<Vec<ChangeBatch>> {
    let mut keys = Keys::new(debezium.nearest_value_schema(records));
    let mut values = Framing::new(Side::Value);
    let empty_shape = debezium.shape(KafkaKey::Typed(None), None).map_err(Error::internal)?;
    let mut batch = BatchBuilder::new(debezium, Arc::new(empty_shape), 0);
    // Set while the records have schemas that the table cannot take.
    let mut shape_error = None;
    let mut was_keyless = false;
    let mut finished = Vec::new();
    for (number, record) in records.iter().enumerate() {
        if record.is_marker {
            batch.skip(&record);
            continue;
        }
        let (key, value) = match open(debezium, &record, &mut keys, &mut values) {
            Ok(Opened::Change { key, value }) => (key, value),
            Ok(Opened::Notice) => {
                batch.skip(&record);
                continue;
            }
            Ok(Opened::TombstoneWithoutKey(error)) => {
                batch.refuse(&record, &error, Op::Tombstone);
                continue;
            }
            Err(error) => {
                batch.refuse(&record, &error, Op::Refused);
                continue;
            }
        };
        if key.is_some() && !debezium.has_keys.load(Ordering::Relaxed) {
            debezium.has_keys.store(true, Ordering::Relaxed);
        }
        let is_keyless = key.is_none() && debezium.takes_keyless_records();
        if is_keyless && value.is_none() {
            // Debezium follows each delete with a tombstone, even if it has no key to put in it.
            batch.skip(&record);
            continue;
        }
        if keys.has_changed || values.has_changed || is_keyless != was_keyless {
            was_keyless = is_keyless;
            keys.has_changed = false;
            values.has_changed = false;
            let kafka_key = if is_keyless { KafkaKey::Absent } else { KafkaKey::Typed(keys.node.as_deref()) };
            match debezium.shape(kafka_key, values.node.as_deref()) {
                Ok(shape) => {
                    // Only the first batches reserve room for the rest of the chunk, because shapes may alternate.
                    let capacity = if finished.len() <= 1 { records.len() - number } else { 0 };
                    let ended = std::mem::replace(&mut batch, BatchBuilder::new(debezium, Arc::new(shape), capacity));
                    if !ended.is_empty() {
                        finished.push(ended.finish_from(records.iter().take(number))?);
                    }
                    shape_error = None;
                }
                Err(error) => {
                    // The next record may be a tombstone, to which this value's schema must not apply.
                    values.forget();
                    shape_error = Some(error);
                }
            }
        }
        match &shape_error {
            Some(error) => batch.refuse(&record, error, Op::Refused),
            None => batch.push(&record, key.as_ref(), value.as_ref()),
        }
    }
    if !batch.is_empty() {
        finished.push(batch.finish_from(records.iter())?);
    }
    Ok(finished)
}

/// Finds the schemas and the bodies of a record's key and value.
#[inline]
fn open<'a>(debezium: &Debezium, record: &Record<'a>, keys: &mut Keys, values: &mut Framing) -> Decoded<Opened<'a>> {
    let record_bytes = record.key.map_or(0, <[u8]>::len) + record.value.map_or(0, <[u8]>::len);
    if record_bytes > MAX_RECORD_BYTES {
        return Err(DecodeError::too_large());
    }
    let value = values.open(debezium, record)?;
    if let Some(body) = &value {
        if debezium.is_stray_notice(record, body, values) {
            // The next record may be a tombstone, to which this value's schema must not apply.
            values.forget();
            return Ok(Opened::Notice);
        }
        if debezium.declared.is_some() && values.has_own_schema() && !values.node.as_deref().is_some_and(is_document) {
            values.forget();
            return Err(DecodeError::stop(
                "it has a schema, but `columns` is only for JSON without schemas and for MongoDB; take `columns` out of the config",
            ));
        }
    }
    if values.has_changed
        && let Some(node) = &values.node
    {
        keys.set_value_schema(node);
    }
    match keys.open(debezium, record, value.as_ref()) {
        Ok(key) => Ok(Opened::Change { key, value }),
        Err(error) if value.is_none() && !debezium.settings.key.is_empty() => Ok(Opened::TombstoneWithoutKey(error)),
        Err(error) => Err(error),
    }
}
