//! Columns that the source renames.

use serde_json::json;

use super::{each_remedy_gives, header, in_binlog, remedies};
use crate::support::{Lake, PLACEHOLDER, Topic};

#[test]
fn postgresql_cannot_add_a_column_before_another_so_the_values_follow_the_name() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 a:string n:int32");
        topic.upsert(json!([1, "x", 1])).upsert(json!([2, "y", 1]));
        topic.alter("id:int64 b:string n:int32").upsert(json!([2, PLACEHOLDER, 2]));
        topic.alter("id:int64 a:string n:int32").on(1).at(50).upsert(json!([3, "late", 1]));
        topic.alter("id:int64 b:string n:int32 a:string").at(200).upsert(json!([4, "z", 1, "other"]));
        lake.expect(&topic, json!([[1, "x", 1, null], [2, "y", 2, null], [3, "late", 1, null], [4, "z", 1, "other"]]));
        assert_eq!(header(lake), "id,b,n,a");
    });
}

#[test]
fn the_old_name_may_be_read_after_the_new() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 b:string n:int32");
        topic.upsert(json!([1, "new", 1])).alter("id:int64 a:string n:int32").on(1).at(50).upsert(json!([2, "old", 1]));
        lake.expect(&topic, json!([[1, "new", 1], [2, "old", 1]]));
        assert_eq!(header(lake), "id,b,n");
    });
    let mut topic = Topic::new("id:int64 b:string");
    topic.upsert(json!([1, "new"])).alter("id:int64 a:string").on(1).at(50).upsert(json!([2, "old"]));
    each_remedy_gives(&topic, &[json!([[1, "new"], [2, "old"]]), json!([[1, "new", null], [2, null, "old"]])]);
}

#[test]
fn a_new_last_column_in_the_place_of_the_last_is_a_question() {
    let mut topic = Topic::new("id:int64 a:string");
    topic.upsert(json!([1, "x"])).alter("id:int64 b:string").upsert(json!([2, "y"]));
    let results = [json!([[1, "x"], [2, "y"]]), json!([[1, "x", null], [2, null, "y"]])];
    each_remedy_gives(&topic, &results);
    for (answer, rows) in ["rename", "add"].into_iter().zip(&results) {
        Lake::new(&format!("on_replaced_column = \"{answer}\"")).expect(&topic, rows.clone());
    }
    let lake = Lake::new("");
    remedies(&lake, &topic);
    lake.run("alter TABLE --rename a=b").ok();
    lake.expect(&topic, results[0].clone());
}

#[test]
fn in_mysql_a_new_name_is_a_question_in_any_place() {
    let mut topic = Topic::new("id:int64 a:string n:int32");
    in_binlog(&mut topic, 10).upsert(json!([1, "x", 1]));
    in_binlog(&mut topic, 20).alter("id:int64 b:string n:int32").upsert(json!([2, "y", 2]));
    each_remedy_gives(&topic, &[json!([[1, "x", 1], [2, "y", 2]]), json!([[1, "x", 1, null], [2, null, 2, "y"]])]);
}

#[test]
fn a_column_that_makes_way_for_another_of_its_name_is_a_question() {
    let mut topic = Topic::new("id:int64 price:int32");
    topic.upsert(json!([1, 5])).alter("id:int64 old_price:int32 price:int32").upsert(json!([2, 6, 7]));
    each_remedy_gives(&topic, &[json!([[1, 5, null], [2, 6, 7]]), json!([[1, 5, null], [2, 7, 6]])]);
}

#[test]
fn another_place_or_another_type_is_a_drop_and_an_add() {
    let mut topic = Topic::new("id:int64 a:string n:int32");
    topic.upsert(json!([1, "x", 1])).alter("id:int64 n:int32 b:string").upsert(json!([2, 2, "y"]));
    topic.alter("id:int64 n:int32 c:boolean").upsert(json!([3, 3, true]));
    let rows = json!([[1, "x", 1, null, null], [2, null, 2, "y", null], [3, null, 3, null, true]]);
    Lake::new("").expect(&topic, rows);
}

#[test]
fn a_change_of_case_is_the_same_column() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 part:int64 phone:string");
        topic.key_columns = 2;
        topic.upsert(json!([1, 1, "a"])).upsert(json!([3, 1, "c"]));
        topic.alter("ID:int64 part:int64 Phone:string").upsert(json!([2, 1, "b"])).upsert(json!([1, 1, PLACEHOLDER]));
        lake.expect(topic.delete(json!([3, 1])), json!([[1, 1, "a"], [2, 1, "b"]]));
    });
}

#[test]
fn a_key_or_partition_column_keeps_its_name_in_the_table() {
    Lake::in_any_commits("partition_by = \"region\"", |lake| {
        let mut topic = Topic::new("id:int64 n:int32 region:string v:int32");
        topic.upsert(json!([1, 0, "north", 1])).upsert(json!([2, 0, "north", 1]));
        topic.alter("order_id:int64 n:int32 area:string v:int32").upsert(json!([1, 0, "south", 2])).delete(json!([2]));
        lake.expect(&topic, json!([[1, 0, "south", 2]]));
        assert_eq!(header(lake), "id,n,region,v");
    });
}

#[test]
fn a_dropped_or_hashed_column_does_not_come_back_under_another_name() {
    let mut topic = Topic::new("id:int64 email:string n:int32");
    topic.upsert(json!([1, "a@example.com", 1]));
    let dropping = Lake::new("on_replaced_column = \"rename\"");
    dropping.ingest(&topic).ok();
    dropping.run("alter TABLE --drop email").ok();
    topic.alter("id:int64 mail:string n:int32").upsert(json!([2, "b@example.com", 2]));
    Lake::new("hash = \"email\"\nhash_key = \"0123456789abcdef0123456789abcdef\"")
        .ingest(&topic)
        .fails(1, &["`mail`", "`email`"]);
    dropping.ingest(&topic).fails(1, &["`mail`", "`email`", "`exclude`"]);
    dropping.configure("exclude = \"mail\"");
    dropping.expect(&topic, json!([[1, 1], [2, 2]]));
}
