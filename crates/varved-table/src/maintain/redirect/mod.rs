//! Moving a live table to other storage.
//!
//! 1. *Copying*: the files are copied while the table is written.
//! 2. *Sealed*: the source's ledger takes no other entry, and what came meanwhile is copied.
//! 3. *Active*: the table is at the destination, whose ledger goes on from the source's.
//!
//! Each stage, and a cancel, is an entry in the source's ledger, so activating and cancelling cannot both happen. Until
//! then the destination holds a `Forward`, which sends whoever opens it to the source. Every step can be done again.
//!
//! A move holds the source's lock. A second process that went on with the same move could fall behind, and would then
//! delete and overwrite files of a table that has arrived.

mod copy;

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use varved_core::env::Env;
use varved_core::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::hudi::properties;
use crate::ledger::{self, Change, FENCED, Forward, LedgerLocation, Redirect, Stage, TablePointer};
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;
use crate::{layout, place, recovery};
use copy::Copier;

/// How [`Table::redirect`](varved::Table::redirect) works.
#[derive(Clone, Default)]
pub struct RedirectOptions {
    writer_only: bool,
    ledger: Option<Option<String>>,
    on_progress: Option<Arc<dyn Fn(RedirectProgress) + Send + Sync>>,
}

/// How far a redirect has come in its present stage.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct RedirectProgress {
    /// `copying`, or `sealed` while writers wait.
    pub stage: &'static str,
    /// The files so far.
    pub files: usize,
    /// All the files.
    pub of: usize,
}

/// Where a table is, and whether it is on its way elsewhere.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RedirectStatus {
    /// `none`, `copying`, `sealed`, `cancelled` until its copy is deleted, or `active` if the table has left the folder.
    pub state: &'static str,
    /// Where the table is now.
    pub location: String,
    /// Where it is going, or has gone.
    pub destination: Option<String>,
    /// Whether other clients may still read the source.
    pub writer_only: bool,
    /// What another engine has done to the source since the table left it.
    pub problem: Option<String>,
}

impl RedirectOptions {
    /// Lets other Hudi clients go on reading the source's last state.
    pub fn writer_only(self, writer_only: bool) -> Self {
        Self { writer_only, ..self }
    }

    /// Keeps the ledger in this PostgreSQL database, or with `None` in the destination's store. By default it keeps its kind.
    pub fn ledger(self, url: Option<&str>) -> Self {
        Self { ledger: Some(url.map(String::from)), ..self }
    }

    /// Calls this as the work goes on.
    pub fn on_progress(self, report: impl Fn(RedirectProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }
}

impl fmt::Debug for RedirectOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The ledger's URL may hold a password.
        f.debug_struct("RedirectOptions").field("writer_only", &self.writer_only).finish_non_exhaustive()
    }
}

fn name_of(storage: &Storage) -> Result<String> {
    Ok(storage.url("")?.as_str().trim_end_matches('/').into())
}

/// Moves a table, or goes on with a move that was cut short.
pub async fn start(table: &Table, to: &Storage, options: &RedirectOptions) -> Result<()> {
    if table.refresh().await?.former_places.contains(&name_of(to)?) {
        let location = to.location();
        return Err(Error::input(format!(
            "{location} redirects to this table, which would make a cycle; `varved redirect drop {location}` brings it back"
        )));
    }
    run(table, to, options).await
}

/// Brings a table back to a folder that it has left.
pub async fn drop(table: &Table, home: &Storage, options: &RedirectOptions) -> Result<()> {
    let (places, name) = (table.refresh().await?.former_places.clone(), name_of(home)?);
    if places.is_empty() || !(places.contains(&name) || name == name_of(table.storage())?) {
        return Err(Error::input(format!(
            "{} redirects nowhere; give the folder that the table has left",
            home.location()
        )));
    }
    run(table, home, options).await
}

async fn run(table: &Table, to: &Storage, options: &RedirectOptions) -> Result<()> {
    let state = table.state();
    if name_of(table.storage())? == name_of(to)? && !state.former_places.is_empty() {
        return Ok(());
    }
    if to.lies_within(table.storage()) || table.storage().lies_within(to) {
        return Err(Error::input(format!("{} is the table's own folder, or lies within or around it", to.location())));
    }
    if state.settings.group.is_some() {
        return Err(Error::input("a table of a group shares its ledger, and cannot be moved alone"));
    }
    table.site().exclusively(table.env(), run_alone(table, to, options)).await
}

/// The id of the table that is in a folder, or that the folder leads to.
async fn id_of_table_in(folder: &Storage, env: &Arc<Env>) -> Result<Option<String>> {
    Ok(match Table::as_left_in(folder.clone(), env).await? {
        Some(left) => Some(left.state().id.clone()).filter(|id| !id.is_empty()),
        None => TablePointer::of(folder).await?.forward.map(|forward| forward.id),
    })
}

/// Whether the table can go to a folder without harm to anything in it or around it.
async fn is_free_for(table: &Table, to: &Storage, is_return: bool) -> Result<bool> {
    let id = &table.state().id;
    if is_return {
        return Ok(id_of_table_in(to, table.env()).await?.is_none_or(|found| found == *id));
    }
    if TablePointer::of(to).await?.forward.is_some_and(|forward| forward.id == *id) {
        return Ok(true);
    }
    Ok(place::require_no_nesting(to).await?.iter().all(|path| path.ends_with("/probe")))
}

async fn run_alone(table: &Table, to: &Storage, options: &RedirectOptions) -> Result<()> {
    let state = table.refresh().await?;
    let from = name_of(table.storage())?;
    let name = name_of(to)?;
    let is_return = state.former_places.contains(&name);
    let in_use = Error::input(format!("{} is in use; redirect to an empty folder", to.location()));
    if state.left_for() != Some(&name) && !is_free_for(table, to, is_return).await? {
        return Err(in_use);
    }
    let mut site = TablePointer::default().site(to).await?;
    if site.postgres.is_none() && !is_return {
        let url = options.ledger.as_ref().map_or(table.site().url(), Option::as_deref);
        site = site.on(url, format!("{}-{:x}", state.id, xxh3_64(name.as_bytes())))?;
    }
    site.check(table.env()).await?;

    let wanted = Redirect { from, to: name, stage: Stage::Copying, writer_only: options.writer_only };
    let begin = |state: &TableState| match &state.redirect {
        None => Ok(Some(Change::Redirect(Some(wanted.clone())))),
        Some(other) if other.to == wanted.to && other.stage != Stage::Cancelled => Ok(None),
        Some(_) => state.require_no_redirect().map(|()| None),
    };
    let state = table.append(begin).await?;
    if state.left_for().is_none() {
        let forward =
            Forward { to: wanted.from.clone(), here: wanted.to.clone(), id: state.id.clone(), entry: state.entry };
        let home = TablePointer { member: None, forward: Some(forward) };
        if is_return {
            home.store(to).await?;
        } else if home.create(to, &site, table.env()).await?.forward.is_some_and(|first| first.id != state.id) {
            return cancel(table).await.and(Err(in_use));
        }
        site.record().await?;
        let moved = copy_and_activate(table, to, &site, (&wanted, is_return), options).await;
        // A cancel has deleted the copy, and this process may have added to it since.
        if moved.is_err()
            && !is_return
            && table.state().redirect.is_none()
            && TablePointer::of(to).await? == TablePointer::default()
            && to.size(properties::PATH).await?.is_none()
        {
            delete_copy(table, to).await?;
        }
        moved?;
    }
    Table::open_in(to.clone(), table.env().clone()).await?.publish_head().await.map(std::mem::drop)
}

async fn copy_and_activate(
    table: &Table,
    to: &Storage,
    site: &LedgerLocation,
    (wanted, is_return): (&Redirect, bool),
    options: &RedirectOptions,
) -> Result<()> {
    let cancelled = || Error::input("the redirect was cancelled");
    let stage_of = |state: &TableState| {
        let ours = state.redirect.as_ref().filter(|found| found.to == wanted.to && found.stage != Stage::Cancelled);
        ours.map(|found| found.stage).ok_or_else(cancelled)
    };
    let to_stage = |stage| Some(Change::Redirect(Some(Redirect { stage, ..wanted.clone() })));
    let (mut copier, target) = (Copier::new(table, to, is_return, options), site.open(table.env(), "")?);
    let (source, mut copied) = (table.ledger(), 0);
    // The second round leaves little for the time in which writers wait.
    for _ in 0..2 {
        let state = table.refresh().await?;
        if stage_of(&state)? == Stage::Copying {
            match copier.copy(&state, "copying").await {
                // A clean came in between.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                round => std::mem::drop(round?),
            }
            stage_of(&*table.refresh().await?)?;
            ledger::copy_entries(source, &*target, std::mem::replace(&mut copied, state.entry), state.entry).await?;
            ledger::copy_own(source, &*target, table.env(), state.entry).await?;
        }
    }
    let sealed = table
        .append(|state| {
            Ok(to_stage(Stage::Sealed).filter(|_| stage_of(state).is_ok_and(|stage| stage == Stage::Copying)))
        })
        .await?;
    if stage_of(&sealed)? == Stage::Active {
        return Ok(());
    }
    let strays = copier.finish(&sealed).await?;
    ledger::copy_entries(source, &*target, copied, sealed.entry).await?;
    ledger::copy_own(source, &*target, table.env(), sealed.entry).await?;
    // The move may have been cancelled meanwhile.
    if table.refresh().await?.entry == sealed.entry {
        to.delete_all(strays).await?;
        match target.gc_boundary().await? {
            emptied @ FENCED.. => target.replace_gc_boundary(emptied, sealed.retention.start.entry).await?,
            _ => target.raise_gc_boundary(sealed.retention.start.entry).await?,
        }
        target.forget_checkpoints(sealed.retention.pruned).await?;
        target.forget_entries(sealed.retention.pruned).await?;
    }
    let activate = |state: &TableState| match stage_of(state)? {
        Stage::Active => Ok(None),
        _ if state.entry == sealed.entry => Ok(to_stage(Stage::Active)),
        _ => Err(cancelled()),
    };
    table.append(activate).await.map(std::mem::drop)
}

/// Gives up a redirect that is not active, and deletes its copy. False if there was none.
pub async fn cancel(table: &Table) -> Result<bool> {
    table.refresh().await?;
    let give_up = |state: &TableState| match &state.redirect {
        Some(Redirect { stage: Stage::Active, .. }) => {
            Err(Error::input("the redirect is active; `varved redirect drop` brings the table back"))
        }
        Some(Redirect { stage: Stage::Cancelled, .. }) | None => Ok(None),
        Some(redirect) => Ok(Some(Change::Redirect(Some(Redirect { stage: Stage::Cancelled, ..redirect.clone() })))),
    };
    let state = table.append(give_up).await?;
    let Some(redirect) = &state.redirect else { return Ok(false) };
    let copy = table.storage().elsewhere(&redirect.to)?;
    // A folder that the table has left before must go on pointing to it.
    if !state.former_places.contains(&redirect.to)
        && TablePointer::of(&copy).await?.forward.is_some_and(|forward| forward.id == state.id)
    {
        delete_copy(table, &copy).await?;
    }
    let end = |now: &TableState| Ok((now.redirect == state.redirect).then_some(Change::Redirect(None)));
    table.append(end).await.map(|_| true)
}

async fn delete_copy(table: &Table, copy: &Storage) -> Result<()> {
    empty(table, copy).await?;
    let mut rest = copy.list("").await?;
    rest.retain(|path| layout::is_own(path, &table.state().settings));
    rest.sort_by_key(|path| path.ends_with("/home.json"));
    for path in rest {
        copy.delete(&path).await?;
    }
    Ok(())
}

/// Deletes a copy's files and its ledger, apart from what points on or keeps other clients out.
async fn empty(table: &Table, copy: &Storage) -> Result<()> {
    ledger::clear(&*TablePointer::default().site(copy).await?.open(table.env(), "")?).await?;
    let mut files = copy.list("").await?;
    let settings = &table.state().settings;
    files.retain(|path| layout::is_own(path, settings) && !LedgerLocation::holds(path) && path != properties::PATH);
    copy.delete_all(files).await
}

/// For an erasure: leaves nothing in the folders that the table has left but the way to it.
pub async fn empty_former_places(table: &Table) -> Result<()> {
    if table.state().former_places.is_empty() {
        return Ok(());
    }
    // The table must not be on its way back to one of them.
    table.site().exclusively(table.env(), empty_former_places_alone(table)).await
}

async fn empty_former_places_alone(table: &Table) -> Result<()> {
    let state = table.refresh().await?;
    if table.has_moved() {
        return Err(table.moved());
    }
    for place in &state.former_places {
        let folder = table.storage().elsewhere(place)?;
        // The user may have deleted it, and even made another table there.
        if id_of_table_in(&folder, table.env()).await?.as_ref() == Some(&state.id) {
            let forward = Forward {
                to: name_of(table.storage())?,
                here: place.clone(),
                id: state.id.clone(),
                entry: state.entry,
            };
            TablePointer { member: None, forward: Some(forward) }.store(&folder).await?;
            folder
                .put(
                    properties::PATH,
                    properties::moved(&state.settings, &state.schema.key, &name_of(table.storage())?, false),
                )
                .await?;
            empty(table, &folder).await?;
        }
    }
    Ok(())
}

/// `asked` is the folder that the table was opened by.
pub async fn status(table: &Table, asked: &Storage) -> Result<RedirectStatus> {
    let (state, location) = (table.refresh().await?, name_of(table.storage())?);
    let mut status = RedirectStatus { state: "none", location, destination: None, writer_only: false, problem: None };
    if let Some(Redirect { to, stage, writer_only, .. }) = state.redirect.clone() {
        return Ok(RedirectStatus { state: stage.word(), destination: Some(to), writer_only, ..status });
    }
    if state.former_places.contains(&name_of(asked)?) {
        (status.state, status.destination) = (Stage::Active.word(), Some(status.location.clone()));
        if let Some(source) = Table::as_left_in(asked.clone(), table.env()).await? {
            status.writer_only = source.state().redirect.as_ref().is_some_and(|redirect| redirect.writer_only);
            status.problem = match recovery::own_timeline(&source).await {
                Err(error) if !error.is_transient() => Some(error.to_string()),
                checked => checked.map(|_| None)?,
            };
        }
    }
    Ok(status)
}
