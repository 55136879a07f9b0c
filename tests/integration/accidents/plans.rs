//! A compaction plan that another release has made.

use std::fs;

use serde_json::{Value, json};

use super::{CLEAN, last_file, name, released_table};
use crate::support::{Lake, files_in};

const PLAN: &str = "20261231114618835";
/// `ENCODER_VERSION`, and the size and CRC-32 of the base file that it makes of the released table's plan.
const ENCODER: u32 = 1;
const BASE_FILE: (usize, u32) = (62_809, 1_073_915_400);

fn set_encoder(lake: &Lake, version: u32) {
    let path = last_file(&lake.table_path().join(".hoodie/varved/ledger"), ".json");
    let mut sealed: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    sealed["content"]["changes"][0]["change"]["plan"]["encoder"] = version.into();
    sealed["crc32"] = crc32fast::hash(sealed["content"].to_string().as_bytes()).into();
    fs::write(path, sealed.to_string()).unwrap();
}

fn assert_is_compacted(lake: &Lake) {
    assert_eq!(lake.select("files TABLE", "log_files"), json!([[[]]]));
    assert!(lake.sql("SELECT count(*) FROM t").ok().contains("4209"));
    assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
}

#[test]
fn one_encoder_version_writes_one_set_of_bytes() {
    let lake = released_table();
    set_encoder(&lake, ENCODER);
    lake.run("compact TABLE").ok();
    let base = last_file(&lake.table_path(), ".parquet");
    assert!(name(&base).contains(PLAN), "ENCODER_VERSION has changed; pin its bytes here");
    let bytes = fs::read(base).unwrap();
    assert_eq!((bytes.len(), crc32fast::hash(&bytes)), BASE_FILE, "the bytes have changed; raise ENCODER_VERSION");
}

#[test]
fn a_plan_that_names_no_encoder_is_finished() {
    let lake = released_table();
    lake.run("compact TABLE").ok();
    assert_is_compacted(&lake);
}

#[test]
fn a_plan_of_another_encoder_is_made_again_under_other_names() {
    let lake = released_table();
    set_encoder(&lake, ENCODER + 1);
    let old_base = last_file(&lake.table_path(), ".parquet");
    let others_try = old_base.with_file_name(format!("{}_{PLAN}.parquet", name(&old_base).rsplit_once('_').unwrap().0));
    fs::write(&others_try, "other bytes").unwrap();

    lake.run("compact TABLE").ok();
    let left: Vec<_> = files_in(&lake.table_path()).into_iter().filter(|file| name(file).contains(PLAN)).collect();
    assert_eq!(left, [lake.table_path().join(".hoodie/varved/claims").join(PLAN)]);
    assert_is_compacted(&lake);

    // The other release's put lands late.
    fs::write(&others_try, "other bytes").unwrap();
    lake.run(CLEAN).ok();
    assert!(!others_try.exists());
    assert_is_compacted(&lake);
}
