//! Keeping the completeness of a running daemon's tables up to date.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use varved_table::ledger::Offsets;

use super::heartbeats::{Heartbeats, vouched_ms};
use super::{Claim, QUIET_MS, latest_change_ms, reaches};
use crate::status::{RunState, StatusRegistry, TableStatus};

/// A table's file is written at most this often, and no more than two of all tables' files a second.
const STORE_INTERVAL: Duration = Duration::from_secs(5);
const STORE_INTERVAL_PER_TABLE: Duration = Duration::from_millis(500);

/// After a longer gap between heartbeats, the connector may have been down.
const LONGEST_SILENCE_MS: i64 = 20_000;

/// Makes claims in rounds: first [`Self::look`], and then [`Self::claim`] with the ends that the topics have after that.
pub struct CompletenessWatch {
    statuses: Arc<StatusRegistry>,
    heartbeats: Heartbeats,
    /// By the connector's name, or the table's if its connector is unknown.
    sightings: BTreeMap<String, Sighting>,
    /// By the connector's name.
    unjudged: BTreeMap<String, UnjudgedHeartbeat>,
    /// By the connector's name: the time of the last heartbeat that was judged.
    judged_ms: BTreeMap<String, i64>,
}

/// A heartbeat that vouches for nothing until the changes around it have shown how far behind its connector was.
struct UnjudgedHeartbeat {
    time_ms: i64,
    /// A connector that starts again sends heartbeats before its backlog, so after a silence the backlog gets time to come.
    due_at: Instant,
    /// By topic: the ends once it was due, up to which the tables must read.
    ends: Option<BTreeMap<String, Offsets>>,
}

/// What one connector is known to have sent.
#[derive(Default)]
struct Sighting {
    tables: Vec<Arc<TableStatus>>,
    change_ms: Option<i64>,
    /// By table: the time of its own latest record, which may be a snapshot's that vouches for no other table.
    own_ms: BTreeMap<String, i64>,
    /// By table: its ledger's last entry, if a reader has a lease on it and so may be asking whether it is drained.
    asked_at_entry: BTreeMap<String, u64>,
    heartbeat_ms: Option<i64>,
}

impl CompletenessWatch {
    pub fn new(statuses: Arc<StatusRegistry>, heartbeats: Heartbeats) -> Self {
        Self { statuses, heartbeats, sightings: BTreeMap::new(), unjudged: BTreeMap::new(), judged_ms: BTreeMap::new() }
    }

    /// Notes each connector's latest change and heartbeat.
    pub async fn look(&mut self) {
        self.sightings.clear();
        for status in self.statuses.all() {
            let (table, connector, cluster) = {
                let details = status.details();
                let Some(table) = details.table.clone().filter(|_| !details.is_elsewhere) else { continue };
                (table, details.connector.clone(), details.cluster.clone())
            };
            let name =
                connector.as_ref().map_or_else(|| format!("table {}", status.name), |connector| connector.name.clone());
            let sighting = self.sightings.entry(name).or_default();
            if sighting.tables.is_empty()
                && let Some((connector, cluster)) = connector.zip(cluster)
            {
                sighting.heartbeat_ms = self.heartbeats.poll(&connector, &*cluster).await;
            }
            sighting.change_ms = sighting.change_ms.max(table.state().source.seen().latest_ms);
            sighting.own_ms.extend(latest_change_ms(&table.state()).map(|ms| (status.name.clone(), ms)));
            let state = table.state();
            let now_ms = table.env().clock.now_ms();
            if state.retention.leases.iter().any(|lease| lease.until.unix_ms() > now_ms) {
                sighting.asked_at_entry.insert(status.name.clone(), state.entry);
            }
            sighting.tables.push(status);
        }
    }

    /// Makes the claims of the last look, and stores those that the tables have met. `ends` are by topic.
    pub async fn claim(&mut self, ends: &BTreeMap<String, Offsets>) {
        let tables = self.sightings.values().map(|sighting| sighting.tables.len()).sum::<usize>();
        let store_interval = STORE_INTERVAL.max(STORE_INTERVAL_PER_TABLE * tables as u32);
        for (name, sighting) in &self.sightings {
            if let Some(UnjudgedHeartbeat { time_ms, ends: Some(ends), .. }) = self.unjudged.get(name)
                && sighting.tables.iter().all(|status| has_read(status, ends))
            {
                let vouched_ms = vouched_ms(*time_ms, sighting.tables.iter());
                sighting.tables.iter().for_each(|status| add_claim(status, Some(vouched_ms), ends));
                self.judged_ms.insert(name.clone(), *time_ms);
                self.unjudged.remove(name);
            }
            if let Some(time_ms) = sighting.heartbeat_ms {
                let known_ms = self.judged_ms.get(name).copied().max(sighting.change_ms);
                let follows_silence =
                    known_ms.is_none_or(|known_ms| time_ms.saturating_sub(known_ms) > LONGEST_SILENCE_MS);
                let wait = Duration::from_millis(if follows_silence { QUIET_MS as u64 } else { 0 });
                let new = UnjudgedHeartbeat { time_ms, due_at: Instant::now() + wait, ends: None };
                let unjudged = self.unjudged.entry(name.clone()).or_insert(new);
                if unjudged.due_at <= Instant::now() {
                    unjudged.ends.get_or_insert_with(|| ends.clone());
                }
            }
            for status in &sighting.tables {
                let Some(table) = status.details().table.clone() else { continue };
                let own_ms = sighting.own_ms.get(&status.name).copied();
                add_claim(status, sighting.change_ms.max(own_ms), ends);
                let question = sighting.asked_at_entry.get(&status.name).copied().zip(ends_of(status, ends).cloned());
                status.details().completeness.note(sighting.heartbeat_ms.is_some(), question);
                let is_due = status.details().completeness.stored_at.is_none_or(|at| at.elapsed() >= store_interval);
                let update = async {
                    status.meet_claims(&table).await?;
                    if is_due { status.store_claim(&table).await } else { Ok(()) }
                };
                if let Err(error) = update.await {
                    tracing::debug!(table = status.name, "cannot store how complete it is: {error}");
                }
            }
        }
    }
}

fn ends_of<'a>(status: &TableStatus, ends: &'a BTreeMap<String, Offsets>) -> Option<&'a Offsets> {
    ends.get(status.details().topic.as_ref()?)
}

fn add_claim(status: &TableStatus, complete_to_ms: Option<i64>, ends: &BTreeMap<String, Offsets>) {
    if let Some((complete_to_ms, offsets)) = complete_to_ms.zip(ends_of(status, ends)) {
        status.add_claim(Claim { complete_to_ms, offsets: offsets.clone() });
    }
}

/// Whether a table has read its topic up to these ends. One that reads nothing must not hold the others up.
fn has_read(status: &TableStatus, ends: &BTreeMap<String, Offsets>) -> bool {
    let Some(ends) = ends_of(status, ends) else { return true };
    let details = status.details();
    let mut read_to = details.starts.clone();
    read_to.extend(details.read_to.offsets());
    !matches!(details.state(), RunState::Running | RunState::Resyncing) || reaches(&read_to, ends)
}
