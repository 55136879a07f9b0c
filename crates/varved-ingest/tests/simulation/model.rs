//! A random source table, the records that Debezium would send for it, and what they must leave in our table.
//!
//! A key's records are all in one partition, so the right table is a function of the offsets alone: a map from each key
//! to its last change below them.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use varved_ingest::source::SavedRecord;

use crate::topic::{PLACEHOLDER, Topic, decimal};

pub const PARTITIONS: i32 = 3;
pub type Offsets = BTreeMap<i32, i64>;
/// By id: the region, the body and the amount in cents.
pub type Rows = BTreeMap<i64, Row>;
pub type Row = (String, String, i64);

pub struct Model {
    /// By partition.
    pub records: Vec<Vec<SavedRecord>>,
    /// Each has a partition, an offset, an id, and the row that the source had afterwards.
    changes: Vec<(i32, i64, i64, Option<Row>)>,
    bad_records: Vec<(i32, i64)>,
}

struct Source {
    topic: Topic,
    rows: Rows,
    /// What an amount is multiplied by on the wire, which changes with the column's scale.
    factor: i64,
    model: Model,
}

impl Model {
    pub fn generate(random: &mut StdRng, keys: i64, changes: usize) -> Self {
        let topic = Topic::new("id:int64 region:string body:string amount:decimal(10,2)");
        let model =
            Self { records: vec![Vec::new(); PARTITIONS as usize], changes: Vec::new(), bad_records: Vec::new() };
        let mut source = Source { topic, rows: Rows::new(), factor: 1, model };
        // In some runs a new scale comes on the way, which makes the writer rewrite the table.
        let rescale_at = random.random_range(0..changes * 3);
        // In some, new keys rise.
        let are_rising = random.random_bool(0.3);
        for number in 0..changes {
            if number == rescale_at {
                source.topic.alter("id:int64 region:string body:string amount:decimal(14,4)");
                source.factor = 100;
            }
            let keys = if are_rising { 1 + keys * number as i64 / changes as i64 } else { keys };
            source.change(random, keys, number);
        }
        for record in &source.topic.records {
            let record = SavedRecord::parse(record.to_string().as_bytes()).unwrap();
            source.model.records[record.partition as usize].push(record);
        }
        source.model
    }

    pub fn ends(&self) -> Offsets {
        self.records.iter().filter_map(|records| records.last()).map(|last| (last.partition, last.offset + 1)).collect()
    }

    /// The last change of each key that has one between these offsets.
    pub fn changes(&self, from: &Offsets, to: &Offsets) -> BTreeMap<i64, Option<Row>> {
        let within = self.changes.iter().filter(|(partition, offset, ..)| {
            !is_below(from, *partition, *offset) && is_below(to, *partition, *offset)
        });
        within.map(|(_, _, id, row)| (*id, row.clone())).collect()
    }

    pub fn rows(&self, at: &Offsets) -> Rows {
        self.changes(&Offsets::new(), at).into_iter().filter_map(|(id, row)| Some((id, row?))).collect()
    }

    pub fn bad_records(&self) -> Vec<(i32, i64)> {
        let mut bad = self.bad_records.clone();
        bad.sort();
        bad
    }
}

fn is_below(offsets: &Offsets, partition: i32, offset: i64) -> bool {
    offsets.get(&partition).is_some_and(|&next| offset < next)
}

impl Source {
    fn change(&mut self, random: &mut StdRng, keys: i64, number: usize) {
        let (id, other) = (random.random_range(0..keys), random.random_range(0..keys));
        let fresh =
            (["north", "south"][random.random_range(0..2)].to_string(), format!("body {number}"), number as i64);
        self.topic.on(id as i32 % PARTITIONS).skip(i64::from(random.random_bool(0.1)));
        match (random.random_range(0..20), self.rows.get(&id).cloned()) {
            (0, _) => {
                self.model.bad_records.push((self.topic.partition, self.next_offset()));
                self.topic.raw(None, Some(b"no JSON"));
            }
            (1..4, Some(_)) => _ = self.note(id, None).delete(json!([id])),
            (4, Some(_)) => _ = self.note(id, None).tombstone(json!([id])),
            (5..7, Some(row)) if !self.rows.contains_key(&other) => {
                let (lsn, sent) = (self.topic.lsn, self.sent(other, &row, PLACEHOLDER));
                self.note(id, None).give_up_key(json!([id]), &sent).on(other as i32 % PARTITIONS);
                self.note(other, Some(row)).at(lsn).take_key(&json!([id]), sent);
            }
            (7..11, Some((_, body, _))) => {
                let sent = self.sent(id, &fresh, PLACEHOLDER);
                self.note(id, Some((fresh.0, body, fresh.2))).upsert(sent);
            }
            _ => {
                let sent = self.sent(id, &fresh, &fresh.1);
                self.note(id, Some(fresh)).upsert(sent);
            }
        }
    }

    fn next_offset(&self) -> i64 {
        self.topic.offsets.get(&self.topic.partition).copied().unwrap_or(0)
    }

    fn sent(&self, id: i64, (region, _, cents): &Row, body: &str) -> Value {
        json!([id, region, body, decimal((cents * self.factor).into())])
    }

    /// Notes what the next record does.
    fn note(&mut self, id: i64, row: Option<Row>) -> &mut Topic {
        self.model.changes.push((self.topic.partition, self.next_offset(), id, row.clone()));
        self.rows.remove(&id);
        self.rows.extend(row.map(|row| (id, row)));
        &mut self.topic
    }
}
