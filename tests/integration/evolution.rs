//! Changes of columns in the source: defaults, renames, columns that come back, and new types and keys.

mod alter;
mod conversions;
mod defaults;
mod renames;
mod types;

use serde_json::{Value, json};

use crate::support::{Lake, Topic, fixture};

/// Gives the topic's last column more of a Connect schema, such as a default.
fn define_last(topic: &mut Topic, more: Value) -> &mut Topic {
    let field = topic.columns.last_mut().unwrap().as_object_mut().unwrap();
    field.extend(more.as_object().unwrap().clone());
    topic
}

/// Makes the next record one of MySQL's, which can add a column anywhere.
fn in_binlog(topic: &mut Topic, pos: i64) -> &mut Topic {
    topic.source = Some(json!({"ts_ms": topic.time_ms, "file": "binlog.000002", "pos": pos, "row": 0}));
    topic
}

/// Ingests a topic that stops the table, and returns the commands that the error offers.
#[track_caller]
fn remedies(lake: &Lake, topic: &Topic) -> Vec<String> {
    let outcome = lake.ingest(topic);
    assert_eq!(outcome.code, Some(1), "{}", outcome.stderr);
    let quoted = outcome.stderr.lines().last().unwrap().split('`');
    quoted.filter_map(|text| text.strip_prefix("varved ")).map(String::from).collect()
}

/// Runs each command that a stop offers, on a table of its own, and checks the rows that it leads to.
#[track_caller]
fn each_remedy_gives(topic: &Topic, results: &[Value]) {
    for (number, rows) in results.iter().enumerate() {
        for records in [1, 1000] {
            let lake = Lake::new(&format!("commit_records = {records}"));
            let commands = remedies(&lake, topic);
            assert_eq!(commands.len(), results.len(), "{commands:?}");
            lake.run(&commands[number]).ok();
            if commands[number].starts_with("resync") {
                // No snapshot follows in these topics, so the records from the stop on are declared to be one.
                lake.run("resync TABLE --finish").ok();
            }
            lake.expect(topic, rows.clone());
        }
    }
}

fn header(lake: &Lake) -> String {
    lake.run("read TABLE -f csv").ok().lines().next().unwrap().into()
}

#[test]
fn reported_changes_of_columns_give_the_sources_rows() {
    for (name, rows) in [
        ("column-added-again", json!([[1, null], [2, null], [3, "new"]])),
        ("rename-by-case", json!([[1, "a"], [2, "b"]])),
        ("decimal-to-text", json!([[1, "1.50"], [2, "NAN"]])),
        ("key-widens", json!([["1", "b"], ["18446744073709551615", "c"]])),
    ] {
        let lines = std::fs::read_to_string(fixture(&format!("reports/{name}.jsonl"))).unwrap();
        let topic = Topic { records: lines.lines().map(|line| line.parse().unwrap()).collect(), ..Topic::new("") };
        Lake::in_any_commits("", |lake| lake.expect(&topic, rows.clone()));
    }
}

#[test]
fn a_column_that_is_added_again_has_none_of_the_old_values_in_any_order_of_reading() {
    let shapes = ["id:int64 v:string", "id:int64", "id:int64 v:string"];
    let rows = [json!([1, "old"]), json!([2]), json!([3, "new"])];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        println!("in the order {order:?}");
        let mut topic = Topic::new("");
        for step in order {
            topic.alter(shapes[step]).on(step as i32).at(100 + step as i64).upsert(rows[step].clone());
        }
        for records in [1, 1000] {
            Lake::new(&format!("commit_records = {records}")).expect(&topic, json!([[1, null], [2, null], [3, "new"]]));
        }
    }
}

#[test]
fn a_column_that_is_added_again_can_have_another_type_and_a_default() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:string");
        topic.upsert(json!([1, "old"])).alter("id:int64").upsert(json!([2])).alter("id:int64 v:int32");
        define_last(&mut topic, json!({"default": 7})).upsert(json!([3, 1]));
        topic.alter("id:int64 v:string").on(1).at(50).upsert(json!([4, "late"]));
        lake.expect(&topic, json!([[1, 7], [2, 7], [3, 1], [4, 7]]));
    });
}

#[test]
fn records_that_are_sent_again_across_a_change_drop_nothing() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64");
        topic.upsert(json!([1])).alter("id:int64 v:string").upsert(json!([2, "a"])).upsert(json!([3, "b"]));
        topic.alter("id:int64").at(100).upsert(json!([1])).alter("id:int64 v:string").upsert(json!([2, "a"]));
        lake.expect(&topic, json!([[1, null], [2, "a"], [3, "b"]]));
    });
}

#[test]
fn without_positions_a_column_that_comes_back_is_a_question() {
    let mut topic = Topic::new("id:int64 v:string");
    topic.source = Some(json!({"db": "shop"}));
    topic.upsert(json!([1, "old"])).alter("id:int64").upsert(json!([2]));
    topic.alter("id:int64 v:string").upsert(json!([3, "new"]));
    let results = [json!([[1, null], [2, null], [3, "new"]]), json!([[1, "old"], [2, null], [3, "new"]])];
    each_remedy_gives(&topic, &results);
    for (answer, rows) in ["add", "keep"].into_iter().zip(results) {
        Lake::new(&format!("on_returning_column = \"{answer}\"")).expect(&topic, rows);
    }
}

#[test]
fn shards_that_add_a_column_at_different_times_keep_their_values() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("");
        let mut send = |shard: &str, columns: &str, row: Value| {
            topic.source = Some(json!({"ts_ms": topic.time_ms, "lsn": topic.lsn, "table": shard}));
            topic.alter(columns).upsert(row);
        };
        send("a", "id:int64 v:string", json!([1, "x"]));
        send("b", "id:int64", json!([2]));
        send("a", "id:int64 v:string", json!([3, "y"]));
        lake.expect(&topic, json!([[1, "x"], [2, null], [3, "y"]]));
    });
}

#[test]
fn a_table_stops_at_the_limit_of_columns() {
    let columns = |count: usize| (0..count).map(|number| format!("c{number}:int32 ")).collect::<String>();
    let mut topic = Topic::new(&columns(4200));
    topic.upsert(vec![1; 4200].into());
    topic.columns.truncate(1);
    topic.columns.extend(Topic::new(&columns(5001)).columns.split_off(4200));
    let lake = Lake::new("on_replaced_column = \"add\"");
    lake.ingest(topic.upsert(vec![2; 802].into())).fails(1, &["5001 columns", "limit is 5000", "offset 1"]);
}

#[test]
fn the_deepest_column_of_each_kind_is_stored_and_rewritten() {
    type Nest = fn(Value, Value) -> [Value; 2];
    let kinds: [Nest; 3] = [
        |mut of, value| {
            of["field"] = "v".into();
            [json!({"type": "struct", "fields": [of]}), json!({"v": value})]
        },
        |of, value| [json!({"type": "array", "items": of}), json!([value])],
        |of, value| [json!({"type": "map", "keys": {"type": "string"}, "values": of}), json!({"k": value})],
    ];
    for nest in kinds {
        let leaf = [json!({"type": "int32"}), json!(7)];
        let [of, value] = (0..30).fold(leaf, |[of, value], _| nest(of, value));
        let lake = Lake::new("commit_records = 1");
        let mut topic = Topic::new("id:int64 part:int32 v:struct");
        define_last(&mut topic, of).upsert(json!([1, 0, value])).upsert(json!([2, 0, value]));
        lake.ingest(&topic).ok();
        lake.run("alter TABLE --partition-by part").ok();
        lake.expect(&topic, json!([[1, 0, value], [2, 0, value]]));
    }
}
