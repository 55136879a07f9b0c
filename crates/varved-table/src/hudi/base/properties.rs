//! How each column of a base file is encoded, as its first rows suggest.

use std::collections::HashSet;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType};
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use varved_core::schema::{META_COLUMNS, meta};

use super::PAGE_ROWS;

const PAGE_BYTES: usize = 512 << 10;

pub(super) fn for_rows_like(sample: &RecordBatch) -> WriterProperties {
    // Without this, Spark refuses dates before 1582 and old timestamps.
    let footer = vec![KeyValue::new("org.apache.spark.version".into(), "3.5.0".to_string())];
    let mut properties = WriterProperties::builder()
        .set_created_by("varved".into())
        .set_key_value_metadata(Some(footer))
        .set_compression(Compression::SNAPPY)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_data_page_size_limit(PAGE_BYTES);
    for (field, column) in sample.schema().fields().iter().zip(sample.columns()) {
        if is_mostly_distinct(column) {
            properties = properties.set_column_dictionary_enabled(field.name().as_str().into(), false);
            if is_incompressible(column) {
                properties = properties.set_column_compression(field.name().as_str().into(), Compression::UNCOMPRESSED);
            }
        }
    }
    for unsearched in [meta::SEQNO, meta::POSITION] {
        properties = properties.set_column_statistics_enabled(META_COLUMNS[unsearched].into(), EnabledStatistics::None);
    }
    properties.build()
}

/// Whether Snappy would save less than an eighth. It is slowest on just such values, as UUIDs and hashes are.
fn is_incompressible(column: &dyn Array) -> bool {
    const SAMPLE_BYTES: usize = 16 << 10;
    let (ends, bytes) = match column.data_type() {
        DataType::Utf8 => (column.as_string::<i32>().value_offsets(), column.as_string::<i32>().value_data()),
        DataType::Binary => (column.as_binary::<i32>().value_offsets(), column.as_binary::<i32>().value_data()),
        _ => return false,
    };
    let sample = bytes[ends[0] as usize..ends[column.len()] as usize].get(..SAMPLE_BYTES);
    let packed = sample.and_then(|sample| snap::raw::Encoder::new().compress_vec(sample).ok());
    packed.is_some_and(|packed| packed.len() * 8 > SAMPLE_BYTES * 7)
}

/// Whether a dictionary would only cost time.
fn is_mostly_distinct(column: &dyn Array) -> bool {
    const SAMPLE_ROWS: usize = 1024;
    fn count<T: std::hash::Hash + Eq>(values: impl Iterator<Item = T>) -> usize {
        values.take(SAMPLE_ROWS).collect::<HashSet<T>>().len()
    }
    let distinct = match column.data_type() {
        DataType::Utf8 => count(column.as_string::<i32>().iter()),
        DataType::Binary => count(column.as_binary::<i32>().iter()),
        DataType::Int32 => count(column.as_primitive::<Int32Type>().iter()),
        DataType::Int64 => count(column.as_primitive::<Int64Type>().iter()),
        DataType::Float64 => count(column.as_primitive::<Float64Type>().iter().map(|value| value.map(f64::to_bits))),
        DataType::Timestamp(..) => count(column.as_primitive::<TimestampMicrosecondType>().iter()),
        _ => 0,
    };
    distinct * 10 > column.len().min(SAMPLE_ROWS) * 9
}
