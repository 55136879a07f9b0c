//! Where things are: a table's files, and one row in them.

use std::sync::Arc;

use serde::Serialize;
use varved_core::changes::parse_seqno;
use varved_core::schema::meta;
use varved_core::{Error, Instant, Result};

use crate::prune::Predicate;
use crate::rows::{KeySet, Reader};
use crate::table::Table;
use crate::table::state::Slice;

/// The live files of one file group. Paths start at the table's folder.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct FileSlice {
    /// The partition's folder, which is empty in a table without partitions.
    pub partition: String,
    /// The file group's id.
    pub file_id: String,
    /// The instant that wrote the base file.
    pub base_instant: Instant,
    /// The Parquet file.
    pub base_file: String,
    /// Its rows.
    pub base_rows: u64,
    /// Its size.
    pub base_bytes: u64,
    /// The logs written since, oldest first.
    pub log_files: Vec<String>,
    /// Their size together.
    pub log_bytes: u64,
}

/// Where a row is stored, and where it came from.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Location {
    /// The record key.
    pub key: String,
    /// The base file or log that holds the row, from the table's folder.
    pub file: String,
    /// The commit that wrote it.
    pub commit: Instant,
    /// The Kafka topic of its record.
    pub topic: String,
    /// The Kafka partition of its record: -1 if the row came from none, and -2 if `restore` wrote it.
    pub partition: i32,
    /// The Kafka offset of its record.
    pub offset: i64,
    /// Its position in the source database, if the record gave one.
    pub position: Option<String>,
}

/// All slices, or those that a read with this filter opens.
pub async fn files(table: &Table, filter: Option<&str>) -> Result<Vec<FileSlice>> {
    let state = table.refresh().await?;
    let predicate = filter.map(|text| Predicate::parse(text, &state.schema)).transpose()?;
    let is_read = |slice: &&Arc<Slice>| predicate.as_ref().is_none_or(|some| !some.files_of(slice, &state).is_empty());
    let slices = state.slices.values().filter(is_read).map(|slice| FileSlice {
        partition: slice.partition.clone(),
        file_id: slice.group.clone(),
        base_instant: slice.base.instant,
        base_file: slice.base.path().into(),
        base_rows: slice.base.rows,
        base_bytes: slice.base.stored.size,
        log_files: slice.logs.iter().map(|log| log.path().into()).collect(),
        log_bytes: slice.log_bytes(),
    });
    let mut slices: Vec<FileSlice> = slices.collect();
    slices.sort_by(|a, b| a.partition.cmp(&b.partition));
    Ok(slices)
}

pub async fn locate(table: &Table, record_key: &str) -> Result<Option<Location>> {
    let state = table.refresh().await?;
    let keys = Arc::new(KeySet::parse(&[record_key.into()], &state.schema)?);
    let Some(found) = Reader::new(table, &state.schema)?.find(&state, &keys).await?.pop() else { return Ok(None) };
    let seqno = parse_seqno(found.rows.text(meta::SEQNO).value(0));
    let (commit, partition, offset) = seqno.ok_or_else(|| Error::damaged("the row has no sequence number"))?;
    let file = found.slice.logs.iter().find(|log| log.instant == commit).unwrap_or(&found.slice.base);
    Ok(Some(Location {
        key: record_key.into(),
        file: file.path().into(),
        commit,
        topic: state.settings.topic.clone(),
        partition,
        offset,
        position: found.rows.text(meta::POSITION).iter().next().flatten().map(String::from),
    }))
}
