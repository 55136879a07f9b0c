//! `history = true`: every version of every row, in a second table.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Lake, Outcome, PLACEHOLDER, Topic, files_in};

const HISTORY: &str = "history = true";
const VERSION: &str = "id _version name _ended_by";

fn people() -> Topic {
    Topic::new("id:int64 name:string")
}

/// Lets a second pass in the source.
fn later(topic: &mut Topic) -> &mut Topic {
    topic.time_ms += 1000;
    topic
}

fn versions(lake: &Lake, fields: &str) -> Value {
    lake.run("verify lake/t_history").ok();
    lake.select("read lake/t_history", fields)
}

fn has_on_disk(lake: &Lake, text: &str) -> bool {
    let has_text = |bytes: Vec<u8>| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    files_in(&lake.path("lake")).iter().any(|file| has_text(std::fs::read(file).unwrap()))
}

#[test]
fn every_version_is_kept_with_the_times_between_which_it_held() {
    let mut topic = people();
    topic.event("c", json!([1, "a"])).event("c", json!([2, "x"]));
    later(&mut topic).upsert(json!([1, "b"]));
    later(&mut topic).delete(json!([1]));
    later(&mut topic).event("c", json!([1, "c"]));
    later(&mut topic).truncate().event("c", json!([2, "y"]));
    let at = |second: u32| format!("2026-09-21T14:13:{}.000000Z", 20 + second);
    Lake::in_any_commits(HISTORY, |lake| {
        lake.expect(&topic, json!([[2, "y"]]));
        assert_eq!(
            versions(lake, "id _version name _valid_from _valid_to _ended_by"),
            json!([
                [1, 1, "a", at(0), at(1), "update"],
                [1, 2, "b", at(1), at(2), "delete"],
                [1, 3, "c", at(3), at(4), "truncate"],
                [2, 1, "x", at(0), at(4), "truncate"],
                [2, 2, "y", at(4), null, null],
            ])
        );
        let as_of = "SELECT name FROM t_history WHERE _valid_from <= '2026-09-21 14:13:21' \
                     AND (_valid_to IS NULL OR _valid_to > '2026-09-21 14:13:21') ORDER BY id";
        assert_eq!(lake.sql(as_of).ok(), "{\"name\":\"b\"}\n{\"name\":\"x\"}\n");
    });
}

#[test]
fn records_that_are_sent_again_or_read_again_add_no_version() {
    let mut topic = people();
    let start = (topic.lsn, topic.time_ms);
    for _ in 0..2 {
        (topic.lsn, topic.time_ms) = start;
        topic.event("c", json!([1, "a"])).upsert(json!([1, "b"])).event("c", json!([2, "x"]));
        later(&mut topic).upsert(json!([1, "a"])).delete(json!([2]));
    }
    let expected = json!([[1, 1, "a", "update"], [1, 2, "b", "update"], [1, 3, "a", null], [2, 1, "x", "delete"]]);
    Lake::in_any_commits(HISTORY, |lake| {
        lake.expect(&topic, json!([[1, "a"]]));
        assert_eq!(versions(lake, VERSION), expected);
        lake.run("seek TABLE --earliest").ok();
        lake.expect(&topic, json!([[1, "a"]]));
        assert_eq!(versions(lake, VERSION), expected);
    });
}

#[test]
fn a_version_is_whole_though_its_record_lacks_a_toast_value() {
    let mut topic = Topic::new("id:int64 name:string body:string");
    topic.event("c", json!([1, "a", "long"])).upsert(json!([1, "b", PLACEHOLDER])).upsert(json!([1, "c", PLACEHOLDER]));
    Lake::in_any_commits(HISTORY, |lake| {
        lake.expect(&topic, json!([[1, "c", "long"]]));
        assert_eq!(versions(lake, "_version name body"), json!([[1, "a", "long"], [2, "b", "long"], [3, "c", "long"]]));
    });
}

#[test]
fn a_second_snapshot_adds_a_version_only_where_a_row_has_changed() {
    let mut topic = people();
    topic.snapshot(&[(0, json!([1, "a"])), (0, json!([2, "b"])), (0, json!([3, "c"]))]);
    topic.time_ms += 60_000;
    topic.at(500).snapshot(&[(0, json!([1, "a"])), (0, json!([2, "B"]))]);
    Lake::in_any_commits("history = true\nsnapshots = \"whole\"", |lake| {
        lake.expect(&topic, json!([[1, "a"], [2, "B"]]));
        let expected = json!([[1, 1, "a", null], [2, 1, "b", "update"], [2, 2, "B", null], [3, 1, "c", "delete"]]);
        assert_eq!(versions(lake, VERSION), expected);
    });
}

#[test]
fn it_can_begin_on_a_table_that_has_rows_and_follows_new_columns() {
    Lake::of_both_types("", |lake| {
        let mut topic = people();
        lake.expect(topic.event("c", json!([1, "a"])).upsert(json!([1, "b"])), json!([[1, "b"]]));
        let config = std::fs::read_to_string(lake.path("varved.toml")).unwrap();
        lake.write("varved.toml", config + HISTORY);
        later(&mut topic).alter("id:int64 name:string age:int32").upsert(json!([1, "c", 30]));
        lake.expect(&topic, json!([[1, "c", 30]]));
        assert_eq!(versions(lake, "_version name age"), json!([[1, "b", null], [2, "c", 30]]));
    });
}

#[test]
fn an_upsert_is_a_version_and_the_history_itself_takes_none() {
    let lake = Lake::new(HISTORY);
    lake.expect(people().event("c", json!([1, "a"])), json!([[1, "a"]]));
    lake.write("rows.csv", "id,name\n1,b\n");
    lake.run("upsert TABLE rows.csv").ok();
    assert_eq!(versions(&lake, VERSION), json!([[1, 1, "a", "update"], [1, 2, "b", null]]));
    lake.run("upsert lake/t_history rows.csv").fails(1, &["history"]);
}

#[test]
fn erasure_and_exclude_leave_no_version_behind() {
    let lake = Lake::new(HISTORY);
    let mut topic = Topic::new("id:int64 name:string phone:string");
    topic.event("c", json!([1, "Adelheid", "p-one"])).upsert(json!([1, "Brunhild", "p-one"])).delete(json!([1]));
    topic.event("c", json!([2, "Cunegonde", "p-two"])).upsert(json!([2, "Dorothea", "p-three"]));
    lake.ingest(&topic).ok();
    assert!(has_on_disk(&lake, "Adelheid"));

    lake.command(&["erase", "lake/t", "--where", "name = 'Adelheid'"]).output().map(Outcome::from).unwrap().ok();
    lake.configure("history = true\nexclude = [\"phone\"]");
    lake.ingest(topic.upsert(json!([2, "Ermengard", "p-four"]))).ok();
    assert_eq!(versions(&lake, "_version name"), json!([[1, "Cunegonde"], [2, "Dorothea"], [3, "Ermengard"]]));
    for erased in ["Adelheid", "Brunhild", "p-one", "p-two", "p-three", "p-four"] {
        assert!(!has_on_disk(&lake, erased), "{erased}");
    }
}

#[test]
fn a_table_with_no_key_has_a_version_for_each_row() {
    let mut topic = Topic { is_keyless: true, ..Topic::new("name:string") };
    topic.event("c", json!(["a"])).event("c", json!(["a"])).update(json!(["a"]), json!(["b"]));
    Lake::in_any_commits(HISTORY, |lake| {
        lake.expect(&topic, json!([["a"], ["b"]]));
        assert_eq!(versions(lake, "name _ended_by"), json!([["a", "delete"], ["a", null], ["b", null]]));
        let current = lake.json("read lake/t_history --meta").into_iter().filter(|row| row["_valid_to"].is_null());
        let ids = |rows: Vec<Value>| BTreeSet::from_iter(rows.iter().map(|row| row["_varved_row"].to_string()));
        assert_eq!(ids(current.collect()), ids(lake.json("read TABLE --meta")));
    });
}

#[test]
fn a_change_of_the_table_s_key_deletes_only_the_rows_that_are_gone() {
    let lake = Lake::new(HISTORY);
    let mut topic = people();
    lake.expect(topic.snapshot(&[(0, json!([1, "a"])), (0, json!([2, "b"]))]), json!([[1, "a"], [2, "b"]]));
    lake.run("resync TABLE").ok();
    topic.key_columns = 2;
    topic.time_ms += 60_000;
    lake.expect(topic.snapshot(&[(0, json!([1, "a"]))]), json!([[1, "a"]]));
    assert_eq!(versions(&lake, VERSION), json!([[1, 1, "a", "update"], [1, 1, "a", null], [2, 1, "b", "delete"]]));
}

#[test]
fn a_history_that_is_no_longer_kept_still_loses_what_must_go() {
    let lake = Lake::new(HISTORY);
    let mut topic = Topic::new("id:int64 name:string phone:string");
    lake.ingest(topic.event("c", json!([1, "Adelheid", "p-one"])).event("c", json!([2, "Bo", "p-two"]))).ok();
    lake.configure("exclude = [\"phone\"]");
    lake.ingest(topic.upsert(json!([1, "anonymous", "p-one"]))).ok();
    lake.run("erase TABLE --key 1 --old-versions").ok();
    assert_eq!(versions(&lake, "id name"), json!([[2, "Bo"]]));
    for erased in ["Adelheid", "p-one", "p-two"] {
        assert!(!has_on_disk(&lake, erased), "{erased}");
    }
}

#[test]
fn no_column_of_the_table_is_taken_for_one_of_the_history_s_own() {
    let lake = Lake::new(HISTORY);
    lake.ingest(Topic::new("id:int64 _version:string source_version:string").event("c", json!([1, "a", "b"]))).ok();
    assert_eq!(versions(&lake, "_version _version_in_source source_version"), json!([[1, "a", "b"]]));
}
