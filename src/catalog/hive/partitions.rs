//! Brings the partitions of one entry in step, a batch at a time.

use std::collections::{BTreeMap, BTreeSet};

use varved_core::{Error, Result};

use super::client::Client;
use super::entry::{Entry, Partition};
use super::plan::Shape;
use super::values;

const BATCH_PARTITIONS: usize = 100;
/// Each partition carries the table's columns, so a wide table has smaller batches.
const BATCH_COLUMNS: usize = 10_000;
/// After this many partitions have been refused, the others are taken to fail as well.
const MAX_REFUSALS: usize = 10;

/// The partitions that a table has.
#[derive(Default)]
pub struct Wanted<'a> {
    /// By their values.
    folders: BTreeMap<Vec<String>, &'a str>,
    /// Why one cannot be registered.
    pub misfit: Option<Error>,
}

impl<'a> Wanted<'a> {
    pub fn of(shape: &'a Shape) -> Self {
        let keys: Vec<&str> = shape.keys.iter().map(|key| key.name.as_str()).collect();
        let mut wanted = Self::default();
        for folder in &shape.folders {
            match values::of_folder(folder, &keys, shape.are_escaped) {
                Some(values) if !wanted.folders.contains_key(&values) => _ = wanted.folders.insert(values, folder),
                _ => {
                    let cause = format!("is left out, since it tells no values of its own for ({})", keys.join(", "));
                    let misfit = Error::input(format!("the folder `{folder}` {cause}"));
                    wanted.misfit = Some(misfit.quoting_values(format!("a partition's folder {cause}")));
                }
            }
        }
        wanted
    }
}

fn batch_size(entry: &Entry) -> usize {
    (BATCH_COLUMNS / entry.column_count().max(1)).clamp(1, BATCH_PARTITIONS)
}

/// For an entry that is known to have these folders, and no other.
pub async fn add_to(client: &mut Client, entry: &Entry, wanted: &Wanted<'_>, known: &BTreeSet<String>) -> Result<()> {
    let new = wanted.folders.iter().filter(|(_, folder)| !known.contains(**folder));
    add(client, entry, new.map(|(values, folder)| (values.as_slice(), *folder)).collect()).await
}

/// For an entry of which nothing is known.
pub async fn reconcile(client: &mut Client, entry: &Entry, shape: &Shape, wanted: &Wanted<'_>) -> Result<()> {
    let mut missing: BTreeMap<&[String], &str> =
        wanted.folders.iter().map(|(values, folder)| (values.as_slice(), *folder)).collect();
    let (kept, surplus): (Vec<String>, Vec<String>) = (client.partition_names(entry.name()).await?.into_iter())
        .partition(|name| missing.remove(values::of_name(name).as_slice()).is_some());
    for names in surplus.chunks(batch_size(entry)) {
        drop_vanished(client, entry, shape, names).await?;
    }
    if !entry.is_settled() {
        for names in kept.chunks(batch_size(entry)) {
            conform(client, entry, wanted, names).await?;
        }
    }
    add(client, entry, missing.into_iter().collect()).await
}

/// Empties an entry that is about to be dropped, which in one call could take longer than a call may.
pub async fn drop_all(client: &mut Client, entry: &Entry) -> Result<()> {
    for names in client.partition_names(entry.name()).await?.chunks(BATCH_PARTITIONS) {
        client.drop_partitions(entry.name(), names).await?;
    }
    Ok(())
}

/// A partition that somebody has pointed outside the table is theirs.
async fn drop_vanished(client: &mut Client, entry: &Entry, shape: &Shape, names: &[String]) -> Result<()> {
    let found = client.partitions(entry.name(), names).await?.into_iter().map(Partition);
    let own: BTreeSet<Vec<String>> = found
        .filter(|partition| shape.places.iter().any(|place| place.holds(&partition.place())))
        .map(|partition| partition.values())
        .collect();
    let names: Vec<String> = names.iter().filter(|name| own.contains(&values::of_name(name))).cloned().collect();
    if names.is_empty() { Ok(()) } else { client.drop_partitions(entry.name(), &names).await }
}

async fn conform(client: &mut Client, entry: &Entry, wanted: &Wanted<'_>, names: &[String]) -> Result<()> {
    let mut changed = Vec::new();
    for old in client.partitions(entry.name(), names).await?.into_iter().map(Partition) {
        let new = wanted.folders.get(&old.values()).map(|folder| entry.conform(&old, folder));
        changed.extend(new.filter(|new| *new != old).map(|new| new.0));
    }
    if changed.is_empty() { Ok(()) } else { client.alter_partitions(entry.name(), changed).await }
}

/// One partition that the metastore refuses, such as for a value that is too long, does not keep the others out.
async fn add(client: &mut Client, entry: &Entry, new: Vec<(&[String], &str)>) -> Result<()> {
    let mut batches: Vec<&[(&[String], &str)]> = new.chunks(batch_size(entry)).rev().collect();
    let mut refused = Vec::new();
    while refused.len() < MAX_REFUSALS
        && let Some(batch) = batches.pop()
    {
        let partitions = batch.iter().map(|(values, folder)| entry.new_partition(values, folder).0).collect();
        match (client.add_partitions(entry.name(), partitions).await?, batch) {
            (Ok(()), _) => {}
            (Err(refusal), [(_, folder)]) => {
                refused.push(Error::from(refusal).within(format!("a partition whose name has {} bytes", folder.len())))
            }
            (Err(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2)).rev()),
        }
    }
    refused.into_iter().next().map_or(Ok(()), Err)
}
