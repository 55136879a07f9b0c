//! The values that a record lacks, and the row that they are taken from.
//!
//! **Placeholders.** PostgreSQL leaves a large value out of an update that did not change it. The value is taken from
//! the source's row before the update. That is the key's stored row, unless the row has missed a change.
//!
//! **Key changes.** `UPDATE t SET id = 2 WHERE id = 1` is a delete of 1 and a create of 2, often in different Kafka
//! partitions, and the create can hold placeholders whose values lived under 1.
//!
//! - If the delete comes first, the row that it removes is kept, for the create to find in this commit or a later one.
//! - If the create comes first, the stored row of 1 will not do, since updates to it may still be waiting before the
//!   delete. So the create waits for the delete, and is refused if none comes.

use std::cmp::Ordering;

use varved_core::Error;
use varved_core::changes::{NO_PARTITION, RESTORED};
use varved_core::error::Remedy;

use super::{KeepReason, Round, RowMerger, Verdict};
use crate::write::batch::RowId;
use crate::write::toast;

/// Where a record's missing values are.
enum Source {
    Row(RowId),
    /// This row is the nearest there is, but has missed a change. The text says which.
    Stale(RowId, String),
    /// A record that is still to come may have them.
    Wait,
    /// The connector sent the record again, and its row has been deleted since.
    Redelivered,
    /// No row has them. The text says why.
    Missing(&'static str),
}

const NO_ROW: Source = Source::Missing("the table has no earlier row to take it from");

impl RowMerger<'_> {
    /// Fills in the values that an upsert lacks.
    pub(super) fn complete(&mut self, record: RowId, current: Option<RowId>, round: Round) -> Verdict {
        let batch = self.batch;
        let event = batch.event(record);
        let names = event.note.as_ref().map_or(&[][..], |note| &note.unavailable);
        let unavailable: Vec<usize> = names.iter().filter_map(|name| batch.schema.index_of(name)).collect();
        let mut nulls: Vec<usize> = self.context.doubtful_nulls(batch, record).collect();
        if unavailable.is_empty() && nulls.is_empty() {
            return Verdict::Apply;
        }
        let refuse = |columns: &[usize], why: &str| {
            let names: Vec<&str> = columns.iter().map(|&column| batch.schema.columns[column].name.as_str()).collect();
            Verdict::Incomplete(format!("the source left out the unchanged `{}`, and {why}", names.join("`, `")))
        };
        let (row, staleness) = match self.source_for(record, current, round) {
            Source::Row(row) => (row, None),
            Source::Stale(row, why) => (row, Some(why)),
            Source::Wait => return Verdict::Wait,
            // A row from a file may lack columns, which are null under a new key.
            _ if unavailable.is_empty() || event.partition == NO_PARTITION => return Verdict::Apply,
            Source::Redelivered => return Verdict::Pass,
            Source::Missing(why) => return refuse(&unavailable, why),
        };

        nulls.retain(|&column| {
            let (values, row) = self.merged_cell(row, column);
            toast::is_large(&batch.schema.columns[column].kind, values, row)
        });
        if let Some(&column) = nulls.first()
            && self.context.large_nulls().is_none()
        {
            if self.context.state.settings.has_source {
                let name = &batch.schema.columns[column].name;
                return Verdict::Incomplete(format!(
                    "its null in `{name}` may stand for a large value that the update left alone"
                ));
            }
            return Verdict::Stop(question_about_null(&batch.schema.columns[column].name));
        }
        let lacking = [unavailable, nulls].concat();
        if let Some(why) = staleness
            && !lacking.is_empty()
        {
            return refuse(&lacking, &why);
        }
        for column in lacking {
            self.fill(record, column, row);
        }
        Verdict::Apply
    }

    /// Why a key's live row is not what the source held before a record, if it is not.
    pub(super) fn why_stale(&self, record: RowId, row: RowId) -> Option<String> {
        let row_position = self.batch.position(row);
        let row = self.batch.event(row);
        if row.partition == RESTORED {
            return Some("the source has moved on from the row that a restore brought back".into());
        }
        let offset = self.letters.missed_by(row, row_position, self.batch.event(record), &self.context.chronology)?;
        Some(format!("the stored row has missed the dead letter at offset {offset}, which must be replayed first"))
    }

    fn source_for(&self, record: RowId, current: Option<RowId>, round: Round) -> Source {
        let event = self.batch.event(record);
        let under_former_key =
            self.batch.former_key(record).and_then(|delete| self.current.get(self.batch.sort_key(delete)));
        let live_row = current.into_iter().chain(under_former_key.copied()).find(|&row| self.is_live(row));
        if event.partition == NO_PARTITION {
            return live_row.map_or(NO_ROW, Source::Row);
        }
        // A change at or past this position shows that the connector is sending the record again.
        let is_sent_again = current.is_some_and(|current| self.is_since(current, record));
        let old_key = event.note.as_ref().and_then(|note| note.old_key.as_ref());
        match (live_row, old_key) {
            (None, _) if is_sent_again => Source::Redelivered,
            (_, Some((old_key, _))) if !is_sent_again => self.source_under_old_key(record, old_key, round),
            _ if self.awaits_other_partition(record, live_row, round) => Source::Wait,
            (None, _) => NO_ROW,
            (Some(row), _) => match self.why_stale(record, row) {
                Some(why) => Source::Stale(row, why),
                None => Source::Row(self.latest_version(record, row)),
            },
        }
    }

    /// In a topic that has grown, the key's latest row may still lie unread in the partition that the key has left.
    fn awaits_other_partition(&self, record: RowId, live_row: Option<RowId>, round: Round) -> bool {
        let partition = self.batch.event(record).partition;
        let has_stayed = live_row.is_some_and(|row| self.batch.event(row).partition == partition);
        let has_more = |other: i32| {
            round == Round::First || self.context.unread.contains(&other) || self.first_waiting(other).is_some()
        };
        (self.context.is_scattered || !has_stayed) && self.may_be_early(record, round, has_more)
    }

    fn source_under_old_key(&self, record: RowId, old_key: &[u8], round: Round) -> Source {
        let old = self.current.get(old_key).copied();
        let is_deleted = old.is_some_and(|old| !self.is_live(old));
        let removed_at = |position| {
            let halves = self
                .kept_under(old_key)
                .filter(|kept| matches!(kept.reason, KeepReason::KeyChange | KeepReason::Stale));
            halves.filter(move |kept| self.batch.position(kept.record) == position)
        };
        // A delete that is sent again may remove a later row, so the first counts. A tombstone has no position to
        // match by, so there the latest does.
        let position = self.batch.position(record);
        let mut removed = position.and_then(|position| removed_at(Some(position)).last());
        if removed.is_none() && (is_deleted || position.is_none()) {
            removed = removed_at(None).next();
        }
        match removed {
            Some(kept) if kept.reason == KeepReason::Stale => {
                Source::Stale(kept.row, "its old key's row had missed a change".into())
            }
            Some(kept) => Source::Row(kept.row),
            None if old.is_some_and(|old| self.is_since(old, record)) => NO_ROW,
            None if round == Round::Last => Source::Missing("the delete of its old key has not come"),
            None => Source::Wait,
        }
    }

    /// Whether a change is at or past a record's position.
    fn is_since(&self, change: RowId, record: RowId) -> bool {
        matches!(self.order(change, record), Some(Ordering::Greater | Ordering::Equal))
    }
}

fn question_about_null(column: &str) -> Error {
    let keep = Remedy::new("answer", &["--large-nulls", "unchanged"]);
    let store = Remedy::new("answer", &["--large-nulls", "null"]);
    Error::input(format!(
        "an update has a null in `{column}` over a large value. Debezium sends that both for a real null and for a value \
         that the update left alone. To keep such values, run {keep}. To store such nulls, run {store}. The setting \
         `large_nulls` answers in advance, and with REPLICA IDENTITY FULL the source leaves nothing out"
    ))
    .with_remedies([keep, store])
}
