//! Waiting until a table has every change that the source had made by some moment.
//!
//! The plain proof is the table's completeness, which later changes or heartbeats move past the moment. A quiet source
//! with no heartbeats sends neither. Then the proof has two halves: the source shows that its connector has nothing more
//! to deliver, and Kafka or the daemon shows that the table has read all that was delivered.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use varved_core::position::CLOCK_SLACK_MS;
use varved_core::{ErrorKind, Result};
use varved_database::{Followers, Moment};
use varved_table::ledger::Offsets;
use varved_table::table::state::TableState;

use super::{Audit, Repair, require_same_columns};
use crate::source::{Cluster, SENDING_SLACK};
use crate::status::{Completeness, TableStatus, complete};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const FOLLOWERS_INTERVAL: Duration = Duration::from_secs(1);
/// How long a table may stand still while a heartbeat, or its daemon's answer, can still come. The connector of an
/// idle MySQL server sends one only every 48 s.
const LONG_WAIT: Duration = Duration::from_secs(90);
/// How long it may stand still otherwise. This is more than the default `commit_interval`.
const SHORT_WAIT: Duration = Duration::from_secs(15);
/// How long a connector that has been sent the whole log gets to deliver it.
const DELIVERY_TIME: Duration = Duration::from_secs(5);
/// How long a daemon may take to answer. It looks at an idle table's ledger every 15 s.
const ANSWER_TIME: Duration = Duration::from_secs(25);
/// How long a table that is loaded from files must stand still to count as loaded.
const LOADING_PAUSE: Duration = Duration::from_secs(2);

/// Who can tell how far the table has come, beside its own files.
#[derive(Clone, Default)]
pub struct Witnesses {
    /// The Kafka cluster, if the caller can reach it.
    pub cluster: Option<Arc<dyn Cluster>>,
    /// In the daemon that writes the table.
    pub status: Option<Arc<TableStatus>>,
    /// The caller's word that no change is on its way.
    pub is_settled: bool,
    /// How long the table may stand still before the audit gives up. By default that depends on what it waits for.
    pub wait: Option<Duration>,
}

#[derive(Clone)]
pub(super) enum Proof {
    Shown,
    /// `is_drained` says that the table has read its whole topic, so that only the connector can hold changes.
    Lacking {
        why: &'static str,
        is_drained: bool,
    },
}

/// A question whether the table has read all that its topic had when it was asked.
enum Drain {
    Ends(Offsets),
    /// The daemon answers for a ledger entry. `None` if it cannot be asked.
    Answer {
        entry: Option<u64>,
        asked_at: Instant,
    },
}

/// Fails with a conflict as soon as the table has other columns than `before`.
pub(super) async fn wait(audit: &Audit, before: &TableState, moment: &Moment) -> Result<Proof> {
    let witnesses = &audit.witnesses;
    if witnesses.is_settled || audit.table.state().settings.topic.is_empty() {
        return Ok(Proof::Shown);
    }
    let began_at = Instant::now();
    let mut followers = (audit.source.followers(moment).await?, began_at);
    let mut last_move = (None, began_at);
    let mut drain = None;
    loop {
        let state = audit.table.refresh().await?;
        require_same_columns(before, &state)?;
        let known = completeness(audit, &state).await?;
        // A heartbeat has the connector's time, and not the source's.
        let passed_ms = Some(moment.time_ms + if known.has_heartbeats { CLOCK_SLACK_MS as i64 } else { 0 });
        if known.complete_to_ms > passed_ms {
            return Ok(Proof::Shown);
        }
        let progress = Some((known.delivered_ms, state.source.offsets.clone()));
        if progress != last_move.0 {
            last_move = (progress, Instant::now());
        }
        let still_for = last_move.1.elapsed();
        if followers.1.elapsed() >= FOLLOWERS_INTERVAL {
            followers = (audit.source.followers(moment).await?, Instant::now());
        }
        let is_delivered = match followers.0 {
            _ if known.delivered_ms > passed_ms || state.source.seen().latest_ms > Some(moment.time_ms) => true,
            Followers::None | Followers::Delivered => true,
            // Where heartbeats have stopped, a connector that is connected is paused or stuck.
            Followers::Connected => !known.has_heartbeats && (drain.is_some() || still_for >= DELIVERY_TIME),
            Followers::Behind | Followers::Disconnected | Followers::Unknown => false,
        };
        if !is_delivered {
            drain = None;
        } else if let Some(drain) = &drain {
            if is_drained(drain, &state, &known)
                || (followers.0 == Followers::None && has_come_to_rest(drain, &state, still_for))
            {
                return Ok(Proof::Shown);
            }
        } else {
            drain = Some(ask_if_drained(audit, &state).await?);
            continue;
        }
        let may_still_come = drain.is_some()
            || followers.0 == Followers::Behind
            || (known.has_heartbeats && followers.0 != Followers::Disconnected);
        let is_over = still_for >= witnesses.wait.unwrap_or(if may_still_come { LONG_WAIT } else { SHORT_WAIT });
        // A daemon audits again when more records come, so it need not wait for those that Kafka does not have yet.
        let may_go_on = audit.repair == Repair::Watched && still_for >= SHORT_WAIT;
        if is_over || may_go_on {
            let is_drained = audit.is_drained().await?;
            if is_over || is_drained {
                return Ok(Proof::Lacking { why: why_lacking(drain.is_some(), followers.0, &known), is_drained });
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn completeness(audit: &Audit, state: &TableState) -> Result<Completeness> {
    let mut known = match &audit.witnesses.status {
        Some(status) => status.completeness(),
        None => complete::stored(&audit.table).await?,
    };
    if state.source.seen().reload.is_some() {
        // The status tells of the table that is being reloaded, and not of its staging table.
        known.complete_to_ms = None;
    }
    Ok(known)
}

fn is_loaded_from_files(state: &TableState) -> bool {
    state.source.cluster_id.is_none() && state.source.topic_id.is_none()
}

async fn ask_if_drained(audit: &Audit, state: &TableState) -> Result<Drain> {
    let Some(cluster) = &audit.witnesses.cluster else {
        let can_be_asked = !is_loaded_from_files(state) && audit.witnesses.status.is_none();
        let entry = if can_be_asked { complete::ask_if_drained(&audit.table).await } else { None };
        return Ok(Drain::Answer { entry, asked_at: Instant::now() });
    };
    sleep(SENDING_SLACK).await;
    let extent = match cluster.extent(&state.settings.topic).await {
        Err(error) if error.kind() == ErrorKind::Input => Default::default(),
        extent => extent?,
    };
    let filled = extent.into_iter().filter(|(_, offsets)| !offsets.is_empty());
    Ok(Drain::Ends(filled.map(|(partition, offsets)| (partition, offsets.end)).collect()))
}

fn is_drained(drain: &Drain, state: &TableState, known: &Completeness) -> bool {
    match drain {
        Drain::Ends(ends) => complete::reaches(&state.source.offsets, ends),
        Drain::Answer { entry, .. } => entry.is_some_and(|entry| known.drained_after_entry >= entry),
    }
}

/// With no connector and no daemon, nothing will change the table.
fn has_come_to_rest(drain: &Drain, state: &TableState, still_for: Duration) -> bool {
    let Drain::Answer { asked_at, .. } = drain else { return false };
    still_for.min(asked_at.elapsed()) >= if is_loaded_from_files(state) { LOADING_PAUSE } else { ANSWER_TIME }
}

fn why_lacking(is_delivered: bool, followers: Followers, known: &Completeness) -> &'static str {
    match followers {
        _ if is_delivered => "the table has not been seen to read its topic to the end; is its daemon running?",
        Followers::Disconnected => "a replication slot of the source has no connection, so the connector is down",
        Followers::Behind => "the connector has yet to read the source's log that far",
        _ if known.has_heartbeats => "no later change or heartbeat has come, so the connector or the daemon is down",
        _ => "no later change has come, and the connector sends no heartbeats; give it `heartbeat.interval.ms`",
    }
}

impl Audit {
    /// Whether the table has read all that its topic has now. Without Kafka, nothing more will come.
    pub async fn is_drained(&self) -> Result<bool> {
        if self.witnesses.cluster.is_none() {
            return Ok(true);
        }
        let drain = ask_if_drained(self, &self.table.state()).await?;
        Ok(is_drained(&drain, &self.table.state(), &Completeness::default()))
    }
}
