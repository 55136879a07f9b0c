//! Savepoints: states of a table whose files the cleaner keeps, for as long as they exist.

use serde::Serialize;
use varved_core::{Error, Instant, Result};

use crate::consumers::check_name;
use crate::layout;
use crate::ledger::{self, Change, Savepoint};
use crate::table::Table;
use crate::table::state::TableState;

/// A savepoint of a table.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct SavepointInfo {
    /// The savepoint's name.
    pub name: String,
    /// The last commit that it holds. Time travel to this instant works for as long as the savepoint exists.
    pub instant: Instant,
    /// When the savepoint was made.
    pub created: Instant,
}

/// The table's savepoints, oldest first.
pub async fn list(table: &Table) -> Result<Vec<SavepointInfo>> {
    let state = table.refresh().await?;
    let info = |(name, savepoint): (&String, &Savepoint)| SavepointInfo {
        name: name.clone(),
        instant: savepoint.commit,
        created: savepoint.created,
    };
    let mut all: Vec<SavepointInfo> = state.retention.savepoints.iter().map(info).collect();
    all.sort_by_key(|info| info.created);
    Ok(all)
}

/// Saves the newest commit. Without a name, its instant is the name.
pub async fn create(table: &Table, name: Option<&str>) -> Result<SavepointInfo> {
    let head = table.refresh().await?;
    let name = name.map_or_else(|| head.last_commit.to_string(), String::from);
    check_name(&name)?;
    if head.retention.savepoints.contains_key(&name) {
        return Err(Error::input(format!("a savepoint is already named `{name}`")));
    }
    if !head.schema.is_defined() {
        return Err(Error::input("the table has no rows yet, so there is nothing to save"));
    }
    let created = table.claim_instant(&head).await?;
    store(table, &head, &name, &head, Stamp { claimed: created, created }).await?;
    Ok(SavepointInfo { name, instant: head.last_commit, created })
}

/// The instants of a savepoint's file. They differ once an erasure has rewritten the savepoint.
pub(super) struct Stamp {
    /// Names the file. The caller must have claimed it.
    pub claimed: Instant,
    /// When the user made the savepoint.
    pub created: Instant,
}

/// Stores a state under a name. It fails if, since `head`, the name has changed or the state's files may have been
/// deleted.
pub(super) async fn store(
    table: &Table,
    head: &TableState,
    name: &str,
    saved: &TableState,
    Stamp { claimed, created }: Stamp,
) -> Result<()> {
    let TableState { last_commit, settings, schema, source, slices, side, .. } = saved.clone();
    let stored = TableState { last_commit, settings, schema, source, slices, side, ..TableState::default() };
    let file = table.storage().put_checked(layout::savepoint(claimed), ledger::encode(&stored)?).await?;
    let savepoint = Savepoint { commit: last_commit, created, file };
    let propose = |state: &TableState| {
        let is_swept = state.retention.start.entry > head.entry || state.erased_before != head.erased_before;
        if is_swept || state.retention.savepoints.get(name) != head.retention.savepoints.get(name) {
            return Err(Error::conflict(format!("the table moved on while savepoint `{name}` was stored; try again")));
        }
        Ok(Some(Change::Savepoint { name: name.into(), to: Some(savepoint.clone()) }))
    };
    table.append(propose).await.map(drop)
}

/// Deletes a savepoint. The next clean deletes the files that only this savepoint held.
pub async fn delete(table: &Table, name: &str) -> Result<()> {
    table.refresh().await?;
    let propose = |state: &TableState| {
        if !state.retention.savepoints.contains_key(name) {
            return Err(Error::input(format!("no savepoint is named `{name}`")));
        }
        Ok(Some(Change::Savepoint { name: name.into(), to: None }))
    };
    table.append(propose).await.map(drop)
}
