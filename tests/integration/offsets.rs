//! Offsets, as far as saved records can show them. `kafka` has the cases that need a broker.

use serde_json::json;

use crate::support::{Lake, Topic, files_in};

fn counter() -> Topic {
    Topic::new("id:int64 n:int64")
}

#[test]
fn an_offset_that_is_stored_already_is_ignored() {
    Lake::in_any_commits("", |lake| {
        let mut topic = counter();
        topic.upsert(json!([1, 1])).upsert(json!([1, 2]));
        topic.records.push(topic.records[0].clone());
        lake.expect(&topic, json!([[1, 2]]));
        let timeline = lake.json("timeline TABLE");
        lake.expect(&topic, json!([[1, 2]]));
        assert_eq!(lake.json("timeline TABLE"), timeline, "an idle table writes nothing");
    });
}

#[test]
fn gaps_from_log_compaction_are_covered_by_the_ranges() {
    Lake::in_any_commits("", |lake| {
        lake.expect(counter().skip(5).upsert(json!([1, 1])).skip(10).upsert(json!([2, 2])), json!([[1, 1], [2, 2]]));
        assert_eq!(lake.offsets(), [17]);
    });
}

#[test]
fn a_restart_after_a_compaction_or_a_commit_without_rows_goes_on_from_the_true_offset() {
    let (lake, mut topic) = (Lake::new("commit_records = 1"), counter());
    lake.expect(topic.upsert(json!([1, 1])).upsert(json!([1, 2])), json!([[1, 2]]));
    assert_eq!(lake.json("timeline TABLE").last().unwrap()["action"], "commit");
    lake.expect(topic.event("m", json!([0])), json!([[1, 2]]));
    lake.expect(topic.upsert(json!([2, 3])), json!([[1, 2], [2, 3]]));
    assert_eq!((lake.offsets(), lake.commits().len()), (vec![4], 4));
}

#[test]
fn offsets_and_rows_are_one_commit() {
    // A crash on either side of the ledger's entry: after it, nothing is published; before it, there is no entry either.
    for (undone, rows) in [(vec![".deltacommit"], json!([[1, 2]])), (vec![".deltacommit", ".json"], json!([[1, 1]]))] {
        let (lake, mut topic) = (Lake::new("commit_records = 1"), counter());
        lake.ingest(topic.upsert(json!([1, 1])).upsert(json!([1, 2]))).ok();
        for ending in undone {
            std::fs::remove_file(
                files_in(&lake.table_path()).iter().rfind(|file| file.to_str().unwrap().ends_with(ending)).unwrap(),
            )
            .unwrap();
        }
        assert_eq!((lake.rows(), lake.offsets()), (rows.clone(), vec![rows[0][1].as_i64().unwrap()]));
        lake.expect(&topic, json!([[1, 2]]));
        assert_eq!((lake.offsets(), lake.json("verify TABLE")), (vec![2], Vec::new()));
    }
}

#[test]
fn a_commit_covers_no_more_than_commit_records() {
    let (lake, mut topic) = (Lake::new("commit_records = 7"), counter());
    (0..30).for_each(|id| _ = topic.on(id % 3).upsert(json!([id, 0])));
    lake.ingest(&topic).ok();
    assert_eq!(
        lake.json("timeline TABLE").iter().map(|row| row["upserts"].as_i64().unwrap()).collect::<Vec<_>>(),
        [0, 7, 7, 7, 7, 2]
    );
}

#[test]
fn a_seek_back_reads_records_again() {
    let (lake, mut topic) = (Lake::new(""), counter());
    lake.expect(topic.upsert(json!([1, 1])).upsert(json!([2, 2])), json!([[1, 1], [2, 2]]));
    lake.run("seek TABLE --to 0:1").ok();
    lake.expect(&topic, json!([[1, 1], [2, 2]]));
    assert_eq!(lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), "id"), json!([[2]]));
}

#[test]
fn a_table_opens_from_a_checkpoint_and_without_one() {
    let (lake, mut topic) = (Lake::new("commit_records = 1"), counter());
    (0..110).for_each(|n| _ = topic.upsert(json!([1, n])));
    lake.expect(&topic, json!([[1, 109]]));
    assert_eq!(lake.select(&format!("read TABLE --as-of {}", lake.commits()[104]), ""), json!([[1, 104]]));
    std::fs::write(&files_in(&lake.table_path().join(".hoodie/varved/checkpoints"))[0], "torn").unwrap();
    assert_eq!(lake.rows(), json!([[1, 109]]));
}
