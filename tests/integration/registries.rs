//! What schema registries really answer: references, contexts, and a 404 that is not theirs.

use serde_json::{Value, json};

use crate::support::{Lake, Server, Topic};

fn lake(server: &Server, kind: &str) -> Lake {
    Lake::new(&format!("key = \"id\"\n[registry]\nurl = \"{}\"\nkind = \"{kind}\"", server.url))
}

/// One record, of the schema with the id 7.
fn topic(datum: &[u8]) -> Topic {
    Topic::new("").raw(None, Some(&[&[0, 0, 0, 0, 7], datum].concat())).clone()
}

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields: Vec<Value> = fields.iter().map(|(name, of)| json!({"name": name, "type": of})).collect();
    json!({"type": "record", "name": name, "namespace": "shop", "fields": fields})
}

fn longs(names: [&str; 2]) -> (u16, String) {
    (200, json!({"schema": record("Row", &names.map(|name| (name, json!("long")))).to_string()}).to_string())
}

#[test]
fn apicurios_references_are_followed_to_any_depth() {
    let server = Server::start(|path, _| {
        let reference = |name: &str| json!({"groupId": null, "artifactId": name, "version": "1", "name": name});
        let row = json!(["null", "shop.Value"]);
        let answer = match path.split('?').next().unwrap() {
            "/ids/contentIds/7" => {
                record("Envelope", &[("before", row.clone()), ("after", row), ("op", json!("string"))])
            }
            "/ids/contentIds/7/references" => json!([reference("shop.Value"), reference("shop.Value")]),
            "/groups/default/artifacts/shop.Value/versions/1/content" => {
                record("Value", &[("id", json!("long")), ("at", json!("Point"))])
            }
            "/groups/default/artifacts/shop.Value/versions/1/references" => json!([reference("a point")]),
            "/groups/default/artifacts/a%20point/versions/1/content" => record("Point", &[("x", json!("long"))]),
            _ => return (404, json!({"status": 404, "name": "ArtifactNotFoundException"}).to_string()),
        };
        (200, answer.to_string())
    });
    lake(&server, "apicurio-3").expect(&topic(&[0, 2, 2, 10, 2, b'c']), json!([[1, {"x": 5}]]));
}

#[test]
fn a_schema_is_found_in_the_context_of_its_topic() {
    let server = Server::start(|path, _| match path {
        "/schemas/ids/7?subject=t-value" => longs(["id", "v"]),
        "/schemas/ids/7?subject=u-value" => longs(["id", "w"]),
        _ => longs(["v", "id"]),
    });
    let lake = lake(&server, "confluent");
    lake.configure(&format!(
        "key = \"id\"\n[[table]]\ntopic = \"u\"\nkey = \"id\"\n[registry]\nurl = \"{}\"",
        server.url
    ));
    let mut both = topic(&[2, 4]).named("u");
    lake.ingest(both.raw(None, Some(&[0, 0, 0, 0, 7, 2, 6]))).ok();
    assert_eq!(lake.json("read lake/t"), [json!({"id": 1, "v": 2})]);
    assert_eq!(lake.json("read lake/u"), [json!({"id": 1, "w": 3})]);
}

#[test]
fn a_404_that_is_not_the_registrys_own_is_waited_out() {
    let server = Server::start(|_, number| match number {
        0 => (404, "<html>Not Found</html>".into()),
        1 => (404, json!({"error_code": 404, "message": "HTTP 404 Not Found"}).to_string()),
        _ => longs(["id", "v"]),
    });
    lake(&server, "confluent").expect(&topic(&[2, 4]), json!([[1, 2]]));
}

#[test]
fn a_wrong_path_fails_the_check_and_an_empty_registry_passes() {
    for (kind, body, is_registry) in [
        ("confluent", json!({"error_code": 404}), false),
        ("confluent", json!({"error_code": 40403}), true),
        ("apicurio-3", json!({"status": 404, "name": "NotFoundException"}), false),
        ("apicurio-3", json!({"status": 404, "name": "ArtifactNotFoundException"}), true),
    ] {
        let server = Server::start(move |_, _| (404, body.to_string()));
        let outcome = lake(&server, kind).run("validate --config varved.toml");
        if is_registry {
            outcome.ok();
        } else {
            outcome.fails(1, &["404", "`registry.url`"]);
        }
    }
}

#[test]
fn the_deepest_column_is_stored_from_avro() {
    let deep =
        (0..30).fold(json!("long"), |inner, level| json!(["null", record(&format!("L{level}"), &[("f", inner)])]));
    let row = record("Value", &[("id", json!("long")), ("v", deep)]);
    let schema = record("Envelope", &[("after", json!(["null", row])), ("op", json!("string"))]);
    let server = Server::start(move |_, _| (200, json!({"schema": schema.to_string()}).to_string()));
    let value = (0..30).fold(json!(1), |inner, _| json!({"f": inner}));
    lake(&server, "confluent").expect(&topic(&[&[2; 34][..], b"c"].concat()), json!([[1, value]]));
}
