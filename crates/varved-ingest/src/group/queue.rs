//! One partition's waiting records, as runs that a commit takes whole or not at all.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use varved_cdc::Stamp;
use varved_core::position;
use varved_table::ledger::Mark;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A record of no transaction, such as a snapshot's row.
    Free,
    Of(u64),
    /// Records that the connector sent again. Until the newest has come again too, they would set rows back.
    Again,
}

pub struct Run {
    pub kind: Kind,
    pub records: usize,
    /// The offset after its last.
    pub end: i64,
    pub emitted_ms: i64,
    /// The lane's, after it.
    pub mark: Arc<Mark>,
    pub is_behind: bool,
}

#[derive(Default)]
pub struct Lane {
    pub runs: VecDeque<Run>,
    /// The furthest that has been read.
    pub mark: Arc<Mark>,
    is_behind: bool,
    /// Whether what has been taken ends amid records that were sent again.
    pub was_taken_behind: bool,
    /// All that the connector sent before this time has been read.
    pub passed_ms: i64,
    /// The last tick at which it had no more.
    pub drained_tick: u64,
}

impl Lane {
    /// How a record stands to the furthest so far. A source that was replaced has low places again, but later times.
    fn order_of(&self, stamp: &Stamp) -> Ordering {
        let order = position::order(stamp.place.as_deref(), self.mark.place.as_deref());
        order.filter(|_| stamp.source_ms <= self.mark.source_ms).unwrap_or(Ordering::Greater)
    }

    /// `follows` is for a tombstone, which goes with the record before it. Returns the kind of a new run.
    pub fn push(&mut self, offset: i64, stamp: &Stamp, follows: bool) -> Option<Kind> {
        let last = self.runs.back().map(|run| run.kind);
        let kind = match (stamp.transaction, self.order_of(stamp)) {
            (None, _) if follows || self.is_behind => last.unwrap_or(Kind::Free),
            (None, _) => Kind::Free,
            (Some(id), Ordering::Greater) => {
                self.mark =
                    Arc::new(Mark { place: stamp.place.clone(), source_ms: stamp.source_ms.max(self.mark.source_ms) });
                (self.is_behind, self.passed_ms) = (false, self.passed_ms.max(stamp.emitted_ms));
                Kind::Of(id)
            }
            // Several records can share a place.
            (Some(id), Ordering::Equal) if last == Some(Kind::Of(id)) => Kind::Of(id),
            (Some(_), order) => {
                self.is_behind = order == Ordering::Less;
                Kind::Again
            }
        };
        let earlier = self.runs.pop_back_if(|run| run.kind == kind && (follows || kind != Kind::Free));
        let (records, emitted_ms) = earlier.as_ref().map_or((0, stamp.emitted_ms), |run| (run.records, run.emitted_ms));
        let (mark, is_behind) = (self.mark.clone(), self.is_behind);
        self.runs.push_back(Run { kind, records: records + 1, end: offset + 1, emitted_ms, mark, is_behind });
        earlier.is_none().then_some(kind)
    }

    /// Whether its first run is whole, so that reading more of it can free nothing.
    pub fn is_ahead(&self) -> bool {
        let ends = self.runs.front().zip(self.runs.back());
        ends.is_some_and(|(first, last)| first.kind != last.kind && last.kind != Kind::Again)
    }
}
