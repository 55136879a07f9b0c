//! Reloading a table from a new snapshot, and the signs that one is needed.

use serde_json::{Value, json};

use crate::support::{Broker, Daemon, Lake, Topic, eventually};

const PULL: &str = "pull TABLE --consumer job";

fn state(lake: &Lake) -> Value {
    lake.select("status TABLE", "state")[0][0].clone()
}

/// A table of three rows, which the consumer `job` has pulled.
fn loaded(lake: &Lake) -> Topic {
    let mut topic = Topic::new("id:int64 v:string");
    lake.ingest(topic.snapshot(&[(0, json!([1, "1"])), (1, json!([2, "2"])), (0, json!([3, "3"]))])).ok();
    lake.run(PULL).ok();
    topic.time_ms += 60_000;
    topic
}

/// Takes the last records off a topic, so that they can come in a later run.
fn withhold(topic: &mut Topic, records: usize) -> Vec<Value> {
    topic.records.split_off(topic.records.len() - records)
}

#[test]
fn readers_see_the_old_rows_until_one_commit_and_a_pull_only_what_differs() {
    let test = |lake: &Lake| {
        let mut topic = loaded(lake);
        lake.run("resync TABLE --snapshot none").ok();
        topic.snapshot(&[(0, json!([1, "1"])), (1, json!([2, "new"])), (1, json!([4, "4"]))]);
        let last = withhold(&mut topic, 1);
        lake.ingest(&topic).ok();
        assert_eq!((lake.rows(), state(lake)), (json!([[1, "1"], [2, "2"], [3, "3"]]), json!("resyncing")));

        topic.records.extend(last);
        lake.expect(topic.on(1).upsert(json!([4, "later"])), json!([[1, "1"], [2, "new"], [4, "later"]]));
        assert_eq!(lake.select(PULL, "id _change"), json!([[2, "upsert"], [3, "delete"], [4, "upsert"]]));
        assert_eq!(state(lake), "running");
        assert!(!lake.table_path().join(".hoodie/varved/resync").exists());
    };
    test(&Lake::new("commit_records = 1"));
    test(&Lake::new("type = \"copy-on-write\"\npartition_by = \"v\""));
}

#[test]
fn a_resync_takes_the_columns_and_the_key_of_its_snapshot() {
    let lake = Lake::new("");
    let mut topic = loaded(&lake);
    topic.upsert(json!([3, "old shape"])).alter("id:int64 line:int32 v:int32").key_columns = 2;
    lake.ingest(topic.upsert(json!([1, 2, 5]))).fails(1, &["varved resync lake/t"]);
    lake.run("resync TABLE").ok();
    topic.snapshot(&[(0, json!([1, 1, 1])), (1, json!([1, 2, 5]))]);
    lake.expect(&topic, json!([[1, 1, 1], [1, 2, 5]]));
    lake.run(PULL).fails(1, &["change of the key"]);
}

#[test]
fn the_rest_of_a_snapshot_is_not_taken_for_a_whole_one() {
    let interruptions: [fn(&Lake); 2] = [
        |lake| (0..2).for_each(|_| drop((lake.run("resync TABLE").ok(), lake.run("seek TABLE --to 1:1").ok()))),
        |lake| lake.configure("exclude = [\"v\"]"),
    ];
    for interrupt in interruptions {
        let lake = Lake::new("");
        let mut topic = loaded(&lake);
        let snapshot = [1, 2, 3].map(|id| (0, json!([id, "new"])));
        lake.run("resync TABLE").ok();
        let rest = withhold(topic.snapshot(&snapshot), 1);
        lake.ingest(&topic).ok();
        interrupt(&lake);
        topic.records.extend(rest);
        lake.ingest(&topic).ok();
        assert_eq!((lake.select("read TABLE", "id"), state(&lake)), (json!([[1], [2], [3]]), json!("resyncing")));

        topic.time_ms += 60_000;
        lake.ingest(topic.snapshot(&snapshot[..2])).ok();
        assert_eq!(lake.select("read TABLE", "id"), json!([[1], [2]]));
    }
}

#[test]
fn a_snapshot_whose_last_row_is_refused_still_ends() {
    let lake = Lake::new("types = { v = \"int\" }");
    let mut topic = loaded(&lake);
    lake.run("resync TABLE").ok();
    lake.expect_with_letters(topic.snapshot(&[(0, json!([1, "7"])), (0, json!([2, "x"]))]), json!([[1, 7]]), &[3]);
}

#[test]
fn an_operator_ends_a_snapshot_that_marks_no_end() {
    let lake = Lake::new("");
    let mut topic = loaded(&lake);
    lake.run("resync TABLE --finish").fails(1, &["no resync"]);
    lake.run("resync TABLE --snapshot incremental").ok();
    topic.source_extras["snapshot"] = "incremental".into();
    lake.ingest(topic.event("r", json!([1, "1"]))).ok();
    assert_eq!(state(&lake), "resyncing");
    lake.run("erase TABLE --key 1").fails(1, &["resync", "--cancel"]);
    lake.run("resync TABLE --finish").ok();
    lake.expect(&topic, json!([[1, "1"]]));
}

#[test]
fn a_cancelled_resync_leaves_the_table_where_it_stood() {
    for flags in ["", "--topic mistyped"] {
        let lake = Lake::new("");
        let mut topic = loaded(&lake);
        lake.run(&format!("resync TABLE {flags}")).ok();
        let _ = lake.ingest(topic.upsert(json!([4, "4"])));
        lake.run("resync TABLE --cancel").ok();
        lake.expect(&topic, json!([[1, "1"], [2, "2"], [3, "3"], [4, "4"]]));
    }
}

#[test]
fn a_resync_outlives_its_daemon() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config("commit_interval = \"50ms\""));
    let mut topic = Topic::new("id:int64");
    broker.send(topic.snapshot(&[(0, json!([1])), (1, json!([2]))]));
    let daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1], [2]]));
    lake.run("resync TABLE --snapshot none").ok();
    let last = withhold(topic.snapshot(&[(0, json!([1])), (1, json!([3]))]), 1);
    broker.send(&mut topic);
    eventually("a staged row", || lake.run("status TABLE").ok().contains("1 of its rows"));
    drop(daemon);

    topic.records = last;
    broker.send(&mut topic);
    let _daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1], [3]]));
    broker.send(topic.upsert(json!([4])));
    lake.wait_for_rows(json!([[1], [3], [4]]));
}

#[test]
fn an_insert_of_a_stored_key_shows_that_the_source_table_was_made_again() {
    let lake = Lake::new("");
    let mut topic = loaded(&lake);
    // Under a deferred constraint, the old row's delete follows in the same transaction.
    lake.ingest(topic.on(0).event("c", json!([1, "swapped"]))).ok();
    lake.ingest(topic.delete(json!([1, "1"]))).ok();
    assert_eq!(lake.select("status TABLE", "remedy"), json!([[null]]));

    topic.time_ms += 60_000;
    lake.ingest(topic.event("c", json!([3, "anew"]))).ok();
    assert_eq!(lake.select("status TABLE", "state remedy"), json!([["running", "varved resync lake/t"]]));
    lake.run("resync TABLE").ok();
    lake.expect(topic.snapshot(&[(0, json!([3, "anew"]))]), json!([[3, "anew"]]));
    assert_eq!(lake.select("status TABLE", "remedy"), json!([[null]]));
}

#[test]
fn a_renamed_source_table_is_noticed_and_followed() {
    let mut lake = Lake::new("");
    lake.table = "old".into();
    let configure = |table: &str| lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\n{table}"));
    configure("topic_pattern = 'db\\.(.*)'\nname = \"{1}\"");
    let mut old = Topic::new("id:int64").named("db.old");
    lake.ingest(old.snapshot(&[(0, json!([1])), (0, json!([2]))])).ok();
    let mut new = Topic::new("id:int64").named("db.new");
    new.time_ms += 60_000;
    lake.ingest(new.at(500).upsert(json!([3]))).ok();
    let follow = "resync lake/old --topic db.new";
    for report in lake.json("status --warehouse lake") {
        assert!(report["reason"].as_str().unwrap().contains(follow), "{report}");
    }

    lake.run(follow).ok();
    configure("topic = \"db.new\"\nname = \"old\"");
    lake.expect(new.snapshot(&[(0, json!([1])), (0, json!([3]))]), json!([[1], [3]]));
}

#[test]
fn a_new_key_and_new_columns_at_once_show_that_the_source_table_was_made_again() {
    let lake = Lake::new("on_replaced_column = \"add\"");
    let mut topic = loaded(&lake);
    lake.ingest(topic.alter("id:string n:int32 m:int32").event("c", json!(["a", 1, 1]))).ok();
    assert_eq!(lake.select("status TABLE", "remedy"), json!([["varved resync lake/t"]]));
    lake.run("resync TABLE").ok();
    lake.expect(topic.snapshot(&[(0, json!(["a", 1, 1]))]), json!([["a", 1, 1]]));
    assert_eq!(lake.select("status TABLE", "remedy"), json!([[null]]));
}

#[test]
fn a_snapshot_is_asked_for_before_its_topic_exists() {
    let broker = Broker::with_topics(&["db-signal"]);
    let lake = Lake::new("");
    loaded(&lake);
    lake.run("resync TABLE --topic db.public.new").ok();
    lake.write("varved.toml", broker.config("warehouse = 'lake'\n[[table]]\nname = 't'\ntopic = 'db.public.new'"));
    let _daemon = Daemon::start(&lake);
    eventually("the signal", || lake.log().contains("asked db for a snapshot of public.new"));
}
