//! Recognising an erased key without storing it. [`Erasure`] is a stored format, like the entries.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aws_lc_rs::hmac;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use varved_core::changes::{Event, Op};
use varved_core::schema::Column;
use varved_core::{Instant, key, position};

use super::{Offsets, SourceState};

/// Keys that were erased, as keyed hashes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    pub at: Instant,
    /// Where the table stood in its topic.
    pub offsets: Offsets,
    pub topic_id: Option<String>,
    pub secret: String,
    /// Sixteen bits of each key's plain hash, which spare most other keys the keyed one.
    pub hints: BTreeSet<u16>,
    /// The keyed hash of each key, with the source's position of its row.
    pub keys: BTreeMap<String, Option<String>>,
    /// The keyed hash of each former key that another row has had since, with the position at which it was given up.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reused_keys: BTreeMap<String, String>,
    /// The keyed hash of each key whose row has stayed without its earlier versions, with that row's position.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub staying_keys: BTreeMap<String, String>,
    /// The key's columns, whose names and types decide how the keys were spelled. Earlier releases left it empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key_columns: Vec<Column>,
}

/// Which versions of a key an erasure covers.
pub enum Coverage<'a> {
    AllVersions,
    /// All but the live row.
    EarlierVersions,
    /// Those up to this position, at which the erased row gave the key up.
    Until(&'a str),
}

fn hint_of(record_key: &str) -> u16 {
    key::hash(record_key) as u16
}

impl Erasure {
    /// The keyed hash of a key.
    fn tag(&self, record_key: &str) -> String {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        hex::encode(&hmac::sign(&secret, record_key.as_bytes()).as_ref()[..16])
    }

    pub fn add(&mut self, record_key: &str, position: Option<String>) {
        self.hints.insert(hint_of(record_key));
        self.keys.insert(self.tag(record_key), position);
    }

    pub fn add_reused(&mut self, record_key: &str, given_up_at: String) {
        self.hints.insert(hint_of(record_key));
        self.reused_keys.insert(self.tag(record_key), given_up_at);
    }

    pub fn add_staying(&mut self, record_key: &str, written_at: String) {
        self.hints.insert(hint_of(record_key));
        self.staying_keys.insert(self.tag(record_key), written_at);
    }

    pub fn holds(&self, record_key: &str) -> bool {
        self.hints.contains(&hint_of(record_key)) && self.keys.contains_key(&self.tag(record_key))
    }

    pub fn coverage(&self, record_key: &str) -> Option<Coverage<'_>> {
        let tag = self.tag(record_key);
        if self.keys.contains_key(&tag) {
            return Some(Coverage::AllVersions);
        }
        if self.staying_keys.contains_key(&tag) {
            return Some(Coverage::EarlierVersions);
        }
        self.reused_keys.get(&tag).map(|given_up_at| Coverage::Until(given_up_at))
    }

    /// Whether the table had read this record before the erasure.
    pub fn had_read(&self, source_state: &SourceState, partition: i32, offset: i64) -> bool {
        let is_same_topic = self.topic_id.is_none() || self.topic_id == source_state.topic_id;
        is_same_topic && self.offsets.get(&partition).is_some_and(|&next| offset < next)
    }

    /// Whether a record would bring back a row that this erased, or its key. `is_live` says that the key has a new row.
    pub fn blocks(
        &self,
        source_state: &SourceState,
        record_key: &str,
        event: &Event,
        at: Option<&str>,
        is_live: bool,
    ) -> bool {
        let tag = self.tag(record_key);
        let is_up_to =
            |last: Option<&String>| position::order(at, last.map(String::as_str)).is_some_and(Ordering::is_le);
        if let Some(written_at) = self.staying_keys.get(&tag) {
            let is_read_again = self.had_read(source_state, event.partition, event.offset);
            return position::precedes(at, Some(written_at)) || (is_live && is_read_again);
        }
        let Some(erased_at) = self.keys.get(&tag) else { return is_up_to(self.reused_keys.get(&tag)) };
        let was_waiting = event.is_update && position::time_ms(at).is_some_and(|ms| ms <= self.at.unix_ms());
        self.had_read(source_state, event.partition, event.offset)
            || is_up_to(erased_at.as_ref())
            || (!is_live && (was_waiting || event.op != Op::Upsert))
    }
}

/// The keys of all of a table's erasures. Looking a key up hashes it once, however many erasures there are.
#[derive(Default)]
pub struct ErasedKeys {
    erasures: Vec<Arc<Erasure>>,
    /// For each hint, the indexes of the erasures that have it.
    by_hint: HashMap<u16, Vec<usize>>,
}

impl ErasedKeys {
    pub fn new(erasures: &[Arc<Erasure>]) -> Self {
        let mut by_hint: HashMap<u16, Vec<usize>> = HashMap::default();
        for (index, erasure) in erasures.iter().enumerate() {
            for &hint in &erasure.hints {
                by_hint.entry(hint).or_default().push(index);
            }
        }
        Self { erasures: erasures.to_vec(), by_hint }
    }

    #[inline]
    pub fn holds(&self, record_key: &str) -> bool {
        !self.by_hint.is_empty() && !self.of_key(record_key).is_empty()
    }

    /// Whether an erasure has taken away every version of a key.
    pub fn has_erased(&self, record_key: &str) -> bool {
        self.of_key(record_key).iter().any(|erasure| erasure.holds(record_key))
    }

    /// Whether the table had read this record before one of the erasures.
    pub fn had_read(&self, source_state: &SourceState, partition: i32, offset: i64) -> bool {
        self.erasures.iter().any(|erasure| erasure.had_read(source_state, partition, offset))
    }

    /// The erasures that name a key.
    pub fn of_key(&self, record_key: &str) -> Vec<&Erasure> {
        let Some(indexes) = self.by_hint.get(&hint_of(record_key)) else { return Vec::new() };
        let candidates: Vec<&Erasure> = indexes.iter().map(|&index| &*self.erasures[index]).collect();
        let mut found = Vec::new();
        // An erasure takes the secret of the one before it, so one keyed hash serves them all.
        for alike in candidates.chunk_by(|a, b| a.secret == b.secret) {
            let tag = alike[0].tag(record_key);
            let has_key = |erasure: &&Erasure| {
                erasure.keys.contains_key(&tag)
                    || erasure.reused_keys.contains_key(&tag)
                    || erasure.staying_keys.contains_key(&tag)
            };
            found.extend(alike.iter().copied().filter(has_key));
        }
        found
    }
}
