//! How much of one source transaction has come, against what its END record counts.

use std::collections::BTreeMap;

use varved_cdc::TransactionStamp;
use varved_table::ledger::Offsets;

use super::{TRANSACTION_TOPIC, TopicNumber};

#[derive(Default)]
pub struct Tally {
    pub end: Option<End>,
    /// A bit for each record that has come, by topic and in words of 64, so that a resent record counts once.
    seen: BTreeMap<(TopicNumber, u64), u64>,
    counts: BTreeMap<TopicNumber, u64>,
    /// How many of its runs wait in the partitions' queues.
    pub runs: usize,
    /// The newest times of its records, by the connector's clock and by the source's.
    pub emitted_ms: i64,
    pub source_ms: i64,
    /// The tick at which its last record came.
    pub tick: u64,
    pub is_given_up: bool,
    /// Whether a table has stored it or a later transaction, so that Kafka already has all that will come of it.
    pub is_overtaken: bool,
    /// Some of it is written though it is incomplete, so nothing can commit before the rest.
    pub is_open: bool,
}

/// A transaction's END record in the transaction topic.
pub struct End {
    pub needs: Vec<Need>,
    pub partition: i32,
    pub offset: i64,
    pub source_ms: i64,
    pub tick: u64,
}

/// How many records a transaction has in one of the group's topics.
pub struct Need {
    pub topic: TopicNumber,
    pub records: u64,
}

impl End {
    /// Stops waiting for the tables that have stored this transaction. When one table reads its topic again, the others
    /// do not.
    pub fn excuse_stored(&mut self, stored_boundaries: &BTreeMap<TopicNumber, Offsets>) {
        for need in &mut self.needs {
            let next = stored_boundaries.get(&need.topic).and_then(|offsets| offsets.get(&self.partition));
            if next.is_some_and(|&next| self.offset < next) {
                need.records = 0;
            }
        }
    }
}

impl Tally {
    /// The tally for records that come after their transaction was finished, which wait for nothing.
    pub fn given_up() -> Self {
        Self { is_given_up: true, ..Self::default() }
    }

    pub fn count(&mut self, topic: TopicNumber, stamp: &TransactionStamp, tick: u64) {
        let word = self.seen.entry((topic, stamp.order / 64)).or_default();
        let bit = 1 << (stamp.order % 64);
        *self.counts.entry(topic).or_default() += u64::from(*word & bit == 0);
        *word |= bit;
        self.tick = tick;
        self.emitted_ms = self.emitted_ms.max(stamp.emitted_ms);
        self.source_ms = self.source_ms.max(stamp.source_ms);
    }

    /// The topics that have yet to bring some of the transaction.
    pub fn lacking(&self) -> Vec<TopicNumber> {
        let Some(end) = &self.end else { return vec![TRANSACTION_TOPIC] };
        end.needs.iter().filter(|need| !self.meets(need)).map(|need| need.topic).collect()
    }

    fn meets(&self, need: &Need) -> bool {
        self.counts.get(&need.topic).copied().unwrap_or(0) >= need.records
    }

    pub fn is_complete(&self) -> bool {
        self.is_given_up || self.end.as_ref().is_some_and(|end| end.needs.iter().all(|need| self.meets(need)))
    }

    /// Whether any of its records have been read and not committed.
    pub fn has_records(&self) -> bool {
        self.runs > 0 || self.is_open
    }

    /// A topic that has records of the transaction, though the END does not count any there.
    pub fn uncounted_topic(&self) -> Option<TopicNumber> {
        let end = self.end.as_ref()?;
        self.counts.keys().copied().find(|&topic| end.needs.iter().all(|need| need.topic != topic))
    }
}
