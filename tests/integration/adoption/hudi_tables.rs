//! Adopting the tables in `tests/hudi-tables`, which Spark wrote, and going on with them.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use super::{PROPERTIES, contents};
use crate::recordings::assert_same;
use crate::support::{Lake, Topic, field, fixture};

pub const ROW: &str = "id:int32 line:string region:string version:int64 step:int32 note:string";
const STREAMED: &str = "id:int32 note:string body:string scan:bytes day:int32/time.Date at:int64/time.MicroTimestamp \
                        zoned:string/time.ZonedTimestamp";

/// The table, and the rows that Hudi reads from it.
fn unpacked(name: &str) -> (Lake, Vec<Value>) {
    let lake = Lake::new("");
    let archive = fixture(&format!("hudi-tables/{name}.tar.gz"));
    assert!(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(lake.path("")).status().unwrap().success());
    lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\nname = \"t\"\ntopic = \"{name}\""));
    let rows = std::fs::read_to_string(lake.path("rows.jsonl")).unwrap();
    let row = |line| {
        let mut row: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        row.retain(|name, _| !["_hoodie_commit_seqno", "_hoodie_file_name"].contains(&name.as_str()));
        Value::from(row)
    };
    (lake, rows.lines().map(row).collect())
}

/// The adopted table, and a topic that goes on from its checkpoint.
pub fn adopted(name: &str, columns: &str) -> (Lake, Topic) {
    let (lake, _) = unpacked(name);
    lake.run("adopt TABLE").ok();
    let mut topic = Topic::new(columns).named(name);
    topic.skip(if columns.contains("zoned") { 11 } else { 2 });
    (lake, topic)
}

#[track_caller]
fn row_of(lake: &Lake, id: i64, fields: &str) -> Value {
    lake.select(&format!("read TABLE --meta --where id={id}"), fields)[0].clone()
}

fn properties(lake: &Lake) -> String {
    std::fs::read_to_string(lake.path(PROPERTIES)).unwrap()
}

#[test]
fn every_row_keeps_its_values_its_commit_time_and_its_folder() {
    let shut_out = [("v6", "shuts out every reader of Hudi 0.x"), ("v9", "shuts out no reader")];
    let of_6 = ["v6_overwrite", "v6_default_payload", "v6_rolled_back", "v6_buckets", "v6_millis"];
    for name in of_6.into_iter().chain(["v9_two_fields", "v9_mysql", "v9_date_string"]) {
        let (lake, rows) = unpacked(name);
        let before = contents(&lake);
        let planned = lake.run("adopt TABLE --dry-run").ok();
        assert!(
            shut_out.iter().all(|(version, words)| planned.contains(words) == name.starts_with(version)),
            "{planned}"
        );
        assert!(contents(&lake) == before);

        lake.run("adopt TABLE").ok();
        assert_same(&lake.json("read TABLE --meta"), &rows, name);
        assert!(properties(&lake).contains("hoodie.table.version=8\n"));
        assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
        lake.run("clean TABLE --retain 0s --archive-after 0s").ok();
        let is_hudis =
            |file: &&std::path::PathBuf| file.extension().is_some_and(|end| end == "parquet" || end == "deltacommit");
        let left: Vec<_> = before.keys().filter(is_hudis).filter(|file| file.exists()).collect();
        assert!(left.is_empty(), "{left:?}");
        assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
    }
}

#[test]
fn a_pending_write_of_version_6_is_refused() {
    let (lake, _) = unpacked("v6_overwrite");
    lake.write("lake/t/.hoodie/20990101000000000.deltacommit.inflight", "");
    let before = contents(&lake);
    lake.run("adopt TABLE").fails(1, &["deltacommit 20990101000000000 is pending"]);
    lake.run("adopt TABLE --hoodie-conf sasl.jaas.config=secret").fails(2, &["no use for `sasl.jaas.config`"]);
    assert!(contents(&lake) == before);
}

#[test]
fn streamers_columns_and_types_go_on() {
    let (lake, mut topic) = adopted("v6_postgres", STREAMED);
    // Hudi's own reader loses the second of these, which was set by one logged update and left alone by the next.
    assert_eq!(
        [9, 17].map(|id| row_of(&lake, id, "body")),
        [json!(["body of 9, first"]), json!(["body of 17, newer"])]
    );

    topic.columns.push(json!({"field": "tags", "type": "array", "items": {"type": "string"}}));
    topic.source_extras = json!({"name": "shop", "schema": "public", "txId": 7});
    let unavailable = "__debezium_unavailable_value";
    topic.at(500).upsert(json!([30, "new", "b", null, 1, 2, "2024-02-29T12:00:00Z", ["x", null]]));
    topic.event("u", json!([1, "changed", unavailable, null, 3, 4, null, [unavailable]])).delete(json!([2]));
    lake.ingest(&topic).ok();
    let envelope =
        "_change_operation_type db_shard_source_partition _event_origin_ts_ms _event_tx_id _event_lsn _event_xmin";
    assert_eq!(row_of(&lake, 1, envelope), json!(["u", "shop", topic.time_ms, 7, 501, null]));
    assert_eq!(row_of(&lake, 1, "body tags"), json!(["body of 1, newer", "[a, null, newer]"]));
    assert_eq!(row_of(&lake, 30, "day at zoned tags"), json!([1, 2, "2024-02-29T12:00:00Z", "[x, null]"]));
    assert_eq!(row_of(&lake, 2, "id"), Value::Null);

    lake.run("hand-back TABLE").ok();
    let handed_back = properties(&lake);
    assert!(handed_back.contains("PostgresDebeziumAvroPayload") && handed_back.contains("precombine.field=_event_lsn"));
}

#[test]
fn a_resync_keeps_streamers_types() {
    let (lake, mut topic) = adopted("v9_mysql", STREAMED);
    lake.run("resync TABLE --snapshot none").ok();
    lake.ingest(topic.snapshot(&[(0, json!([30, "new", null, null, 1, 2, "2024-02-29T12:00:00Z"]))])).ok();
    assert_eq!(lake.select("read TABLE", "id day at zoned"), json!([[30, 1, 2, "2024-02-29T12:00:00Z"]]));
}

#[test]
fn a_table_of_version_6_that_stores_no_payload_class_has_hudis_default() {
    let without_class = |name| {
        let (lake, _) = unpacked(name);
        lake.write(PROPERTIES, properties(&lake).replace("hoodie.compaction.payload.class", "# "));
        lake
    };
    let lake = without_class("v6_overwrite");
    let planned = lake.run("adopt TABLE --dry-run").ok();
    assert!(planned.contains("OverwriteWithLatestAvroPayload") && !planned.contains("greatest"), "{planned}");
    let class = "hoodie.compaction.payload.class=org.apache.hudi.common.model.DefaultHoodieRecordPayload";
    assert!(lake.run(&format!("adopt TABLE --dry-run --hoodie-conf {class}")).ok().contains("greatest `version`"));
    assert!(without_class("v6_postgres").run("adopt TABLE --dry-run").ok().contains("PostgresDebeziumAvroPayload"));
}

#[test]
fn a_clustering_of_version_6_does_not_bring_back_an_older_schema() {
    let (lake, rows) = unpacked("v6_overwrite");
    let schema = json!({"type": "record", "name": "t", "fields": [{"name": "id", "type": "int"}]});
    let clustering = json!({"operationType": "CLUSTER", "extraMetadata": {"schema": schema.to_string()}});
    let names = std::fs::read_dir(lake.path("lake/t/.hoodie")).unwrap().map(|entry| entry.unwrap().file_name());
    let last = names.filter_map(|name| name.to_str()?.strip_suffix(".deltacommit")?.parse::<u64>().ok()).max();
    lake.write(&format!("lake/t/.hoodie/{}.replacecommit", last.unwrap() + 1), clustering.to_string());
    lake.run("adopt TABLE").ok();
    assert_same(&lake.json("read TABLE --meta"), &rows, "rows");
}

#[test]
fn a_column_that_the_source_added_after_the_checkpoint_keeps_its_values() {
    let (lake, mut topic) = adopted("v9_mysql", STREAMED);
    topic.columns.push(json!({"field": "added", "type": "string", "optional": true}));
    let row = |id: i64| json!([id, "new", null, null, null, null, null, "kept"]);
    for (id, time_ms) in [(30, 1_700_000_100_000_i64), (31, 4_000_000_000_000)] {
        topic.source = Some(json!({"ts_ms": time_ms, "file": "binlog.000003", "pos": id, "row": 0}));
        lake.ingest(topic.upsert(row(id))).ok();
    }
    assert_eq!(row_of(&lake, 30, "added _event_bin_file _event_seq"), json!(["kept", "binlog.000003", "000003.30"]));
    assert_eq!(row_of(&lake, 31, "added"), json!(["kept"]));
}

#[test]
fn a_number_that_comes_to_count_in_another_unit_stops_the_table() {
    let (lake, mut topic) = adopted("v9_mysql", STREAMED);
    let row = |id: i64, at: i64| json!([id, "new", null, null, null, at, null]);
    lake.ingest(topic.upsert(row(30, 2_000_000))).ok();
    topic.columns[5] = field("at", "int64/time.Timestamp");
    lake.ingest(topic.upsert(row(31, 3000)))
        .fails(1, &["`at` changed from timestamp to timestamp(3)", "--type at=TYPE"]);

    let convert = ["alter", "lake/t", "--type", "at=timestamp", "--using", "to_timestamp_micros(at)"];
    assert!(lake.command(&convert).status().unwrap().success());
    lake.ingest(&topic).ok();
    assert_eq!(
        [30, 31].map(|id| row_of(&lake, id, "at")),
        [json!(["1970-01-01T00:00:02.000000"]), json!(["1970-01-01T00:00:03.000000"])]
    );
}

#[test]
fn several_ordering_fields_stay_in_force() {
    let (lake, mut topic) = adopted("v9_two_fields", ROW);
    topic
        .event("u", json!([1, "a", "asia", 20, 4, "earlier step"]))
        .event("u", json!([2, "a", "asia", 11, 0, "later version"]));
    lake.ingest(&topic).ok();
    assert_eq!([1, 2].map(|id| row_of(&lake, id, "note")), [json!(["newer"]), json!(["later version"])]);
    lake.run("hand-back TABLE").ok();
    assert!(properties(&lake).contains("precombine.field=version,step\n"));
}

#[test]
fn new_rows_get_the_folders_of_the_timestamp_key_generator() {
    let (lake, mut topic) = adopted("v6_millis", &format!("{ROW} at_ms:int64/time.Timestamp"));
    topic
        .upsert(json!([1, "a", "asia", 99, 0, "moved", 1_772_323_200_000_i64]))
        .upsert(json!([70, "a", "asia", 1, 0, "", null]));
    lake.ingest(&topic).ok();
    assert_eq!(
        [1, 70].map(|id| row_of(&lake, id, "_hoodie_partition_path")),
        [json!(["2026/03/01"]), json!(["1970/01/01"])]
    );
    assert_eq!(lake.select("read TABLE --where at_ms>1772323199999", "id"), json!([[1]]));
    assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());

    lake.run("alter TABLE --partition-by at_ms,region").ok();
    lake.run("alter TABLE --partition-by at_ms").ok();
    assert!(properties(&lake).contains("keygenerator.type=SIMPLE"));
    assert_eq!(row_of(&lake, 1, "_hoodie_partition_path"), json!(["at_ms=1772323200000"]));
}

#[test]
fn a_time_zone_that_the_table_does_not_store_is_asked_for() {
    let (lake, rows) = unpacked("v9_date_string");
    lake.write(PROPERTIES, properties(&lake).replace("hoodie.keygen.timebased.timezone", "# "));
    lake.run("adopt TABLE").fails(1, &["where varved would put it in", "time zone", "--hoodie-conf"]);
    lake.run("adopt TABLE --hoodie-conf hoodie.keygen.timebased.timezone=America/New_York").ok();
    assert_same(&lake.json("read TABLE --meta"), &rows, "rows");
}

#[test]
fn a_hand_back_puts_rows_into_the_buckets_that_hudi_gave_them() {
    let buckets = |rows: &[Value]| {
        let bucket = |row: &Value| format!("{} {:.8}", row["id"], row["_hoodie_file_name"].as_str().unwrap());
        BTreeSet::from_iter(rows.iter().map(bucket))
    };
    let (lake, _) = adopted("v6_buckets", ROW);
    let hudis = std::fs::read_to_string(lake.path("rows.jsonl")).unwrap();
    let hudis: Vec<Value> = hudis.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_ne!(buckets(&lake.json("read TABLE --meta")), buckets(&hudis));
    lake.run("hand-back TABLE").ok();
    assert!(lake.run("adopt TABLE --dry-run").ok().contains("into their 4 bucket(s)"));
    let with_5 = lake.run("adopt TABLE --dry-run --hoodie-conf hoodie.bucket.index.num.buckets=5").ok();
    assert!(with_5.contains("cannot put the rows into buckets"));
}

#[test]
fn a_few_rows_do_not_tell_the_number_of_buckets() {
    let (lake, _) = adopted("v6_buckets", ROW);
    lake.run("erase TABLE --where id>8").ok();
    lake.run("hand-back TABLE").ok();
    assert!(lake.run("adopt TABLE --dry-run").ok().contains("cannot put the rows into buckets"));
    let given = lake.run("adopt TABLE --dry-run --hoodie-conf hoodie.bucket.index.num.buckets=4").ok();
    assert!(given.contains("into their 4 bucket(s)"));
}
