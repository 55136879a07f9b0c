//! Probes, metrics and the JSON behind the status page. The interop suite has the page itself, in a browser.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use regex::Regex;
use serde_json::json;
use varved_core::env::{Clock, Env};
use varved_table::storage::Storage;

use crate::support::{Broker, Daemon, Lake, Monitor, Topic, binary, eventually, fixture};

fn start(broker: &Broker, settings: &str) -> (Lake, Daemon, Monitor) {
    let lake = Lake::new(&broker.config(&format!("{settings}\n{}", Monitor::CONFIG)));
    let daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    (lake, daemon, monitor)
}

#[test]
fn metrics_count_what_is_committed_and_lag_what_is_not() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let (lake, _daemon, monitor) = start(&broker, "commit_interval = \"1h\"\ncommit_records = 3");
    topic.time_ms = 1_000_000_000_000;
    topic.upsert(json!([1])).upsert(json!([2])).upsert(json!([3]));
    broker.send(topic.event("d", json!([1])).upsert(json!([2])).raw(None, Some(b"bad")).upsert(json!([4])));
    eventually("a lag of one", || {
        (monitor.of_t("records_total"), monitor.of_t("lag_offsets")) == (Some(6.0), Some(1.0))
    });

    for (name, value) in [
        ("rows_upserted_total", 4.0),
        ("rows_deleted_total", 1.0),
        ("dead_letters_total", 1.0),
        ("dead_letters_stored", 1.0),
        ("commit_duration_seconds_count", 2.0),
        ("file_groups", 1.0),
        ("compaction_backlog_logs", 1.0),
        ("bloom_probes_total", 2.0),
        ("bloom_false_positives_total", 0.0),
        ("store_errors_total", 0.0),
    ] {
        assert_eq!(monitor.of_t(name), Some(value), "{name}");
    }
    eventually("the age of a change of 2001", || monitor.of_t("lag_seconds") > Some(7e8));
    assert!(monitor.of_t("buffered_bytes") > Some(0.0));
    assert!(monitor.metric("store_calls_total{table=\"t\",call=\"put\"}") > Some(0.0));

    broker.send(topic.upsert(json!([5])).upsert(json!([6])));
    eventually("no lag", || ["lag_offsets", "lag_seconds"].map(|name| monitor.of_t(name)) == [Some(0.0); 2]);
    let detail = monitor.json("/api/tables/t");
    let shown: Vec<_> = detail["timeline"].as_array().unwrap().iter().map(|one| one["instant"].clone()).collect();
    assert_eq!(json!(shown), json!(Vec::from_iter(lake.json("timeline TABLE").iter().map(|row| &row["instant"]))));
    assert_eq!(detail["slices"][0]["base_rows"], 3);
    assert_eq!(monitor.get("/api/tables/..%2Flake").0, 404);
}

#[test]
fn it_is_alive_through_an_outage_and_ready_only_outside_it() {
    Broker::with_outage(|| {
        let broker = Broker::with_topics(&["t"]);
        let (_lake, daemon, monitor) = start(&broker, "");
        eventually("readiness", || monitor.get("/readyz").0 == 200);
        broker.0.broker_down(1).unwrap();
        eventually("no readiness", || monitor.get("/readyz").0 == 503);
        assert_eq!((monitor.get("/healthz").0, monitor.metric("ready")), (200, Some(0.0)));
        broker.0.broker_up(1).unwrap();
        eventually("readiness again", || monitor.get("/readyz").0 == 200);
        assert_eq!(daemon.terminate(), Some(0));
    });
}

#[test]
fn a_stopped_table_says_why_and_its_command_mends_it() {
    let (broker, mut topic) = (Broker::with_topics(&["t", "u"]), Topic::new("id:int64"));
    broker.send(topic.upsert(json!([1])).event("`varved repair /elsewhere`", json!([2])).upsert(json!([3])));
    let (lake, _daemon, monitor) =
        start(&broker, "commit_interval = \"50ms\"\non_bad_record = \"stop\"\n[[table]]\ntopic = \"u\"");
    monitor.wait_for_states("t:stopped u:running");
    eventually("readiness, since the other table runs", || monitor.get("/readyz").0 == 200);
    eventually("its lag", || monitor.of_t("lag_offsets") == Some(2.0) && monitor.of_t("lag_seconds") > Some(0.0));
    assert_eq!(monitor.metric("table_state{table=\"t\",state=\"stopped\"}"), Some(1.0));

    let table = &monitor.json("/api/tables")[0];
    assert!(table["reason"].as_str().unwrap().contains("offset 1"), "{table}");
    lake.run(table["remedy"].as_str().unwrap().strip_prefix("varved ").unwrap()).ok();
    monitor.wait_for_states("t:running u:running");
    lake.wait_for_rows(json!([[1], [3]]));
}

#[test]
fn a_stopped_group_gives_the_command_for_the_table_at_fault() {
    let (broker, mut topic) = (Broker::with_topics(&["t", "tx"]), Topic::new("id:int64"));
    broker.send(topic.raw(None, Some(b"bad")));
    let (lake, _daemon, monitor) =
        start(&broker, "group = \"g\"\ntransaction_topic = \"tx\"\non_bad_record = \"stop\"");
    monitor.wait_for_states("t:stopped");
    assert_eq!(monitor.json("/api/tables")[0]["remedy"], "varved seek lake/t --to 0:1");
    lake.run("seek lake/t --to 0:1").ok();
    monitor.wait_for_states("t:running");
}

#[test]
fn a_table_without_its_topic_is_waiting_and_a_derived_one_is_counted() {
    let broker = Broker::with_topics(&["t"]);
    broker.send(Topic::new("id:int64").upsert(json!([1])).upsert(json!([2])));
    let others = "[[table]]\ntopic = \"absent\"\n[[table]]\nname = \"d\"\nkey = \"id\"\nsql = \"SELECT id FROM t\"";
    let (_lake, _daemon, monitor) =
        start(&broker, &format!("commit_interval = \"50ms\"\n{others}\ncommit_interval = \"50ms\""));
    eventually("the derived rows", || monitor.metric("rows_upserted_total{table=\"d\"}") == Some(2.0));
    assert!(monitor.json("/api/tables/absent")["waiting"].as_str().unwrap().contains("absent"));
    assert_eq!((monitor.metric("table_waiting{table=\"absent\"}"), monitor.get("/readyz").0), (Some(1.0), 200));
}

#[test]
fn a_port_that_is_taken_is_an_error() {
    let (broker, taken) = (Broker::with_topics(&["t"]), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let lake = Lake::new(&broker.config(&format!("[http]\nlisten = \"{address}\"")));
    lake.run("run --config varved.toml").fails(1, &["cannot listen", &address]);
    lake.run("run --config varved.toml --until-caught-up").ok();
}

#[test]
fn the_manual_lists_every_metric_and_the_alerts_and_the_dashboard_use_no_other() {
    let (_lake, _daemon, monitor) = &start(&Broker::with_topics(&["t"]), "");
    let names = |pattern: &str, text: &str| -> BTreeSet<String> {
        Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_string()).collect()
    };
    let scrape = monitor.get("/metrics").1;
    let mut served = names(r"# TYPE varved_(\w+) (?:gauge|histogram)", &scrape);
    served.extend(names(r"# TYPE varved_(\w+) counter", &scrape).iter().map(|name| format!("{name}_total")));
    let in_file = |path: &str| {
        let text = std::fs::read_to_string(fixture("..").join(path)).unwrap();
        names(r"\bvarved_(\w+?)(?:_bucket|_count|_sum)?\b", &text)
    };
    assert_eq!(in_file("docs/guides/operations.md"), served);
    for path in ["config/alerts.yml", "config/grafana-dashboard.json"] {
        assert!(in_file(path).len() > 5 && in_file(path).is_subset(&served), "{path}: {:?}", in_file(path));
    }
}

const LOGIN: &str = "Authorization: Bearer sesame\r\n";

#[test]
fn a_token_guards_all_but_probes_and_metrics() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config(&format!("{}\ntoken = [\"old\", \"sesame\"]", Monitor::CONFIG)));
    let _daemon = Daemon::start(&lake);
    let monitor = Monitor::of(&lake);
    for path in ["/healthz", "/readyz", "/metrics"] {
        eventually(path, || monitor.get(path).0 == 200);
    }
    for path in ["/", "/status.js", "/api/status", "/api/tables", "/api/tables/t"] {
        for wrong in ["", "Authorization: Bearer sesam\r\n", "Authorization: Basic !\r\n"] {
            let answer = monitor.answer(path, wrong);
            assert!(answer.contains(" 401 ") && answer.contains("www-authenticate: Basic"), "{path}: {answer}");
        }
        // The second is a browser's, for the user `me`.
        for right in [LOGIN, "Authorization: Basic bWU6c2VzYW1l\r\n"] {
            assert!(monitor.answer(path, right).contains(" 200 "), "{path}");
        }
    }
}

#[test]
fn an_address_beyond_loopback_needs_a_token_or_consent() {
    let validate = |http: &str| {
        Lake::new(&format!("[http]\nlisten = \"0.0.0.0:8480\"\n{http}")).run("validate --config varved.toml --offline")
    };
    validate("").fails(2, &["`http.listen`", "`token`", "allow_anonymous"]);
    validate("token = \"\"").fails(2, &["`http.token`"]);
    validate("token = \"a\"\nallow_anonymous = true").fails(2, &["both set"]);
    validate("token = \"a\"").ok();
    validate("allow_anonymous = true").ok();
}

#[test]
fn values_of_rows_show_only_behind_a_login_and_in_no_log() {
    let broker = Broker::with_topics(&["t"]);
    broker.send(Topic::new("id:int64 email:string").upsert(json!([1, "lovelace"])));
    let tables = "partition_by = \"email\"\ncommit_interval = \"50ms\"\n[[table]]\nname = \"cast\"\nkey = \"id\"\n\
                  sql = \"SELECT id, CAST(email AS int) AS n FROM t\"\ncommit_interval = \"50ms\"";
    for (token, login) in [("", ""), ("token = \"sesame\"", LOGIN)] {
        let lake = Lake::new(&broker.config(&format!("{tables}\n{}\n{token}", Monitor::CONFIG)));
        let mut run = lake.command(&["run", "--config", "varved.toml"]);
        let daemon = Daemon::spawn(&lake, run.env("VARVED_LOG", "varved=debug"));
        let monitor = Monitor::of(&lake);
        eventually("the stop", || monitor.answer("/api/tables", login).contains("\"stopped\""));
        for path in ["/api/tables", "/api/tables/t", "/api/tables/cast"] {
            let answer = monitor.answer(path, login);
            assert!(!login.is_empty() || !answer.contains("lovelace"), "{path}: {answer}");
        }
        assert_eq!(monitor.answer("/api/tables/t", login).contains("email=lovelace"), !login.is_empty());
        assert_eq!(daemon.terminate(), Some(0));
        assert!(!lake.log().contains("lovelace"), "{}", lake.log());
        let outcome = lake.run("run --config varved.toml --until-caught-up");
        assert!(outcome.code == Some(1) && !outcome.stderr.contains("lovelace"), "{}", outcome.stderr);
    }
}

#[test]
fn an_error_about_a_file_does_not_name_its_partition() {
    let lake = Lake::new("partition_by = \"email\"\ntype = \"copy-on-write\"");
    let mut topic = Topic::new("id:int64 email:string");
    lake.ingest(topic.upsert(json!([1, "ada lovelace@example.com"]))).ok();
    let files = crate::support::files_in(&lake.table_path());
    let base = files.iter().find(|file| file.extension().is_some_and(|end| end == "parquet")).unwrap();
    std::fs::remove_file(base).unwrap();
    let outcome = lake.ingest(topic.upsert(json!([2, "ada lovelace@example.com"])));
    assert!(!outcome.stderr.contains("lovelace"), "{}", outcome.stderr);
    outcome.fails(1, &[base.file_name().unwrap().to_str().unwrap()]);
}

#[test]
fn idle_connections_keep_out_neither_a_probe_nor_ingestion_and_are_closed() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config(&format!("commit_interval = \"50ms\"\n{}", Monitor::CONFIG)));
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 256 && exec \"$0\" run --config varved.toml"]).arg(binary());
    let _daemon = Daemon::spawn(&lake, limited.env_clear().current_dir(lake.path("")));
    let monitor = Monitor::of(&lake);
    let mut idle = Vec::new();
    for number in 0..300 {
        let mut connection = TcpStream::connect(&monitor.address).unwrap();
        if number % 2 == 0 {
            connection.write_all(b"GET /healthz HT").unwrap();
        }
        idle.push(connection);
    }
    lake.run(&format!("health {}", monitor.address)).ok();
    broker.send(Topic::new("id:int64").upsert(json!([1])));
    lake.wait_for_rows(json!([[1]]));

    let newest = idle.last_mut().unwrap();
    newest.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(newest.read(&mut [0]).unwrap(), 0);
}

/// Once it is set, it panics when the cleaner reads it.
#[derive(Default)]
struct BrokenClock(AtomicBool);

impl Clock for BrokenClock {
    fn now_ms(&self) -> i64 {
        let is_cleaning = || std::backtrace::Backtrace::force_capture().to_string().contains("cleaner");
        if self.0.load(Ordering::Relaxed) && is_cleaning() {
            panic!("the clock is broken");
        }
        Env::system(64 << 20).clock.now_ms()
    }
}

#[test]
fn a_background_task_that_dies_is_started_again_and_counted() {
    let broker = Broker::with_topics(&["t"]);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let lake = Lake::new(
        &broker.config(&format!("retain = \"1s\"\ncommit_interval = \"50ms\"\n[http]\nlisten = \"{address}\"")),
    );
    let config = varved::Config::from_toml(&std::fs::read_to_string(lake.path("varved.toml")).unwrap()).unwrap();
    let warehouse = Storage::open(lake.path("lake").to_str().unwrap(), &Default::default()).unwrap();
    let clock = Arc::new(BrokenClock::default());
    let daemon = varved::Daemon::on(config, warehouse, Arc::new(Env::simulated(clock.clone(), 1))).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(async move { daemon.run().await });
    broker.send(Topic::new("id:int64").upsert(json!([1])));
    lake.wait_for_rows(json!([[1]]));

    clock.0.store(true, Ordering::Relaxed);
    let monitor = Monitor { address };
    eventually("a second death", || monitor.json("/api/status")["restarted_tasks"]["cleaning"].as_u64() >= Some(2));
    assert!(monitor.metric("task_restarts_total") >= Some(2.0));
    monitor.wait_for_states("t:running");
}
