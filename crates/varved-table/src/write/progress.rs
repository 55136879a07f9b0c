//! Offsets: which records are stored already, and how far a commit moves the table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::{ChangeBatch, Op};

use super::Epochs;
use super::deduplicate::NextPositions;
use crate::ledger::{OffsetRange, Offsets, Seen, SourceState};
use crate::table::Table;
use crate::table::state::TableState;

/// What the source knows of the topic. Saved records know none of it.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    pub topic_id: Option<String>,
    pub cluster_id: Option<String>,
    /// Where reading began, in every partition.
    pub starts: Offsets,
    /// The ends of the partitions when their number was last learnt.
    pub ends: Offsets,
    /// The table's count of seeks when reading began.
    pub seeks: u64,
    pub epochs: Epochs,
}

impl Origin {
    /// Whether an operator has moved the offsets, or the table itself, since reading began.
    pub fn is_overtaken(&self, table: &Table) -> bool {
        table.has_moved() || table.state().source.seeks != self.seeks
    }

    /// The table's cursor, with what the source has learnt since.
    ///
    /// Even an empty partition gets an offset, so that records that expire in it before they are read show as a gap.
    pub(super) fn source_state_before(&self, state: &TableState) -> SourceState {
        let mut source_state = state.source.clone();
        if !source_state.offsets.is_empty()
            && self.starts.keys().any(|partition| !source_state.offsets.contains_key(partition))
        {
            source_state.settles_at = self.ends.clone();
        }
        for (&partition, &start) in &self.starts {
            source_state.offsets.entry(partition).or_insert(start);
        }
        source_state.topic_id = source_state.topic_id.or(self.topic_id.clone());
        source_state.cluster_id = source_state.cluster_id.or(self.cluster_id.clone());
        source_state
    }

    /// Whether these offsets reach the end that a partition had when reading began. Files do not say where they end.
    pub(super) fn is_read(&self, offsets: &Offsets, partition: i32) -> bool {
        self.ends.get(&partition).is_some_and(|end| offsets.get(&partition) >= Some(end))
    }

    /// Whether a key may lie in two partitions, as far as their number tells.
    pub(super) fn may_scatter_keys(&self, seen: &Seen) -> bool {
        self.starts.len() != 1 && !seen.furthest.is_empty()
    }

    /// Gives the cursor of a commit of the topic's records what the table has learnt from them.
    pub(super) fn remember(&self, source_state: &mut SourceState, mut seen: Seen) {
        let has_backlog =
            self.ends.is_empty() || self.ends.keys().any(|&partition| !self.is_read(&source_state.offsets, partition));
        seen.is_catching_up = has_backlog && self.may_scatter_keys(&seen);
        source_state.seen = Some(Arc::new(seen));
    }

    /// The cursor after these records, and the ranges that they cover. Offsets rise, but may have gaps.
    pub(super) fn advance<'a>(
        &self,
        state: &TableState,
        records: impl Iterator<Item = (&'a ChangeBatch, usize)>,
    ) -> (SourceState, Vec<OffsetRange>) {
        let mut source_state = self.source_state_before(state);
        let mut spans: BTreeMap<i32, (i64, i64, Option<_>)> = BTreeMap::new();
        for (part, row) in records {
            let event = &part.events[row];
            let (_, last, last_record) = spans.entry(event.partition).or_insert((event.offset, event.offset, None));
            *last = event.offset;
            if event.op != Op::Skip {
                *last_record = Some((part, row));
            }
        }
        let mut ranges = Vec::new();
        for (partition, (first, last, last_record)) in spans {
            let from = source_state.offsets.insert(partition, last + 1).unwrap_or(first);
            ranges.push(OffsetRange { topic: state.settings.topic.clone(), partition, from, to: last + 1 });
            match self.epochs.last_record(partition, last) {
                Some(record) => source_state.last_records.insert(partition, record),
                None => source_state.last_records.remove(&partition),
            };
            if let Some((part, row)) = last_record {
                source_state.last_deletes.remove(&partition);
                source_state.last_deletes.extend(
                    part.key_hash(row).filter(|_| part.events[row].op == Op::Delete).map(|hash| (partition, hash)),
                );
            }
        }
        if source_state.settles_at.iter().all(|(partition, end)| source_state.offsets.get(partition) >= Some(end)) {
            source_state.settles_at.clear();
        }
        (source_state, ranges)
    }
}

/// Drops the records that a commit already covers, whoever made it.
pub fn drop_stored(pending: &mut Vec<ChangeBatch>, stored: &Offsets) -> Result<()> {
    let is_new =
        |event: &varved_core::changes::Event| stored.get(&event.partition).is_none_or(|&next| event.offset >= next);
    pending.retain(|part| part.events.iter().any(is_new));
    for part in pending.iter_mut().filter(|part| !part.events.iter().all(is_new)) {
        *part = part.filter(is_new)?;
    }
    Ok(())
}

/// Where each partition goes on after `taken`, which is a start of `pending`.
pub fn next_positions(pending: &[ChangeBatch], taken: &[ChangeBatch]) -> NextPositions {
    let records = pending.iter().flat_map(|part| (0..part.len()).map(move |row| (part, row)));
    let mut firsts = NextPositions::new();
    for (part, row) in records.skip(taken.iter().map(ChangeBatch::len).sum()) {
        if let Some(position) = part.position(row) {
            firsts.entry(part.events[row].partition).or_insert_with(|| position.into());
        }
    }
    firsts
}

/// Puts the records of some partitions after all others. Each partition keeps its own order.
pub fn move_to_back(pending: &mut Vec<ChangeBatch>, partitions: &BTreeSet<i32>) -> Result<()> {
    if partitions.is_empty() {
        return Ok(());
    }
    let mut moved = Vec::new();
    for is_held in [false, true] {
        for part in pending.iter() {
            moved.push(part.filter(|event| partitions.contains(&event.partition) == is_held)?);
        }
    }
    moved.retain(|part| !part.is_empty());
    *pending = moved;
    Ok(())
}
