//! Columns that add up their records.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Broker, Daemon, Lake, Topic, decimal};

const ALL: &str = r#"rollup = { n = "sum", x = "sum", least = "min", most = "max", mean = "avg", spread = "var" }"#;
const COLUMNS: &str = "id:int64 n:int32 x:double least:int64 most:string mean:int32 spread:double last:string";

#[test]
fn each_function_skips_nulls_and_a_delete_starts_afresh() {
    Lake::in_any_commits(ALL, |lake| {
        let mut topic = Topic::new(COLUMNS);
        topic.upsert(json!([1, i32::MAX, 1e100, 5, "b", 1, 1e15 + 4.0, "first"]));
        topic.upsert(json!([2, 7, 7.0, 7, "z", 7, 7.0, "gone"])).delete(json!([2]));
        topic.upsert(json!([1, i32::MAX, 1.0, -3, "c", 2, 1e15 + 7.0, "second"]));
        topic.upsert(json!([1, null, null, null, null, null, null, "third"]));
        topic
            .upsert(json!([2, 1, 0.5, 9, "a", 1, 1.0, "back"]))
            .upsert(json!([3, null, null, null, null, null, null, null]));
        topic.upsert(json!([1, 2, -1e100, 0, "a", 2, 1e15 + 10.0, "last"]));
        let rows = json!([
            [1, 1i64 << 32, 1.0, -3, "c", 5.0 / 3.0, 9.0, "last"],
            [2, 1, 0.5, 9, "a", 1.0, null, "back"],
            [3, null, null, null, null, null, null, null],
        ]);
        lake.expect(&topic, rows);
    });
}

/// The values are multiples of 1/4 near 10^12, so integers give the exact answers.
#[test]
fn under_random_records_and_restarts_each_row_is_the_aggregate_of_its_input() {
    const OFFSET: i128 = 4_000_000_000_000;
    for (seed, settings) in
        ["commit_records = 7\ncompact_after_commits = 2", "type = \"copy-on-write\"", "partition_by = \"last\""]
            .iter()
            .enumerate()
    {
        let (lake, mut topic) = (Lake::new(&format!("{ALL}\n{settings}")), Topic::new(COLUMNS));
        let (mut random, mut input) = (StdRng::seed_from_u64(seed as u64), BTreeMap::<i64, Vec<i128>>::new());
        for _restart in 0..6 {
            for _ in 0..random.random_range(1..60) {
                let (id, v) = (random.random_range(0..8), random.random_range(-50..50i64));
                topic.on(id as i32 % 2);
                if random.random_ratio(1, 15) {
                    input.remove(&id);
                    topic.delete(json!([id]));
                } else {
                    input.entry(id).or_default().push(v.into());
                    let x = (OFFSET + i128::from(v)) as f64 / 4.0;
                    topic.upsert(json!([id, v, x, v, (v + 200).to_string(), v, x, (v % 2).to_string()]));
                }
            }
            // Each run is given all the earlier records again.
            lake.ingest(&topic).ok();
            let row = |(id, values): (&i64, &Vec<i128>)| {
                let (count, sum) = (values.len() as i128, values.iter().sum::<i128>());
                let spread = count * values.iter().map(|v| v * v).sum::<i128>() - sum * sum;
                let variance = (count > 1).then(|| spread as f64 / (16 * count * (count - 1)) as f64);
                let (least, most) = (values.iter().min(), (values.iter().max().unwrap() + 200).to_string());
                let (x, last) = ((OFFSET * count + sum) as f64 / 4.0, (values.last().unwrap() % 2).to_string());
                json!([id, sum, x, least, most, sum as f64 / count as f64, variance, last])
            };
            assert_eq!(lake.rows(), input.iter().map(row).collect::<Value>(), "{settings}");
        }
    }
}

#[test]
fn decimals_add_up_exactly_past_their_own_precision() {
    let (lake, mut topic) = (Lake::new("rollup = { total = \"sum\" }"), Topic::new("id:int64 total:decimal(4,2)"));
    lake.expect(topic.upsert(json!([1, decimal(9999)])).upsert(json!([1, decimal(9999)])), json!([[1, "199.98"]]));
}

#[test]
fn results_follow_a_new_type_and_a_column_can_be_rolled_up_later() {
    let (lake, mut topic) =
        (Lake::new("rollup = { a = \"sum\", b = \"sum\" }"), Topic::new("id:int64 a:decimal(4,2) b:int32 c:int64"));
    lake.ingest(topic.upsert(json!([1, decimal(150), 1, 1]))).ok();
    lake.configure("rollup = { a = \"sum\", b = \"sum\", c = \"avg\" }");
    topic.alter("id:int64 a:decimal(8,4) b:double c:int64").upsert(json!([1, decimal(1), 0.5, 2]));
    lake.expect(&topic, json!([[1, "1.5001", 1.5, 1.5]]));
}

#[test]
fn an_overflow_stops_the_table_at_its_record() {
    Lake::in_any_commits("rollup = { n = \"sum\" }", |lake| {
        let mut topic = Topic::new("id:int64 n:int64");
        topic.upsert(json!([1, i64::MAX])).upsert(json!([2, 1])).upsert(json!([1, 1])).upsert(json!([1, -5]));
        lake.ingest(&topic).fails(1, &["offset 2", "sum of `n`", "varved seek"]);
        assert_eq!(lake.rows(), json!([[1, i64::MAX], [2, 1]]));
    });
}

#[test]
fn a_batch_write_adds_too_and_a_restore_takes_back_the_state() {
    let (lake, mut topic) = (Lake::new("rollup = { v = \"avg\" }"), Topic::new("id:int64 v:int32"));
    lake.ingest(topic.upsert(json!([1, 1])).upsert(json!([1, 2]))).ok();
    lake.write("more.csv", "id,v\n1,6\n");
    let outcome = lake.run("upsert TABLE more.csv");
    assert!(!outcome.stderr.contains("_varved"), "{}", outcome.stderr);
    assert_eq!(lake.rows(), json!([[1, 3.0]]));
    lake.run(&format!("restore TABLE --to {}", lake.commits()[0])).ok();
    lake.expect(topic.upsert(json!([1, 9])), json!([[1, 4.0]]));
}

#[test]
fn what_cannot_be_rolled_up_is_refused() {
    let mut topic = Topic::new("id:int64 n:int64 name:string");
    topic.upsert(json!([1, 1, "a"]));
    Lake::new("rollup = { name = \"sum\" }").ingest(&topic).fails(1, &["`name`", "string"]);
    Lake::new("rollup = { id = \"max\" }").ingest(&topic).fails(1, &["`id`", "key"]);
    Lake::new("rollup = { m = \"max\" }").ingest(&topic).fails(1, &["`m`", "id, n, name"]);
    Lake::new("rollup = { n = \"median\" }").ingest(&topic).fails(2, &["median"]);
    Lake::new("rollup = { n = \"sum\" }\nordering_field = \"name\"").ingest(&topic).fails(2, &["ordering_field"]);
    let lake = Lake::new("rollup = { n = \"sum\" }");
    lake.ingest(&topic).ok();
    lake.run("alter TABLE --drop n").fails(1, &["`rollup`"]);
    lake.configure("rollup = { n = \"max\" }");
    lake.ingest(&topic).fails(2, &["`rollup`", "put it back"]);
}

#[test]
fn a_record_that_the_connector_sends_again_counts_once() {
    Lake::in_any_commits("rollup = { n = \"sum\" }", |lake| {
        let mut topic = Topic::new("id:int64 n:int32");
        for _ in 0..2 {
            topic.at(100).upsert(json!([1, 1])).upsert(json!([2, 10])).delete(json!([2])).upsert(json!([2, 20]));
            lake.expect(topic.upsert(json!([1, 1])), json!([[1, 2], [2, 20]]));
        }
        lake.expect(topic.upsert(json!([1, 1])), json!([[1, 3], [2, 20]]));
    });
}

#[test]
fn different_rows_at_one_position_all_count() {
    Lake::in_any_commits("key = \"page\"\nrollup = { n = \"sum\" }", |lake| {
        let mut topic = Topic::new("id:int64 page:string n:int32");
        for id in [1, 2, 3, 2, 3] {
            topic.at(100).event("c", json!([id, "home", 1]));
        }
        lake.expect(&topic, json!([[3, "home", 3]]));
    });
}

#[test]
fn a_truncate_that_is_read_late_takes_the_earlier_records_out_of_every_sum() {
    const SUM: &str = r#"rollup = { n = "sum" }"#;
    let mut topic = Topic::new("id:int64 n:int64");
    topic.on(1).at(10).upsert(json!([1, 100])).upsert(json!([2, 100]));
    topic.at(30).upsert(json!([1, 5])).upsert(json!([1, 2]));
    topic.on(0).at(15).upsert(json!([3, 100])).at(20).truncate().at(40).upsert(json!([3, 1]));
    let rows = json!([[1, 7], [3, 1]]);
    Lake::new(SUM).expect(&topic, rows.clone());

    for records in [1, 3] {
        let lake = Lake::new(&format!("commit_records = {records}\n{SUM}"));
        // Files cannot be read a second time, as a topic can.
        lake.ingest(&topic).fails(1, &["run `ingest` again"]);
        lake.expect(&topic, rows.clone());
    }
}

#[test]
fn a_daemon_counts_again_by_itself_after_a_late_truncate() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config("commit_interval = \"50ms\"\nrollup = { n = \"sum\" }"));
    let mut topic = Topic::new("id:int64 n:int64");
    broker.send(topic.on(1).at(10).upsert(json!([1, 100])).at(30).upsert(json!([1, 5])));
    let _daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1, 105]]));
    broker.send(topic.on(0).at(20).truncate());
    lake.wait_for_rows(json!([[1, 5]]));
}
