//! Reading what the table has stored of the keys that need a lookup.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use foldhash::HashSet;
use futures::TryStreamExt;
use varved_core::changes::{ChangeBatch, Event, Op, parse_seqno};
use varved_core::schema::{Schema, meta};
use varved_core::{Error, Result};

use super::batch::{Batch, RowId};
use super::context::CommitContext;
use super::dead_letter_index::DeadLetterIndex;
use super::lookup_plan::LookupPlan;
use super::mode::WriteMode;
use crate::rows::{KeySet, READAHEAD_BYTES, Reader, SortedBatch};
use crate::table::state::TableState;

/// What is stored of the keys in a [`LookupPlan`].
#[derive(Default)]
pub struct LookedUp {
    /// Each key's live row, or else its remembered delete. Where only the order is wanted, most columns are null.
    pub current: Vec<RowId>,
    /// The rows that earlier commits kept, oldest first.
    pub kept: Vec<RowId>,
    /// Those of the kept rows whose file has expired.
    pub expiring: Vec<RowId>,
    pub letters: DeadLetterIndex,
}

/// The sort keys and hashes of the kept rows whose file has expired.
pub async fn expiring_keys(reader: &Reader, state: &TableState) -> Result<BTreeMap<Vec<u8>, u64>> {
    let mut keys = BTreeMap::new();
    if let Some(file) = state.expired_kept_rows() {
        let mut batches = reader.log(file, READAHEAD_BYTES).await?.rows;
        while let Some(batch) = batches.try_next().await? {
            keys.extend(batch.keys.iter().flatten().map(<[u8]>::to_vec).zip(batch.key_set().hashes));
        }
    }
    Ok(keys)
}

/// Reads the stored rows that the plan asks for, and adds them to the batch.
pub async fn look_up(
    reader: &Reader,
    batch: &mut Batch,
    context: &CommitContext,
    plan: &LookupPlan,
    mode: &WriteMode,
) -> Result<LookedUp> {
    let mut looked_up = LookedUp::default();
    if plan.wanted.hashes.is_empty() && plan.wanted_for_order.hashes.is_empty() {
        return Ok(looked_up);
    }
    let state = &context.state;
    let (replayed_path, deletes) = match mode {
        WriteMode::Replay { path, deletes } => (Some(path.as_str()), deletes),
        _ => (None, &state.side.remembered_deletes),
    };
    let narrow_reader = state.settings.has_ordering().then(|| reader.only_key_and(&state.settings.ordering_fields));
    let narrow_lookup = narrow_reader.as_ref().map(|reader| (reader, &plan.wanted_for_order));
    let lookups: Vec<(&Reader, &Arc<KeySet>)> = [(reader, &plan.wanted)].into_iter().chain(narrow_lookup).collect();
    for (reader, keys) in lookups {
        let live: Vec<SortedBatch> = reader.find(state, keys).await?.into_iter().map(|found| found.rows).collect();
        let absent = Arc::new(without(keys, &live));
        looked_up.current.extend(add_stored(batch, live, Op::Upsert)?);
        let deleted = add_stored(batch, reader.find_in(deletes.clone(), &absent).await?, Op::Delete)?;
        // A truncate starts the table afresh, so a delete from before it keeps nothing out.
        looked_up.current.extend(deleted.into_iter().filter(|&id| !context.is_truncated(batch, id)));
    }
    for file in &state.side.kept_rows {
        let rows = add_stored(batch, reader.all_in_log(file.clone(), &plan.wanted_kept).await?, Op::Upsert)?;
        if state.expired_kept_rows() == Some(file) {
            looked_up.expiring.clone_from(&rows);
        }
        looked_up.kept.extend(rows);
    }
    looked_up.letters = DeadLetterIndex::load(&reader.table, state, &plan.wanted_letters, replayed_path).await?;
    for note in plan.refused.iter().flat_map(|&id| &batch.event(id).note) {
        looked_up.letters.add(&note.letter);
    }
    Ok(looked_up)
}

fn add_stored(batch: &mut Batch, rows: Vec<SortedBatch>, op: Op) -> Result<Vec<RowId>> {
    let mut ids = Vec::new();
    for stored in rows {
        let stored = as_changes(batch.schema.clone(), stored, op)?;
        ids.extend(batch.add_stored(stored));
    }
    Ok(ids)
}

/// Stored rows, as the records that wrote them.
pub(super) fn as_changes(schema: Arc<Schema>, stored: SortedBatch, op: Op) -> Result<ChangeBatch> {
    let text = |column: usize| stored.rows.column(column).as_string::<i32>().clone();
    let event = |seqno: Option<&str>| {
        let (_, partition, offset) = parse_seqno(seqno?)?;
        Some(Event::new(partition, offset, op))
    };
    let events = text(meta::SEQNO).iter().map(event).collect::<Option<_>>();
    Ok(ChangeBatch {
        events: events.ok_or_else(|| Error::damaged("a stored row has no sequence number"))?,
        rows: stored.rows.project(&(meta::COUNT..stored.rows.num_columns()).collect::<Vec<_>>())?,
        positions: text(meta::POSITION),
        record_keys: text(meta::RECORD_KEY),
        sort_keys: stored.keys.clone(),
        schema,
        has_row_shape: true,
        excluded: Arc::default(),
        source_name: None,
    })
}

/// The keys that none of these rows has.
fn without(keys: &KeySet, found: &[SortedBatch]) -> KeySet {
    let found: HashSet<&[u8]> = found.iter().flat_map(|rows| rows.keys.iter().flatten()).collect();
    keys.subset((0..keys.hashes.len()).filter(|&index| !found.contains(keys.sort_keys.value(index))))
}
