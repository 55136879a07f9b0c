//! The fields of MongoDB's documents as typed columns: declared, or flattened by the connector.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{Lake, Topic, fixture};

/// Adds an insert with no schema.
fn insert(topic: &mut Topic, id: i64, fields: &str) {
    let value = json!({"before": null, "after": format!("{{\"_id\": {id},{fields}}}"), "source": {"connector": "mongodb"}, "op": "c"});
    topic.raw(Some(json!({"id": id.to_string()}).to_string().as_bytes()), Some(value.to_string().as_bytes()));
}

fn with_columns(columns: &str) -> Lake {
    Lake::new(&format!("columns = \"{columns}\""))
}

/// What each value becomes in a column of some type, or the reason of its dead letter.
fn stored(of: &str, values: &[&str]) -> Vec<Value> {
    let (lake, mut topic) = (with_columns(&format!("v {of}")), Topic::new(""));
    insert(&mut topic, 99, "\"other\": 1");
    (0..).zip(values).for_each(|(id, value)| insert(&mut topic, id, &format!("\"v\": {value}")));
    lake.ingest(&topic).ok();
    let (rows, letters) = (lake.json("read TABLE"), lake.json("dead-letters list TABLE"));
    let outcome = |id: usize| match rows.iter().find(|row| row["id"] == id.to_string().as_str()) {
        Some(row) => row["v"].clone(),
        None => letters.iter().find(|letter| letter["offset"] == id + 1).unwrap()["reason"].clone(),
    };
    (0..values.len()).map(outcome).collect()
}

#[test]
fn a_recorded_collection_has_its_fields_beside_its_documents() {
    let columns = "name string, age int, visits bigint, price decimal(12,2), score double, vip boolean, at timestamptz, \
                   tags array<string>, address struct<city: string>, referrer string, avatar bytes";
    let mut lake = Lake::new("");
    lake.write(
        "varved.toml",
        format!("warehouse = \"lake\"\n[[table]]\ntopic_pattern = \".*customers\"\ncolumns = \"{columns}\""),
    );
    lake.run(&format!("ingest --config varved.toml {}", fixture("streams/mongo-shop/records.jsonl.gz").display())).ok();
    lake.table = "mongoshop_mongoshop_customers".into();
    assert_eq!(lake.json("dead-letters list TABLE"), Vec::<Value>::new());
    let rows = lake.json("read TABLE");
    let expected =
        std::fs::read_to_string(fixture("streams/mongo-shop/expected/mongoshop.mongoshop.customers.jsonl")).unwrap();
    assert_eq!(rows.len(), expected.lines().count());
    for row in rows {
        let document: Value = serde_json::from_str(row["document"].as_str().unwrap()).unwrap();
        for name in ["name", "age", "vip", "tags", "score"] {
            assert_eq!(row[name], document[name], "{row}");
        }
        assert_eq!(
            row["visits"].as_i64(),
            document["visits"]["$numberLong"].as_str().map(|text| text.parse().unwrap())
        );
        assert_eq!(row["price"], document["price"]["$numberDecimal"]);
        assert_eq!(row["address"]["city"], document["address"]["city"]);
        assert_eq!((&row["referrer"], &row["avatar"]), (&document["referrer"]["$oid"], &document["avatar"]["$binary"]));
        let at = row["at"].as_str().map(|text| text.parse::<varved::Instant>().unwrap().unix_ms());
        assert_eq!(at, document["at"]["$date"].as_i64().map(|ms| ms.max(0)));
    }
}

#[test]
fn a_value_is_stored_exactly_or_refused() {
    let long = r#"{"$numberLong": "9007199254740993"}"#;
    let date = r#"{"$date": -1}"#;
    let uuid = r#"{"$binary": "ABEiM0RVZneImaq7zN3u/w==","$type": "04"}"#;
    let not_whole = "column `v`: it is not an integer of 64 bits";
    assert_eq!(
        stored("bigint", &[long, "2.0", r#"{"$numberDecimal": "1E+3"}"#, "null", "2.5", r#""7""#, date]),
        [
            json!(9_007_199_254_740_993_i64),
            json!(2),
            json!(1000),
            Value::Null,
            not_whole.into(),
            "column `v`: it is not an integer".into(),
            "column `v`: it is a moment, which is no long".into()
        ]
    );
    assert_eq!(stored("double", &["NaN", r#"-Infinity,"w": "a \" NaN""#]), ["NaN", "-Infinity"]);
    assert_eq!(
        stored(
            "timestamptz",
            &[date, r#"{"$date": "2024-02-29T01:02:03.456Z"}"#, r#"{"$date": {"$numberLong": "0"}}"#]
        ),
        ["1969-12-31T23:59:59.999000Z", "2024-02-29T01:02:03.456000Z", "1970-01-01T00:00:00.000000Z"]
    );
    let millis = r#"{"$numberLong": "1000"}"#;
    assert_eq!(stored("timestamp", &[millis, "5"]), ["column `v`: it is a number, which is no timestamp"; 2]);
    assert_eq!(stored("timestamp(3)", &[millis]), ["1970-01-01T00:00:01.000000"]);
    assert_eq!(
        stored("date", &[r#"{"$date": 86400000}"#, date]),
        ["1970-01-02", "column `v`: it is a moment, which is no date"]
    );
    assert_eq!(
        stored("string", &[r#""\u00e9""#, "7", long, uuid, r#"{"a": [1]}"#]),
        ["é", "7", "9007199254740993", "00112233-4455-6677-8899-aabbccddeeff", r#"{"a": [1]}"#]
    );
    assert_eq!(stored("array<string>", &[r#"[["nested"]]"#]), [json!([r#"["nested"]"#])]);
    assert_eq!(stored("struct<city: string>", &[r#"{"city": ["Oslo"]}"#]), [json!({"city": r#"["Oslo"]"#})]);
    assert_eq!(
        stored("map<string,bigint>", &[r#"{"a": {"$numberLong": "1"}}"#, long]),
        [json!({"a": 1}), "column `v`: it is not a document".into()]
    );
}

#[test]
fn a_field_that_is_declared_later_is_not_silently_null_in_older_rows() {
    let (lake, mut topic) = (with_columns("a int"), Topic::new(""));
    insert(&mut topic, 1, r#""a": 1,"b": 2"#);
    lake.ingest(&topic).ok();
    lake.configure("columns = \"id string, a int, b int\"");
    insert(&mut topic, 2, r#""a": 3,"b": 4"#);
    lake.ingest(&topic).fails(1, &["new field `b`", "varved resync", "--fill-null b"]);
    lake.run("alter TABLE --fill-null b").ok();
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read TABLE", "a b"), json!([[1, null], [3, 4]]));
}

#[test]
fn a_private_field_does_not_stay_in_the_document() {
    let mut topic = Topic::new("");
    insert(&mut topic, 1, r#""name": "a","ssn": "secret""#);
    let lake = Lake::new("columns = \"id string, name string\"\nexclude = \"ssn\"");
    lake.ingest(&topic).fails(1, &["`ssn`", "`document` would hold it in the clear"]);
    lake.configure("columns = \"id string, name string\"\nexclude = \"document\"");
    lake.expect(&topic, json!([["a", "1"]]));
}

#[test]
fn a_tombstone_alone_deletes_a_document_whose_id_is_not_declared() {
    let (lake, mut topic) = (with_columns("a int"), Topic::new(""));
    insert(&mut topic, 1, r#""a": 1"#);
    insert(&mut topic, 2, r#""a": 2"#);
    lake.ingest(&topic).ok();
    topic.raw(Some(br#"{"id":"1"}"#), None);
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read TABLE", "id a"), json!([["2", 2]]));
}

/// Adds a document as `ExtractNewDocumentState` sends it, with a schema of just its own fields. Null deletes it.
fn flattened(topic: &mut Topic, id: i64, document: Value) {
    let with_schema = |payload: &Value, are_optional: bool| {
        let field = |(name, value): (&String, &Value)| json!({"field": name, "type": if value.is_number() { "int32" } else { "string" }, "optional": are_optional});
        let fields: Vec<Value> = payload.as_object().unwrap().iter().map(field).collect();
        json!({"schema": {"type": "struct", "fields": fields}, "payload": payload}).to_string().into_bytes()
    };
    let value = document.is_object().then(|| with_schema(&document, true));
    topic.raw(Some(&with_schema(&json!({"id": id}), false)), value.as_deref());
}

#[test]
fn a_field_that_one_flattened_document_lacks_stays_in_the_others() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("");
        flattened(&mut topic, 1, json!({"_id": 1, "name": "Ada", "age": 36}));
        flattened(&mut topic, 2, json!({"_id": 2, "name": "Bo"}));
        flattened(&mut topic, 3, json!({"_id": 3, "name": "Cy", "city": "Oslo"}));
        flattened(&mut topic, 4, json!({"_id": 4, "age": 7}));
        flattened(&mut topic, 4, json!({"_id": 4, "age": null, "name": "Di"}));
        lake.ingest(&topic).ok();
        assert_eq!(
            lake.select("read TABLE", "id name age city"),
            json!([[1, "Ada", 36, null], [2, "Bo", null, null], [3, "Cy", null, "Oslo"], [4, "Di", null, null]])
        );
    });
}

#[test]
fn a_flattened_documents_own_id_is_not_its_key() {
    let (lake, mut topic) = (Lake::new(""), Topic::new(""));
    for id in 1..=3 {
        flattened(&mut topic, id, json!({"_id": id, "id": "same"}));
    }
    flattened(&mut topic, 2, Value::Null);
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read TABLE", "id id_in_document"), json!([[1, "same"], [3, "same"]]));
}

#[test]
fn under_another_key_a_flattened_documents_own_id_is_excluded_by_that_name() {
    let (lake, mut topic) = (Lake::new("key = \"_id\"\nexclude = \"id\""), Topic::new(""));
    flattened(&mut topic, 1, json!({"_id": 1, "id": "secret", "age": 2}));
    lake.ingest(&topic).ok();
    assert_eq!(lake.json("read TABLE"), [json!({"_id": 1, "age": 2})]);
}

#[test]
fn a_dead_letter_keeps_no_private_id_of_a_flattened_document() {
    let (lake, mut topic) = (Lake::new("exclude = \"id_in_document\"\ntypes = { age = \"int\" }"), Topic::new(""));
    flattened(&mut topic, 1, json!({"_id": 1, "id": "secret", "age": 1}));
    flattened(&mut topic, 2, json!({"_id": 2, "id": "secret", "age": "old"}));
    lake.ingest(&topic).ok();
    let letters = lake.json("dead-letters list TABLE");
    let payload = BASE64_STANDARD.decode(letters[0]["payload_base64"].as_str().unwrap()).unwrap();
    let payload: Value = serde_json::from_slice(&payload).unwrap();
    assert_eq!(payload["payload"], json!({"_id": 2, "id": null, "age": "old"}));
}
