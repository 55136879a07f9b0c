//! What the merge rules know besides the records: the table, and what has been learnt of its topic.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::config::LargeNulls;
use varved_core::position::{Chronology, Position};

use super::batch::{Batch, RowId};
use super::mode::WriteMode;
use super::remove::StoredAt;
use super::{TopicInfo, observe, toast, truncate};
use crate::ledger::{Seen, SourceState};
use crate::table::ErasedKeys;
use crate::table::state::TableState;

/// After a key was last found in two partitions, positions overrule a partition's order for this long.
const SCATTERED_MS: i64 = 24 * 3600 * 1000;

pub struct CommitContext {
    pub state: Arc<TableState>,
    /// Where the table stands before the commit.
    pub source_state: SourceState,
    /// What was known before the commit, and the large values among its records.
    pub seen_before: Seen,
    /// What is known after all of the commit's records, also those that it will hold back.
    pub seen: Seen,
    pub chronology: Chronology,
    pub erased: ErasedKeys,
    pub is_replay: bool,
    /// Whether the topic's keys are known to lie in more than one partition.
    pub is_scattered: bool,
    /// Every partition that the topic is known to have.
    pub partitions: BTreeSet<i32>,
    /// The partitions that this commit does not read up to the end that they had when reading began.
    pub unread: BTreeSet<i32>,
    /// The columns in which a null may be an unchanged value.
    doubtful_columns: Vec<usize>,
}

impl CommitContext {
    pub fn new(state: Arc<TableState>, origin: &TopicInfo, batch: &Batch, mode: &WriteMode) -> Self {
        let source_state = origin.source_state_before(&state);
        let mut seen_before = Arc::unwrap_or_clone(observe::seen_by(&state));
        if state.settings.sql.is_none() {
            for part in batch.record_parts() {
                toast::observe(&mut seen_before, part);
            }
        }
        let seen = observe::observe(&seen_before, batch.records().map(|id| batch.locate(id)));

        let mut offsets = source_state.offsets.clone();
        let runs = batch.record_parts().iter().flat_map(|part| part.events.chunk_by(|a, b| a.partition == b.partition));
        offsets.extend(runs.filter_map(<[_]>::last).map(|event| (event.partition, event.offset + 1)));
        let partitions: BTreeSet<i32> = offsets.keys().copied().filter(|&partition| partition >= 0).collect();
        let unread = partitions.iter().copied().filter(|&partition| !origin.is_read(&offsets, partition)).collect();

        let is_recent = |found_ms: i64| seen.latest_ms.is_none_or(|now| now.saturating_sub(found_ms) < SCATTERED_MS);
        let mut context = Self {
            chronology: seen.chronology(),
            erased: ErasedKeys::new(&state.erasures),
            is_replay: mode.is_replay(),
            is_scattered: seen.scattered_ms.is_some_and(is_recent),
            doubtful_columns: toast::doubtful_columns(&seen, &state.settings, &batch.schema),
            state,
            source_state,
            seen_before,
            seen,
            partitions,
            unread,
        };
        if context.large_nulls() == Some(LargeNulls::Null) {
            context.doubtful_columns.clear();
        }
        context
    }

    /// What a null over a large value means, if the config or an operator has said.
    pub fn large_nulls(&self) -> Option<LargeNulls> {
        self.state.settings.large_nulls.or(self.seen.large_nulls)
    }

    /// The columns in which a record has a null that may be an unchanged value.
    #[inline]
    pub fn doubtful_nulls<'a>(&'a self, batch: &'a Batch, id: RowId) -> impl Iterator<Item = usize> + 'a {
        self.doubtful_columns.iter().copied().filter(move |&column| {
            let (values, row) = batch.cell(id, column);
            batch.event(id).lacks_old_row
                && values.is_null(row)
                && batch.position(id).is_some_and(|text| Position::parse(text).is_lsn())
        })
    }

    /// Whether the source made a change before a truncate that the table has already applied.
    #[inline]
    pub fn is_truncated(&self, batch: &Batch, id: RowId) -> bool {
        let Some(truncate) = &self.source_state.truncate else { return false };
        let event = batch.event(id);
        // A truncate is applied only while the topic has shown one source table, so it was of that one.
        let is_of_other_table = event.source_table != 0 && self.seen.source_table != Some(event.source_table);
        let change = StoredAt {
            partition: event.partition,
            offset: event.offset,
            position: batch.position(id).unwrap_or_default(),
        };
        !is_of_other_table && truncate::is_before(&self.chronology, change, truncate) == Some(true)
    }
}
