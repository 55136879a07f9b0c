//! A made-up shop whose orders change, and the messages that Debezium would send for them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use varved_core::schema::calendar;

const REGIONS: [&str; 3] = ["americas", "asia", "europe"];
const STATUSES: [&str; 4] = ["placed", "paid", "packed", "shipped"];
const OPENING_US: i64 = 1_767_258_000_000_000;

#[derive(Clone, Copy)]
struct Order {
    region: &'static str,
    status: &'static str,
    cents: i32,
    placed_us: i64,
}

pub struct Shop {
    orders: BTreeMap<i64, Order>,
    random: StdRng,
    /// How many changes there have been, which serves as a position and as the next id.
    changes: i64,
}

/// A Kafka record. One without a value is a tombstone.
pub struct Message {
    pub id: i64,
    pub key: String,
    pub value: Option<String>,
}

impl Shop {
    pub fn new() -> Self {
        Self { orders: BTreeMap::new(), random: StdRng::seed_from_u64(1), changes: 0 }
    }

    pub fn insert(&mut self) -> Vec<Message> {
        let id = self.changes + 1;
        let region = REGIONS[self.random.random_range(0..REGIONS.len())];
        let cents = self.random.random_range(500..50_000);
        self.orders.insert(id, Order { region, status: STATUSES[0], cents, placed_us: OPENING_US + id * 61_000_000 });
        vec![self.message(id, "c")]
    }

    /// Makes a random change: an insert, an update, a move to another region, or a delete.
    pub fn change(&mut self) -> Vec<Message> {
        let roll = self.random.random_range(0..10);
        let from = self.random.random_range(0..=self.changes);
        let Some((&id, order)) = self.orders.range_mut(from..).next() else {
            return self.insert();
        };
        match roll {
            0 | 1 => return self.insert(),
            2 => {
                self.orders.remove(&id);
                let delete = self.message(id, "d");
                let tombstone = Message { id, key: delete.key.clone(), value: None };
                return vec![delete, tombstone];
            }
            3 => order.region = REGIONS[self.random.random_range(0..REGIONS.len())],
            _ => order.status = STATUSES[self.random.random_range(1..STATUSES.len())],
        }
        vec![self.message(id, "u")]
    }

    /// The orders as `varved read --format jsonl` should print them, by id.
    pub fn expected(&self) -> BTreeMap<i64, Value> {
        let row = |id: i64, order: &Order| {
            let mut placed_at = String::new();
            calendar::write_timestamp(&mut placed_at, order.placed_us, "");
            let total = format!("{}.{:02}", order.cents / 100, order.cents % 100);
            json!({"id": id, "region": order.region, "status": order.status, "total": total, "placed_at": placed_at})
        };
        self.orders.iter().map(|(&id, order)| (id, row(id, order))).collect()
    }

    fn message(&mut self, id: i64, op: &str) -> Message {
        self.changes += 1;
        let id_field = json!({"field": "id", "type": "int64"});
        let columns = json!([
            id_field,
            {"field": "region", "type": "string"},
            {"field": "status", "type": "string"},
            {"field": "total", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2", "connect.decimal.precision": "10"}},
            {"field": "placed_at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
        ]);
        let schema = json!({"type": "struct", "fields": [
            {"field": "before", "type": "struct", "optional": true, "fields": columns},
            {"field": "after", "type": "struct", "optional": true, "fields": columns},
            {"field": "source", "type": "struct", "fields": [{"field": "lsn", "type": "int64"}]},
            {"field": "op", "type": "string"},
        ]});
        let after = self.orders.get(&id).map(|order| {
            json!({"id": id, "region": order.region, "status": order.status, "total": BASE64.encode(order.cents.to_be_bytes()), "placed_at": order.placed_us})
        });
        let key = json!({"schema": {"type": "struct", "fields": [id_field]}, "payload": {"id": id}});
        let value = json!({"schema": schema, "payload": {"before": null, "after": after, "source": {"lsn": self.changes}, "op": op}});
        Message { id, key: key.to_string(), value: Some(value.to_string()) }
    }
}
