//! Moving a table. The simulation kills and cancels moves, and the interop suite has S3 and Spark.

use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Topic, eventually, files_in};

fn properties(lake: &Lake, folder: &str) -> String {
    std::fs::read_to_string(lake.path(folder).join(".hoodie/hoodie.properties")).unwrap()
}

#[test]
fn history_savepoints_and_consumers_move_and_the_old_path_leads_on() {
    Lake::of_both_types("partition_by = \"v\"", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        lake.ingest(topic.upsert(json!([1, "saved"]))).ok();
        lake.run("savepoint create TABLE old").ok();
        lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "saved"]))).ok();
        ["compact TABLE", "clean TABLE --retain 0s", "pull TABLE --consumer me"]
            .iter()
            .for_each(|line| _ = lake.run(line).ok());
        lake.ingest(topic.delete(json!([2]))).ok();
        let before = lake.commits().pop().unwrap();
        let stray = "v=a/00000000-0000-0000-0000-000000000000-0_0-0-0_29990101000000000.parquet";
        lake.write(&format!("lake/t/{stray}"), "never committed");

        assert!(lake.run("redirect start TABLE new").stderr.contains("sealed: "));
        assert!(!lake.path("new").join(stray).exists());
        assert!(
            properties(lake, "lake/t").contains("version=9999") && properties(lake, "new").contains("table.version=8")
        );
        let left = files_in(&lake.table_path());
        lake.expect(topic.upsert(json!([3, "b"])), json!([[1, "a"], [3, "b"]]));
        assert_eq!(lake.select("pull new --consumer me", "id _change"), json!([[2, "delete"], [3, "upsert"]]));
        assert_eq!(lake.select(&format!("read TABLE --as-of {before}"), ""), json!([[1, "a"]]));
        lake.run("restore TABLE --to old").ok();
        assert_eq!((lake.select("read new", ""), files_in(&lake.table_path())), (json!([[1, "saved"]]), left));
        assert_eq!(
            [lake.select("redirect status TABLE", "state"), lake.select("redirect status new", "state")],
            [json!([["active"]]), json!([["none"]])]
        );

        lake.run("redirect start TABLE third --writer-only").ok();
        assert!(properties(lake, "new").contains("table.version=8"));
        lake.run("clean TABLE --retain 0s").ok();
        lake.run("redirect drop TABLE").ok();
        lake.run("redirect drop TABLE").ok();
        lake.expect(topic.upsert(json!([4, "c"])), json!([[1, "saved"], [4, "c"]]));
        assert_eq!([lake.select("read new", ""), lake.select("read third", "")], [lake.rows(), lake.rows()]);
        assert!(properties(lake, "lake/t").contains("table.version=8") && lake.json("verify TABLE").is_empty());
    });
}

#[test]
fn cycles_and_places_in_use_are_refused() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1]))).ok();
    lake.run("export TABLE other").ok();
    lake.run("redirect start TABLE other").fails(1, &["in use"]);
    lake.run("redirect start TABLE TABLE").fails(1, &["own folder"]);
    lake.run("redirect start TABLE TABLE/inner").fails(1, &["within"]);
    lake.run("redirect drop TABLE").fails(1, &["redirects nowhere"]);
    lake.run("redirect start TABLE new").ok();
    lake.run("redirect start TABLE new").ok();
    lake.run("redirect start new TABLE").fails(1, &["cycle", "redirect drop"]);
    lake.run("redirect cancel TABLE").fails(1, &["redirect drop"]);
    std::fs::remove_dir_all(lake.path("new")).unwrap();
    lake.ingest(&topic).fails(1, &["has moved to", "no longer"]);
    lake.run("export other new").ok();
    lake.run("read TABLE").fails(1, &["has moved to", "no longer"]);
}

#[test]
fn of_two_tables_that_race_for_one_folder_one_moves() {
    let lake = Lake::new("");
    for name in ["a", "b"] {
        lake.write("row.csv", format!("id\n{name}\n"));
        lake.run(&format!("upsert {name} row.csv --key id")).ok();
    }
    let moves = ["a", "b"].map(|name| lake.command(&["redirect", "start", name, "new"]).spawn().unwrap());
    assert_eq!(moves.map(|mut one| one.wait().unwrap().success()).iter().filter(|is_moved| **is_moved).count(), 1);
    assert_eq!([lake.select("read a", ""), lake.select("read b", "")], [json!([["a"]]), json!([["b"]])]);
}

#[test]
fn a_damaged_file_stops_the_copy_and_a_cancel_leaves_no_trace() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1]))).ok();
    let base = files_in(&lake.table_path())
        .into_iter()
        .find(|file| file.extension().is_some_and(|it| it == "parquet"))
        .unwrap();
    let bytes = std::fs::read(&base).unwrap();
    std::fs::write(&base, vec![0; bytes.len()]).unwrap();
    lake.run("redirect start TABLE new").fails(1, &["fails its checksum"]);
    std::fs::write(&base, bytes).unwrap();
    assert_eq!(
        (lake.select("redirect status TABLE", "state"), lake.select("read new", "")),
        (json!([["copying"]]), json!([[1]]))
    );
    lake.run("redirect start TABLE other").fails(1, &["unfinished"]);
    lake.run("erase TABLE --key 1").fails(1, &["unfinished"]);
    lake.run("redirect cancel TABLE").ok();
    assert_eq!(files_in(&lake.path("new")), [] as [std::path::PathBuf; 0]);
    lake.expect(topic.upsert(json!([2])), json!([[1], [2]]));
}

#[test]
fn a_foreign_write_to_the_source_is_found_and_an_erasure_reaches_it() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "kept"]))).ok();
    lake.ingest(topic.upsert(json!([2, "a secret"]))).ok();
    lake.run("redirect start TABLE new --writer-only").ok();
    lake.write("lake/t/.hoodie/timeline/29990101000000000.deltacommit.requested", "");
    lake.run("redirect status TABLE").fails(1, &["another engine", "29990101000000000"]);
    lake.run("erase TABLE --key 2").ok();
    let has_secret =
        |file: &std::path::PathBuf| String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains("a secret");
    assert!(![files_in(&lake.table_path()), files_in(&lake.path("new"))].concat().iter().any(has_secret));
    assert_eq!(lake.rows(), json!([[1, "kept"]]));
    lake.run("redirect drop TABLE").ok();
    lake.expect(topic.upsert(json!([3, "x"])), json!([[1, "kept"], [3, "x"]]));
}

#[test]
fn a_daemon_and_a_follower_go_on_through_a_move_and_back() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let lake = Lake::new(&broker.config("commit_interval = \"20ms\"\ncompact_after_commits = 2"));
    broker.send(topic.upsert(json!([0])));
    let daemon = Daemon::start(&lake);
    eventually("the table", || lake.run("read TABLE").code == Some(0));
    let _follower = Daemon::running(&lake, "pull lake/t --consumer me --follow -o followed.jsonl");
    std::thread::scope(|scope| {
        let moves = scope.spawn(|| {
            ["redirect start TABLE new", "redirect drop TABLE", "redirect start TABLE last"]
                .map(|line| lake.run(line).ok())
        });
        while !moves.is_finished() || topic.offsets[&0] < 10 {
            broker.send(topic.upsert(json!([topic.offsets[&0]])));
        }
    });
    broker.send(topic.upsert(json!([topic.offsets[&0]])));
    let (count, followed) =
        (topic.offsets[&0], || std::fs::read_to_string(lake.path("followed.jsonl")).unwrap_or_default());
    eventually("every row", || (0..count).all(|id| followed().contains(&format!("\"id\":{id}}}"))));
    assert_eq!((daemon.terminate(), lake.offsets()[0], lake.json("read last").len() as i64), (Some(0), count, count));
    lake.run("verify last").ok();
}
