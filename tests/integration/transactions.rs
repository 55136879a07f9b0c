//! The library's transactions, and the ledger that a group's tables share.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use serde_json::json;
use varved::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use varved::arrow::datatypes::Int64Type;
use varved::{CleanOptions, Sql, Table, Transaction};

use crate::support::{Lake, files_in};

/// The tables `a` and `b` of one group, each with the row (1, 0).
async fn pair() -> (Lake, [Table; 2]) {
    let lake = Lake::new("");
    lake.write("first.csv", "id,v\n1,0\n");
    let open = async |name: &str| {
        lake.run(&format!("upsert lake/{name} first.csv --key id --group g")).ok();
        Table::open(lake.path("lake").join(name).to_str().unwrap()).await.unwrap()
    };
    let tables = [open("a").await, open("b").await];
    (lake, tables)
}

fn row(id: i64, v: i64) -> RecordBatch {
    RecordBatch::try_from_iter(
        [("id", id), ("v", v)].map(|(name, value)| (name, Arc::new(Int64Array::from(vec![value])) as ArrayRef)),
    )
    .unwrap()
}

async fn write_both(tables: &[Table; 2], id: i64, v: i64) -> Transaction {
    let mut transaction = Transaction::begin(tables).await.unwrap();
    for table in tables {
        transaction.upsert(table, &row(id, v)).await.unwrap();
    }
    transaction
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_show_together_in_one_entry_or_never() {
    let (lake, tables) = pair().await;
    let both = || [lake.select("read lake/a", ""), lake.select("read lake/b", "")];
    let files = || files_in(&lake.path("lake/a")).len();
    let (before, aborted) = (files(), write_both(&tables, 7, 7).await);
    assert!(files() > before);
    aborted.abort().await.unwrap();
    assert_eq!(files(), before);

    let mut transaction = write_both(&tables, 2, 5).await;
    transaction.upsert(&tables[0], &row(2, 6)).await.unwrap();
    transaction.delete(&tables[0], &row(1, 0)).await.unwrap();
    assert_eq!(both(), [json!([[1, 0]]), json!([[1, 0]])]);
    let since = tables[0].timeline().await.unwrap().pop().unwrap().instant;
    transaction.commit().await.unwrap();
    assert_eq!(both(), [json!([[2, 6]]), json!([[1, 0], [2, 5]])]);
    assert_eq!(
        lake.select(&format!("pull lake/a --since {since}"), "id _change"),
        json!([[1, "delete"], [2, "upsert"]])
    );
    let entries =
        |name: &str| lake.json(&format!("timeline lake/{name}")).into_iter().rev().map(|row| row["entry"].clone());
    assert_eq!(entries("a").take(3).collect::<Vec<_>>(), vec![entries("b").next().unwrap(); 3]);
    ["a", "b"].iter().for_each(|name| _ = lake.run(&format!("verify lake/{name}")).ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_write_and_a_table_of_no_group_are_refused() {
    let (lake, tables) = pair().await;
    let mut transaction = write_both(&tables, 2, 2).await;
    assert!(
        transaction
            .upsert(&tables[0], &row(3, 3).project(&[1]).unwrap())
            .await
            .unwrap_err()
            .to_string()
            .contains("`id`")
    );
    assert!(transaction.commit().await.unwrap_err().to_string().contains("aborted"));
    assert_eq!(lake.select("read lake/b", ""), json!([[1, 0]]));

    lake.run("upsert lake/alone first.csv --key id").ok();
    let alone = Table::open(lake.path("lake/alone").to_str().unwrap()).await.unwrap();
    assert!(Transaction::begin([&alone, &tables[0]]).await.err().unwrap().to_string().contains("not of one group"));
    lake.run("upsert lake/alone first.csv --group g").fails(2, &["not made in it"]);
    lake.run("redirect start lake/a elsewhere").fails(1, &["group"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_query_sees_one_entry_while_rivals_commit() {
    let (lake, tables) = pair().await;
    let write = async |first: i64, tables: [Table; 2]| {
        for v in first..first + 15 {
            write_both(&tables, 1, v).await.commit().await.unwrap();
        }
    };
    let writers =
        [tokio::spawn(write(0, tables.clone())), tokio::spawn(write(100, [tables[1].clone(), tables[0].clone()]))];
    let mut sql = Sql::open(lake.path("lake").to_str().unwrap()).unwrap();
    while writers.iter().any(|writer| !writer.is_finished()) {
        let rows = sql.run("SELECT a.v - b.v FROM a JOIN b USING (id)").await.unwrap().unwrap();
        assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap()[0].column(0).as_primitive::<Int64Type>().values(), &[0]);
    }
    futures::future::try_join_all(writers).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_ledger_is_pruned_once_all_agree_and_an_erasure_does_not_wait() {
    const KEY: i64 = 0x1234_5678_9abc;
    let (lake, tables) = pair().await;
    let mut transaction = write_both(&tables, 2, 2).await;
    transaction.upsert(&tables[0], &row(KEY, 1)).await.unwrap();
    transaction.commit().await.unwrap();
    let shared = || files_in(&lake.path("lake/.varved/groups/g"));
    let has_key = || shared().iter().any(|file| std::fs::read_to_string(file).unwrap().contains(&format!("{KEY:x}")));
    assert!(has_key());
    lake.run(&format!("erase lake/a --key {KEY}")).ok();
    assert!(!has_key());
    assert_eq!(lake.select("pull lake/b --since 2020-01-01", "id"), json!([[1], [2]]));

    let has_early_entry = || shared().iter().any(|file| file.ends_with(format!("ledger/{:020}.json", 5)));
    for table in &tables {
        assert!(has_early_entry());
        table.clean(&CleanOptions::default().retain(Duration::ZERO).archive_after(Duration::ZERO)).await.unwrap();
    }
    assert!(!has_early_entry());
    lake.run("upsert lake/late first.csv --key id --group g").ok();
    lake.run("export lake/b copy").ok();
    for (table, rows) in [("lake/a", 2), ("lake/b", 2), ("lake/late", 1), ("copy", 2)] {
        assert_eq!(lake.json(&format!("pull {table} --since earliest")).len(), rows);
        ["timeline", "clean --retain 0s", "verify"]
            .iter()
            .for_each(|command| _ = lake.run(&format!("{command} {table}")).ok());
    }
}
