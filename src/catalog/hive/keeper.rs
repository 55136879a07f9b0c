//! Decides which table to sync when, and what to say when that fails.
//!
//! | A table that | Is synced |
//! |---|---|
//! | Is newly followed, or has another shape | In the next round |
//! | Has only new commits | Once a minute at most, and a few tables a round, to move its stamp on |
//! | Failed | After a wait that doubles |
//! | Has not changed | Only if the metastore may have forgotten it |
//!
//! After a failure the metastore is probed. If that fails too, it is an outage, and no table is tried until it is over.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;
use varved_core::{Error, Result};
use varved_table::table::Table;

use super::client::Client;
use super::followed::Slot;
use super::plan::{Plan, Shape};
use super::sync::{Notes, sync};

const STAMP_INTERVAL: Duration = Duration::from_secs(60);
const STAMPS_PER_ROUND: usize = 2;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// A table's first failure may be a race with its last owner.
const FAILURES_TO_WARN: u32 = 2;
/// While this many tables are failing, the others that do are not warned of.
const MAX_WARNED_TABLES: usize = 10;
const MAX_PASSES: usize = 3;
/// How long the last round may spend on tables that fail, each of which may wait out a time limit.
const MAX_WASTED: Duration = Duration::from_secs(30);

pub struct CatalogSync {
    client: Client,
    health: Health,
    tracks: BTreeMap<String, Track>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Unknown,
    Up,
    Down,
}

#[derive(Default)]
struct Track {
    slot: Weak<Slot>,
    notes: Notes,
    /// The shape that the last sync failed on.
    failed_on: Option<Shape>,
    /// The newest ledger entry that is known to have left the shape as it was last tried.
    seen_entry: u64,
    tried_at: Option<Instant>,
    failures: u32,
}

enum Due {
    Now,
    ForStamp,
    No,
}

impl CatalogSync {
    pub fn new(client: Client) -> Self {
        Self { client, health: Health::Unknown, tracks: BTreeMap::new() }
    }

    /// Syncs those of the followed tables that are due. It fails in an outage.
    pub async fn round(&mut self, mut slots: Vec<Arc<Slot>>) -> Result<()> {
        slots.retain(|slot| slot.is_followed());
        if self.health == Health::Down && !slots.is_empty() {
            self.probe().await?;
        }
        // The server may have restarted, and one table will tell whether it has kept them.
        let mut needs_sample = self.client.has_lost_connection();
        let mut stamps = Vec::new();
        for slot in slots {
            let track = self.track(&slot);
            let is_sample = track.notes.synced.is_some() && std::mem::take(&mut needs_sample);
            match track.due(&slot.table()) {
                _ if !slot.is_followed() => {}
                Due::ForStamp if !is_sample => stamps.push((track.tried_at, slot)),
                Due::No if !is_sample => {}
                _ => self.attempt_and_report(&slot).await?,
            }
        }
        stamps.sort_by_key(|(tried_at, _)| *tried_at);
        for (_, slot) in stamps.iter().filter(|(_, slot)| slot.is_followed()).take(STAMPS_PER_ROUND) {
            self.attempt_and_report(slot).await?;
        }
        Ok(())
    }

    /// Tries once each table that is at all behind, and returns the failures.
    pub async fn last_round(&mut self, slots: &[Arc<Slot>]) -> Vec<Error> {
        let (mut failures, mut wasted) = (Vec::new(), Duration::ZERO);
        for slot in slots {
            if wasted > MAX_WASTED {
                failures.push(Error::unavailable("the tables after these were not tried"));
                break;
            }
            let began = Instant::now();
            let outcome = match slot.refresh().await {
                Ok(table) if self.track(slot).is_in_step(&table) => continue,
                Ok(_) => self.attempt(slot).await,
                Err(error) => Ok(Err(error)),
            };
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(error)) => {
                    failures.push(error.in_table(&slot.name));
                    wasted += began.elapsed();
                }
                Err(outage) => return vec![outage],
            }
        }
        failures
    }

    /// False if a later table has shown that the metastore has forgotten an earlier one.
    pub fn has_synced(&mut self, slots: &[Arc<Slot>]) -> bool {
        slots.iter().all(|slot| self.track(slot).notes.synced.is_some() || !slot.table().state().schema.is_defined())
    }

    fn track(&mut self, slot: &Arc<Slot>) -> &mut Track {
        let track = self.tracks.entry(slot.name.clone()).or_default();
        if track.slot.as_ptr() != Arc::as_ptr(slot) {
            track.slot = Arc::downgrade(slot);
            track.forget();
        }
        track
    }

    async fn probe(&mut self) -> Result<()> {
        let probed = self.client.has_database().await;
        let was = std::mem::replace(&mut self.health, if probed.is_ok() { Health::Up } else { Health::Down });
        match (&probed, was) {
            (Err(_), Health::Down) | (Ok(_), Health::Unknown | Health::Up) => {}
            (Err(error), _) => {
                tracing::warn!("Hive sync waits, and ingestion goes on: {}", error.without_values());
                self.tracks.values_mut().for_each(Track::forget);
            }
            (Ok(_), Health::Down) => tracing::info!("the Hive metastore answers again; catching up"),
        }
        probed.map(drop)
    }

    async fn attempt_and_report(&mut self, slot: &Arc<Slot>) -> Result<()> {
        let (before, table) = (self.track(slot).failures, &slot.name);
        let Err(error) = self.attempt(slot).await?.map_err(|error| error.without_values()) else {
            if before >= FAILURES_TO_WARN {
                tracing::info!(table, "it is in step with the Hive metastore again");
            }
            return Ok(());
        };
        let is_failing = |track: &&Track| {
            track.failures >= FAILURES_TO_WARN && track.slot.upgrade().is_some_and(|slot| slot.is_followed())
        };
        let failing = self.tracks.values().filter(is_failing).count();
        match before + 1 {
            FAILURES_TO_WARN if failing <= MAX_WARNED_TABLES => tracing::warn!(table, "Hive sync is put off: {error}"),
            FAILURES_TO_WARN if failing == MAX_WARNED_TABLES + 1 => {
                tracing::warn!("Hive sync is put off for more tables, which the debug log names")
            }
            _ => tracing::debug!(table, "Hive sync is put off: {error}"),
        }
        Ok(())
    }

    /// The outer error is an outage, and the inner one the table's own.
    async fn attempt(&mut self, slot: &Arc<Slot>) -> Result<Result<()>> {
        if self.health != Health::Up {
            self.probe().await?;
        }
        let mut track = std::mem::take(self.track(slot));
        let synced = track.sync(&mut self.client, slot).await;
        if std::mem::take(&mut track.notes.has_lost_entry) {
            self.tracks.values_mut().for_each(Track::forget);
        }
        track.tried_at = Some(Instant::now());
        self.tracks.insert(slot.name.clone(), track);
        if synced.is_err() {
            self.probe().await?;
        }
        let track = self.track(slot);
        track.failures = if synced.is_ok() { 0 } else { track.failures.saturating_add(1) };
        Ok(synced)
    }
}

impl Track {
    /// Makes the next sync come at once, and trust nothing.
    fn forget(&mut self) {
        (self.notes.synced, self.failed_on, self.tried_at, self.seen_entry) = (None, None, None, 0);
    }

    fn due(&mut self, table: &Table) -> Due {
        let state = table.state();
        let Some(tried_at) = self.tried_at else { return if state.schema.is_defined() { Due::Now } else { Due::No } };
        let tried = self.notes.synced.as_ref().map(|plan| &plan.shape).or(self.failed_on.as_ref());
        if let Some(tried) = tried.filter(|_| state.own_entry != self.seen_entry) {
            if table.has_moved() || !matches!(Plan::of(table), Ok(Some(plan)) if plan.shape == *tried) {
                return Due::Now;
            }
            self.seen_entry = state.own_entry;
        }
        let retry_after = LONGEST_RETRY.min(FIRST_RETRY * 2u32.pow(self.failures.min(10)));
        match &self.notes.synced {
            None if tried_at.elapsed() >= retry_after => Due::Now,
            Some(plan) if plan.commit != state.last_commit && tried_at.elapsed() >= STAMP_INTERVAL => Due::ForStamp,
            _ => Due::No,
        }
    }

    fn is_in_step(&self, table: &Table) -> bool {
        match (Plan::of(table), &self.notes.synced) {
            (Ok(None), _) => true,
            (Ok(Some(plan)), Some(synced)) => plan.commit == synced.commit && plan.shape == synced.shape,
            _ => false,
        }
    }

    /// The ledger is read again after a sync, because of this race:
    ///
    /// 1. Replica A makes a plan, and stalls.
    /// 2. The table moves to replica B, which commits to a new partition, and registers it.
    /// 3. A wakes, and drops that partition, which its plan lacks.
    ///
    /// A then finds that its plan was old, and syncs the new one, even if it has let the table go.
    async fn sync(&mut self, client: &mut Client, slot: &Slot) -> Result<()> {
        self.failed_on = None;
        for pass in 0..MAX_PASSES {
            let plan = match self.next_plan(slot, pass == 0).await {
                Ok(Some(next)) => next,
                Ok(None) => break,
                Err(error) => {
                    self.notes.synced = None;
                    return Err(error);
                }
            };
            if let Err(error) = sync(client, &plan, &mut self.notes).await {
                self.failed_on = Some(plan.shape);
                return Err(error);
            }
            tracing::debug!(table = slot.name, "the Hive metastore is in step as of {}", plan.commit);
        }
        Ok(())
    }

    /// After the first pass, only another shape needs a sync.
    async fn next_plan(&self, slot: &Slot, is_first: bool) -> Result<Option<Plan>> {
        let table = slot.refresh().await?;
        let is_new = |plan: &Plan| self.notes.synced.as_ref().is_none_or(|synced| synced.shape != plan.shape);
        Ok(Plan::of(&table)?.filter(|plan| is_first || is_new(plan)))
    }
}
