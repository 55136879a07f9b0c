//! `varved sql`. What the dialect does is stated in `tests/sql`, which this runs.

use futures::TryStreamExt;
use serde_json::{Value, json};
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};
use tokio::runtime::Runtime;
use varved_core::schema::text::write_json_object;

use crate::support::{Lake, Topic, decimal, files_in, fixture};

/// `orders` has three commits: base files, then logs with updates, a move and a delete, then a log in `us` alone.
fn shop() -> Lake {
    let mut lake = Lake::new(
        "name = \"orders\"\npartition_by = \"region\"\ncompact_after_commits = 0\n[[table]]\ntopic = \"customers\"",
    );
    let mut orders =
        Topic::new("id:int64 region:string customer:int32 total:decimal(8,2) placed:int64/time.MicroTimestamp");
    let order = |id: i64, region: &str, customer: Value, cents| {
        json!([id, region, customer, decimal(cents), id * 86_400_000_000])
    };
    for (id, region, customer) in [(1, "eu", 1), (2, "eu", 2), (3, "us", 1), (4, "us", 3), (5, "asia", 2)] {
        orders.upsert(order(id, region, json!(customer), i128::from(id) * 1000));
    }
    lake.ingest(&orders).ok();
    orders.upsert(order(1, "eu", json!(1), 99_950)).upsert(order(3, "eu", json!(1), 3000)).delete(json!([2]));
    lake.ingest(&orders).ok();
    lake.ingest(orders.upsert(order(6, "us", Value::Null, 625))).ok();
    let mut customers = Topic::new("id:int64 name:string country:string").named("customers");
    lake.ingest(
        customers.upsert(json!([1, "Ada", "GB"])).upsert(json!([2, "Bo", "SE"])).upsert(json!([3, "Cy", "XX"])),
    )
    .ok();
    lake.write("countries.csv", "code,country_name\nGB,Britain\nSE,Sweden\nFR,France\n");
    lake.table = "orders".into();
    lake
}

struct Session(Runtime, varved::Sql);

impl DB for Session {
    type Error = varved::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> varved::Result<DBOutput<DefaultColumnType>> {
        let Some(result) = self.0.block_on(self.1.run(sql))? else { return Ok(DBOutput::StatementComplete(0)) };
        let (columns, mut rows) = (result.columns().to_vec(), Vec::new());
        for batch in self.0.block_on(result.try_collect::<Vec<_>>())? {
            for row in 0..batch.num_rows() {
                let mut text = String::new();
                write_json_object(&mut text, &columns, batch.columns(), row);
                let values: serde_json::Map<String, Value> = serde_json::from_str(&text).unwrap();
                rows.push(
                    values
                        .values()
                        .map(|value| value.as_str().map_or_else(|| value.to_string(), String::from))
                        .collect(),
                );
            }
        }
        Ok(DBOutput::Rows { types: vec![DefaultColumnType::Any; columns.len()], rows })
    }
}

#[test]
fn the_sqllogictest_files_hold() {
    let lake = shop();
    let (commits, warehouse) = (lake.commits(), lake.path("lake"));
    for file in files_in(&fixture("sql")) {
        let script = std::fs::read_to_string(&file).unwrap().replace("$FOLDER/", lake.path("").to_str().unwrap());
        let script = commits
            .iter()
            .zip(1..)
            .fold(script, |script, (instant, number)| script.replace(&format!("$COMMIT{number}"), instant));
        let mut runner = Runner::new(|| async {
            Ok(Session(Runtime::new().unwrap(), varved::Sql::open(warehouse.to_str().unwrap())?))
        });
        runner
            .run_script_with_name(&script, file.to_str().unwrap())
            .unwrap_or_else(|error| panic!("{}", error.display(false)));
    }
}

#[test]
fn filters_leave_files_unread() {
    let lake = shop();
    let commits = lake.commits();
    for (query, scan) in [
        ("SELECT id FROM orders".into(), "files=6/6, columns=[id]"),
        ("SELECT id FROM orders WHERE region = 'asia'".into(), "files=1/6, columns=[id, region]"),
        ("SELECT total FROM orders WHERE id IN (4, 5)".into(), "keys by index=2"),
        ("SELECT id FROM orders_ro WHERE total > 45".into(), "files=1/6"),
        (format!("SELECT id FROM orders WHERE _hoodie_commit_time > '{}'", commits[1]), "files=1/6"),
    ] {
        let plan = lake.sql(&format!("EXPLAIN {query}")).ok();
        assert!(plan.contains(scan), "{query}\n{plan}");
    }
}

#[test]
fn a_sort_larger_than_the_budget_spills() {
    let lake = shop();
    let query = "SELECT count(*) AS n, min(place) AS first FROM (SELECT row_number() OVER (ORDER BY lpad(value::text, 100, 'x') DESC) AS place FROM generate_series(1, 400000))";
    let outcome = lake.command(&["sql", "-w", "lake", "--memory", "64MiB", "-f", "csv", query]).output().unwrap();
    assert_eq!(crate::support::Outcome::from(outcome).ok(), "n,first\n400000,1\n");
}

#[test]
fn the_command_takes_statements_from_a_file_and_names_what_is_wrong() {
    let lake = shop();
    lake.write(
        "q.sql",
        "\u{feff}-- a comment\r\nCREATE VIEW v AS SELECT max(id) AS top FROM orders;\r\nSELECT * FROM v;\r\n",
    );
    assert_eq!(lake.run("sql -w lake --file q.sql -f csv").ok(), "top\n6\n");
    lake.sql("SELECT * FROM order_s").fails(1, &["`order_s`", "`orders`"]);
    lake.sql("SELECT (1").fails(1, &["Expected"]);
}

#[test]
fn a_table_that_is_handed_back_does_not_hide_the_columns_of_the_others() {
    let lake = shop();
    lake.run("hand-back lake/customers").ok();
    let query = "SELECT DISTINCT table_name FROM information_schema.columns WHERE table_schema = 'public'";
    assert_eq!(lake.sql(query).ok(), "{\"table_name\":\"orders\"}\n");
    lake.sql("SELECT * FROM information_schema.tables, customers").fails(1, &["handed back"]);
}

#[test]
fn any_table_that_upsert_makes_can_be_named() {
    let lake = Lake::new("");
    lake.write("rows.csv", "id\n1\n");
    for name in ["sales.2024", "café", "Q1 report", "rows.csv"] {
        let made = lake.command(&["upsert", &format!("lake/{name}"), "rows.csv", "--key", "id"]).output().unwrap();
        assert!(made.status.success());
        for query in [
            format!("SELECT * FROM \"{name}\" WHERE _hoodie_commit_time > ''"),
            format!("SELECT * FROM \"{}\"", name.to_uppercase()),
            format!("SELECT * FROM \"{name}_ro\""),
            format!("SELECT id FROM changes(\"{name}\", 'earliest')"),
            format!("SET hoodie.\"{name}\".consume.mode = 'LATEST'; SELECT id FROM read_optimized(\"{name}\")"),
        ] {
            assert_eq!(lake.sql(&query).ok(), "{\"id\":1}\n", "{query}");
        }
        assert!(lake.sql("SHOW TABLES").ok().contains(name));
        lake.sql(&format!("DROP TABLE \"{name}\"")).fails(1, &["only reads"]);
    }
}

#[test]
fn an_unknown_name_suggests_the_table_that_holds_the_word() {
    let lake = Lake::new("");
    lake.write("rows.csv", "id\n1\n");
    for name in ["shop_public_orders", "shop_public_orders_old", "shop_public_reviews", "shop_public_order_items"] {
        lake.run(&format!("upsert lake/{name} rows.csv --key id")).ok();
    }
    for (written, meant) in
        [("orders", "orders"), ("ordres", "orders"), ("items", "order_items"), ("review", "reviews")]
    {
        lake.sql(&format!("SELECT * FROM {written}")).fails(1, &[&format!("`shop_public_{meant}`")]);
    }
}

#[test]
fn a_budget_of_a_few_bytes_counts_as_the_least() {
    let outcome = Lake::new("").run("sql -w . --memory 64 -f csv VALUES(1)");
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.ok(), "column1\n1\n");
}
