//! Values that PostgreSQL leaves out of an update.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use crate::support::{Lake, PLACEHOLDER, Topic, field};

fn documents() -> Topic {
    Topic::new("id:int64 title:string body:string")
}

#[test]
fn a_placeholder_takes_the_stored_value() {
    Lake::in_any_commits("partition_by = \"title\"", |lake| {
        let mut topic = documents();
        topic.upsert(json!([1, "a", "long"])).upsert(json!([1, "b", PLACEHOLDER])).upsert(json!([1, "c", PLACEHOLDER]));
        lake.expect(&topic, json!([[1, "c", "long"]]));
        lake.expect(topic.upsert(json!([1, "d", PLACEHOLDER])), json!([[1, "d", "long"]]));
    });
}

#[test]
fn a_key_change_keeps_its_value_whichever_half_comes_first() {
    let give_up = |topic: &mut Topic| {
        _ = topic.on(0).at(400).upsert(json!([1, "b", "newer"])).at(500).give_up_key(json!([1]), &json!([2]))
    };
    let take = |topic: &mut Topic| {
        _ = topic.on(1).at(500).take_key(&json!([1]), json!([2, "b", PLACEHOLDER])).upsert(json!([2, "c", PLACEHOLDER]))
    };
    for halves in [[give_up, take], [take, give_up]] {
        Lake::in_any_commits("", |lake| {
            let mut topic = documents();
            topic.upsert(json!([1, "a", "older"]));
            halves.iter().for_each(|half| half(&mut topic));
            lake.expect(&topic, json!([[2, "c", "newer"]]));
            assert_eq!(lake.offsets(), [4, 2]);
        });
    }
}

#[test]
fn a_key_change_whose_delete_has_not_come_is_a_dead_letter_until_it_has() {
    Lake::in_any_commits("", |lake| {
        let mut topic = documents();
        topic.upsert(json!([1, "a", "older"])).on(1).at(500).take_key(&json!([1]), json!([2, "a", PLACEHOLDER]));
        lake.expect_with_letters(&topic, json!([[1, "a", "older"]]), &[0]);
        topic.on(0).at(400).upsert(json!([1, "a", "newer"])).at(500).give_up_key(json!([1]), &json!([2]));
        lake.ingest(&topic).ok();
        lake.run("dead-letters replay TABLE").ok();
        lake.expect(&topic, json!([[2, "a", "newer"]]));
    });
}

#[test]
fn a_placeholder_with_no_earlier_row_is_a_dead_letter() {
    let lake = Lake::new("");
    lake.ingest(documents().upsert(json!([1, "a", "long"])).upsert(json!([2, "b", PLACEHOLDER]))).ok();
    assert_eq!(lake.rows(), json!([[1, "a", "long"]]));
    assert!(lake.json("dead-letters list TABLE")[0]["reason"].as_str().unwrap().contains("`body`"));
}

#[test]
fn a_placeholder_sent_again_for_a_deleted_row_does_no_harm() {
    Lake::in_any_commits("", |lake| {
        let mut topic = documents();
        topic.upsert(json!([1, "a", "long"]));
        for _ in 0..2 {
            topic.at(200).upsert(json!([1, "b", PLACEHOLDER])).delete(json!([1]));
        }
        lake.expect(&topic, json!([]));
    });
}

#[test]
fn the_placeholder_can_be_another() {
    let mut topic = documents();
    topic.upsert(json!([1, "a", "long"])).upsert(json!([1, PLACEHOLDER, "?!"]));
    Lake::new("unavailable_value = \"hex:3f21\"").expect(&topic, json!([[1, PLACEHOLDER, "long"]]));
}

#[test]
fn a_table_that_stops_at_a_placeholder_commits_the_records_before_it() {
    Lake::in_any_commits("on_bad_record = \"stop\"", |lake| {
        let mut topic = documents();
        topic.upsert(json!([1, "a", "x"])).upsert(json!([2, "b", PLACEHOLDER])).upsert(json!([3, "c", "z"]));
        lake.ingest(&topic).fails(1, &["offset 1"]);
        lake.run("seek TABLE --to 0:2").ok();
        lake.expect(&topic, json!([[1, "a", "x"], [3, "c", "z"]]));
    });
}

#[test]
fn a_bad_line_leaves_a_key_change_waiting_for_the_rest_of_the_file() {
    let (lake, mut topic) = (Lake::new(""), documents());
    topic.upsert(json!([1, "a", "older"])).on(1).at(500).take_key(&json!([1]), json!([2, "a", PLACEHOLDER]));
    lake.write("cut", topic.lines() + "{\n");
    lake.run("ingest --config varved.toml cut").fails(1, &["line 3"]);
    topic.on(0).at(400).upsert(json!([1, "a", "newer"])).at(500).give_up_key(json!([1]), &json!([2]));
    lake.expect(&topic, json!([[2, "a", "newer"]]));
}

#[test]
fn no_value_is_taken_from_a_row_that_has_missed_a_dead_letter() {
    Lake::in_any_commits("", |lake| {
        let mut topic = documents();
        topic.upsert(json!([1, "a", "first"])).upsert(json!([2, "a", "other"])).upsert(json!([1, {}, "second"]));
        topic.upsert(json!([1, "c", PLACEHOLDER])).upsert(json!([2, "c", PLACEHOLDER]));
        lake.expect_with_letters(&topic, json!([[1, "a", "first"], [2, "c", "other"]]), &[2, 3]);

        topic.at(500).give_up_key(json!([1]), &json!([3])).at(500).take_key(&json!([1]), json!([3, "c", PLACEHOLDER]));
        topic.upsert(json!([1, "d", "whole"])).upsert(json!([1, "e", PLACEHOLDER]));
        lake.expect_with_letters(&topic, json!([[1, "e", "whole"], [2, "c", "other"]]), &[2, 3, 7]);
    });
}

#[test]
fn a_bad_record_that_is_sent_again_is_no_change_that_a_newer_row_has_missed() {
    Lake::in_any_commits("", |lake| {
        let mut topic = documents();
        topic.at(100).upsert(json!([1, "a", "first"]));
        for _ in 0..2 {
            topic.at(200).upsert(json!([1, {}, "second"])).upsert(json!([1, "b", "third"]));
            topic.at(300).truncate().upsert(json!([2, "c", "other"]));
            topic.at(500).give_up_key(json!([2]), &json!([1]));
            topic.at(500).take_key(&json!([2]), json!([1, "c", PLACEHOLDER]));
        }
        topic.at(600).upsert(json!([1, "d", PLACEHOLDER]));
        lake.expect_with_letters(&topic, json!([[1, "d", "other"]]), &[1, 8]);
    });
}

#[test]
fn a_placeholder_takes_the_value_of_an_update_that_lost_on_the_ordering_field() {
    Lake::in_any_commits("ordering_field = \"version\"", |lake| {
        let mut topic = Topic::new("id:int64 version:int64 body:string");
        lake.expect(topic.upsert(json!([1, 5, "a"])).upsert(json!([1, 3, "b"])), json!([[1, 5, "a"]]));
        topic.upsert(json!([1, 4, PLACEHOLDER])).upsert(json!([1, 6, PLACEHOLDER]));
        lake.expect(&topic, json!([[1, 6, "b"]]));
        lake.expect(topic.upsert(json!([1, 7, "c"])).upsert(json!([1, 8, PLACEHOLDER])), json!([[1, 8, "c"]]));
    });
}

#[test]
fn an_update_that_lost_is_kept_for_as_long_as_it_is_the_sources_row() {
    let lake = Lake::new("ordering_field = \"version\"\ncommit_records = 1\nremember_deletes = \"1ms\"");
    let mut topic = Topic::new("id:int64 version:int64 body:string");
    topic.upsert(json!([1, 5, "a"])).upsert(json!([1, 3, "b"])).upsert(json!([2, 5, "a"]));
    // Each of these commits keeps a row, and a table remembers 256 such files however old they are.
    for _ in 0..270 {
        topic.upsert(json!([2, 3, "lost"]));
    }
    lake.expect(topic.upsert(json!([1, 6, PLACEHOLDER])), json!([[1, 6, "b"], [2, 5, "a"]]));
}

#[test]
fn a_placeholder_waits_for_the_partition_that_its_key_has_left() {
    Lake::in_any_commits("", |lake| {
        let mut topic = documents();
        topic.on(0).at(10).upsert(json!([1, "a", "older"])).on(1).at(30).upsert(json!([1, "c", PLACEHOLDER]));
        lake.expect(topic.on(0).at(20).upsert(json!([1, "b", "newer"])), json!([[1, "c", "newer"]]));
    });
}

/// A topic whose column `v` has no placeholder, with a large value for it.
fn types_without_placeholder() -> [(Topic, Value); 2] {
    let mut vectors = Topic::new("id:int64 n:int64");
    vectors.columns.push(json!({"field": "v", "type": "array", "items": field("", "double")}));
    let scans = Topic::new("id:int64 n:int64 v:string");
    let bytes: Vec<u8> = (0..3000).map(|at| (at * 7) as u8).collect();
    [(vectors, vec![1.5; 600].into()), (scans, BASE64.encode(bytes).into())]
}

#[test]
fn a_null_over_a_large_value_stops_the_table_until_it_is_answered() {
    for (mut topic, large) in types_without_placeholder() {
        topic.upsert(json!([1, 1, large])).upsert(json!([2, 1, null])).upsert(json!([1, 2, null]));
        for (answer, value) in [("unchanged", &large), ("null", &Value::Null)] {
            let lake = Lake::new(if answer == "null" { "commit_records = 1" } else { "" });
            lake.ingest(&topic).fails(1, &["offset 2", "`v`", "--large-nulls unchanged", "--large-nulls null"]);
            assert_eq!(lake.rows(), json!([[1, 1, large], [2, 1, null]]));
            lake.run(&format!("answer TABLE --large-nulls {answer}")).ok();
            lake.expect(&topic, json!([[1, 2, value], [2, 1, null]]));
        }
        Lake::new("large_nulls = \"unchanged\"").expect(&topic, json!([[1, 2, large], [2, 1, null]]));
    }
}

#[test]
fn a_null_that_cannot_be_an_unchanged_value_is_stored() {
    let [(mut topic, large), _] = types_without_placeholder();
    topic.upsert(json!([1, 1, large])).update(json!([1, 1, large]), json!([1, 2, null]));
    topic.upsert(json!([2, 1, [1.5]])).upsert(json!([2, 2, null]));
    Lake::new("").expect(&topic, json!([[1, 2, null], [2, 2, null]]));

    let mut texts = documents();
    texts.upsert(json!([1, "a", "Long prose. ".repeat(400)])).upsert(json!([1, "b", null]));
    Lake::new("").expect(&texts, json!([[1, "b", null]]));
}
