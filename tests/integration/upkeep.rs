//! Cleaning, archiving, merging and compaction, as a table ages.

use serde_json::json;

use crate::support::{Lake, Topic, files_in};

const CLEAN_ALL: &str = "clean TABLE --retain 0s --archive-after 0s";

fn data_files(lake: &Lake) -> usize {
    let is_data = |path: &std::path::PathBuf| {
        path.extension().is_some_and(|it| it == "parquet") || path.to_string_lossy().contains(".log.")
    };
    files_in(&lake.table_path())
        .iter()
        .filter(|path| is_data(path) && !path.to_string_lossy().contains("/.hoodie/"))
        .count()
}

#[test]
fn a_clean_leaves_the_live_files_and_ends_the_history_clearly() {
    Lake::of_both_types("commit_records = 1", |lake| {
        let mut topic = Topic::new("id:int64 v:int64");
        (0..9).for_each(|v| _ = topic.upsert(json!([v % 2, v])));
        lake.ingest(&topic).ok();
        lake.run("compact TABLE").ok();
        let (commits, before) = (lake.commits(), files_in(&lake.table_path()));
        lake.run("clean TABLE").ok();
        assert!(!lake.json("clean TABLE --retain 0s --dry-run").is_empty());
        assert_eq!(files_in(&lake.table_path()), before, "the default keeps a day, and a dry run changes nothing");

        lake.run(CLEAN_ALL).ok();
        assert_eq!((data_files(lake), lake.rows()), (1, json!([[0, 8], [1, 7]])));
        assert!(lake.json("timeline TABLE").len() <= 3);
        lake.run(&format!("read TABLE --as-of {}", commits[3])).fails(1, &["expired"]);
        lake.run(&format!("pull TABLE --since {}", commits[3])).fails(1, &["expired", "earliest"]);
        assert_eq!(lake.select("pull TABLE --since earliest", "id v"), json!([[0, 8], [1, 7]]));
        lake.expect(topic.delete(json!([0])), json!([[1, 7]]));
        assert_eq!(lake.select(&format!("pull TABLE --since {}", commits[8]), "id _change"), json!([[0, "delete"]]));
    });
}

#[test]
fn a_pending_plans_inputs_outlive_a_clean_and_a_restart_completes_it() {
    let (lake, mut topic) =
        (Lake::new("commit_records = 1\ncompact_after_commits = 0"), Topic::new("id:int64 v:int64"));
    lake.ingest(topic.upsert(json!([1, 1])).upsert(json!([2, 1])).upsert(json!([1, 2]))).ok();
    lake.run("compact TABLE --plan-only").ok();
    lake.ingest(topic.upsert(json!([2, 2])).upsert(json!([3, 2]))).ok();
    lake.run(CLEAN_ALL).ok();
    assert_eq!(data_files(&lake), 5);
    assert_eq!(lake.select("files TABLE", "log_files")[0][0].as_array().unwrap().len(), 4);
    assert!(lake.json("timeline TABLE").iter().any(|row| row["state"] == "requested"), "the backlog is visible");

    lake.configure("");
    lake.ingest(topic.upsert(json!([4, 2]))).ok();
    assert!(lake.json("timeline TABLE").iter().all(|row| row["state"] == "completed"));
    assert_eq!(lake.select("read TABLE --view read-optimized", ""), json!([[1, 2], [2, 1]]));
    lake.run(CLEAN_ALL).ok();
    lake.expect(&topic, json!([[1, 2], [2, 2], [3, 2], [4, 2]]));
}

#[test]
fn the_daemon_compacts_by_age_and_cleans_by_retain() {
    let (lake, mut topic) =
        (Lake::new("commit_records = 1\nretain = \"0s\"\ncompact_after = \"0s\""), Topic::new("id:int64 v:int64"));
    lake.ingest(topic.upsert(json!([1, 1])).upsert(json!([1, 2])).upsert(json!([1, 3]))).ok();
    assert_eq!((data_files(&lake), lake.select("read TABLE --view read-optimized", "")), (1, json!([[1, 3]])));
    let before = files_in(&lake.table_path());
    lake.ingest(&topic).ok();
    assert_eq!(files_in(&lake.table_path()), before, "an idle table writes nothing");
}

#[test]
fn orphans_are_removed() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1]))).ok();
    let orphan = lake.table_path().join("00000000-0000-4000-8000-000000000000-0_0-0-0_20200101000000000.parquet");
    std::fs::write(&orphan, "torn").unwrap();
    std::fs::write(lake.table_path().join("notes.txt"), "someone else's").unwrap();
    lake.run(CLEAN_ALL).ok();
    assert!(!orphan.exists() && lake.table_path().join("notes.txt").exists());
}

#[test]
fn the_count_of_file_groups_follows_the_size_of_the_data() {
    Lake::of_both_types("commit_records = 2\nretain = \"0s\"\nfile_group_size = \"2KiB\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        for id in 0..60 {
            topic.upsert(json!([id, "x".repeat(200)])).upsert(json!([0, format!("{id}")]));
        }
        lake.ingest(&topic).ok();
        let groups = lake.json("files TABLE").len();
        assert!((4..=14).contains(&groups), "{groups} groups for 12 KiB");

        (0..60).filter(|id| id % 20 > 0).for_each(|id| _ = topic.event("d", json!([id])));
        lake.ingest(&topic).ok();
        assert_eq!((lake.json("files TABLE").len(), lake.select("read TABLE", "id")), (1, json!([[0], [20], [40]])));
        lake.run("verify TABLE").ok();
    });
}

#[test]
fn copy_on_write_has_no_logs_and_the_same_pulls() {
    let (lake, mut topic) =
        (Lake::new("type = \"copy-on-write\"\npartition_by = \"v\""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "a"]))).ok();
    lake.ingest(topic.upsert(json!([1, "b"])).delete(json!([2]))).ok();
    assert_eq!(lake.select("files TABLE", "log_files"), json!([[[]], [[]]]));
    assert_eq!(
        lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), "id _change v"),
        json!([[1, "upsert", "b"], [2, "delete", null]])
    );
    assert_eq!(lake.select("read TABLE --view read-optimized", ""), json!([[1, "b"], [3, "a"]]));
    lake.configure("partition_by = \"v\"");
    lake.ingest(&topic).fails(2, &["`type`", "put it back"]);
}

#[tokio::test]
async fn a_read_that_outlasts_the_history_says_that_it_expired() {
    let (lake, mut topic) = (Lake::new("type = \"copy-on-write\""), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1]))).ok();
    let table = varved::Table::open(lake.table_path().to_str().unwrap()).await.unwrap();
    let mut paused = table.read(Default::default()).await.unwrap();
    lake.ingest(topic.upsert(json!([2]))).ok();
    lake.run(CLEAN_ALL).ok();
    let error = futures::TryStreamExt::try_next(&mut paused).await.unwrap_err();
    assert!(error.to_string().contains("expired while it was being read"), "{error}");
}
