//! A second snapshot, and the rows that it lacks.

use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Monitor, Topic, field};

/// Row 2 is deleted while the connector is away, and its partition has no row in the second snapshot.
fn with_a_row_gone() -> Topic {
    let mut topic = Topic::new("id:int64 v:string");
    topic.snapshot(&[(0, json!([1, "a"])), (1, json!([2, "a"])), (2, json!([3, "a"]))]);
    topic.at(500).snapshot(&[(2, json!([3, "b"])), (0, json!([1, "b"]))]).upsert(json!([4, "b"]));
    topic
}

#[test]
fn a_snapshot_that_lacks_a_row_stops_the_table_until_it_is_answered() {
    let all = json!([[1, "b"], [2, "a"], [3, "b"], [4, "b"]]);
    for (answer, rows) in [("whole", json!([[1, "b"], [3, "b"], [4, "b"]])), ("partial", all.clone())] {
        Lake::in_any_commits("", |lake| {
            let topic = with_a_row_gone();
            for _ in 0..2 {
                lake.ingest(&topic).fails(1, &["lacks 1 of", "--snapshot whole", "--snapshot partial"]);
                assert_eq!(lake.rows(), all);
            }
            lake.run(&format!("answer TABLE --snapshot {answer}")).ok();
            lake.expect(&topic, rows.clone());
            lake.run("answer TABLE --snapshot whole").fails(1, &["has not stopped"]);
        });
        Lake::new(&format!("snapshots = \"{answer}\"")).expect(&read_by_partition(), rows);
    }
}

/// The same, with the end of the second snapshot read before its start.
fn read_by_partition() -> Topic {
    let mut topic = with_a_row_gone();
    topic.records.sort_by_key(|record| record["partition"].as_i64());
    topic
}

#[test]
fn a_pull_sees_the_rows_that_a_whole_snapshot_lacks_as_deletes() {
    let lake = Lake::new("snapshots = \"whole\"");
    let mut topic = Topic::new("id:int64");
    lake.expect(topic.event("c", json!([1])).event("c", json!([2])), json!([[1], [2]]));
    lake.expect(topic.snapshot(&[(0, json!([1]))]), json!([[1]]));
    let pulled = lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), "id _change");
    assert_eq!(pulled, json!([[1, "upsert"], [2, "delete"]]));
}

#[test]
fn a_snapshot_that_has_every_row_asks_nothing() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.snapshot(&[(0, json!([1, "a"])), (1, json!([2, "a"]))]).on(1).delete(json!([2]));
        topic.at(500).snapshot(&[(1, json!([4, "b"])), (0, json!([1, "b"]))]);
        // A transaction that was open during the snapshot.
        topic.at(450).event("c", json!([3, "b"]));
        topic.records.sort_by_key(|record| record["partition"].as_i64());
        lake.expect(&topic, json!([[1, "b"], [3, "b"], [4, "b"]]));
    });
}

#[test]
fn an_incremental_snapshot_removes_no_row() {
    let mut topic = Topic::new("id:int64");
    topic.event("c", json!([1])).event("c", json!([2]));
    topic.source_extras = json!({"snapshot": "incremental"});
    topic.event("r", json!([1])).source_extras = json!({"snapshot": "false"});
    Lake::new("snapshots = \"whole\"").expect(topic.upsert(json!([3])), json!([[1], [2], [3]]));
}

/// The daemon can tell that the snapshot is all read only by finding the partitions at their ends.
fn a_daemon_asks_and_goes_on(settings: &str) {
    let broker = Broker::with_topics(&["t", "transactions"]);
    let mut topic = Topic::new("id:int64");
    topic.snapshot(&[(0, json!([1])), (0, json!([2]))]).at(500).snapshot(&[(0, json!([1]))]);
    broker.send(&mut topic);
    let lake = Lake::new(&broker.config(&format!("commit_interval = \"50ms\"\n{settings}\n{}", Monitor::CONFIG)));
    let _daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    monitor.wait_for_states("t:stopped");
    let commands = ["varved answer lake/t --snapshot whole", "varved answer lake/t --snapshot partial"];
    assert_eq!(monitor.json("/api/tables")[0]["remedies"], json!(commands));
    lake.run("answer TABLE --snapshot whole").ok();
    broker.send(topic.at(900).snapshot(&[(0, json!([1])), (0, json!([3]))]));
    lake.wait_for_rows(json!([[1], [3]]));
    monitor.wait_for_states("t:running");
}

#[test]
fn a_daemon_asks_about_a_snapshot_and_goes_on_once_it_is_answered() {
    a_daemon_asks_and_goes_on("");
}

#[test]
fn so_does_a_group() {
    a_daemon_asks_and_goes_on("group = \"g\"\ntransaction_topic = \"transactions\"");
}

/// A snapshot's row of MongoDB, or with the mark "false" a change.
fn document(topic: &mut Topic, id: i64, mark: &str) {
    let source =
        json!({"field": "source", "type": "struct", "fields": [field("ts_ms", "int64"), field("snapshot", "string")]});
    let fields = json!([field("before", "string"), field("after", "string"), source, field("op", "string")]);
    // A snapshot's rows have no time.
    let (op, ts_ms) = if mark == "false" { ("c", topic.time_ms) } else { ("r", 0) };
    let payload = json!({"before": null, "after": "{}", "source": {"ts_ms": ts_ms, "snapshot": mark}, "op": op});
    let value = json!({"schema": {"type": "struct", "fields": fields}, "payload": payload});
    topic.raw(Some(&topic.key(&json!([id.to_string()]))), Some(value.to_string().as_bytes()));
}

#[test]
fn a_second_snapshot_of_mongodb_is_known_by_its_offsets() {
    let mut topic = Topic::new("id:string");
    for (id, mark) in [(1, "true"), (2, "last"), (3, "false"), (1, "true"), (3, "last")] {
        document(&mut topic, id, mark);
    }
    Lake::in_any_commits("", |lake| {
        lake.ingest(&topic).fails(1, &["lacks 1 of", "--snapshot whole"]);
        lake.run("answer TABLE --snapshot whole").ok();
        lake.expect(&topic, json!([["{}", "1"], ["{}", "3"]]));
    });
}

#[test]
fn where_its_offsets_do_not_tell_the_times_of_its_rows_do() {
    let first = [(0, 1, "first"), (1, 2, "true"), (1, 3, "true"), (2, 4, "true"), (0, 5, "last"), (3, 6, "false")];
    // Partition 1 goes on with no change between, and the partitions 2 and 3 get no row.
    let second = [(0, 1, "first"), (1, 3, "true"), (0, 5, "last"), (2, 7, "false")];
    let mut topic = Topic::new("id:string");
    for (partition, id, mark) in first.into_iter().chain(second) {
        topic.time_ms += 10_000;
        document(topic.on(partition), id, mark);
        topic.records.last_mut().unwrap()["ts"] = topic.time_ms.into();
    }
    let only_first = Topic { records: topic.records[..first.len()].to_vec(), ..topic.clone() };
    assert_eq!(Lake::new("").ingest(&only_first).code, Some(0));
    for _ in ["as they were sent", "by partition, from the last"] {
        Lake::in_any_commits("", |lake| {
            lake.ingest(&topic).fails(1, &["lacks 3 of", "--snapshot whole"]);
            lake.run("answer TABLE --snapshot whole").ok();
            lake.expect(&topic, json!([["{}", "1"], ["{}", "3"], ["{}", "5"], ["{}", "7"]]));
        });
        topic.records.sort_by_key(|record| std::cmp::Reverse(record["partition"].as_i64()));
    }
}

/// The first snapshots of two shards, each by a connector of its own. `row` makes a row from its shard and its id.
fn two_shards(topic: &mut Topic, row: impl Fn(&str, i64) -> serde_json::Value) {
    for (shard, ids, lsn) in [("a", [1, 2], 100), ("b", [3, 4], 200)] {
        topic.source_extras["table"] = shard.into();
        topic.at(lsn).snapshot(&ids.map(|id| (0, row(shard, id))));
    }
}

#[test]
fn a_shards_second_snapshot_removes_only_its_own_rows() {
    Lake::in_any_commits("snapshots = \"whole\"", |lake| {
        let mut topic = Topic { key_columns: 2, ..Topic::new("id:int64 __dbz__physicalTableIdentifier:string") };
        two_shards(&mut topic, |shard, id| json!([id, shard]));
        lake.expect(&topic, json!([[1, "a"], [2, "a"], [3, "b"], [4, "b"]]));
        topic.source_extras["table"] = "a".into();
        lake.expect(topic.at(300).snapshot(&[(0, json!([1, "a"]))]), json!([[1, "a"], [3, "b"], [4, "b"]]));
    });
}

#[test]
fn the_second_snapshots_of_two_connectors_are_both_compared() {
    Lake::in_any_commits("snapshots = \"whole\"", |lake| {
        let mut topic = Topic { key_columns: 2, ..Topic::new("id:int64 __dbz__physicalTableIdentifier:string") };
        two_shards(&mut topic, |shard, id| json!([id, shard]));
        for (shard, id, lsn) in [("a", 1, 300), ("b", 4, 400)] {
            topic.source_extras["table"] = shard.into();
            topic.at(lsn).snapshot(&[(0, json!([id, shard]))]);
        }
        lake.expect(&topic, json!([[1, "a"], [4, "b"]]));
    });
}

#[test]
fn where_rows_do_not_name_their_shard_no_setting_deletes_them() {
    Lake::in_any_commits("snapshots = \"whole\"", |lake| {
        let mut topic = Topic::new("id:int64");
        two_shards(&mut topic, |_, id| json!([id]));
        let all = json!([[1], [2], [3], [4]]);
        lake.expect(&topic, all.clone());
        lake.ingest(topic.at(300).snapshot(&[(0, json!([3]))])).fails(1, &["lacks 3 of", "every source table"]);
        assert_eq!(lake.rows(), all);
    });
}
