//! The index, and how file groups grow.

use serde_json::json;

use crate::support::{Lake, Topic, files_in};

fn scattered(number: u64) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes()))
}

#[test]
fn a_plain_upsert_after_a_restart_reads_no_data_file() {
    let (lake, mut topic) = (Lake::new("commit_records = 2\npartition_by = \"v\""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "a"]))).ok();
    let data: Vec<_> = files_in(&lake.table_path().join("v=a"))
        .into_iter()
        .map(|file| (std::fs::read(&file).unwrap(), file))
        .collect();
    data.iter().for_each(|(_, file)| std::fs::remove_file(file).unwrap());
    lake.ingest(topic.upsert(json!([1, "b"])).upsert(json!([3, "a"])).delete(json!([2])).upsert(json!([4, "a"]))).ok();
    data.iter().for_each(|(bytes, file)| std::fs::write(file, bytes).unwrap());
    assert_eq!(lake.rows(), json!([[1, "b"], [3, "a"], [4, "a"]]));
}

#[test]
fn a_lost_index_is_built_again() {
    let (lake, mut topic) = (Lake::new("commit_records = 1\npartition_by = \"v\""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"]))).ok();
    std::fs::remove_dir_all(lake.table_path().join(".hoodie/varved/index")).unwrap();
    lake.expect(topic.upsert(json!([1, "b"])).upsert(json!([2, "b"])), json!([[1, "b"], [2, "b"]]));
}

#[test]
fn a_trickle_makes_no_new_file_groups() {
    let (lake, mut topic) =
        (Lake::new("commit_records = 2\ncompact_after_commits = 5"), Topic::new("id:string n:int64"));
    (0..40).for_each(|n| _ = topic.upsert(json!([scattered(0), n])).upsert(json!([scattered(n + 1), n])));
    lake.ingest(&topic).ok();
    let slices = lake.json("files TABLE");
    assert_eq!(slices.len(), 1);
    assert!(slices[0]["log_files"].as_array().unwrap().len() < 5, "compactions that are due are finished");
}

#[test]
fn the_number_of_file_groups_follows_the_data() {
    // Each row takes about 40 bytes, so 2,000 fill about 20 groups.
    let keys: [fn(u64) -> String; 3] = [scattered, |n| format!("{n:016}"), |n| format!("{:016}", 9999 - n)];
    for key in keys {
        let (lake, mut topic) =
            (Lake::new("commit_records = 50\nfile_group_size = \"4KB\""), Topic::new("id:string n:int64"));
        (0..2000).for_each(|n| _ = topic.upsert(json!([key(n), n])));
        lake.ingest(&topic).ok();
        let groups = lake.json("files TABLE").len();
        assert!((10..50).contains(&groups), "{groups} file groups");
        assert_eq!(lake.json("read TABLE").len(), 2000);
    }
}
