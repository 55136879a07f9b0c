//! The key that an update's row had before, where the update does not say.
//!
//! With a `key` that is not the Kafka key, an update may change the key, and only its `before` shows that. If it has
//! none, the row is found by the columns of the Kafka key. That takes a scan, but only for an update whose key has no
//! row.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use foldhash::HashMap;
use futures::TryStreamExt;
use varved_core::Result;
use varved_core::changes::{KeyDoubt, Op};
use varved_core::key::Sortable;
use varved_core::schema::Column;

use super::batch::{Batch, RowId};
use crate::rows::{KeySet, Reader};
use crate::table::state::TableState;

/// The values of a row's Kafka key columns, as bytes.
type Identity = Vec<u8>;

fn identity_of(columns: &[Column], rows: &RecordBatch, row: usize) -> Option<Identity> {
    let mut identity = Vec::new();
    for column in columns {
        Sortable::of(&column.kind, rows.column_by_name(&column.name)?, row)?.write(&mut identity);
    }
    Some(identity)
}

/// The columns that tell the source's rows apart, if an update of the batch does not say what its row was.
fn identity_columns(state: &TableState, batch: &Batch) -> Option<Vec<Column>> {
    let mut blind_updates =
        batch.record_parts().iter().flat_map(|part| &part.events).filter(|event| event.lacks_old_row);
    let names = blind_updates.find_map(|event| match &event.note.as_ref()?.key_doubt {
        Some(KeyDoubt::Configured(names)) => Some(names),
        _ => None,
    })?;
    let column =
        |name: &String| Some(batch.schema.columns[batch.schema.index_of(state.settings.column_for(name)?)?].clone());
    names.iter().map(column).collect()
}

/// One row's key columns.
fn key_of(key: &[String], rows: &RecordBatch, row: usize) -> Result<RecordBatch> {
    let columns = key.iter().filter_map(|name| Some((name, rows.column_by_name(name)?.slice(row, 1))));
    Ok(RecordBatch::try_from_iter(columns)?)
}

/// Gives each update that has changed its row's key the delete of the former key.
pub async fn find(reader: &Reader, state: &TableState, batch: &mut Batch) -> Result<()> {
    // Without a `key` setting there is nothing to find, and an ordinary batch is not even walked.
    if state.settings.key.is_empty() {
        return Ok(());
    }
    let Some(columns) = identity_columns(state, batch) else { return Ok(()) };
    let key = batch.schema.key.clone();
    let mut unexplained = explain_by_batch(batch, &columns)?;

    // An update whose key already holds its row has not changed the key.
    let keys: BTreeMap<&[u8], u64> = unexplained.values().map(|&id| batch.key_and_hash(id)).collect();
    for found in reader.find(state, &Arc::new(KeySet::from_sorted(keys.into_iter()))).await? {
        for row in 0..found.rows.len() {
            let Some(identity) = identity_of(&columns, &found.rows.rows, row) else { continue };
            if unexplained.get(&identity).is_some_and(|&id| batch.sort_key(id) == found.rows.keys.value(row)) {
                unexplained.remove(&identity);
            }
        }
    }

    let is_identity = |name: &str| columns.iter().any(|column| column.name == name);
    let narrow = Reader::narrow(&reader.table, &batch.schema, is_identity, true)?;
    for slice in state.slices.values() {
        let mut stored = narrow.live(slice);
        while !unexplained.is_empty()
            && let Some(rows) = stored.try_next().await?
        {
            for row in 0..rows.len() {
                if let Some(identity) = identity_of(&columns, &rows.rows, row)
                    && let Some(update) = unexplained.remove(&identity)
                {
                    batch.add_former_key(update, &key_of(&key, &rows.rows, row)?);
                }
            }
        }
    }
    Ok(())
}

/// Takes the former keys that earlier records of the batch show. Returns the updates that no record precedes.
fn explain_by_batch(batch: &mut Batch, columns: &[Column]) -> Result<HashMap<Identity, RowId>> {
    let mut unexplained = HashMap::default();
    let mut latest: HashMap<Identity, RowId> = HashMap::default();
    let upserts: Vec<RowId> = batch.records().filter(|&id| batch.event(id).op == Op::Upsert).collect();
    for id in upserts {
        let (part, row) = batch.locate(id);
        let Some(identity) = identity_of(columns, &part.rows, row) else { continue };
        let is_blind = part.events[row].is_update && part.events[row].lacks_old_row;
        match latest.insert(identity.clone(), id) {
            Some(earlier) if is_blind && batch.sort_key(earlier) != batch.sort_key(id) => {
                let (part, row) = batch.locate(earlier);
                let former_key = key_of(&batch.schema.key, &part.rows, row)?;
                batch.add_former_key(id, &former_key);
            }
            None if is_blind => {
                unexplained.insert(identity, id);
            }
            _ => {}
        }
    }
    Ok(unexplained)
}
