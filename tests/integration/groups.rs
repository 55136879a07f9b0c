//! Tables that commit together, cut at the source's transactions.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::recordings::assert_same;
use crate::support::{Broker, Daemon, Lake, Outcome, Topic, eventually, fixture};

fn recording(name: &str) -> Vec<Value> {
    let file = std::fs::File::open(fixture(&format!("streams/{name}/records.jsonl.gz"))).unwrap();
    serde_json::Deserializer::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file)))
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn lake(config: &str) -> Lake {
    let lake = Lake::new("");
    lake.write("varved.toml", format!("warehouse = \"lake\"\n{config}"));
    lake
}

fn shop(prefix: &str, more: &str) -> Lake {
    lake(&format!(
        "{more}\n[[table]]\ntopic_pattern = '{prefix}\\..*'\ngroup = \"shop\"\ncommit_records = 150\ncompact_after_commits = 4"
    ))
}

fn ingest(lake: &Lake, records: &[Value]) -> Outcome {
    lake.ingest(&Topic { records: records.to_vec(), ..Topic::new("") })
}

fn place(record: &Value) -> (String, i64) {
    (record["topic"].as_str().unwrap().into(), record["partition"].as_i64().unwrap())
}

fn transaction_of(record: &Value) -> Option<String> {
    let value: Value = serde_json::from_str(record["payload"].as_str()?).ok()?;
    let id = value.get("payload").unwrap_or(&value)["transaction"]["id"].as_str()?;
    Some(id.split_once(':').filter(|(number, _)| number.parse::<u64>().is_ok()).map_or(id, |(number, _)| number).into())
}

/// The entry that committed each record, if any has.
fn entries(lake: &Lake, records: &[Value]) -> Vec<Option<u64>> {
    let mut timelines = BTreeMap::new();
    let entry = |record: &Value| {
        let ((topic, partition), offset) = (place(record), record["offset"].as_i64());
        let table = format!("lake/{}", topic.replace('.', "_"));
        let timeline = timelines.entry(topic).or_insert_with(|| {
            if lake.path(&table).exists() { lake.json(&format!("timeline {table}")) } else { Vec::new() }
        });
        let covers = |range: &Value| {
            range["partition"] == partition && (range["from"].as_i64()..range["to"].as_i64()).contains(&offset)
        };
        timeline.iter().find(|row| row["offsets"].as_array().unwrap().iter().any(covers))?["entry"].as_u64()
    };
    records.iter().map(entry).collect()
}

/// Returns how many entries the transactions took.
#[track_caller]
fn assert_whole(lake: &Lake, records: &[Value]) -> usize {
    let mut found = BTreeMap::new();
    for (record, entry) in records.iter().zip(entries(lake, records)) {
        if let Some(id) = transaction_of(record) {
            assert_eq!(*found.entry(id.clone()).or_insert(entry), entry, "transaction {id} is split");
        }
    }
    found.values().flatten().collect::<BTreeSet<_>>().len()
}

#[track_caller]
fn assert_like_source(lake: &Lake, name: &str) {
    for file in crate::support::files_in(&fixture(&format!("streams/{name}/expected"))) {
        let table = file.file_stem().unwrap().to_str().unwrap().replace('.', "_");
        let expected: Vec<Value> =
            std::fs::read_to_string(&file).unwrap().lines().map(|line| line.parse().unwrap()).collect();
        assert_same(&lake.json(&format!("read lake/{table}")), &expected, &table);
        lake.run(&format!("verify lake/{table}")).ok();
    }
}

#[test]
fn no_source_transaction_spans_two_entries_wherever_a_run_ends() {
    for (name, prefix) in [("pg-shop", "shop"), ("mysql-shop", "myshop")] {
        let (records, lake) = (recording(name), shop(prefix, ""));
        for end in [records.len() / 2, records.len() * 3 / 4, records.len()] {
            ingest(&lake, &records[..end]).ok();
            assert_whole(&lake, &records);
        }
        assert!(assert_whole(&lake, &records) > 5);
        assert_like_source(&lake, name);
    }
}

#[test]
fn topics_may_come_one_after_another_and_a_table_may_stay_outside() {
    let (mut records, lake) = (recording("pg-shop"), shop("shop", "[[table]]\ntopic = \"shop.public.customers\""));
    records.sort_by_key(place);
    ingest(&lake, &records).ok();
    assert_like_source(&lake, "pg-shop");
    records.retain(|record| record["topic"] != "shop.public.customers");
    assert!(assert_whole(&lake, &records) > 5);
}

#[test]
fn what_a_connector_sends_again_sets_no_row_back() {
    let (records, lake) = (recording("pg-shop"), shop("shop", ""));
    let sent_at = |record: &Value| {
        serde_json::from_str::<Value>(record["payload"].as_str()?).unwrap()["payload"]["transaction"]["id"]
            .as_str()?
            .split(':')
            .next()?
            .parse::<u64>()
            .ok()
    };
    let (mut all, mut ends, mut is_repeated) = (records.clone(), BTreeMap::new(), BTreeSet::new());
    records.iter().for_each(|record| _ = ends.insert(place(record), record["offset"].as_i64().unwrap()));
    for record in &records {
        is_repeated.extend((sent_at(record) >= Some(1000)).then(|| place(record)));
        if is_repeated.contains(&place(record)) {
            let end = ends.entry(place(record)).and_modify(|end| *end += 1).or_default();
            all.push(record.clone());
            all.last_mut().unwrap()["offset"] = json!(end);
        }
    }
    assert!(all.len() > records.len() + 100);
    for end in [records.len(), records.len() + 40, all.len() - 40, all.len()] {
        ingest(&lake, &all[..end]).ok();
        assert_like_source(&lake, "pg-shop");
    }
    assert!(entries(&lake, &all[records.len()..]).iter().all(Option::is_some));
}

#[test]
fn one_table_can_read_its_topic_again_and_a_new_one_can_join() {
    let (records, lake) = (recording("pg-shop"), shop("shop", ""));
    ingest(&lake, &records).ok();
    lake.run("seek lake/shop_public_orders --earliest").ok();
    std::fs::remove_dir_all(lake.path("lake/shop_public_customers")).unwrap();
    ingest(&lake, &records).ok();
    assert_like_source(&lake, "pg-shop");
    std::fs::rename(lake.path("lake/shop_public_orders"), lake.path("lake/copy")).unwrap();
    lake.run("read lake/copy").fails(1, &["only under that name"]);
}

#[test]
fn a_missing_transaction_topic_and_a_wrong_group_are_clear_errors() {
    let (mut records, lake) = (recording("pg-shop"), shop("shop", ""));
    records.retain(|record| record["topic"] != "shop.transaction");
    ingest(&lake, &records).fails(1, &["group shop", "shop.transaction is missing", "provide.transaction.metadata"]);
    assert_eq!(assert_whole(&lake, &records), 0);

    let (mut topic, lake) = (Topic::new("id:int64"), Lake::new("group = \"g\"\ntransaction_topic = \"x.transaction\""));
    lake.ingest(topic.upsert(json!([1]))).fails(1, &["names no transaction", "x.transaction"]);
    lake.configure("");
    lake.ingest(&topic).fails(2, &["made in the group `g`"]);
    lake.configure("group = \"g\"");
    lake.ingest(&topic).fails(2, &["set `transaction_topic`"]);
}

/// Debezium's messages without schemas, for the tables `s.a` and `s.b`.
#[derive(Default)]
struct Source {
    records: Vec<Value>,
    offsets: BTreeMap<(String, i64), i64>,
    transactions: i64,
    time_ms: i64,
}

impl Source {
    const CONFIG: &str = "[[table]]\ntopic_pattern = 's\\.[ab]'\ngroup = \"g\"\ncolumns = \"id bigint, v string\"\ncommit_interval = \"50ms\"\n";

    fn send(&mut self, topic: &str, partition: i64, key: Value, value: Value) {
        let offset = self.offsets.entry((topic.into(), partition)).and_modify(|last| *last += 1).or_default();
        self.records.push(json!({"topic": topic, "partition": partition, "offset": offset, "key": key.to_string(), "payload": value.to_string()}));
    }

    /// Writes these rows to both tables.
    fn transaction(&mut self, ids: std::ops::Range<i64>, v: Value) {
        (self.transactions, self.time_ms) = (self.transactions + 1, self.time_ms + 10);
        let (number, ms) = (self.transactions, self.time_ms);
        for (topic, (id, order)) in
            ["s.a", "s.b"].into_iter().flat_map(|topic| ids.clone().zip(1..).map(move |row| (topic, row)))
        {
            let transaction = json!({"id": format!("{number}:{order}"), "data_collection_order": order});
            let value = json!({"before": null, "after": {"id": id, "v": v}, "source": {"ts_ms": ms}, "transaction": transaction, "op": "u", "ts_ms": ms});
            self.send(topic, id % 2, json!({"id": id}), value);
        }
        let counts =
            ["a", "b", "other"].map(|table| json!({"data_collection": table, "event_count": ids.end - ids.start}));
        self.send(
            "s.transaction",
            number % 2,
            json!({}),
            json!({"status": "END", "id": format!("{number}:0"), "data_collections": counts, "ts_ms": ms}),
        );
    }
}

#[test]
fn a_transaction_larger_than_memory_is_written_in_parts_and_committed_once() {
    let (mut source, lake) = (Source::default(), lake(&format!("memory = \"64MiB\"\n{}", Source::CONFIG)));
    source.transaction(0..2, json!("small"));
    source.transaction(0..4000, json!("x".repeat(2000)));
    source.transaction(0..1, json!("last"));
    ingest(&lake, &source.records[..7000]).fails(1, &["inside a transaction"]);
    assert!(lake.json("read lake/s_a").len() <= 2);
    ingest(&lake, &source.records).ok();
    assert_whole(&lake, &source.records);
    let entry = entries(&lake, &source.records)[10];
    assert!(lake.json("timeline lake/s_a").iter().filter(|row| row["entry"].as_u64() == entry).count() > 1);
    assert_eq!(
        lake.sql("SELECT count(*) AS n, min(a.v) AS v FROM s_a a JOIN s_b USING (id, v)").ok(),
        "{\"n\":4000,\"v\":\"last\"}\n"
    );
    lake.run("verify lake/s_b").ok();
}

#[test]
fn a_lost_record_is_waited_for_until_the_source_is_far_past_it() {
    let (mut source, lake) = (Source::default(), lake(Source::CONFIG));
    source.transaction(0..2, json!("first"));
    source.records.remove(3);
    source.transaction(0..1, json!("behind it"));
    assert!(ingest(&lake, &source.records).stderr.contains("left for the next run"));
    assert_eq!(assert_whole(&lake, &source.records), 0);
    source.time_ms += 60_000;
    source.transaction(2..3, json!("later"));
    assert!(ingest(&lake, &source.records).stderr.contains("1 transaction(s) lack records"));
    assert_eq!(lake.select("read lake/s_b", ""), json!([[0, "behind it"], [2, "later"]]));
}

#[test]
fn a_transaction_that_was_compacted_in_part_commits_with_the_one_that_replaced_its_record() {
    let mut source = Source::default();
    let lake = lake(&format!("{}commit_records = 1\n", Source::CONFIG));
    source.transaction(0..1, json!("first"));
    source.records.remove(1);
    source.time_ms += 60_000;
    source.transaction(1..2, json!("between"));
    source.transaction(0..1, json!("replacing"));
    ingest(&lake, &source.records).ok();
    assert_eq!(lake.select("read lake/s_b", ""), json!([[0, "replacing"], [1, "between"]]));
    let committed: Vec<u64> = entries(&lake, &source.records).into_iter().flatten().collect();
    let [first, _, _, replacing_a, replacing_b] = committed[..] else { panic!("{committed:?}") };
    assert_eq!([replacing_a, replacing_b], [first, first]);
}

#[test]
fn a_bad_record_counts_towards_its_transaction_or_stops_the_group_before_it() {
    let mut source = Source::default();
    source.transaction(0..1, json!("good"));
    source.transaction(1..2, json!({"no": "text"}));
    source.transaction(2..3, json!("good"));
    let config = Source::CONFIG.replace("v string", "v binary");
    let (lenient, strict) = (lake(&config), lake(&(config.clone() + "on_bad_record = \"stop\"")));
    ingest(&lenient, &source.records).ok();
    assert_eq!(
        (lenient.select("read lake/s_a", "id"), lenient.json("dead-letters list lake/s_a").len()),
        (json!([[0], [2]]), 1)
    );
    ingest(&strict, &source.records).fails(1, &["group g stopped", "partition 1 offset 0"]);
    assert_eq!(
        [strict.select("read lake/s_a", "id"), strict.select("read lake/s_b", "id")],
        [json!([[0]]), json!([[0]])]
    );
}

#[test]
fn a_reader_beside_the_daemon_never_sees_half_a_transaction() {
    let (mut source, broker) = (Source::default(), Broker::with_topics(&["s.a", "s.transaction"]));
    let lake = lake(&broker.config(Source::CONFIG));
    let mut daemon = Daemon::start(&lake);
    let send = |records: &mut Vec<Value>, count: usize| {
        broker.send(&mut Topic { records: records.drain(..count).collect(), ..Topic::new("") })
    };
    let values = || lake.sql("SELECT DISTINCT v FROM (SELECT v FROM s_a UNION ALL SELECT v FROM s_b)");
    for round in 0..8 {
        source.transaction(0..4, json!(round.to_string()));
        send(&mut source.records, 4 + round % 4);
        if round == 0 {
            broker.0.create_topic("s.b", 2, 1).unwrap();
        } else {
            (0..3).for_each(|_| assert_eq!(values().ok(), format!("{{\"v\":\"{}\"}}\n", round - 1)));
        }
        if round % 3 == 2 {
            drop(daemon);
            daemon = Daemon::start(&lake);
        }
        let rest = source.records.len();
        send(&mut source.records, rest);
        eventually("the whole transaction", || {
            let seen = String::from_utf8(values().stdout).unwrap();
            assert!(seen.lines().count() <= 1, "{seen}");
            seen.contains(&round.to_string())
        });
    }
    assert_eq!(daemon.terminate(), Some(0));
}

#[test]
fn a_transaction_may_name_a_database_that_the_topics_lack() {
    // Oracle's topics have no database, and SQL Server's do.
    for topic in ["p.SHOP.ORDERS", "p.PDB.SHOP.ORDERS"] {
        for selector in [format!("topic = '{topic}'"), "topic_pattern = 'p\\..*'".into()] {
            let mut source = Source::default();
            let counts = json!([{"data_collection": "PDB.SHOP.ORDERS", "event_count": 2}]);
            let end = json!({"status": "END", "id": "0a00", "event_count": 2, "data_collections": counts, "ts_ms": 1});
            source.send("p.transaction", 0, json!({"id": "0a00"}), end);
            for id in [1, 2] {
                let transaction = json!({"id": "0a00", "data_collection_order": id});
                let value = json!({"before": null, "after": {"ID": id}, "source": {"ts_ms": 1}, "transaction": transaction, "op": "c"});
                source.send(topic, id % 2, json!({"ID": id}), value);
            }
            let lake = lake(&format!("[[table]]\n{selector}\ngroup = \"g\"\ncolumns = \"ID int\""));
            ingest(&lake, &source.records).ok();
            assert_eq!(assert_whole(&lake, &source.records), 1);
            assert_eq!(lake.select(&format!("read lake/{}", topic.replace('.', "_")), ""), json!([[1], [2]]));
        }
    }
}
