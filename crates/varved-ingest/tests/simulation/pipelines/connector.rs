//! Debezium and Kafka's producer. Now and then the connector crashes, and sends its last few transactions again.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use varved_ingest::source::SavedRecord;

use super::history::{Change, Row, Statement, Transaction};
use super::scenario::Kind;
use crate::topic::{PLACEHOLDER, Topic, field};

pub const TRANSACTION_TOPIC: &str = "db.transaction";
const COLUMNS: &str = "id:int64 n:int64 region:string body:string";

/// A record in Kafka, and what the judge needs to know of it.
#[derive(Clone)]
pub struct Sent {
    pub record: SavedRecord,
    pub sending: Sending,
    /// Its number among its transaction's events in its table. A tombstone or an END is no event.
    pub event: Option<u64>,
    pub is_bad: bool,
    /// What the record says, for the report of a failure.
    pub label: String,
}

/// One sending of a transaction.
#[derive(Clone, Copy, Default)]
pub struct Sending {
    /// The transaction's index in the history.
    pub transaction: usize,
    pub is_repeat: bool,
    /// When its records reach Kafka, counted from the start of the storm.
    pub arrives_after: Duration,
    /// A truncate has no key, so the producer picks any partition for it each time.
    pub truncate_partition: i32,
}

struct Connector {
    kind: Kind,
    partitions: i32,
    /// What builds each topic's records and counts its offsets, by the topic's name.
    topics: BTreeMap<String, Topic>,
    sent: Vec<Sent>,
}

pub fn topic_of(table: &str) -> String {
    format!("db.public.{table}")
}

/// Decides when each transaction is sent, and which are sent again.
pub fn draw_sendings(random: &mut StdRng, partitions: i32, transactions: usize) -> Vec<Sending> {
    // In some runs Kafka has all records from the start, and in others they come while the storm lasts.
    let longest_gap_ms = if random.random_bool(0.3) { 0 } else { 300 };
    let mut arrives_after = Duration::ZERO;
    let mut sendings = Vec::new();
    for newest in 0..transactions {
        let repeats = if random.random_ratio(1, 10) { random.random_range(1..=6) } else { 0 };
        let repeated = (newest + 1).saturating_sub(repeats)..=newest;
        for (nth, transaction) in [newest].into_iter().chain(repeated).enumerate() {
            arrives_after += Duration::from_millis(random.random_range(0..=longest_gap_ms));
            let truncate_partition = random.random_range(0..partitions);
            sendings.push(Sending { transaction, is_repeat: nth > 0, arrives_after, truncate_partition });
        }
    }
    sendings
}

/// The records of all topics, in the order of sending.
pub fn send(kind: Kind, partitions: i32, history: &[Transaction], sendings: &[Sending]) -> Vec<Sent> {
    let mut connector = Connector { kind, partitions, topics: BTreeMap::new(), sent: Vec::new() };
    for &sending in sendings {
        connector.send_transaction(sending, &history[sending.transaction]);
    }
    connector.sent
}

impl Connector {
    fn send_transaction(&mut self, sending: Sending, transaction: &Transaction) {
        let number = sending.transaction;
        let mut event_counts = BTreeMap::new();
        for statement in transaction {
            let is_bad = matches!(statement.change, Change::Bad { .. });
            for mut record in self.records_of(statement, sending.truncate_partition) {
                let Some(envelope) = &mut record.value else {
                    self.sent.push(Sent { record, sending, event: None, is_bad, label: "tombstone".into() });
                    continue;
                };
                let count = event_counts.entry(statement.table).or_default();
                *count += 1;
                if self.kind == Kind::Group {
                    *envelope = with_transaction(envelope, &format!("{number}:{}", statement.lsn), *count);
                }
                let label = format!("lsn {} {:?}", statement.lsn, statement.change);
                self.sent.push(Sent { record, sending, event: Some(*count), is_bad, label });
            }
        }
        if self.kind == Kind::Group {
            let record = self.end_record(number, transaction, &event_counts);
            let label = format!("END of transaction {number}");
            self.sent.push(Sent { record, sending, event: None, is_bad: false, label });
        }
    }

    /// A key's records all go to one partition.
    fn records_of(&mut self, statement: &Statement, truncate_partition: i32) -> Vec<SavedRecord> {
        let partitions = self.partitions;
        let partition_of = |id: &i64| *id as i32 % partitions;
        let whole = |id, row: &Row| json!([id, row.n, row.region, row.body]);
        let without_body = |id, row: &Row| json!([id, row.n, row.region, PLACEHOLDER]);

        let lsn = statement.lsn;
        let topic = self.topic(&topic_of(statement.table)).at(lsn);
        topic.time_ms = time_ms(lsn);
        topic.source_extras = json!({"sequence": format!(r#"["{}","{lsn}"]"#, lsn - 1)});
        match &statement.change {
            Change::Insert { id, row } => topic.on(partition_of(id)).event("c", whole(id, row)),
            Change::Update { id, row } => topic.on(partition_of(id)).upsert(whole(id, row)),
            Change::UpdateAroundBody { id, row } => topic.on(partition_of(id)).upsert(without_body(id, row)),
            Change::UpdateKey { from, to, row } => {
                topic.on(partition_of(from)).give_up_key(json!([from]), &json!([to]));
                topic.on(partition_of(to)).at(lsn).take_key(&json!([from]), without_body(to, row))
            }
            Change::Delete { id, n } => topic.on(partition_of(id)).delete(json!([id, n])),
            Change::Truncate => topic.on(truncate_partition).truncate(),
            Change::Bad { id } => topic.on(partition_of(id)).upsert(json!([id, "no number", "north", "lost"])),
        };
        take_records(topic)
    }

    /// The record that tells how many events a transaction has in each table.
    fn end_record(&mut self, number: usize, transaction: &Transaction, counts: &BTreeMap<&str, u64>) -> SavedRecord {
        let lsn = transaction.last().unwrap().lsn;
        let collection = |(table, count)| json!({"data_collection": format!("public.{table}"), "event_count": count});
        let collections: Value = counts.iter().map(collection).collect();
        let id = format!("{number}:{lsn}");
        let end = json!({"status": "END", "id": id, "data_collections": collections, "ts_ms": time_ms(lsn)});
        let partition = number as i32 % self.partitions;
        let topic = self.topic(TRANSACTION_TOPIC).on(partition).raw(None, Some(end.to_string().as_bytes()));
        take_records(topic).remove(0)
    }

    fn topic(&mut self, name: &str) -> &mut Topic {
        self.topics.entry(name.into()).or_insert_with(|| Topic::new(COLUMNS).named(name))
    }
}

/// When the source wrote this place in its log.
fn time_ms(lsn: i64) -> i64 {
    1_790_000_000_000 + lsn
}

fn take_records(topic: &mut Topic) -> Vec<SavedRecord> {
    topic.records.drain(..).map(|line| SavedRecord::parse(line.to_string().as_bytes()).unwrap()).collect()
}

/// Adds the block that `provide.transaction.metadata=true` puts in an envelope.
fn with_transaction(envelope: &[u8], id: &str, order: u64) -> Vec<u8> {
    let mut envelope: Value = serde_json::from_slice(envelope).unwrap();
    let fields = [field("id", "string"), field("data_collection_order", "int64")];
    let schema = json!({"field": "transaction", "type": "struct", "fields": fields});
    envelope["schema"]["fields"].as_array_mut().unwrap().push(schema);
    envelope["payload"]["transaction"] = json!({"id": id, "data_collection_order": order});
    envelope.to_string().into()
}
