//! SIGHUP.

use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Monitor, Topic, eventually};

struct Running {
    daemon: Daemon,
    monitor: Monitor,
    lake: Lake,
    broker: Broker,
}

/// `tables` are topics, each with settings, as in `"t paused=true"`.
fn config(broker: &Broker, tables: &[&str]) -> String {
    let table = |text: &&str| {
        let (topic, settings) = text.split_once(' ').unwrap_or((text, ""));
        let key = if topic.contains('*') { "topic_pattern" } else { "topic" };
        format!("[[table]]\n{key} = \"{topic}\"\ncommit_interval = \"50ms\"\n{settings}\n")
    };
    broker.config(&format!("warehouse = \"lake\"\n{}{}", String::from_iter(tables.iter().map(table)), Monitor::CONFIG))
}

impl Running {
    fn with(tables: &[&str]) -> Self {
        let (broker, lake) = (Broker::with_topics(&["t", "u", "v"]), Lake::new(""));
        lake.write("varved.toml", config(&broker, tables));
        let daemon = Daemon::start(&lake);
        Self { daemon, monitor: Monitor::of(&lake), lake, broker }
    }

    /// Returns the log's line about it.
    fn reload_text(&self, text: &str) -> String {
        let seen = self.lake.log().len();
        let answer = || self.lake.log()[seen..].lines().find(|line| line.contains(" reload")).map(String::from);
        self.lake.write("varved.toml", text);
        self.daemon.signal("HUP");
        eventually("the reload", || answer().is_some());
        answer().unwrap()
    }

    fn reload(&self, tables: &[&str]) {
        let answer = self.reload_text(&config(&self.broker, tables));
        assert!(answer.contains("reloaded"), "{answer}");
    }
}

#[test]
fn tables_are_added_paused_resumed_and_removed_while_the_others_go_on() {
    let (running, mut t, mut u) = (Running::with(&["t"]), Topic::new("id:int64"), Topic::new("id:int64").named("u"));
    let (broker, monitor) = (&running.broker, &running.monitor);
    broker.send(t.upsert(json!([1])));
    broker.send(u.upsert(json!([1])));
    running.lake.wait_for_rows_in("t", json!([[1]]));

    running.reload(&["t", "u"]);
    running.lake.wait_for_rows_in("u", json!([[1]]));

    running.reload(&["t", "u paused=true"]);
    monitor.wait_for_states("t:running u:paused");
    broker.send(t.upsert(json!([2])));
    running.lake.wait_for_rows_in("t", json!([[1], [2]]));
    broker.send(u.upsert(json!([2])));
    eventually("the paused table's lag", || monitor.metric("lag_offsets{table=\"u\"}") == Some(1.0));
    assert_eq!(running.lake.select("read lake/u", "id"), json!([[1]]));

    running.reload(&["t", "u"]);
    running.lake.wait_for_rows_in("u", json!([[1], [2]]));

    running.reload(&["t"]);
    monitor.wait_for_states("t:running");
    broker.send(t.upsert(json!([3])));
    running.lake.wait_for_rows_in("t", json!([[1], [2], [3]]));
    broker.send(u.upsert(json!([3])));
    broker.send(t.upsert(json!([4])));
    running.lake.wait_for_rows_in("t", json!([[1], [2], [3], [4]]));
    assert_eq!(running.lake.select("read lake/u", "id"), json!([[1], [2]]));
    assert!(!monitor.get("/metrics").1.contains("table=\"u\""));

    running.reload(&["t", "[uv].*"]);
    running.lake.wait_for_rows_in("u", json!([[1], [2], [3]]));
    assert_eq!(running.lake.log().matches("reading t into").count(), 1, "{}", running.lake.log());
    assert_eq!(running.daemon.terminate(), Some(0));
}

#[test]
fn a_bad_config_changes_nothing() {
    let (running, mut topic) = (Running::with(&["t"]), Topic::new("id:int64 n:int64"));
    running.broker.send(topic.upsert(json!([1, 1])));
    running.lake.wait_for_rows_in("t", json!([[1, 1]]));
    let with = |tables: &[&str]| config(&running.broker, tables);
    let derived = "u \n[[table]]\nname = \"d\"\nkey = \"id\"\nsql = \"SELECT id, missing FROM t\"";
    for (text, cause) in [
        ("warehouse = ".to_string(), "varved.toml"),
        (with(&["t", "u pased=true"]), "paused"),
        (with(&["t", "u"]).replace("\"lake\"", "\"other\""), "`warehouse` has changed"),
        (with(&["t type=\"copy-on-write\"", "u"]), "type"),
        (with(&["t key=\"n\"", "u"]), "key"),
        (with(&["t", derived]), "missing"),
    ] {
        let answer = running.reload_text(&text);
        assert!(answer.contains("nothing has changed") && answer.contains(cause), "{answer}");
        running.monitor.wait_for_states("t:running");
        assert_eq!(running.monitor.metric("config_reload_refused"), Some(1.0));
    }
    running.broker.send(topic.upsert(json!([2, 2])));
    running.lake.wait_for_rows_in("t", json!([[1, 1], [2, 2]]));
    running.reload(&["t"]);
    assert_eq!(running.monitor.metric("config_reload_refused"), Some(0.0));
    assert_eq!(running.lake.log().matches("reading t into").count(), 1);
}

#[test]
fn a_changed_setting_mends_a_stopped_table() {
    let (running, mut topic) = (Running::with(&["t on_bad_record=\"stop\""]), Topic::new("id:int64"));
    running.broker.send(topic.upsert(json!([1])).raw(None, Some(b"bad")).upsert(json!([2])));
    running.monitor.wait_for_states("t:stopped");
    running.reload(&["t"]);
    running.lake.wait_for_rows_in("t", json!([[1], [2]]));
    running.monitor.wait_for_states("t:running");
    assert_eq!((running.lake.json("dead-letters list TABLE").len(), running.lake.offsets()), (1, vec![3]));
}

#[test]
fn a_table_that_starts_paused_writes_nothing_until_it_is_resumed_and_a_derived_one_can_be_added() {
    let running = Running::with(&["t paused=true"]);
    running.broker.send(Topic::new("id:int64").upsert(json!([1])));
    running.monitor.wait_for_states("t:paused");
    running.lake.run("run --config varved.toml --until-caught-up").ok();
    assert!(!running.lake.table_path().exists());
    running
        .reload(&["t \n[[table]]\nname = \"d\"\nkey = \"id\"\nsql = \"SELECT id FROM t\"\ncommit_interval = \"50ms\""]);
    running.lake.wait_for_rows_in("d", json!([[1]]));
}

#[test]
fn derived_tables_and_reloads_go_on_while_the_first_topic_waits_for_kafka() {
    Broker::with_outage(|| {
        let (broker, lake) = (Broker::with_topics(&["u"]), Lake::new(""));
        lake.ingest(Topic::new("id:int64").upsert(json!([1]))).ok();
        broker.send(Topic::new("id:int64").named("u").upsert(json!([2])));
        broker.0.broker_down(1).unwrap();
        let with = |derived: &[&str], topics: &[&str]| {
            let table =
                |name: &&str| format!("[[table]]\nname = \"{name}\"\nkey = \"id\"\nsql = \"SELECT id FROM t\"\n");
            format!("{}\n{}", config(&broker, topics), String::from_iter(derived.iter().map(table)))
        };
        let (before, waiting, without) = (with(&["d"], &[]), with(&["d", "e"], &["u"]), with(&["d", "f"], &[]));
        lake.write("varved.toml", before);
        let running = Running { daemon: Daemon::start(&lake), monitor: Monitor::of(&lake), lake, broker };
        let readiness = || running.monitor.get("/readyz").0;
        eventually("readiness", || readiness() == 200);

        running.reload_text(&waiting);
        running.lake.wait_for_rows_in("e", json!([[1]]));
        assert_eq!(readiness(), 503);

        running.reload_text(&without);
        running.lake.wait_for_rows_in("f", json!([[1]]));
        assert_eq!(readiness(), 200);

        running.reload_text(&waiting);
        running.broker.0.broker_up(1).unwrap();
        running.lake.wait_for_rows_in("u", json!([[2]]));
        eventually("readiness", || readiness() == 200);
    });
}
