//! Erasure as a daily job: by a condition, of old versions alone, and with consumers that keep their places.

use serde_json::json;

use crate::erasure::assert_in_no_file;
use crate::support::{Lake, Outcome, Topic, binary};

const PULL: &str = "pull TABLE --consumer job";

fn erase_where(lake: &Lake, place: &[&str], condition: &str) -> Outcome {
    lake.command(&[&["erase", "--where", condition], place].concat()).output().unwrap().into()
}

fn people(lake: &Lake) -> Topic {
    let mut topic = Topic::new("id:int64 email:string n:int32");
    for id in 1..=4 {
        topic.upsert(json!([id, format!("{id}{id}{id}@example.com"), 0]));
    }
    lake.ingest(&topic).ok();
    topic
}

#[test]
fn a_consumer_that_is_behind_pulls_every_change_across_several_erasures() {
    Lake::of_both_types("", |lake| {
        let mut topic = people(lake);
        lake.run(PULL).ok();
        lake.ingest(topic.delete(json!([1, null, 0])).upsert(json!([5, "new", 0]))).ok();
        lake.run("erase TABLE --key 2").ok();
        lake.write("keys.txt", "3\r\n\r\n77\r\n");
        lake.run("erase TABLE --keys-from keys.txt").ok();
        lake.run("clean TABLE").ok();
        assert_in_no_file(lake, &["222@example", "333@example"]);
        let changes = json!([[1, "delete"], [2, "delete"], [3, "delete"], [5, "upsert"]]);
        assert_eq!(lake.select(PULL, "id _change"), changes);
        assert_eq!(lake.select(PULL, "id"), json!([]));
        lake.run("verify TABLE").ok();
    });
}

#[test]
fn an_erasure_during_a_consumers_first_job_reaches_it() {
    let lake = Lake::new("");
    people(&lake);
    let job = format!("cat >/dev/null; {} erase lake/t --key 2", binary().display());
    Outcome::from(
        lake.command(&["pull", "lake/t", "--consumer", "job", "--", "/bin/sh", "-c", &job]).output().unwrap(),
    )
    .ok();
    assert_eq!(lake.select(PULL, "id _change"), json!([[2, "delete"]]));
}

#[test]
fn a_condition_finds_live_rows_deleted_rows_and_dead_letters() {
    let lake = Lake::new("");
    let mut topic = people(&lake);
    topic.delete(json!([2, null, 0])).upsert(json!([8, "888@example.com", "bad"]));
    lake.ingest(topic.upsert(json!([9, "999@example.com", "bad"]))).ok();
    for id in [1, 2, 8] {
        erase_where(&lake, &["lake/t"], &format!("email = '{id}{id}{id}@example.com'")).ok();
    }
    assert_in_no_file(&lake, &["111@example", "222@example", "888@example"]);
    assert_eq!(lake.select("read TABLE", "id"), json!([[3], [4]]));
    assert_eq!(lake.select("dead-letters list TABLE", "offset"), json!([[7]]));
    erase_where(&lake, &["lake/t"], "mail = 'x'").fails(2, &["`mail`"]);
}

#[test]
fn a_condition_over_a_warehouse_reaches_each_table_that_has_its_column() {
    let lake = Lake::new("[[table]]\ntopic = \"orders\"\n[[table]]\ntopic = \"products\"");
    people(&lake);
    let mut orders = Topic::new("id:int64 email:string").named("orders");
    lake.ingest(orders.upsert(json!([7, "111@example.com"])).upsert(json!([8, "other"]))).ok();
    lake.ingest(Topic::new("id:int64").named("products").upsert(json!([1]))).ok();
    erase_where(&lake, &["--config", "varved.toml"], "email = '111@example.com'").ok();
    assert_in_no_file(&lake, &["111@example"]);
    assert_eq!(
        [lake.select("read lake/orders", "id"), lake.select("read lake/products", "id")],
        [json!([[8]]), json!([[1]])]
    );
}

#[test]
fn an_anonymised_row_stays_without_its_old_versions() {
    Lake::of_both_types("", |lake| {
        let mut topic = people(lake);
        lake.run(PULL).ok();
        lake.ingest(topic.upsert(json!([1, "anonymous", 0]))).ok();
        lake.run("erase TABLE --key 1 --old-versions").ok();
        assert_eq!(lake.select(PULL, "id email _change"), json!([[1, "anonymous", "upsert"]]));
        lake.run("seek TABLE --earliest").ok();
        lake.ingest(topic.upsert(json!([1, "anonymous", 1]))).ok();
        assert_eq!(lake.rows()[0], json!([1, "anonymous", 1]));
        assert_in_no_file(lake, &["111@example"]);
    });
}

#[test]
fn an_erasure_reaches_a_derived_table_that_knows_its_source_by_a_former_name() {
    let lake = Lake::new("[[table]]\nname = \"copy\"\nsql = \"SELECT id, email FROM t\"\nkey = [\"id\"]");
    people(&lake);
    lake.run("rename TABLE u").ok();
    lake.run("erase lake/u --key 1").ok();
    assert_in_no_file(&lake, &["111@example"]);
}

#[test]
fn a_file_of_keys_is_read_as_a_spreadsheet_saves_it() {
    let uuid = |number: u32| format!("aaaaaaaa-0000-0000-0000-{number:012}");
    let lake = Lake::new("");
    let mut topic = Topic::new("id:string");
    for number in 1..=4 {
        topic.upsert(json!([uuid(number)]));
    }
    lake.ingest(&topic).ok();
    let lines = format!("\"{}\"\r\n{},\r\n,\r\n{}\r\nnobody\r\n", uuid(1), uuid(2), uuid(3).to_uppercase());
    for file in [lines.clone(), format!("Requests of May\r\n\r\nID\r\n{lines}")] {
        lake.write("keys.csv", file);
        let report = lake.run("erase TABLE --keys-from keys.csv --dry-run").stderr;
        assert!(
            report.contains("3 live row(s);") && report.contains("1 key(s) are of no") && report.contains("nobody"),
            "{report}"
        );
    }

    let lake = Lake::new("");
    let mut topic = Topic { key_columns: 2, ..Topic::new("order_id:int64 line:int32") };
    lake.ingest(topic.upsert(json!([7, 1])).upsert(json!([7, 2])).upsert(json!([8, 1])).delete(json!([8, 1]))).ok();
    lake.write("keys.csv", "7;2\n");
    lake.run("erase TABLE --keys-from keys.csv").fails(2, &["line 1", "order_id, line"]);
    lake.write("keys.csv", "Line;Asked by;Order_ID\n2;ada;7\n1;bob;8\n");
    assert!(lake.run("erase TABLE --keys-from keys.csv").stderr.contains("1 live row(s), 1 deleted row(s)"));
    assert_eq!(lake.rows(), json!([[7, 1]]));
}
