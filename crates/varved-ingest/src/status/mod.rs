//! How every table is doing. Those who run the tables write it down here, and the HTTP server reads it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use varved_core::Error;
use varved_core::config::{Config, TableConfig};
use varved_core::env::{Metrics, lock};
use varved_ingest::source::ReadTo;
use varved_table::ledger::Offsets;
use varved_table::table::Table;

use super::lag::Ends;
use super::remedy::Stop;
use super::stopped::Hurdle;

#[derive(Default)]
pub(super) struct StatusRegistry {
    cards: Mutex<BTreeMap<String, Arc<TableStatus>>>,
    /// Why the brokers could not be asked the last time, or why the last reload was refused.
    pub kafka_trouble: Mutex<Option<String>>,
    pub reload_trouble: Mutex<Option<Error>>,
    has_started: AtomicBool,
}

/// One table. Its counts outlive its restarts.
pub(super) struct TableStatus {
    pub name: String,
    pub metrics: Arc<Metrics>,
    status: Mutex<Condition>,
}

#[derive(Default)]
pub(super) struct Condition {
    /// `None` for a derived table.
    pub topic: Option<String>,
    pub group: Option<String>,
    pub is_paused: bool,
    pub is_elsewhere: bool,
    pub phase: Phase,
    /// Once it has been opened.
    pub table: Option<Table>,
    /// Where reading began, for partitions that have had no commit.
    pub starts: Offsets,
    pub ends: Ends,
    pub attempt: Attempt,
    pub read_to: ReadTo,
    /// While it is stopped: what it must get past, and since when it has had records to commit.
    pub hurdle: Hurdle,
    pub behind_since_ms: Option<i64>,
}

/// How far the present try at a table has come. A stopped table is tried too.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    #[default]
    None,
    Opening,
    Reading,
}

#[derive(Default, Clone)]
pub(super) enum Phase {
    #[default]
    Starting,
    Running,
    Stopped(Stop),
}

impl Condition {
    pub const STATES: [&str; 4] = ["running", "stopped", "paused", "elsewhere"];

    pub fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    pub fn state(&self) -> &'static str {
        let [running, stopped, paused, elsewhere] = Self::STATES;
        match self.phase {
            _ if self.is_paused => paused,
            _ if self.is_elsewhere => elsewhere,
            Phase::Stopped(_) => stopped,
            Phase::Starting | Phase::Running => running,
        }
    }
}

impl TableStatus {
    pub fn status(&self) -> MutexGuard<'_, Condition> {
        lock(&self.status)
    }

    /// It is as it should be, or is waiting for something that will come by itself.
    pub fn run(&self, waiting_for: Option<String>) {
        self.metrics.wait_for(waiting_for);
        let mut status = self.status();
        status.phase = Phase::Running;
        status.behind_since_ms = None;
    }

    /// It has begun a try, which is not enough to end a stop.
    pub fn run_unless_stopped(&self) {
        if !self.status().is_stopped() {
            self.run(None);
        }
    }

    /// It has let go of its records, and tries again if the error is transient.
    pub fn fail(&self, stop: &Stop, now_ms: i64) {
        let behind_since_ms = self.behind_since_ms(now_ms);
        let is_transient = stop.error.is_transient();
        self.metrics.hold(0, None);
        self.metrics.wait_for(is_transient.then(|| stop.error.without_values().to_string()));
        let mut status = self.status();
        let attempt = std::mem::take(&mut status.attempt);
        if is_transient {
            return;
        }
        match &status.table {
            Some(table) if attempt == Attempt::Reading => {
                status.hurdle = Hurdle::new(&table.state(), status.read_to.offsets());
            }
            // It has not come as far as the cause of an earlier stop.
            _ if status.is_stopped() => {}
            _ => status.hurdle = Hurdle::default(),
        }
        status.phase = Phase::Stopped(stop.clone());
        status.behind_since_ms = behind_since_ms;
    }
}

impl StatusRegistry {
    pub fn cards(&self) -> Vec<Arc<TableStatus>> {
        lock(&self.cards).values().cloned().collect()
    }

    pub fn card(&self, name: &str) -> Option<Arc<TableStatus>> {
        lock(&self.cards).get(name).cloned()
    }

    pub fn of_group(&self, group: &str) -> Vec<Arc<TableStatus>> {
        self.cards().into_iter().filter(|card| card.status().group.as_deref() == Some(group)).collect()
    }

    /// The table's card, which is made if it has none.
    pub fn enter(&self, name: &str, topic: Option<&str>, table: &TableConfig) -> Arc<TableStatus> {
        let new = || {
            let status =
                Condition { topic: topic.map(String::from), group: table.group.clone(), ..Condition::default() };
            Arc::new(TableStatus { name: name.into(), metrics: Arc::default(), status: Mutex::new(status) })
        };
        lock(&self.cards).entry(name.into()).or_insert_with(new).clone()
    }

    /// Keeps the cards of this config's tables. One that a pattern matches gets its card when it proves to be a table.
    pub fn follow(&self, config: &Config) {
        lock(&self.cards).retain(|name, card| {
            let mut status = card.status();
            let table = config.table_named(name, status.topic.as_deref());
            status.group = table.and_then(|table| table.group.clone());
            status.is_paused = table.is_some_and(|table| config.is_paused(table));
            table.is_some()
        });
        for (table, name) in config.tables.iter().filter_map(|table| Some((table, table.fixed_name()?))) {
            self.enter(&name, table.topic.as_deref(), table).status().is_paused = config.is_paused(table);
        }
    }

    /// Why the daemon is not ready, if it is not. A table that has stopped is no reason: the others, and reads, go on.
    pub fn unready(&self) -> Option<String> {
        if !self.has_started.load(Ordering::Relaxed) {
            let is_starting =
                |status: &Condition| status.state() == "running" && matches!(status.phase, Phase::Starting);
            if let Some(card) = self.cards().into_iter().find(|card| is_starting(&card.status())) {
                return Some(format!("the table {} is starting", card.name));
            }
        }
        let trouble = lock(&self.kafka_trouble).clone();
        self.has_started.fetch_or(trouble.is_none(), Ordering::Relaxed);
        trouble
    }
}
