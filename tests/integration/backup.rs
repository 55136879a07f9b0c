//! Savepoints, restores and exports.

use serde_json::json;

use crate::support::{Lake, PLACEHOLDER, Topic};

fn saved_then_changed(lake: &Lake) -> Topic {
    let mut topic = Topic::new("id:int64 v:string");
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "a"]))).ok();
    assert_eq!(lake.run("savepoint create TABLE monday").ok(), "monday\n");
    lake.ingest(topic.upsert(json!([1, "b"])).delete(json!([2])).upsert(json!([4, "b"]))).ok();
    lake.run("compact TABLE").ok();
    lake.run("clean TABLE --retain 0s --archive-after 0s").ok();
    topic
}

#[test]
fn a_restore_is_a_commit_that_pulls_see() {
    Lake::of_both_types("partition_by = \"v\"", |lake| {
        let mut topic = saved_then_changed(lake);
        lake.run("savepoint create TABLE monday").fails(1, &["already"]);
        lake.run("restore TABLE --to tuesday").fails(1, &["`tuesday`"]);
        lake.run("pull TABLE --consumer job").ok();
        lake.run("restore TABLE --to monday").ok();
        let changes = json!([[1, "upsert", "a"], [2, "upsert", "a"], [4, "delete", null]]);
        assert_eq!(lake.select("pull TABLE --consumer job", "id _change v"), changes);
        lake.expect(topic.upsert(json!([5, "c"])), json!([[1, "a"], [2, "a"], [3, "a"], [5, "c"]]));

        lake.run("savepoint delete TABLE monday").ok();
        assert!(
            lake.json("clean TABLE --retain 0s")
                .iter()
                .any(|file| file["path"].as_str().unwrap().contains("savepoints"))
        );
        assert_eq!(lake.select("savepoint list TABLE", ""), json!([]));
    });
}

#[test]
fn a_rewind_reads_the_later_records_again() {
    Lake::of_both_types("", |lake| {
        let topic = saved_then_changed(lake);
        lake.run("restore TABLE --to monday --rewind").ok();
        assert_eq!(lake.rows(), json!([[1, "a"], [2, "a"], [3, "a"]]));
        lake.expect(&topic, json!([[1, "b"], [3, "a"], [4, "b"]]));
    });
}

#[test]
fn a_placeholder_is_not_filled_from_a_row_that_a_restore_changed() {
    let lake = Lake::new("");
    let mut topic = saved_then_changed(&lake);
    lake.run("restore TABLE --to monday").ok();
    lake.ingest(topic.upsert(json!([1, PLACEHOLDER])).upsert(json!([3, PLACEHOLDER]))).ok();
    assert_eq!(lake.json("dead-letters list TABLE").len(), 1);
}

#[test]
fn an_export_is_a_table_that_a_daemon_can_go_on_from() {
    Lake::of_both_types("partition_by = \"v\"", |lake| {
        let topic = saved_then_changed(lake);
        lake.run("export TABLE now").ok();
        lake.run("export TABLE then --as-of monday").ok();
        lake.run("export TABLE now").fails(1, &["not empty"]);
        lake.run("export TABLE TABLE/copy").fails(2, &["within"]);
        std::fs::remove_dir_all(lake.table_path()).unwrap();
        assert_eq!(lake.select("read now --view read-optimized", ""), json!([[1, "b"], [3, "a"], [4, "b"]]));
        std::fs::rename(lake.path("then"), lake.table_path()).unwrap();
        assert_eq!(lake.rows(), json!([[1, "a"], [2, "a"], [3, "a"]]));
        lake.expect(&topic, json!([[1, "b"], [3, "a"], [4, "b"]]));
    });
}
