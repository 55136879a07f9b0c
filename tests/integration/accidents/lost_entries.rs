//! A ledger that has lost its newest entries, or has gone back under a running process.

use std::fs;
use std::sync::Arc;

use object_store::memory::InMemory;
use serde_json::json;
use varved::ErrorKind;
use varved_core::env::Env;
use varved_table::maintain::savepoint;
use varved_table::storage::Storage;
use varved_table::table::Table;

use super::{CLEAN, contents, copy_folder, last_file, name, table_with_a_log};
use crate::support::{Broker, Daemon, Lake, Topic, eventually};

const LEDGER: &str = "lake/t/.hoodie/varved/ledger";

#[test]
fn every_command_names_a_lost_newest_entry_and_writes_nothing() {
    for (table_type, ending) in [("merge-on-read", ".deltacommit"), ("copy-on-write", ".commit")] {
        let (lake, topic) = table_with_a_log(&format!("type = \"{table_type}\""));
        let entry = last_file(&lake.path(LEDGER), ".json");
        let completed = last_file(&lake.table_path(), ending);
        fs::remove_file(&entry).unwrap();
        let before = contents(&lake.table_path());
        lake.write("rows.csv", "id,p\n7,a\n");
        for line in
            ["read TABLE", "upsert TABLE rows.csv", "savepoint create TABLE", "compact TABLE", CLEAN, "repair TABLE"]
        {
            lake.run(line).fails(1, &[name(&entry), "is missing", name(&completed)]);
        }
        assert!(contents(&lake.table_path()) == before);

        fs::remove_file(completed).unwrap();
        lake.expect(&topic, json!([[1, "a"], [2, "a"]]));
    }
}

#[test]
fn a_ledger_from_an_older_backup_is_refused() {
    let (lake, mut topic) = table_with_a_log("");
    let own_folder = lake.table_path().join(".hoodie/varved");
    copy_folder(&own_folder, &lake.path("backup"));
    lake.ingest(topic.upsert(json!([3, "a"]))).ok();
    fs::remove_dir_all(&own_folder).unwrap();
    fs::rename(lake.path("backup"), &own_folder).unwrap();
    lake.run("read TABLE").fails(1, &["older backup", ".deltacommit"]);
}

#[test]
fn verify_finds_a_commit_whose_entry_was_written_over() {
    let (lake, _) = table_with_a_log("");
    let completed = last_file(&lake.table_path(), ".deltacommit");
    fs::remove_file(last_file(&lake.path(LEDGER), ".json")).unwrap();
    fs::rename(&completed, lake.path("hidden")).unwrap();
    lake.write("rows.csv", "id,p\n7,a\n");
    lake.run("upsert TABLE rows.csv").ok();
    fs::rename(lake.path("hidden"), &completed).unwrap();
    lake.run("verify TABLE").fails(1, &["the ledger lacks"]);
}

#[test]
fn a_daemon_stops_when_its_table_is_deleted_or_put_back() {
    for is_put_back in [false, true] {
        let broker = Broker::with_topics(&["t"]);
        let mut topic = Topic::new("id:int64");
        let lake = Lake::new(&broker.config("commit_interval = \"20ms\""));
        broker.send(topic.upsert(json!([1])));
        lake.run("run --config varved.toml --until-caught-up").ok();
        copy_folder(&lake.table_path(), &lake.path("backup"));
        let daemon = Daemon::start(&lake);
        broker.send(topic.upsert(json!([2])));
        eventually("the commit to be published", || {
            let files = fs::read_dir(lake.table_path().join(".hoodie/timeline")).unwrap();
            files.filter(|file| name(&file.as_ref().unwrap().path()).ends_with(".deltacommit")).count() == 3
        });

        fs::rename(lake.table_path(), lake.path("deleted")).unwrap();
        if is_put_back {
            copy_folder(&lake.path("backup"), &lake.table_path());
        }
        broker.send(topic.upsert(json!([3])));
        eventually("the stop", || lake.log().contains("put back from a backup"));
        drop(daemon);
        match is_put_back {
            true => assert!(contents(&lake.table_path()) == contents(&lake.path("backup"))),
            false => assert!(!lake.table_path().exists()),
        }
        lake.run("run --config varved.toml --until-caught-up").ok();
        assert_eq!(lake.rows(), json!([[1], [2], [3]]));
        lake.run("verify TABLE").ok();
    }
}

#[test]
fn a_group_takes_no_rows_into_a_folder_that_has_lost_its_files() {
    let lake = Lake::new("");
    lake.write("rows.csv", "id\n1\n");
    lake.run("upsert TABLE rows.csv --key id --group g").ok();
    lake.run("upsert TABLE rows.csv").ok();
    let log = last_file(&lake.table_path(), "0-0-0");
    fs::remove_file(&log).unwrap();
    lake.write("rows.csv", "id\n2\n");
    lake.run("upsert TABLE rows.csv").fails(1, &[name(&log), "is missing"]);
}

#[tokio::test]
async fn in_an_object_store_no_entry_follows_one_that_is_gone_or_replaced() {
    let (lake, _) = table_with_a_log("");
    let storage = Storage::new(Arc::new(InMemory::new()), "memory://store");
    for (path, bytes) in contents(&lake.table_path()) {
        storage.put(path.to_str().unwrap(), bytes).await.unwrap();
    }
    let open = async || Table::open_in(storage.clone(), Env::system(1 << 28)).await.unwrap();
    let table = open().await;
    savepoint::create(&table, Some("lost")).await.unwrap();
    let newest = storage.list(".hoodie/varved/ledger").await.unwrap().pop().unwrap();
    storage.delete(&newest).await.unwrap();
    assert_eq!(savepoint::create(&table, Some("past-a-hole")).await.unwrap_err().kind(), ErrorKind::Damaged);

    savepoint::create(&open().await, Some("rival")).await.unwrap();
    assert_eq!(savepoint::create(&table, Some("past-another")).await.unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(Vec::from_iter(open().await.state().retention.savepoints.keys()), ["rival"]);
}
