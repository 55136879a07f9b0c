//! Dropping columns by hand, and bringing them back.

use std::path::Path;

use serde_json::json;

use super::header;
use crate::support::{Lake, Topic};

/// The files under a folder that hold a text, as it is or in hex, which is how the ledger spells bounds.
fn files_with(folder: &Path, text: &str) -> Vec<String> {
    let hex: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_with(&path, text));
            continue;
        }
        let content = String::from_utf8_lossy(&std::fs::read(&path).unwrap()).into_owned();
        if content.contains(text) || content.contains(&hex) {
            found.push(path.display().to_string());
        }
    }
    found
}

#[test]
fn a_dropped_columns_values_leave_every_file() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64 email:string v:int32");
        topic.upsert(json!([1, "ada@example.com", 1])).upsert(json!([2, "bob@example.com", 1]));
        lake.ingest(topic.give_up_key(json!([2]), &json!([3]))).ok();
        assert!(!files_with(&lake.table_path(), "bob@example").is_empty());
        for command in ["alter TABLE --drop email", "compact TABLE", "clean TABLE --retain 0s"] {
            lake.run(command).ok();
        }
        for value in ["ada@example", "bob@example"] {
            assert_eq!(files_with(&lake.table_path(), value), [""; 0]);
        }
        lake.expect(&topic, json!([[1, 1]]));
    });
}

#[test]
fn a_rename_that_was_stored_as_two_columns_is_mended() {
    Lake::of_both_types("on_replaced_column = \"add\"", |lake| {
        let mut topic = Topic::new("id:int64 a:string");
        topic.upsert(json!([1, "x"])).upsert(json!([2, "x"])).alter("id:int64 b:string").upsert(json!([3, "y"]));
        lake.ingest(&topic).ok();
        lake.run("alter TABLE --drop b --rename a=b").ok();
        lake.expect(topic.upsert(json!([2, "z"])), json!([[1, "x"], [2, "z"], [3, "y"]]));
        lake.run("alter TABLE --rename b=c").ok();
        lake.expect(topic.upsert(json!([1, "w"])), json!([[1, "w"], [2, "z"], [3, "y"]]));
    });
}

#[test]
fn a_column_can_take_the_name_of_one_that_the_source_still_sends() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64 a:string b:string");
    lake.ingest(topic.upsert(json!([1, null, "b"]))).ok();
    lake.run("alter TABLE --drop b --rename a=b").ok();
    lake.expect(topic.upsert(json!([2, "a", "b"])), json!([[1, null], [2, "a"]]));
}

#[test]
fn a_name_that_the_source_takes_later_can_be_given_up() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64 a:string");
    lake.ingest(topic.upsert(json!([1, "x"]))).ok();
    lake.run("alter TABLE --rename a=b").ok();
    topic.alter("id:int64 a:string b:string").upsert(json!([2, "y", "z"]));
    lake.run(&super::remedies(&lake, &topic)[0]).ok();
    lake.expect(&topic, json!([[1, "x", null], [2, "y", "z"]]));
}

#[test]
fn a_restore_brings_back_a_dropped_column() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64 a:string b:string");
        lake.ingest(topic.upsert(json!([1, "a", "b"]))).ok();
        lake.run("savepoint create TABLE before").ok();
        lake.run("alter TABLE --drop a").ok();
        lake.ingest(topic.upsert(json!([2, "a", "b"]))).ok();
        lake.run("pull TABLE --consumer job").ok();

        let timeline = lake.json("timeline TABLE");
        let plan = lake.run("restore TABLE --to before --dry-run");
        assert!(plan.stderr.contains("1 row(s), and remove 1") && plan.stderr.contains("`a`"), "{}", plan.stderr);
        assert_eq!(lake.json("timeline TABLE"), timeline);

        lake.run("restore TABLE --to before").ok();
        assert_eq!(header(lake), "id,a,b");
        assert_eq!(
            lake.select("pull TABLE --consumer job", "id _change a"),
            json!([[1, "upsert", "a"], [2, "delete", null]])
        );
        lake.expect(topic.upsert(json!([3, "A", "B"])), json!([[1, "a", "b"], [3, "A", "B"]]));
    });
}

#[test]
fn a_restore_refuses_a_dropped_column_whose_name_is_taken() {
    let lake = Lake::new("");
    lake.ingest(Topic::new("id:int64 a:string b:string").upsert(json!([1, "a", "b"]))).ok();
    lake.run("savepoint create TABLE before").ok();
    lake.run("alter TABLE --drop b --rename a=b").ok();
    lake.run("restore TABLE --to before").fails(1, &["`b`", "--rename b=b_1"]);
    lake.run("alter TABLE --rename b=b_1").ok();
    lake.run("restore TABLE --to before").ok();
    assert_eq!(lake.run("read TABLE -f csv").ok(), "id,b_1,b\n1,a,b\n");
}
