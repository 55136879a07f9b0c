//! Changes of a column's type, and of the key.

use serde_json::json;

use super::{each_remedy_gives, remedies};
use crate::support::{Lake, Topic, decimal};

#[test]
fn a_column_that_becomes_text_loses_nothing() {
    for (of, sent, printed) in [
        ("decimal(10,2)", decimal(150), "1.50"),
        ("double", json!(0.5), "0.5"),
        ("boolean", json!(true), "true"),
        ("int32/time.Date", json!(1), "1970-01-02"),
        ("int64/time.MicroTime", json!(3_600_000_000i64), "01:00:00.000000"),
    ] {
        let old = format!("id:int64 v:{of}");
        let mut topic = Topic::new(&old);
        topic.upsert(json!([1, sent])).alter("id:int64 v:string").upsert(json!([2, "NAN"]));
        topic.alter(&old).on(1).at(50).upsert(json!([3, sent]));
        for records in [1, 1000] {
            let lake = Lake::new(&format!("commit_records = {records}"));
            lake.expect(&topic, json!([[1, printed], [2, "NAN"], [3, printed]]));
        }
    }
}

#[test]
fn a_key_widens_to_a_decimal_and_pulls_go_on() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "a"]))).ok();
        lake.run("pull TABLE --consumer job").ok();
        topic.delete(json!([3])).alter("id:decimal(20,0) v:string");
        topic.upsert(json!([decimal(1), "b"])).upsert(json!([decimal(u64::MAX.into()), "c"]));
        topic.alter("id:int64 v:string").on(1).at(101).delete(json!([2]));
        lake.expect(&topic, json!([["1", "b"], ["18446744073709551615", "c"]]));
        let changes = json!([["1", "upsert"], ["18446744073709551615", "upsert"], ["2", "delete"], ["3", "delete"]]);
        assert_eq!(lake.select("pull TABLE --consumer job", "id _change"), changes);
    });
}

#[test]
fn a_key_that_becomes_text_is_sorted_anew() {
    Lake::of_both_types("partition_by = \"v\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        lake.ingest(topic.upsert(json!([9, "a"])).upsert(json!([10, "a"])).upsert(json!([11, "b"]))).ok();
        topic.alter("id:string v:string").upsert(json!(["9", "b"])).upsert(json!(["x", "a"])).delete(json!(["11"]));
        lake.expect(&topic, json!([["10", "a"], ["9", "b"], ["x", "a"]]));
    });
}

#[test]
fn each_remedy_for_a_change_of_type_works() {
    let mut topic = Topic::new("id:int64 paid:string");
    topic.upsert(json!([1, "yes"])).alter("id:int64 paid:boolean").upsert(json!([2, true]));
    let converted = json!([[1, true], [2, true]]);
    let as_text = json!([[1, "yes"], [2, "true"]]);
    each_remedy_gives(
        &topic,
        &[converted, json!([[2, true]]), as_text, json!([[1, null], [2, true]]), json!([[1], [2]])],
    );
}

#[test]
fn each_remedy_for_a_change_of_the_keys_type_works() {
    let mut topic = Topic::new("id:string v:int32");
    topic.upsert(json!(["1", 1])).upsert(json!(["2", 1])).alter("id:int64 v:int32").upsert(json!([1, 2]));
    each_remedy_gives(&topic, &[json!([[1, 2], [2, 1]]), json!([[1, 2]]), json!([["1", 2], ["2", 1]])]);
}

#[test]
fn each_remedy_for_a_change_of_key_works() {
    let mut topic = Topic::new("id:int64 tenant:string v:int32");
    topic.upsert(json!([1, "a", 1])).upsert(json!([2, "a", 1])).key_columns = 2;
    topic.upsert(json!([1, "a", 2])).upsert(json!([1, "b", 3])).key_columns = 1;
    topic.on(1).at(50).event("c", json!([3, "a", 1]));
    let kept = json!([[1, "a", 2], [1, "b", 3], [2, "a", 1], [3, "a", 1]]);
    each_remedy_gives(&topic, &[kept, json!([[1, "a", 2], [1, "b", 3]])]);
}

#[test]
fn a_new_key_that_two_stored_rows_share_is_refused() {
    let lake = Lake::new("partition_by = \"tenant\"");
    let mut topic = Topic::new("id:int64 tenant:string");
    topic.key_columns = 2;
    topic.upsert(json!([1, "a"])).upsert(json!([1, "b"])).key_columns = 1;
    topic.upsert(json!([2, "a"]));
    lake.run(&remedies(&lake, &topic)[0]).ok();
    let commands = remedies(&lake, &topic);
    assert_eq!(lake.rows(), json!([[1, "a"], [1, "b"]]));
    lake.run(&commands[0]).ok();
    lake.expect(topic.snapshot(&[(0, json!([2, "a"]))]), json!([[2, "a"]]));
    let properties = std::fs::read_to_string(lake.table_path().join(".hoodie/hoodie.properties")).unwrap();
    assert!(properties.contains("recordkey.fields=id\n"), "{properties}");
}
