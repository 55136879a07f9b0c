//! After `erase`, no file has the row or its key.

use std::fs::File;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::json;

use crate::support::{Lake, Topic, files_in};

const KEY: &str = "zoe-7f3k";

/// The files that hold the text: plain, in Parquet's pages, in hex, or in base64 at any alignment.
fn files_with(lake: &Lake, text: &str) -> Vec<std::path::PathBuf> {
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
    files_in(&lake.table_path()).into_iter().filter(holds).collect()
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
        let assert_gone = || {
            assert_eq!(
                [files_with(lake, KEY), files_with(lake, "private-")],
                [[], []].map(Vec::<std::path::PathBuf>::from)
            )
        };
        assert_gone();
        assert_eq!(lake.json("dead-letters list TABLE").len(), 1, "another key's letter stays");
        lake.run("pull TABLE --consumer job").fails(1, &["expired", "erasure"]);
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
