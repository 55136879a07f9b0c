//! How every table is doing. The jobs write it down here, and the HTTP server reads it.

pub(crate) mod complete;
mod lag;
mod report;
mod resume;
mod stop;
mod stored_stop;
mod suspicion;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use varved_core::Error;
use varved_core::config::Connector;
use varved_core::config::{Config, TableConfig};
use varved_core::env::{Metrics, lock};
use varved_table::ledger::Offsets;
use varved_table::table::Table;

use crate::heal::AuditStatus;
use crate::source::Cluster;
use crate::source::ReadTo;
pub(crate) use complete::Completeness;
pub use complete::{CompletenessWatch, Heartbeats};
use lag::EndHistory;
pub use lag::Lag;
pub use report::{TableReport, report_of, report_of_warehouse, reports_as_rows, warn_if_standing_still};
use resume::PendingWork;
pub(crate) use resume::{resume_all, resume_once_past_cause};
pub use stop::Stop;
pub(crate) use stored_stop::fingerprint;
pub use stored_stop::{StoredStop, show_stored_stops};
pub use suspicion::SuspicionLog;

#[derive(Default)]
pub struct StatusRegistry {
    tables: Mutex<BTreeMap<String, Arc<TableStatus>>>,
    /// Why the brokers could not be asked the last time.
    pub kafka_error: Mutex<Option<String>>,
    /// Why the last reload was refused.
    pub reload_error: Mutex<Option<Error>>,
    has_been_ready: AtomicBool,
}

/// The status of one table. It outlives the table's restarts, and so do its metrics.
pub struct TableStatus {
    pub name: String,
    pub metrics: Arc<Metrics>,
    details: Mutex<StatusDetails>,
}

#[derive(Default)]
pub struct StatusDetails {
    /// `None` for a derived table.
    pub topic: Option<String>,
    pub group: Option<String>,
    is_paused: bool,
    /// Whether another replica runs the table.
    pub is_elsewhere: bool,
    phase: Phase,
    /// `None` until the table has been opened.
    pub table: Option<Table>,
    /// During a resync: the table that takes the records, and what the resync waits for.
    pub(crate) staging: Option<Table>,
    pub resync_progress: Option<String>,
    /// `None` unless the table has a source database.
    pub audit: Option<AuditStatus>,
    pub(crate) connector: Option<Connector>,
    /// `None` for a source of files.
    pub(crate) cluster: Option<Arc<dyn Cluster>>,
    completeness: complete::Progress,
    /// Whether the last try of a bounded run has committed all of its topic.
    pub(crate) has_read_all: bool,
    /// Where reading began, for partitions that have had no commit.
    pub(crate) starts: Offsets,
    ends: EndHistory,
    pub(crate) attempt: Attempt,
    pub(crate) read_to: ReadTo,
    /// What a stopped table must get past.
    pending_work: PendingWork,
    /// Since when a stopped table has had records to commit.
    behind_since_ms: Option<i64>,
}

/// How far the present try at a table has come. A stopped table is tried too.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attempt {
    #[default]
    None,
    Opening,
    Reading,
}

#[derive(Default)]
enum Phase {
    #[default]
    Starting,
    Running,
    Stopped(Stop),
}

/// A table's state as the status page and the metrics show it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunState {
    Running,
    Resyncing,
    Stopped,
    Paused,
    Elsewhere,
}

impl RunState {
    pub const ALL: [Self; 5] = [Self::Running, Self::Resyncing, Self::Stopped, Self::Paused, Self::Elsewhere];

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Resyncing => "resyncing",
            Self::Stopped => "stopped",
            Self::Paused => "paused",
            Self::Elsewhere => "elsewhere",
        }
    }
}

impl StatusDetails {
    /// Whether an error has stopped the table, even if it has since been paused or handed over.
    pub fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    pub fn state(&self) -> RunState {
        if self.is_paused {
            RunState::Paused
        } else if self.is_elsewhere {
            RunState::Elsewhere
        } else if self.is_stopped() {
            RunState::Stopped
        } else if self.staging.is_some() {
            RunState::Resyncing
        } else {
            RunState::Running
        }
    }

    /// The table that takes the topic's records.
    fn reading_table(&self) -> Option<&Table> {
        self.staging.as_ref().or(self.table.as_ref())
    }

    pub(crate) fn end_resync(&mut self) {
        self.staging = None;
        self.resync_progress = None;
    }

    /// Why the table's state is [`RunState::Stopped`], if it is.
    pub fn shown_stop(&self) -> Option<&Stop> {
        match &self.phase {
            Phase::Stopped(stop) if self.state() == RunState::Stopped => Some(stop),
            _ => None,
        }
    }

    fn is_starting(&self) -> bool {
        self.state() == RunState::Running && matches!(self.phase, Phase::Starting)
    }
}

impl TableStatus {
    /// Locks the details.
    pub fn details(&self) -> MutexGuard<'_, StatusDetails> {
        lock(&self.details)
    }

    /// The table works, or waits for something that will come by itself.
    pub fn set_running(&self, waiting_for: Option<String>) {
        self.metrics.set_outage(waiting_for);
        let mut details = self.details();
        details.phase = Phase::Running;
        details.behind_since_ms = None;
    }

    /// The source has no more records. A group may still have left some, which wait for the rest of their transaction.
    pub(crate) fn note_end_of_records(&self) {
        let mut details = self.details();
        let stored = details.table.as_ref().map(|table| table.state().source.offsets.clone()).unwrap_or_default();
        details.has_read_all = complete::reaches(&stored, &details.read_to.offsets());
    }

    /// A try has begun, which is not enough to end a stop.
    pub fn set_running_unless_stopped(&self) {
        if !self.details().is_stopped() {
            self.set_running(None);
        }
    }

    /// A try has failed and dropped its records. Only an error that is not transient stops the table.
    pub fn set_failed(&self, stop: &Stop, now_ms: i64) {
        let behind_since_ms = self.behind_since_ms(now_ms);
        let is_transient = stop.error.is_transient();
        self.metrics.set_buffered(0, None);
        self.metrics.set_outage(is_transient.then(|| stop.error.without_values().to_string()));
        let mut details = self.details();
        let attempt = std::mem::take(&mut details.attempt);
        if is_transient {
            return;
        }
        match details.reading_table() {
            Some(table) if attempt == Attempt::Reading => {
                details.pending_work = PendingWork::new(&table.state(), details.read_to.offsets());
            }
            // This try has not come as far as the cause of the earlier stop.
            _ if details.is_stopped() => {}
            _ => details.pending_work = PendingWork::default(),
        }
        details.phase = Phase::Stopped(stop.clone());
        details.behind_since_ms = behind_since_ms;
    }
}

impl StatusRegistry {
    pub fn all(&self) -> Vec<Arc<TableStatus>> {
        lock(&self.tables).values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Option<Arc<TableStatus>> {
        lock(&self.tables).get(name).cloned()
    }

    pub fn of_group(&self, group: &str) -> Vec<Arc<TableStatus>> {
        self.all().into_iter().filter(|status| status.details().group.as_deref() == Some(group)).collect()
    }

    /// The table's status, which is made if the table has none.
    pub fn register(&self, name: &str, topic: Option<&str>, table: &TableConfig) -> Arc<TableStatus> {
        let new = || {
            let details =
                StatusDetails { topic: topic.map(String::from), group: table.group.clone(), ..Default::default() };
            Arc::new(TableStatus { name: name.into(), metrics: Arc::default(), details: Mutex::new(details) })
        };
        lock(&self.tables).entry(name.into()).or_insert_with(new).clone()
    }

    /// Lists this config's tables, and no others. A topic that a pattern matches is registered when it proves to be a
    /// table.
    pub fn apply_config(&self, config: &Config) {
        lock(&self.tables).retain(|name, status| {
            let mut details = status.details();
            let table = config.table_named(name, details.topic.as_deref());
            details.group = table.and_then(|table| table.group.clone());
            details.is_paused = table.is_some_and(|table| config.is_paused(table));
            table.is_some()
        });
        for table in &config.tables {
            if let Some(name) = table.fixed_name() {
                self.register(&name, table.topic.as_deref(), table).details().is_paused = config.is_paused(table);
            }
        }
    }

    /// Why the daemon is not ready, if it is not. A table that has stopped is no reason: the others, and reads, go on.
    pub fn why_not_ready(&self) -> Option<String> {
        if !self.has_been_ready.load(Ordering::Relaxed)
            && let Some(status) = self.all().into_iter().find(|status| status.details().is_starting())
        {
            return Some(format!("the table {} is starting", status.name));
        }
        let kafka_error = lock(&self.kafka_error).clone();
        self.has_been_ready.fetch_or(kafka_error.is_none(), Ordering::Relaxed);
        kafka_error
    }
}
