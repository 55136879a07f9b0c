//! The archived timeline: a Parquet file of completed instants, a manifest that lists it, and the manifest's version.
//!
//! Spark needs it to tell which file slice an old log belongs to.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, Int32Array, RecordBatch, StringArray};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;
use varved_core::{Error, Instant, Result};

use super::paths::file_name;

pub const FOLDER: &str = ".hoodie/timeline/history";
pub(crate) const VERSION_PATH: &str = ".hoodie/timeline/history/_version_";

pub struct Archived {
    pub instant: Instant,
    pub completed: Instant,
    pub action: String,
    /// The instant's completed file.
    pub metadata: Bytes,
}

pub fn path(first: Instant, last: Instant) -> String {
    format!("{FOLDER}/{first}_{last}_0.parquet")
}

pub(crate) fn manifest_path(version: u64) -> String {
    format!("{FOLDER}/manifest_{version}")
}

pub(crate) fn manifest(path: &str, size: u64) -> Vec<u8> {
    json!({"files": [{"fileName": file_name(path), "fileLen": size}]}).to_string().into()
}

pub fn encode(instants: &[Archived]) -> Result<Vec<u8>> {
    let texts =
        |of: fn(&Archived) -> String| Arc::new(StringArray::from_iter_values(instants.iter().map(of))) as ArrayRef;
    let rows = RecordBatch::try_from_iter_with_nullable([
        ("instantTime", texts(|archived| archived.instant.to_string()), true),
        ("completionTime", texts(|archived| archived.completed.to_string()), true),
        ("action", texts(|archived| archived.action.clone()), true),
        ("metadata", Arc::new(BinaryArray::from_iter_values(instants.iter().map(|archived| &archived.metadata))), true),
        ("plan", Arc::new(BinaryArray::new_null(instants.len())), true),
        ("version", Arc::new(Int32Array::from_value(1, instants.len())), false),
    ])?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).set_dictionary_enabled(false);
    let mut writer =
        ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties.build())).map_err(Error::internal)?;
    writer.write(&rows).and_then(|()| writer.into_inner()).map_err(Error::internal)
}

pub fn decode(bytes: Bytes) -> Result<Vec<Archived>> {
    let mut instants = Vec::new();
    for rows in ParquetRecordBatchReader::try_new(bytes, 1024).map_err(Error::damaged)? {
        let rows = rows?;
        for row in 0..rows.num_rows() {
            let text = |column: usize| rows.column(column).as_string::<i32>().value(row);
            let metadata = Bytes::copy_from_slice(rows.column(3).as_binary::<i32>().value(row));
            instants.push(Archived {
                instant: text(0).parse()?,
                completed: text(1).parse()?,
                action: text(2).into(),
                metadata,
            });
        }
    }
    Ok(instants)
}
