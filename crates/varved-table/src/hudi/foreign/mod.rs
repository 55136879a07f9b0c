//! Reading what Hudi's own writers write, which is more than varved does.

pub mod bucket;
pub mod log;
pub mod version_6;

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, MapArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use varved_core::{Error, Instant, Result};

use super::paths;

/// About how much of a Parquet file is decoded at once.
const BATCH_BYTES: i64 = 8 << 20;

/// What a completed write says.
#[derive(Default)]
pub struct Completed {
    pub extra: BTreeMap<String, String>,
    /// The partition and id of each file group that it replaces.
    pub replaced: Vec<(String, String)>,
    /// The files that it wrote.
    pub paths: Vec<String>,
    /// Only table version 6 sets this. Later ones tell a clustering by the name of its request.
    pub is_clustering: bool,
}

impl Completed {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let mut reader = arrow_avro::reader::ReaderBuilder::new().build(bytes).map_err(Error::damaged)?;
        let record = reader.next().transpose().map_err(Error::damaged)?;
        record.as_ref().and_then(Self::of).ok_or_else(|| Error::damaged("it holds no commit"))
    }

    fn of(record: &RecordBatch) -> Option<Self> {
        let map = |name: &str| record.column_by_name(name).and_then(|column| column.as_map_opt());
        let texts = |array: &dyn Array| -> Option<Vec<String>> {
            Some(array.as_string_opt::<i32>()?.iter().map(|text| text.unwrap_or_default().into()).collect())
        };
        let lists = |map: &MapArray| map.values().as_list_opt::<i32>().cloned();
        let extra = map("extraMetadata")?;
        let stats = lists(map("partitionToWriteStats")?)?;
        let mut replaced = Vec::new();
        if let Some(map) = map("partitionToReplaceFileIds") {
            for (partition, ids) in texts(map.keys())?.into_iter().zip(lists(map)?.iter()) {
                replaced.extend(texts(&ids?)?.into_iter().map(|id| (partition.clone(), id)));
            }
        }
        Some(Self {
            extra: texts(extra.keys())?.into_iter().zip(texts(extra.values())?).collect(),
            is_clustering: false,
            paths: texts(stats.values().as_struct_opt()?.column_by_name("path")?)?,
            replaced,
        })
    }
}

/// What a data file's name says.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName {
    pub partition: String,
    pub group: String,
    pub instant: Instant,
    /// `None` for a base file.
    pub log_version: Option<u32>,
    pub path: String,
}

impl FileName {
    pub fn parse(path: &str) -> Option<Self> {
        if !paths::is_visible(path) {
            return None;
        }
        let (partition, name) = path.rsplit_once('/').unwrap_or(("", path));
        let instant = paths::instant_of_data_file(path)?;
        let (group, log_version) = match name.strip_prefix('.') {
            None => (name.strip_suffix(".parquet")?.rsplitn(3, '_').nth(2)?, None),
            Some(name) => {
                let (stem, rest) = name.split_once(".log.").filter(|(_, rest)| !rest.contains('.'))?;
                (stem.rsplit_once('_')?.0, Some(rest.split('_').next()?.parse().ok()?))
            }
        };
        Some(Self { partition: partition.into(), group: group.into(), instant, log_version, path: path.into() })
    }
}

/// The columns of an Avro record, as Arrow would hold them.
pub fn columns_of(avro_schema: &str) -> Result<SchemaRef> {
    Ok(log::decoder(avro_schema.as_bytes())?.schema())
}

pub(crate) fn parquet_rows(file: Bytes) -> Result<ParquetRecordBatchReader> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(file, options).map_err(Error::damaged)?;
    let footer = builder.metadata();
    let bytes: i64 = footer.row_groups().iter().map(|group| group.total_byte_size()).sum();
    // Dictionaries make a row look far smaller than it is.
    let row_bytes = (bytes / footer.file_metadata().num_rows().max(1)).max(256);
    builder.with_batch_size((BATCH_BYTES / row_bytes).max(1) as usize).build().map_err(Error::damaged)
}
