//! Which of two changes wins.

use serde_json::json;

use crate::support::{Lake, Topic, field};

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

#[test]
fn positions_decide_in_a_topic_that_grew_before_it_was_first_read() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.on(3).at(900).upsert(json!([1, "new"])).delete(json!([2])).upsert(json!([3, "new"]));
        topic.on(0).at(100).upsert(json!([1, "old"])).upsert(json!([2, "old"]));
        lake.expect(&topic, json!([[1, "new"], [3, "new"]]));
        // A new process has no keys in memory.
        lake.expect(topic.delete(json!([3])).upsert(json!([4, "old"])), json!([[1, "new"], [3, "new"], [4, "old"]]));
    });
}

#[test]
fn positions_decide_among_records_with_no_kafka_key() {
    Lake::in_any_commits("key = \"id\"", |lake| {
        lake.ingest_report("no-key-order").ok();
        assert_eq!(lake.rows(), json!([[1, "new"]]));
    });
    Lake::in_any_commits("key = \"id\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.is_keyless = true;
        topic.on(2).at(30).upsert(json!([1, "new"]));
        topic.on(0).at(10).upsert(json!([1, "old"])).at(30).upsert(json!([1, "new"])).at(10).upsert(json!([1, "old"]));
        lake.expect(&topic, json!([[1, "new"]]));
    });
}

#[test]
fn a_change_during_the_first_snapshot_is_later_than_its_rows_whatever_their_time() {
    Lake::in_any_commits("key = \"id\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.is_keyless = true;
        topic.snapshot(&[(0, json!([1, "old"]))]);
        topic.time_ms -= 60_000;
        lake.expect(topic.on(1).upsert(json!([1, "new"])), json!([[1, "new"]]));
    });
}

#[test]
fn the_latest_truncate_counts_whichever_is_read_last() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        topic.on(0).at(5).upsert(json!([1])).at(40).truncate();
        topic.on(1).at(20).truncate().at(30).upsert(json!([2])).at(50).upsert(json!([3]));
        lake.expect(&topic, json!([[3]]));
    });
}

fn in_binlog(topic: &mut Topic, file: u32, offset: i64, seconds: i64) -> &mut Topic {
    let time_ms = topic.time_ms + seconds * 1000;
    topic.source = Some(json!({"ts_ms": time_ms, "file": format!("binlog.{file:06}"), "pos": offset, "row": 0}));
    topic
}

#[test]
fn a_truncate_that_waited_for_a_transaction_removes_its_rows() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        in_binlog(topic.on(1), 2, 500, 5).upsert(json!([1]));
        in_binlog(topic.on(0), 2, 900, 0).truncate();
        in_binlog(topic.on(2), 2, 600, 600).upsert(json!([2]));
        in_binlog(topic.on(2), 3, 4, 600).upsert(json!([3]));
        lake.expect(&topic, json!([[3]]));
    });
}

#[test]
fn a_binlog_that_starts_again_loses_no_row_to_an_old_truncate() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        in_binlog(topic.on(1), 2, 500, 0).upsert(json!([1]));
        in_binlog(topic.on(0), 2, 900, 0).truncate();
        in_binlog(topic.on(1), 1, 100, 60).upsert(json!([2]));
        in_binlog(topic.on(2), 2, 100, 70).upsert(json!([3]));
        lake.expect(&topic, json!([[2], [3]]));
    });
}

#[test]
fn a_truncate_of_one_shard_removes_no_row_of_another() {
    let shard = |topic: &mut Topic, name: &str| topic.source_extras = json!({"schema": "public", "table": name});
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        shard(&mut topic, "orders_1");
        topic.upsert(json!([1]));
        shard(&mut topic, "orders_2");
        topic.upsert(json!([2])).truncate();
        lake.expect_with_letters(&topic, json!([[1], [2]]), &[2]);
    });

    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64");
    shard(&mut topic, "orders_1");
    lake.expect(topic.upsert(json!([1])).at(500).truncate(), json!([]));
    shard(&mut topic, "orders_2");
    lake.expect(topic.on(1).at(200).upsert(json!([2])), json!([[2]]));
}

#[test]
fn a_row_that_is_made_anew_starts_its_ordering_values_again() {
    Lake::in_any_commits(ORDERED, |lake| {
        let mut topic = versions();
        topic.event("c", json!([1, 5, "old"])).delete(json!([1, 5, "old"])).event("c", json!([1, 1, "new"]));
        topic.event("c", json!([2, 5, "old"])).delete(json!([2, 0, ""])).event("c", json!([2, 1, "new"]));
        lake.expect(topic.upsert(json!([2, 2, "newer"])), json!([[1, 1, "new"], [2, 2, "newer"]]));
    });
}

#[test]
fn a_flattened_record_is_ordered_by_the_position_that_was_added_to_it() {
    let schema = json!({"type": "struct", "fields": [field("id", "int64"), field("__source_lsn", "int64")]});
    Lake::in_any_commits("key = \"id\"", |lake| {
        let mut topic = Topic::new("");
        for (partition, lsn) in [(1, 20), (0, 10)] {
            let value = json!({"schema": schema, "payload": {"id": 1, "__source_lsn": lsn}}).to_string();
            topic.on(partition).raw(None, Some(value.as_bytes()));
        }
        lake.expect(&topic, json!([[1, 20]]));
    });
}

/// A flattened record with no position, which its producer sent at this time. A null row is a tombstone.
fn send_flat(topic: &mut Topic, partition: i32, sent_ms: i64, id: i64, v: Option<&str>) {
    let value =
        v.map(|v| json!({"schema": {"type": "struct", "fields": topic.columns}, "payload": {"id": id, "v": v}}));
    let key = topic.key(&json!([id]));
    topic.on(partition).raw(Some(&key), value.map(|value| value.to_string()).as_deref().map(str::as_bytes));
    topic.records.last_mut().unwrap()["ts"] = (1_790_000_000_000 + sent_ms).into();
}

#[test]
fn timestamps_order_records_that_have_no_position_across_partitions() {
    let mut topic = Topic::new("id:int64 v:string");
    send_flat(&mut topic, 1, 50, 1, Some("new"));
    send_flat(&mut topic, 1, 60, 3, None);
    send_flat(&mut topic, 0, 10, 1, Some("old"));
    send_flat(&mut topic, 0, 20, 3, Some("deleted"));
    // Within a partition the offsets decide, whatever the producer's clock does.
    send_flat(&mut topic, 0, 40, 2, Some("old"));
    send_flat(&mut topic, 0, 30, 2, Some("new"));
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([[1, "new"], [2, "new"]])));
}

#[test]
fn tombstones_before_a_tables_first_row_still_delete_the_older_rows_of_other_partitions() {
    let mut topic = Topic::new("id:int64 v:string");
    for id in 1..=4 {
        send_flat(&mut topic, 1, 50, id, None);
    }
    Lake::new("").ingest(&topic).ok();
    send_flat(&mut topic, 0, 10, 1, Some("deleted"));
    send_flat(&mut topic, 0, 60, 2, Some("made again"));
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([[2, "made again"]])));
}

#[test]
fn two_changes_that_nothing_orders_make_a_dead_letter() {
    let mut topic = Topic::new("id:int64 v:string");
    send_flat(&mut topic, 0, 10, 1, Some("a"));
    send_flat(&mut topic, 0, 10, 2, Some("same"));
    send_flat(&mut topic, 1, 10, 2, Some("same"));
    send_flat(&mut topic, 1, 10, 1, Some("b"));
    Lake::in_any_commits("", |lake| lake.expect_with_letters(&topic, json!([[1, "a"], [2, "same"]]), &[1]));
}

#[test]
fn of_several_ordering_fields_the_first_that_differs_decides() {
    Lake::in_any_commits("ordering_field = [\"day\", \"step\"]", |lake| {
        let mut topic = Topic::new("id:int64 day:int64 step:int64");
        for id in 1..=6 {
            topic.upsert(json!([id, 5, 5]));
        }
        topic.event("u", json!([1, 5, 4])).event("u", json!([2, 4, 9])).event("u", json!([3, 6, 0]));
        // Only a delete whose values may all be made up wins regardless, and is remembered with those of its row.
        topic.event("d", json!([4, 5, 0])).event("d", json!([5, 0, 0])).event("u", json!([5, 5, 4]));
        topic.event("u", json!([6, 9, null]));
        lake.expect_with_letters(&topic, json!([[1, 5, 5], [2, 5, 5], [3, 6, 0], [4, 5, 5], [6, 5, 5]]), &[12]);
    });
}
