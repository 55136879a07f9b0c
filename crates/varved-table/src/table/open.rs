//! Opening a table, wherever it has moved to.
//!
//! A handle stays with one folder and one back end, so that no file is written to one place and committed in another.
//! Once [`Table::has_moved`], its owner opens the table again.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep};
use varved_core::config::Settings;
use varved_core::env::Env;
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Result};

use super::journal::{MOVE_POLL_INTERVAL, MOVE_TIMEOUT};
use super::state::{Retention, TableState};
use super::{Inner, Table};
use crate::hudi::properties;
use crate::ledger::{self, Change, Entry, Forward, HistoryStart, LedgerLocation, TableChange, TablePointer};
use crate::place;
use crate::storage::Storage;

const MAX_HOPS: usize = 32;

impl Table {
    /// Opens the table that is stored there.
    pub async fn open_in(storage: Storage, env: Arc<Env>) -> Result<Self> {
        if let Some(table) = Self::find(&storage, &env).await? {
            return Ok(table);
        }
        let hint = match storage.size(properties::PATH).await? {
            Some(_) => "it is a Hudi table that varved did not write; `varved adopt` takes it over",
            None => "give a table's own folder, which is <warehouse>/<name>",
        };
        Err(Error::input(format!("{} is no varved table: {hint}", storage.location())))
    }

    pub async fn find(storage: &Storage, env: &Arc<Env>) -> Result<Option<Self>> {
        Ok(Some(Self::load(storage.clone(), env).await?).filter(Self::is_made))
    }

    fn is_made(&self) -> bool {
        self.state().own_entry > 0
    }

    /// Opens the table for writing, makes it if there is none, and records the settings if they changed.
    pub async fn open_or_create(storage: Storage, env: Arc<Env>, settings: &Settings) -> Result<Self> {
        let mut table = Self::load(storage.clone(), &env).await?;
        if !table.is_made() {
            // A rival may be making the table right now, and its entries come before its properties.
            if storage.size(properties::PATH).await?.is_some() && Self::find(&storage, &env).await?.is_none() {
                let location = storage.location();
                let adopt = Remedy::new("adopt", &[]);
                return Err(Error::input(format!(
                    "{location} holds a Hudi table that varved did not write; run {adopt}, or choose another `name`"
                ))
                .with_remedies([adopt]));
            }
            place::require_free_place(&storage, &env).await?;
            TablePointer::settle(&storage, &env, settings.group.as_deref()).await?;
            table = Self::load(storage, &env).await?;
        }
        let group = table.0.home.member.as_ref().map(|member| &member.group);
        if group != settings.group.as_ref() {
            let made = group.map_or("in no group".into(), |group| format!("in the group `{group}`"));
            return Err(Error::config(format!(
                "the table was made {made}, and its ledger with it; put `group` back, or choose a new `name`"
            )));
        }
        table.site().check(&env).await?;
        table.configure(settings).await?;
        Ok(table)
    }

    /// Whether a table has been made there, or is being made. It does not open it.
    pub async fn exists(storage: &Storage, env: &Env) -> Result<bool> {
        let home = TablePointer::of(storage).await?;
        let site = home.site(storage).await?;
        Ok(home != TablePointer::default() || site.postgres.is_some() || site.open(env, "")?.head(0).await? > 0)
    }

    /// False if the table has been deleted, made anew or moved since this handle opened it.
    pub async fn is_still_there(&self) -> Result<bool> {
        let refreshed = self.refresh().await;
        if self.has_moved() || TablePointer::of(self.storage()).await? != self.0.home {
            return Ok(false);
        }
        let state = match refreshed {
            Err(error) if error.kind() == ErrorKind::Damaged => return Ok(false),
            refreshed => refreshed?,
        };
        Ok(match self.entry_if_any(state.own_entry).await? {
            Some(entry) => {
                let is_replaced = entry.number == state.entry && !entry.writer.contains(&state.entry_writer);
                !is_replaced
                    && !state.changes_in(&entry).is_empty()
                    && self.0.home.site(self.storage()).await?.postgres == self.site().postgres
            }
            None => false,
        })
    }

    /// Whether the table or its ledger has gone elsewhere, or to Spark, as far as this handle has seen.
    pub fn has_moved(&self) -> bool {
        let state = self.state();
        self.0.is_left_behind.load(Ordering::Relaxed) || state.left_for().is_some() || state.is_handed_back
    }

    /// This handle, or one on the table where it is now.
    pub async fn followed(&self) -> Result<Self> {
        match self.refresh().await {
            _ if self.has_moved() => Self::open_in(self.storage().clone(), self.env().clone()).await,
            refreshed => refreshed.map(|_| self.clone()),
        }
    }

    pub fn site(&self) -> &LedgerLocation {
        &self.0.site
    }

    /// The table before its first entry.
    pub(crate) fn first_state(&self) -> TableState {
        let Some(member) = &self.0.home.member else { return TableState::default() };
        let (id, entry) = (member.id.clone(), member.since);
        let start = HistoryStart { entry, ..HistoryStart::default() };
        let retention = Retention { start, pruned: entry, ..Retention::default() };
        TableState { id, entry, retention, ..TableState::default() }
    }

    /// Records the settings, if they changed.
    pub async fn configure(&self, settings: &Settings) -> Result<Arc<TableState>> {
        let configure = |state: &TableState| {
            let stored = (state.own_entry > 0).then_some(&*state.settings);
            let next = state.settings_after(settings)?;
            Ok((stored != Some(&next)).then(|| Change::Configure(Arc::new(next))))
        };
        self.append(configure).await
    }

    async fn load(mut storage: Storage, env: &Arc<Env>) -> Result<Self> {
        let (began, mut hops, mut id) = (Instant::now(), 0, None);
        while hops < MAX_HOPS {
            let home = TablePointer::of(&storage).await?;
            if let Some(forward) = &home.forward {
                id.get_or_insert(forward.id.clone());
                (storage, hops) = (follow(storage, forward, env).await?, hops + 1);
                continue;
            }
            let table = Self::unread(storage.clone(), env, home).await?;
            match table.reload().await {
                Err(_) if table.has_moved() && began.elapsed() < MOVE_TIMEOUT => sleep(MOVE_POLL_INTERVAL).await,
                state => match state?.left_for() {
                    Some(to) if id.get_or_insert(table.state().id.clone()) == &table.state().id => {
                        (storage, hops) = (storage.elsewhere(to)?, hops + 1)
                    }
                    _ if id.is_some_and(|id| id != table.state().id) => {
                        return Err(Error::damaged(format!(
                            "the table has moved to {}, where it no longer is",
                            storage.location()
                        )));
                    }
                    _ if table.0.home.member.is_some()
                        && !table.is_made()
                        && storage.size(properties::PATH).await?.is_some()
                        && !table.refresh().await.is_ok_and(|state| state.own_entry > 0) =>
                    {
                        return Err(Error::damaged(format!(
                            "{} has lost its group's ledger, {}",
                            storage.location(),
                            table.site().folder.location()
                        )));
                    }
                    _ if table.state().is_handed_back => {
                        table.publish_head().await?;
                        // `adopt` is not attached as a remedy, because pasting it would undo the hand-back.
                        return Err(Error::input(format!(
                            "{} has been handed back to Spark; `varved adopt` takes it over again",
                            storage.location()
                        )));
                    }
                    _ if table.is_made() => return table.require_no_lost_commit().await.map(|()| table),
                    _ => return Ok(table),
                },
            }
        }
        Err(Error::conflict(format!("the redirects of {} have no end; try again", storage.location())))
    }

    /// The table as this very folder last knew it. `None` if the folder only points on.
    pub async fn as_left_in(storage: Storage, env: &Arc<Env>) -> Result<Option<Self>> {
        let home = TablePointer::of(&storage).await?;
        if home.forward.is_some() {
            return Ok(None);
        }
        let table = Self::unread(storage, env, home).await?;
        table.reload().await.map(|_| Some(table))
    }

    async fn unread(storage: Storage, env: &Arc<Env>, home: TablePointer) -> Result<Self> {
        let site = home.site(&storage).await?;
        Ok(Self(Arc::new(Inner {
            ledger: site.open(env, home.key())?,
            writer: env.uuid(),
            env: env.clone(),
            storage,
            home,
            site,
            state: Mutex::default(),
            published: tokio::sync::Mutex::new(0),
            is_left_behind: false.into(),
            staged: None,
        })))
    }
}

/// Where to look next. If the source has decided that the table is here, this completes its arrival.
async fn follow(here: Storage, forward: &Forward, env: &Arc<Env>) -> Result<Storage> {
    let there = here.elsewhere(&forward.to)?;
    let is_outdated = TablePointer::of(&there).await?.forward.is_some_and(|back| back.entry > forward.entry);
    if !is_outdated {
        let source = Table::as_left_in(there.clone(), env).await?;
        let Some(source) = source.filter(|source| source.state().left_for() == Some(&forward.here)) else {
            return Ok(there);
        };
        let (state, ledger) = (source.publish_head().await?, TablePointer::default().site(&here).await?.open(env, "")?);
        ledger::copy_entries(source.ledger(), &*ledger, state.entry - 1, state.entry).await?;
        // Anyone may write this, so it must not say who did.
        let changes = vec![TableChange { table: state.id.clone(), change: Change::Redirect(None) }];
        let arrival = Entry { number: state.entry + 1, writer: String::new(), changes };
        let _ = ledger.append(arrival.number, ledger::encode(&arrival)?).await?;
    }
    if TablePointer::of(&here).await?.forward.as_ref() == Some(forward) {
        TablePointer::default().store(&here).await?;
    }
    if let Some(arrived) = Table::as_left_in(here.clone(), env).await? {
        arrived.publish_head().await?;
    }
    Ok(here)
}
