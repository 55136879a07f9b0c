//! Avro, in each registry's framing.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::json;

use crate::support::{Lake, Server, Topic};

const SCHEMA: &str = r#"{"type": "record", "name": "Row", "fields": [{"name": "id", "type": "long"}, {"name": "v", "type": ["string", "null"]}]}"#;
/// The row (1, "a").
const DATUM: [u8; 4] = [2, 0, 2, b'a'];
const FRAME: [u8; 5] = [0, 0, 0, 0, 7];

fn lake(registry: &str) -> Lake {
    Lake::new(&format!("key = \"id\"\n[registry]\n{registry}"))
}

fn framed(prefix: &[u8]) -> Topic {
    Topic::new("").raw(None, Some(&[prefix, &DATUM].concat())).clone()
}

fn confluent() -> (u16, String) {
    (200, json!({"schema": SCHEMA}).to_string())
}

#[test]
fn every_framing_finds_its_schema() {
    let guid = "/schemas/guids/41414141-4141-4141-4141-414141414141";
    let framings = [
        ("confluent", framed(&FRAME), "/schemas/ids/7"),
        ("confluent", framed(&[]).header("__value_schema_id", "\u{1}AAAAAAAAAAAAAAAA").clone(), guid),
        (
            "apicurio-2",
            framed(&[]).header("apicurio.value.globalId", "\0\0\0\0\0\0\0\u{7}").clone(),
            "/ids/globalIds/7",
        ),
        ("apicurio-2", framed(&[0, 0, 0, 0, 0, 0, 0, 0, 7]), "/ids/globalIds/7"),
        ("apicurio-3", framed(&FRAME), "/ids/contentIds/7"),
    ];
    for (kind, topic, wanted) in framings {
        let server = Server::start(move |path, _| match path.split('?').next() == Some(wanted) {
            true if kind == "confluent" => confluent(),
            true => (200, SCHEMA.into()),
            false => (404, String::new()),
        });
        lake(&format!("url = \"{}\"\nkind = \"{kind}\"", server.url)).expect(&topic, json!([[1, "a"]]));
    }
}

#[test]
fn an_outage_is_waited_out_and_the_password_is_sent_but_never_logged() {
    let server = Server::start(|_, number| if number < 3 { (503, String::new()) } else { confluent() });
    let lake = lake(&format!("url = \"{}\"", server.url.replace("//", "//ann:hunter2@")));
    let outcome = lake.ingest(&framed(&FRAME));
    assert!(
        outcome.stderr.contains("waiting for the schema registry") && !outcome.stderr.contains("hunter2"),
        "{}",
        outcome.stderr
    );
    assert_eq!((lake.rows(), lake.json("dead-letters list TABLE").len()), (json!([[1, "a"]]), 0));
    assert!(server.requests.lock().unwrap()[0].contains(&format!("Basic {}", BASE64.encode("ann:hunter2"))));
}

#[test]
fn an_unknown_schema_is_a_dead_letter_until_the_registry_has_it() {
    let server = Server::start(|_, number| if number == 0 { Server::no_such_schema() } else { confluent() });
    let lake = lake(&format!("url = \"{}\"", server.url));
    lake.ingest(&framed(&FRAME)).ok();
    assert_eq!(
        lake.select("dead-letters list TABLE", "reason"),
        json!([["the registry has no schema at schemas/ids/7"]])
    );
    assert_eq!(lake.select("dead-letters replay TABLE --config varved.toml", "outcome"), json!([["stored"]]));
    assert_eq!(lake.rows(), json!([[1, "a"]]));
}

#[test]
fn a_torn_datum_spoils_no_other() {
    let server = Server::start(|_, _| confluent());
    let lake = lake(&format!("url = \"{}\"", server.url));
    let mut topic = framed(&FRAME);
    topic.raw(None, Some(&[&FRAME[..], &[4, 0, 40, b'b']].concat())).raw(None, Some(&[&FRAME[..], &[6, 2]].concat()));
    lake.ingest(&topic).ok();
    assert_eq!(
        (lake.rows(), lake.select("dead-letters list TABLE", "offset")),
        (json!([[1, "a"], [3, null]]), json!([[1]]))
    );
    assert_eq!(server.requests.lock().unwrap().len(), 1, "a schema is fetched once");
}
