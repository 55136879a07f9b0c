//! Batch writes from files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::json;

use crate::support::{Lake, Outcome, Topic, decimal, files_in};

const CLEAN: &str = "id,name,total,day,at,paid\n1,\"Ng, Zoë\",1234.5,2024-01-31,2024-01-31T09:30:00,true\n2,007,0.25,2024-02-01,2024-02-01T21:00:00,false\n3,,,,,\n";

fn upsert(lake: &Lake, content: impl AsRef<[u8]>, flags: &str) -> Outcome {
    lake.write("rows", content);
    lake.run(&format!("upsert TABLE rows {flags}"))
}

#[test]
fn a_file_as_people_save_it_gives_the_rows_of_a_clean_one() {
    let utf16: Vec<u8> =
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [&[u8]; 6] = [
        CLEAN.as_bytes(),
        &utf16,
        "\u{feff}Orders;;\r\n\r\nID;Name;Total;Day;At;Paid;\r\n1;Ng, Zoë;1.234,50;31.01.2024;31.01.2024 9:30;TRUE;\r\n;;;;;;\r\n2;007;0,25;01.02.2024;01.02.2024 21:00;FALSE;\r\n3;;;;;;".as_bytes(),
        "id\tname\ttotal\tday\tat\tpaid\r1\tNg, Zoë\t1,234.50\t1/31/2024\t1/31/2024 9:30 AM\ttrue\r2\t007\t0.25\t2/1/2024\t2/1/2024 9:00 PM\tfalse\r3\t\tNULL\tN/A\t\t\r".as_bytes(),
        "\"id\",\"name\",\"total\",\"day\",\"at\",\"paid\"\n\"1\",\"Ng, Zoë\",\"1234.5\",\"Jan 31, 2024\",\"2024/01/31 09:30\",\"true\"\n\"2\",\"007\",\".25\",\"1 Feb 2024\",\"2024/02/01 21:00\",\"false\"\n\"3\",\"\",\"\",\"\",\"\",\"\"\n".as_bytes(),
        "id, name, total, day, at, paid\n1,\"Ng, Zoë\", 1234.5, 31/01/2024, 2024-01-31 09:30:00, true\n2, \"007\", 0.25, 01/02/2024, 2024-02-01 21:00:00, false\n3, , , , , \n".as_bytes(),
    ];
    let expected = [
        json!({"id": 1, "name": "Ng, Zoë", "total": 1234.5, "day": "2024-01-31", "at": "2024-01-31T09:30:00.000000", "paid": true}),
        json!({"id": 2, "name": "007", "total": 0.25, "day": "2024-02-01", "at": "2024-02-01T21:00:00.000000", "paid": false}),
        json!({"id": 3, "name": null, "total": null, "day": null, "at": null, "paid": null}),
    ];
    for content in saved {
        let lake = Lake::new("");
        for flags in ["--key id", ""] {
            upsert(&lake, content, flags).ok();
            assert_eq!(lake.json("read TABLE"), expected, "{}", String::from_utf8_lossy(content));
        }
    }
}

#[test]
fn a_doubtful_file_names_the_line_and_writes_nothing() {
    let lake = Lake::new("");
    upsert(&lake, "id,day\n1,01/02/2024", "--key id").fails(1, &["line 2", "--date-order"]);
    assert!(!lake.table_path().exists());
    upsert(&lake, CLEAN, "").fails(1, &["--key"]);
    upsert(&lake, CLEAN, "--key id").ok();
    let before = files_in(&lake.table_path());
    let cases: [(&[u8], &[&str]); 14] = [
        (
            b"id,day\n7,2024-01-01\n\n8,01/02/2024",
            &["rows: line 4", "`day`", "2024-02-01 or 2024-01-02", "--date-order"],
        ),
        (b"id,day\n7,13/01/2024\n8,01/13/2024", &["line 3", "unlike"]),
        (b"id,day\n7,13/01/24", &["line 2", "four digits"]),
        (b"id;total\n7;1.234", &["line 2", "--decimal"]),
        (b"id,total\n7,1,5", &["line 2", "3 value(s)"]),
        (b"id,total\n7.5,1", &["line 2", "`7.5`", "long"]),
        (b"id,total\n1.23457E+15,1", &["line 2", "lost digits"]),
        (b"id,name\n7,\"a\nb\"\n,c", &["line 4", "key"]),
        (b"id,name\n7,\"a\n8,b", &["line 2", "quote"]),
        (b"id,name\n7,Zo\xeb", &["line 2", "UTF-8"]),
        (b"id,nmae\n7,a", &["`nmae`", "`name`"]),
        (b"id,name,Name\n7,a,b", &["twice"]),
        (b"7,a\n8,b", &["no header", "id"]),
        (b"{\"id\": 7}\n{\"id\": 8", &["line 2", "JSON"]),
    ];
    for (content, words) in cases {
        upsert(&lake, content, "").fails(1, words);
    }
    upsert(&lake, CLEAN, "--key name").fails(2, &["--key", "`id`"]);
    assert_eq!(files_in(&lake.table_path()), before);
    upsert(&lake, "id;day;total\n1;01/02/2024;1.234", "--date-order mdy --decimal comma").ok();
    assert_eq!(lake.select("read TABLE", "id day total")[0], json!([1, "2024-01-02", 1234.0]));
}

#[test]
fn what_read_and_pull_print_loads_again_in_every_format() {
    let (lake, columns) = (
        Lake::new(""),
        "id bigint,v string,d decimal(30,2),b bytes,t time,l array<int>,m map<string,double>,s struct<x: date>",
    );
    let rows = [
        json!({"id": 1, "v": "", "d": "1234567890123456789012.34", "b": "AAE=", "t": "10:00:00.000001", "l": [1, null], "m": {"k": 1.5}, "s": {"x": "2024-01-01"}}),
        json!({"id": 2, "v": null, "d": null, "b": null, "t": null, "l": null, "m": null, "s": null}),
    ];
    lake.write("rows.jsonl", format!("{}\n\n{{\"ID\": 2}}", rows[0]));
    let load = |table: &str, file: &str| {
        Outcome::from(lake.command(&["upsert", table, file, "--key", "id", "--columns", columns]).output().unwrap())
            .ok()
    };
    load("lake/t", "rows.jsonl");
    for format in ["csv", "jsonl", "parquet"] {
        lake.run(&format!("read TABLE --meta -o out.{format}")).ok();
        lake.write("last", std::fs::read(lake.path(&format!("out.{format}"))).unwrap());
        if format == "parquet" {
            // Parquet holds a time of day as a plain number.
            lake.run("upsert parquet last --key id").ok();
            assert_eq!(lake.select("read parquet", "id v d b l m s"), lake.select("read TABLE", "id v d b l m s"));
        } else {
            load(format, "last");
            assert_eq!(lake.json(&format!("read {format}")), rows);
        }
    }
    lake.run("pull TABLE --consumer copy").ok();
    upsert(&lake, "note,id\nanything,1", "--delete").ok();
    lake.run("pull TABLE --consumer copy -o changes.csv").ok();
    lake.run("upsert csv changes.csv").ok();
    assert_eq!(lake.json("read csv"), rows[1..]);
}

#[test]
fn a_backfill_keeps_to_the_tables_rules_and_leaves_its_offsets() {
    Lake::of_both_types("ordering_field = \"n\"\nhash = \"mail\"\nhash_key = \"k\"\nexclude = \"pin\"", |lake| {
        let mut topic = Topic::new("id:int64 n:int32 mail:string pin:string total:decimal(6,2)");
        lake.ingest(topic.upsert(json!([1, 5, "a@b", "1", decimal(100)]))).ok();
        upsert(lake, "id,n,mail,pin,total\n1,4,old,1,0\n2,4,a@b,1,1.005", "--config varved.toml")
            .fails(1, &["line 3", "decimal(6,2)"]);
        upsert(lake, "id,n,mail,pin,total,extra\n1,4,old,1,0,x\n2,4,a@b,1,1.5,y", "--config varved.toml").ok();
        let hash = lake.json("read TABLE")[0]["mail"].clone();
        lake.expect(
            topic.upsert(json!([3, 1, "a@b", "1", null])),
            json!([[1, 5, hash, "1.00", null], [2, 4, hash, "1.50", "y"], [3, 1, hash, null, null]]),
        );
        assert_eq!(lake.offsets(), [2]);
    });
}

#[test]
fn a_file_with_fewer_columns_leaves_the_others_as_they_are() {
    for table_type in ["merge-on-read", "copy-on-write"] {
        let lake = Lake::new("");
        let flags = format!("--key id --partition-by region --type {table_type}");
        upsert(&lake, "id,region,name,total\n1,eu,a,10\n2,us,b,20\n3,us,c,30", &flags).ok();
        upsert(&lake, "total,id,_change\n11,1,\n,2,\n,3,delete\n33,3,\n44,4,", "").ok();
        let rows = json!([[1, "eu", "a", 11], [2, "us", "b", null], [3, null, null, 33], [4, null, null, 44]]);
        assert_eq!(lake.rows(), rows);

        // Each line of JSON has its own columns, and a later file builds on an earlier one.
        lake.write(
            "first",
            "{\"id\": 1, \"name\": null}\n{\"id\": 2, \"region\": \"eu\"}\n{\"id\": 5, \"name\": \"e\"}",
        );
        lake.write("second", "id,total\n5,55");
        lake.run("upsert TABLE first second").ok();
        upsert(&lake, "id,note\n1,x", "").fails(1, &["`note`", "--columns"]);
        Outcome::from(lake.command(&["upsert", "lake/t", "rows", "--columns", "note string"]).output().unwrap()).ok();
        assert_eq!(
            lake.select("read TABLE", "id region name total note"),
            json!([
                [1, "eu", null, 11, "x"],
                [2, "eu", "b", null, null],
                [3, null, null, 33, null],
                [4, null, null, 44, null],
                [5, null, "e", 55, null]
            ])
        );
        lake.run("verify TABLE").ok();
    }
}

#[test]
fn a_file_that_lacks_a_rolled_up_column_adds_nothing_to_it() {
    let lake = Lake::new("rollup = { n = \"sum\" }");
    lake.ingest(Topic::new("id:int64 n:int64 a:string b:string").upsert(json!([1, 5, "a", "b"]))).ok();
    upsert(&lake, "id,a\n1,new", "").ok();
    assert_eq!(lake.rows(), json!([[1, 5, "new", "b"]]));
}

#[test]
fn a_row_of_totals_is_neither_stored_nor_dropped_on_a_guess() {
    let data = "sku,name,amount\na,x,100\nb,y,200\n";
    let rows = json!([["a", "x", 100], ["b", "y", 200]]);
    for totals in [
        "Total,,300",
        "GRAND TOTAL:,,\"$1,300.00\"\n,,\n",
        "Summe,2 Artikel,300",
        "合计,,300",
        "Total,all products,300",
        "All regions,,300",
        "EU Subtotal,,7\nAverage,,150",
    ] {
        let lake = Lake::new("");
        let sheet = format!("{data}{totals}");
        upsert(&lake, &sheet, "--key sku").fails(1, &["line 4", "--totals skip", "--totals keep"]);
        upsert(&lake, &sheet, "--key sku --totals skip").ok();
        assert_eq!(lake.rows(), rows, "{totals}");
    }

    let lake = Lake::new("");
    upsert(&lake, "id;amount\n1;1,5\n2;2,5\nTotal;4", "--key id --totals skip").ok();
    assert_eq!(lake.rows(), json!([[1, 1.5], [2, 2.5]]));
    let lake = Lake::new("");
    upsert(&lake, format!("{data}Total,,300"), "--key sku --totals keep").ok();
    assert_eq!(lake.rows()[0], json!(["Total", null, 300]));
    upsert(&lake, format!("{data}Total,an oil company,7"), "").ok();
    assert_eq!(lake.rows()[0], json!(["Total", "an oil company", 7]));
}

#[test]
fn an_upsert_of_several_commits_shows_all_its_rows_or_none() {
    let lake = Lake::new("");
    // One commit takes 124 MiB, which is nine of these rows.
    let body = "x".repeat(15 << 20);
    lake.write("first.csv", "id,body\n0,old");
    lake.run("upsert TABLE first.csv --key id").ok();
    let body: ArrayRef = Arc::new(StringArray::from(vec![body]));
    let row = |id: i64| {
        let ids: ArrayRef = Arc::new(Int64Array::from(vec![id]));
        RecordBatch::try_from_iter([("id", ids), ("body", body.clone())]).unwrap()
    };
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let file = File::create(lake.path("rows")).unwrap();
    let mut writer = ArrowWriter::try_new(file, row(0).schema(), Some(properties)).unwrap();
    for id in 0..13 {
        writer.write(&row(id)).and_then(|()| writer.flush()).unwrap();
    }
    writer.close().unwrap();

    let mut killed = lake.command(&["upsert", "lake/t", "rows"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(killed.stderr.take().unwrap()).lines();
    let line = progress.next().unwrap().unwrap();
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert!(line.contains("of 13 rows"), "{line}");
    assert_eq!(lake.sql("SELECT count(*) AS n FROM t").ok(), "{\"n\":1}\n");

    lake.run("upsert TABLE rows").ok();
    assert_eq!(lake.sql("SELECT count(*) AS n FROM t").ok(), "{\"n\":13}\n");
    lake.run("verify TABLE").ok();
}

#[test]
fn a_daemon_takes_on_a_table_that_a_backfill_made() {
    let lake = Lake::new("partition_by = \"v\"");
    upsert(&lake, "id,v\n1,a\n2,a", "--key id --partition-by v").ok();
    lake.expect(Topic::new("id:int32 v:string").upsert(json!([1, "b"])), json!([[1, "b"], [2, "a"]]));
}

#[test]
fn neither_a_busy_stream_nor_backfills_are_starved() {
    let (lake, mut topic) = (Lake::new("commit_records = 1"), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([0]))).ok();
    (1..150).for_each(|id| _ = topic.upsert(json!([id])));
    std::thread::scope(|scope| {
        scope.spawn(|| lake.ingest(&topic).ok());
        for writer in 1..3 {
            let lake = &lake;
            scope.spawn(move || {
                for round in 0..5 {
                    let ids = (0..100).map(|id| format!("{}\n", writer * 10_000 + round * 100 + id));
                    lake.write(&format!("{writer}.csv"), format!("id\n{}", ids.collect::<String>()));
                    lake.run(&format!("upsert TABLE {writer}.csv")).ok();
                }
            });
        }
    });
    assert_eq!((lake.json("read TABLE").len(), lake.offsets()), (1150, vec![150]));
    lake.run("verify TABLE").ok();
}
