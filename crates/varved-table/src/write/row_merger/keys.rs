//! Keys that two of the source's rows may share, and keys that an update changes.
//!
//! **A key that is not unique.** A unique constraint lets any number of rows share a key with a null in it, and nothing
//! vouches for the `key` setting at all. The second such row is refused, since it would replace the first.
//!
//! **A deferred constraint.** `UPDATE t SET id = id + 1` is sent row by row: delete 1, create 2, delete 2, create 3.
//! For a moment two rows have the key 2, and the second delete is of the old one. So a row that a key change displaces
//! is kept, and the next delete of that transaction removes only one of the two. A row that a plain insert displaces is
//! kept too, but there the delete must show that it is of the old row, since the table may just have missed a delete.

use std::cmp::Ordering;

use varved_core::changes::KeyDoubt;
use varved_core::position::CLOCK_SLACK_MS;
use varved_core::position::Position;

use super::{KeepReason, KeptRow, Round, RowMerger, Verdict};
use crate::write::batch::RowId;

impl RowMerger<'_> {
    /// Whether a record is about the same row of the source as the one that has its key.
    pub(super) fn check_key(&self, record: RowId, current: Option<RowId>, round: Round) -> Verdict {
        if current.is_some_and(|current| self.has_no_order(record, current)) {
            return Verdict::Refuse(
                "another partition has a different change to its key, with the same timestamp, and neither has a position; \
                 add the source's position with `add.fields`, or set `ordering_field`"
                    .into(),
            );
        }
        let live_row = current.filter(|&current| self.is_live(current));
        match (self.key_doubt(record), live_row) {
            (Some(KeyDoubt::NullPart), _) => self.check_key_with_null(record, live_row),
            (Some(KeyDoubt::Configured(identity)), Some(row)) if !self.context.state.settings.reads_stored_rows() => {
                self.check_configured_key(record, row, identity, round)
            }
            _ => Verdict::Apply,
        }
    }

    fn key_doubt(&self, record: RowId) -> Option<&KeyDoubt> {
        self.batch.event(record).note.as_ref()?.key_doubt.as_ref()
    }

    /// Whether nothing shows which of two different changes to a key is the later.
    fn has_no_order(&self, record: RowId, current: RowId) -> bool {
        let are_alike = || match (self.is_live(record), self.is_live(current)) {
            (true, true) => self.agree(record, current, 0..self.batch.schema.columns.len()),
            (is_row, was_row) => is_row == was_row,
        };
        let other_partition = self.batch.event(current).partition;
        other_partition >= 0
            && other_partition != self.batch.event(record).partition
            && !self.context.state.settings.reads_stored_rows()
            && self.order_by_kafka_time(record, current) == Some(Ordering::Equal)
            && !are_alike()
    }

    fn check_key_with_null(&self, record: RowId, live_row: Option<RowId>) -> Verdict {
        let event = self.batch.event(record);
        let is_second_row = |row: RowId| match self.order(record, row) {
            _ if self.is_of_later_snapshot(record, row) => false,
            Some(Ordering::Less) => false,
            Some(Ordering::Greater) => true,
            // Equal values at one position are one record sent again, but a snapshot sends each row once.
            _ => event.snapshot.is_some() || !self.agree(record, row, 0..self.batch.schema.columns.len()),
        };
        // Once a second row has been refused, nothing shows which of the two a change is about.
        let is_shared =
            if event.is_create { live_row.is_some_and(is_second_row) } else { self.letters.has_letter_before(event) };
        if !is_shared {
            return Verdict::Apply;
        }
        Verdict::Refuse(
            "a part of its key is null, and another row has the same key; give the source table a primary key".into(),
        )
    }

    /// `identity` names the columns of the Kafka key, which tell the source's rows apart where `key` may not.
    fn check_configured_key(&self, record: RowId, row: RowId, identity: &[String], round: Round) -> Verdict {
        if !self.is_live(record) {
            let is_of_other_row = self.batch.event(record).has_deleted_row && !self.is_same_row(record, row, identity);
            return if is_of_other_row { Verdict::Pass } else { Verdict::Apply };
        }
        if self.is_same_row(record, row, identity) || self.is_of_later_snapshot(record, row) {
            return Verdict::Apply;
        }
        // The other row may have given the key up, in a record that its partition has yet to deliver.
        let row_partition = self.batch.event(row).partition;
        if self.may_be_early(record, round, |partition| row_partition < 0 || partition == row_partition) {
            return Verdict::Wait;
        }
        Verdict::Refuse(format!(
            "`key` is not unique: a row with another `{}` has the same key. To keep the latest of such rows, set `ordering_field`",
            identity.join("`, `")
        ))
    }

    fn is_same_row(&self, a: RowId, b: RowId, identity: &[String]) -> bool {
        let settings = &self.context.state.settings;
        let columns = identity.iter().filter_map(|name| self.batch.schema.index_of(settings.column_for(name)?));
        self.agree(a, b, columns.filter(|&column| self.has_value(a, column) && self.has_value(b, column)))
    }

    /// Deletes the key that an update's row had before.
    pub(super) fn give_up_former_key(&mut self, update: RowId) {
        let Some(delete) = self.batch.former_key(update) else { return };
        let current = self.current.get(self.batch.sort_key(delete)).copied();
        let is_other_row = |row: RowId| match self.key_doubt(update) {
            Some(KeyDoubt::Configured(identity)) => self.is_live(row) && !self.is_same_row(update, row, identity),
            _ => false,
        };
        if !self.is_erased(delete, current) && current.is_none_or(|row| !self.loses(delete, row) && !is_other_row(row))
        {
            self.delete(delete, current);
        }
    }

    /// Keeps the live row whose key a key change or an insert takes.
    pub(super) fn keep_if_displaced(&mut self, record: RowId, row: RowId) {
        let event = self.batch.event(record);
        let reason = if event.note.as_ref().is_some_and(|note| note.old_key.is_some()) {
            KeepReason::Displaced
        } else if event.is_insert && self.batch.position(record).is_some_and(|text| Position::parse(text).is_lsn()) {
            KeepReason::Duplicated
        } else {
            return;
        };
        // Another partition may only be late with the row's delete.
        let is_in_order = self.batch.event(row).partition == event.partition || self.batch.event(row).partition < 0;
        let is_sent_again = matches!(self.order(row, record), Some(Ordering::Equal | Ordering::Greater));
        if is_in_order && !is_sent_again && !self.context.state.settings.reads_stored_rows() {
            self.keep(KeptRow { record, row, reason });
            self.merged.doubled_ms = self.merged.doubled_ms.max(self.time_ms(record));
            // A snapshot may have read the very row that the insert brings, but only after the insert.
            if let (Some(row_ms), Some(insert_ms)) = (self.time_ms(row), self.time_ms(record))
                && reason == KeepReason::Duplicated
                && insert_ms > row_ms.saturating_add(CLOCK_SLACK_MS as i64)
            {
                self.merged.inserted_over_ms.insert(insert_ms);
            }
        }
    }

    /// If the key has a displaced row beside its live one, deletes only one of them. Returns whether it did.
    pub(super) fn delete_one_of_two(&mut self, delete: RowId, live_row: RowId) -> bool {
        let key = self.batch.sort_key(delete);
        let is_between = |kept: KeptRow| {
            self.order(live_row, kept.record) == Some(Ordering::Less)
                && self.order(kept.record, delete) == Some(Ordering::Less)
        };
        let is_displaced_by_live_row = |kept: &KeptRow| {
            matches!(kept.reason, KeepReason::Displaced | KeepReason::Duplicated)
                && self.order(kept.record, live_row) == Some(Ordering::Equal)
        };
        let Some(KeptRow { row: displaced, reason, .. }) = self.kept_under(key).find(is_displaced_by_live_row) else {
            return false;
        };
        // A constraint holds again when its transaction ends, and an earlier delete has left one row alone.
        let is_same_transaction = self.time_ms(delete) == self.time_ms(live_row);
        if !is_same_transaction
            || self.order(live_row, delete) != Some(Ordering::Less)
            || self.kept_under(key).any(is_between)
        {
            return false;
        }

        self.merged.undoubled_ms.extend(self.time_ms(delete));

        let has_deleted_row = self.batch.event(delete).has_deleted_row;
        let is_exactly = |row: RowId| has_deleted_row && self.agree(delete, row, 0..self.batch.schema.columns.len());
        if reason == KeepReason::Duplicated && (is_exactly(live_row) || !is_exactly(displaced)) {
            return false;
        }
        let is_described = |row: RowId| has_deleted_row && self.describes(delete, row);
        let removes_live_row = is_described(live_row) && !is_described(displaced);
        let removed = if removes_live_row { live_row } else { displaced };
        self.keep(KeptRow { record: delete, row: removed, reason: KeepReason::KeyChange });
        if removes_live_row {
            self.revived.insert(displaced, delete);
            self.set_current(delete, displaced);
        }
        true
    }

    /// Whether a row has every value that a delete's old row was sent with.
    fn describes(&self, old: RowId, row: RowId) -> bool {
        self.agree(old, row, (0..self.batch.schema.columns.len()).filter(|&column| self.has_value(old, column)))
    }

    fn has_value(&self, id: RowId, column: usize) -> bool {
        let (values, row) = self.merged_cell(id, column);
        values.is_valid(row)
    }

    /// Whether two rows have the same values in these columns.
    fn agree(&self, a: RowId, b: RowId, mut columns: impl Iterator<Item = usize>) -> bool {
        let value = |id: RowId, column: usize| {
            let (values, row) = self.merged_cell(id, column);
            values.slice(row, 1).to_data()
        };
        columns.all(|column| value(a, column) == value(b, column))
    }
}
