//! Knowing an erased key again, without storing it.

use aws_lc_rs::hmac;

use super::{Event, position};
use crate::hudi::key;
use crate::ledger::{Cursor, Erasure};
use crate::schema::text::hex;

impl Erasure {
    fn tag(&self, record_key: &str) -> String {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        hex(&hmac::sign(&secret, record_key.as_bytes()).as_ref()[..16])
    }

    pub fn add(&mut self, record_key: &str, position: Option<String>) {
        self.hints.insert(key::hash(record_key) as u16);
        self.keys.insert(self.tag(record_key), position);
    }

    pub fn holds(&self, record_key: &str) -> bool {
        self.find(record_key).is_some()
    }

    fn find(&self, record_key: &str) -> Option<&Option<String>> {
        self.hints.contains(&(key::hash(record_key) as u16)).then(|| self.keys.get(&self.tag(record_key)))?
    }

    /// Whether the table had read this record before the erasure.
    pub fn had_read(&self, cursor: &Cursor, partition: i32, offset: i64) -> bool {
        let is_same_topic = self.topic_id.is_none() || self.topic_id == cursor.topic_id;
        is_same_topic && self.offsets.get(&partition).is_some_and(|&next| offset < next)
    }

    /// Whether a record would bring back a row that this erased, or its key. `is_live` says that the key has a new row.
    pub fn blocks(&self, cursor: &Cursor, record_key: &str, event: &Event, at: Option<&str>, is_live: bool) -> bool {
        let Some(erased_at) = self.find(record_key) else { return false };
        let is_sent_again = position::order(at, erased_at.as_deref()).is_some_and(|order| order.is_le());
        let was_waiting = event.is_update && position::time_ms(at).is_some_and(|ms| ms <= self.at.unix_ms());
        self.had_read(cursor, event.partition, event.offset)
            || is_sent_again
            || (!is_live && (was_waiting || event.op != super::Op::Upsert))
    }
}
