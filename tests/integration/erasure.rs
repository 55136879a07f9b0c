//! After `erase`, no file has the row or its key.

use std::fs::File;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::json;

use crate::support::{Lake, Topic, files_in};

const KEY: &str = "zoe-7f3k";

/// The files and folders of the warehouse that hold the text: in their names, plain, in Parquet's pages, in hex, or in base64 at any alignment.
pub fn files_with(lake: &Lake, text: &str) -> Vec<std::path::PathBuf> {
    let mut spellings = vec![text.to_string(), text.bytes().map(|byte| format!("{byte:02x}")).collect()];
    spellings.extend((0..3).map(|skip| BASE64.encode(&text.as_bytes()[skip..skip + 6])));
    let holds = |path: &std::path::PathBuf| {
        let mut content = String::from_utf8_lossy(&std::fs::read(path).unwrap()).to_string();
        if let Ok(batches) = ParquetRecordBatchReader::try_new(File::open(path).unwrap(), 1024) {
            content +=
                &varved::arrow::util::pretty::pretty_format_batches(&batches.map(Result::unwrap).collect::<Vec<_>>())
                    .unwrap()
                    .to_string();
        }
        spellings.iter().any(|spelling| content.contains(spelling))
    };
    let mut found: Vec<_> = files_in(&lake.path("lake")).into_iter().filter(holds).collect();
    found.extend(named_after(&lake.path("lake"), text));
    found
}

fn named_after(folder: &std::path::Path, text: &str) -> Vec<std::path::PathBuf> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        found.extend(entry.file_name().to_string_lossy().contains(text).then(|| entry.path()));
        found.extend(named_after(&entry.path(), text));
    }
    found
}

#[track_caller]
pub fn assert_in_no_file(lake: &Lake, texts: &[&str]) {
    for text in texts {
        assert_eq!(files_with(lake, text), Vec::<std::path::PathBuf>::new(), "{text}");
    }
}

fn with_long_history(lake: &Lake) -> Topic {
    let mut topic = Topic::new("id:string v:string n:int32");
    lake.ingest(topic.upsert(json!(["ann", "a", 1])).upsert(json!([KEY, "private-1", 1]))).ok();
    lake.run("savepoint create TABLE old").ok();
    lake.ingest(topic.delete(json!([KEY])).upsert(json!(["bob", "b", "bad"]))).ok();
    lake.run("compact TABLE").ok();
    lake.ingest(topic.upsert(json!([KEY, "private-2", "bad"])).upsert(json!([KEY, "private-3", 3]))).ok();
    topic
}

#[test]
fn nothing_of_the_row_is_left_and_no_replay_brings_it_back() {
    Lake::of_both_types("", |lake| {
        let mut topic = with_long_history(lake);
        lake.run("pull TABLE --consumer job").ok();
        lake.run(&format!("erase TABLE --key {KEY} --dry-run")).ok();
        assert!(files_with(lake, KEY).len() > 5);

        lake.run(&format!("erase TABLE --key {KEY}")).ok();
        assert_in_no_file(lake, &["private-"]);
        assert_eq!(lake.select("pull TABLE --consumer job", "id _change"), json!([[KEY, "delete"]]));
        let assert_gone = || {
            assert_eq!(
                [files_with(lake, KEY), files_with(lake, "private-")],
                [[], []].map(Vec::<std::path::PathBuf>::from)
            )
        };
        assert_gone();
        assert_eq!(lake.json("dead-letters list TABLE").len(), 1, "another key's letter stays");

        lake.run("verify TABLE").ok();

        lake.run("restore TABLE --to old --rewind").ok();
        lake.ingest(&topic).ok();
        lake.run("seek TABLE --earliest").ok();
        lake.ingest(&topic).ok();
        assert_eq!(lake.rows(), json!([["ann", "a", 1]]));
        assert_gone();

        lake.ingest(topic.event("c", json!([KEY, "new", 4]))).ok();
        assert_eq!(lake.rows(), json!([["ann", "a", 1], [KEY, "new", 4]]));
    });
}

#[test]
fn erasing_a_key_that_was_never_there_keeps_the_history() {
    let lake = Lake::new("");
    with_long_history(&lake);
    lake.run("erase TABLE --key nobody").ok();
    assert_eq!(lake.select(&format!("read TABLE --as-of {}", lake.commits()[1]), "id"), json!([["ann"]]));
}

#[test]
fn a_composite_key_is_erased_however_it_is_spelled() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("a:int64 b:string"));
    topic.key_columns = 2;
    lake.ingest(
        topic.upsert(json!([1, KEY])).upsert(json!([1, "y"])).raw(None, Some(format!("torn 1 {KEY}").as_bytes())),
    )
    .ok();
    lake.run("erase TABLE --key 1").fails(2, &["a:"]);
    lake.run(&format!("erase TABLE --key a:01,b:{KEY}")).ok();
    assert_eq!((lake.rows(), files_with(&lake, KEY)), (json!([[1, "y"]]), Vec::new()));
}

#[test]
fn a_hashed_key_is_erased_by_the_sources_value() {
    let lake = Lake::new("hash = \"email\"\nhash_key = \"k\"");
    let mut topic = Topic::new("n:int64 email:string name:string age:int32");
    topic.key_columns = 2;
    topic.upsert(json!([1, "ada@example.com", "private-1", 1])).upsert(json!([1, "bob@example.com", "bob", 2]));
    lake.ingest(topic.upsert(json!([1, "ada@example.com", "private-2", "bad"]))).ok();

    lake.run("erase TABLE --key n:1,email:ada@example.com").fails(2, &["`hash_key`", "--config"]);
    lake.run("erase TABLE --key n:1,email:ada@example.com --config varved.toml").ok();
    assert_eq!(lake.select("read TABLE", "name"), json!([["bob"]]));
    assert_in_no_file(&lake, &["private-"]);

    let stored = lake.json("read TABLE")[0]["email"].as_str().unwrap().to_string();
    lake.run(&format!("erase TABLE --key n:1,email:{stored}")).ok();
    assert_eq!(lake.rows(), json!([]));
}

#[test]
fn derived_tables_lose_their_copies() {
    let lake = Lake::new(
        "[[table]]\nname = \"copy\"\nsql = \"SELECT id, v FROM t\"\n\
         [[table]]\nname = \"counts\"\nsql = \"SELECT v, count(*) AS n FROM copy GROUP BY v\"",
    );
    let mut topic = Topic::new("id:string v:string");
    lake.ingest(topic.upsert(json!([KEY, "private-1"])).upsert(json!(["zz", "z"]))).ok();
    lake.ingest(topic.upsert(json!([KEY, "private-2"]))).ok();
    lake.run("savepoint create lake/copy old").ok();
    let refusal = lake.run(&format!("erase TABLE --key {KEY}")).stderr;
    lake.run(refusal.split("`varved ").nth(1).unwrap().trim_end().trim_end_matches('`')).ok();

    lake.run(&format!("erase TABLE --key {KEY}")).ok();
    assert_in_no_file(&lake, &[KEY, "private-"]);
    lake.ingest(topic.upsert(json!(["ann", "z"]))).ok();
    assert_eq!(lake.select("read lake/counts", ""), json!([["z", 2]]));
    lake.run("verify lake/copy").ok();
    lake.run("verify lake/counts").ok();
}

#[test]
fn a_partitions_value_stays_in_no_name() {
    Lake::of_both_types("partition_by = [\"region\", \"email\"]", |lake| {
        let mut topic = Topic::new("id:int64 region:string email:string");
        lake.ingest(topic.upsert(json!([1, "eu", "private-1"])).upsert(json!([2, "eu", "bob"]))).ok();
        lake.ingest(topic.upsert(json!([1, "eu", "private-2"]))).ok();
        lake.run("compact TABLE").ok();
        // This log stays live, so the archive keeps its instant and the later ones.
        lake.ingest(topic.upsert(json!([2, "eu", "bob"])).upsert(json!([1, "us", "private-3"]))).ok();
        lake.run("savepoint create TABLE old").ok();
        lake.ingest(topic.upsert(json!([1, "us", "private-3"]))).ok();
        lake.ingest(topic.upsert(json!([3, "eu", "cy"]))).ok();
        lake.run("clean TABLE --retain 0s --archive-after 0s").ok();
        lake.ingest(topic.upsert(json!([1, "eu", "private-4"]))).ok();
        lake.run("compact TABLE --plan-only").ok();

        lake.run("erase TABLE --key 1").ok();
        assert_in_no_file(lake, &["private-"]);
        lake.expect(topic.upsert(json!([4, "us", "di"])), json!([[2, "eu", "bob"], [3, "eu", "cy"], [4, "us", "di"]]));
        lake.run("clean TABLE --retain 0s --archive-after 0s").ok();
        lake.run("restore TABLE --to old").ok();
        assert_eq!(lake.rows(), json!([[2, "eu", "bob"]]));
    });
}

#[test]
fn so_does_that_of_a_row_which_left_the_history_long_ago() {
    let lake = Lake::new("partition_by = \"email\"");
    let mut topic = Topic::new("id:int64 email:string");
    lake.ingest(topic.upsert(json!([1, "private-1"])).upsert(json!([2, "bob"]))).ok();
    lake.ingest(topic.delete(json!([1]))).ok();
    for command in ["compact TABLE", "clean TABLE --retain 0s", "erase TABLE --key 1", "verify TABLE"] {
        lake.run(command).ok();
    }
    assert_in_no_file(&lake, &["private-"]);
}

fn change_key(topic: &mut Topic, old: &str, new: &str, value: &str) {
    let position = topic.lsn;
    topic.give_up_key(json!([old]), &json!([new])).at(position).take_key(&json!([old]), json!([new, value]));
}

#[test]
fn a_row_is_erased_under_its_former_keys_too() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:string v:string");
        topic.upsert(json!(["first-key", "private-1"])).upsert(json!(["other", "o"]));
        lake.ingest(&topic).ok();
        lake.run("savepoint create TABLE old").ok();
        change_key(&mut topic, "first-key", "reused", "private-2");
        change_key(&mut topic, "reused", KEY, "private-3");
        change_key(&mut topic, "other", "another", "o");
        topic.upsert(json!([KEY, "private-4"])).event("c", json!(["reused", "r"]));
        lake.ingest(&topic).ok();

        lake.run(&format!("erase TABLE --key {KEY}")).ok();
        assert_in_no_file(lake, &[KEY, "first-key", "private-"]);
        assert_eq!(lake.rows(), json!([["another", "o"], ["reused", "r"]]));
        lake.run("verify TABLE").ok();
        lake.run("restore TABLE --to old").ok();
        assert_eq!(lake.rows(), json!([["other", "o"]]));
    });
}

#[test]
fn a_reused_key_loses_the_erased_rows_dead_letters_and_no_replay_brings_them_back() {
    let lake = Lake::new("commit_records = 1");
    let mut topic = Topic::new("id:string v:string n:int64");
    topic.upsert(json!(["reused", "private-1", 1])).upsert(json!(["reused", "private-2", "no number"]));
    change_key(&mut topic, "reused", KEY, "private-3");
    topic.event("c", json!(["reused", "r", 2])).upsert(json!(["reused", "s", "no number"]));
    lake.ingest(&topic).ok();

    lake.run(&format!("erase TABLE --key {KEY}")).ok();
    assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[6]]));
    lake.run("seek TABLE --earliest").ok();
    lake.ingest(&topic).ok();
    assert_eq!(lake.rows(), json!([["reused", "r", 2]]));
    assert_in_no_file(&lake, &["private-"]);
}

#[test]
fn many_erasures_share_one_secret_and_each_still_blocks() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64");
    (1..=4).for_each(|id| _ = topic.upsert(json!([id])));
    lake.ingest(&topic).ok();
    (1..=3).for_each(|id| _ = lake.run(&format!("erase TABLE --key {id}")).ok());
    let secret = regex::Regex::new("\"secret\":\"\\w+").unwrap();
    let mut secrets = std::collections::BTreeSet::new();
    for file in files_in(&lake.table_path()) {
        let text = String::from_utf8_lossy(&std::fs::read(file).unwrap()).to_string();
        secrets.extend(secret.find_iter(&text).map(|found| found.as_str().to_string()));
    }
    assert_eq!(secrets.len(), 1);
    lake.run("seek TABLE --earliest").ok();
    lake.expect(&topic, json!([[4]]));
}

#[test]
fn a_savepoint_from_before_a_change_of_key_must_go_first() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:string region:string");
    lake.ingest(topic.upsert(json!([KEY, "north"]))).ok();
    lake.run("savepoint create TABLE old").ok();
    topic.key_columns = 2;
    lake.run("alter TABLE --source-key id,region").ok();
    lake.ingest(topic.upsert(json!(["ann", "south"]))).ok();

    let erase = format!("erase TABLE --key id:{KEY},region:north");
    lake.run(&erase).fails(1, &["`old`", "key changed", "savepoint delete"]);
    lake.run("savepoint delete TABLE old").ok();
    lake.run(&erase).ok();
    assert_in_no_file(&lake, &[KEY]);
}
