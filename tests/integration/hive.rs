//! Hive sync against a stand-in. The interop suite has a real metastore, and Spark.
//!
//! Entries are JSON by Hive's field numbers. In a table, 7 is its storage, 8 its keys and 9 its parameters. In a
//! partition, 1 is its values and 6 its storage. In a storage, 1 is the columns, 2 the location and 7 the serde.

mod metastore;
mod thrift;

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::adoption::hudi_tables::{ROW, adopted};
use crate::iceberg;
use crate::support::{Broker, Daemon, IcebergTable, Lake, Topic, eventually};
use metastore::{Metastore, items, text};

const VIEWS: [&str; 3] = ["t", "t_ro", "t_rt"];
const META_COLUMNS: usize = 6;

fn spelled(fields: &[Value]) -> String {
    fields.iter().map(|field| format!("{}:{}", text(&field["1"]), text(&field["2"]))).collect::<Vec<_>>().join(" ")
}

fn columns(storage: &Value) -> String {
    spelled(items(&storage["1"]).get(META_COLUMNS..).unwrap_or_default())
}

fn spark_columns(table: &Value) -> Vec<Value> {
    let parameter = |name: &str| text(&table["9"]["map"][format!("spark.sql.sources.schema.{name}")]);
    let parts = (0..parameter("numParts").parse().unwrap()).map(|part: u32| parameter(&format!("part.{part}")));
    let schema: Value =
        serde_json::from_str(&parts.inspect(|part| assert!(part.len() <= 4000)).collect::<String>()).unwrap();
    items(&schema["fields"])[META_COLUMNS..].to_vec()
}

fn values(metastore: &Metastore, table: &str) -> Value {
    metastore.partitions(table).iter().map(|partition| partition["1"].clone()).collect()
}

fn location(lake: &Lake, folder: &str) -> String {
    format!("file:{}", lake.path(folder).canonicalize().unwrap().display())
}

/// Every view has these columns and keys, and a partition for each folder of the table, with the same columns.
#[track_caller]
fn assert_in_step(metastore: &Metastore, lake: &Lake, folder: &str, own: &str, keys: &str) {
    let location = location(lake, folder);
    let mut folders: Vec<String> = (lake.json("files TABLE").iter().filter(|_| !keys.is_empty()))
        .map(|file| format!("{location}/{}", text(&file["partition"])))
        .collect();
    folders.sort();
    folders.dedup();
    for view in VIEWS {
        let (table, partitions) = (metastore.table(view), metastore.partitions(view));
        assert_eq!((columns(&table["7"]), spelled(items(&table["8"]))), (own.into(), keys.into()), "{view}");
        assert_eq!([text(&table["7"]["2"]), text(&table["7"]["7"]["3"]["map"]["path"])], [&location; 2]);
        assert_eq!(spark_columns(&table).len(), own.split_whitespace().chain(keys.split_whitespace()).count());
        let mut registered: Vec<&str> = partitions.iter().map(|partition| text(&partition["6"]["2"])).collect();
        registered.sort();
        assert_eq!(registered, folders, "{view}");
        partitions.iter().for_each(|partition| assert_eq!(columns(&partition["6"]), own));
    }
}

#[test]
fn merge_on_read_has_three_names_and_a_second_run_writes_nothing() {
    let metastore = Metastore::start();
    let lake = Lake::new(&metastore.config("partition_by = [\"Place\", \"day(at)\"]"));
    let mut topic = Topic::new("id:int32 Place:string at:int64/time.MicroTimestamp Price:decimal(10,2)");
    for (id, place) in [json!("a/b=%20"), json!(null), json!("New York")].iter().enumerate() {
        topic.upsert(json!([id, place, 0, null]));
    }
    lake.ingest(&topic).ok();
    let (own, keys) = ("id:int at:timestamp price:decimal(10,2)", "place:string _varved_partition:string");
    assert_in_step(&metastore, &lake, "lake/t", own, keys);
    let day = "at_day_1970-01-01";
    assert_eq!(
        values(&metastore, "t"),
        json!([["New York", day], ["__HIVE_DEFAULT_PARTITION__", day], ["a/b=%20", day]])
    );

    for (view, format, is_read_optimized) in [
        ("t", "realtime.HoodieParquetRealtimeInputFormat", "false"),
        ("t_rt", "realtime.HoodieParquetRealtimeInputFormat", "false"),
        ("t_ro", "HoodieParquetInputFormat", "true"),
    ] {
        let table = metastore.table(view);
        assert_eq!([&table["2"], &table["12"], &table["9"]["map"]["EXTERNAL"]], ["lake", "EXTERNAL_TABLE", "TRUE"]);
        assert_eq!(table["7"]["3"], format!("org.apache.hudi.hadoop.{format}"));
        assert_eq!(table["7"]["7"]["3"]["map"]["hoodie.query.as.ro.table"], is_read_optimized);
        assert_eq!(table["9"]["map"]["last_commit_time_sync"], lake.commits().pop().unwrap());
        let names: Value = spark_columns(&table).iter().map(|column| column["name"].clone()).collect();
        assert_eq!(names, json!(["id", "at", "Price", "Place", "_varved_partition"]));
    }
    metastore.take_calls();
    lake.ingest(&topic).ok();
    let calls = metastore.take_calls();
    assert!(!calls.is_empty() && calls.iter().all(|call| call.starts_with("get_")), "{calls:?}");
}

#[test]
fn the_key_of_the_timestamp_key_generators_folders_is_text() {
    let metastore = Metastore::start();
    let (lake, mut topic) = adopted("v6_millis", &format!("{ROW} at_ms:int64/time.Timestamp"));
    let config = std::fs::read_to_string(lake.path("varved.toml")).unwrap();
    lake.write("varved.toml", metastore.config(&config));
    lake.ingest(topic.upsert(json!([70, "a", "asia", 1, 0, "", 1_772_323_200_000_i64]))).ok();
    assert_eq!(spelled(items(&metastore.table("v6_millis")["8"])), "at_ms:string");
    assert!(items(&values(&metastore, "v6_millis")).contains(&json!(["2026-03-01"])));
}

#[test]
fn copy_on_write_has_one_name_also_in_an_old_hive_behind_a_dead_server() {
    let (dead, metastore) = (Metastore::start(), Metastore::start());
    dead.catalog().is_down = true;
    metastore.catalog().is_old = true;
    let uris = format!("[hive]\nuri = [\"{}\", \"{}\"]", dead.uri, metastore.uri);
    let lake = Lake::new(&format!("name = \"My-Orders\"\ntype = \"copy-on-write\"\n{uris}"));
    let wide: String = (0..100).map(|number| format!(" column_{number}:string")).collect();
    let row: Vec<Value> = [json!(1)].into_iter().chain(vec![Value::Null; 100]).collect();
    assert!(lake.run("validate --config varved.toml").stderr.contains("will be given the database default"));
    lake.ingest(Topic::new(&format!("id:int64{wide}")).upsert(row.into())).ok();
    assert_eq!(metastore.catalog().tables.keys().collect::<Vec<_>>(), ["my_orders"]);
    let table = metastore.table("my_orders");
    assert_eq!([&table["2"], &table["7"]["3"]], ["default", "org.apache.hudi.hadoop.HoodieParquetInputFormat"]);
    assert_eq!(spark_columns(&table).len(), 101);
}

#[test]
fn every_change_of_columns_partitioning_and_place_is_followed() {
    let metastore = Metastore::start();
    let lake = Lake::new(&metastore.config("partition_by = \"p\""));
    let mut topic = Topic::new("id:int64 p:string n:int32 note:string");
    lake.ingest(topic.upsert(json!([1, "a", 1, "x"]))).ok();
    metastore.catalog().tables.get_mut("t").unwrap()["9"]["map"]["team"] = "sales".into();
    topic.alter("id:int64 p:string n:int64 note:string ok:boolean").upsert(json!([2, "b", 2, "y", true]));
    lake.ingest(&topic).ok();
    assert_in_step(&metastore, &lake, "lake/t", "id:bigint n:bigint note:string ok:boolean", "p:string");

    for (command, own) in [
        ("alter TABLE --rename note=remark", "id:bigint n:bigint remark:string ok:boolean"),
        ("alter TABLE --reorder ok", "ok:boolean id:bigint n:bigint remark:string"),
        ("alter TABLE --drop n", "ok:boolean id:bigint remark:string"),
    ] {
        lake.run(command).ok();
        lake.ingest(&topic).ok();
        assert_in_step(&metastore, &lake, "lake/t", own, "p:string");
    }
    lake.run("redirect start TABLE new%20é").ok();
    lake.ingest(topic.truncate().upsert(json!([3, "c", 3, "z", false]))).ok();
    assert_in_step(&metastore, &lake, "new%20é", "ok:boolean id:bigint remark:string", "p:string");
    assert_eq!(values(&metastore, "t"), json!([["c"]]));
    assert!(!metastore.take_calls().contains(&"drop_table".into()));

    lake.run("alter TABLE --partition-by ok").ok();
    lake.ingest(&topic).ok();
    assert_in_step(&metastore, &lake, "new%20é", "id:bigint p:string remark:string", "ok:boolean");
    lake.run("alter TABLE --partition-by=").ok();
    lake.ingest(&topic).ok();
    assert_in_step(&metastore, &lake, "new%20é", "ok:boolean id:bigint p:string remark:string", "");
    let parameters = &metastore.table("t")["9"]["map"];
    assert_eq!((&parameters["team"], parameters.get("spark.sql.sources.schema.partCol.0")), (&json!("sales"), None));
}

#[test]
fn a_sync_that_is_cut_at_any_call_is_finished_later() {
    let metastore = Metastore::start();
    let lake = Lake::new(&metastore.config("partition_by = \"p\""));
    let mut topic = Topic::new("id:int64 p:string n:int32 note:string");
    lake.ingest(topic.upsert(json!([1, "a", 1, "x"])).upsert(json!([2, "b", 2, "y"]))).ok();
    let before = {
        let catalog = metastore.catalog();
        (catalog.tables.clone(), catalog.partitions.clone())
    };
    lake.run("alter TABLE --drop n").ok();
    lake.run("redirect start TABLE new").ok();
    metastore.take_calls();
    lake.ingest(topic.truncate().upsert(json!([1, "b", 1, "x"])).upsert(json!([2, "c", 2, "y"]))).ok();

    for calls in 0..=metastore.take_calls().len() / VIEWS.len() {
        let mut catalog = metastore.catalog();
        (catalog.tables, catalog.partitions) = before.clone();
        catalog.fails_after = Some(calls);
        drop(catalog);
        let mut run = lake.command(&["ingest", "--config", "varved.toml", "records.jsonl"]);
        let mut run = run.stderr(Stdio::null()).spawn().unwrap();
        eventually("the cut", || metastore.catalog().is_down);
        run.kill().and_then(|()| run.wait()).unwrap();
        metastore.catalog().is_down = false;
        lake.ingest(&topic).ok();
        assert_in_step(&metastore, &lake, "new", "id:bigint note:string", "p:string");
    }
}

#[test]
fn partitions_go_in_batches_and_a_refused_one_keeps_no_other_out() {
    let metastore = Metastore::start();
    let (lake, mut topic) = (Lake::new(&metastore.config("partition_by = \"p\"")), Topic::new("id:int64 p:string"));
    (0..120).for_each(|id| _ = topic.upsert(json!([id, id.to_string()])));
    let outcome = lake.ingest(topic.upsert(json!([500, "1".repeat(101)])));
    assert!(!outcome.stderr.contains("111111"), "{}", outcome.stderr);
    outcome.fails(1, &["lake.t: a partition whose name has 103 bytes", "refused `add_partitions_req`"]);
    VIEWS.iter().for_each(|view| assert_eq!(metastore.partitions(view).len(), 120));
}

#[test]
fn hudis_own_entry_is_taken_over_and_a_strangers_is_left() {
    let metastore = Metastore::start();
    let lake = Lake::new("partition_by = \"p\"");
    let mut topic = Topic::new("id:int64 p:string at:int64/time.MicroTimestamp");
    lake.ingest(topic.upsert(json!([1, "a/b", 0]))).ok();
    let here = location(&lake, "lake/t").replace("file:", "file://");
    let entry = |name: &str, location: &str, format: &str| {
        let columns = json!([{"1": "id", "2": "bigint", "3": "The key"}, {"1": "at", "2": "bigint"}]);
        let storage =
            json!({"1": columns, "2": location, "3": format, "7": {"3": {"map": {"tuned": "yes"}}}, "90": [1]});
        let parameters = json!({"map": {"team": "sales", "spark.sql.sources.schema": "{}"}});
        json!({"1": name, "2": "lake", "3": "ana", "7": storage, "8": [{"1": "p", "2": "string"}], "9": parameters, "99": {"1": true}})
    };
    let hudi = "org.apache.hudi.hadoop.HoodieParquetInputFormat";
    let strangers = [entry("t", "s3a://elsewhere/t", hudi), entry("t_ro", &here, "MapredParquetInputFormat")];
    let mut catalog = metastore.catalog();
    catalog.databases.insert("lake".into());
    catalog.tables = VIEWS.map(String::from).into_iter().zip(strangers.clone()).collect();
    catalog.tables.insert("t_rt".into(), entry("t_rt", &here, hudi));
    let escaped = json!({"1": ["a%2Fb"], "6": {"2": format!("{here}/p=a%2Fb")}});
    let outside = json!({"1": ["old"], "6": {"2": "s3a://archive/p=old"}});
    catalog.partitions.insert("t_rt".into(), [("p=a%252Fb".into(), escaped), ("p=old".into(), outside)].into());
    drop(catalog);

    lake.configure(&metastore.config("partition_by = \"p\""));
    lake.ingest(&topic).fails(1, &["data is committed", "lake.t: the name is taken", "s3a://elsewhere/t"]);
    assert_eq!([metastore.table("t"), metastore.table("t_ro")], strangers);
    let table = metastore.table("t_rt");
    assert_eq!((columns(&table["7"]), text(&table["7"]["2"])), ("id:bigint at:bigint".into(), &*here));
    let kept = [
        &table["3"],
        &table["99"],
        &table["7"]["90"],
        &table["9"]["map"]["team"],
        &table["7"]["7"]["3"]["map"]["tuned"],
    ];
    assert_eq!(json!(kept), json!(["ana", {"1": true}, [1], "sales", "yes"]));
    assert_eq!(table["9"]["map"].get("spark.sql.sources.schema"), None);
    let spark = spark_columns(&table);
    assert_eq!([&spark[0]["metadata"]["comment"], &spark[1]["type"]], ["The key", "timestamp"]);
    assert_eq!(values(&metastore, "t_rt"), json!([["a/b"], ["old"]]));
}

#[test]
fn a_bounded_run_that_cannot_sync_keeps_its_data_and_says_so() {
    let metastore = Metastore::start();
    metastore.catalog().is_down = true;
    let (lake, mut topic) = (Lake::new(&metastore.config("")), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1]))).fails(1, &["data is committed", "does not answer", &metastore.uri]);
    assert_eq!(lake.rows(), json!([[1]]));
    metastore.catalog().is_down = false;
    lake.ingest(&topic).ok();
    assert_in_step(&metastore, &lake, "lake/t", "id:bigint", "");
}

#[test]
fn garbage_and_silence_are_errors() {
    let metastore = Metastore::start();
    let lake = Lake::new(&metastore.config(""));
    let endless_structs = [&[15, 0, 0, 12, 0, 4, 0, 0][..], &[0; 1 << 18]].concat();
    for (garbage, cause) in [
        (vec![11, 0, 0, 127, 255, 255, 255], "exceeds"),
        (vec![15, 0, 0, 2, 3, 255, 255, 255], "32 MiB"),
        (endless_structs, "32 MiB"),
        (vec![13, 0, 0, 11, 11, 255, 255, 255, 255], "Negative"),
        ([12, 0, 0].repeat(1000), "nested too deeply"),
        (b"HTTP/1.1 400 Bad Request".into(), "without SASL"),
        (vec![0], "reply is empty"),
    ] {
        metastore.catalog().garbage = Some(garbage);
        lake.run("validate --config varved.toml").fails(1, &["Hive metastore", cause]);
    }
    metastore.catalog().is_stuck = true;
    lake.run("validate --config varved.toml").fails(1, &["no answer within 10 s"]);
}

#[test]
fn a_wrong_uri_or_database_is_a_config_error() {
    for uri in ["", "127.0.0.1:9083", "http://127.0.0.1", "thrift://", "thrift://me:secret@127.0.0.1"] {
        let outcome = Lake::new(&format!("[hive]\nuri = \"{uri}\"")).run("validate --offline --config varved.toml");
        assert!(!outcome.stderr.contains("secret"));
        outcome.fails(2, &["`hive.uri`"]);
    }
    let lake = Lake::new("[hive]\nuri = \"thrift://127.0.0.1\"\ndatabase = \"a.b\"");
    lake.run("validate --offline --config varved.toml").fails(2, &["`hive.database`"]);
}

#[test]
fn a_daemon_calls_only_for_changes_and_outlasts_an_outage() {
    let (metastore, broker) = (Metastore::start(), Broker::with_topics(&["t", "idle"]));
    let tables =
        "partition_by = \"p\"\ncommit_interval = \"50ms\"\n[[table]]\ntopic = \"idle\"\ncommit_interval = \"50ms\"";
    let (lake, mut topic) = (Lake::new(&metastore.config(&broker.config(tables))), Topic::new("id:int64 p:string"));
    let is_settled = |partitions| {
        let (table, registered) = (metastore.table("t_rt"), metastore.partitions("t_rt").len());
        let is_stamped = || table["9"]["map"]["last_commit_time_sync"] == lake.commits().pop().unwrap();
        registered == partitions && is_stamped() && !metastore.table("idle_rt").is_null()
    };
    broker.send(topic.upsert(json!([1, "a"])));
    broker.send(Topic::new("id:int64").named("idle").upsert(json!([1])));
    let daemon = Daemon::start(&lake);
    eventually("the first sync", || is_settled(1));

    metastore.take_calls();
    broker.send(topic.upsert(json!([2, "b"])));
    eventually("a new partition", || is_settled(2));
    assert!(!metastore.take_calls().contains(&"get_partition_names".into()));
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(metastore.take_calls(), [""; 0]);
    assert_eq!(metastore.catalog().connections.len(), 1);

    metastore.catalog().is_down = true;
    broker.send(topic.upsert(json!([3, "c"])));
    eventually("several tries", || metastore.catalog().calls.len() > 6);
    broker.send(topic.upsert(json!([4, "d"])));
    eventually("commits in the outage", || items(&lake.rows()).len() == 4);
    metastore.restart_empty();
    eventually("the catching up", || is_settled(4));
    assert_eq!(lake.log().matches("Hive sync waits").count(), 1, "{}", lake.log());

    metastore.restart_empty();
    eventually("a restart to be noticed while idle", || is_settled(4));

    lake.write("more.csv", "id,p,extra\n5,e,x\n");
    lake.run("upsert TABLE more.csv").ok();
    lake.run("redirect start TABLE new").ok();
    let moved = format!("{}/", location(&lake, "new"));
    eventually("what other processes did", || {
        metastore.partitions("t_rt").iter().filter(|one| text(&one["6"]["2"]).starts_with(&moved)).count() == 5
    });
    assert_in_step(&metastore, &lake, "new", "id:bigint extra:string", "p:string");
    assert_eq!(daemon.terminate(), Some(0));
}

#[test]
fn with_iceberg_trino_gets_a_name_of_its_own_and_is_kept_from_those_that_it_would_read_stale() {
    let metastore = Metastore::start();
    let lake = Lake::new(&metastore.config("partition_by = \"name\"\n[iceberg]"));
    let mut topic = Topic::new("id:int32 code:int32 name:string");
    lake.ingest(topic.upsert(json!([1, 7, "a"]))).ok();
    lake.run("alter TABLE --drop code").ok();
    lake.ingest(topic.upsert(json!([2, 8, "b"]))).ok();

    let entry = metastore.table("t_iceberg");
    let parameters = &entry["9"]["map"];
    assert_eq!([&parameters["table_type"], &parameters["EXTERNAL"]], ["ICEBERG", "TRUE"]);
    let table = IcebergTable::at(text(&parameters["metadata_location"]), &iceberg::from_disk);
    assert_eq!(iceberg::current(&table), ["1 a", "2 b"]);
    assert_eq!(text(&entry["7"]["2"]), location(&lake, "lake/t/.hoodie/varved/iceberg"));
    assert_eq!(columns(&entry["7"]), "id:int name:string");
    let is_closed_to_trino = |view: &str| {
        let table = metastore.table(view);
        let has_known_format = text(&table["7"]["3"]).contains("HoodieParquet");
        assert_eq!(table["9"]["map"]["presto_offline"].is_null(), has_known_format);
        !has_known_format
    };
    assert_eq!(VIEWS.map(is_closed_to_trino), [true, false, true]);
    assert_in_step(&metastore, &lake, "lake/t", "id:int", "name:string");

    lake.configure(&metastore.config("partition_by = \"name\"\niceberg = false\n[iceberg]"));
    lake.ingest(&topic).ok();
    assert_eq!(VIEWS.map(is_closed_to_trino), [false; 3]);
    assert_eq!(metastore.catalog().tables.len(), VIEWS.len());
}
