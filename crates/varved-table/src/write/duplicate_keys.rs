//! Finding the inserts that may give a key a second row.
//!
//! Under a deferred constraint, a PostgreSQL transaction may insert a key's new row first and delete the old row
//! afterwards. The merger can tell that delete from one of the new row only if it has seen both rows. Few inserts need
//! that: those whose transaction has a delete or may go on in the next commit, and whose key may have a row.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use varved_core::Result;
use varved_core::changes::Op;
use varved_core::position::{self, Position};

use super::batch::{Batch, RowId};
use crate::index;
use crate::rows::{KeySet, Reader};
use crate::table::state::TableState;

/// The inserts that a delete of their own transaction may follow.
#[derive(Default)]
pub struct OpenInserts {
    /// By insert: whether the index knows its key.
    may_be_stored: HashMap<RowId, bool>,
}

impl OpenInserts {
    pub async fn find(reader: &Reader, state: &TableState, batch: &Batch) -> Result<Self> {
        let inserts = open_inserts(state, batch);
        let keys: BTreeMap<&[u8], u64> = inserts.iter().map(|&id| batch.key_and_hash(id)).collect();
        let keys = Arc::new(KeySet::from_sorted(keys.into_iter()));
        let mut known = HashSet::default();
        for slice in state.slices.values().filter(|_| !inserts.is_empty()) {
            let (places, _) = index::probe(reader, slice, &keys).await?;
            known.extend(places.into_iter().map(|place| keys.sort_keys.value(place as usize)));
        }
        Ok(Self { may_be_stored: inserts.into_iter().map(|id| (id, known.contains(batch.sort_key(id)))).collect() })
    }

    /// Whether one of these records of a key is an open insert that may find a live row.
    #[inline]
    pub fn may_meet_row(&self, batch: &Batch, mut records: impl Iterator<Item = RowId>) -> bool {
        let mut previous = None;
        let mut meets_row = |record: RowId| {
            let follows_row = previous.replace(record).map(|previous| batch.event(previous).op == Op::Upsert);
            self.may_be_stored.get(&record).is_some_and(|&may_be_stored| follows_row.unwrap_or(may_be_stored))
        };
        !self.may_be_stored.is_empty() && records.any(&mut meets_row)
    }
}

fn open_inserts(state: &TableState, batch: &Batch) -> Vec<RowId> {
    let events = || batch.record_parts().iter().flat_map(|part| &part.events);
    // A deferrable key cannot be the replica identity, so such a table's updates always say what the row was.
    if state.settings.reads_stored_rows() || events().any(|event| event.lacks_old_row) {
        return Vec::new();
    }
    // A transaction is known by the time that all its records share.
    let time_of = |id: RowId| position::time_ms(batch.position(id));
    let mut open_times = HashSet::default();
    let mut last_records = BTreeMap::new();
    let mut inserts = Vec::new();
    for id in batch.records() {
        let event = batch.event(id);
        if event.has_deleted_row {
            open_times.extend(time_of(id));
        } else if event.is_insert && batch.position(id).is_some_and(|text| Position::parse(text).is_lsn()) {
            inserts.push(id);
        }
        if event.op == Op::Upsert {
            last_records.insert(event.partition, id);
        }
    }
    open_times.extend(last_records.into_values().filter_map(time_of));
    inserts.retain(|&id| time_of(id).is_some_and(|time| open_times.contains(&time)));
    inserts
}
