//! Schema changes, and messages that have no schema.

use serde_json::{Value, json};

use crate::support::{Lake, Topic, decimal};

#[test]
fn a_column_is_added_between_two_queued_rows() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        lake.expect(topic.upsert(json!([1])), json!([[1]]));
        topic.upsert(json!([2])).alter("id:int64 note:string").upsert(json!([3, "set at once"]));
        lake.expect(&topic, json!([[1, null], [2, null], [3, "set at once"]]));
    });
}

#[test]
fn a_dropped_column_stays_and_is_null_in_new_rows() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 old:string v:int32");
        topic.upsert(json!([1, "x", 1])).upsert(json!([2, "y", 1])).alter("id:int64 v:int32").upsert(json!([2, 2]));
        lake.expect(&topic, json!([[1, "x", 1], [2, null, 2]]));
    });
}

#[test]
fn a_new_decimal_scale_is_exact_and_no_change_to_a_pull() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 price:decimal(10,2)");
        lake.expect(topic.upsert(json!([1, decimal(-1234)])), json!([[1, "-12.34"]]));
        topic
            .alter("id:int64 price:decimal(20,4)")
            .upsert(json!([2, decimal(56789)]))
            .alter("id:int64 price:decimal(10,2)")
            .at(1)
            .upsert(json!([3, decimal(5)]));
        lake.expect(&topic, json!([[1, "-12.3400"], [2, "5.6789"], [3, "0.0500"]]));
        let first = &lake.commits()[0];
        assert_eq!(lake.select(&format!("pull TABLE --since {first}"), "id"), json!([[2], [3]]));
        assert_eq!(lake.select(&format!("read TABLE --as-of {first}"), ""), json!([[1, "-12.34"]]));
    });
}

#[test]
fn a_widened_key_still_finds_its_row_and_old_shapes_may_follow() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int32 v:float");
        topic
            .upsert(json!([1, 0.5]))
            .upsert(json!([2, 0.5]))
            .alter("id:int64 v:double")
            .upsert(json!([1, 0.1]))
            .upsert(json!([1i64 << 40, 1.5]));
        topic.alter("id:int32 v:float").at(1).delete(json!([2]));
        lake.expect(&topic, json!([[1, 0.1], [1i64 << 40, 1.5]]));
    });
}

#[test]
fn a_lossy_change_stops_the_table_at_its_record_and_names_the_column() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 paid:string");
        topic.upsert(json!([1, "yes"])).alter("id:int64 paid:boolean").upsert(json!([2, true]));
        lake.ingest(&topic).fails(1, &["table t stopped", "`paid`", "offset 1"]);
        assert_eq!((lake.rows(), lake.offsets()), (json!([[1, "yes"]]), vec![1]));
    });
}

fn bare(records: &[(Value, Value)]) -> Topic {
    let mut topic = Topic::new("");
    for (key, value) in records {
        let text = |part: &Value| (!part.is_null()).then(|| part.to_string());
        topic.raw(text(key).as_deref().map(str::as_bytes), text(value).as_deref().map(str::as_bytes));
    }
    topic
}

#[test]
fn envelopes_without_schemas_are_typed_by_columns() {
    let after = json!({"id": "a", "total": "BAg=", "at": 1_700_000_000_123_456i64});
    let topic = bare(&[
        (json!({"id": "a"}), json!({"before": null, "after": after, "op": "c"})),
        (json!({"id": "b"}), json!({"op": "c", "after": {"at": "2024-01-02T03:04:05Z", "total": 1.5, "id": "b"}})),
        (json!({"id": "c"}), json!({"op": "c", "after": {"id": "c"}})),
        (json!({"id": "c"}), json!({"op": "d", "before": {"id": "c"}, "after": null})),
    ]);
    let rows = json!([["a", "10.32", "2023-11-14T22:13:20.123456"], ["b", "1.50", "2024-01-02T03:04:05.000000"]]);
    Lake::in_any_commits("columns = \"id string, total decimal(10,2), at timestamp\"", |lake| {
        lake.expect(&topic, rows.clone())
    });
}

#[test]
fn plain_rows_are_upserts_and_a_null_deletes() {
    let topic = bare(&[
        (json!(1), json!({"id": 1, "v": "a"})),
        (json!(2), json!({"id": 2, "v": "b"})),
        (json!(1), json!(null)),
        (json!(2), json!({"id": 2, "v": "c"})),
    ]);
    Lake::in_any_commits("columns = \"id bigint, v string\"\nkey = \"id\"\nformat = \"rows\"", |lake| {
        lake.expect(&topic, json!([[2, "c"]]))
    });
}

#[test]
fn json_without_a_schema_or_columns_is_not_guessed_at() {
    let lake = Lake::new("on_bad_record = \"stop\"");
    lake.ingest(&bare(&[(json!({"id": 1}), json!({"after": {"id": 1}, "op": "c"}))]))
        .fails(1, &["no schema", "`columns`"]);
}

#[test]
fn a_plain_table_with_columns_named_like_an_envelope_is_no_envelope() {
    let mut topic = Topic::new("id:int64 op:string before:string after:string");
    let row = json!({"id": 1, "op": "d", "before": "x", "after": "y"});
    let value = json!({"schema": {"type": "struct", "fields": topic.columns}, "payload": row}).to_string();
    Lake::new("").expect(topic.raw(Some(&topic.key(&json!([1]))), Some(value.as_bytes())), json!([[1, "d", "x", "y"]]));
    let declared = Lake::new("columns = \"id bigint, op string, before string, after string\"");
    declared.expect(&bare(&[(json!({"id": 1}), row)]), json!([[1, "d", "x", "y"]]));
}
