//! What Debezium really sent, against the rows that the source database really had.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Lake, Server, fixture};

/// One spelling for values that the recordings' README calls equal.
fn canonical(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(canonical).collect(),
        Value::Number(number) if number.is_f64() || number.as_f64().is_some_and(|number| number.abs() < 1e15) => {
            number.as_f64().into()
        }
        Value::String(text) if text.contains('.') && text.bytes().all(|byte| b"-.0123456789".contains(&byte)) => {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        Value::String(text) if text.starts_with(['{', '[']) => {
            serde_json::from_str(text).unwrap_or_else(|_| value.clone())
        }
        _ => value.clone(),
    }
}

#[track_caller]
pub fn assert_same(found: &[Value], expected: &[Value], what: &str) {
    let names: Vec<&String> = expected[0].as_object().unwrap().keys().collect();
    let spell = |row: &Value| names.iter().map(|name| canonical(&row[name])).collect::<Value>().to_string();
    let (ours, theirs): (BTreeSet<String>, BTreeSet<String>) =
        (found.iter().map(spell).collect(), expected.iter().map(spell).collect());
    assert_eq!(ours.difference(&theirs).next(), theirs.difference(&ours).next(), "{what}");
    assert_eq!(found.len(), expected.len(), "{what}");
}

/// A downstream job's table, made by applying one pull for each commit.
fn pulled(lake: &Lake, key: &[&str]) -> Vec<Value> {
    let (mut rows, mut since) = (std::collections::BTreeMap::new(), "earliest".to_string());
    for commit in lake.commits() {
        for change in lake.json(&format!("pull TABLE --since {since} --until {commit}")) {
            assert_eq!(change["_hoodie_commit_time"], commit);
            rows.insert(key.iter().map(|name| change[name].to_string()).collect::<Vec<_>>(), change);
        }
        since = commit;
    }
    rows.into_values().filter(|row| row["_change"] == "upsert").collect()
}

fn check(stream: &str, more_config: &str) {
    let mut lake = Lake::new("");
    let settings = "commit_records = 67\ncompact_after_commits = 7";
    lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\ntopic_pattern = \".*orders\"\npartition_by = \"region\"\n{settings}\n[[table]]\ntopic_pattern = \".*\"\n{settings}\n{more_config}"));
    lake.run(&format!(
        "ingest --config varved.toml {}",
        fixture(&format!("streams/{stream}/records.jsonl.gz")).display()
    ))
    .ok();

    let files = crate::support::files_in(&fixture(&format!("streams/{stream}/expected")));
    assert_eq!(std::fs::read_dir(lake.path("lake")).unwrap().count(), files.len(), "side topics make no tables");
    for file in files {
        lake.table = file.file_stem().unwrap().to_str().unwrap().replace('.', "_");
        let expected: Vec<Value> =
            std::fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_same(&lake.json("read TABLE"), &expected, &lake.table);
        assert_eq!(lake.json("dead-letters list TABLE").len(), 0);
        let key = if lake.table.ends_with("order_items") { vec!["order_id", "line"] } else { vec!["id"] };
        assert_same(&pulled(&lake, &key), &expected, "pulls");

        let stamps = "_hoodie_record_key _hoodie_commit_time _hoodie_commit_seqno _varved_position";
        let before = lake.select("read TABLE --meta", stamps);
        lake.run("compact TABLE").ok();
        assert_eq!(lake.select("read TABLE --meta --view read-optimized", stamps), before);
        assert_same(&lake.json("read TABLE --view read-optimized"), &expected, "compacted");
        lake.run("verify TABLE").ok();
    }
}

#[test]
fn pg_shop() {
    check("pg-shop", "");
}

#[test]
fn mysql_shop() {
    check("mysql-shop", "");
}

#[test]
fn mariadb_shop() {
    check("mariadb-shop", "");
}

#[test]
fn mongo_shop() {
    check("mongo-shop", "");
}

#[test]
fn pg_types() {
    check("pg-types", "");
}

#[test]
fn pg_toast() {
    check("pg-toast", "");
}

#[test]
fn pg_ddl() {
    check("pg-ddl", "");
}

#[test]
fn pg_flat() {
    check("pg-flat", "");
}

#[test]
fn pg_avro() {
    check("pg-avro", &format!("[registry]\nurl = \"{}\"", Server::registry().url));
}
