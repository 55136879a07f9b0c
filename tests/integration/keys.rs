//! Keys that change, and keys that are not unique.

use serde_json::{Value, json};

use crate::support::{Lake, PLACEHOLDER, Topic, field};

const BY_EMAIL: &str = "key = \"email\"";

fn users() -> Topic {
    Topic::new("id:int64 email:string")
}

#[test]
fn an_update_of_the_configured_key_moves_the_row() {
    Lake::in_any_commits(BY_EMAIL, |lake| {
        let mut topic = users();
        lake.expect(topic.event("c", json!([1, "a"])), json!([[1, "a"]]));
        let since = lake.commits().pop().unwrap();
        topic.update(json!([1, "a"]), json!([1, "b"])).update(json!([1, "b"]), json!([1, "c"]));
        lake.expect(&topic, json!([[1, "c"]]));
        let pulled = lake.select(&format!("pull TABLE --since {since}"), "email _change");
        assert_eq!(pulled, json!([["a", "delete"], ["b", "delete"], ["c", "upsert"]]));
    });
}

#[test]
fn an_update_that_does_not_say_which_key_it_had_still_moves_the_row() {
    Lake::in_any_commits(BY_EMAIL, |lake| {
        let mut topic = Topic::new("id:int64 email:string body:string");
        topic.event("c", json!([1, "a", "long"])).event("c", json!([2, "b", "other"]));
        lake.expect(&topic, json!([[1, "a", "long"], [2, "b", "other"]]));
        topic.upsert(json!([1, "c", PLACEHOLDER])).upsert(json!([2, "b", "new"])).upsert(json!([1, "d", PLACEHOLDER]));
        lake.expect(&topic, json!([[1, "d", "long"], [2, "b", "new"]]));
    });
}

#[test]
fn a_key_that_one_row_gives_up_goes_to_another_in_any_order_of_reading() {
    Lake::in_any_commits(BY_EMAIL, |lake| {
        let mut topic = users();
        topic.on(0).at(10).event("c", json!([1, "a"])).on(1).at(30).event("c", json!([2, "a"]));
        lake.expect(topic.on(0).at(20).update(json!([1, "a"]), json!([1, "b"])), json!([[1, "b"], [2, "a"]]));
    });
}

#[test]
fn a_second_row_with_the_same_configured_key_is_refused() {
    Lake::in_any_commits(BY_EMAIL, |lake| {
        let mut topic = users();
        topic.event("c", json!([1, "a"])).event("c", json!([2, "a"])).delete(json!([2, "a"]));
        lake.expect_with_letters(&topic, json!([[1, "a"]]), &[1]);
    });
}

#[test]
fn a_second_row_whose_key_has_a_null_is_refused() {
    Lake::in_any_commits("", |lake| {
        lake.ingest_report("null-in-unique-key").ok();
        assert_eq!(lake.rows(), json!([[1, null, "first"]]));
        assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[1]]));
    });
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("a:int64 b:int64 v:string");
        topic.key_columns = 2;
        for _ in 0..2 {
            topic.at(100).event("c", json!([1, null, "first"])).upsert(json!([1, null, "changed"]));
        }
        lake.expect(&topic, json!([[1, null, "changed"]]));
        topic.event("c", json!([1, null, "second"])).delete(json!([1, null, "second"]));
        lake.expect_with_letters(&topic, json!([[1, null, "changed"]]), &[4, 5]);
    });
}

/// Both halves of a key change, under REPLICA IDENTITY FULL.
fn renumber(topic: &mut Topic, from: i64, to: i64, value: &str) {
    let lsn = topic.lsn;
    topic.give_up_key(json!([from, value]), &json!([to])).at(lsn).take_key(&json!([from]), json!([to, value]));
}

#[test]
fn rows_that_share_a_key_under_a_deferred_constraint_all_stay() {
    Lake::in_any_commits("", |lake| {
        lake.ingest_report("deferred-key").ok();
        assert_eq!(lake.rows(), json!([[2, "a"], [3, "b"]]));
    });
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.event("c", json!([1, "same"])).event("c", json!([2, "same"])).event("c", json!([7, "c"]));
        topic.time_ms += 1;
        renumber(&mut topic, 1, 2, "same");
        renumber(&mut topic, 2, 3, "same");
        // The newer of two rows moves on first, and then the older of two is deleted.
        renumber(&mut topic, 7, 3, "c");
        renumber(&mut topic, 3, 8, "c");
        lake.expect(&topic, json!([[2, "same"], [3, "same"], [8, "c"]]));
        renumber(&mut topic, 8, 2, "c");
        lake.expect(topic.delete(json!([2, "same"])), json!([[2, "c"], [3, "same"]]));
        lake.expect(topic.delete(json!([2, "c"])), json!([[3, "same"]]));
    });
}

#[test]
fn a_row_that_is_inserted_before_its_keys_old_row_is_deleted_stays() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        lake.expect(topic.event("c", json!([1, "old"])), json!([[1, "old"]]));
        topic.time_ms += 1;
        topic.event("c", json!([1, "new"])).event("c", json!([2, "first"])).event("c", json!([2, "second"]));
        topic.event("c", json!([3, "brief"])).delete(json!([3, "brief"]));
        topic.delete(json!([1, "old"])).delete(json!([2, "first"]));
        lake.expect(&topic, json!([[1, "new"], [2, "second"]]));
        lake.expect(topic.delete(json!([1, "new"])), json!([[2, "second"]]));
    });
}

#[test]
fn a_delete_stores_nothing_of_its_old_row_and_needs_no_good_value_in_it() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64 n:int64 v:string");
    topic.event("c", json!([1, 1, "a"])).event("c", json!([2, 2, "b"])).event("c", json!([3, 3, "c"]));
    lake.ingest(&topic).ok();
    topic.delete(json!([1, 1, "only in the delete"])).delete(json!([2, "no number", "b"]));
    lake.expect(&topic, json!([[3, 3, "c"]]));
    crate::erasure::assert_in_no_file(&lake, &["only in the delete"]);
}

#[test]
fn a_flattened_record_whose_op_is_d_deletes() {
    let fields = json!([field("id", "int64"), field("__op", "string")]);
    let with_schema = |row: &Value| json!({"schema": {"type": "struct", "fields": fields}, "payload": row});
    for (settings, has_schemas) in [("", true), ("columns = \"id bigint\"", false)] {
        Lake::in_any_commits(settings, |lake| {
            let mut topic = Topic::new("id:int64");
            for (id, op) in [(1, "c"), (2, "c"), (1, "d")] {
                let row = json!({"id": id, "__op": op});
                let (key, value) = match has_schemas {
                    true => (topic.key(&json!([id])), with_schema(&row)),
                    false => (json!({"id": id}).to_string().into(), row),
                };
                topic.raw(Some(&key), Some(value.to_string().as_bytes()));
            }
            lake.expect(&topic, if has_schemas { json!([[2, "c"]]) } else { json!([[2]]) });
        });
    }
}

fn mongodb(topic: &mut Topic, op: &str, id: usize, document: Option<&str>) {
    let source = json!({"field": "source", "type": "struct", "fields": [field("ts_ms", "int64")]});
    let fields = json!([field("before", "string"), field("after", "string"), source, field("op", "string")]);
    let payload = json!({"before": null, "after": document, "source": {"ts_ms": topic.time_ms}, "op": op});
    let value = json!({"schema": {"type": "struct", "fields": fields}, "payload": payload});
    topic.raw(Some(&topic.key(&json!([id.to_string()]))), Some(value.to_string().as_bytes()));
}

#[test]
fn documents_that_are_deleted_before_their_updates_are_looked_up_are_deleted() {
    for (documents, settings) in [(1000, "commit_records = 700"), (3, "commit_records = 1")] {
        let mut topic = Topic::new("id:string");
        for (op, document, first) in [("c", Some("{}"), 0), ("u", None, 1), ("d", None, 1)] {
            (first..=documents).for_each(|id| mongodb(&mut topic, op, id, document));
        }
        Lake::new(settings).expect(&topic, json!([["{}", "0"]]));
    }
}

#[test]
fn an_update_without_its_document_is_a_dead_letter_if_no_delete_follows() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:string");
        mongodb(&mut topic, "c", 1, Some("{}"));
        mongodb(&mut topic, "u", 1, None);
        lake.expect_with_letters(&topic, json!([["{}", "1"]]), &[1]);
        assert!(lake.json("dead-letters list TABLE")[0]["reason"].as_str().unwrap().contains("capture.mode"));
    });
}
