//! The source's time up to which a table is complete.
//!
//! A connector sends its changes in the order of the source's log, whatever their topics. So once Kafka has a change
//! that the source made at some time, it has every earlier one. If a table has stored its topic up to the ends that it
//! had after that, the table is complete to that time. A [`Claim`] is such a time with such ends.
//!
//! A heartbeat makes the same claim for a source that is quiet. But it has the connector's time, and a connector that is
//! working off a backlog sends heartbeats too. So the delay of its latest changes is taken off.
//!
//! The time moves on while the ledger stands still, so it is kept in a plain file beside the ledger.

mod heartbeats;
mod watch;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use varved_core::position::{self, Position};
use varved_core::{Error, Result};
use varved_table::ledger::{Change, ReadLease};
use varved_table::ledger::{OWN_FOLDER, Offsets};
use varved_table::table::Table;
use varved_table::table::state::TableState;
use varved_table::write::is_within_snapshot;

use super::TableStatus;
pub use heartbeats::Heartbeats;
pub use watch::CompletenessWatch;

/// A connector that has sent no record for this long has no backlog.
const QUIET_MS: i64 = 10_000;
/// A table that is far behind keeps only this many claims.
const MOST_CLAIMS: usize = 64;
/// How long a question whether a table is drained stays open.
const QUESTION_MS: i64 = 120_000;

/// A table is complete to this time once it has stored its topic up to these offsets.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Claim {
    complete_to_ms: i64,
    offsets: Offsets,
}

/// The stored form of a claim that a table has met.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredClaim {
    table_id: String,
    topic_id: Option<String>,
    claim: Claim,
    has_heartbeats: bool,
    drained_after_entry: u64,
}

/// What is known of how far a table has come.
#[derive(Default)]
pub(crate) struct Completeness {
    /// The source's time up to which the table has every change.
    pub complete_to_ms: Option<i64>,
    /// The source's time up to which Kafka has every change.
    pub delivered_ms: Option<i64>,
    pub has_heartbeats: bool,
    /// The table has read all that its topic had when the ledger got this entry.
    pub drained_after_entry: u64,
}

/// What a daemon knows of one table's completeness.
#[derive(Default)]
pub(super) struct Progress {
    /// The claims that the table has yet to meet, oldest first.
    open: VecDeque<Claim>,
    /// The latest that it has met.
    met: Option<StoredClaim>,
    /// Whether the table's file has been read.
    is_loaded: bool,
    stored_ms: Option<i64>,
    stored_at: Option<Instant>,
    /// The time of the latest claim, met or not.
    delivered_ms: Option<i64>,
    has_heartbeats: bool,
    /// A ledger entry that asks whether the table is drained, with the topic's ends after it.
    question: Option<(u64, Offsets)>,
    /// The last such entry whose ends the table has reached, and the last that its file tells of.
    answered_entry: u64,
    stored_entry: u64,
}

impl Progress {
    /// A question that is open stays, since the ends of a newer one might never be reached under load.
    fn note(&mut self, has_heartbeats: bool, question: Option<(u64, Offsets)>) {
        self.has_heartbeats = has_heartbeats;
        self.question = self.question.take().or(question);
    }
}

fn path() -> String {
    format!("{OWN_FOLDER}/complete.json")
}

pub(crate) fn reaches(offsets: &Offsets, ends: &Offsets) -> bool {
    ends.iter().all(|(partition, &end)| offsets.get(partition).copied().unwrap_or(0) >= end)
}

impl StoredClaim {
    /// The claim's time, unless the table has been moved back or replaced since it met the claim.
    fn time_for(&self, state: &TableState) -> Option<i64> {
        let is_same_topic = self.table_id == state.id && self.topic_id == state.source.topic_id;
        let is_met = is_same_topic && reaches(&state.source.offsets, &self.claim.offsets);
        Some(self.claim.complete_to_ms).filter(|&time_ms| is_met && time_ms > 0)
    }

    /// A file that cannot be parsed counts as none, since the next claim replaces it.
    async fn read(table: &Table) -> Result<Option<Self>> {
        Ok(table.storage().get(&path()).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }
}

/// The time that the ledger alone vouches for: every partition has had a change at least that late.
fn by_ledger_ms(state: &TableState) -> Option<i64> {
    let seen = state.source.seen();
    let time_of = |partition: &i32| {
        let run = seen.snapshots.as_ref().and_then(|snapshots| snapshots.runs.get(partition));
        let furthest = Position::parse(seen.furthest.get(partition)?);
        // The rows of a snapshot show nothing of the changes, and those of an incremental one have no place.
        furthest.time_ms.filter(|_| run.is_none_or(|run| run.is_over) && !furthest.place.is_empty())
    };
    state.source.offsets.keys().map(time_of).min().flatten().filter(|&time_ms| !is_within_first_scan(state, time_ms))
}

/// Whether an incremental snapshot may still have been loading a new table at this time. Such a snapshot marks no end.
fn is_within_first_scan(state: &TableState, time_ms: i64) -> bool {
    let seen = state.source.seen();
    let had_rows = state.schema.lineage.reloads > 0 || seen.snapshots.iter().any(|snapshots| snapshots.ended.is_some());
    !had_rows && seen.scanned_ms.is_some_and(|scanned_ms| time_ms < scanned_ms.saturating_add(QUIET_MS))
}

/// The time of the latest change that a table has stored, or else of its snapshot.
fn latest_change_ms(state: &TableState) -> Option<i64> {
    let seen = state.source.seen();
    let snapshot = seen.snapshots.as_ref().and_then(|snapshots| snapshots.ended.as_ref());
    seen.latest_ms.or_else(|| position::time_ms(Some(&snapshot?.first))).filter(|&ms| ms > 0)
}

/// How complete a table is, by what is stored.
pub(crate) async fn stored(table: &Table) -> Result<Completeness> {
    let stored = StoredClaim::read(table).await?.unwrap_or_default();
    let state = table.refresh().await?;
    let complete_to_ms = stored.time_for(&state).max(by_ledger_ms(&state));
    let drained_after_entry = if stored.table_id == state.id { stored.drained_after_entry } else { 0 };
    Ok(Completeness {
        complete_to_ms,
        delivered_ms: complete_to_ms,
        has_heartbeats: stored.has_heartbeats,
        drained_after_entry,
    })
}

/// Asks a table's daemon to store when the table has read all that its topic has now. The question is a read lease,
/// since the daemon looks at the ledger in any case. Returns its entry, unless the ledger cannot be written.
pub(crate) async fn ask_if_drained(table: &Table) -> Option<u64> {
    let until = varved_core::Instant::from_unix_ms(table.env().clock.now_ms() + QUESTION_MS);
    let lease = |state: &TableState| {
        Ok(Some(Change::Lease(ReadLease { entry: state.entry, commit: state.last_commit, until })))
    };
    table.append(lease).await.ok().map(|state| state.entry)
}

impl TableStatus {
    /// The source's time up to which the table is complete. `None` if that is unknown, or another replica knows it.
    pub fn complete_to_ms(&self) -> Option<i64> {
        let details = self.details();
        let state = details.table.as_ref().filter(|_| !details.is_elsewhere)?.state();
        details.completeness.met.as_ref().and_then(|met| met.time_for(&state)).max(by_ledger_ms(&state))
    }

    pub(crate) fn completeness(&self) -> Completeness {
        let complete_to_ms = self.complete_to_ms();
        let progress = &self.details().completeness;

        Completeness {
            complete_to_ms,
            delivered_ms: complete_to_ms.max(progress.delivered_ms),
            has_heartbeats: progress.has_heartbeats,
            drained_after_entry: progress.answered_entry,
        }
    }

    fn add_claim(&self, claim: Claim) {
        let Progress { open, delivered_ms, .. } = &mut self.details().completeness;
        *delivered_ms = Some(claim.complete_to_ms).max(*delivered_ms);
        if open.len() == MOST_CLAIMS {
            open.pop_back();
        }
        open.push_back(claim);
    }

    /// Reads the table's file if that is still to do, and takes the claims that the table has met by now.
    async fn meet_claims(&self, table: &Table) -> Result<()> {
        if !self.details().completeness.is_loaded {
            let stored = StoredClaim::read(table).await?;
            let progress = &mut self.details().completeness;
            progress.stored_ms = stored.as_ref().and_then(|stored| stored.time_for(&table.state()));
            progress.met = stored;
            progress.is_loaded = true;
        }
        let state = table.state();
        let mut details = self.details();
        let mut offsets = details.starts.clone();
        offsets.extend(&state.source.offsets);
        let is_partial = details.staging.is_some() || is_within_snapshot(&state.source.seen());
        let progress = &mut details.completeness;
        if let Some((entry, _)) = progress.question.take_if(|(_, ends)| reaches(&offsets, ends)) {
            progress.answered_entry = entry;
        }
        let mut latest_ms = None;
        progress.open.retain(|claim| {
            let is_met = reaches(&offsets, &claim.offsets);
            latest_ms = latest_ms.max(is_met.then_some(claim.complete_to_ms));
            !is_met
        });
        let known_ms = progress.met.as_ref().and_then(|met| met.time_for(&state));
        if let Some(complete_to_ms) = latest_ms.filter(|_| latest_ms > known_ms && !is_partial)
            && !is_within_first_scan(&state, complete_to_ms)
        {
            let claim = Claim { complete_to_ms, offsets: state.source.offsets.clone() };
            progress.met = Some(StoredClaim {
                table_id: state.id.clone(),
                topic_id: state.source.topic_id.clone(),
                claim,
                ..StoredClaim::default()
            });
        }
        Ok(())
    }

    /// Stores the latest claim that the table has met, if that says more than what is stored.
    async fn store_claim(&self, table: &Table) -> Result<()> {
        let state = table.state();
        let (time_ms, drained_after_entry, bytes) = {
            let progress = &self.details().completeness;
            let time_ms = progress.met.as_ref().map(|met| met.claim.complete_to_ms);
            let is_later = time_ms != progress.stored_ms && time_ms > by_ledger_ms(&state);
            if !is_later && progress.answered_entry == progress.stored_entry {
                return Ok(());
            }
            let met = progress
                .met
                .clone()
                .unwrap_or_else(|| StoredClaim { table_id: state.id.clone(), ..StoredClaim::default() });
            let stored = StoredClaim {
                has_heartbeats: progress.has_heartbeats,
                drained_after_entry: progress.answered_entry,
                ..met
            };
            (time_ms, progress.answered_entry, serde_json::to_vec(&stored).map_err(Error::internal)?)
        };
        // Nothing is written into a folder that has been deleted or replaced.
        if table.is_still_there().await? {
            table.storage().put(&path(), bytes).await?;
        }
        let progress = &mut self.details().completeness;
        progress.stored_ms = time_ms;
        progress.stored_entry = drained_after_entry;
        progress.stored_at = Some(Instant::now());
        Ok(())
    }
}
