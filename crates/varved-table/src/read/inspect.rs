//! Listing a table's live files, and finding the file that holds one row.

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
    /// The number of rows in the base file.
    pub base_rows: u64,
    /// The size of the base file.
    pub base_bytes: u64,
    /// The logs written since the base file, oldest first.
    pub log_files: Vec<String>,
    /// The total size of the logs.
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
    /// The commit that wrote the row.
    pub commit: Instant,
    /// The Kafka topic of the row's record.
    pub topic: String,
    /// The Kafka partition of its record: -1 if the row came from none, and -2 if `restore` wrote it.
    pub partition: i32,
    /// The Kafka offset of its record.
    pub offset: i64,
    /// The row's position in the source database, if the record gave one.
    pub position: Option<String>,
}

/// The table's file slices, by partition. With a filter, only the slices that a read with that filter opens.
pub async fn files(table: &Table, filter: Option<&str>) -> Result<Vec<FileSlice>> {
    let state = table.refresh().await?;
    let predicate = filter.map(|text| Predicate::parse(text, &state.schema)).transpose()?;
    let is_read =
        |slice: &&Arc<Slice>| predicate.as_ref().is_none_or(|predicate| !predicate.files_of(slice, &state).is_empty());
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

/// Finds the live row of a key, if there is one.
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
