//! What MySQL's `information_schema` says of a table.

use varved_core::{Error, Result};

use super::{MySql, quoted};
use crate::table::KeyColumn;
use crate::value::DecimalSize;
use crate::{SourceColumn, SourceTable, SourceType, TableName};

const TABLE_NAMES: &str = "
    SELECT table_schema, table_name, table_schema <=> DATABASE() FROM information_schema.tables
    WHERE table_type LIKE '%BASE TABLE' OR table_type = 'SYSTEM VERSIONED'";

/// A table gets another time of creation whenever it is rebuilt.
const TABLE: &str = "
    SELECT CAST(create_time AS CHAR), table_rows FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";

const PARTITIONS: &str = "
    SELECT partition_name FROM information_schema.partitions
    WHERE table_schema = ? AND table_name = ? AND partition_name IS NOT NULL ORDER BY partition_ordinal_position";

const COLUMNS: &str = "
    SELECT column_name, data_type, column_type, is_nullable = 'NO', numeric_precision, numeric_scale, datetime_precision
    FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";

const UNIQUE_INDEXES: &str = "
    SELECT index_name, column_name FROM information_schema.statistics
    WHERE table_schema = ? AND table_name = ? AND non_unique = 0
    ORDER BY index_name <> 'PRIMARY', index_name, seq_in_index";

type ColumnRow = (String, String, String, bool, Option<u32>, Option<i32>, Option<u8>);

pub(super) async fn table_names(database: &mut MySql) -> Result<Vec<TableName>> {
    let name = |(namespace, table, is_in_default_namespace)| TableName { namespace, table, is_in_default_namespace };
    Ok(database.query(TABLE_NAMES, ()).await?.into_iter().map(name).collect())
}

pub(super) async fn describe(database: &mut MySql, name: &TableName) -> Result<SourceTable> {
    let place = (&name.namespace, &name.table);
    let table: Option<(Option<String>, Option<u64>)> = database.query(TABLE, place).await?.pop();
    let (created, rows) = table.ok_or_else(|| Error::input(format!("the source no longer has the table {name}")))?;
    let partitions: Vec<String> = database.query(PARTITIONS, place).await?;
    let columns = Vec::from_iter(database.query(COLUMNS, place).await?.into_iter().map(column));
    let index_parts: Vec<(String, Option<String>)> = database.query(UNIQUE_INDEXES, place).await?;
    let place_of = |(_, name): &(String, Option<String>)| {
        columns.iter().position(|column| Some(&column.name) == name.as_ref() && column.is_required)
    };
    let mut indexes = index_parts.chunk_by(|a, b| a.0 == b.0);
    let key = indexes.find_map(|parts| parts.iter().map(place_of).collect::<Option<Vec<usize>>>());
    Ok(SourceTable {
        name: name.clone(),
        key: key.unwrap_or_default(),
        has_primary_key: index_parts.first().is_some_and(|(index, _)| index == "PRIMARY"),
        // A MySQL table's partitions send their changes under its own name.
        is_partitioned: false,
        storage_version: format!("{} {}", created.unwrap_or_default(), partitions.join(",")),
        estimated_rows: rows.unwrap_or(0),
        columns,
    })
}

fn column((name, data_type, declared, is_required, precision, scale, digits): ColumnRow) -> SourceColumn {
    let is_unsigned = declared.contains("unsigned");
    let digits = digits.unwrap_or(0);
    let of = match data_type.to_lowercase().as_str() {
        "tinyint" if declared.starts_with("tinyint(1)") => Some(SourceType::Flag),
        "bigint" if is_unsigned => Some(SourceType::UnsignedLong),
        "int" if is_unsigned => Some(SourceType::Long),
        "bigint" => Some(SourceType::Long),
        "tinyint" | "smallint" | "mediumint" | "int" | "year" => Some(SourceType::Int),
        "float" => Some(SourceType::RoughFloat),
        "double" => Some(SourceType::Double),
        "decimal" => Some(SourceType::Decimal(Some(DecimalSize { precision, scale: scale.unwrap_or(0) }))),
        "bit" => Some(SourceType::Bits { length: precision.unwrap_or(1), is_padded: true }),
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum" | "set" | "uuid" => {
            Some(SourceType::Text)
        }
        "json" => Some(SourceType::Json),
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Some(SourceType::Bytes),
        "date" => Some(SourceType::Date),
        "time" => Some(SourceType::Time { digits: 6 }),
        "datetime" => Some(SourceType::Timestamp { digits }),
        "timestamp" => Some(SourceType::TimestampTz { digits }),
        "point" => Some(SourceType::Point),
        "geometry" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geomcollection" | "geometrycollection" => Some(SourceType::Geometry),
        "vector" => Some(SourceType::Array(Box::new(SourceType::Float))),
        _ => None,
    };
    let reference = quoted(&name);
    // An enum, a set and bits are ordered by their numbers, but compare with a text as text.
    let is_numbered = ["enum", "set", "bit"].contains(&data_type.as_str());
    let as_key = KeyColumn {
        expression: if is_numbered { format!("CAST({reference} AS UNSIGNED)") } else { reference.clone() },
        // A number that comes as text would be compared as a float, and bytes would have to be UTF-8.
        parameter: match (&of, precision.zip(scale)) {
            (Some(SourceType::Decimal(_)), Some((precision, scale))) => {
                format!("CAST(? AS DECIMAL({precision}, {scale}))")
            }
            (Some(SourceType::Long), _) => "CAST(? AS SIGNED)".into(),
            (Some(SourceType::Bytes), _) => "UNHEX(?)".into(),
            _ => "?".into(),
        },
        ..KeyColumn::default()
    };
    SourceColumn { name, of, declared, is_required, expression: reference, layout: None, as_key }
}
