//! Tables whose source has no key.

use serde_json::json;

use crate::support::{Lake, Topic, decimal, field};

fn log() -> Topic {
    Topic { is_keyless: true, ..Topic::new("actor:string action:string") }
}

/// Appends the records from this index on once more, as a connector does after a crash.
fn send_again(topic: &mut Topic, from: usize) {
    let sent = topic.records[from..].to_vec();
    for mut record in sent {
        record["partition"] = topic.partition.into();
        record["offset"] = topic.offsets.get(&topic.partition).copied().unwrap_or(0).into();
        topic.skip(1).records.push(record);
    }
}

#[test]
fn equal_rows_are_kept_and_each_change_takes_effect_once() {
    let login = || json!(["ada", "login"]);
    let mut topic = log();
    topic.snapshot(&[(0, login()), (0, login())]).event("c", login()).event("c", login());
    topic.update(login(), json!(["ada", "logout"])).event("d", login());
    send_again(&mut topic, 3);
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([login(), login(), ["ada", "logout"]])));
}

#[test]
fn a_change_waits_for_its_row_in_another_partition() {
    let mut topic = log();
    topic.on(1).at(200).event("d", json!(["ada", "a"])).update(json!(["bob", "b"]), json!(["bob", "c"]));
    topic.on(0).at(100).event("c", json!(["ada", "a"])).event("c", json!(["bob", "b"]));
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([["bob", "c"]])));
}

#[test]
fn equal_rows_of_one_copy_are_counted_in_each_run_of_the_connector() {
    let mut topic = log();
    for (number, run) in ["first", "first", "second", "second", "second"].into_iter().enumerate() {
        topic.source_extras["ts_ns"] = number.into();
        topic.at(100).event("c", json!(["ada", "a"])).header("__debezium.context.runId", run);
    }
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([["ada", "a"], ["ada", "a"], ["ada", "a"]])));
}

#[test]
fn a_change_of_no_stored_row_or_without_its_old_row_is_refused() {
    let lake = Lake::new("");
    let mut topic = log();
    topic.event("c", json!(["ada", "a"])).event("d", json!(["bob", "b"])).upsert(json!(["ada", "b"]));
    lake.expect_with_letters(&topic, json!([["ada", "a"]]), &[1, 2]);
    assert!(lake.run("dead-letters count TABLE").ok().contains("REPLICA IDENTITY FULL"));
}

#[test]
fn reading_the_topic_again_or_a_second_snapshot_doubles_no_row() {
    let lake = Lake::new("");
    let row = || json!(["ada", "a"]);
    let mut topic = log();
    lake.expect(topic.snapshot(&[(0, row()), (0, row())]).event("c", row()), json!([row(), row(), row()]));
    lake.run("seek TABLE --earliest").ok();
    lake.expect(&topic, json!([row(), row(), row()]));

    lake.run("resync TABLE --snapshot incremental").fails(1, &["no key"]);
    lake.run("resync TABLE").ok();
    topic.time_ms += 60_000;
    lake.run("pull TABLE --consumer job").ok();
    let other = || json!(["bob", "b"]);
    lake.expect(topic.snapshot(&[(0, row()), (0, other()), (0, row())]), json!([row(), row(), other()]));
    assert_eq!(lake.select("pull TABLE --consumer job", "_change actor"), json!([["delete", null], ["upsert", "bob"]]));
    lake.expect(topic.event("d", row()), json!([row(), other()]));
    lake.run("seek TABLE --earliest").fails(1, &["double its rows"]);
}

#[test]
fn a_second_snapshot_that_is_read_before_a_row_s_insert_keeps_the_row() {
    let (first, second) = (|| json!(["ada", "a"]), || json!(["bob", "b"]));
    let mut topic = log();
    topic.snapshot(&[(1, first())]);
    topic.time_ms += 60_000;
    topic.at(300).snapshot(&[(1, first()), (1, second())]);
    topic.time_ms -= 30_000;
    topic.on(0).at(200).event("c", second());
    Lake::new("snapshots = \"whole\"").expect(&topic, json!([first(), second()]));
}

#[test]
fn a_row_is_still_found_after_its_numeric_has_become_text() {
    let number = |scale: u8, unscaled: i128| json!([{"scale": scale, "value": decimal(unscaled)}]);
    let mut topic = log();
    topic.columns = vec![json!({
        "field": "n", "type": "struct", "name": "io.debezium.data.VariableScaleDecimal",
        "fields": [field("scale", "int32"), field("value", "bytes")],
    })];
    let lake = Lake::new("");
    lake.expect(topic.event("c", number(0, 1)).event("c", number(2, 25)), json!([["0.25"], ["1.00"]]));
    topic.event("c", number(38, 1)).event("d", number(0, 1)).event("d", number(2, 25));
    lake.expect(&topic, json!([[format!("0.{:038}", 1)]]));
}
