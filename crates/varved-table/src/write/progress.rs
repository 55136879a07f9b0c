//! Offsets: which records are stored already, and how far a commit moves the table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::{ChangeBatch, Event, Op};

use super::Epochs;
use super::mode::NextPositions;
use crate::ledger::{OffsetRange, Offsets, Seen, SourceState};
use crate::table::Table;
use crate::table::state::TableState;

/// What the reader of a topic knows of it. For records that are read from files, all of it is empty.
#[derive(Debug, Clone, Default)]
pub struct TopicInfo {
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

impl TopicInfo {
    /// Whether an operator has moved the offsets, or the table itself, since reading began.
    pub fn is_overtaken(&self, table: &Table) -> bool {
        table.has_moved() || table.state().source.seeks != self.seeks
    }

    /// The table's source state, with what the reader has learnt since it was stored.
    ///
    /// Even an empty partition gets an offset, so that records that expire in it before they are read show as a gap.
    pub(super) fn source_state_before(&self, state: &TableState) -> SourceState {
        let mut source_state = state.source.clone();
        let has_grown = self.starts.keys().any(|partition| !source_state.offsets.contains_key(partition));
        if has_grown && !source_state.offsets.is_empty() {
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

    /// Stores in a commit's source state what the table has learnt from the commit's records.
    pub(super) fn remember(&self, source_state: &mut SourceState, mut seen: Seen) {
        let has_backlog =
            self.ends.is_empty() || self.ends.keys().any(|&partition| !self.is_read(&source_state.offsets, partition));
        seen.is_catching_up = has_backlog && self.may_scatter_keys(&seen);
        source_state.seen = Some(Arc::new(seen));
    }

    /// The source state after these records, and the ranges that they cover. Offsets rise, but may have gaps.
    pub(super) fn advance<'a>(
        &self,
        state: &TableState,
        records: impl Iterator<Item = (&'a ChangeBatch, usize)>,
    ) -> (SourceState, Vec<OffsetRange>) {
        let mut source_state = self.source_state_before(state);
        let mut spans: BTreeMap<i32, PartitionSpan<'_>> = BTreeMap::new();
        for (part, row) in records {
            let event = &part.events[row];
            let first = PartitionSpan { first: event.offset, last: event.offset, last_unskipped: None };
            let span = spans.entry(event.partition).or_insert(first);
            span.last = event.offset;
            if event.op != Op::Skip {
                span.last_unskipped = Some((part, row));
            }
        }
        let mut ranges = Vec::new();
        for (partition, PartitionSpan { first, last, last_unskipped }) in spans {
            let from = source_state.offsets.insert(partition, last + 1).unwrap_or(first);
            ranges.push(OffsetRange { topic: state.settings.topic.clone(), partition, from, to: last + 1 });
            match self.epochs.last_record(partition, last) {
                Some(record) => source_state.last_records.insert(partition, record),
                None => source_state.last_records.remove(&partition),
            };
            if let Some((part, row)) = last_unskipped {
                source_state.last_deletes.remove(&partition);
                if part.events[row].op == Op::Delete
                    && let Some(hash) = part.key_hash(row)
                {
                    source_state.last_deletes.insert(partition, hash);
                }
            }
        }
        if source_state.settles_at.iter().all(|(partition, end)| source_state.offsets.get(partition) >= Some(end)) {
            source_state.settles_at.clear();
        }
        (source_state, ranges)
    }
}

/// The records that a commit has from one partition.
struct PartitionSpan<'a> {
    first: i64,
    last: i64,
    last_unskipped: Option<(&'a ChangeBatch, usize)>,
}

/// Drops the records that a commit already covers, whoever made it.
pub fn drop_stored(pending: &mut Vec<ChangeBatch>, stored: &Offsets) -> Result<()> {
    let is_new = |event: &Event| stored.get(&event.partition).is_none_or(|&next| event.offset >= next);
    pending.retain(|part| part.events.iter().any(is_new));
    for part in pending.iter_mut().filter(|part| !part.events.iter().all(is_new)) {
        *part = part.filter(is_new)?;
    }
    Ok(())
}

/// Where each partition goes on after `taken`, which is a prefix of `pending`.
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
