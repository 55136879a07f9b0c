//! Rows that are no longer live, and that a later record or an erasure may need. They go to the commit's file of kept
//! rows.

use std::cmp::Ordering;

use varved_core::changes::RESTORED;
use varved_core::schema::Kind;

use super::RowMerger;
use crate::write::batch::{Batch, RowId};

/// Why a row is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeepReason {
    /// One half of a key change. The create takes unchanged values from the row that the delete removed, and an erasure
    /// follows the pair from key to key.
    KeyChange,
    /// The delete half of a key change whose row had missed a change, so its values are not the source's.
    Stale,
    /// Another row has changed its key to this row's, before this row gave the key up.
    Displaced,
    /// A row has been inserted with its key.
    Duplicated,
    /// The row lost on `ordering_field`, and is the source's row all the same.
    Outranked,
}

// These stand-in partitions are stored in the kept rows' sequence numbers.
const DISPLACED: i32 = -3;
const OUTRANKED: i32 = -4;
const DUPLICATED: i32 = -5;

impl KeepReason {
    /// What a kept row stores in place of its Kafka partition, by which the reason is known when it is read back.
    pub fn stand_in_partition(self) -> Option<i32> {
        match self {
            Self::KeyChange => None,
            Self::Stale => Some(RESTORED),
            Self::Displaced => Some(DISPLACED),
            Self::Duplicated => Some(DUPLICATED),
            Self::Outranked => Some(OUTRANKED),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct KeptRow {
    /// The source of the offset and the position.
    pub record: RowId,
    /// The source of the values.
    pub row: RowId,
    pub reason: KeepReason,
}

impl KeptRow {
    /// A row that an earlier commit kept.
    pub(super) fn stored(batch: &Batch, row: RowId) -> Self {
        let marked = [KeepReason::Stale, KeepReason::Displaced, KeepReason::Duplicated, KeepReason::Outranked];
        let reason = marked.into_iter().find(|reason| reason.stand_in_partition() == Some(batch.event(row).partition));
        Self { record: row, row, reason: reason.unwrap_or(KeepReason::KeyChange) }
    }
}

impl RowMerger<'_> {
    pub(super) fn keep(&mut self, kept: KeptRow) {
        self.kept.entry(self.batch.sort_key(kept.record)).or_default().push(kept);
        self.merged.kept.push(kept);
    }

    /// The rows that are kept under a key, newest first.
    pub(super) fn kept_under<'s>(&'s self, key: &[u8]) -> impl Iterator<Item = KeptRow> + use<'s> {
        let kept: &'s [KeptRow] = self.kept.get(key).map_or(&[], Vec::as_slice);
        kept.iter().rev().copied()
    }

    /// Keeps the row that the delete half of a key change removes.
    pub(super) fn keep_removed(&mut self, delete: RowId, row: RowId) {
        let reason = if self.why_stale(delete, row).is_some() { KeepReason::Stale } else { KeepReason::KeyChange };
        self.keep(KeptRow { record: delete, row: self.latest_version(delete, row), reason });
    }

    /// Keeps the create half of a key change, which may be overwritten before an erasure looks for it.
    pub(super) fn keep_new_key(&mut self, record: RowId) {
        let note = self.batch.event(record).note.as_deref();
        let changes_key = note.is_some_and(|note| note.old_key.is_some() || note.former_key.is_some());
        if changes_key && self.batch.position(record).is_some() {
            self.keep(KeptRow { record, row: record, reason: KeepReason::KeyChange });
        }
    }

    /// Whether a row lost on `ordering_field` to one that the source wrote before it.
    pub(super) fn is_outranked(&self, record: RowId, winner: RowId) -> bool {
        let can_be_large = |kind: &Kind| kind.is_nested() || matches!(kind, Kind::String | Kind::Bytes);
        !self.ordering.is_empty()
            && self.batch.event(record).partition >= 0
            && self.is_live(record)
            && self.is_live(winner)
            && self.is_later(record, winner)
            && self.batch.schema.columns.iter().any(|column| can_be_large(&column.kind))
    }

    pub(super) fn keep_if_outranked(&mut self, record: RowId, winner: RowId) {
        if self.is_outranked(record, winner) {
            self.keep(KeptRow { record, row: record, reason: KeepReason::Outranked });
        }
    }

    /// Keeps an expiring row again, if it lost on `ordering_field` and is still the source's row.
    pub(super) fn renew(&mut self, expiring: RowId) {
        let key = self.batch.sort_key(expiring);
        let kept = KeptRow::stored(self.batch, expiring);
        let Some(&winner) = self.current.get(key) else { return };
        let is_newer = |other: KeptRow| other.reason == KeepReason::Outranked && self.is_later(other.row, expiring);
        let is_latest = self.is_later(expiring, winner) && !self.kept_under(key).any(is_newer);
        if kept.reason == KeepReason::Outranked && self.is_live(winner) && is_latest {
            self.keep(kept);
        }
    }

    /// The source's row just before a record: the key's live row, or a later one that lost to it.
    pub(super) fn latest_version(&self, record: RowId, live_row: RowId) -> RowId {
        let outranked =
            self.kept_under(self.batch.sort_key(live_row)).filter(|kept| kept.reason == KeepReason::Outranked);
        let earlier = outranked.map(|kept| kept.row).filter(|&row| self.is_later(record, row));
        earlier.fold(live_row, |latest, row| if self.is_later(row, latest) { row } else { latest })
    }

    /// Whether `a` is later than `b`: by position, or else by offset. Offsets say nothing once keys lie in several
    /// partitions, and a stored kept row has lost its partition, so Kafka's timestamps then come first.
    fn is_later(&self, a: RowId, b: RowId) -> bool {
        let by_offset = || self.batch.event(a).offset.cmp(&self.batch.event(b).offset);
        let is_scattered = self.context.is_scattered || self.merged.found_scattered_key;
        let by_kafka_time = || if is_scattered { self.order_by_kafka_time(a, b) } else { None };
        self.order(a, b).or_else(by_kafka_time).unwrap_or(Ordering::Equal).then_with(by_offset) == Ordering::Greater
    }
}
