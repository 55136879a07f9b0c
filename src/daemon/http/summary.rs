//! One table's figures, from memory alone: a row of `/api/tables`, and the source of its gauges.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;
use varved_core::Instant;
use varved_core::env::{Metrics, lock};
use varved_ingest::heal::{AuditStatus, LastRepair};
use varved_ingest::status::{RunState, TableStatus};
use varved_table::consumers::ConsumerInfo;
use varved_table::dead_letters::{self, ReasonCount};
use varved_table::table::state::TableState;

use super::Server;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub name: String,
    pub state: &'static str,
    /// Why the table has stopped, and a command for each way to mend that. `remedy` is the first of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remedies: Vec<String>,
    /// What a running table is waiting for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    topic: Option<String>,
    group: Option<String>,
    location: String,
    pub lag_offsets: Option<i64>,
    pub lag_seconds: Option<f64>,
    /// The source's time up to which the table has every change.
    pub complete_to_ms: Option<i64>,
    records_per_second: f64,
    /// `None` unless the table has a source database.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<AuditSummary>,
    #[serde(flatten)]
    pub stored: Option<Stored>,
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

#[derive(Debug, Serialize)]
pub struct Stored {
    /// An estimate while there are logs.
    pub rows: u64,
    pub is_rows_exact: bool,
    pub bytes: u64,
    pub file_groups: u64,
    pub logs: u64,
    pub log_bytes: u64,
    pub pending_compactions: u64,
    pub dead_letters: u64,
    pub dead_letter_reasons: Vec<ReasonCount>,
    pub last_commit_ms: Option<i64>,
    /// How many changes of schema the table has had.
    pub schema_changes: u64,
    pub consumers: Vec<ConsumerSummary>,
}

#[derive(Debug, Serialize)]
pub struct ConsumerSummary {
    pub name: String,
    pub state: &'static str,
    /// The time from the last commit that it has pulled to the table's last. `None` if it has pulled none.
    pub lag_seconds: Option<f64>,
    /// When the cleaner stops waiting for it.
    pub held_until_ms: i64,
}

#[derive(Debug, Serialize)]
pub struct AuditSummary {
    /// The source's time at which the table was last shown to equal it.
    pub proved_equal_ms: Option<i64>,
    pub audited_ms: Option<i64>,
    pub interval_seconds: Option<f64>,
    /// The differences that the last audit could not repair, and why.
    pub differences: u64,
    why_unrepaired: Option<String>,
    skipped_columns: Vec<String>,
    pub repaired_rows: u64,
    last_repair: Option<LastRepair>,
    /// Why an audit is due.
    pub doubt: Option<String>,
    /// Why the source cannot be asked.
    pub problem: Option<String>,
    /// What a running audit is doing, and how many of the source's rows it has read.
    stage: Option<&'static str>,
    rows_read: u64,
}

impl AuditSummary {
    fn of(AuditStatus { record, interval, problem, progress }: &AuditStatus) -> Self {
        Self {
            proved_equal_ms: record.proved_equal_ms,
            audited_ms: record.audited_ms,
            interval_seconds: interval.map(|interval| interval.as_secs_f64()),
            differences: record.differences,
            why_unrepaired: record.why_unrepaired.clone(),
            skipped_columns: record.skipped_columns.clone(),
            repaired_rows: record.repaired_rows,
            last_repair: record.last_repair.clone(),
            doubt: record.doubt.clone(),
            problem: problem.clone(),
            stage: Some(progress.stage()).filter(|stage| !stage.is_empty()),
            rows_read: progress.rows.load(Ordering::Relaxed),
        }
    }
}

impl Summary {
    pub(super) fn of(status: &TableStatus, server: &Server) -> Self {
        let lag = status.lag(server.daemon.env.clock.now_ms());
        let complete_to_ms = status.complete_to_ms();
        let details = status.details();
        let state = details.state();
        let stop = details.shown_stop();
        let outage = lock(&status.metrics.trouble).clone();
        let waiting = match state {
            RunState::Running => outage,
            RunState::Resyncing => outage.or(details.resync_progress.clone()),
            RunState::Stopped | RunState::Paused | RunState::Elsewhere => None,
        };
        let stored = match &details.table {
            Some(table) if !details.is_elsewhere => Some(Stored::of(&table.state())),
            _ => None,
        };
        Self {
            name: status.name.clone(),
            state: state.name(),
            reason: stop.map(|stop| server.text_of(&stop.error)),
            remedy: stop.and_then(|stop| stop.remedies.first().cloned()),
            remedies: stop.map(|stop| stop.remedies.clone()).unwrap_or_default(),
            waiting,
            topic: details.topic.clone(),
            group: details.group.clone(),
            location: server.daemon.warehouse.locate(&status.name),
            lag_offsets: lag.map(|lag| lag.offsets),
            lag_seconds: lag.map(|lag| lag.seconds),
            complete_to_ms,
            audit: details.audit.as_ref().filter(|_| !details.is_elsewhere).map(AuditSummary::of),
            records_per_second: server.throughput.recent_rate(&status.name),
            stored,
            metrics: status.metrics.clone(),
        }
    }
}

impl Stored {
    fn of(state: &TableState) -> Self {
        let slices = || state.slices.values();
        let consumer = |ConsumerInfo { name, state: standing, position, held_until, .. }| {
            let lag_ms = (position > Instant::EARLIEST).then(|| state.last_commit.unix_ms() - position.unix_ms());
            let lag_seconds = lag_ms.map(|ms| ms as f64 / 1e3);
            ConsumerSummary { name, state: standing, lag_seconds, held_until_ms: held_until.unix_ms() }
        };
        Self {
            is_rows_exact: slices().all(|slice| slice.logs.is_empty()),
            dead_letter_reasons: dead_letters::count_by_reason(state),
            schema_changes: state.schema_changes.count,
            consumers: state.consumers().into_iter().map(consumer).collect(),
            rows: state.estimated_rows(),
            bytes: slices().flat_map(|slice| slice.files()).map(|file| file.stored.size).sum(),
            file_groups: state.slices.len() as u64,
            logs: slices().map(|slice| slice.logs.len() as u64).sum(),
            log_bytes: slices().map(|slice| slice.log_bytes()).sum(),
            pending_compactions: state.plans.len() as u64,
            dead_letters: state.dead_letter_count(),
            last_commit_ms: state.last_summary.as_ref().map(|commit| commit.completed.unix_ms()),
        }
    }
}
