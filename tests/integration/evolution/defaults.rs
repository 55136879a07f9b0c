//! What older rows hold in a new column.

use serde_json::{Value, json};

use super::{define_last, each_remedy_gives, remedies};
use crate::support::{Lake, Server, Topic, decimal};

/// One row, and then another with a new column.
fn adding(column: &str, definition: Value, value: Value) -> Topic {
    let mut topic = Topic::new("id:int64");
    topic.upsert(json!([1])).alter(&format!("id:int64 {column}"));
    define_last(&mut topic, definition).upsert(json!([2, value]));
    topic
}

#[test]
fn a_default_fills_the_stored_rows_and_those_that_come_late() {
    Lake::in_any_commits("", |lake| {
        let mut topic = adding("tier:int32", json!({"optional": false, "default": 3}), json!(5));
        topic.alter("id:int64").on(1).at(50).upsert(json!([3]));
        lake.expect(&topic, json!([[1, 3], [2, 5], [3, 3]]));
    });
}

#[test]
fn a_default_fills_rows_that_are_read_after_the_newer_shape() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 tier:int32");
        define_last(&mut topic, json!({"optional": false, "default": 3})).upsert(json!([1, 5]));
        lake.expect(topic.alter("id:int64").on(1).at(50).upsert(json!([2])), json!([[1, 5], [2, 3]]));
    });
}

#[test]
fn defaults_of_each_type_are_exact() {
    for (column, default, printed) in [
        ("v:boolean", json!(false), json!(false)),
        ("v:int64", json!(0), json!(0)),
        ("v:string", json!("a, \"b\""), json!("a, \"b\"")),
        ("v:double", json!(0.1), json!(0.1)),
        ("v:decimal(10,2)", decimal(-150), json!("-1.50")),
        ("v:int32/time.Date", json!(19_723), json!("2024-01-01")),
    ] {
        let topic = adding(column, json!({"optional": true, "default": default}), json!(null));
        Lake::new("").expect(&topic, json!([[1, printed], [2, null]]));
    }
}

#[test]
fn a_fill_is_in_the_base_files_in_pulls_and_in_restored_rows() {
    Lake::of_both_types("", |lake| {
        let topic = adding("tier:int32", json!({"optional": false, "default": 3}), json!(5));
        lake.ingest(&Topic { records: topic.records[..1].to_vec(), ..topic.clone() }).ok();
        let first = &lake.commits()[0];
        lake.ingest(&topic).ok();
        assert_eq!(lake.select("read TABLE --view read-optimized", "")[0], json!([1, 3]));
        assert_eq!(lake.select(&format!("pull TABLE --since {first}"), "id tier"), json!([[1, 3], [2, 5]]));
        lake.run(&format!("restore TABLE --to {first}")).ok();
        assert_eq!(lake.rows(), json!([[1, 3]]));
    });
}

#[test]
fn a_stand_in_for_a_function_is_never_filled_in() {
    let uuid = json!("76019d1a-ad2e-4b22-96e9-1a6d6543c818");
    for (column, default, value) in [
        ("v:int64/time.MicroTimestamp", json!(0), json!(5)),
        ("v:int64/time.NanoTimestamp", json!(0), json!(5)),
        ("v:string/time.ZonedTimestamp", json!("1970-01-01T00:00:00.000000Z"), json!("2024-01-01T00:00:00Z")),
        ("v:int32/time.Date", json!(0), json!(5)),
        ("v:int64/time.MicroTime", json!(0), json!(5)),
        ("v:string/data.Uuid", json!("00000000-0000-0000-0000-000000000000"), uuid.clone()),
        ("v:string", json!(""), uuid),
    ] {
        let lake = Lake::new("");
        lake.ingest(&adding(column, json!({"default": default}), value))
            .fails(1, &["`v`", "--fill-null v", "offset 1"]);
        assert_eq!(lake.rows(), json!([[1]]), "{column}");
    }
}

#[test]
fn the_user_says_what_a_required_column_with_no_default_holds() {
    let topic = adding("v:int32", json!({"optional": false}), json!(5));
    each_remedy_gives(&topic, &[json!([[1, null], [2, 5]]), json!([[2, 5]])]);
    Lake::new("on_unknown_default = \"null\"").expect(&topic, json!([[1, null], [2, 5]]));

    let lake = Lake::new("");
    remedies(&lake, &topic);
    lake.run("alter TABLE --fill v=many").ok();
    lake.ingest(&topic).fails(1, &["`v` is no int"]);
    lake.run("alter TABLE --fill v=0").ok();
    lake.expect(&topic, json!([[1, 0], [2, 5]]));
}

#[test]
fn a_required_column_is_dropped_with_no_question() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:int32");
        define_last(&mut topic, json!({"optional": false})).upsert(json!([1, 5]));
        lake.expect(topic.alter("id:int64").on(1).upsert(json!([2])), json!([[1, 5], [2, null]]));
    });
}

#[test]
fn avro_has_defaults_too() {
    let amount = json!({"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2});
    let fields = [
        json!({"name": "id", "type": "long"}),
        json!({"name": "tier", "type": ["int", "null"], "default": 3}),
        json!({"name": "fee", "type": amount, "default": "\u{0}\u{96}"}),
        json!({"name": "note", "type": ["null", "string"], "default": null}),
        json!({"name": "code", "type": "int"}),
    ];
    // A schema's id is the number of its fields.
    let server = Server::start(move |path, _| {
        let count: usize = path.split('?').next().unwrap().rsplit('/').next().unwrap().parse().unwrap();
        let schema = json!({"type": "record", "name": "Row", "fields": fields[..count]});
        (200, json!({"schema": schema.to_string()}).to_string())
    });
    let lake = Lake::new(&format!("key = \"id\"\n[registry]\nurl = \"{}\"", server.url));
    let mut topic = Topic::new("");
    topic.raw(None, Some(&[0, 0, 0, 0, 1, 2])).raw(None, Some(&[0, 0, 0, 0, 4, 4, 0, 10, 2, 1, 0]));
    lake.expect(&topic, json!([[1, 3, "1.50", null], [2, 5, "0.01", null]]));
    lake.ingest(topic.raw(None, Some(&[0, 0, 0, 0, 5, 6, 0, 10, 2, 1, 0, 2]))).fails(1, &["--fill-null code"]);
}

#[test]
fn a_serial_is_told_from_a_default_of_zero_by_its_first_values() {
    let with_new_column = |op: &str, rows: &[[i64; 2]]| {
        let mut topic = Topic::new("id:int64");
        (1..=6).for_each(|id| _ = topic.event("c", json!([id])));
        define_last(topic.alter("id:int64 n:int32"), json!({"optional": false, "default": 0}));
        rows.iter().for_each(|row| _ = topic.event(op, json!(row)));
        topic
    };
    for serial in
        [with_new_column("c", &[[7, 7], [8, 8]]), with_new_column("u", &[[2, 3]]), with_new_column("d", &[[2, 0]])]
    {
        Lake::in_any_commits("", |lake| lake.ingest(&serial).fails(1, &["--fill-null n", "--fill n=VALUE"]));
    }
    for rows in [&[[7, 0]][..], &[[7, 500]], &[[7, 7], [8, 0]], &[[7, 7], [8, 7]]] {
        let lake = Lake::new("");
        lake.ingest(&with_new_column("c", rows)).ok();
        assert_eq!(lake.rows()[0], json!([1, 0]), "{rows:?}");
    }
}

#[test]
fn a_mysql_default_that_keeps_its_escapes_is_not_filled_in() {
    for (default, is_filled) in [("plain", true), ("it''s", false), ("a\\\\b", false)] {
        let mut topic = Topic::new("id:int64");
        topic.source_extras["server_id"] = 1.into();
        topic.upsert(json!([1])).alter("id:int64 note:string");
        define_last(&mut topic, json!({"default": default})).upsert(json!([2, "x"]));
        let lake = Lake::new("");
        if is_filled {
            lake.expect(&topic, json!([[1, default], [2, "x"]]));
        } else {
            lake.ingest(&topic).fails(1, &["note", "--fill"]);
        }
    }
}
