//! Every name in a table's settings is checked against its columns before it is stored, and by `validate`.

use serde_json::json;

use crate::support::{Broker, Lake, Topic};

const VALIDATE: &str = "validate --config varved.toml";

fn counters() -> Topic {
    let mut topic = Topic::new("id:int64 name:string version:int32");
    topic.upsert(json!([1, "a", 1]));
    topic
}

const UNUSABLE: [(&str, &[&str]); 7] = [
    ("rollup = { id = \"sum\" }", &["`rollup`", "`id`", "key"]),
    ("rollup = { name = \"sum\" }", &["`rollup`", "`name`", "string"]),
    ("rollup = { verison = \"max\" }", &["`rollup`", "nearest is `version`"]),
    ("ordering_field = \"verison\"", &["`ordering_field`", "nearest is `version`"]),
    ("ordering_field = \"Version\"", &["`ordering_field`", "nearest is `version`"]),
    ("raw = \"nmae\"", &["`raw`", "nearest is `name`"]),
    ("exclude = \"nmae\"", &["`exclude`", "`nmae`", "`name`"]),
];

#[test]
fn a_setting_that_cannot_work_stops_a_new_table() {
    for (setting, words) in UNUSABLE {
        let lake = Lake::new(setting);
        lake.ingest(&counters()).fails(1, words);
        assert_eq!(lake.rows(), json!([]), "{setting}");
    }
}

#[test]
fn a_table_with_rows_refuses_it_and_does_not_store_it() {
    let lake = Lake::new("");
    let mut topic = counters();
    lake.ingest(&topic).ok();
    topic.upsert(json!([1, "b", 2]));
    for (setting, words) in UNUSABLE {
        lake.configure(setting);
        lake.run(VALIDATE).fails(2, words);
        lake.ingest(&topic).fails(2, words);
    }
    lake.configure("key = \"idd\"");
    lake.ingest(&topic).fails(2, &["`key`", "nearest is `id`"]);
    lake.configure("");
    lake.run(VALIDATE).ok();
    lake.expect(&topic, json!([[1, "b", 2]]));
}

#[test]
fn validate_checks_a_topics_first_records() {
    let broker = Broker::with_topics(&["t"]);
    broker.send(&mut counters());
    let lake = Lake::new(&broker.config("ordering_field = \"version\""));
    assert!(lake.run(VALIDATE).stderr.contains("next records fit"));
    for (setting, words) in [UNUSABLE[0], UNUSABLE[3], UNUSABLE[5], ("key = \"idd\"", &["`idd`"])] {
        lake.configure(&broker.config(setting));
        lake.run(VALIDATE).fails(2, words);
    }
    assert!(!lake.table_path().exists());
}

#[test]
fn under_a_pattern_a_name_may_be_another_tables_unless_it_is_a_slip() {
    let lake = Lake::new("");
    let configure = |setting: &str| {
        lake.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\ntopic_pattern = \"t.*\"\n{setting}"))
    };
    for setting in ["raw = \"nmae\"", "rollup = { Version = \"max\" }"] {
        configure(setting);
        lake.ingest(&counters()).fails(1, &["the nearest is"]);
    }
    configure("raw = \"location\"\nrollup = { clicks = \"sum\" }");
    lake.expect(&counters(), json!([[1, "a", 1]]));
}

#[test]
fn a_wrong_word_is_answered_with_those_allowed() {
    let cases = [
        ("type = \"append\"", "`merge-on-read` or `copy-on-write`"),
        ("format = \"append\"", "`debezium`"),
        ("on_bad_record = \"append\"", "`dead-letter` or `stop`"),
        ("compact_on = \"append\"", "`spark`"),
        ("decimals = \"append\"", "`base64`"),
        ("rollup = { n = \"append\" }", "`sum`, `min`"),
        ("[registry]\nurl = \"http://127.0.0.1:1\"\nkind = \"append\"", "`confluent`"),
    ];
    for (setting, allowed) in cases {
        Lake::new(setting).run(&format!("{VALIDATE} --offline")).fails(2, &["`append`", allowed]);
    }
}
