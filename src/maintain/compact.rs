//! Compaction: folding a slice's logs into a new base file, beside ingestion.
//!
//! A plan is a ledger entry, made between commits, so every log is clearly before it or after it. Executing a plan
//! writes the same bytes under the same names whoever does it, so any process may run any pending plan, at any time.
//! Rows keep their commit time and sequence number.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future, stream};

use crate::config::Settings;
use crate::error::Result;
use crate::hudi::timeline::Action;
use crate::hudi::{Instant, paths};
use crate::ledger::{Change, GroupFile};
use crate::table::rows::{FileWriter, Reader};
use crate::table::state::{Plan, Slice, State};
use crate::table::{Table, index};

/// By default a slice is due when its logs are this many, this old, or this large and larger than its base file.
const DUE_LOGS: usize = 32;
const DUE_AGE_MS: i64 = 3_600_000;
const DUE_BYTES: u64 = 16 << 20;
/// Ingestion waits for compaction once a slice has this many times the logs at which it is due, and at least `MIN_CAP`.
const CAP_FACTOR: usize = 4;
const MIN_CAP: usize = 64;

pub fn is_due(settings: &Settings, slice: &Slice, now_ms: i64) -> bool {
    let Some(oldest) = slice.logs.first() else { return false };
    let is_older_than = |age_ms| now_ms - oldest.instant.unix_ms() >= age_ms;
    match settings.compact_after_commits {
        Some(0) => false,
        Some(commits) => slice.logs.len() >= commits || settings.compact_after_ms.is_some_and(is_older_than),
        None => {
            let is_large = slice.logs.len() >= DUE_LOGS || slice.log_bytes() >= DUE_BYTES.max(slice.base.stored.size);
            is_large || is_older_than(settings.compact_after_ms.unwrap_or(DUE_AGE_MS))
        }
    }
}

/// Whether compaction has fallen so far behind that ingestion must wait for it.
pub fn is_over_cap(state: &State) -> bool {
    let due_at = state.settings.compact_after_commits.unwrap_or(DUE_LOGS);
    due_at > 0 && state.slices.values().any(|slice| slice.logs.len() >= MIN_CAP.max(due_at.saturating_mul(CAP_FACTOR)))
}

/// Plans the compaction of the chosen slices that have logs and are in no plan yet. `None` if there are none, or
/// if a writer has reserved the table.
pub async fn plan(table: &Table, choose: impl Fn(&Slice) -> bool) -> Result<Option<Instant>> {
    let based_on = table.state();
    let chosen = based_on
        .slices
        .values()
        .filter(|slice| !slice.logs.is_empty() && choose(slice) && !based_on.is_planned(&slice.group));
    let groups: Vec<String> = chosen.map(|slice| slice.group.clone()).collect();
    if groups.is_empty() || based_on.reservation.is_some() {
        return Ok(None);
    }
    let instant = table.claim_instant(&based_on).await?;
    let propose =
        |state: &State| state.admits(&based_on).map(|()| Some(Change::Plan { instant, groups: groups.clone() }));
    table.decide(propose).await?;
    Ok(Some(instant))
}

/// Plans every slice that has logs, trying again if a running daemon commits in between.
pub async fn plan_all(table: &Table) -> Result<Option<Instant>> {
    let try_once = || async {
        table.unreserved(None).await?;
        plan(table, |_| true).await
    };
    table.retrying(try_once).await
}

/// Completes the pending plans, and returns their instants.
pub async fn run_pending(table: &Table) -> Result<Vec<Instant>> {
    let state = table.state();
    future::try_join_all(state.plans.values().map(|plan| execute(table, plan))).await?;
    Ok(state.plans.keys().copied().collect())
}

/// Completes one plan, unless another process has.
pub async fn execute(table: &Table, plan: &Plan) -> Result<()> {
    // Whoever made the plan may have died before it was on the timeline.
    if !table.publish_head().await?.plans.contains_key(&plan.instant) {
        return Ok(());
    }
    table.storage().put(&Action::Compaction.inflight(plan.instant), Vec::new()).await?;
    let reader = Reader::new(table, &plan.schema)?;
    let slices = stream::iter(plan.slices.clone()).map(|slice| compact_slice(&reader, plan, slice));
    let bases = slices.buffered(2 * table.env().cpu.cores()).try_collect::<Vec<GroupFile>>().await;
    let state = table.refresh().await?;
    if !state.plans.contains_key(&plan.instant) {
        // Another process was faster. If an erasure has followed, this try may have put back files that it deleted.
        if state.erased_before > plan.instant {
            super::clean::sweep(table, &state).await?;
        }
        return Ok(());
    }
    let bases = bases?;
    let complete = |state: &State| {
        let completed = state.latest.next(table.env().clock.now_ms());
        Ok(state.plans.contains_key(&plan.instant).then(|| Change::Compacted {
            instant: plan.instant,
            completed,
            bases: bases.clone(),
        }))
    };
    let state = table.decide(complete).await?;
    plan.slices.iter().flat_map(|slice| slice.files()).for_each(|file| index::forget(table, file));
    tracing::debug!(table = state.settings.name, file_groups = bases.len(), "compacted as {}", plan.instant);
    Ok(())
}

async fn compact_slice(reader: &Reader, plan: &Plan, slice: Arc<Slice>) -> Result<GroupFile> {
    let table = &reader.table;
    let _memory = table.env().memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
    let path = paths::base_file(&slice.partition, &slice.group, plan.instant);
    let mut writer = FileWriter::base(table, &plan.schema, plan.instant, path);
    writer.write_all(reader.live(&slice)).await?;
    let written = writer.finish().await?;
    index::store_base(table, &written).await?;
    Ok(GroupFile { group: slice.group.clone(), partition: slice.partition.clone(), file: Arc::new(written.file) })
}
