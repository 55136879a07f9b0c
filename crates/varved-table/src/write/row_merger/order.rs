//! Which of two changes to a key wins.
//!
//! `ordering_field` decides first, if the table has one. Otherwise the later change wins: within a partition by Kafka's
//! order, and across partitions by the source's positions, or by Kafka's timestamps if neither change has a position.

use std::cmp::Ordering;

use varved_core::key::Sortable;
use varved_core::position::{self, Position};

use super::RowMerger;
use crate::write::batch::{RowId, source_of};

impl<'a> RowMerger<'a> {
    /// Whether a record loses to its key's current row or delete.
    pub(super) fn loses(&self, record: RowId, current: RowId) -> bool {
        // In a table with no key, the writer has already chosen the row that each delete removes, and no id is used again.
        // Two rows share an id only when a second snapshot has taken one over, in whichever partition is read first.
        if self.batch.schema.is_keyless() {
            let is_taken_over = self.order(record, current) == Some(Ordering::Less);
            return self.is_live(record) && (!self.is_live(current) || is_taken_over);
        }
        let is_older = self.is_older(record, current);
        // A row that the source has made anew, or read anew for a snapshot, owes nothing to the values of an earlier
        // one.
        let starts_afresh = || {
            let follows_delete = self.batch.event(record).is_create && !self.is_live(current);
            (follows_delete && self.order(record, current) != Some(Ordering::Less))
                || self.is_of_later_snapshot(record, current)
        };
        match self.order_by_fields(record, current) {
            Some(_) if self.context.is_replay && is_older => true,
            Some(order) if order.is_ne() && !starts_afresh() => order.is_lt(),
            _ => is_older,
        }
    }

    /// Whether the source made a record's change before the current one.
    fn is_older(&self, record: RowId, current: RowId) -> bool {
        let new = self.batch.event(record);
        let old = self.batch.event(current);
        if new.partition == old.partition {
            // A record that is sent again is followed by the later ones again, but perhaps in another partition.
            let is_scattered = self.context.is_scattered || self.merged.found_scattered_key;
            let is_sent_again =
                || self.context.chronology.precedes_in_log(self.batch.position(record), self.batch.position(current));
            return if self.context.is_replay { new.offset < old.offset } else { is_scattered && is_sent_again() };
        }
        match self.order(record, current).or_else(|| self.order_by_kafka_time(record, current)) {
            // Both halves of a key change have one position, and the delete is the first.
            Some(Ordering::Equal) => new.gives_up_key && self.is_live(current),
            Some(order) => order == Ordering::Less,
            // Without positions, a dead letter cannot show that it is the newer.
            None => self.context.is_replay && !self.batch.is_change(current),
        }
    }

    /// Whether a record is a snapshot's row, and the current row was written before that snapshot.
    pub(super) fn is_of_later_snapshot(&self, record: RowId, current: RowId) -> bool {
        let event = self.batch.event(record);
        if event.snapshot.is_none() {
            return false;
        }
        let run = self.context.seen.snapshots.as_ref().and_then(|snapshots| snapshots.runs.get(&event.partition));
        let start = run.map(|run| run.first.as_str());
        let place = |id: RowId| self.batch.position(id).map(|text| Position::parse(text).place);
        self.context.chronology.precedes(self.batch.position(current), start)
            && self.order(current, record) == Some(Ordering::Less)
            && place(current) != place(record)
    }

    /// A row's values in the columns of `ordering_field`.
    pub(super) fn ordering_values(&self, id: RowId) -> impl Iterator<Item = Option<Sortable<'a>>> {
        self.ordering.iter().map(move |&column| self.batch.value(source_of(&self.merged.fills, id, column), column))
    }

    /// The order of two rows by `ordering_field`. `None` if the table has none, or a row lacks one of its values.
    fn order_by_fields(&self, a: RowId, b: RowId) -> Option<Ordering> {
        let mut order = None;
        for (a, b) in self.ordering_values(a).zip(self.ordering_values(b)) {
            order = Some(order.unwrap_or(Ordering::Equal).then(a?.cmp(&b?)));
        }
        order
    }

    /// The order of two rows' positions, or `None` if those do not tell.
    pub(super) fn order(&self, a: RowId, b: RowId) -> Option<Ordering> {
        self.context.chronology.order(self.batch.position(a), self.batch.position(b))
    }

    /// `None` unless both have Kafka's timestamp in place of a position.
    pub(super) fn order_by_kafka_time(&self, a: RowId, b: RowId) -> Option<Ordering> {
        Some(self.batch.kafka_ms(a)?.cmp(&self.batch.kafka_ms(b)?))
    }

    /// The source's time of a change.
    pub(super) fn time_ms(&self, id: RowId) -> Option<i64> {
        position::time_ms(self.batch.position(id))
    }
}
