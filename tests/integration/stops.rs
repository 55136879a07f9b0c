//! A table that has stopped: what it offers, and that it stays stopped until it is past the cause.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Monitor, PLACEHOLDER, Topic, eventually};

/// Updates whose unchanged values have no stored row to come from. Each becomes a dead letter when it commits.
fn flood() -> Topic {
    let mut topic = Topic::new("id:int64 body:string");
    for id in 0..2000 {
        topic.upsert(json!([id, PLACEHOLDER]));
    }
    topic
}

fn dead_letters(lake: &Lake) -> usize {
    lake.json("dead-letters list TABLE").len()
}

#[track_caller]
fn assert_stays_stopped(monitor: &Monitor, tenths_of_a_second: u32) {
    for _ in 0..tenths_of_a_second {
        assert_eq!(monitor.json("/api/tables")[0]["state"], "stopped");
        assert_eq!(monitor.metric("table_state{table=\"t\",state=\"stopped\"}"), Some(1.0));
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn run_remedy(lake: &Lake, monitor: &Monitor) {
    let table = &monitor.json("/api/tables")[0];
    assert_eq!(table["remedies"][0], table["remedy"]);
    lake.run(table["remedy"].as_str().unwrap().strip_prefix("varved ").unwrap()).ok();
}

#[test]
fn a_try_that_has_not_reached_the_cause_does_not_show_as_running() {
    let broker = Broker::with_topics(&["t"]);
    let config = |settings: &str| broker.config(&format!("{settings}\n{}", Monitor::CONFIG));
    let mut topic = Topic::new("id:int64");
    broker.send(topic.raw(None, Some(b"bad")).upsert(json!([1])));
    let lake = Lake::new(&config("on_bad_record = \"stop\"\ncommit_interval = \"50ms\""));
    let daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    monitor.wait_for_states("t:stopped");

    // The next try reads the bad record, and would fail only at its commit.
    lake.configure(&config("on_bad_record = \"stop\"\ncommit_interval = \"1h\""));
    daemon.signal("HUP");
    eventually("the next try", || lake.log().matches("reading t into").count() == 2);
    assert_stays_stopped(&monitor, 5);
    drop(daemon);

    let daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    assert_stays_stopped(&monitor, 10);
    assert_eq!(monitor.json("/api/tables")[0]["remedy"], "varved seek lake/t --to 0:1");

    lake.configure(&config("commit_interval = \"50ms\""));
    daemon.signal("HUP");
    monitor.wait_for_states("t:running");
    assert_eq!(lake.rows(), json!([[1]]));
    assert!(!lake.table_path().join(".hoodie/varved/stopped.json").exists());
}

#[test]
fn a_flood_of_bad_records_keeps_its_table_stopped_and_its_lag_over_reloads_and_restarts() {
    let broker = Broker::with_topics(&["t"]);
    broker.send(&mut flood());
    let lake = Lake::new(&broker.config(&format!("commit_records = 1000\n{}", Monitor::CONFIG)));
    let daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    monitor.wait_for_states("t:stopped");
    eventually("its lag", || monitor.of_t("lag_seconds") > Some(0.0));
    let lag = monitor.of_t("lag_seconds");

    daemon.signal("HUP");
    eventually("the next try", || lake.log().matches("table t stopped").count() == 2);
    assert_eq!(dead_letters(&lake), 1000);
    assert_eq!(daemon.terminate(), Some(0));

    let _daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    assert_stays_stopped(&monitor, 5);
    eventually("its lag again", || monitor.of_t("lag_offsets").is_some());
    assert!(monitor.of_t("lag_seconds") > lag);
    assert_eq!(dead_letters(&lake), 1000);

    run_remedy(&lake, &monitor);
    eventually("the rest", || dead_letters(&lake) == 2000);
}

#[test]
fn ingest_makes_no_more_dead_letters_after_a_flood_until_a_setting_changes() {
    let lake = Lake::new("commit_records = 1000");
    let topic = flood();
    for _ in 0..2 {
        lake.ingest(&topic).fails(1, &["records are bad", "`varved seek lake/t --to 0:1000`"]);
        assert_eq!(dead_letters(&lake), 1000);
    }
    lake.configure("commit_records = 1000\nunavailable_value = \"other\"");
    lake.ingest(&topic).ok();
    assert_eq!(lake.rows().as_array().unwrap().len(), 1000);
}

#[test]
fn each_answer_has_a_command_and_the_table_goes_on_after_any_of_them() {
    let broker = Broker::with_topics(&["t"]);
    let mut topic = Topic::new("id:int64 a:string");
    broker.send(topic.upsert(json!([1, "old"])).alter("id:int64 b:string").upsert(json!([2, "new"])));
    let settings = broker.config(&format!("commit_interval = \"50ms\"\n{}", Monitor::CONFIG));
    let commands = ["varved alter lake/t --source-renamed a=b", "varved alter lake/t --source-added b"];
    for (command, old_row) in commands.into_iter().zip([json!([1, "old"]), json!([1, null])]) {
        let lake = Lake::new(&settings);
        lake.run("run --config varved.toml --until-caught-up").fails(1, &commands);
        let _daemon = Daemon::start(&lake);
        let monitor = Monitor::of(&lake);
        monitor.wait_for_states("t:stopped");
        assert_eq!(monitor.json("/api/tables")[0]["remedies"], json!(commands));
        lake.run(command.strip_prefix("varved ").unwrap()).ok();
        monitor.wait_for_states("t:running");
        assert_eq!(lake.select("read TABLE", "id b"), json!([old_row, [2, "new"]]));
    }
}

#[test]
fn a_field_that_is_named_like_a_command_is_no_remedy() {
    let broker = Broker::with_topics(&["t"]);
    let mut topic = Topic::new("id:int64");
    let value = json!({"id": 1, "varved seek TABLE --to 0:99": 1}).to_string();
    broker.send(topic.raw(Some(br#"{"id":1}"#), Some(value.as_bytes())));
    let settings = "columns = \"id bigint\"\non_bad_record = \"stop\"\ncommit_interval = \"50ms\"";
    let lake = Lake::new(&broker.config(&format!("{settings}\n{}", Monitor::CONFIG)));
    let _daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    monitor.wait_for_states("t:stopped");
    let table = &monitor.json("/api/tables")[0];
    assert!(table["reason"].as_str().unwrap().contains("TABLE --to 0:99"), "{table}");
    assert_eq!(table["remedies"], json!(["varved seek lake/t --to 0:1"]));
}

#[test]
fn a_seek_resumes_a_group_whose_table_could_not_begin_to_read() {
    let broker = Broker::with_topics(&["t", "tx"]);
    let lake = Lake::new(&broker.config(&format!("group = \"g\"\ntransaction_topic = \"tx\"\n{}", Monitor::CONFIG)));
    lake.run("run --config varved.toml --until-caught-up").ok();
    lake.run("seek TABLE --to 0:7").ok();
    let _daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    monitor.wait_for_states("t:stopped");
    run_remedy(&lake, &monitor);
    monitor.wait_for_states("t:running");
}

#[test]
fn sigterm_before_the_end_of_the_files_is_a_failure() {
    let lake = Lake::new("commit_interval = \"50ms\"");
    let mut command = lake.command(&["ingest", "--config", "varved.toml", "-"]);
    let (records, mut pipe) = std::io::pipe().unwrap();
    let ingest = Daemon::spawn(&lake, command.stdin(Stdio::from(records)));
    pipe.write_all(Topic::new("id:int64").upsert(json!([1])).lines().as_bytes()).unwrap();
    lake.wait_for_rows(json!([[1]]));
    assert_eq!(ingest.terminate(), Some(1));
    assert!(lake.log().contains("error: stopped on request before the end"), "{}", lake.log());
}

#[test]
fn sigterm_before_the_end_of_the_topics_is_a_failure() {
    let broker = Broker::with_topics(&["t"]);
    broker.send(Topic::new("id:int64").upsert(json!([1])));
    broker.0.broker_round_trip_time(1, Duration::from_secs(2)).unwrap();
    let lake = Lake::new(&broker.config(Monitor::CONFIG));
    let run = Daemon::spawn(&lake, &mut lake.command(&["run", "--config", "varved.toml", "--until-caught-up"]));
    Monitor::of(&lake);
    assert_eq!(run.terminate(), Some(1));
}
