//! Rows that are no longer live, and that a later record or an erasure may need. They go to the commit's file of kept rows.

use std::cmp::Ordering;

use varved_core::changes::RESTORED;
use varved_core::schema::Kind;

use super::RowMerger;
use crate::write::batch::{At, Batch};

/// Why a row is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// One half of a key change. The create takes unchanged values from the row that the delete removed, and an erasure
    /// follows the pair from key to key.
    KeyChange,
    /// The same, but the row had missed a change, so its values are not the source's.
    Stale,
    /// Another row has taken its key before it gave the key up.
    Displaced,
    /// It lost on `ordering_field`, and is the source's row all the same.
    Outranked,
}

const DISPLACED: i32 = -3;
const OUTRANKED: i32 = -4;

impl Role {
    /// What a kept row has in place of its Kafka partition, by which its role is known again.
    pub fn mark(self) -> Option<i32> {
        match self {
            Self::KeyChange => None,
            Self::Stale => Some(RESTORED),
            Self::Displaced => Some(DISPLACED),
            Self::Outranked => Some(OUTRANKED),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Kept {
    /// It gives the offset and the position.
    pub record: At,
    /// It gives the values.
    pub row: At,
    pub role: Role,
}

impl Kept {
    pub(super) fn stored(batch: &Batch, at: At) -> Self {
        let marked = [Role::Stale, Role::Displaced, Role::Outranked];
        let role = marked.into_iter().find(|role| role.mark() == Some(batch.event(at).partition));
        Self { record: at, row: at, role: role.unwrap_or(Role::KeyChange) }
    }
}

impl RowMerger<'_> {
    pub(super) fn keep(&mut self, kept: Kept) {
        self.kept.entry(self.batch.sort_key(kept.record)).or_default().push(kept);
        self.played.kept.push(kept);
    }

    /// The rows that are kept under a key, newest first.
    pub(super) fn kept_under<'s>(&'s self, key: &[u8]) -> impl Iterator<Item = Kept> + use<'s> {
        let kept: &'s [Kept] = self.kept.get(key).map_or(&[], Vec::as_slice);
        kept.iter().rev().copied()
    }

    /// Keeps the row that the delete half of a key change removes.
    pub(super) fn keep_removed(&mut self, delete: At, row: At) {
        let role = if self.why_stale(delete, row).is_some() { Role::Stale } else { Role::KeyChange };
        self.keep(Kept { record: delete, row: self.latest_version(delete, row), role });
    }

    /// Keeps the other half of a key change, which may be overwritten before an erasure looks for it.
    pub(super) fn keep_new_key(&mut self, at: At) {
        let note = self.batch.event(at).note.as_deref();
        let changes_key = note.is_some_and(|note| note.old_key.is_some() || note.former_key.is_some());
        if changes_key && self.batch.position(at).is_some() {
            self.keep(Kept { record: at, row: at, role: Role::KeyChange });
        }
    }

    /// Whether a row lost on `ordering_field` to one that the source wrote before it.
    pub(super) fn is_outranked(&self, at: At, winner: At) -> bool {
        let can_be_large = |kind: &Kind| kind.is_nested() || matches!(kind, Kind::String | Kind::Bytes);
        self.ordering.is_some()
            && self.batch.event(at).partition >= 0
            && self.is_live(at)
            && self.is_live(winner)
            && self.is_later(at, winner)
            && self.batch.schema.columns.iter().any(|column| can_be_large(&column.kind))
    }

    pub(super) fn keep_if_outranked(&mut self, at: At, winner: At) {
        if self.is_outranked(at, winner) {
            self.keep(Kept { record: at, row: at, role: Role::Outranked });
        }
    }

    /// The source's row just before a record: the key's live row, or a later one that lost to it.
    pub(super) fn latest_version(&self, at: At, live_row: At) -> At {
        let outranked = self.kept_under(self.batch.sort_key(live_row)).filter(|kept| kept.role == Role::Outranked);
        let earlier = outranked.map(|kept| kept.row).filter(|&row| self.is_later(at, row));
        earlier.fold(live_row, |latest, row| if self.is_later(row, latest) { row } else { latest })
    }

    /// By position, and where that does not tell, by offset.
    fn is_later(&self, a: At, b: At) -> bool {
        let by_offset = || self.batch.event(a).offset.cmp(&self.batch.event(b).offset);
        self.order(a, b).unwrap_or(Ordering::Equal).then_with(by_offset) == Ordering::Greater
    }
}
