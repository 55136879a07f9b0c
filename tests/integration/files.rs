//! Files of saved records, as people save them.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Lake, Outcome, Topic};

const INGEST: &str = "ingest --config varved.toml records";

fn two_rows() -> Topic {
    Topic::new("id:int64").upsert(json!([1])).upsert(json!([2])).clone()
}

#[test]
fn a_bom_crlf_blank_lines_and_no_last_newline_are_fine() {
    let lake = Lake::new("");
    lake.write("records", format!("\u{feff}{}", two_rows().lines().replace('\n', "\r\n \r\n\r\n").trim_end()));
    lake.run(INGEST).ok();
    assert_eq!(lake.rows(), json!([[1], [2]]));
}

#[test]
fn stdin_is_read() {
    let lake = Lake::new("");
    let mut child = lake
        .command(&["ingest", "--config", "varved.toml", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(two_rows().lines().as_bytes()).unwrap();
    Outcome::from(child.wait_with_output().unwrap()).ok();
    assert_eq!(lake.rows(), json!([[1], [2]]));
}

#[test]
fn a_bad_line_is_named_and_the_lines_before_it_are_kept() {
    let cases = [
        ("{\"topic\": \"t\", \"partition\": 0, \"off", "EOF"),
        ("{\"topic\": \"t\", \"partition\": 0, \"payload\": null}", "`offset`"),
        ("{\"topic\": \"t\", \"partition\": 0, \"offset\": 2, \"key\": \"1\"}", "`payload`"),
        ("{\"topic\": \"t\", \"partition\": 0, \"offset\": -2, \"payload\": null}", "count from 0"),
        ("{\"topic\": \"t\", \"partition\": 0, \"offset\": 2, \"payload\": {}}", "a string or null"),
        ("{\"topic\": \"t\", \"partition\": 0, \"offset\": 2, \"payload_base64\": \"!\"}", "base64"),
    ];
    for (line, cause) in cases {
        let lake = Lake::new("");
        lake.write("records", format!("{}\n{line}\n", two_rows().lines()));
        lake.run(INGEST).fails(1, &["records line 4", cause]);
        assert_eq!(lake.rows(), json!([[1], [2]]));
    }
}

#[test]
fn records_out_of_order_are_not_dropped_in_silence() {
    let mut topic = two_rows();
    topic.records.reverse();
    Lake::new("").ingest(&topic).fails(1, &["line 2", "offset 0", "comes after offset 1"]);
}

#[test]
fn a_missing_or_cut_file_is_named() {
    let lake = Lake::new("");
    lake.run(INGEST).fails(1, &["cannot read records"]);
    lake.write("records", &std::fs::read(crate::support::fixture("streams/pg-ddl/records.jsonl.gz")).unwrap()[..2000]);
    lake.run(INGEST).fails(1, &["records line"]);
}

#[test]
fn two_topics_that_make_one_name_do_not_share_a_table() {
    let (mut lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.write("varved.toml", "warehouse = \"lake\"\n[[table]]\ntopic_pattern = \"a.*\"");
    for (id, name) in ["a.b", "a_b", "__debezium-heartbeat.a"].into_iter().enumerate() {
        topic.name = name.into();
        topic.upsert(json!([id]));
    }
    lake.ingest(&topic).fails(1, &["table a_b stopped", "a.b", "a_b", "`name`"]);
    lake.table = "a_b".into();
    assert_eq!(lake.json("read TABLE").len(), 1);
}
