//! When a job that has failed is tried again, and how often its stop is logged.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use varved_core::env::Backoff;
use varved_core::{Error, ErrorKind};
use varved_table::table::Table;
use varved_table::table::state::TableState;

/// How long a bounded run tries to start reading. Once it is under way, it waits out any outage.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a stopped table looks in its ledger for an operator's command.
const COMMAND_INTERVAL: Duration = Duration::from_secs(3);
/// How often a stopped table is tried when no command comes.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
/// How often a stopped table is tried when its remedy, such as `repair` or `adopt`, leaves no entry to look for.
const BLIND_RETRY_INTERVAL: Duration = Duration::from_secs(15);

/// The ways in which the retries of jobs differ.
pub struct RetryPolicy {
    /// A try that lasts longer than this resets the backoff.
    pub reset_backoff_after: Option<Duration>,
    pub outage_limit: OutageLimit,
    pub after_stop: AfterStop,
}

impl RetryPolicy {
    /// The policy of a job that reads topics into these tables.
    pub(super) fn for_topics(has_started_reading: bool, tables: impl IntoIterator<Item = Table>) -> Self {
        Self {
            reset_backoff_after: Some(START_TIMEOUT),
            outage_limit: if has_started_reading { OutageLimit::Unlimited } else { OutageLimit::Time(START_TIMEOUT) },
            after_stop: AfterStop::AwaitCommand(CommandWatch::new(tables)),
        }
    }
}

/// How long a bounded run retries transient errors before it gives up on a job.
#[derive(Clone, Copy)]
pub enum OutageLimit {
    Unlimited,
    /// Counted from the job's first try.
    Time(Duration),
    /// Counted from the last reset of the backoff.
    Waits(u32),
}

impl OutageLimit {
    pub(super) fn allows_another_try(self, since_first_try: Duration, backoff: &Backoff) -> bool {
        match self {
            Self::Unlimited => true,
            Self::Time(limit) => since_first_try < limit,
            Self::Waits(limit) => backoff.tries() < limit,
        }
    }
}

/// What a continuous run waits for before it tries a stopped job again.
pub enum AfterStop {
    Sleep(Duration),
    /// An operator's command on one of the tables, or the time to see whether the cause has gone by itself.
    AwaitCommand(CommandWatch),
}

impl AfterStop {
    pub(super) async fn wait(self, cause: ErrorKind) {
        match self {
            Self::Sleep(duration) => sleep(duration).await,
            Self::AwaitCommand(watch) => {
                let is_blind = watch.tables.is_empty() || cause == ErrorKind::Damaged;
                let interval = if is_blind { BLIND_RETRY_INTERVAL } else { RETRY_INTERVAL };
                let _ = timeout(interval, watch.until_command()).await;
            }
        }
    }
}

/// Watches the ledgers of stopped tables for an operator's command.
pub struct CommandWatch {
    tables: Vec<WatchedTable>,
}

struct WatchedTable {
    table: Table,
    state_at_stop: Arc<TableState>,
}

impl CommandWatch {
    fn new(tables: impl IntoIterator<Item = Table>) -> Self {
        Self { tables: tables.into_iter().map(|table| WatchedTable { state_at_stop: table.state(), table }).collect() }
    }

    async fn until_command(&self) {
        loop {
            sleep(COMMAND_INTERVAL).await;
            for WatchedTable { table, state_at_stop } in &self.tables {
                // A pull or a clean adds an entry too, but mends nothing.
                let has_changed = |now: Arc<TableState>| {
                    now.revision != state_at_stop.revision || now.redirect.is_some() != state_at_stop.redirect.is_some()
                };
                if table.refresh().await.is_ok_and(has_changed) || table.has_moved() {
                    return;
                }
            }
        }
    }
}

/// Logs why a job has stopped, without repeating the line at each of many quick tries.
#[derive(Default)]
pub(super) struct StopLog {
    last_line: String,
    written_at: Option<Instant>,
}

impl StopLog {
    pub fn write(&mut self, error: &Error) {
        let line = error.without_values().to_string();
        let is_recent = self.written_at.is_some_and(|at| at.elapsed() < RETRY_INTERVAL);
        if is_recent && line == self.last_line {
            return;
        }
        tracing::error!("{line}");
        self.last_line = line;
        self.written_at = Some(Instant::now());
    }
}
