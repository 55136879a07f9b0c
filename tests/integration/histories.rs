//! Random histories of a source table, spread over partitions and cut into commits at random.
//!
//! Each key must end as it is in the source, or have a dead letter. And even then its row must be one that the source has
//! held, since a value that is filled in on a guess would make another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Lake, PLACEHOLDER, Topic};

const KEYS: i64 = 6;
const STATEMENTS: i64 = 40;

/// The source's row: a counter, and a value that is large enough to be left out of updates.
type Row = (i64, String);

#[derive(Clone)]
enum Change {
    Insert(i64, Row),
    /// From a key and a row to a key and a row.
    Update(i64, Row, i64, Row),
    Delete(i64, Row),
    Truncate,
}

#[derive(Clone)]
struct Statement {
    lsn: i64,
    change: Change,
    /// Its counter is sent as text, so that it cannot be stored.
    is_bad: bool,
}

/// The source table, and every row that it has held.
#[derive(Default)]
struct Source {
    rows: BTreeMap<i64, Row>,
    held: BTreeSet<(i64, Row)>,
}

impl Source {
    fn change(&mut self, random: &mut StdRng, lsn: i64) -> Change {
        let key = random.random_range(0..KEYS);
        let other = random.random_range(0..KEYS);
        let fresh = (lsn, format!("body {lsn}"));
        let change = match (self.rows.remove(&key), random.random_range(0..30)) {
            (_, 0) => Change::Truncate,
            (None, _) => Change::Insert(key, fresh),
            (Some(old), 1..5) => Change::Delete(key, old),
            (Some(old), 5..13) => Change::Update(key, old, key, fresh),
            (Some(old), draw) => {
                let new_key = if draw < 21 && !self.rows.contains_key(&other) { other } else { key };
                Change::Update(key, old.clone(), new_key, (lsn, old.1))
            }
        };
        match &change {
            Change::Insert(key, row) | Change::Update(_, _, key, row) => {
                self.rows.insert(*key, row.clone());
                self.held.insert((*key, row.clone()));
            }
            Change::Delete(..) => {}
            Change::Truncate => self.rows.clear(),
        }
        change
    }
}

/// Debezium and Kafka's producer.
struct Connector {
    topic: Topic,
    partitions: i32,
    /// The keys that each record is about, by its partition and offset.
    keys: BTreeMap<(i64, i64), Vec<i64>>,
}

impl Connector {
    fn send(&mut self, random: &mut StdRng, statement: &Statement) {
        let is_keyless = self.topic.is_keyless;
        let whole = |key: i64, row: &Row| json!([key, row.0, row.1]);
        let sent = |key: i64, row: &Row, old: Option<&Row>| {
            let is_left_out = !is_keyless && old.is_some_and(|old| old.1 == row.1);
            json!([
                key,
                if statement.is_bad { json!("?") } else { json!(row.0) },
                if is_left_out { PLACEHOLDER } else { &row.1 }
            ])
        };
        let mut record = |keys: &[i64], write: &dyn Fn(&mut Topic)| {
            let partition = match keys.first().filter(|_| !is_keyless) {
                Some(key) => *key as i32 % self.partitions,
                None => random.random_range(0..self.partitions),
            };
            self.topic.time_ms = 1_790_000_000_000 + statement.lsn;
            let offset = self.topic.offsets.get(&partition).copied().unwrap_or(0);
            self.keys.insert((partition.into(), offset), keys.into());
            write(self.topic.on(partition).at(statement.lsn));
        };
        match &statement.change {
            Change::Truncate => record(&[], &|topic| _ = topic.truncate()),
            Change::Insert(key, row) => record(&[*key], &|topic| _ = topic.event("c", sent(*key, row, None))),
            Change::Delete(key, old) if is_keyless => record(&[*key], &|topic| _ = topic.event("d", whole(*key, old))),
            Change::Delete(key, _) => record(&[*key], &|topic| _ = topic.delete(json!([key]))),
            Change::Update(from, old, to, new) if is_keyless => {
                record(&[*from, *to], &|topic| _ = topic.update(whole(*from, old), sent(*to, new, None)))
            }
            Change::Update(from, old, to, new) if from == to => {
                record(&[*to], &|topic| _ = topic.upsert(sent(*to, new, Some(old))))
            }
            Change::Update(from, old, to, new) => {
                record(&[*from], &|topic| _ = topic.give_up_key(json!([from]), &json!([to])));
                record(&[*to], &|topic| _ = topic.take_key(&json!([from]), sent(*to, new, Some(old))));
            }
        }
    }
}

/// The records in an order in which a consumer may get them: each partition's in theirs, and otherwise in bursts.
fn shuffled(random: &mut StdRng, records: &[Value]) -> Vec<Value> {
    let mut partitions: BTreeMap<i64, VecDeque<Value>> = BTreeMap::new();
    for record in records {
        partitions.entry(record["partition"].as_i64().unwrap()).or_default().push_back(record.clone());
    }
    let mut queues: Vec<VecDeque<Value>> = partitions.into_values().collect();
    let mut read = Vec::new();
    while !queues.is_empty() {
        let chosen = random.random_range(0..queues.len());
        let burst = random.random_range(1..20).min(queues[chosen].len());
        read.extend(queues[chosen].drain(..burst));
        queues.retain(|queue| !queue.is_empty());
    }
    read
}

/// Returns whether the table equals the source.
fn check(seed: u64) -> bool {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut topic = Topic::new("id:int64 n:int64 body:string");
    topic.is_keyless = random.random_ratio(1, 3);
    let mut connector = Connector { topic, partitions: random.random_range(1..4), keys: BTreeMap::new() };
    let grows_at = random.random_range(0..2 * STATEMENTS);
    let has_bad_records = random.random_ratio(1, 3);

    let mut source = Source::default();
    let mut log: Vec<Statement> = Vec::new();
    for number in 0..STATEMENTS {
        let lsn = 1000 + 10 * number;
        let change = source.change(random, lsn);
        log.push(Statement { lsn, change, is_bad: has_bad_records && random.random_ratio(1, 10) });
        connector.partitions += i32::from(number == grows_at);
        connector.send(random, &log[log.len() - 1]);
        if random.random_ratio(1, 12) {
            let resent = random.random_range(1..8).min(log.len());
            log[log.len() - resent..].iter().for_each(|statement| connector.send(random, statement));
        }
    }

    let Connector { mut topic, keys, .. } = connector;
    let records = shuffled(random, &topic.records);
    let lake = Lake::new("");
    // Between two runs the process forgets all that it held in memory.
    for end in [random.random_range(0..2 * records.len()).min(records.len()), records.len()] {
        let key = if topic.is_keyless { "key = \"id\"" } else { "" };
        lake.configure(&format!("commit_records = {}\n{key}", [1, 2, 5, 20, 1000][random.random_range(0..5)]));
        topic.records = records[..end.max(1)].to_vec();
        lake.ingest(&topic).ok();
    }

    let mut refused_keys: BTreeSet<i64> = BTreeSet::new();
    for letter in lake.json("dead-letters list TABLE") {
        refused_keys.extend(&keys[&(letter["partition"].as_i64().unwrap(), letter["offset"].as_i64().unwrap())]);
    }
    let row_of =
        |row: Value| (row["id"].as_i64().unwrap(), (row["n"].as_i64().unwrap(), row["body"].as_str().unwrap().into()));
    let stored: BTreeMap<i64, Row> = lake.json("read TABLE").into_iter().map(row_of).collect();
    let again = format!("run it again with VARVED_HISTORIES={seed}..{}", seed + 1);
    for key in (0..KEYS).filter(|key| !refused_keys.contains(key)) {
        assert_eq!(stored.get(&key), source.rows.get(&key), "key {key} has no dead letter; {again}");
    }
    for (key, row) in &stored {
        assert!(source.held.contains(&(*key, row.clone())), "the source never held {key}: {row:?}; {again}");
    }
    stored == source.rows
}

#[test]
fn a_table_equals_its_source_or_has_refused() {
    let seeds = std::env::var("VARVED_HISTORIES").unwrap_or("0..24".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let equal = seeds.clone().filter(|&seed| check(seed)).count();
    println!("{equal} of {} tables equal their source, and the others have dead letters", seeds.clone().count());
    // Refusing everything would pass the checks above.
    assert!(seeds.clone().count() < 20 || equal * 3 >= seeds.count() * 2, "only {equal} tables equal their source");
}
