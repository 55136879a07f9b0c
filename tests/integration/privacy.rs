//! `exclude` and `hash`.

use serde_json::json;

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
