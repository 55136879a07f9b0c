//! One partition's waiting records, as runs that a commit takes whole or not at all.
//!
//! After a restart, the connector sends again what followed its last stored offset. Those records would set rows back
//! until the newest has come again too, so a commit must not end among them.
//!
//! A truncate has no key, so each copy of it may lie in another partition, and any copy empties the table. So every copy
//! counts as a record of its transaction.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use varved_cdc::TransactionStamp;
use varved_core::changes::{Event, Op};
use varved_core::position;
use varved_table::ledger::Mark;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunKind {
    /// A record of no transaction, such as a snapshot's row.
    Standalone,
    Transaction(u64),
    /// Records that the connector has sent again.
    Resent,
}

/// Consecutive records of one kind.
pub struct Run {
    pub kind: RunKind,
    pub records: usize,
    /// The offset after the last record.
    pub end: i64,
    /// When the connector sent the first record.
    pub emitted_ms: i64,
    /// The partition's mark after the last record.
    pub mark: Arc<Mark>,
    /// Whether the run ends among resent records, before the newest has come again.
    pub ends_mid_resend: bool,
}

#[derive(Default)]
pub struct PartitionQueue {
    pub runs: VecDeque<Run>,
    /// The furthest place in the source's log that has been read.
    pub mark: Arc<Mark>,
    is_mid_resend: bool,
    /// Whether what has been written ends among resent records.
    pub is_written_mid_resend: bool,
    /// All that the connector sent before this time has been read.
    pub passed_ms: i64,
    /// The last tick at which the partition had no more records.
    pub drained_tick: u64,
    pub catch_up: CatchUp,
}

/// How far the next commit must reach in a partition, after a transaction was found to lack records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CatchUp {
    #[default]
    Done,
    /// To the partition's end, which has yet to be read.
    ToEnd,
    ToOffset(i64),
}

impl Run {
    pub fn transaction(&self) -> Option<u64> {
        match self.kind {
            RunKind::Transaction(id) => Some(id),
            RunKind::Standalone | RunKind::Resent => None,
        }
    }
}

impl PartitionQueue {
    /// How a record stands to the furthest so far. A source that was replaced has low places again, but later times.
    fn order_of(&self, stamp: &TransactionStamp) -> Ordering {
        if stamp.source_ms > self.mark.source_ms {
            return Ordering::Greater;
        }
        let by_place = position::order(stamp.place.as_deref(), self.mark.place.as_deref()).unwrap_or(Ordering::Greater);
        match self.mark.in_transaction {
            Some((transaction, order)) if stamp.transaction == Some(transaction) => {
                by_place.then(stamp.order.cmp(&order))
            }
            _ => by_place,
        }
    }

    /// Adds a record. If it begins a run, returns that run's kind.
    pub fn push(&mut self, event: &Event, stamp: &TransactionStamp) -> Option<RunKind> {
        let goes_with_previous = matches!(event.op, Op::Tombstone | Op::Skip);
        let last_kind = self.runs.back().map(|run| run.kind);
        let kind = match (stamp.transaction, self.order_of(stamp)) {
            (None, _) if goes_with_previous || self.is_mid_resend => last_kind.unwrap_or(RunKind::Standalone),
            (None, _) => RunKind::Standalone,
            (Some(id), Ordering::Greater) => {
                self.mark = Arc::new(Mark {
                    place: stamp.place.clone(),
                    source_ms: stamp.source_ms.max(self.mark.source_ms),
                    is_truncate: event.op == Op::Truncate,
                    in_transaction: Some((id, stamp.order)),
                });
                self.is_mid_resend = false;
                self.passed_ms = self.passed_ms.max(stamp.emitted_ms);
                RunKind::Transaction(id)
            }
            (Some(id), order) => {
                // A truncate may come again in another partition. The table drops the rows from before it in any case.
                self.is_mid_resend = order == Ordering::Less && !self.mark.is_truncate;
                // Records of a transaction that does not number them can share a place.
                let shares_place = order == Ordering::Equal && last_kind == Some(RunKind::Transaction(id));
                if shares_place || event.op == Op::Truncate { RunKind::Transaction(id) } else { RunKind::Resent }
            }
        };
        let continued =
            self.runs.pop_back_if(|run| run.kind == kind && (goes_with_previous || kind != RunKind::Standalone));
        self.runs.push_back(Run {
            kind,
            records: continued.as_ref().map_or(0, |run| run.records) + 1,
            end: event.offset + 1,
            emitted_ms: continued.as_ref().map_or(stamp.emitted_ms, |run| run.emitted_ms),
            mark: self.mark.clone(),
            ends_mid_resend: self.is_mid_resend,
        });
        continued.is_none().then_some(kind)
    }

    /// Notes that every record that the partition has is read.
    pub fn reach_end(&mut self) {
        if self.catch_up == CatchUp::ToEnd {
            self.catch_up = self.runs.back().map_or(CatchUp::Done, |last| CatchUp::ToOffset(last.end));
        }
    }

    /// Whether a commit that takes this many runs reaches far enough.
    pub fn is_caught_up_after(&self, runs: usize) -> bool {
        match self.catch_up {
            CatchUp::Done => true,
            CatchUp::ToEnd => false,
            CatchUp::ToOffset(offset) => self.runs.range(..runs).any(|run| run.end >= offset),
        }
    }

    /// Whether the first run is whole, so that reading more of this partition can free no memory.
    pub fn is_ahead(&self) -> bool {
        let (Some(first), Some(last)) = (self.runs.front(), self.runs.back()) else { return false };
        first.kind != last.kind && last.kind != RunKind::Resent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resend_lasts_until_both_halves_of_a_key_change_have_come_again() {
        let update = (Op::Upsert, "1:10", 1);
        let [delete, create] = [(Op::Delete, "1:20", 2), (Op::Upsert, "1:20", 3)];
        let mut queue = PartitionQueue::default();
        let push = |(op, place, order): (Op, &str, u64)| {
            let stamp =
                TransactionStamp { transaction: Some(7), place: Some(place.into()), order, ..Default::default() };
            queue.push(&Event::new(0, 0, op), &stamp);
            queue.runs.back().unwrap().ends_mid_resend
        };
        let is_mid_resend = [update, delete, create, update, delete, create].map(push);
        assert_eq!(is_mid_resend, [false, false, false, true, true, false]);
    }
}
