//! Messages in forms other than Debezium's default: other converters, no schemas, and records that are no rows.

mod keys;

use serde_json::{Value, json};

use crate::support::{Lake, PLACEHOLDER, Topic, decimal, field, fixture};

/// One of the inputs in `tests/reports`.
fn report(name: &str) -> Topic {
    let lines = std::fs::read_to_string(fixture(&format!("reports/{name}.jsonl"))).unwrap();
    Topic { records: lines.lines().map(|line| line.parse().unwrap()).collect(), ..Topic::new("") }
}

fn send(topic: &mut Topic, key: Value, value: Value) {
    topic.raw(Some(key.to_string().as_bytes()), Some(value.to_string().as_bytes()));
}

#[track_caller]
fn expect(settings: &str, topic: &Topic, rows: Value) {
    Lake::in_any_commits(settings, |lake| lake.expect(topic, rows.clone()));
}

#[track_caller]
fn assert_refused(settings: &str, topic: &Topic, words: &[&str]) {
    Lake::new(&format!("on_bad_record = \"stop\"\n{settings}")).ingest(topic).fails(1, words);
}

#[test]
fn ddl_and_watermarks_among_the_rows_are_passed_over() {
    expect("", &report("ddl-in-topic"), json!([[1, "a"], [2, "b"]]));

    let source = json!({"connector": "TiCDC", "name": "default"});
    let mut topic = Topic::new("");
    send(&mut topic, json!({"databaseName": "d"}), json!({"source": source, "databaseName": "d", "ddl": "CREATE"}));
    send(&mut topic, json!({}), json!({"source": source, "op": "m", "ts_ms": 1}));
    send(&mut topic, json!({"id": 1}), json!({"source": source, "op": "c", "after": {"id": 1}}));
    send(&mut topic, json!({"serverName": "p"}), json!({"ts_ms": 1}));
    send(&mut topic, json!({"id": "7"}), json!({"status": "END", "id": "7", "event_count": 0, "data_collections": []}));
    for selector in ["topic = \"t\"", "topic = \"t\"\nformat = \"debezium\"", "topic_pattern = \".*\""] {
        let lake = Lake::new("");
        lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\n{selector}\ncolumns = \"id int\""));
        lake.expect(&topic, json!([[1]]));
    }
}

#[test]
fn a_flattened_table_is_no_side_topic_whatever_its_columns_are_called() {
    for names in [["op", "source", "message"], ["source", "ddl", "v"], ["status", "event_count", "data_collections"]] {
        let mut topic = Topic::new(&format!("id:int64 {}:string {}:string {}:string", names[0], names[1], names[2]));
        let row = json!({"id": 1, names[0]: "m", names[1]: "{}", names[2]: "{}"});
        let value = json!({"schema": {"type": "struct", "fields": topic.columns}, "payload": row});
        topic.raw(Some(&topic.key(&json!([1]))), Some(value.to_string().as_bytes()));
        let lake = Lake::new("");
        lake.write("varved.toml", "warehouse = \"lake\"\n[[table]]\ntopic_pattern = \".*\"");
        lake.expect(&topic, json!([[1, "m", "{}", "{}"]]));
    }
}

#[test]
fn a_placeholder_is_known_in_every_array_of_numbers() {
    expect("", &report("toast-doubles"), json!([[1, 1, [1.5, 2.5]]]));
    type Spell = fn(u8) -> Value;
    let cases: [(&str, Spell, Value); 3] = [
        ("float", |byte| json!(byte), json!([1.0])),
        ("decimal(10,2)", |byte| decimal(i128::from(byte) * 100), json!(["1.00"])),
        ("string", |byte| json!(byte.to_string()), json!(["1"])),
    ];
    for (item, spell, stored) in cases {
        let mut topic = Topic::new("id:int64");
        topic.columns.push(json!({"field": "v", "type": "array", "items": field("", item)}));
        topic.upsert(json!([1, [spell(1)]])).upsert(json!([1, PLACEHOLDER.bytes().map(spell).collect::<Value>()]));
        Lake::new("").expect(&topic, json!([[1, stored]]));
    }
}

#[test]
fn a_placeholder_that_is_no_utf8_is_known_in_text() {
    let mut topic = Topic::new("id:int64 text:string data:bytes");
    topic.upsert(json!([1, "long", "AQI="])).upsert(json!([1, "\u{fffd}", "/w=="]));
    topic.upsert(json!([2, "a\u{fffd}", "77+9"]));
    expect("unavailable_value = \"hex:ff\"", &topic, json!([[1, "long", "AQI="], [2, "a\u{fffd}", "77+9"]]));
}

#[test]
fn a_plain_numeric_without_a_schema_fills_any_number_exactly() {
    let topic = report("numeric-no-schemas");
    expect("columns = \"id int, v decimal(20,4)\"", &topic, json!([[1, "1.5000"], [2, "200.0000"]]));
    Lake::new("columns = \"id int, v double\"").expect(&topic, json!([[1, 1.5], [2, 200.0]]));
    let lake = Lake::new("columns = \"id int, v bigint\"");
    lake.ingest(&topic).ok();
    assert_eq!(lake.rows(), json!([[2, 200]]));
    assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[0]]));
}

#[test]
fn a_timestamp_of_seven_digits_needs_no_schema() {
    let mut topic = Topic::new("");
    send(&mut topic, json!({"id": 1}), json!({"id": 1, "at": "2024-01-01T01:00:00.1234567+01:00"}));
    expect("columns = \"id int, at timestamptz\"", &topic, json!([[1, "2024-01-01T00:00:00.1234567Z"]]));
}

#[test]
fn a_flattened_delete_needs_no_schema_and_no_column_for_its_op() {
    let mut topic = Topic::new("");
    for (id, op) in [(1, "c"), (2, "c"), (1, "d")] {
        send(&mut topic, json!({"id": id}), json!({"id": id, "__op": op}));
    }
    expect("columns = \"id int\"", &topic, json!([[2]]));
}

#[test]
fn mongodb_without_schemas_has_its_document_and_a_table_may_have_such_a_column() {
    const COLUMNS: &str = "columns = \"id string, document string\"";
    expect(COLUMNS, &report("mongo-no-schemas"), json!([["{\"_id\": 1, \"n\": 1}", "1"]]));
    let mut topic = Topic::new("");
    send(&mut topic, json!({"id": "a"}), json!({"before": null, "after": {"id": "a", "document": "b"}, "op": "c"}));
    Lake::new(COLUMNS).expect(&topic, json!([["a", "b"]]));
}

#[test]
fn half_a_surrogate_pair_is_replaced_but_never_in_a_key() {
    expect("", &report("half-an-emoji"), json!([[1, "ab\u{fffd}"]]));
    let lake = Lake::new("columns = \"id string, v string\"");
    let mut topic = Topic::new("");
    topic.raw(Some(br#"{"id":"a"}"#), Some(br#"{"id":"a","v":"\ude00\ud83d\ud83d\ude00\ud83d\u0041"}"#));
    topic.raw(Some(br#"{"id":"\ud83d"}"#), Some(br#"{"id":"\ud83d","v":"b"}"#));
    lake.ingest(&topic).ok();
    assert_eq!(lake.rows(), json!([["a", "\u{fffd}\u{fffd}😀\u{fffd}A"]]));
    assert!(lake.select("dead-letters list TABLE", "reason").to_string().contains("column `id`: it holds half"));
}

#[test]
fn cloud_events_are_read_with_or_without_schemas() {
    expect("", &report("cloudevents"), json!([[1, "a"]]));
    let event = |data: Value| json!({"specversion": "1.0", "iodebeziumop": "c", "iodebeziumlsn": "7", "iodebeziumtsms": "5", "data": data});
    let mut topic = Topic::new("");
    send(&mut topic, json!({"id": 1}), event(json!({"before": null, "after": {"id": 1}})));
    let lake = Lake::new("columns = \"id int\"");
    lake.expect(&topic, json!([[1]]));
    assert_eq!(lake.select("locate TABLE 1", "position"), json!([["7@5"]]));

    let mut in_avro = Topic::new("");
    send(&mut in_avro, json!({"id": 1}), event(json!("AAAAAAEC")));
    assert_refused("", &in_avro, &["CloudEvent", "`data.serializer.type`"]);
}

#[test]
fn columns_stops_the_table_at_the_first_value_with_a_schema() {
    Lake::in_any_commits("columns = \"id bigint, v string\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        send(&mut topic, json!({"id": 1}), json!({"before": null, "after": {"id": 1, "v": "a"}, "op": "c"}));
        lake.ingest(topic.upsert(json!([2, "b"]))).fails(1, &["`columns`", "offset 1"]);
        lake.configure("");
        lake.expect(&topic, json!([[1, "a"], [2, "b"]]));
    });
}

/// A topic with one row, whose `v` has this many levels of struct, and that value.
fn nested(levels: usize) -> (Topic, Value) {
    let wrap = |inner| json!({"field": "v", "type": "struct", "fields": [inner]});
    let value = (0..levels).fold(json!(1), |inner, _| json!({"v": inner}));
    let mut topic = Topic::new("id:int64");
    topic.columns.push((0..levels).fold(field("v", "int32"), |inner, _| wrap(inner)));
    topic.upsert(json!([1, value])).upsert(json!([1, value]));
    (topic, value)
}

#[test]
fn a_column_may_nest_as_deeply_as_the_limit_says() {
    let (topic, value) = nested(30);
    Lake::new("commit_records = 1").expect(&topic, json!([[1, value]]));
    assert_refused("", &nested(31).0, &["`v`", "limit of 30 levels"]);
    assert_refused("", &nested(100).0, &["nests deeper", "30"]);
    Lake::new("exclude = [\"v\"]").expect(&nested(40).0, json!([[1]]));
}

fn wide(columns: usize) -> Topic {
    let mut topic = Topic::new(&(0..columns).map(|at| format!("c{at}:int32 ")).collect::<String>());
    topic.upsert((0..columns).collect());
    topic
}

#[test]
fn a_record_may_be_as_wide_as_the_limit_says() {
    let lake = Lake::new("");
    lake.ingest(&wide(2000)).ok();
    assert_eq!(lake.select("read TABLE", "c0 c1999"), json!([[0, 1999]]));
    assert_refused("", &wide(20_000), &["limit of 5000"]);
}

#[test]
fn the_fields_of_a_wide_record_may_come_in_any_order() {
    let columns: Vec<String> = (0..200).map(|at| format!("c{at} int")).collect();
    let mut topic = Topic::new("");
    send(&mut topic, json!({"c0": 0}), (0..200).rev().map(|at| (format!("c{at}"), at)).collect());
    Lake::new(&format!("columns = \"{}\"", columns.join(","))).expect(&topic, json!([(0..200).collect::<Value>()]));
}
