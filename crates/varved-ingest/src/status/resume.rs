//! A stopped table stays stopped until it is past the cause, however often it is tried.
//!
//! A try that has merely begun proves nothing, since the record at fault may be read only seconds later. So a stop has a
//! [`Hurdle`], and the table counts as running once that is cleared. A [`Note`] in the table's folder carries the stop
//! and its lag over a restart.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use varved_core::config::{Config, TableConfig};
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Instant, Result};
use varved_table::ledger::{OWN_FOLDER, Offsets};
use varved_table::storage::{PARALLEL_REQUESTS, Storage};
use varved_table::table::Table;
use varved_table::table::state::TableState;

use super::Shared;
use super::remedy::Stop;
use super::statuses::{Attempt, Phase, TableStatus};

/// How often a stopped table looks in its ledger for an operator's command.
const COMMAND_INTERVAL: Duration = Duration::from_secs(3);
/// How often it is tried without one.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
/// The same where the remedy, such as `repair` or `adopt`, leaves no entry that the table could look for.
const BLIND_RETRY_INTERVAL: Duration = Duration::from_secs(15);
const HURDLE_INTERVAL: Duration = Duration::from_millis(200);
/// A table that stopped with no work in hand may meet the cause only when it next looks at its ledger, which an idle
/// table does within this time.
const IDLE_PROBATION: Duration = Duration::from_secs(20);
/// How long the HTTP server's start waits for the notes. Each table reads its own again when it opens.
const RECALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The work that a table had in hand when it stopped, and so the cause.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Hurdle {
    table_id: String,
    revision: u64,
    seeks: u64,
    stored: Offsets,
    read_to: Offsets,
    compactions: Vec<Instant>,
}

impl Hurdle {
    pub fn new(state: &TableState, read_to: Offsets) -> Self {
        Self {
            table_id: state.id.clone(),
            revision: state.revision,
            seeks: state.source.seeks,
            stored: state.source.offsets.clone(),
            read_to,
            compactions: state.plans.keys().copied().collect(),
        }
    }

    fn is_cleared(&self, state: &TableState) -> bool {
        if state.id != self.table_id {
            return true;
        }
        let source_state = &state.source;
        let is_stored = self.read_to.iter().all(|(partition, next)| source_state.offsets.get(partition) >= Some(next));
        let compacts_here = state.settings.compact_after_commits != Some(0);
        let is_compacting = compacts_here && self.compactions.iter().any(|plan| state.plans.contains_key(plan));
        // `alter` counts as a seek too, but leaves the same records to be read.
        let is_elsewhere = source_state.seeks != self.seeks && source_state.offsets != self.stored;
        (is_stored || is_elsewhere) && !is_compacting
    }

    /// Whether the table has done anything since the stop.
    fn is_left_behind(&self, state: &TableState) -> bool {
        let has_compacted = self.compactions.iter().any(|plan| !state.plans.contains_key(plan));
        state.id != self.table_id || state.revision != self.revision || has_compacted
    }
}

/// A stop, as it is stored. It decides nothing about the table's data, so it is no ledger entry.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Note {
    /// It quotes no value, and its commands have the word TABLE.
    pub reason: String,
    pub remedies: Vec<Remedy>,
    pub hurdle: Hurdle,
    pub behind_since_ms: Option<i64>,
    /// After a flood of bad records: the table is not tried while its [`circumstances`] are these.
    pub holds_while: Option<u64>,
}

fn note_path() -> String {
    format!("{OWN_FOLDER}/stopped.json")
}

impl Note {
    /// A note that cannot be parsed counts as none, since the next try finds the cause again.
    pub async fn read(storage: &Storage) -> Result<Option<Self>> {
        Ok(storage.get(&note_path()).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// It writes nothing into a folder that has been deleted or replaced.
    pub async fn write(&self, table: &Table) -> Result<()> {
        if !table.is_still_there().await? {
            return Ok(());
        }
        table.storage().put(&note_path(), serde_json::to_vec(self).map_err(Error::internal)?).await
    }

    pub fn error(&self) -> Error {
        Error::input(&self.reason).with_remedies(self.remedies.clone())
    }

    /// Shows the stop of an earlier process on a card that has nothing newer to show.
    pub fn show_on(&self, card: &TableStatus, location: &str) {
        let mut status = card.status();
        if matches!(status.phase, Phase::Starting) {
            status.phase = Phase::Stopped(Stop::at(self.error(), location));
            status.hurdle = self.hurdle.clone();
            status.behind_since_ms = self.behind_since_ms;
        }
    }
}

/// A hash of all that could change how a table's next records are judged, as far as varved can see it.
pub(super) fn circumstances(config: &Config, table: &TableConfig, state: &TableState) -> u64 {
    // The hash is stored, so it must not depend on a password.
    let registry = config.registry.as_ref().map(|registry| {
        let url = url::Url::parse(registry.url.expose()).ok();
        (registry.kind, url.map(|url| url.origin().ascii_serialization() + url.path()))
    });
    let dead_letters: u64 = state.side.dead_letters.iter().map(|file| file.rows).sum();
    let TableState { id, settings, schema, source: source_state, .. } = state;
    let version = env!("CARGO_PKG_VERSION");
    let text = format!("{version} {registry:?} {table:?} {id} {settings:?} {schema:?} {source_state:?} {dead_letters}");
    xxhash_rust::xxh3::xxh3_64(text.as_bytes())
}

/// Shows the stored stops of the tables that the config names, so that a restart never shows them as running.
pub(super) async fn recall_all(daemon: &Shared) {
    let recall = |card: Arc<TableStatus>| async move {
        let Ok(storage) = daemon.warehouse.child(&card.name) else { return };
        if let Ok(Some(note)) = Note::read(&storage).await {
            note.show_on(&card, storage.location());
        }
    };
    let cards = stream::iter(daemon.statuses.cards());
    let _ = timeout(RECALL_TIMEOUT, cards.for_each_concurrent(PARALLEL_REQUESTS, recall)).await;
}

/// Runs beside a try at some tables that stop and go on together, and shows them as running once all are past the cause.
pub(super) async fn watch_hurdles(cards: impl Fn() -> Vec<Arc<TableStatus>>) -> Infallible {
    let mut reading_since = None;
    loop {
        sleep(HURDLE_INTERVAL).await;
        let cards = cards();
        let any_is = |attempt: Attempt| cards.iter().any(|card| card.status().attempt == attempt);
        if any_is(Attempt::Opening) || !any_is(Attempt::Reading) {
            continue;
        }
        let has_lasted = reading_since.get_or_insert_with(tokio::time::Instant::now).elapsed() >= IDLE_PROBATION;
        let hurdles: Vec<(Hurdle, Arc<TableState>)> = cards.iter().filter_map(|card| hurdle_of(card)).collect();
        let are_cleared = hurdles.iter().all(|(hurdle, state)| hurdle.is_cleared(state));
        let has_moved_on = hurdles.iter().any(|(hurdle, state)| hurdle.is_left_behind(state));
        if are_cleared && (has_moved_on || has_lasted) {
            for card in &cards {
                go_on(card).await;
            }
        }
    }
}

/// The hurdle of a stopped table that has been opened, and its state now.
fn hurdle_of(card: &TableStatus) -> Option<(Hurdle, Arc<TableState>)> {
    let status = card.status();
    let table = status.table.as_ref().filter(|_| status.is_stopped())?;
    Some((status.hurdle.clone(), table.state()))
}

/// Ends a table's stop, if it has one.
pub(super) async fn go_on(card: &TableStatus) {
    if !card.status().is_stopped() {
        return;
    }
    let table = card.status().table.clone();
    if let Some(table) = table
        && let Err(error) = table.storage().delete(&note_path()).await
    {
        // The next start finds the note's hurdle cleared.
        tracing::debug!(table = card.name, "{error}");
    }
    card.run(None);
    tracing::info!(table = card.name, "it is past what stopped it");
}

/// Looks out for an operator's command on some stopped tables.
///
/// It is made before the stop is shown, so that it cannot miss a command that answers at once.
pub(super) struct Mending(Vec<(Table, Arc<TableState>)>);

impl Mending {
    pub fn of(tables: impl IntoIterator<Item = Table>) -> Self {
        Self(tables.into_iter().map(|table| (table.clone(), table.state())).collect())
    }

    /// Returns once a command has changed one of the tables, or it is time to see whether the cause has gone away.
    pub async fn wait(self, cause: ErrorKind) {
        let is_blind = self.0.is_empty() || cause == ErrorKind::Damaged;
        let _ = timeout(if is_blind { BLIND_RETRY_INTERVAL } else { RETRY_INTERVAL }, self.until_command()).await;
    }

    async fn until_command(&self) {
        loop {
            sleep(COMMAND_INTERVAL).await;
            for (table, then) in &self.0 {
                // A pull or a clean adds an entry too, but mends nothing.
                let has_changed = |now: Arc<TableState>| {
                    now.revision != then.revision || now.redirect.is_some() != then.redirect.is_some()
                };
                if table.refresh().await.is_ok_and(has_changed) || table.has_moved() {
                    return;
                }
            }
        }
    }
}

/// Logs why a unit has stopped, but not at each of many quick tries.
#[derive(Default)]
pub(super) struct StopLog(Option<(String, tokio::time::Instant)>);

impl StopLog {
    pub fn write(&mut self, error: &Error) {
        let line = error.without_values().to_string();
        if self.0.as_ref().is_none_or(|(last, at)| *last != line || at.elapsed() >= RETRY_INTERVAL) {
            tracing::error!("{line}");
            self.0 = Some((line, tokio::time::Instant::now()));
        }
    }
}
