//! Tables that a release wrote open, whole, in every later one.
//!
//! `write_sample` made each sample in `tests/released`, which is then moved to a folder named by its format version.

use serde_json::{Value, json};

use crate::support::{Lake, PLACEHOLDER, Topic, files_in, fixture};

#[test]
fn format_1_reads_verifies_and_takes_more_records() {
    let (lake, sample) = (Lake::new("partition_by = \"region\""), fixture("released/1/t"));
    for file in files_in(&sample) {
        let copy = lake.table_path().join(file.strip_prefix(&sample).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    let (topic, rows) = history();
    assert_eq!(
        (lake.rows(), lake.json("verify TABLE"), lake.json("dead-letters list TABLE").len()),
        (rows, Vec::new(), 1)
    );

    // The stored filters must still find key 1, and the kept row must still serve the key change.
    let mut more = topic;
    more.on(0).upsert(json!([1, "west", "moved"])).on(1).at(900).take_key(&json!([3]), json!([6, "west", PLACEHOLDER]));
    lake.ingest(&more).ok();
    assert_eq!(lake.rows(), json!([[1, "west", "moved"], [4, "north", "d"], [6, "west", "c"]]));
}

fn history() -> (Topic, Value) {
    let mut topic = Topic::new("id:int64 region:string body:string");
    topic
        .upsert(json!([1, "north", "a"]))
        .upsert(json!([2, "north", "b"]))
        .upsert(json!([3, "south", "c"]))
        .delete(json!([2]));
    topic.raw(None, Some(b"bad")).upsert(json!([4, "north", "d"])).at(900).give_up_key(json!([3]), &json!([6]));
    (topic, json!([[1, "north", "a"], [4, "north", "d"]]))
}

#[test]
#[ignore = "writes the sample of a new format version"]
fn write_sample() {
    let lake = Lake::new("partition_by = \"region\"\ncommit_records = 3\ncompact_after_commits = 0");
    let (mut topic, _) = history();
    let later = topic.records.split_off(6);
    lake.ingest(&topic).ok();
    lake.run("compact TABLE").ok();
    topic.records = later;
    lake.ingest(&topic).ok();
    let copied = std::process::Command::new("cp").arg("-r").arg(lake.table_path()).arg(fixture("released/t")).status();
    assert!(copied.unwrap().success());
}
