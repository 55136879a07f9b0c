//! Brings the partitions of one entry in step, a batch at a time.

use std::collections::{BTreeMap, BTreeSet};

use varved_core::{Error, Result};

use super::client::Client;
use super::entry::{Entry, Partition};
use super::shape::Shape;
use super::values;

const BATCH_PARTITIONS: usize = 100;
/// Each partition carries the table's columns, so a wide table has smaller batches.
const BATCH_COLUMNS: usize = 10_000;
/// After this many partitions have been refused, the others are taken to fail as well.
const MAX_REJECTIONS: usize = 10;

/// The partitions that a table has.
#[derive(Default)]
pub struct WantedPartitions<'a> {
    /// The folders, by their partition values.
    folders: BTreeMap<Vec<String>, &'a str>,
    /// The error for a folder that cannot be registered, if there is one.
    pub left_out: Option<Error>,
}

impl<'a> WantedPartitions<'a> {
    pub fn of(shape: &'a Shape) -> Self {
        let keys: Vec<&str> = shape.keys.iter().map(|key| key.name.as_str()).collect();
        let mut wanted = Self::default();
        for folder in &shape.folders {
            match values::of_folder(folder, &keys, shape.are_escaped) {
                Some(values) if !wanted.folders.contains_key(&values) => {
                    wanted.folders.insert(values, folder);
                }
                _ => {
                    let cause = format!("is left out, since it tells no values of its own for ({})", keys.join(", "));
                    let error = Error::input(format!("the folder `{folder}` {cause}"));
                    wanted.left_out = Some(error.quoting_values(format!("a partition's folder {cause}")));
                }
            }
        }
        wanted
    }
}

fn batch_size(entry: &Entry) -> usize {
    (BATCH_COLUMNS / entry.column_count().max(1)).clamp(1, BATCH_PARTITIONS)
}

/// Adds the missing partitions to an entry that is known to have exactly the `known` folders.
pub async fn add_to(
    client: &mut Client,
    entry: &Entry,
    wanted: &WantedPartitions<'_>,
    known: &BTreeSet<String>,
) -> Result<()> {
    let new = wanted.folders.iter().filter(|(_, folder)| !known.contains(**folder));
    add(client, entry, new.map(|(values, folder)| (values.as_slice(), *folder)).collect()).await
}

/// Lists an entry's partitions, and then drops, alters and adds partitions until they are the wanted ones.
pub async fn reconcile(client: &mut Client, entry: &Entry, shape: &Shape, wanted: &WantedPartitions<'_>) -> Result<()> {
    let mut missing: BTreeMap<&[String], &str> =
        wanted.folders.iter().map(|(values, folder)| (values.as_slice(), *folder)).collect();
    let (kept, surplus): (Vec<String>, Vec<String>) = (client.partition_names(entry.name()).await?.into_iter())
        .partition(|name| missing.remove(values::of_name(name).as_slice()).is_some());
    for names in surplus.chunks(batch_size(entry)) {
        drop_vanished(client, entry, shape, names).await?;
    }
    if !entry.partitions_agree() {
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

/// Drops partitions that the table no longer has. One that somebody has pointed outside the table is theirs, and stays.
async fn drop_vanished(client: &mut Client, entry: &Entry, shape: &Shape, names: &[String]) -> Result<()> {
    let found = client.partitions(entry.name(), names).await?.into_iter().map(Partition);
    let own: BTreeSet<Vec<String>> = found
        .filter(|partition| shape.known_locations.iter().any(|table| table.contains(&partition.location())))
        .map(|partition| partition.values())
        .collect();
    let names: Vec<String> = names.iter().filter(|name| own.contains(&values::of_name(name))).cloned().collect();
    if names.is_empty() { Ok(()) } else { client.drop_partitions(entry.name(), &names).await }
}

/// Gives these partitions the table's current columns, formats and location.
async fn conform(client: &mut Client, entry: &Entry, wanted: &WantedPartitions<'_>, names: &[String]) -> Result<()> {
    let mut changed = Vec::new();
    for old in client.partitions(entry.name(), names).await?.into_iter().map(Partition) {
        let Some(folder) = wanted.folders.get(&old.values()) else { continue };
        let new = entry.conform(&old, folder);
        if new != old {
            changed.push(new.0);
        }
    }
    if changed.is_empty() { Ok(()) } else { client.alter_partitions(entry.name(), changed).await }
}

/// Adds partitions. A rejected batch is tried again in halves, so that one bad partition, such as one whose value is
/// too long, does not keep the others out.
async fn add(client: &mut Client, entry: &Entry, new: Vec<(&[String], &str)>) -> Result<()> {
    let mut batches: Vec<&[(&[String], &str)]> = new.chunks(batch_size(entry)).rev().collect();
    let mut rejected = Vec::new();
    while rejected.len() < MAX_REJECTIONS
        && let Some(batch) = batches.pop()
    {
        let partitions = batch.iter().map(|(values, folder)| entry.new_partition(values, folder).0).collect();
        match (client.add_partitions(entry.name(), partitions).await?, batch) {
            (Ok(()), _) => {}
            (Err(rejection), [(_, folder)]) => rejected
                .push(Error::from(rejection).within(format!("a partition whose name has {} bytes", folder.len()))),
            (Err(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2)).rev()),
        }
    }
    rejected.into_iter().next().map_or(Ok(()), Err)
}
