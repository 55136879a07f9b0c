//! Refusing a table whose timeline has instants that the ledger lacks.
//!
//! varved claims every instant in the ledger before it uses it, and decides a commit there before it completes it on
//! the timeline. So an unclaimed instant is another engine's, and a completed one past the ledger's end shows a lost
//! entry.
//!
//! A live writer makes both appear for a moment, unless the ledger is read after the timeline is listed. Every check
//! here keeps to that order.

use varved_core::{Error, Result};

use super::moves;
use crate::hudi::properties::{self, Properties};
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::table::Table;
use crate::table::state::TableState;

/// Fails if the timeline shows a commit that the ledger lacks. It lists only the timeline's end.
pub(crate) async fn require_no_lost_commit(table: &Table) -> Result<()> {
    let state = table.state();
    let last_commit = format!("{}/{}", timeline::FOLDER, state.last_commit);
    let listed = table.storage().list_after(timeline::FOLDER, &last_commit).await?;
    if !listed.iter().any(|path| is_ahead_of(&state, path)) {
        return Ok(());
    }
    let refreshed = table.refresh().await;
    if table.has_moved() {
        return Ok(());
    }
    require_none_ahead(table, &*refreshed?, &listed).await
}

/// Returns the timeline's files, after checking that no other engine has written to the table.
pub(crate) async fn own_timeline(table: &Table) -> Result<Vec<TimelineFile>> {
    let had_plans = !table.state().plans.is_empty();
    let mut listed = table.storage().list(timeline::FOLDER).await?;
    let state = table.refresh().await?;
    // Spark adds rollbacks when it is made to try a plan again. They go when the plan is completed.
    if had_plans || !state.plans.is_empty() {
        listed.retain(|path| !timeline::is_rollback(path));
    }
    if !table.has_moved() {
        table.log().require_last_entry(&state).await?;
    }
    let claims = table.ledger().claims().await?;
    let archived_before = table.refresh().await?.archived_before();
    let mut files = Vec::new();
    for path in &listed {
        let Some(file) = TimelineFile::parse(path) else { continue };
        let is_active = file.instant >= archived_before && file.instant > state.adopted_after();
        if is_active && (!claims.contains(&file.instant) || file.action.is_none()) {
            return Err(unknown_instant(table, path));
        }
        files.push(file);
    }
    require_none_ahead(table, &state, &listed).await?;
    require_no_upgrade(table).await?;
    Ok(files)
}

/// Fails if another engine has added a metadata table, or changed the table version.
async fn require_no_upgrade(table: &Table) -> Result<()> {
    let foreign_write = |what: &str| {
        let location = table.storage().location();
        Error::input(format!(
            "another engine has written to {location}: {what}; undo that, or load the topic into a new table"
        ))
    };
    if !table.storage().list(properties::METADATA_TABLE).await?.is_empty() {
        return Err(foreign_write(&format!("it has a metadata table, {}", properties::METADATA_TABLE)));
    }
    // A version that is missing or no number is damage, which `repair` mends.
    let is_other = |version: &str| version.parse::<u32>().is_ok_and(|version| version != 8);
    if let Some(text) = table.storage().get(properties::PATH).await?
        && !moves::is_blocked(&text)
        && Properties::parse(&text).get("table.version").is_some_and(is_other)
    {
        return Err(foreign_write("its table version is no longer 8"));
    }
    Ok(())
}

/// The state must have been read after the timeline was listed.
async fn require_none_ahead(table: &Table, state: &TableState, listed: &[String]) -> Result<()> {
    let Some(path) = listed.iter().find(|path| is_ahead_of(state, path)) else { return Ok(()) };
    let instant = TimelineFile::parse(path).map(|file| file.instant).unwrap_or_default();
    if !table.ledger().claims().await?.contains(&instant) {
        return Err(unknown_instant(table, path));
    }
    Err(Error::damaged(format!(
        "{} is missing, since instant {instant} is completed; restore it from a backup, or delete {} to give up that commit",
        table.ledger().locate(state.entry + 1),
        table.storage().locate(path)
    )))
}

/// Whether a file on the timeline completes an instant that the state does not have.
fn is_ahead_of(state: &TableState, path: &str) -> bool {
    let Some(TimelineFile { instant, action: Some(action), completed: Some(completed) }) = TimelineFile::parse(path)
    else {
        return false;
    };
    // Spark may complete a plan before the ledger does.
    let is_compaction = action == Action::Commit && !state.settings.is_copy_on_write();
    instant > state.latest || (completed > state.latest && !is_compaction)
}

fn unknown_instant(table: &Table, path: &str) -> Error {
    Error::input(format!(
        "another engine has written to {}, or its ledger was put back from an older backup: the ledger does not know \
         the instant of {path}; undo that, or load the topic into a new table",
        table.storage().location()
    ))
}
