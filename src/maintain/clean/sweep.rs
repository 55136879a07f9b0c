//! Deleting what nothing needs: old slices, replaced groups and orphans alike.
//!
//! A file that is no newer than the floor's commit is either in the table at the floor, or the output of a plan that was
//! pending there, or will never be in the table again. So the listing may be of any age.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{ErrorKind, Result};
use crate::hudi::timeline::TimelineFile;
use crate::hudi::{Instant, paths};
use crate::storage::StoredFile;
use crate::table::state::State;
use crate::table::{Table, layout};

#[derive(Default)]
pub struct Garbage {
    /// Slices that only savepoints need. Once their instants are archived, stock readers would take them as live.
    held: Vec<StoredFile>,
    pub deleted: Vec<String>,
}

/// Sweeps up to the floor of a state, and returns what it deleted.
pub async fn sweep(table: &Table, head: &State) -> Result<Vec<String>> {
    if head.floor.entry == 0 {
        return Ok(Vec::new());
    }
    table.ledger().raise_floor(head.floor.entry).await?;
    let Garbage { held, deleted } = find(table, head, &table.state_at_floor(head).await?).await?;
    for file in held {
        match table.open_file(&file, 0).copy_to(table.storage(), layout::held(&file.path)).await {
            // Its savepoint may have been deleted meanwhile, and the file with it.
            Err(error)
                if error.kind() == ErrorKind::Damaged && table.refresh().await?.savepoints != head.savepoints => {}
            copied => copied.map(drop)?,
        }
        table.storage().delete(&file.path).await?;
    }
    table.storage().delete_all(deleted.clone()).await?;
    Ok(deleted)
}

pub async fn find(table: &Table, head: &State, floor: &State) -> Result<Garbage> {
    let live: BTreeSet<String> = floor.files().flat_map(|file| layout::with_filters(file)).collect();
    let mut saved: BTreeMap<String, Option<StoredFile>> = BTreeMap::new();
    for savepoint in head.savepoints.values() {
        saved.insert(savepoint.file.path.clone(), None);
        let state = match table.saved_state(savepoint).await {
            Err(_) if table.refresh().await?.savepoints != head.savepoints => return Err(table.outrun()),
            state => state?,
        };
        for file in state.files() {
            saved.extend(layout::with_filters(file).map(|path| (path, None)));
            saved.insert(layout::original(file.path()).into(), Some(file.stored.clone()));
        }
    }

    let listed = table.storage().list("").await?;
    let timeline = listed.iter().filter_map(|path| TimelineFile::parse(path));
    let completed: BTreeSet<Instant> =
        timeline.filter(|file| file.completed.is_some()).map(|file| file.instant).collect();
    let mut garbage = Garbage::default();
    for path in listed {
        let is_old = |&instant: &Instant| instant <= floor.last_commit && !floor.plans.contains_key(&instant);
        let Some(instant) = layout::instant_of(&path).filter(is_old) else { continue };
        if live.contains(&path) || (TimelineFile::parse(&path).is_some() && completed.contains(&instant)) {
            continue;
        }
        match saved.get(layout::original(&path)) {
            Some(Some(file)) if paths::is_visible(&path) => garbage.held.push(file.clone()),
            Some(_) => {}
            None => garbage.deleted.push(path),
        }
    }
    Ok(garbage)
}
