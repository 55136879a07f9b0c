//! Which of two changes wins.

use serde_json::json;

use crate::support::{Lake, Topic};

const ORDERED: &str = "ordering_field = \"version\"";

fn versions() -> Topic {
    Topic::new("id:int64 version:int64 v:string")
}

#[test]
fn a_delete_with_a_lesser_ordering_value_loses() {
    Lake::in_any_commits(ORDERED, |lake| {
        lake.expect(versions().upsert(json!([1, 20, "a"])).delete(json!([1, 10])), json!([[1, 20, "a"]]))
    });
}

#[test]
fn a_late_row_does_not_revive_a_deleted_key() {
    Lake::in_any_commits(ORDERED, |lake| {
        let mut topic = versions();
        lake.expect(topic.upsert(json!([2, 1, "b"])).delete(json!([1, 20])), json!([[2, 1, "b"]]));
        lake.expect(topic.upsert(json!([1, 10, "late"])), json!([[2, 1, "b"]]));
        lake.expect(topic.upsert(json!([1, 30, "new"])), json!([[1, 30, "new"], [2, 1, "b"]]));
    });
}

#[test]
fn the_greatest_value_wins_and_a_tie_goes_to_the_later_write() {
    Lake::in_any_commits(ORDERED, |lake| {
        lake.expect(
            versions().upsert(json!([1, 5, "a"])).upsert(json!([1, 5, "b"])).upsert(json!([1, 4, "c"])),
            json!([[1, 5, "b"]]),
        );
    });
}

#[test]
fn a_delete_whose_ordering_value_is_made_up_still_deletes() {
    Lake::in_any_commits(ORDERED, |lake| {
        lake.expect(
            versions()
                .upsert(json!([1, 20, "a"]))
                .upsert(json!([2, 20, "b"]))
                .delete(json!([1, 0, ""]))
                .delete(json!([2, null])),
            json!([]),
        );
    });
}

#[test]
fn a_falling_lsn_loses_no_row() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.at(200).upsert(json!([2, "b"])).at(100).upsert(json!([1, "a"])).at(50).upsert(json!([2, "c"]));
        lake.expect(&topic, json!([[1, "a"], [2, "c"]]));
    });
}

#[test]
fn a_key_in_two_kafka_partitions_is_ordered_by_position() {
    let mut topic = Topic::new("id:int64 v:string");
    Lake::new("").expect(
        topic.on(3).at(900).upsert(json!([1, "new"])).on(0).at(100).upsert(json!([1, "old"])),
        json!([[1, "new"]]),
    );
}

#[test]
fn a_truncate_is_ordered_against_other_partitions() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        topic.on(0).at(10).upsert(json!([1])).on(1).at(11).upsert(json!([2])).at(30).upsert(json!([3]));
        topic.on(0).at(20).truncate().at(31).upsert(json!([4]));
        topic.on(2).at(12).upsert(json!([5])).at(32).upsert(json!([6]));
        lake.expect(&topic, json!([[3], [4], [6]]));
    });
}

#[test]
fn a_truncate_shows_in_a_pull_as_deletes() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.expect(topic.upsert(json!([1])).upsert(json!([2])), json!([[1], [2]]));
    lake.expect(topic.truncate().upsert(json!([2])), json!([[2]]));
    assert_eq!(
        lake.select(&format!("pull TABLE --since {}", lake.commits()[0]), "id _change"),
        json!([[1, "delete"], [2, "upsert"]])
    );
}

#[test]
fn a_source_whose_positions_start_again_loses_no_row() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.at(9000).upsert(json!([1, "old"])).truncate().on(1).upsert(json!([2, "old"]));
        topic.time_ms += 60_000;
        topic.at(5).upsert(json!([2, "new"])).upsert(json!([3, "new"]));
        lake.expect(&topic, json!([[2, "new"], [3, "new"]]));
    });
}

#[test]
fn events_that_a_connector_sends_again_leave_the_same_table() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("");
        for _ in 0..2 {
            topic
                .alter("id:int64 v:string")
                .at(100)
                .upsert(json!([1, "a"]))
                .upsert(json!([2, "a"]))
                .on(1)
                .upsert(json!([3, "a"]))
                .on(0)
                .truncate();
            topic
                .upsert(json!([1, "b"]))
                .on(1)
                .upsert(json!([5, "b"]))
                .on(0)
                .alter("id:int64 v:string w:int32")
                .upsert(json!([2, "c", 1]))
                .delete(json!([1]));
        }
        lake.expect(&topic, json!([[2, "c", 1], [5, "b", null]]));
    });
}
