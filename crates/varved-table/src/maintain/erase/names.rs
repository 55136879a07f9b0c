//! Values in names: a partition's folder spells out its value, and so does every instant that wrote to it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use varved_core::schema::PARTITION_COLUMN;
use varved_core::varint::write_bytes;
use varved_core::{Error, Result};

use super::history::History;
use crate::hudi::foreign::Completed;
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::hudi::{history, paths};
use crate::layout;
use crate::ledger::{Archive, Change};
use crate::table::Table;
use crate::table::state::TableState;

/// A data file's partition, even if the file is held for a savepoint.
fn folder_of(path: &str) -> &str {
    paths::folder_of(layout::original(path))
}

/// Every partition that has a folder, or that the ledger knows.
pub async fn folders(table: &Table, state: &TableState) -> Result<BTreeSet<String>> {
    if state.settings.partition_folders().is_empty() {
        return Ok(BTreeSet::new());
    }
    let listed = table.storage().list("").await?;
    let inner_tables: BTreeSet<&str> = listed.iter().filter_map(|path| Some(path.split_once("/.hoodie/")?.0)).collect();
    let is_ours = |folder: &&str| !inner_tables.iter().any(|inner| Path::new(folder).starts_with(inner));
    let markers = listed.iter().filter(|path| paths::file_name(path) == paths::PARTITION_MARKER);
    let marked = markers.map(|path| folder_of(path)).filter(is_ours);
    let known = state.owners.keys().chain(state.slices.values().map(|slice| &slice.partition)).map(String::as_str);
    Ok(marked.chain(known).filter(|folder| !folder.is_empty()).map(String::from).collect())
}

/// Whether a folder is named after a value whose rows have all left the history. Nothing tells whose value that was.
pub async fn has_unused_folder(table: &Table, state: &TableState, history: &History) -> Result<bool> {
    if state.settings.partition_folders().iter().all(|column| column == PARTITION_COLUMN) {
        return Ok(false);
    }
    let with_rows = history.eras.iter().flat_map(|era| &era.files).filter(|file| file.rows > 0);
    let used: BTreeSet<&str> = with_rows.map(|file| folder_of(file.path())).collect();
    Ok(folders(table, state).await?.iter().any(|folder| !used.contains(folder.as_str())))
}

/// Masks the names of partitions that no longer exist, in the instants up to the start of the history.
///
/// Those instants cannot simply go: Spark needs them to place old logs, and a stalled writer's files would look
/// committed. Their files in these partitions are deleted, so no reader misses the names.
pub async fn mask_in_timeline(table: &Table) -> Result<()> {
    let head = table.refresh().await?;
    if head.settings.partition_by.is_empty() && head.settings.former_partition_by.is_empty() {
        return Ok(());
    }
    let start = table.state_at_history_start(&head).await?;
    let used: BTreeSet<&str> = start.files().chain(head.files()).map(|file| folder_of(file.path())).collect();
    let storage = table.storage();
    for path in storage.list(timeline::FOLDER).await? {
        let is_old_write = |file: &TimelineFile| {
            let is_write = file.completed.is_some() && file.action.is_some_and(|action| action != Action::Clean);
            is_write && file.instant <= head.retention.start.commit && !start.plans.contains_key(&file.instant)
        };
        let Some(file) = TimelineFile::parse(&path).filter(is_old_write) else { continue };
        let Some(completed) = storage.get(&path).await? else { continue };
        let names = unused_names(&completed, &used)?;
        if names.is_empty() {
            continue;
        }
        // The plan goes first, since only the completed instant tells which names to look for.
        let plan_path = Action::Compaction.requested(file.instant);
        if let Some(plan) = storage.get(&plan_path).await? {
            storage.put(&plan_path, masked(&plan, &names)).await?;
        }
        storage.put(&path, masked(&completed, &names)).await?;
    }
    mask_in_archive(table, &used).await
}

async fn mask_in_archive(table: &Table, used: &BTreeSet<&str>) -> Result<()> {
    let Some(mut archive) = table.refresh().await?.retention.archive.clone() else { return Ok(()) };
    let mut instants = history::decode(table.open_file(&archive.file, 0).whole().await?)?;
    let mut has_changed = false;
    for instant in &mut instants {
        let names = unused_names(&instant.metadata, used)?;
        has_changed |= !names.is_empty();
        instant.metadata = masked(&instant.metadata, &names).into();
    }
    if has_changed {
        let path = next_level(&archive.file.path).ok_or_else(|| Error::damaged("the archive's name has no level"))?;
        let file = table.storage().put_checked(path, history::encode(&instants)?).await?;
        let next = Archive { version: archive.version + 1, file, ..archive.clone() };
        let propose = |state: &TableState| {
            if state.retention.archive.as_ref() != Some(&archive) {
                return Err(table.overtaken());
            }
            Ok(Some(Change::Archive(next.clone())))
        };
        table.append(propose).await?;
        archive = next;
    }
    // A clean keeps earlier versions of the archive for slow readers, but they hold the names. A later version may
    // belong to a clean that is running, so it stays.
    let last_instant = |path: &str| paths::file_name(path).split('_').nth(1).map(String::from);
    let mut earlier = table.storage().list(history::FOLDER).await?;
    earlier.retain(|path| {
        path.ends_with(".parquet")
            && *path != archive.file.path
            && last_instant(path) <= last_instant(&archive.file.path)
    });
    table.storage().delete_all(earlier).await
}

/// A history file's name ends in its level, which Hudi raises when it rewrites one.
fn next_level(path: &str) -> Option<String> {
    let (instants, level) = path.strip_suffix(".parquet")?.rsplit_once('_')?;
    Some(format!("{instants}_{}.parquet", level.parse::<u32>().ok()? + 1))
}

/// The texts in a completed instant that name a partition which is not used: each a folder, or the path of a file in
/// one.
fn unused_names(completed: &[u8], used: &BTreeSet<&str>) -> Result<BTreeSet<String>> {
    let Completed { replaced, paths, .. } = Completed::decode(completed)?;
    let is_unused = |folder: &str| !used.contains(folder) && mask(folder) != folder;
    let mut names: BTreeSet<String> =
        replaced.into_iter().map(|(folder, _)| folder).filter(|folder| is_unused(folder)).collect();
    for path in paths.into_iter().filter(|path| is_unused(folder_of(path))) {
        names.insert(folder_of(&path).into());
        names.insert(path);
    }
    Ok(names)
}

fn mask(name: &str) -> String {
    name.bytes().map(|byte| if byte == b'/' { '/' } else { '_' }).collect()
}

/// An Avro file with these texts masked. Each keeps its length, so the file stays valid.
fn masked(avro: &[u8], names: &BTreeSet<String>) -> Vec<u8> {
    // Avro stores a text after its length. Matching the length too keeps a name from matching a part of another text.
    let mut replacements: BTreeMap<Vec<u8>, Vec<u8>> = BTreeMap::new();
    for name in names {
        // A file's own name holds no value, and readers parse it.
        let folder = if names.contains(folder_of(name)) { folder_of(name) } else { name };
        replacements.insert(encoded(name), encoded(&(mask(folder) + &name[folder.len()..])));
    }
    let lengths: BTreeSet<usize> = replacements.keys().map(Vec::len).collect();
    let mut bytes = avro.to_vec();
    for start in 0..avro.len() {
        if let Some(text) = lengths.iter().find_map(|length| replacements.get(avro.get(start..start + length)?)) {
            bytes[start..start + text.len()].copy_from_slice(text);
        }
    }
    bytes
}

fn encoded(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_bytes(&mut bytes, text.as_bytes());
    bytes
}

/// Deletes the partition folders that have no file left.
pub async fn delete_empty_folders(table: &Table) -> Result<()> {
    table
        .storage()
        .delete_empty_folders(|folder| folder.ends_with(".hoodie") || folder.join(".hoodie").exists())
        .await?;
    table.storage().child(layout::held("").trim_end_matches('/'))?.delete_empty_folders(|_| false).await
}
