//! What the commands print.

use std::io::Cursor;

use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::json;
use varved::arrow::ipc::reader::{FileReader, StreamReader};

use crate::support::{Lake, Topic};

fn lake() -> Lake {
    let (lake, mut topic) = (Lake::new("commit_records = 2"), Topic::new("id:int64 note:string"));
    lake.ingest(topic.upsert(json!([-1, "a,\"b\"\n"])).upsert(json!([2, ""])).on(1).skip(5).upsert(json!([3, null])))
        .ok();
    lake
}

#[test]
fn every_format_has_the_same_rows() {
    let lake = lake();
    assert_eq!(lake.run("read TABLE --format csv").ok(), "id,note\n-1,\"a,\"\"b\"\"\n\"\n2,\"\"\n3,\n");
    assert_eq!(lake.run("read TABLE").ok(), "id  note\n--  -------\n-1  a,\"b\"\\n\n2   \n3   null\n");
    lake.run("read TABLE --output rows.parquet").ok();
    lake.run("read TABLE --format arrow --output rows").ok();
    let open = |name| std::fs::File::open(lake.path(name)).unwrap();
    let from_parquet = ParquetRecordBatchReader::try_new(open("rows.parquet"), 100).unwrap().next().unwrap().unwrap();
    let from_file: Vec<_> = FileReader::try_new(open("rows"), None).unwrap().map(Result::unwrap).collect();
    let from_stream: Vec<_> = StreamReader::try_new(Cursor::new(lake.run("read TABLE --format arrow").stdout), None)
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert_eq!((from_parquet.num_rows(), &from_file), (3, &from_stream));
    assert_eq!(varved::arrow::compute::concat_batches(&from_parquet.schema(), &from_file).unwrap(), from_parquet);
}

#[test]
fn the_timeline_the_files_and_a_location_agree() {
    let lake = lake();
    let (last, slice) = (lake.json("timeline TABLE").pop().unwrap(), lake.json("files TABLE").pop().unwrap());
    assert_eq!(
        [&last["action"], &last["state"], &last["entry"], &last["upserts"]],
        [&json!("deltacommit"), &json!("completed"), &json!(4), &json!(1)]
    );
    assert_eq!(last["offsets"], json!([{"topic": "t", "partition": 1, "from": 5, "to": 6}]));
    assert_eq!(
        lake.select("locate TABLE 3", "file commit partition offset"),
        json!([[slice["log_files"][0], last["instant"], 1, 5]])
    );
    assert_eq!(lake.select("locate TABLE -1", "file offset"), json!([[slice["base_file"], 0]]));
    lake.run("locate TABLE 4").fails(1, &["no row with the key 4"]);
    lake.run("locate TABLE x").fails(2, &["<long>"]);
}

#[test]
fn a_path_that_is_no_table_is_named_and_left_alone() {
    let lake = lake();
    for command in ["read", "timeline", "compact", "verify", "dead-letters list"] {
        lake.run(&format!("{command} nowhere")).fails(1, &["nowhere is no varved table"]);
    }
    lake.run("read lake").fails(1, &["<warehouse>/<name>"]);
    lake.run("read varved.toml").fails(1, &["varved.toml"]);
    assert!(!lake.path("nowhere").exists());
    assert_eq!(lake.run("read TABLE --as-of yesterday").code, Some(2));
}

#[test]
fn the_demo_checks_itself_and_leaves_a_table() {
    let mut lake = Lake::new("");
    assert!(lake.run("demo --dir lake").ok().contains("both match"));
    lake.table = "shop_public_orders".into();
    lake.run("verify TABLE").ok();
}
