//! Clustering: sorting a partition's rows into file groups by some of their columns, so that scans can skip files.
//!
//! A sample of the rows gives each value a rank, and the ranks give each row a place on a curve: column after column
//! for a sort, or bit by bit for a Z-order. The curve is cut into segments with equal numbers of rows, one for each
//! group. Within a file the rows stay in key order, which merges and look-ups need.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use varved_core::key::Sortable;
use varved_core::schema::{Column, Schema};
use varved_core::{Error, Result};

use crate::rows::{Reader, Shuffle, SortedBatch};
use crate::table::Table;
use crate::table::state::Slice;
use crate::with_retries;
use crate::write::Writer;

/// A rank in a sample of this size fits in 16 bits, so the ranks of `MAX_COLUMNS` columns fit in 128.
const SAMPLE_ROWS: u64 = 50_000;
const MAX_COLUMNS: usize = 8;
/// The suffix of a clustered group's id. Such groups are not merged with others.
const CLUSTERED: &str = "-1";

/// How `Table::cluster` lays rows out.
#[derive(Debug, Clone)]
pub struct ClusterOptions {
    by: Vec<String>,
    z_order: bool,
    files: Option<usize>,
}

impl ClusterOptions {
    /// Sorts by the first column, and among equal values by the next.
    pub fn by(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { by: columns.into_iter().map(Into::into).collect(), z_order: false, files: None }
    }

    /// Treats all the columns alike, so that a filter on any of them skips files.
    pub fn z_order(self, z_order: bool) -> Self {
        Self { z_order, ..self }
    }

    /// Makes this many file groups in each partition. By default there are as many as before, or as the rows need.
    pub fn files(self, files: usize) -> Self {
        Self { files: Some(files), ..self }
    }

    fn columns(&self, schema: &Schema) -> Result<Vec<Column>> {
        let columns: Vec<Column> = self.by.iter().map(|name| schema.find(name).cloned()).collect::<Result<_>>()?;
        if let Some(nested) = columns.iter().find(|column| column.kind.is_nested()) {
            return Err(Error::config(format!("cannot cluster by `{}`, whose values have no order", nested.name)));
        }
        if !(1..=MAX_COLUMNS).contains(&columns.len()) || self.files == Some(0) {
            return Err(Error::config(format!("clustering takes 1 to {MAX_COLUMNS} columns, and at least one file")));
        }
        Ok(columns)
    }
}

pub(super) fn is_clustered(slice: &Slice) -> bool {
    slice.group.ends_with(CLUSTERED)
}

/// Clusters every partition, and returns how many groups it wrote.
///
/// Each partition is a commit of its own, so ingestion waits for only one at a time.
pub async fn cluster(table: &Table, options: &ClusterOptions) -> Result<usize> {
    let state = table.refresh().await?;
    options.columns(&state.schema)?;
    let mut writer = Writer::for_batches(table);
    let mut groups = 0;
    for partition in state.slices.values().map(|slice| &slice.partition).collect::<BTreeSet<_>>() {
        groups += with_retries!(writer, cluster_partition(&mut writer, partition, options))?;
    }
    Ok(groups)
}

async fn cluster_partition(writer: &mut Writer, partition: &str, options: &ClusterOptions) -> Result<usize> {
    let state = writer.acquire().await?;
    let slices: Vec<Arc<Slice>> = state.slices.values().filter(|slice| slice.partition == partition).cloned().collect();
    let bytes: u64 = slices.iter().map(|slice| slice.estimated_bytes()).sum();
    let needed = bytes.div_ceil(state.settings.file_group_bytes());
    let files = options.files.unwrap_or(slices.len().max(needed as usize));
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    let reader = replacement.reader.clone();
    let columns = options.columns(&state.schema)?;

    let sample = sample(&reader, &slices, &columns).await?;
    let curve = Curve::new(&sample, columns.len(), options.z_order, files);
    let mut shuffle = Shuffle::new(&reader, move |batch| {
        (0..batch.len()).map(|row| (String::new(), curve.segment_of(&values(batch, &columns, row)))).collect()
    });
    for slice in &slices {
        shuffle.add(reader.live(slice)).await?;
        replacement.remove(slice);
    }
    for (_, mut rows) in shuffle.finish() {
        replacement.add_group(partition, &(reader.table.env().uuid() + CLUSTERED), &mut rows, u64::MAX).await?;
    }
    let groups = replacement.commit.files.len();
    writer.replace(replacement).await?;
    Ok(groups)
}

/// One row's values in the clustering columns, each as a prefix of its sortable bytes.
type Values = Vec<Option<Vec<u8>>>;

fn values(batch: &SortedBatch, columns: &[Column], row: usize) -> Values {
    const MAX_BYTES: usize = 128;
    let value = |column: &Column| {
        let mut bytes = Sortable::of(&column.kind, &batch.rows[column.name.as_str()], row)?.to_bytes();
        bytes.truncate(MAX_BYTES);
        Some(bytes)
    };
    columns.iter().map(value).collect()
}

/// Samples the rows by their keys' hashes, so that no pattern in the keys can bias the sample.
async fn sample(reader: &Reader, slices: &[Arc<Slice>], columns: &[Column]) -> Result<Vec<Values>> {
    let rows: u64 = slices.iter().flat_map(|slice| slice.files()).map(|file| file.rows).sum();
    let stride = rows.div_ceil(SAMPLE_ROWS).max(1);
    let mut sample = Vec::new();
    for slice in slices {
        let mut rows = reader.live(slice);
        while let Some(batch) = rows.try_next().await? {
            let chosen = batch.key_set().hashes.into_iter().enumerate().filter(|(_, hash)| hash % stride == 0);
            sample.extend(chosen.map(|(row, _)| values(&batch, columns, row)));
        }
    }
    Ok(sample)
}

/// Maps a row's values to the file group that takes the row.
struct Curve {
    /// For each column, its values in the sample, in order.
    sorted_values: Vec<Vec<Option<Vec<u8>>>>,
    z_order: bool,
    /// Where each segment but the first begins.
    cuts: Vec<u128>,
}

impl Curve {
    fn new(sample: &[Values], columns: usize, z_order: bool, segments: usize) -> Self {
        let mut sorted_values: Vec<Vec<_>> =
            (0..columns).map(|at| sample.iter().map(|row| row[at].clone()).collect()).collect();
        for values in &mut sorted_values {
            values.sort();
        }
        let curve = Self { sorted_values, z_order, cuts: Vec::new() };
        let mut places: Vec<u128> = sample.iter().map(|row| curve.place_of(row)).collect();
        places.sort_unstable();
        let segments = segments.min(places.len());
        Self { cuts: (1..segments).map(|cut| places[places.len() * cut / segments]).collect(), ..curve }
    }

    fn place_of(&self, values: &Values) -> u128 {
        let rank = |(sorted, value): (&Vec<_>, _)| {
            ((sorted.partition_point(|sampled| sampled < value) << 16) / sorted.len().max(1)).min(0xffff)
        };
        let ranks: Vec<usize> = self.sorted_values.iter().zip(values).map(rank).collect();
        if !self.z_order {
            return ranks.iter().fold(0, |place, &rank| place << 16 | rank as u128);
        }
        let bits = (0..16).rev().flat_map(|bit| ranks.iter().map(move |rank| rank >> bit & 1));
        bits.fold(0, |place, bit| place << 1 | bit as u128)
    }

    fn segment_of(&self, values: &Values) -> u32 {
        let place = self.place_of(values);
        self.cuts.partition_point(|&cut| cut <= place) as u32
    }
}
