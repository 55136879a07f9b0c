//! Erasing values from every place in a table that can hold one.
//!
//! What is erased is a `Subject`: some rows, the columns that have become private, or what a derived table may have
//! copied before its source was erased. Each goes through the one list of `places`:
//!
//! 1. One commit rewrites the live places that hold the subject, and ends the history. It `carries` over the deletes
//!    that named consumers have yet to pull, so they keep their places. Any other pull from before it fails as expired.
//! 2. The past places are cleared: savepoints are rewritten, and older files and ledger entries are deleted.
//!
//! Each step looks for what is left to do, so running it again finishes an erasure that was killed.

mod carry;
mod history;
mod keys;
mod matching;
mod names;
mod places;
mod subject;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant as Moment, sleep};
use varved_core::config::Settings;
use varved_core::schema::Schema;
use varved_core::{DeadLetter, Error, Instant, Result};

use super::compact;
use crate::ledger::{Change, Erasure};
use crate::publish::hudi::pending;
use crate::read;
use crate::table::Table;
use crate::table::state::TableState;
use crate::with_retries;
use crate::write::Writer;
use history::History;
use keys::Keys;
pub use matching::{Matched, matching};
use places::Eraser;
pub use places::without_values;
use subject::Subject;

/// How long a compaction that another process has begun gets to finish.
const COMPACTION_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that a put to an object store takes, with its retries.
const PUT_TIMEOUT: Duration = Duration::from_secs(60);

/// What an erasure found.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Erased {
    /// How many of the keys had a live row.
    pub rows: usize,
    /// How many had only past versions.
    pub deleted_rows: usize,
    /// The keys that no stored row has, or had within the history.
    pub unknown_keys: Vec<String>,
    /// How many live rows have stayed, and lost their earlier versions.
    pub staying_rows: usize,
    /// The named consumers that have yet to pull the deletes. The table keeps the keys, and no other value, until they have.
    pub awaited_consumers: Vec<String>,
    /// Whether any file or ledger entry mentioned a key, so that the history has ended.
    pub ends_history: bool,
    /// The derived tables that may have copied the rows, and whose histories end too.
    pub derived_tables: Vec<String>,
}

/// The rows that are to be erased, by their record keys.
#[derive(Debug, Clone, Default)]
pub struct ErasedRows {
    /// The keys of which nothing may stay.
    pub keys: Vec<String>,
    /// The keys of which only the live row, if there is one, may stay.
    pub old_versions_of: Vec<String>,
}

/// Says whether a dead letter may be a record of one of the keys.
pub type IsAbout<'a> = &'a (dyn Fn(&DeadLetter) -> Result<bool> + Sync);
/// Takes the values of private columns out of a dead letter.
pub type Redact = fn(&Settings, DeadLetter) -> DeadLetter;

/// What is asked for. Each try turns it into a [`Subject`] anew, since the table may have changed.
#[derive(Clone, Copy)]
enum Request<'a> {
    Rows(&'a ErasedRows, IsAbout<'a>),
    PrivateColumns(Redact),
    /// The copies in a derived table. It holds the instants at which the sources' erasures ended their histories.
    Copies(&'a [Instant]),
}

/// What the commit of step 1 did.
#[derive(Default)]
struct Outcome<'a> {
    erased: Erased,
    /// `None` if there was nothing to do.
    subject: Option<Subject<'a>>,
    has_emptied_folders: bool,
}

/// Erases the rows of these keys, also under the keys that they had before.
pub async fn erase(table: &Table, rows: &ErasedRows, is_about: IsAbout<'_>, dry_run: bool) -> Result<Erased> {
    let state = table.refresh().await?;
    require_savepoints_of_same_key(table, &state).await?;
    let request = Request::Rows(rows, is_about);
    if dry_run {
        return Ok(survey(table, &state, request).await?.0);
    }
    run(table, request).await
}

/// Fails if a savepoint is from before a change of key, since the erased rows cannot be found in it.
async fn require_savepoints_of_same_key(table: &Table, state: &TableState) -> Result<()> {
    for (name, savepoint) in &state.retention.savepoints {
        let saved = read::saved_state(table, savepoint).await?;
        if saved.schema.is_defined() && saved.schema.key != state.schema.key {
            return Err(in_the_way(
                table,
                name,
                "is from before the table's key changed, so the rows cannot be found in it",
            )?);
        }
    }
    Ok(())
}

/// These keys as the table spells them, and the former keys of their rows. Each comes with the last Kafka offset at
/// which a record of that key can be about an erased row.
pub async fn with_former_keys(table: &Table, rows: &ErasedRows) -> Result<BTreeMap<String, i64>> {
    let state = table.refresh().await?;
    let history = History::of(table, &state).await?;
    let Keys { erased, reused, staying, .. } = Keys::traced(table, &state, &history, rows).await?;
    let reused = reused.into_iter().chain(staying).map(|(key, given_up)| (key, given_up.offset));
    Ok(erased.into_iter().map(|key| (key, i64::MAX)).chain(reused).collect())
}

/// Erases the columns that the stored settings exclude, and redacts the dead letters.
pub async fn erase_private_columns(table: &Table, redact: Redact) -> Result<()> {
    let purged = table.refresh().await?.settings.clone();
    if run(table, Request::PrivateColumns(redact)).await?.ends_history {
        tracing::warn!(
            table = purged.name,
            "erased the values of private columns, which ends the history: earlier pulls must start again from `earliest`"
        );
    }
    let note_done = |state: &TableState| {
        if !state.settings.is_purge_due || state.settings != purged {
            return Ok(None);
        }
        let settings = Settings { is_purge_due: false, ..Settings::clone(&purged) };
        Ok(Some(Change::Configure(Arc::new(settings))))
    };
    table.append(note_done).await.map(drop)
}

/// Redacts the live dead letters again. Their older files stay in the history.
pub async fn redact_dead_letters(table: &Table, redact: Redact) -> Result<()> {
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_redact(&mut writer, table, redact))
}

async fn try_redact(writer: &mut Writer, table: &Table, redact: Redact) -> Result<()> {
    let state = writer.acquire().await?;
    let subject = Subject::PrivateColumns { settings: state.settings.clone(), were_stored: false, redact };
    let eraser = Eraser::new(table, &state, &subject)?;
    if !eraser.is_in(&state.side.dead_letters).await? {
        return Ok(());
    }
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    replacement.commit.side_files = Some(eraser.side_files(&mut replacement).await?);
    writer.replace(replacement).await
}

/// Whether a derived table may still hold what was erased from one of its sources.
pub fn has_copies(derived: &TableState, source: &TableState) -> bool {
    let is_erased = !source.erasures.is_empty() && source.erased_before > Instant::EARLIEST;
    is_erased && derived.erasures.iter().all(|erasure| erasure.at != source.erased_before)
}

/// If one of these sources was erased, leaves a derived table nothing but its live rows.
///
/// The table must just have been brought up to the sources. Nothing records which of its rows came from the erased
/// ones, so its whole past goes.
pub async fn erase_copies(derived: &Table, sources: &[Arc<TableState>]) -> Result<()> {
    let state = derived.state();
    let erased_at: Vec<Instant> =
        sources.iter().filter(|source| has_copies(&state, source)).map(|source| source.erased_before).collect();
    if !erased_at.is_empty() {
        require_no_savepoint(derived)?;
        return run(derived, Request::Copies(&erased_at)).await.map(drop);
    }
    if state.erased_before > state.retention.start.commit {
        finish_last(derived).await?;
    }
    Ok(())
}

/// Clears a table's past again, apart from its savepoints, in case its last erasure was killed.
pub async fn finish_last(table: &Table) -> Result<()> {
    if table.state().erasures.is_empty() {
        return Ok(());
    }
    places::clear_past(table, None, Moment::now()).await
}

/// Fails if a derived table has a savepoint. The copies in one cannot be told from its other rows, and only the user
/// may decide to give all of it up.
pub fn require_no_savepoint(derived: &Table) -> Result<()> {
    let state = derived.state();
    let Some(name) = state.retention.savepoints.keys().next() else { return Ok(()) };
    Err(in_the_way(derived, name, &format!("of the derived table {} may hold erased values", state.settings.name))?)
}

/// The refusal of an erasure that only deleting a savepoint can allow.
fn in_the_way(table: &Table, savepoint: &str, reason: &str) -> Result<Error> {
    let url = table.storage().url("")?;
    Ok(Error::input(format!("the savepoint `{savepoint}` {reason}; run `varved savepoint delete {url} {savepoint}`")))
}

/// Runs both steps, and tries each again after a conflict.
async fn run(table: &Table, request: Request<'_>) -> Result<Erased> {
    let started_at = Moment::now();
    let mut writer = Writer::reserving(table);
    let mut may_have_rival = false;
    let outcome = with_retries!(writer, commit(&mut writer, request, &mut may_have_rival))?;
    let Some(subject) = outcome.subject else { return Ok(outcome.erased) };
    if outcome.has_emptied_folders {
        // The commit names the folders that it emptied, so the history must begin after it.
        with_retries!(writer, end_history(&mut writer, &subject))?;
    }
    if may_have_rival && !table.storage().is_local() {
        tracing::info!("waiting {} s for the last puts of another process's compaction", PUT_TIMEOUT.as_secs());
        sleep(PUT_TIMEOUT).await;
    }
    with_retries!(writer, places::clear_past(table, Some(&subject), started_at)).map(|()| outcome.erased)
}

/// What an erasure would find in this state, and its subject.
async fn survey<'a>(table: &Table, state: &TableState, request: Request<'a>) -> Result<(Erased, Subject<'a>)> {
    let history = History::of(table, state).await?;
    let mut erased = Erased::default();
    let subject = match request {
        Request::Rows(rows, is_about) => {
            let keys = Keys::traced(table, state, &history, rows).await?;
            erased.rows = keys.live_rows;
            erased.deleted_rows = keys.deleted_rows;
            erased.unknown_keys = Vec::from_iter(keys.unknown.iter().cloned());
            erased.staying_rows = keys.staying.len();
            erased.ends_history = erased.rows > 0 || names::has_unused_folder(table, state, &history).await?;
            Subject::Rows { keys: Arc::new(keys), is_about }
        }
        Request::PrivateColumns(redact) => {
            let settings = state.settings.clone();
            // A file may hold a column that was dropped before the history begins.
            let mut dropped = settings.renamed.iter().filter(|(_, now)| now.is_none() && settings.is_purge_due);
            let has_withheld =
                |schema: &Schema| schema.columns.iter().any(|column| settings.withholds(&column.name, &schema.key));
            let were_stored = history.eras.iter().any(|era| has_withheld(&era.schema))
                || dropped.any(|(name, _)| settings.withholds(name, &state.schema.key));
            erased.ends_history = were_stored;
            Subject::PrivateColumns { settings, were_stored, redact }
        }
        Request::Copies(erased_at) => {
            erased.ends_history = erased_at.iter().any(|&at| state.erasures.iter().all(|known| known.at != at));
            return Ok((erased, Subject::DeadRows));
        }
    };
    erased.ends_history = erased.ends_history || history.holds(table, &subject).await?;
    Ok((erased, subject))
}

/// Step 1: commits the live places without the subject.
///
/// Sets `may_have_rival` if another process may still be writing a compaction's files, even if this try then fails.
async fn commit<'a>(writer: &mut Writer, request: Request<'a>, may_have_rival: &mut bool) -> Result<Outcome<'a>> {
    let table = writer.table().clone();
    // An erasure of rows is recorded even if it finds nothing, since their records may still be on their way.
    if !matches!(request, Request::Rows(..)) {
        let state = table.refresh().await?;
        let (erased, subject) = survey(&table, &state, request).await?;
        if !erased.ends_history {
            // A last erasure without keys was of this kind, and may have been killed before it cleared the past.
            let may_be_unfinished = state.erasures.last().is_some_and(|last| last.keys.is_empty());
            return Ok(Outcome { subject: may_be_unfinished.then_some(subject), ..Outcome::default() });
        }
    }
    table.state().require_no_redirect()?;
    writer.acquire().await?;
    *may_have_rival |= finish_plans(&table).await?;
    let state = writer.acquire().await?;
    if !state.plans.is_empty() {
        return Err(Error::conflict("another compaction was planned"));
    }
    if matches!(request, Request::Rows(..)) {
        // The rows may have later versions in the staging table.
        state.require_no_resync()?;
    }
    let (mut erased, subject) = survey(&table, &state, request).await?;
    let eraser = Eraser::new(&table, &state, &subject)?;
    let mut replacement = writer.begin_replacement(&state, &eraser.schema_after).await?;
    replacement.commit.ends_history = erased.ends_history;
    eraser.rewrite_live(&mut replacement).await?;
    erased.awaited_consumers = carry::deletes(&state, &subject, &mut replacement).await?;

    let fresh_secret = || format!("{:032x}", table.env().random());
    let secret = state.erasures.last().map_or_else(fresh_secret, |last| last.secret.clone());
    let key_columns = Vec::from_iter(state.schema.key.iter().filter_map(|name| state.schema.find(name).ok().cloned()));
    let record =
        |at: Instant| Erasure { at, secret: secret.clone(), key_columns: key_columns.clone(), ..Erasure::default() };
    let records = match (&subject, request) {
        (Subject::Rows { keys, .. }, _) => vec![keys.blocked_by(record(replacement.instant()), &state.source)],
        (_, Request::Copies(erased_at)) => erased_at.iter().copied().map(record).collect(),
        _ => vec![record(replacement.instant())],
    };
    replacement.commit.erasures = records.into_iter().map(Arc::new).collect();
    let has_emptied_folders = !replacement.commit.void_partitions.is_empty();
    writer.replace(replacement).await?;
    Ok(Outcome { erased, subject: Some(subject), has_emptied_folders })
}

/// Ends the history with an empty commit.
async fn end_history(writer: &mut Writer, subject: &Subject<'_>) -> Result<()> {
    let state = writer.acquire().await?;
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    replacement.commit.ends_history = true;
    carry::deletes(&state, subject, &mut replacement).await?;
    writer.replace(replacement).await
}

/// Completes the pending compactions. Returns whether another process may still be writing one's files.
async fn finish_plans(table: &Table) -> Result<bool> {
    let started_at = Moment::now();
    let mut has_rival = false;
    for &instant in table.state().plans.keys() {
        if !pending::is_compaction_begun(table.storage(), instant).await? {
            continue;
        }
        while table.refresh().await?.plans.contains_key(&instant) && started_at.elapsed() < COMPACTION_TIMEOUT {
            sleep(Duration::from_millis(100)).await;
        }
        has_rival |= table.state().plans.contains_key(&instant);
    }
    compact::run_pending(table).await?;
    Ok(has_rival)
}
