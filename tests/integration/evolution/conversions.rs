//! `alter --type`, the settings `types` and `include`, and the list of changes.

use serde_json::json;

use super::remedies;
use crate::support::{Lake, Outcome, Topic, decimal};

fn convert_using(lake: &Lake, column: &str, expression: &str) -> Outcome {
    lake.command(&["alter", "lake/t", "--type", column, "--using", expression]).output().unwrap().into()
}

#[test]
fn a_value_that_does_not_convert_changes_nothing_until_an_expression_converts_it() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64 code:string");
        lake.ingest(topic.upsert(json!([1, "007"])).upsert(json!([2, "n/a"]))).ok();
        lake.run("alter TABLE --type code=int").fails(1, &["`n/a`", "nothing has changed"]);
        convert_using(lake, "code=int", "nullif(cod, 'n/a')").fails(2, &["--using", "cod"]);
        convert_using(lake, "code=int", "nullif(code, 'n/a')").ok();

        // Records from before the source's migration may still be waiting.
        topic.upsert(json!([3, "n/a"])).upsert(json!([4, "4"])).alter("id:int64 code:int32").upsert(json!([5, 5]));
        lake.expect(&topic, json!([[1, 7], [2, null], [3, null], [4, 4], [5, 5]]));
        assert_eq!(lake.select("schema TABLE", "column type"), json!([["code", "int"], ["id", "long"]]));
        assert!(lake.run("schema TABLE --changes").ok().contains("retyped"));
    });
}

#[test]
fn values_are_not_converted_once_the_source_has_gone_back_to_its_old_type() {
    Lake::in_any_commits("", |lake| {
        let mut topic = Topic::new("id:int64 v:double");
        lake.ingest(topic.upsert(json!([1, 1.5]))).ok();
        lake.run("alter TABLE --type v=long").ok();
        topic.alter("id:int64 v:int64").upsert(json!([2, 2])).alter("id:int64 v:double").upsert(json!([3, 4.25]));
        lake.run(&remedies(lake, &topic)[0]).ok();
        lake.expect(&topic, json!([[1, 2.0], [2, 2.0], [3, 4.25]]));
    });
}

#[test]
fn stored_decimals_are_rounded_as_the_source_rounded_them() {
    let mut topic = Topic::new("id:int64 v:decimal(12,4)");
    topic.upsert(json!([1, decimal(12_350)])).alter("id:int64 v:decimal(10,2)").upsert(json!([2, decimal(999)]));
    Lake::in_any_commits("", |lake| lake.expect(&topic, json!([[1, "1.24"], [2, "9.99"]])));
}

#[test]
fn a_configured_type_refuses_a_value_that_it_does_not_hold() {
    let lake = Lake::new("types = { total = \"decimal(10,2)\" }");
    let mut topic = Topic::new("id:int64 total:string");
    topic.upsert(json!([1, "1.5"])).upsert(json!([2, "1.234"])).upsert(json!([3, "many"]));
    lake.expect_with_letters(&topic, json!([[1, "1.50"]]), &[1, 2]);
    lake.configure("types = { total = \"int\" }");
    lake.ingest(&topic).fails(2, &["--type total=int"]);
}

#[test]
fn a_column_that_is_not_included_never_reaches_a_file() {
    let lake = Lake::new("include = [\"id\", \"n\"]");
    let mut topic = Topic::new("id:int64 n:int32");
    topic.upsert(json!([1, 1])).alter("id:int64 n:int32 ssn:string");
    topic.upsert(json!([2, 2, "078-05-1120"])).upsert(json!([3, "bad", "078-05-1120"]));
    lake.expect_with_letters(&topic, json!([[1, 1], [2, 2]]), &[2]);
    crate::erasure::assert_in_no_file(&lake, &["078-05-1120"]);
}

#[test]
fn a_pull_reports_the_rows_whose_text_a_conversion_has_changed() {
    let lake = Lake::new("");
    lake.ingest(Topic::new("id:int64 code:string").upsert(json!([1, "007"])).upsert(json!([2, "8"]))).ok();
    lake.run("pull TABLE --consumer job").ok();
    lake.run("alter TABLE --type code=int").ok();
    assert_eq!(lake.select("pull TABLE --consumer job", "id code"), json!([[1, 7]]));
}
