//! Deleting what nothing needs: old slices, replaced groups and orphans alike.
//!
//! A file that is no newer than the commit at the history's start is either in the table there, or the output of a plan
//! that was pending there, or will never be in the table again. So the listing may be of any age.
//!
//! That holds only for the table's own files. Its folder may also hold other tables, copies and the user's files.

use std::collections::{BTreeMap, BTreeSet};

use varved_core::{ErrorKind, Instant, Result};

use crate::hudi::foreign::FileName;
use crate::hudi::paths;
use crate::hudi::timeline::TimelineFile;
use crate::storage::StoredFile;
use crate::table::Table;
use crate::table::state::TableState;
use crate::{layout, read};

#[derive(Default)]
pub(super) struct Garbage {
    /// Slices that only savepoints need. Once their instants are archived, stock readers would take them as live.
    held: Vec<StoredFile>,
    pub deleted: Vec<String>,
}

/// Sweeps up to the history's start, and returns the paths that it deleted.
pub async fn sweep(table: &Table, head: &TableState) -> Result<Vec<String>> {
    if head.retention.start.entry == 0 {
        return Ok(Vec::new());
    }
    table.log().raise_gc_boundary(head.retention.start.entry).await?;
    let Garbage { held, deleted } = find(table, head, &table.state_at_history_start(head).await?).await?;
    for file in held {
        match table.open_file(&file, 0).copy_to(table.storage(), layout::held(&file.path)).await {
            // Its savepoint may have been deleted meanwhile, and the file with it.
            Err(error)
                if error.kind() == ErrorKind::Damaged
                    && table.refresh().await?.retention.savepoints != head.retention.savepoints => {}
            copied => copied.map(drop)?,
        }
        table.storage().delete(&file.path).await?;
    }
    table.storage().delete_all(deleted.clone()).await?;
    Ok(deleted)
}

/// Finds what a sweep would delete or hold, if the history started at the state `start`.
pub(super) async fn find(table: &Table, head: &TableState, start: &TableState) -> Result<Garbage> {
    let live: BTreeSet<String> =
        start.files().chain(head.carried_files()).flat_map(|file| layout::with_filters(file)).collect();
    let saved = saved_files(table, head).await?;
    let needed = || live.iter().chain(saved.keys()).map(String::as_str);
    let needed_names: BTreeSet<_> = needed().filter_map(group_and_instant).collect();
    let mut listed = table.storage().list("").await?;
    layout::respell(&mut listed, needed());
    listed.retain(|path| layout::is_own(path, &head.settings));
    let copies = copied_partitions(&listed, [start, head]);
    listed.retain(|path| !copies.contains(paths::folder_of(path)));
    let timeline = listed.iter().filter_map(|path| TimelineFile::parse(path));
    let completed: BTreeSet<Instant> =
        timeline.filter(|file| file.completed.is_some()).map(|file| file.instant).collect();
    let mut garbage = Garbage::default();
    for path in listed {
        let is_old = |&instant: &Instant| instant <= start.last_commit && !start.plans.contains_key(&instant);
        let Some(instant) = layout::instant_of(&path).filter(is_old) else { continue };
        if live.contains(&path) || (TimelineFile::parse(&path).is_some() && completed.contains(&instant)) {
            continue;
        }
        match saved.get(layout::original(&path)) {
            Some(Some(file)) if paths::is_visible(&path) => garbage.held.push(file.clone()),
            Some(_) => {}
            // The ledger never had this name, so it may be another way to reach a file that is needed.
            None if group_and_instant(&path).is_some_and(|name| needed_names.contains(&name)) => {}
            None => garbage.deleted.push(path),
        }
    }
    Ok(garbage)
}

/// The paths that savepoints need. That of a data file comes with the file, since it may have to be moved.
async fn saved_files(table: &Table, head: &TableState) -> Result<BTreeMap<String, Option<StoredFile>>> {
    let mut saved = BTreeMap::new();
    for savepoint in head.retention.savepoints.values() {
        saved.insert(savepoint.file.path.clone(), None);
        let state = match read::saved_state(table, savepoint).await {
            Err(_) if table.refresh().await?.retention.savepoints != head.retention.savepoints => {
                return Err(table.overtaken());
            }
            state => state?,
        };
        for file in state.files() {
            saved.extend(layout::with_filters(file).map(|path| (path, None)));
            saved.insert(layout::original(file.path()).into(), Some(file.stored.clone()));
        }
    }
    Ok(saved)
}

fn group_and_instant(path: &str) -> Option<(String, Instant)> {
    FileName::parse(path).map(|name| (name.group, name.instant))
}

/// The folders, such as `region=eu.bak`, that are no partition and hold files of another partition's file group.
fn copied_partitions(listed: &[String], states: [&TableState; 2]) -> BTreeSet<String> {
    let slices = states.into_iter().flat_map(|state| state.slices.values());
    let partition_of: BTreeMap<&str, String> =
        slices.map(|slice| (slice.group.as_str(), paths::without_last_dots(&slice.partition))).collect();
    let partitions: BTreeSet<&String> = partition_of.values().collect();
    let files = listed.iter().filter_map(|path| FileName::parse(path));
    let mut folders: BTreeSet<String> =
        files.filter(|file| partition_of.contains_key(file.group.as_str())).map(|file| file.partition).collect();
    // The root is where a table's files were before it was partitioned.
    folders.retain(|folder| !folder.is_empty() && !partitions.contains(&paths::without_last_dots(folder)));
    folders
}
