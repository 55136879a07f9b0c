//! Values that PostgreSQL leaves out of an update.

use serde_json::json;

use crate::support::{Lake, PLACEHOLDER, Topic};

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
fn a_key_change_whose_delete_never_comes_takes_the_stored_row() {
    let mut topic = documents();
    topic.upsert(json!([1, "a", "long"])).on(1).take_key(&json!([1]), json!([2, "b", PLACEHOLDER]));
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([[1, "a", "long"], [2, "b", "long"]])));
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
