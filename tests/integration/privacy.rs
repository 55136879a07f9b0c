//! `exclude` and `hash`.

use serde_json::json;

use crate::erasure::{assert_in_no_file, files_with};
use crate::support::{Lake, PLACEHOLDER, Topic, files_in};

const SETTINGS: &str = "exclude = [\"ssn\"]\nhash = [\"email\"]\nhash_key = \"k\"";

fn people() -> Topic {
    Topic::new("id:int64 email:string ssn:string age:int32")
}

#[test]
fn private_values_reach_no_file_no_dead_letter_and_no_log() {
    let (lake, mut topic) = (Lake::new(&format!("commit_records = 1\n{SETTINGS}")), people());
    topic
        .upsert(json!([1, "SECRET@a", "SECRET-1", 30]))
        .upsert(json!([2, "SECRET@a", "SECRET-2", 40]))
        .upsert(json!([2, PLACEHOLDER, "SECRET-2", 41]));
    topic.upsert(json!([3, "SECRET@b", "SECRET-3", "old"])).raw(Some(b"SECRET"), Some(b"{\"ssn\": \"SECRET"));
    let outcome = lake.ingest(&topic);
    assert!(!outcome.stderr.contains("SECRET"));

    let rows = lake.json("read TABLE");
    assert_eq!((rows.len(), rows[0].get("ssn"), &rows[0]["email"]), (2, None, &rows[1]["email"]));
    assert_eq!(rows[0]["email"].as_str().unwrap().len(), 64);
    let letters = lake.json("dead-letters list TABLE");
    let kept = letters[0]["payload"].as_str().unwrap();
    assert!(kept.contains("\"age\":\"old\"") && !kept.contains("SECRET"), "{kept}");
    assert_eq!(
        [&letters[1]["offset"], &letters[1]["key_base64"], &letters[1]["payload_base64"]],
        [&json!(4), &json!(null), &json!(null)]
    );
    for file in files_in(&lake.path("lake")) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("SECRET"), "{file:?}");
    }
    assert_eq!(
        lake.select("dead-letters replay TABLE --config varved.toml", "outcome"),
        json!([["refused"], ["refused"]])
    );
}

#[test]
fn a_hash_is_hmac_sha256_and_its_key_cannot_change() {
    let lake = Lake::new("hash = \"email\"\nhash_key = \"key\"");
    let mut topic = Topic::new("email:string");
    topic
        .upsert(json!(["The quick brown fox jumps over the lazy dog"]))
        .upsert(json!(["gone"]))
        .delete(json!(["gone"]));
    lake.expect(&topic, json!([["f7bc83f430538424b13298e6aa6fb143ef4d59a14946175997479dbc2d1a3cd8"]]));
    lake.configure("hash = \"email\"\nhash_key = \"other\"");
    lake.ingest(&topic).fails(2, &["`hash_key`"]);
}

#[test]
fn a_misspelled_private_column_stops_the_table_before_it_stores_the_real_one() {
    for settings in ["hash = \"emial\"\nhash_key = \"k\"", "exclude = \"snn\""] {
        let lake = Lake::new(settings);
        lake.ingest(people().upsert(json!([1, "a", "b", 1])))
            .fails(1, &[settings.split('"').nth(1).unwrap(), "the columns are"]);
        assert_eq!(lake.rows(), json!([]));
    }
}

fn configure_pattern(lake: &Lake, settings: &str) {
    lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\ntopic_pattern = \"t.*\"\n{settings}"));
}

#[test]
fn private_names_match_in_any_case() {
    for is_pattern in [false, true] {
        let settings = "exclude = \"SSN\"\nhash = \"Email\"\nhash_key = \"k\"";
        let lake = Lake::new(settings);
        if is_pattern {
            configure_pattern(&lake, settings);
        }
        lake.ingest(people().upsert(json!([1, "private-@a", "private-1", 30]))).ok();
        assert_eq!(lake.select("read TABLE", "id ssn age"), json!([[1, null, 30]]));
        assert_in_no_file(&lake, &["private-"]);
    }
}

#[test]
fn a_near_miss_is_refused_under_a_pattern_and_in_a_later_column() {
    for settings in ["exclude = \"emial\"", "exclude = \"e_mail\"", "hash = \"emails\"\nhash_key = \"k\""] {
        let lake = Lake::new("");
        configure_pattern(&lake, settings);
        let mut topic = Topic::new("id:int64 age:int32");
        lake.ingest(topic.upsert(json!([1, 30]))).ok();
        topic.alter("id:int64 age:int32 email:string").upsert(json!([2, "bad", "private-@a"]));
        lake.ingest(topic.upsert(json!([3, 40, "private-@b"]))).fails(1, &["`email` would be stored in the clear"]);
        assert_in_no_file(&lake, &["private-"]);
    }
}

#[test]
fn an_excluded_column_that_is_renamed_stops_the_table() {
    let lake = Lake::new("exclude = \"ssn\"");
    let mut topic = people();
    lake.ingest(topic.upsert(json!([1, "a", "private-1", 30]))).ok();
    topic.alter("id:int64 email:string tax_id:string age:int32").upsert(json!([2, "b", "private-2", 40]));
    lake.ingest(&topic).fails(1, &["`ssn`", "`tax_id`"]);
    lake.configure("exclude = [\"ssn\", \"tax_id\"]");
    lake.expect(&topic, json!([[1, "a", 30], [2, "b", 40]]));
    assert_in_no_file(&lake, &["private-"]);
}

#[test]
fn a_column_that_is_excluded_later_leaves_every_file() {
    let derived = "[[table]]\nname = \"copy\"\nsql = \"SELECT * FROM t\"";
    for table_type in ["merge-on-read", "copy-on-write"] {
        let lake = Lake::new(&format!("type = \"{table_type}\"\n{derived}"));
        let mut topic = people();
        lake.ingest(topic.upsert(json!([1, "a", "private-1", 30])).upsert(json!([2, "b", "private-2", "bad"]))).ok();
        lake.run("savepoint create TABLE old").ok();
        lake.ingest(topic.upsert(json!([1, "a", "private-3", 31]))).ok();
        assert!(files_with(&lake, "private-").len() > 3);

        lake.configure(&format!("type = \"{table_type}\"\nexclude = \"SSN\"\n{derived}"));
        lake.ingest(&topic).ok();
        assert_eq!(lake.rows(), json!([[1, "a", 31]]));
        assert_in_no_file(&lake, &["private-"]);
        assert!(lake.json("dead-letters list TABLE")[0]["payload"].as_str().unwrap().contains("\"age\":\"bad\""));
        lake.run("verify TABLE").ok();

        let timeline = lake.json("timeline TABLE");
        lake.ingest(&topic).ok();
        assert_eq!(lake.json("timeline TABLE"), timeline, "it is done once");
        lake.run("restore TABLE --to old").ok();
        assert_eq!(lake.rows(), json!([[1, "a", 30]]));
    }
}

#[test]
fn so_does_one_that_only_dead_letters_hold() {
    let lake = Lake::new("");
    let mut topic = people();
    lake.ingest(topic.upsert(json!([1, "a", "private-1", "bad"]))).ok();
    lake.configure("exclude = \"ssn\"");
    lake.ingest(topic.upsert(json!([2, "b", "private-2", 40]))).ok();
    assert_eq!(lake.rows(), json!([[2, "b", 40]]));
    assert_eq!(lake.json("dead-letters list TABLE").len(), 1);
    assert_in_no_file(&lake, &["private-"]);
    lake.run("verify TABLE").ok();
}

#[test]
fn a_dropped_column_leaves_the_dead_letters() {
    let lake = Lake::new("");
    lake.ingest(people().upsert(json!([1, "a", null, 30])).upsert(json!([2, "b", "private-2", "bad"]))).ok();
    lake.run("alter TABLE --drop ssn").ok();
    lake.run("clean TABLE --retain 0s").ok();
    assert_eq!(lake.json("dead-letters list TABLE").len(), 1);
    assert_in_no_file(&lake, &["private-"]);
}

#[test]
fn a_new_table_needs_a_hash_key_from_outside_the_warehouse() {
    for settings in ["hash = \"email\"", "hash = \"email\"\nhash_key = \"\""] {
        let lake = Lake::new(settings);
        lake.run("validate --config varved.toml").fails(2, &["`hash_key`"]);
        lake.ingest(people().upsert(json!([1, "a", "b", 1]))).fails(2, &["`hash_key`"]);
    }
}

#[test]
fn a_redacted_letter_is_replayed_whole_or_not_at_all() {
    let settings = |age: &str, exclude: &str| {
        format!(
            "columns = \"id int, tags array<string>, home struct<email: string>, age {age}\"\nexclude = [{exclude}]"
        )
    };
    let lake = Lake::new(&settings("int", "\"email\", \"pin\""));
    let mut topic = Topic::new("");
    for row in [
        json!({"id": 1, "email": "private-", "tags": ["email"], "age": "old"}),
        json!({"id": 2, "email": "private-", "home": {"email": "x"}, "age": "old"}),
        json!({"id": 3, "pin": "private-", "age": "old"}),
    ] {
        topic.raw(Some(json!({"id": row["id"]}).to_string().as_bytes()), Some(row.to_string().as_bytes()));
    }
    lake.ingest(&topic).ok();
    lake.configure(&settings("string, pin string", "\"email\""));
    let outcomes = lake.select("dead-letters replay TABLE --config varved.toml", "offset outcome");
    assert_eq!(outcomes, json!([[0, "stored"], [1, "refused"], [2, "refused"]]));
    assert_eq!(lake.select("read TABLE", "id tags age"), json!([[1, ["email"], "old"]]));
    assert_in_no_file(&lake, &["private-"]);
}

#[test]
fn a_log_line_shows_no_partitions_value() {
    let lake = Lake::new("partition_by = \"email\"");
    let mut topic = people();
    lake.ingest(topic.upsert(json!([1, "private-@a", "b", 1]))).ok();
    std::fs::remove_dir_all(lake.table_path().join(".hoodie/varved/index")).unwrap();
    let log = lake.ingest(topic.upsert(json!([1, "private-@a", "c", 2]))).stderr;
    assert!(log.contains("lost filter") && !log.contains("private-"), "{log}");
}

#[test]
fn an_excluded_column_leaves_a_savepoint_that_has_it_under_an_earlier_name() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64 a:string");
    lake.ingest(topic.upsert(json!([1, "SECRET-1"]))).ok();
    lake.run("alter TABLE --rename a=b").ok();
    lake.run("savepoint create TABLE old").ok();
    lake.run("alter TABLE --rename b=c").ok();
    lake.configure("exclude = [\"c\"]");
    lake.ingest(topic.upsert(json!([2, "SECRET-2"]))).ok();
    assert_in_no_file(&lake, &["SECRET-1", "SECRET-2"]);
}
