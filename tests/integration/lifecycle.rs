//! Naming, renaming and dropping tables.

use std::process::Command;

use serde_json::json;

use crate::support::{Lake, Topic};

fn with_one_row() -> (Lake, Topic) {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64 v:string"));
    lake.ingest(topic.upsert(json!([1, "a"]))).ok();
    (lake, topic)
}

#[test]
fn a_renamed_table_keeps_its_rows_its_consumers_and_its_topic() {
    let (lake, mut topic) = with_one_row();
    lake.run("pull TABLE --consumer job").ok();
    lake.run("rename TABLE orders").ok();
    lake.ingest(topic.upsert(json!([2, "b"]))).ok();
    assert_eq!(lake.select("pull lake/orders --consumer job", "id"), json!([[2]]));
    lake.configure("name = \"orders\"");
    lake.expect(topic.upsert(json!([3, "c"])), json!([[1, "a"], [2, "b"], [3, "c"]]));
    assert_eq!(lake.select("status --config varved.toml", "name"), json!([["orders"]]));

    lake.run("drop TABLE --yes").fails(1, &["renamed"]);
    lake.run("drop lake/orders --yes").ok();
    assert!(!lake.path("lake/orders").exists() && !lake.table_path().exists());
}

#[test]
fn a_drop_needs_a_yes_and_spares_files_that_are_not_the_tables() {
    let (lake, _) = with_one_row();
    lake.write("lake/t/notes.txt", "mine");
    assert_ne!(lake.run("drop TABLE").code, Some(0));
    assert_eq!(lake.rows(), json!([[1, "a"]]));
    lake.run("drop TABLE --yes").ok();
    assert_eq!(crate::support::files_in(&lake.path("lake")), [lake.path("lake/t/notes.txt")]);
}

#[test]
fn what_is_done_to_a_copy_leaves_the_original_alone() {
    let (lake, _) = with_one_row();
    lake.run("rename TABLE u").ok();
    assert!(Command::new("cp").arg("-r").args([lake.path("lake/u"), lake.path("u")]).status().unwrap().success());
    lake.run("rename lake/u t").ok();
    lake.run("erase ./u --key 1").ok();
    lake.run("drop ./u --yes").ok();
    assert_eq!(lake.rows(), json!([[1, "a"]]));
}

#[test]
fn a_pattern_names_its_tables_and_leaves_out_signals_and_exceptions() {
    let lake = Lake::new("");
    let table =
        r"topic_pattern = 'shop\.(?<schema>\w+)\.(\w+)'".to_owned() + "\nname = '{schema}_{2}'\nexcept = ['.*_tmp']";
    lake.write("varved.toml", format!("warehouse = 'lake'\n[[table]]\n{table}"));
    for name in ["shop.public.orders", "shop.public.orders_tmp"] {
        lake.ingest(Topic::new("id:int64").named(name).upsert(json!([1]))).ok();
    }
    let mut signals = Topic::new("id:string type:string data:string").named("shop.public.debezium_signal");
    lake.ingest(signals.upsert(json!(["a", "snapshot-window-open", null]))).ok();
    assert_eq!(lake.select("status --config varved.toml", "name"), json!([["public_orders"]]));
}

#[test]
fn a_table_is_read_by_its_name_in_part() {
    let (lake, mut topic) = with_one_row();
    lake.ingest(topic.upsert(json!([2, "b"]))).ok();
    assert_eq!(lake.json("read t --config varved.toml --columns v,id --limit 1"), [json!({"v": "a", "id": 1})]);
    assert_eq!(lake.json("read t --warehouse lake --limit 0").len(), 0);
    lake.run("read TABLE --columns w").fails(2, &["`w`"]);
}
