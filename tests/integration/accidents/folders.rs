//! Other tables, copies and stray files in a table's folder, and damage to the files that only stock readers need.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::{CLEAN, contents, copy_folder, last_file, name, released_table, table_with_a_log};
use crate::support::{Lake, Topic, files_in};

#[test]
fn no_command_deletes_from_an_inner_table_a_copy_or_the_users_files() {
    let (lake, mut topic) = table_with_a_log("partition_by = \"p\"");
    let table = lake.table_path();
    lake.write("rows.csv", "id,p\n7,a\n");
    lake.run("upsert other rows.csv --key id --partition-by p").ok();
    copy_folder(&table, &table.join("p=copy"));
    copy_folder(&lake.path("other"), &table.join("p=other"));
    copy_folder(&table.join("p=a"), &table.join("kept/p=a"));
    lake.write("lake/t/kept/notes#1", "no staging file");
    let reports = ["lake/t/report_20200101000000.parquet", "lake/t/p=a/app_20200101000000.log.1"];
    reports.iter().for_each(|report| lake.write(report, "the user's"));
    let strangers = || ["p=copy", "p=other", "kept"].map(|folder| contents(&table.join(folder)));
    let before = strangers();

    lake.ingest(topic.upsert(json!([3, "a"]))).ok();
    for line in [
        "compact TABLE",
        CLEAN,
        "repair TABLE",
        "alter TABLE --partition-by id",
        CLEAN,
        "redirect start TABLE new",
        "erase TABLE --key 1",
        "redirect drop TABLE",
        "hand-back TABLE",
    ] {
        lake.run(line).ok();
        assert!(strangers() == before && reports.iter().all(|report| lake.path(report).exists()), "{line}");
    }
    assert_eq!(lake.select("read lake/t/p=other", ""), json!([[7, "a"]]));
    assert!(!lake.path("new/p=copy").exists() && !lake.path("new/kept").exists());
}

#[test]
fn a_copy_of_a_partition_is_reported_and_kept() {
    let (lake, _) = table_with_a_log("partition_by = \"p\"");
    let copy = lake.table_path().join("p=a.bak");
    copy_folder(&lake.table_path().join("p=a"), &copy);
    let before = contents(&copy);
    lake.run("repair TABLE").fails(1, &["p=a.bak", "belongs in another folder"]);
    lake.run("compact TABLE").ok();
    lake.run(CLEAN).ok();
    assert!(contents(&copy) == before);
    assert_eq!(files_in(&lake.table_path().join("p=a")).len(), 2, "the marker and the new base file");
}

#[test]
fn no_table_is_made_inside_another_around_one_or_among_lost_files() {
    let (lake, topic) = table_with_a_log("");
    lake.write("rows.csv", "id\n7\n");
    lake.run("upsert other rows.csv --key id").ok();
    let before = contents(&lake.path("lake"));
    for line in ["upsert TABLE/a/b rows.csv --key id", "export other TABLE/a", "redirect start other TABLE/a"] {
        lake.run(line).fails(1, &["lies within the table", "lake/t"]);
    }
    for line in ["upsert lake rows.csv --key id", "export other lake", "redirect start other lake"] {
        lake.run(line).fails(1, &["holds the table lake/t"]);
    }
    lake.write("inner.toml", "warehouse = \"lake/t\"\n[[table]]\ntopic = \"t\"");
    lake.run("ingest --config inner.toml records.jsonl").fails(1, &["lies within the table"]);
    assert!(contents(&lake.path("lake")) == before);

    fs::remove_dir_all(lake.table_path().join(".hoodie")).unwrap();
    lake.ingest(&topic).fails(1, &["has no ledger", "holds a table's files"]);
}

#[test]
fn stray_names_and_links_are_passed_over() {
    let (lake, mut topic) = table_with_a_log("partition_by = \"p\"");
    lake.run("export TABLE other").ok();
    let other = contents(&lake.path("other"));
    let completed = last_file(&lake.table_path(), ".deltacommit");
    for ending in ["~", ".bak", ".orig"] {
        fs::copy(&completed, completed.with_file_name(format!("{}{ending}", name(&completed)))).unwrap();
    }
    for folder in ["lake", "lake/t", "lake/t/p=a", "lake/t/.hoodie/timeline", "lake/t/.hoodie/varved/ledger"] {
        let folder = lake.path(folder);
        fs::write(folder.join("Icon\r"), "").unwrap();
        fs::write(folder.join(OsStr::from_bytes(b"caf\xe9.txt")), "").unwrap();
    }
    for folder in ["", "p=a", ".hoodie/timeline"] {
        for (link, target) in [("p=here", "."), ("p=up", ".."), ("broken", "nowhere")] {
            symlink(target, lake.table_path().join(folder).join(link)).unwrap();
        }
    }
    symlink(lake.path("other/p=a"), lake.table_path().join("p=linked")).unwrap();

    lake.expect(topic.upsert(json!([3, "a"])), json!([[1, "a"], [2, "a"], [3, "a"]]));
    lake.run(CLEAN).ok();
    assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
    assert!(lake.sql("SHOW TABLES").ok().contains("\"t\""));
    assert!(contents(&lake.path("other")) == other);
}

#[test]
fn a_partition_that_is_a_link_to_another_disk_is_cleaned() {
    let (lake, _) = table_with_a_log("partition_by = \"p\"");
    fs::rename(lake.table_path().join("p=a"), lake.path("disk")).unwrap();
    symlink(lake.path("disk"), lake.table_path().join("p=a")).unwrap();
    lake.run("compact TABLE").ok();
    lake.run(CLEAN).ok();
    assert_eq!(files_in(&lake.path("disk")).len(), 2, "the marker and the new base file");
}

#[test]
fn repair_mends_the_properties_and_the_history() {
    let (lake, _) = table_with_a_log("");
    lake.run("compact TABLE").ok();
    lake.run(CLEAN).ok();
    let properties = fs::read_to_string(lake.table_path().join(".hoodie/hoodie.properties")).unwrap();
    for (path, damaged) in [
        ("hoodie.properties", properties.replace("MERGE_ON_READ", "MERGE_ON_REAE")),
        ("hoodie.properties", properties.replace("recordkey.fields=id", "recordkey.fields=p")),
        ("hoodie.properties", String::new()),
        ("timeline/history/manifest_1", String::new()),
        ("timeline/history/_version_", String::new()),
        ("timeline/history/_version_", "7".into()),
    ] {
        let file = lake.table_path().join(".hoodie").join(path);
        let whole = fs::read(&file).unwrap();
        fs::write(&file, damaged).unwrap();
        lake.run("verify TABLE").fails(1, &[path, "can mend 1"]);
        lake.run("repair TABLE").ok();
        assert_eq!(fs::read(&file).unwrap(), whole);
    }
    lake.write("lake/t/.hoodie/hoodie.properties", properties + "hoodie.added.by.a.tool=1\n");
    assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
}

#[test]
fn a_last_dot_is_escaped_until_spark_gets_the_table() {
    let lake = Lake::new("partition_by = \"p\"");
    let mut topic = Topic::new("id:int64 p:string");
    lake.expect(topic.upsert(json!([1, "Acme Inc."])), json!([[1, "Acme Inc."]]));
    assert!(lake.table_path().join("p=Acme Inc%2E").exists() && !lake.table_path().join("p=Acme Inc.").exists());
    assert!(lake.sql("SELECT id FROM t WHERE p = 'Acme Inc.'").ok().contains('1'));

    lake.run("hand-back TABLE").ok();
    lake.run("adopt TABLE").ok();
    lake.expect(topic.upsert(json!([2, "Acme Inc."])), json!([[1, "Acme Inc."], [2, "Acme Inc."]]));
    assert_eq!(lake.select("files TABLE", "partition")[0], json!(["p=Acme Inc."]));
}

#[test]
fn a_folder_that_is_listed_without_its_last_dot_keeps_its_live_files() {
    // As on Azure, both names lead to the files, and a listing gives the one without the dot.
    let lake = released_table();
    let listed = lake.table_path().join("maker=Acme Inc");
    fs::rename(lake.table_path().join("maker=Acme Inc."), &listed).unwrap();
    symlink(&listed, lake.table_path().join("maker=Acme Inc.")).unwrap();
    lake.write("row.csv", "id,maker\n9000,Acme Inc.\n");
    for line in ["compact TABLE", "upsert TABLE row.csv", CLEAN, "repair TABLE", "redirect start TABLE new"] {
        lake.run(line).ok();
    }
    assert!(!lake.table_path().join("maker=Acme Inc%2E").exists(), "the table keeps its folder");
    assert_eq!(files_in(&listed).len(), 3, "the marker and the two live files");
    assert_eq!(lake.json("verify new"), Vec::<Value>::new());
    assert!(lake.sql("SELECT count(*) FROM t").ok().contains("4210"));
}
