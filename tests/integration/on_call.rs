//! What an operator asks of a table: its state, how complete it is, and why records were refused.

use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Monitor, Topic, eventually};

/// The time of a new topic's records.
const START_MS: i64 = 1_790_000_000_000;

fn heartbeat(time_ms: i64) -> Topic {
    let mut topic = Topic::new("").named("__debezium-heartbeat.shop");
    topic.raw(Some(br#"{"serverName":"shop"}"#), Some(json!({"ts_ms": time_ms}).to_string().as_bytes()));
    topic
}

#[test]
fn a_stop_is_stored_with_its_table_and_shown_to_its_readers() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64 v:string"));
    topic.upsert(json!([1, "1"])).alter("id:int64 v:int32").upsert(json!([2, 2]));
    lake.ingest(&topic).fails(1, &["stopped"]);
    let status = lake.run("status --config varved.toml --format csv");
    assert!(String::from_utf8_lossy(&status.stdout).contains(",varved alter "), "{}", status.stderr);
    status.fails(1, &["stopped: t"]);
    assert!(lake.run("read TABLE").stderr.contains("has stopped"));
    assert_eq!(lake.sql("SELECT state FROM varved_status").ok().trim(), r#"{"state":"stopped"}"#);

    lake.run("alter TABLE --type v=int").ok();
    assert!(String::from_utf8_lossy(&lake.run("status TABLE --format csv").stdout).contains("has answered its stop"));
    lake.ingest(&topic).ok();
    assert_eq!(lake.run("read TABLE").stderr, "");
    lake.run("status TABLE").ok();
}

#[test]
fn a_quiet_table_is_complete_to_its_connectors_last_heartbeat_and_no_further() {
    let broker = Broker::with_topics(&["t", "__debezium-heartbeat.shop"]);
    let lake = Lake::new(&broker.config(&format!("connector = \"shop\"\n{}", Monitor::CONFIG)));
    broker.send(Topic::new("id:int64").upsert(json!([1])));
    broker.send(&mut heartbeat(START_MS + 10_000));
    let daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    let heartbeat_s = (START_MS / 1000 + 10) as f64;
    eventually("the heartbeat", || monitor.of_t("complete_to_timestamp_seconds") == Some(heartbeat_s));
    lake.run("status TABLE --wait-until 2026-09-21T14:13:30Z --timeout 1m").ok();
    drop(daemon);
    assert_eq!(lake.select("status TABLE", "complete_to"), json!([["2026-09-21T14:13:30.000000Z"]]));
    lake.run("status TABLE --wait-until 2026-09-21T14:13:31Z --timeout 1s").fails(1, &["not complete"]);
}

#[test]
fn a_table_is_not_complete_within_its_first_snapshot() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    topic.snapshot(&[(0, json!([1])), (0, json!([2]))]).records.pop();
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("status TABLE", "complete_to"), json!([[null]]));

    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    topic.source_extras["snapshot"] = "incremental".into();
    topic.event("r", json!([1])).source_extras["snapshot"] = "false".into();
    lake.ingest(topic.upsert(json!([9]))).ok();
    assert_eq!(lake.select("status TABLE", "complete_to"), json!([[null]]));
}

#[test]
fn dead_letters_are_counted_and_discarded_by_reason() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64 n:int32"));
    let key = topic.key(&json!([9]));
    topic.upsert(json!([1, 1])).upsert(json!([2, "bad"])).raw(Some(&key), Some(b"{")).raw(Some(&key), Some(b"  {"));
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("dead-letters count TABLE", "count"), json!([[1], [2]]));
    lake.run("dead-letters discard TABLE --reason JSON").ok();
    assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[1]]));
    lake.run("status TABLE --wait-until 2020-01-01").fails(1, &["may lack changes: t"]);
    lake.run("dead-letters discard TABLE").ok();
    lake.run("status TABLE --wait-until 2020-01-01").ok();
    assert_eq!(lake.select("status TABLE", "dead_letters"), json!([[0]]));
}

#[test]
fn a_seek_to_the_latest_record_gives_up_only_what_the_topic_has() {
    let broker = Broker::with_topics(&["t"]);
    let (lake, mut topic) = (Lake::new(&broker.config("")), Topic::new("id:int64"));
    let catch_up = || lake.run("run --config varved.toml --until-caught-up").ok();
    broker.send(topic.upsert(json!([1])));
    catch_up();
    broker.send(topic.upsert(json!([2])).on(1).upsert(json!([3])));
    lake.run("seek t --latest --config varved.toml").ok();
    broker.send(topic.upsert(json!([4])));
    catch_up();
    assert_eq!(lake.rows(), json!([[1], [4]]));
}

#[test]
fn a_validation_shows_each_tables_key_and_types_and_writes_nothing() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config("types = { n = \"long\" }"));
    broker.send(Topic::new("id:int32 n:string").upsert(json!([1, "5"])));
    let preview = lake.run("validate --config varved.toml").ok();
    assert!(preview.contains("id int, n long"), "{preview}");
    assert!(!lake.table_path().exists());
}
