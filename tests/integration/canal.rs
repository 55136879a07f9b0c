//! Canal's JSON, and TiCDC's spelling of it.

use serde_json::{Value, json};

use crate::support::{Lake, Topic};

const CANAL: &str = "format = \"canal\"";

fn message(kind: &str, data: Value, old: Value) -> Value {
    json!({"data": data, "database": "shop", "es": 1_790_000_000_000_i64, "id": 1, "isDdl": false,
        "mysqlType": {"id": "int(11)", "v": "varchar(20)"}, "old": old, "pkNames": ["id"], "sql": "", "table": "t",
        "ts": 1_790_000_000_500_i64, "type": kind})
}

fn rows(rows: &[(&str, &str)]) -> Value {
    rows.iter().map(|(id, v)| json!({"id": id, "v": v})).collect()
}

fn insert(data: &[(&str, &str)]) -> Value {
    message("INSERT", rows(data), Value::Null)
}

fn ddl(kind: &str, sql: &str) -> Value {
    json!({"database": "shop", "table": "t", "isDdl": true, "type": kind, "sql": sql, "es": 1_790_000_000_000_i64})
}

fn with(mut message: Value, name: &str, value: Value) -> Value {
    message[name] = value;
    message
}

fn topic(messages: &[Value]) -> Topic {
    let mut topic = Topic::new("");
    for message in messages {
        topic.raw(None, Some(message.to_string().as_bytes()));
    }
    topic
}

#[test]
fn every_row_of_a_message_is_applied_in_order() {
    let messages = [
        ddl("CREATE", "create table t (id int not null primary key, v varchar(20) default 'x')"),
        insert(&[("1", "a"), ("2", "b"), ("3", "c"), ("4", "d")]),
        message("UPDATE", rows(&[("1", "x"), ("1", "y")]), json!([{"v": "a"}, {"v": "x"}])),
        // `UPDATE t SET id = id + 1 WHERE id > 2 ORDER BY id DESC`
        message("UPDATE", rows(&[("5", "d"), ("4", "c")]), json!([{"id": "4"}, {"id": "3"}])),
        message("DELETE", rows(&[("2", "b")]), Value::Null),
        json!({"type": "TIDB_WATERMARK", "isDdl": false, "_tidb": {"watermarkTs": 1}}),
    ];
    Lake::in_any_commits(CANAL, |lake| lake.expect(&topic(&messages), json!([[1, "y"], [4, "c"], [5, "d"]])));
}

#[test]
fn braces_in_a_value_and_escapes_in_a_name_change_nothing() {
    let moved = message("UPDATE", rows(&[("3", "{")]), json!([{"id": "1"}])).to_string();
    let mut topic = topic(&[insert(&[("1", "{")]), insert(&[("2", "},{")])]);
    topic.raw(None, Some(moved.replace(r#"[{"id":"1"}]"#, r#"[{"\u0069d":"1"}]"#).as_bytes()));
    Lake::new(CANAL).expect(&topic, json!([[2, "},{"], [3, "{"]]));
}

#[test]
fn no_commit_splits_a_message() {
    let messages =
        [insert(&[("1", "a"), ("2", "b"), ("3", "c")]), insert(&[("4", "d")]), insert(&[("5", "e"), ("6", "f")])];
    let lake = Lake::new(&format!("{CANAL}\ncommit_records = 2"));
    lake.ingest(&topic(&messages)).ok();
    let counts = lake.commits().into_iter().map(|commit| lake.json(&format!("read lake/t --as-of {commit}")).len());
    assert_eq!(Vec::from_iter(counts), [3, 4, 6]);
}

#[test]
fn a_bad_row_is_a_dead_letter_of_its_own_and_can_be_replayed() {
    let messages = [insert(&[("1", "a"), ("3000000000", "b"), ("3", "c")]), json!({"id": 4}), json!([])];
    let lake = Lake::new(CANAL);
    lake.expect_with_letters(&topic(&messages), json!([[1, "a"], [3, "c"]]), &[0, 1, 2]);
    lake.configure(&format!("{CANAL}\ncolumns = \"id bigint, v string\""));
    lake.run("dead-letters replay lake/t --config varved.toml").ok();
    assert_eq!(lake.rows(), json!([[1, "a"], [3, "c"], [3_000_000_000_i64, "b"]]));
    assert_eq!(lake.select("dead-letters list lake/t", "offset"), json!([[1], [2]]));
}

#[test]
fn a_table_that_stops_at_a_bad_row_stores_none_of_its_message() {
    let messages = [insert(&[("1", "a")]), insert(&[("2", "b"), ("three", "c")])];
    Lake::in_any_commits(&format!("{CANAL}\non_bad_record = \"stop\""), |lake| {
        lake.ingest(&topic(&messages)).fails(1, &["offset 1", "column `id`"]);
        assert_eq!(lake.rows(), json!([[1, "a"]]));
    });
}

#[test]
fn values_take_the_types_of_their_columns() {
    let columns = [
        ("id", "bigint(20) unsigned", "18446744073709551615", json!("18446744073709551615")),
        ("n", "int unsigned zerofill", "04294967295", json!(4_294_967_295_u32)),
        ("price", "decimal(10,2)", "1234.50", json!("1234.50")),
        ("bare", "decimal", "-0.125", json!("-0.125")),
        ("real", "double", "1.0E10", json!(1e10)),
        ("flag", "bit(1)", "1", json!(true)),
        ("state", "enum('new','it''s, paid')", "2", json!("it's, paid")),
        ("tags", "set('a','b','c')", "5", json!("a,c")),
        ("day", "date", "2024-02-29", json!("2024-02-29")),
        ("never", "datetime", "0000-00-00 00:00:00", Value::Null),
        ("at", "datetime(3)", "2024-02-29 01:02:03.004", json!("2024-02-29T01:02:03.004000")),
        ("span", "time", "-100:00:01", json!("-100:00:01.000000")),
        ("blob", "varbinary(4)", "\u{0}\u{ff}", json!("AP8=")),
        ("zip", "char(5)", "00501", json!("00501")),
    ];
    let object =
        |part: fn(&(&str, &str, &str, Value)) -> Value| Value::from_iter(columns.iter().map(|all| (all.0, part(all))));
    let sent = message("INSERT", json!([object(|all| all.2.into())]), Value::Null);
    let lake = Lake::new(CANAL);
    lake.ingest(&topic(&[with(sent, "mysqlType", object(|all| all.1.into()))])).ok();
    assert_eq!(lake.json("read lake/t"), [object(|all| all.3.clone())]);
}

#[test]
fn a_new_column_is_followed_unless_the_source_has_filled_it() {
    let messages = |statement| {
        let wider = message("INSERT", json!([{"id": "2", "v": "b", "w": "7"}]), Value::Null);
        let types = json!({"w": "int", "id": "int", "v": "text"});
        topic(&[insert(&[("1", "a")]), ddl("ALTER", statement), with(wider, "mysqlType", types)])
    };
    let rows = json!([[1, "a", null], [2, "b", 7]]);
    for statement in
        ["alter table t add w int default null comment 'not null'", "ALTER TABLE t ADD w int, MODIFY v text NOT NULL"]
    {
        Lake::new(CANAL).expect(&messages(statement), rows.clone());
    }
    for statement in ["ALTER TABLE `t` ADD COLUMN `w` int DEFAULT '5'", "alter table t add w int not null"] {
        let lake = Lake::new(CANAL);
        lake.ingest(&messages(statement)).fails(1, &["offset 1", "on_unknown_default"]);
        lake.configure(&format!("{CANAL}\non_unknown_default = \"null\""));
        lake.expect(&messages(statement), rows.clone());
    }
}

#[test]
fn a_truncate_empties_the_table() {
    let messages = [insert(&[("1", "a")]), ddl("TRUNCATE", "truncate t"), insert(&[("2", "b")])];
    Lake::in_any_commits(CANAL, |lake| lake.expect(&topic(&messages), json!([[2, "b"]])));
    let lake = Lake::new(CANAL);
    lake.ingest(&topic(&messages[..1])).ok();
    lake.expect(Topic::new("").skip(1).raw(None, Some(messages[1].to_string().as_bytes())), json!([]));
}

#[test]
fn another_tables_rows_are_never_mixed_in() {
    let other = |message| with(message, "table", json!("u"));
    let messages = topic(&[insert(&[("1", "a")]), other(insert(&[("1", "z")])), other(ddl("TRUNCATE", "truncate u"))]);
    Lake::in_any_commits(CANAL, |lake| {
        lake.ingest(&messages).fails(1, &["several source tables", "`source_table`"]);
        lake.configure(&format!("{CANAL}\nsource_table = \"shop.t\""));
        lake.expect(&messages, json!([[1, "a"]]));
    });
}

#[test]
fn a_source_table_that_matches_no_row_is_warned_of() {
    let messages = topic(&[insert(&[("1", "a")])]);
    let log_with = |name: &str| Lake::new(&format!("{CANAL}\nsource_table = \"{name}\"")).ingest(&messages).stderr;
    assert!(log_with("shop.tt").contains("`shop.tt`, of which no row has come yet"));
    assert!(!log_with("shop.t").contains("no row has come"));
}

#[test]
fn ticdcs_rows_that_hold_only_the_key_lose_no_column() {
    let key_alone = |kind| with(message(kind, json!([{"id": "1"}]), Value::Null), "mysqlType", json!({"id": "int"}));
    let messages = [
        with(insert(&[("1", "a"), ("2", "b")]), "_tidb", json!({"commitTs": 469_237_760_000_000_001_u64})),
        with(key_alone("INSERT"), "_tidb", json!({"onlyHandleKey": true})),
        key_alone("DELETE"),
        insert(&[("3", "c")]),
    ];
    Lake::in_any_commits(CANAL, |lake| lake.expect_with_letters(&topic(&messages), json!([[2, "b"], [3, "c"]]), &[1]));
}

#[test]
fn a_dead_letter_keeps_no_excluded_value() {
    let lake = Lake::new(&format!("{CANAL}\nexclude = \"v\""));
    lake.expect_with_letters(&topic(&[insert(&[("1", "secret"), ("two", "secret")])]), json!([[1]]), &[0]);
    assert_eq!(lake.select("dead-letters list lake/t", "payload_base64"), json!([[null]]));
}

#[test]
fn a_dropped_table_that_is_made_again_has_only_its_new_rows() {
    let messages =
        [insert(&[("1", "a")]), ddl("ERASE", "drop table t"), ddl("CREATE", "create table t"), insert(&[("2", "b")])];
    Lake::new(CANAL).expect(&topic(&messages), json!([[2, "b"]]));
}

#[test]
fn a_statement_that_waited_for_an_alter_keeps_its_new_column() {
    let at = |second: i64, message| with(message, "es", json!(1_790_000_000_000 + second * 1000));
    let wider = |id, w| {
        let types = json!({"id": "int", "v": "text", "w": "text"});
        with(message("INSERT", json!([{"id": id, "v": "b", "w": w}]), Value::Null), "mysqlType", types)
    };
    let messages = [at(9, insert(&[("1", "a")])), at(8, wider("3", "x")), at(10, wider("4", "y"))];
    let rows = json!([[1, "a", null], [3, "b", "x"], [4, "b", "y"]]);
    Lake::in_any_commits(CANAL, |lake| lake.expect(&topic(&messages), rows.clone()));
}

#[test]
fn an_update_with_a_bad_row_is_refused_and_replayed_whole() {
    let shift = message("UPDATE", rows(&[("3000000000", "d"), ("4", "c")]), json!([{"id": "4"}, {"id": "3"}]));
    let lake = Lake::new(CANAL);
    lake.expect_with_letters(&topic(&[insert(&[("3", "c"), ("4", "d")]), shift]), json!([[3, "c"], [4, "d"]]), &[1]);
    lake.configure(&format!("{CANAL}\ncolumns = \"id bigint, v string\""));
    lake.run("dead-letters replay lake/t --config varved.toml").ok();
    let rows = lake.rows();
    assert_eq!(rows.as_array().unwrap().len(), 2);
    assert!(
        [json!([4, "c"]), json!([3_000_000_000_i64, "d"])].iter().all(|row| rows.as_array().unwrap().contains(row))
    );
}

#[test]
fn an_erasure_takes_only_the_dead_letters_of_its_key() {
    let bad = |id| json!({"id": id, "v": "11", "undeclared": "x"});
    let messages = [insert(&[("11", "a")]), message("INSERT", json!([bad("8"), bad("11")]), Value::Null)];
    let lake = Lake::new(CANAL);
    lake.expect_with_letters(&topic(&messages), json!([[11, "a"]]), &[1, 1]);
    lake.run("erase lake/t --key 11").ok();
    assert_eq!(lake.json("dead-letters list lake/t").len(), 1);
    lake.run("erase lake/t --key 8").ok();
    assert_eq!(lake.json("dead-letters list lake/t").len(), 0);
}
