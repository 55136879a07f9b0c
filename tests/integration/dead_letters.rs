//! Records that cannot be stored.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::json;

use crate::support::{Lake, Topic};

#[test]
fn each_bad_record_is_kept_with_its_reason_and_spoils_no_other() {
    let mut topic = Topic::new("id:int64 n:int32");
    let (key, good) = (topic.key(&json!([9])), topic.value("c", &json!([9, 1])));
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let cases = [
        (Some(&key), good[..good.len() - 20].to_vec(), "invalid JSON"),
        (None, good.clone(), "key is null"),
        (Some(&key), b"{\"a\": \"\xff\"}".to_vec(), "UTF-8"),
        (Some(&key), Vec::new(), "invalid JSON"),
        (Some(&key), deep.into(), "deeper than 64"),
        (Some(&key), topic.value("c", &json!([9, 1.9])), "column `n`"),
        (Some(&key), topic.value("c", &json!([9, 1i64 << 40])), "32 bits"),
        (Some(&key), topic.value("c", &json!([null, 1])), "key is null"),
        (Some(&key), topic.value("x", &json!([9, 1])), "`op`"),
    ];
    for (id, (key, value, _)) in cases.iter().enumerate() {
        topic.raw(key.map(Vec::as_slice), Some(value)).upsert(json!([id % 2, id]));
    }
    Lake::in_any_commits("", |lake| {
        lake.ingest(&topic).ok();
        assert_eq!((lake.rows(), lake.offsets()), (json!([[0, 8], [1, 7]]), vec![18]));
        let letters = lake.json("dead-letters list TABLE");
        assert_eq!(letters.len(), cases.len());
        for (number, (letter, (_, value, reason))) in letters.iter().zip(&cases).enumerate() {
            assert!(letter["reason"].as_str().unwrap().contains(reason), "{}", letter["reason"]);
            assert_eq!(
                [&letter["topic"], &letter["offset"], &letter["payload_base64"]],
                [&json!("t"), &json!(2 * number), &json!(BASE64.encode(value))]
            );
        }
    });
}

#[test]
fn a_record_past_the_size_limit_is_refused() {
    let (lake, mut topic) = (Lake::new("on_bad_record = \"stop\""), Topic::new(""));
    lake.ingest(topic.raw(None, Some(&vec![b' '; (16 << 20) + 1]))).fails(1, &["16 MiB"]);
}

#[test]
fn on_bad_record_stop_commits_up_to_the_record_and_seek_goes_past_it() {
    Lake::in_any_commits("on_bad_record = \"stop\"", |lake| {
        let mut topic = Topic::new("id:int64");
        lake.ingest(topic.upsert(json!([1])).raw(None, Some(b"?")).upsert(json!([2])))
            .fails(1, &["table t stopped", "partition 0 offset 1"]);
        assert_eq!(lake.rows(), json!([[1]]));
        lake.run("seek TABLE --to 0:2").ok();
        lake.expect(&topic, json!([[1], [2]]));
    });
}

#[test]
fn a_table_stops_when_nine_records_in_ten_are_bad() {
    let topic = |good_every: usize| {
        let mut topic = Topic::new("id:int64");
        (0..2000).for_each(|id| {
            _ = if id % good_every == 0 { topic.upsert(json!([id])) } else { topic.raw(None, Some(b"?")) }
        });
        topic
    };
    Lake::new("").ingest(&topic(8)).ok();
    let lake = Lake::new("");
    lake.ingest(&topic(12)).fails(1, &["table t stopped", "900 of its last 1000", "invalid JSON"]);
    assert_eq!((lake.offsets(), lake.json("dead-letters list TABLE").len()), (vec![1], 0));
}

#[test]
fn a_replay_stores_what_is_mended_and_skips_keys_that_changed_since() {
    Lake::in_any_commits("columns = \"id bigint, v string\"", |lake| {
        let mut topic = Topic::new("");
        let records = [
            (1, "\"new\":1"),
            (2, "\"new\":2"),
            (3, "\"new\":3"),
            (4, "\"v\":[]},"),
            (2, "\"v\":\"later\""),
            (5, "\"v\":\"e\""),
        ];
        for (id, rest) in records {
            topic.raw(Some(format!("{{\"id\":{id}}}").as_bytes()), Some(format!("{{\"id\":{id},{rest}}}").as_bytes()));
        }
        lake.ingest(topic.raw(Some(b"{\"id\":3}"), None)).ok();
        assert_eq!(
            lake.select("dead-letters replay TABLE", "outcome"),
            json!([["refused"], ["refused"], ["refused"], ["refused"]])
        );

        lake.configure("columns = \"id bigint, v string, new int\"");
        let report = lake.select("dead-letters replay TABLE --config varved.toml", "offset outcome");
        assert_eq!(report, json!([[0, "stored"], [1, "skipped"], [2, "skipped"], [3, "refused"]]));
        assert_eq!(lake.rows(), json!([[1, null, 1], [2, "later", null], [5, "e", null]]));
        assert_eq!((lake.select("dead-letters list TABLE", "offset"), lake.offsets()), (json!([[3]]), vec![7]));
    });
}
