//! Hidden partitions, clustering, pruning and `alter`.

use serde_json::{Value, json};

use crate::support::{Lake, Outcome, PLACEHOLDER, Topic};

const DAY_US: i64 = 86_400_000_000;

/// The ids that pass a condition, and how many slices that opens. The other files are away meanwhile.
#[track_caller]
fn filtered(lake: &Lake, condition: &str) -> (Vec<i64>, usize) {
    let run = |command: &str| -> Vec<Value> {
        let outcome =
            Outcome::from(lake.command(&[command, "lake/t", "--where", condition, "-f", "jsonl"]).output().unwrap());
        outcome.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let opened = run("files");
    let others = lake.json("files TABLE").into_iter().filter(|slice| !opened.contains(slice));
    let others: Vec<_> = others.map(|slice| lake.table_path().join(slice["base_file"].as_str().unwrap())).collect();
    others.iter().for_each(|path| std::fs::rename(path, path.with_extension("away")).unwrap());
    let mut ids: Vec<i64> = run("read").iter().map(|row| row["id"].as_i64().unwrap()).collect();
    others.iter().for_each(|path| std::fs::rename(path.with_extension("away"), path).unwrap());
    ids.sort();
    (ids, opened.len())
}

#[test]
fn hidden_partitions_are_pruned_by_their_source_column_and_change_with_no_rewrite() {
    Lake::of_both_types("partition_by = \"day(at)\"", |lake| {
        let mut topic = Topic::new("id:int64 at:int64/time.MicroTimestamp");
        (0..4).for_each(|day| _ = topic.upsert(json!([day, day * DAY_US + 5])));
        lake.ingest(topic.upsert(json!([9, null]))).ok();
        assert_eq!(lake.json("read TABLE")[0].as_object().unwrap().len(), 2);
        assert_eq!(filtered(lake, "at >= '1970-01-02' and at < '1970-01-04'"), (vec![1, 2], 2));
        assert_eq!(filtered(lake, "at is null"), (vec![9], 1));

        let before = lake.json("files TABLE");
        lake.run("alter TABLE --partition-by month(at)").ok();
        assert_eq!(lake.json("files TABLE"), before);
        lake.ingest(
            topic.upsert(json!([1, 40 * DAY_US])).upsert(json!([2, 2 * DAY_US + 6])).upsert(json!([5, 41 * DAY_US])),
        )
        .ok();
        assert_eq!(filtered(lake, "at >= '1970-02-01'"), (vec![1, 5], 1));
        assert_eq!(filtered(lake, "at < '1970-02-01'").0, [0, 2, 3]);
        lake.run("verify TABLE").ok();
    });
}

#[test]
fn a_bucket_is_pruned_by_equality() {
    let (lake, mut topic) = (Lake::new("partition_by = \"bucket(4, v)\""), Topic::new("id:int64 v:string"));
    (0..40).for_each(|id| _ = topic.upsert(json!([id, format!("v{}", id % 20)])));
    lake.ingest(&topic).ok();
    assert_eq!((lake.json("files TABLE").len(), filtered(&lake, "v = 'v7'")), (4, (vec![7, 27], 1)));
}

#[test]
fn a_z_order_skips_files_for_either_column_and_a_sort_for_the_first() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64 x:int64 y:int64");
        let place = |id: i64| (id * 37 % 1024 / 32, id * 37 % 32);
        (0..1024).for_each(|id| _ = topic.upsert(json!([id, place(id).0, place(id).1])));
        lake.ingest(&topic).ok();
        let opened = |condition, passes: fn((i64, i64)) -> bool| {
            let (ids, slices) = filtered(lake, condition);
            assert_eq!(ids, (0..1024).filter(|&id| passes(place(id))).collect::<Vec<_>>(), "{condition}");
            slices
        };
        let counts = || {
            [
                opened("x = 3", |at| at.0 == 3),
                opened("y = 3", |at| at.1 == 3),
                opened("x = 3 and y = 3", |at| at == (3, 3)),
            ]
        };
        lake.run("cluster TABLE --by x,y --files 16").ok();
        assert_eq!(counts(), [1, 16, 1]);
        lake.run("cluster TABLE --by x,y --z-order").ok();
        assert_eq!(counts(), [4, 4, 1]);
        assert_eq!(lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), ""), json!([]));

        // A log can bring a row into the filter's range, or take one out.
        lake.ingest(topic.upsert(json!([0, 99, 0])).upsert(json!([1, 0, 0])).upsert(json!([2000, 0, 0]))).ok();
        assert_eq!((filtered(lake, "x = 99").0, filtered(lake, "x = 0 and y = 0").0), (vec![0], vec![1, 2000]));
        lake.run("verify TABLE").ok();
        lake.run("cluster TABLE --by z").fails(2, &["`z`"]);
    });
}

#[test]
fn columns_are_renamed_reordered_and_dropped_and_the_past_keeps_its_schema() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64 a:string b:string c:string");
        lake.ingest(topic.upsert(json!([1, "a", "b", "c"]))).ok();
        lake.run("alter TABLE --rename a=note --drop b --reorder c,id").ok();
        assert_eq!(lake.run("read TABLE -f csv").ok(), "c,id,note\nc,1,a\n");
        assert_eq!(lake.run(&format!("read TABLE -f csv --as-of {}", lake.commits()[0])).ok(), "id,a,b,c\n1,a,b,c\n");
        lake.expect(
            topic.upsert(json!([1, PLACEHOLDER, "B", "C"])).upsert(json!([2, "x", "y", "z"])),
            json!([["C", 1, "a"], ["z", 2, "x"]]),
        );
        lake.run("alter TABLE --drop id").fails(1, &["`id`", "the key"]);
        lake.run("alter TABLE --rename c=note").fails(1, &["already has"]);
        lake.run(&format!("restore TABLE --to {}", lake.commits()[0])).ok();
        assert_eq!(lake.rows(), json!([["c", 1, "b", "a"]]));
    });
}

#[test]
fn plain_partitions_change_by_a_rewrite_that_is_in_no_pull() {
    Lake::of_both_types("partition_by = \"a\"", |lake| {
        let mut topic = Topic::new("id:int64 a:string b:string");
        lake.ingest(topic.upsert(json!([1, "a", "x"])).upsert(json!([2, "a", "y"]))).ok();
        lake.run("alter TABLE --partition-by b").ok();
        assert_eq!(lake.select("files TABLE", "partition"), json!([["b=x"], ["b=y"]]));
        assert_eq!(lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), ""), json!([]));
        lake.expect(topic.upsert(json!([1, "a", "y"])), json!([[1, "a", "y"], [2, "a", "y"]]));
        lake.run("alter TABLE --partition-by=").ok();
        assert_eq!(lake.select("files TABLE", "partition"), json!([[""]]));
        lake.expect(topic.delete(json!([2])), json!([[1, "a", "y"]]));
    });
}
