//! Kafka keys that have no schema, or name no columns.

use serde_json::{Value, json};

use super::{assert_refused, expect, report};
use crate::support::{Lake, Topic, decimal};

/// Sends a change under a key that is just this text.
fn change(topic: &mut Topic, key: &str, op: &str, row: Value) {
    let value = topic.value(op, &row);
    topic.raw(Some(key.as_bytes()), Some(&value));
}

fn tombstone(topic: &mut Topic, key: &str) {
    topic.raw(Some(key.as_bytes()), None);
}

#[test]
fn a_string_converters_key_deletes_its_row() {
    let topic = report("string-converter-key");
    expect("key = [\"id\"]", &topic, json!([["b", 2]]));
    assert_refused("", &topic, &["set `key`"]);
}

#[test]
fn a_composite_key_in_text_is_read_in_its_columns_types() {
    let mut topic = Topic::new("name:string line:int32 price:decimal(5,2)");
    change(&mut topic, "Struct{name=a, b},line=1,price=1.50}", "c", json!(["a, b}", 1, decimal(150)]));
    change(&mut topic, "Struct{name=007,line=2,price=2.00}", "c", json!(["007", 2, decimal(200)]));
    change(&mut topic, "Struct{name=7,line=2,price=2.00}", "c", json!(["7", 2, decimal(200)]));
    tombstone(&mut topic, "Struct{name=a, b},line=1,price=1.50}");
    tombstone(&mut topic, "Struct{name=007,line=2,price=2.00}");
    expect("key = [\"price\", \"name\", \"line\"]", &topic, json!([["7", 2, "2.00"]]));
}

#[test]
fn text_with_two_readings_deletes_only_by_its_row() {
    const KEY: &str = "Struct{a=x,b=y,b=z}";
    Lake::in_any_commits("key = [\"a\", \"b\"]", |lake| {
        let mut topic = Topic::new("a:string b:string");
        change(&mut topic, KEY, "c", json!(["x,b=y", "z"]));
        change(&mut topic, KEY, "c", json!(["x", "y,b=z"]));
        change(&mut topic, KEY, "d", json!(["x", "y,b=z"]));
        tombstone(&mut topic, KEY);
        lake.expect(&topic, json!([["x,b=y", "z"]]));
        tombstone(&mut topic, KEY);
        lake.ingest(&topic).ok();
        assert_eq!(lake.rows(), json!([["x,b=y", "z"]]));
        assert!(lake.select("dead-letters list TABLE", "reason").to_string().contains("no single reading"));
    });
}

#[test]
fn a_plain_key_that_is_not_the_rows_never_deletes_another_row() {
    let with_schema = |number: i32| json!({"schema": {"type": "int32"}, "payload": number}).to_string();
    for [one, two] in [["1".into(), "2".into()], [1, 2].map(with_schema)] {
        Lake::in_any_commits("key = [\"id\"]", |lake| {
            let mut topic = Topic::new("id:int64 tenant:int64");
            change(&mut topic, &one, "c", json!([1, 1]));
            change(&mut topic, &two, "c", json!([2, 2]));
            change(&mut topic, &one, "c", json!([3, 1]));
            change(&mut topic, &one, "d", json!([3, 1]));
            tombstone(&mut topic, &one);
            tombstone(&mut topic, &two);
            lake.ingest(&topic).ok();
            assert_eq!(lake.rows(), json!([[1, 1], [2, 2]]));
            assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[5]]));
        });
    }
}

#[test]
fn a_later_run_knows_that_the_plain_keys_are_not_the_rows() {
    let lake = Lake::new("key = [\"id\"]");
    let mut topic = Topic::new("id:int64 tenant:int64");
    change(&mut topic, "2", "c", json!([1, 2]));
    change(&mut topic, "1", "c", json!([2, 1]));
    lake.ingest(&topic).ok();
    tombstone(&mut topic, "1");
    lake.ingest(&Topic { records: topic.records.split_off(2), ..topic }).ok();
    assert_eq!(lake.rows(), json!([[1, 2], [2, 1]]));
    assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[2]]));
}

#[test]
fn a_key_that_cannot_be_read_leaves_the_delete_to_its_row() {
    let mut topic = Topic::new("id:bytes");
    change(&mut topic, "Struct{id=[B@1b6d3586}", "c", json!(["AQ=="]));
    change(&mut topic, "Struct{id=[B@4554617c}", "c", json!(["Ag=="]));
    change(&mut topic, "Struct{id=[B@74a14482}", "d", json!(["AQ=="]));
    tombstone(&mut topic, "Struct{id=[B@74a14482}");
    expect("key = [\"id\"]", &topic, json!([["Ag=="]]));
}

#[test]
fn a_field_that_only_the_key_has_keeps_shards_apart() {
    let columns = "columns = \"id int, v string, __dbz__physicalTableIdentifier string\"";
    expect(columns, &report("shards-no-schemas"), json!([[1, "a", "s1"], [1, "b", "s2"]]));
}
