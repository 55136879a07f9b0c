//! Handing a table back and adopting it again.

pub mod hudi_tables;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Once};

use serde_json::json;
use varved::{AdoptOptions, Alteration, Table};

use crate::support::{Lake, Topic, files_in};

const PROPERTIES: &str = "lake/t/.hoodie/hoodie.properties";

fn handed_back(lake: &Lake) -> Topic {
    let mut topic = Topic::new("id:int64 region:string version:int64");
    topic.upsert(json!([1, "a/b", 5])).upsert(json!([2, "c", 5])).on(1).upsert(json!([3, "c", 5]));
    lake.ingest(&topic).ok();
    lake.ingest(topic.on(0).upsert(json!([1, "c", 6])).delete(json!([2]))).ok();
    assert!(lake.run("hand-back TABLE").ok().contains("checkpoint t,0:5,1:1"));
    topic
}

fn contents(lake: &Lake) -> BTreeMap<PathBuf, Vec<u8>> {
    files_in(&lake.table_path()).into_iter().map(|file| (file.clone(), std::fs::read(file).unwrap())).collect()
}

#[test]
fn a_table_comes_back_with_its_offsets_its_layout_and_its_order() {
    Lake::of_both_types("partition_by = \"region\"\nordering_field = \"version\"", |lake| {
        let mut topic = handed_back(lake);
        let before = contents(lake);
        lake.run("read TABLE").fails(1, &["handed back", "varved adopt"]);
        lake.ingest(topic.upsert(json!([1, "c", 1])).upsert(json!([4, "d", 1]))).fails(1, &["handed back"]);
        assert!(lake.run("adopt TABLE --dry-run").ok().contains("2 row(s)"));
        assert!(contents(lake) == before);

        lake.run("adopt TABLE").ok();
        lake.run("adopt TABLE").fails(1, &["varved table already"]);
        assert_eq!(lake.select("pull TABLE --since earliest", "id"), json!([[1], [3]]));
        lake.run("pull TABLE --since 20200101000000").fails(1, &["adoption ended the history"]);
        lake.configure("");
        lake.expect(&topic, json!([[1, "c", 6], [3, "c", 5], [4, "d", 1]]));
        assert_eq!(
            lake.json("timeline TABLE")[1]["offsets"],
            json!([{"topic": "t", "partition": 0, "from": 5, "to": 7}])
        );
        lake.run("clean TABLE --retain 0s --archive-after 0s").ok();
        assert!(before.keys().all(|file| !file.exists() || file.extension().is_none_or(|end| end != "parquet")));
        assert_eq!(lake.json("verify TABLE"), Vec::<serde_json::Value>::new());
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn folders_keep_their_spelling_until_the_rows_move() {
    let (lake, mut topic) = (Lake::new("partition_by = \"region\""), Topic::new("id:int64 region:string n:int64"));
    lake.ingest(topic.upsert(json!([1, "a", 1]))).ok();
    lake.run("hand-back TABLE").ok();
    let properties = std::fs::read_to_string(lake.path(PROPERTIES)).unwrap();
    lake.write(PROPERTIES, format!("{properties}hoodie.datasource.write.partitionpath.urlencode=false\n"));
    lake.run("adopt TABLE").ok();
    lake.configure("");
    let table = Table::open(lake.table_path().to_str().unwrap()).await.unwrap();
    let by = |columns: &[&str]| Alteration::PartitionBy(columns.iter().map(|name| name.to_string()).collect());

    table.alter(&[by(&["n"]), by(&["region"])]).await.unwrap();
    lake.expect(topic.upsert(json!([2, "b=c", 2])), json!([[1, "a", 1], [2, "b=c", 2]]));
    assert!(lake.table_path().join("region=b=c").exists());

    table.alter(&[by(&["region", "n"])]).await.unwrap();
    assert!(lake.table_path().join("region=b%3Dc/n=2").exists());
    assert_eq!(lake.json("verify TABLE"), Vec::<serde_json::Value>::new());
}

#[test]
fn what_cannot_be_adopted_is_left_untouched() {
    let lake = Lake::new("partition_by = \"region\"");
    handed_back(&lake);
    let refused = |words: &[&str]| {
        let before = contents(&lake);
        lake.run("adopt TABLE").fails(1, words);
        assert!(contents(&lake) == before);
    };
    let properties = std::fs::read_to_string(lake.path(PROPERTIES)).unwrap();
    for (line, words) in [
        ("table.version=5", ["version is 5", "CALL upgrade_table"]),
        ("table.version=10", ["version is 10", "CALL downgrade_table"]),
        ("table.partial.update.mode=IGNORE_DEFAULTS", ["IGNORE_DEFAULTS", "CREATE TABLE"]),
        ("table.keygenerator.type=CUSTOM", ["key generator CUSTOM", "CREATE TABLE"]),
        ("compaction.payload.class=com.example.Mine", ["com.example.Mine", "CREATE TABLE t_copy"]),
        ("table.keygenerator.type=TIMESTAMP", ["format of its folders", "--hoodie-conf"]),
        ("table.recordkey.fields=version", ["a key spelled", "CREATE TABLE"]),
        ("datasource.write.hive_style_partitioning=false", ["in the folder region=c", "would put it in c"]),
    ] {
        lake.write(PROPERTIES, format!("{properties}hoodie.{line}\n"));
        refused(&words);
    }
    lake.write(PROPERTIES, properties);
    for (name, word) in [
        ("compaction.requested", "run_compaction"),
        ("inflight", "run_clean"),
        ("savepoint.inflight", "delete_savepoint"),
    ] {
        let path = format!("lake/t/.hoodie/timeline/20990101000000000.{name}");
        lake.write(&path, "");
        refused(&["20990101000000000", word]);
        std::fs::remove_file(lake.path(&path)).unwrap();
    }
    lake.run("adopt lake").fails(1, &["no Hudi table"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_adoption_that_another_overtakes_does_no_harm() {
    for overtaken_at in ["checking", "writing"] {
        let lake = Arc::new(Lake::new(""));
        handed_back(&lake);
        let (rival, once) = (lake.clone(), Once::new());
        let options = AdoptOptions::default().on_progress(move |stage, _, _| {
            if stage == overtaken_at {
                once.call_once(|| drop(rival.run("adopt TABLE").ok()));
            }
        });
        let error = Table::adopt(lake.table_path().to_str().unwrap(), &options).await.unwrap_err();
        assert!(error.to_string().contains("varved table already"), "{overtaken_at}: {error}");
        assert_eq!((lake.rows(), lake.json("verify TABLE")), (json!([[1, "c", 6], [3, "c", 5]]), Vec::new()));
    }
}
