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

/// A table is complete to this time once it has stored its topic up to these offsets.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Claim {
    complete_to_ms: i64,
    offsets: Offsets,
}

/// The stored form of a claim that a table has met.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredClaim {
    table_id: String,
    topic_id: Option<String>,
    claim: Claim,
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
}

fn path() -> String {
    format!("{OWN_FOLDER}/complete.json")
}

pub(super) fn reaches(offsets: &Offsets, ends: &Offsets) -> bool {
    ends.iter().all(|(partition, &end)| offsets.get(partition).copied().unwrap_or(0) >= end)
}

impl StoredClaim {
    /// The claim's time, unless the table has been moved back or replaced since it met the claim.
    fn time_for(&self, state: &TableState) -> Option<i64> {
        let is_same_topic = self.table_id == state.id && self.topic_id == state.source.topic_id;
        (is_same_topic && reaches(&state.source.offsets, &self.claim.offsets)).then_some(self.claim.complete_to_ms)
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

/// The source's time up to which a table is complete, by what is stored.
pub(super) async fn stored_ms(table: &Table) -> Result<Option<i64>> {
    let stored = StoredClaim::read(table).await?;
    let state = table.refresh().await?;
    Ok(stored.and_then(|stored| stored.time_for(&state)).max(by_ledger_ms(&state)))
}

impl TableStatus {
    /// The source's time up to which the table is complete. `None` if that is unknown, or another replica knows it.
    pub fn complete_to_ms(&self) -> Option<i64> {
        let details = self.details();
        let state = details.table.as_ref().filter(|_| !details.is_elsewhere)?.state();
        details.completeness.met.as_ref().and_then(|met| met.time_for(&state)).max(by_ledger_ms(&state))
    }

    fn add_claim(&self, claim: Claim) {
        let open = &mut self.details().completeness.open;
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
            progress.met =
                Some(StoredClaim { table_id: state.id.clone(), topic_id: state.source.topic_id.clone(), claim });
        }
        Ok(())
    }

    /// Stores the latest claim that the table has met, if that says more than what is stored.
    async fn store_claim(&self, table: &Table) -> Result<()> {
        let (time_ms, bytes) = {
            let progress = &self.details().completeness;
            let Some(met) = &progress.met else { return Ok(()) };
            let time_ms = Some(met.claim.complete_to_ms);
            if time_ms == progress.stored_ms || time_ms <= by_ledger_ms(&table.state()) {
                return Ok(());
            }
            (time_ms, serde_json::to_vec(met).map_err(Error::internal)?)
        };
        // Nothing is written into a folder that has been deleted or replaced.
        if table.is_still_there().await? {
            table.storage().put(&path(), bytes).await?;
        }
        let progress = &mut self.details().completeness;
        progress.stored_ms = time_ms;
        progress.stored_at = Some(Instant::now());
        Ok(())
    }
}
