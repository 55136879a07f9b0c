//! Recognising the changes that the connector has sent again, in a table with no key.
//!
//! A change is known by its position and its row. That is not enough for equal rows of one `COPY`, which share a
//! position. Those are told apart by their number in the transaction if they have one, and otherwise by counting them
//! within each run of the connector: a run that sends three of them, after one that sent two, adds one row.

use foldhash::{HashMap, HashSet};
use varved_core::changes::{Op, Sending};
use varved_core::position::Position;
use xxhash_rust::xxh3::xxh3_64;

use super::super::counted::Fingerprints;
use super::Record;
use crate::index;

pub struct Repeats {
    earlier: Vec<Fingerprints>,
    /// The fingerprints of this commit's records so far.
    added: HashSet<u64>,
    /// For a change and a run: how many equal ones that run is known to have sent.
    sent_in_run: HashMap<u64, u64>,
}

/// What is remembered of a record once it has been taken.
#[derive(Default)]
pub struct Judgement {
    pub is_repeat: bool,
    pub fingerprints: Vec<u64>,
}

fn mix(parts: &[u64]) -> u64 {
    xxh3_64(&parts.iter().flat_map(|part| part.to_le_bytes()).collect::<Vec<u8>>())
}

impl Repeats {
    pub fn new(earlier: Vec<Fingerprints>) -> Self {
        Self { earlier, added: HashSet::default(), sent_in_run: HashMap::default() }
    }

    fn has(&self, fingerprint: u64) -> bool {
        self.added.contains(&fingerprint) || self.earlier.iter().any(|sorted| index::contains(sorted, fingerprint))
    }

    pub fn judge(&mut self, record: &Record, sending: Sending) -> Judgement {
        // A time alone does not tell a record that is sent again from an equal one of the same millisecond.
        let Some(position) = record.position.as_deref().filter(|text| !Position::parse(text).place.is_empty()) else {
            return Judgement::default();
        };
        if self.has(sending.value_hash) {
            return Judgement { is_repeat: true, fingerprints: Vec::new() };
        }
        let change = mix(&[xxh3_64(position.as_bytes()), sending.row_hash, u64::from(record.event.op == Op::Delete)]);
        let mut fingerprints = vec![sending.value_hash];
        let number = match (sending.order, sending.run) {
            (Some(order), _) => order,
            (None, Some(run)) => {
                let of_run = mix(&[change, run]);
                let mut sent = self.sent_in_run.get(&of_run).copied().unwrap_or(0);
                while self.has(mix(&[of_run, sent])) {
                    sent += 1;
                }
                if sent > 0 {
                    self.sent_in_run.insert(of_run, sent);
                }
                fingerprints.push(mix(&[of_run, sent]));
                sent
            }
            (None, None) => 0,
        };
        let numbered = mix(&[change, number]);
        let is_repeat = self.has(numbered);
        if !is_repeat {
            fingerprints.push(numbered);
        }
        Judgement { is_repeat, fingerprints }
    }

    pub fn remember(&mut self, fingerprints: &[u64]) {
        self.added.extend(fingerprints);
    }
}
