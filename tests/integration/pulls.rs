//! Incremental pulls and time travel. The simulation checks every pull of its runs too.

use futures::TryStreamExt;
use serde_json::json;
use varved::{Config, Daemon, Instant, ReadOptions, Table};

use crate::support::{Lake, Topic};

#[test]
fn a_write_that_lost_on_its_ordering_field_is_in_no_pull() {
    let lake = Lake::new("ordering_field = \"version\"\ncommit_records = 1");
    lake.ingest(Topic::new("id:int64 version:int64").upsert(json!([1, 20])).upsert(json!([1, 10]))).ok();
    assert_eq!(lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), ""), json!([]));
}

#[test]
fn a_pull_across_a_compaction_has_every_change_once() {
    let (lake, mut topic) =
        (Lake::new("compact_after_commits = 0\npartition_by = \"v\""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "a"])).upsert(json!([4, "a"])))
        .ok();
    lake.ingest(topic.upsert(json!([1, "b"])).delete(json!([2])).delete(json!([4]))).ok();
    lake.run("compact TABLE --plan-only").ok();
    lake.ingest(topic.upsert(json!([4, "a"])).upsert(json!([5, "a"]))).ok();
    assert_eq!(lake.select("timeline TABLE", "action state")[0], json!(["compaction", "requested"]));

    let [first, second, third] = lake.commits().try_into().unwrap();
    let changes = json!([
        [1, "upsert", "b", second],
        [2, "delete", null, second],
        [4, "upsert", "a", third],
        [5, "upsert", "a", third]
    ]);
    for _ in 0..2 {
        assert_eq!(lake.select(&format!("pull TABLE --since {first}"), "id _change v _hoodie_commit_time"), changes);
        assert_eq!(lake.select(&format!("pull TABLE --since {third}"), ""), json!([]));
        assert_eq!(lake.select(&format!("read TABLE --as-of {second}"), ""), json!([[1, "b"], [3, "a"]]));
        lake.run("compact TABLE").ok();
    }
    lake.run(&format!("pull TABLE --since {third} --until {first}")).fails(2, &["before it starts"]);
}

#[tokio::test]
async fn the_library_writes_reads_and_pulls() {
    let lake = Lake::new("");
    lake.write("records.jsonl", Topic::new("id:int64").upsert(json!([1])).upsert(json!([2])).lines());
    let config = Config::from_toml(&format!("warehouse = {:?}\n[[table]]\ntopic = \"t\"", lake.path("lake"))).unwrap();
    Daemon::new(config).unwrap().ingest([lake.path("records.jsonl")]).await.unwrap();

    let table = Table::open(lake.table_path().to_str().unwrap()).await.unwrap();
    let count = |rows: varved::Rows| rows.try_fold(0, |count, batch| async move { Ok(count + batch.num_rows()) });
    let pull = table.pull(Instant::EARLIEST, None).await.unwrap();
    let next = table.pull(pull.until, None).await.unwrap();
    assert_eq!((next.until, count(pull.rows).await.unwrap(), count(next.rows).await.unwrap()), (pull.until, 2, 0));
    assert_eq!(count(table.read(ReadOptions::default()).await.unwrap()).await.unwrap(), 2);
}
