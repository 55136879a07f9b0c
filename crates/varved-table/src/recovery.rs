//! Clearing up after writers that failed.
//!
//! An instant's files are deleted only once the ledger says that it will never commit. Otherwise:
//!
//! 1. Writer A writes its logs, and stalls.
//! 2. Writer B starts, takes A for dead, and deletes the logs.
//! 3. A wakes, and commits an instant whose files are gone.
//!
//! With an abort as an entry, A and B race for one number, and the loser reads what the winner decided.

use std::collections::BTreeSet;
use std::time::Duration;

use varved_core::{Error, Instant, Result};

use crate::hudi::properties::{self, Properties};
use crate::hudi::timeline::{self, TimelineFile};
use crate::ledger::Change;
use crate::table::Table;
use crate::table::journal::MAX_RACES;
use crate::table::state::TableState;
use crate::{layout, read};

/// For this long after an abort, its writer's puts may still land, and are looked for again.
pub const LATE_PUTS: Duration = Duration::from_secs(3600);

/// Which unfinished instants to roll back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RollBack {
    /// At a writer's start. A rival that is still alive redoes its commit.
    All,
    /// Only those that a later commit has overtaken, which can no longer commit.
    Overtaken,
}

/// Publishes what is decided, and then rolls back what is not.
pub async fn recover(table: &Table, which: RollBack) -> Result<()> {
    let state = table.publish_head().await?;
    let files = own_timeline(table).await?;
    let completed: BTreeSet<Instant> =
        files.iter().filter(|file| file.completed.is_some()).map(|file| file.instant).collect();
    let writes = files.iter().filter(|file| file.action != Some(timeline::Action::Compaction)).map(|file| file.instant);
    let unfinished: BTreeSet<Instant> =
        writes.filter(|instant| !completed.contains(instant) && *instant > state.retention.start.commit).collect();

    let recent = Instant::from_unix_ms(table.env().clock.now_ms() - LATE_PUTS.as_millis() as i64);
    let mut must_sweep = state.aborted.last().is_some_and(|&instant| instant > recent)
        || files.iter().any(|file| state.aborted.contains(&file.instant));
    for instant in unfinished.into_iter().filter(|&instant| which == RollBack::All || instant < state.last_commit) {
        if abort(table, instant).await? {
            tracing::info!(table = state.settings.name, "rolled back the unfinished instant {instant}");
            must_sweep = true;
        }
    }
    if must_sweep {
        sweep_aborted(table).await?;
    }
    unblock(table).await?;
    sweep_staging_files(table, LATE_PUTS).await
}

/// In a folder that the table has come back to, the put that blocked other clients may have landed late.
async fn unblock(table: &Table) -> Result<()> {
    if table.state().former_places.is_empty() {
        return Ok(());
    }
    let is_blocked =
        table.storage().get(properties::PATH).await?.is_some_and(|text| text.starts_with(properties::MOVED.as_bytes()));
    let state = table.refresh().await?;
    if is_blocked && state.redirect.is_none() {
        table.storage().put(properties::PATH, properties::encode(&state.settings, &state.schema.key)).await?;
    }
    Ok(())
}

/// The timeline's files, after checking that no other engine has written to the table.
pub async fn own_timeline(table: &Table) -> Result<Vec<TimelineFile>> {
    let foreign = |what: String| {
        let location = table.storage().location();
        Err(Error::input(format!(
            "another engine has written to {location}: {what}; undo that, or load the topic into a new table"
        )))
    };
    let (had_plans, mut listed) = (!table.state().plans.is_empty(), table.storage().list(timeline::FOLDER).await?);
    // Claims and entries come before their files, so they are read after them.
    let state = table.refresh().await?;
    // Spark adds these when it is made to try a plan again. They go when the plan is completed.
    listed.retain(|path| !timeline::is_rollback(path) || (!had_plans && state.plans.is_empty()));
    let files: Vec<TimelineFile> = listed.iter().filter_map(|path| TimelineFile::parse(path)).collect();
    if !table.has_moved() {
        table.require_last_entry(&state).await?;
    }
    let claims = claims(table).await?;
    let archived_before = table.refresh().await?.archived_before();
    let is_unknown = |file: TimelineFile| {
        let is_active = file.instant >= archived_before && file.instant > state.adopted_after();
        is_active && (!claims.contains(&file.instant) || file.action.is_none())
    };
    if let Some(path) = listed.iter().find(|path| TimelineFile::parse(path).is_some_and(is_unknown)) {
        return Err(table.unknown_instant(path));
    }
    table.require_none_ahead(&state, &listed).await?;
    if !table.storage().list(properties::METADATA_TABLE).await?.is_empty() {
        return foreign(format!("it has a metadata table, {}", properties::METADATA_TABLE));
    }
    // A version that is missing or no number is damage, which `repair` mends.
    let is_other = |version: &str| version.parse::<u32>().is_ok_and(|version| version != 8);
    match table.storage().get(properties::PATH).await? {
        Some(text)
            if !text.starts_with(properties::MOVED.as_bytes())
                && Properties::parse(&text).get("table.version").is_some_and(is_other) =>
        {
            foreign("its table version is no longer 8".into())
        }
        _ => Ok(files),
    }
}

/// Every instant that a writer has taken.
pub async fn claims(table: &Table) -> Result<BTreeSet<Instant>> {
    table.ledger().claims().await
}

/// Decides that an instant will never commit. It returns false if it has committed, or is older than the history: the
/// cleaner deletes what such an instant has left.
pub async fn abort(table: &Table, instant: Instant) -> Result<bool> {
    for _ in 0..MAX_RACES {
        let checked = table.refresh().await?;
        if checked.aborted.contains(&instant) {
            return Ok(true);
        }
        if instant <= checked.retention.start.commit
            || read::commits_after(table, &checked, instant.plus_ms(-1))
                .await?
                .first()
                .is_some_and(|commit| commit.instant == instant)
        {
            return Ok(false);
        }
        let unless_moved =
            |state: &TableState| Ok((state.last_commit == checked.last_commit).then_some(Change::Abort(instant)));
        table.append(unless_moved).await?;
    }
    Err(Error::conflict(format!("other writers kept committing while instant {instant} was being rolled back")))
}

/// Deletes what aborted instants wrote. Their pending files go last, since they are what shows that there is work.
pub async fn sweep_aborted(table: &Table) -> Result<()> {
    let state = table.state();
    let mut doomed = table.storage().list("").await?;
    doomed.retain(|path| layout::instant_of(path).is_some_and(|instant| state.aborted.contains(&instant)));
    doomed.retain(|path| layout::is_own(path, &state.settings));
    doomed.sort_by_key(|path| path.starts_with(timeline::FOLDER));
    for path in doomed {
        table.storage().delete(&path).await?;
    }
    Ok(())
}

/// A young staging file may be a stalled writer's. Were it deleted, another writer could take its name, and the
/// first would then move that one's bytes into place.
pub async fn sweep_staging_files(table: &Table, older_than: Duration) -> Result<()> {
    let state = table.state();
    for file in table.storage().staging_files().await? {
        let is_aborted = layout::instant_of(&file.target).is_some_and(|instant| state.aborted.contains(&instant));
        if layout::is_own(&file.target, &state.settings) && (file.age > older_than || is_aborted) {
            file.delete().await?;
        }
    }
    Ok(())
}
