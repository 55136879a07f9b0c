//! Debezium's types in each precision mode, and the envelopes of sources that have no recording, from their documented shapes.

use serde_json::{Value, json};

use crate::support::{Lake, Topic, decimal, field};

/// Stores one row with a column for each case, which is a field, the value sent, and the value read.
#[track_caller]
fn check(cases: &[(Value, Value, Value)]) {
    let mut topic = Topic::new("id:int64");
    let (mut sent, mut read) = (vec![json!(1)], vec![json!(1)]);
    for (number, (column, value, expected)) in cases.iter().cloned().enumerate() {
        topic.columns.push(column);
        topic.columns[number + 1]["field"] = json!(format!("c{number}"));
        sent.push(value);
        read.push(expected);
    }
    // The first goes to a base file, and the second to a log.
    Lake::new("commit_records = 1").expect(topic.upsert(sent.clone().into()).upsert(sent.into()), json!([read]));
}

fn of(kind: &str) -> Value {
    field("", kind)
}

fn connect(plain: &str, name: &str) -> Value {
    json!({"type": plain, "name": format!("org.apache.kafka.connect.data.{name}")})
}

fn record(name: &str, fields: &str) -> Value {
    json!({"type": "struct", "name": format!("io.debezium.{name}"), "fields": Topic::new(fields).columns})
}

#[test]
fn dates_and_times_in_every_precision_mode() {
    let parts = "year:int32 month:int8 day:int8 hour:int8 minute:int8 second:int8 nanos:int32 offsetSeconds:int32 specialValue:string";
    let moment = json!({"year": 2024, "month": 2, "day": 29, "hour": 1, "minute": 2, "second": 3, "nanos": 4000, "offsetSeconds": 3600});
    check(&[
        (of("int32/time.Date"), json!(-1), json!("1969-12-31")),
        (connect("int32", "Date"), json!(19782), json!("2024-02-29")),
        (of("string/time.IsoDate"), json!("2017-09-15Z"), json!("2017-09-15")),
        (of("int32/time.Time"), json!(1001), json!("00:00:01.001000")),
        (connect("int32", "Time"), json!(1001), json!("00:00:01.001000")),
        (of("int64/time.MicroTime"), json!(86_400_000_000i64), json!("24:00:00.000000")),
        (of("int64/time.NanoTime"), json!(1_000_000_001), json!(1_000_000_001)),
        (of("string/time.IsoTime"), json!("04:05:11.789Z"), json!("04:05:11.789000")),
        (of("string/time.ZonedTime"), json!("11:51:30.123789Z"), json!("11:51:30.123789")),
        (of("int64/time.Timestamp"), json!(-1), json!("1969-12-31T23:59:59.999000")),
        (connect("int64", "Timestamp"), json!(1), json!("1970-01-01T00:00:00.001000")),
        (of("int64/time.MicroTimestamp"), json!(1), json!("1970-01-01T00:00:00.000001")),
        (of("int64/time.NanoTimestamp"), json!(1_700_000_000_123_456_789i64), json!(1_700_000_000_123_456_789i64)),
        (of("string/time.IsoTimestamp"), json!("2019-07-09T02:28:57.123456Z"), json!("2019-07-09T02:28:57.123456")),
        (of("string/time.ZonedTimestamp"), json!("2024-01-01T00:30:00.5+01:00"), json!("2023-12-31T23:30:00.500000Z")),
        (record("time.StructuredZonedTimestamp", parts), moment, json!("2024-02-29T00:02:03.000004Z")),
        (record("time.StructuredDate", parts), json!({"year": 1, "month": 1, "day": 1}), json!("0001-01-01")),
        (of("int64/time.MicroDuration"), json!(5), json!(5)),
        (of("int64/time.NanoDuration"), json!(i64::MAX), json!(i64::MAX)),
        (of("string/time.Interval"), json!("P1Y2M3DT4H5M6.78S"), json!("P1Y2M3DT4H5M6.78S")),
        (of("int32/time.Year"), json!(2155), json!(2155)),
    ]);
}

#[test]
fn infinities() {
    check(&[
        (of("int32/time.Date"), json!(2_146_033_979), json!("infinity")),
        (of("int32/time.Date"), json!(-2_147_472_691), json!("-infinity")),
        (of("int64/time.MicroTimestamp"), json!(i64::MAX), json!("infinity")),
        (of("int64/time.Timestamp"), json!(-9_223_372_036_832_400_000i64), json!("-infinity")),
        (of("string/time.ZonedTimestamp"), json!("-infinity"), json!("-infinity")),
        (of("double"), json!("NaN"), json!("NaN")),
        (of("float"), json!("-Infinity"), json!("-Infinity")),
    ]);
}

#[test]
fn numbers_pass_through_no_float() {
    let nines = 10i128.pow(38) - 1;
    let bits =
        |length: &str| json!({"type": "bytes", "name": "io.debezium.data.Bits", "parameters": {"length": length}});
    check(&[
        (of("int64"), json!(i64::MIN), json!(i64::MIN)),
        (of("int64"), json!((1i64 << 53) + 1), json!((1i64 << 53) + 1)),
        (of("decimal(38,0)"), decimal(nines), json!(nines.to_string())),
        (of("decimal(10,2)"), json!(12345678.91), json!("12345678.91")),
        (of("decimal(5,-2)"), decimal(123), json!("12300")),
        (of("decimal(65,30)"), decimal(-15), json!("-0.000000000000000000000000000015")),
        (
            record("data.VariableScaleDecimal", "scale:int32 value:bytes"),
            json!({"scale": 3, "value": decimal(1500)}),
            json!("1.500"),
        ),
        (bits("12"), json!("AQI="), json!(513)),
        (bits("64"), json!("//////////8="), json!(u64::MAX.to_string())),
    ]);
}

#[test]
fn text_and_nested_values() {
    let point = json!({"x": 1.5, "y": -2.0, "wkb": "AQI=", "srid": null});
    let sparse = json!({"type": "map", "keys": {"type": "int16"}, "values": {"type": "double"}});
    check(&[
        (of("string/data.Json"), json!("{\"a\": [1, \"\\\"\"]}"), json!("{\"a\": [1, \"\\\"\"]}")),
        (of("string"), json!("\0\n😀 007"), json!("\0\n😀 007")),
        (of("bytes"), json!("AP8="), json!("AP8=")),
        (record("data.geometry.Point", "x:double y:double wkb:bytes srid:int32"), point.clone(), point),
        (json!({"type": "array", "items": of("int32/time.Date")}), json!([0, null]), json!(["1970-01-01", null])),
        (
            json!({"type": "array", "items": {"type": "float"}, "name": "io.debezium.data.FloatVector"}),
            json!([0.1]),
            json!([0.1]),
        ),
        (
            json!({"type": "map", "keys": {"type": "string"}, "values": {"type": "string"}}),
            json!({"a": "b", "c": null}),
            json!({"a": "b", "c": null}),
        ),
        (sparse, json!([[3, 0.5]]), json!([{"key": 3, "value": 0.5}])),
    ]);
}

#[test]
fn a_timestamp_finer_than_a_microsecond_is_stored_whole() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 at:string/time.ZonedTimestamp");
        topic.upsert(json!([1, "2024-01-01T00:00:00.1234560Z"])).upsert(json!([2, null]));
        lake.expect(&topic, json!([[1, "2024-01-01T00:00:00.123456Z"], [2, null]]));
        topic
            .upsert(json!([3, "2024-01-01T02:00:00.1234567+02:00"]))
            .upsert(json!([4, "1969-12-31T23:59:59.999999999Z"]));
        lake.ingest(&topic).ok();
        topic.upsert(json!([5, "2024-01-01T00:00:00Z"]));
        let rows = json!([
            [1, "2024-01-01T00:00:00.1234560Z"],
            [2, null],
            [3, "2024-01-01T00:00:00.1234567Z"],
            [4, "1969-12-31T23:59:59.999999999Z"],
            [5, "2024-01-01T00:00:00.0000000Z"]
        ]);
        lake.expect(&topic, rows);
    });
}

#[test]
fn a_timestamp_of_seven_digits_orders_rows() {
    let mut topic = Topic::new("id:int64 at:string/time.ZonedTimestamp");
    topic.upsert(json!([1, "2024-01-01T00:00:00.123456Z"])).upsert(json!([2, "2024-01-01T00:00:00Z"]));
    topic.delete(json!([2, "2024-01-01T00:00:05Z"]));
    topic.upsert(json!([1, "2023-12-31T22:00:00.1234567-02:00"])).upsert(json!([1, "2024-01-01T00:00:00.123456Z"]));
    topic.upsert(json!([2, "2024-01-01T00:00:04.0000001Z"])).upsert(json!([3, "2024-01-01T00:00:00Z"]));
    topic.delete(json!([3, "2024-01-01T00:00:01Z"])).upsert(json!([3, "2024-01-01T00:00:01.0000001Z"]));
    let rows = json!([[1, "2024-01-01T00:00:00.1234567Z"], [3, "2024-01-01T00:00:01.0000001Z"]]);
    Lake::in_any_commits("ordering_field = \"at\"", |lake| lake.expect(&topic, rows.clone()));
}

#[test]
fn a_key_finer_than_a_microsecond_is_never_cut() {
    let mut topic = Topic::new("at:string/time.ZonedTimestamp");
    topic.upsert(json!(["2024-01-01T00:00:00.1234567Z"]));
    Lake::new("on_bad_record = \"stop\"").ingest(&topic).fails(1, &["`at`", "finer than a microsecond", "`raw`"]);
    Lake::new("raw = \"at\"").expect(&topic, json!([["2024-01-01T00:00:00.1234567Z"]]));
}

fn plain_numeric(name: &str) -> Value {
    let mut column = record("data.VariableScaleDecimal", "scale:int32 value:bytes");
    column["field"] = json!(name);
    column
}

fn scaled(unscaled: i128, scale: i32) -> Value {
    json!({"scale": scale, "value": decimal(unscaled)})
}

fn amounts() -> Topic {
    let mut topic = Topic::new("id:int64");
    topic.columns.push(plain_numeric("v"));
    topic
}

#[test]
fn a_plain_numeric_is_a_decimal_that_widens_until_none_will_do() {
    Lake::in_any_commits("", |lake| {
        let mut topic = amounts();
        topic.upsert(json!([0, null])).upsert(json!([1, scaled(9999, 2)])).upsert(json!([2, scaled(89999, 2)]));
        lake.expect(&topic, json!([[0, null], [1, "99.99"], [2, "899.99"]]));
        assert_eq!(lake.sql("SELECT max(v) AS v FROM t").ok(), "{\"v\":\"899.99\"}\n");

        topic.delete(json!([0])).upsert(json!([3, scaled(-5, 3)])).upsert(json!([4, scaled(12, -33)]));
        let large = format!("12{}.000", "0".repeat(33));
        lake.expect(&topic, json!([[1, "99.990"], [2, "899.990"], [3, "-0.005"], [4, large]]));

        topic.upsert(json!([5, scaled(1, 4)])).upsert(json!([6, scaled(7, 0)]));
        lake.ingest(&topic).ok();
        let as_text = lake.sql("SELECT rtrim(rtrim(v, '0'), '.') AS v FROM t WHERE id IN (1, 5, 6) ORDER BY id").ok();
        assert_eq!(as_text, "{\"v\":\"99.99\"}\n{\"v\":\"0.0001\"}\n{\"v\":\"7\"}\n");
    });
}

#[test]
fn a_plain_numeric_that_a_table_holds_as_text_goes_on_as_text() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        lake.expect(topic.upsert(json!([1, "1.5"])), json!([[1, "1.5"]]));
        topic.columns = amounts().columns;
        topic.upsert(json!([2, scaled(250, 2)])).upsert(json!([3, scaled(7, 0)]));
        lake.expect(&topic, json!([[1, "1.5"], [2, "2.50"], [3, "7"]]));
    });
}

#[test]
fn plain_numerics_in_a_key_a_list_and_a_sum() {
    let mut topic = Topic::new("");
    let list = json!({"field": "list", "type": "array", "items": plain_numeric("")});
    topic.columns = vec![plain_numeric("id"), list, plain_numeric("total")];
    topic.upsert(json!([scaled(1, 0), [], scaled(9, 0)])).upsert(json!([scaled(15, 1), [scaled(1, 0)], null]));
    topic.upsert(json!([scaled(1, 0), [scaled(25, 1), null, scaled(10, 0)], scaled(125, 2)]));
    let rows = json!([["1", ["2.5", null, "10.0"], "10.25"], ["1.5", ["1.0"], null]]);
    Lake::in_any_commits("rollup = { total = \"sum\" }", |lake| lake.expect(&topic, rows.clone()));
}

#[test]
fn each_source_gives_its_position() {
    let sources = [
        (json!({"ts_ms": 5, "file": "binlog.000012", "pos": 34, "row": 1}), "000012:34:1@5"),
        (
            json!({"ts_ms": 5, "change_lsn": "00000027:00000758:0003", "commit_lsn": "00000027:00000758:0005", "event_serial_no": 2}),
            "00000027:00000758:0005:00000027:00000758:0003:2@5",
        ),
        (json!({"ts_ms": 5, "scn": "2122185", "commit_scn": "2122186", "txSeq": 3}), "2122186:2122185:3@5"),
    ];
    for (source, position) in sources {
        let (lake, mut topic) = (Lake::new(""), Topic::new("ID:int64 NAME:string"));
        topic.source = Some(source);
        lake.expect(topic.upsert(json!([1, "a"])).upsert(json!([2, "b"])).delete(json!([2])), json!([[1, "a"]]));
        assert_eq!(lake.select("locate TABLE 1", "position"), json!([[position]]));
    }
}

#[test]
fn a_mongodb_document_is_one_column_of_text() {
    let mut topic = Topic::new("id:string");
    let schema = json!({"type": "struct", "fields": [field("before", "string/data.Json"), field("after", "string/data.Json"), {"field": "source", "type": "struct", "fields": []}, field("op", "string")]});
    for (id, op, after) in [
        ("1", "c", json!("{\"_id\": 1}")),
        ("2", "c", json!("{}")),
        ("1", "u", json!("{\"_id\": 1, \"a\": 2}")),
        ("2", "d", json!(null)),
    ] {
        let value = json!({"schema": schema, "payload": {"before": null, "after": after, "op": op}});
        topic.raw(Some(&topic.key(&json!([id]))), Some(value.to_string().as_bytes()));
    }
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([["{\"_id\": 1, \"a\": 2}", "1"]])));
}

#[test]
fn a_number_that_is_stored_as_text_cannot_order_rows() {
    let lake = Lake::new("ordering_field = \"n\"\non_bad_record = \"stop\"");
    lake.ingest(Topic::new("id:int64 n:decimal(65,0)").upsert(json!([1, decimal(9)])))
        .fails(1, &["`ordering_field`", "as text"]);
}
