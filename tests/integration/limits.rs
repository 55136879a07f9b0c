//! Input that is too wide, too deep or too long gets a quick refusal that names the limit.

use std::sync::Arc;

use parquet::basic::{Repetition, Type as Physical};
use parquet::data_type::Int64Type;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde_json::json;

use crate::support::Lake;

/// One row, with an `id` and a column `s` of so many structs within each other.
fn nested_parquet(levels: usize) -> Vec<u8> {
    let number =
        |name| Type::primitive_type_builder(name, Physical::INT64).with_repetition(Repetition::REQUIRED).build();
    let mut nested = number("n").unwrap();
    for _ in 0..levels {
        let group = Type::group_type_builder("s").with_repetition(Repetition::REQUIRED);
        nested = group.with_fields(vec![Arc::new(nested)]).build().unwrap();
    }
    let schema = Type::group_type_builder("row").with_fields(vec![Arc::new(number("id").unwrap()), Arc::new(nested)]);
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema.build().unwrap()), Arc::default()).unwrap();
    let mut rows = writer.next_row_group().unwrap();
    while let Some(mut column) = rows.next_column().unwrap() {
        column.typed::<Int64Type>().write_batch(&[1], None, None).unwrap();
        column.close().unwrap();
    }
    rows.close().unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn parquet_is_stored_up_to_the_limit_of_nesting_and_refused_past_it() {
    let lake = Lake::new("");
    for levels in [31, 45, 70, 1000] {
        lake.write("rows", nested_parquet(levels));
        lake.run("upsert TABLE rows --key id").fails(1, &["`s`", "30 levels"]);
        assert!(!lake.table_path().exists());
    }
    lake.write("rows", nested_parquet(30));
    for command in ["upsert TABLE rows --key id", "upsert TABLE rows", "compact TABLE", "verify TABLE"] {
        lake.run(command).ok();
    }
    let value = (1..30).fold(json!({"n": 1}), |inner, _| json!({"s": inner}));
    assert_eq!(lake.rows(), json!([[1, value]]));
}

#[test]
fn a_file_with_too_many_columns_is_refused() {
    let lake = Lake::new("");
    let names = |count: usize| (0..count).map(|number| format!("c{number}"));
    let csv = |count| format!("{}\n{}", names(count).collect::<Vec<_>>().join(","), vec!["1"; count].join(","));
    let new_member_in_each_line = names(6000).skip(1).map(|name| format!("{}\n", json!({"c0": 1, name: 1}))).collect();
    for content in [csv(5001), csv(10_000), new_member_in_each_line] {
        lake.write("rows", content);
        lake.run("upsert TABLE rows --key c0").fails(1, &["5000", "limit"]);
        assert!(!lake.table_path().exists());
    }
}

#[test]
fn a_line_that_is_too_long_names_the_limit() {
    let lake = Lake::new("");
    lake.write("rows", format!("id,v\n1,{}\n", "x".repeat(17 << 20)));
    let outcome = lake.run("upsert TABLE rows --key id");
    assert!(!outcome.stderr.contains("quote"));
    outcome.fails(1, &["line 2", "16 MiB"]);
}

#[test]
fn a_long_list_after_in_finds_its_rows() {
    let lake = Lake::new("");
    lake.write("rows", "id,v\n1,1\n2,2\n4,\n70000,4\n");
    lake.run("upsert TABLE rows --key id").ok();
    let evens: Vec<String> = (0..12_000).map(|half| (2 * half).to_string()).collect();
    lake.write("query.sql", format!("SELECT id FROM t WHERE id IN ({}) AND v > 0", evens.join(",")));
    assert_eq!(lake.select("sql -w lake --file query.sql", ""), json!([[2]]));
}
