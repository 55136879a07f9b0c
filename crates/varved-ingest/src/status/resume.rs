//! When a stopped table counts as running again.
//!
//! A stopped table is tried again and again. A try that has merely begun proves nothing, since the record at fault may
//! be read only seconds later, and the status would flap. So a stop remembers the [`PendingWork`] that the table had in
//! hand, and the table stays stopped until that work is done or an operator has moved it elsewhere.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use varved_core::Instant;
use varved_table::ledger::Offsets;
use varved_table::table::state::TableState;

use super::{Attempt, StoredStop, TableStatus};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A table that stopped with no work in hand may meet the cause only when it next looks at its ledger, which an idle
/// table does within this time.
const IDLE_PROBATION: Duration = Duration::from_secs(20);

/// The work that a table had in hand when it stopped. The cause of the stop lies somewhere in it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PendingWork {
    table_id: String,
    revision: u64,
    seeks: u64,
    stored: Offsets,
    read_to: Offsets,
    compactions: Vec<Instant>,
}

impl PendingWork {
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

    /// Whether the work is done, or no longer lies ahead of the table.
    fn is_cleared(&self, state: &TableState) -> bool {
        if state.id != self.table_id {
            return true;
        }
        let source = &state.source;
        let is_stored = self.read_to.iter().all(|(partition, next)| source.offsets.get(partition) >= Some(next));
        let compacts_here = state.settings.compact_after_commits != Some(0);
        let is_compacting = compacts_here && self.compactions.iter().any(|plan| state.plans.contains_key(plan));
        // `alter` counts as a seek too, but leaves the same records to be read.
        let was_skipped = source.seeks != self.seeks && source.offsets != self.stored;
        (is_stored || was_skipped) && !is_compacting
    }

    /// Whether an operator's command has changed the table since the stop. Each such command counts as a seek.
    pub(super) fn is_answered(&self, state: &TableState) -> bool {
        state.id == self.table_id && state.source.seeks != self.seeks
    }

    /// Whether the table has done anything since the stop.
    fn has_progressed(&self, state: &TableState) -> bool {
        let has_compacted = self.compactions.iter().any(|plan| !state.plans.contains_key(plan));
        state.id != self.table_id || state.revision != self.revision || has_compacted
    }
}

/// Runs beside a try at tables that stop and resume together, and shows them as running once all are past the cause.
pub(crate) async fn resume_once_past_cause(statuses: impl Fn() -> Vec<Arc<TableStatus>>) -> Infallible {
    let mut reading_since = None;
    loop {
        sleep(CHECK_INTERVAL).await;
        let statuses = statuses();
        let any_is = |attempt: Attempt| statuses.iter().any(|status| status.details().attempt == attempt);
        if any_is(Attempt::Opening) || !any_is(Attempt::Reading) {
            continue;
        }
        let has_lasted = reading_since.get_or_insert_with(tokio::time::Instant::now).elapsed() >= IDLE_PROBATION;
        let mut all_are_cleared = true;
        let mut any_has_progressed = false;
        for status in &statuses {
            let details = status.details();
            if details.is_stopped()
                && let Some(table) = details.reading_table()
            {
                let state = table.state();
                all_are_cleared &= details.pending_work.is_cleared(&state);
                any_has_progressed |= details.pending_work.has_progressed(&state);
            }
        }
        if all_are_cleared && (any_has_progressed || has_lasted) {
            resume_all(&statuses).await;
        }
    }
}

/// Ends the stop of each of these tables that has one.
pub(crate) async fn resume_all(statuses: &[Arc<TableStatus>]) {
    for status in statuses {
        if !status.details().is_stopped() {
            continue;
        }
        let table = status.details().table.clone();
        if let Some(table) = table
            && let Err(error) = StoredStop::delete(table.storage()).await
        {
            // The next start finds that the stored stop's work is cleared.
            tracing::debug!(table = status.name, "{error}");
        }
        status.set_running(None);
        tracing::info!(table = status.name, "it is past what stopped it");
    }
}
