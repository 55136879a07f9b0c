//! Deletes, keys and partitions.

use serde_json::json;

use crate::support::{Lake, Topic, files_in};

#[test]
fn a_delete_and_its_tombstone_remove_the_row_and_move_the_offset() {
    Lake::in_any_commits("", |lake| {
        lake.expect(
            Topic::new("id:int64").event("c", json!([1])).event("c", json!([2])).delete(json!([1])),
            json!([[2]]),
        );
        assert_eq!(lake.offsets(), [4]);
    });
}

#[test]
fn a_lone_tombstone_deletes() {
    Lake::in_any_commits("", |lake| {
        lake.expect(Topic::new("id:int64").upsert(json!([1])).upsert(json!([2])).tombstone(json!([1])), json!([[2]]))
    });
}

#[test]
fn a_topic_may_start_with_deletes() {
    Lake::in_any_commits("", |lake| {
        lake.expect(
            Topic::new("id:int64 v:int64").tombstone(json!([1])).delete(json!([2])).upsert(json!([3, 3])),
            json!([[3, 3]]),
        );
    });
}

#[test]
fn a_delete_finds_its_row_by_key_alone() {
    Lake::in_any_commits("partition_by = [\"created_at\"]", |lake| {
        let mut topic = Topic::new("id:int64 created_at:int32/time.Date");
        topic.upsert(json!([1, 20000])).upsert(json!([2, 20001])).delete(json!([1, 0]));
        lake.expect(&topic, json!([[2, "2024-10-05"]]));
    });
}

#[test]
fn a_key_change_removes_the_old_key() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic
            .upsert(json!([1, "a"]))
            .at(500)
            .give_up_key(json!([1]), &json!([2]))
            .on(1)
            .at(500)
            .take_key(&json!([1]), json!([2, "a"]));
        lake.expect(&topic, json!([[2, "a"]]));
    });
}

#[test]
fn a_row_moves_between_partitions_and_back() {
    Lake::in_any_commits("partition_by = [\"region\"]", |lake| {
        let mut topic = Topic::new("id:int64 region:string");
        topic
            .upsert(json!([1, "a"]))
            .upsert(json!([2, "a"]))
            .upsert(json!([1, "b"]))
            .upsert(json!([2, null]))
            .upsert(json!([1, "a"]));
        lake.expect(&topic, json!([[1, "a"], [2, null]]));
    });
}

#[test]
fn key_columns_may_be_in_the_kafka_key_alone() {
    let mut topic = Topic::new("id:int64");
    let key = topic.key(&json!([7]));
    let value = topic.alter("v:string").value("c", &json!(["x"]));
    Lake::new("").expect(topic.raw(Some(&key), Some(&value)), json!([["x", 7]]));
}

#[test]
fn the_key_setting_serves_a_topic_without_kafka_keys() {
    let mut topic = Topic::new("v:string id:int64");
    for (op, row) in [("c", json!(["a", 1])), ("c", json!(["b", 2])), ("u", json!(["c", 1])), ("d", json!(["b", 2]))] {
        let value = topic.value(op, &row);
        topic.raw(None, Some(&value));
    }
    Lake::in_any_commits("key = \"id\"", |lake| lake.expect(topic.clone().raw(None, None), json!([["c", 1]])));
}

#[test]
fn keys_that_hudi_would_spell_alike_stay_apart() {
    let mut topic = Topic::new("a:string b:string");
    topic.key_columns = 2;
    let rows = json!([["", "x"], ["1", "2,b:3"], ["1,b:2", "3"], ["__empty__", "x"], ["__null__", "x"], [null, "x"]]);
    rows.as_array().unwrap().iter().for_each(|row| _ = topic.upsert(row.clone()));
    topic.upsert(json!(["gone,b:", ""])).delete(json!(["gone,b:", ""]));
    Lake::in_any_commits("", |lake| lake.expect(&topic, rows.clone()));
}

#[test]
fn no_value_steers_a_path_out_of_its_table() {
    let lake = Lake::new("partition_by = \"p\"");
    let mut topic = Topic::new("id:int64 p:string");
    let values = ["../../escape", "/etc/x", "..", ".", "a/b", "a\\b", "%2F", "\0\n", "a#1", "é 😀", "", " "];
    let rows: Vec<_> = values.iter().enumerate().map(|(id, value)| json!([id, value])).collect();
    rows.iter().for_each(|row| _ = topic.upsert(row.clone()));
    lake.expect(&topic, rows.into());
    for file in files_in(&lake.path("lake"))
        .iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "parquet"))
    {
        assert_eq!(file.parent().unwrap().parent().unwrap(), lake.table_path());
    }
}

#[test]
fn a_delete_whose_configured_key_is_made_up_removes_no_other_row() {
    let lake = Lake::new("key = \"code\"");
    let mut topic = Topic::new("id:int64 code:string");
    topic
        .upsert(json!([1, "a"]))
        .upsert(json!([2, ""]))
        .upsert(json!([3, "c"]))
        .event("d", json!([1, ""]))
        .delete(json!([3, "c"]));
    lake.ingest(&topic).ok();
    assert_eq!(
        (lake.rows(), lake.select("dead-letters list TABLE", "offset")),
        (json!([[1, "a"], [2, ""]]), json!([[3]]))
    );
}

#[test]
fn a_key_without_a_schema_is_typed_by_the_value() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int32 v:string");
        let key = |id: i32| format!("{{\"id\":{id}}}").into_bytes();
        for (op, id) in [("c", 1), ("c", 2), ("c", 3), ("d", 1)] {
            let value = topic.value(op, &json!([id, "a"]));
            topic.raw(Some(&key(id)), Some(&value));
        }
        lake.expect(&topic, json!([[2, "a"], [3, "a"]]));
        lake.expect(topic.raw(Some(&key(2)), None), json!([[3, "a"]]));
    });
}
