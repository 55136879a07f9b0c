//! Plans that somebody has executed with Hudi's own `run_compaction`.
//!
//! Spark has then completed the instant on the timeline, and stock readers use its base files. A second file for a
//! group and instant would break them, so the ledger must come to name Spark's files. A file that is in key order is
//! taken as it is. Any other is written again under the same name, with the same rows.

use std::collections::BTreeSet;

use varved_core::{Error, Instant, Result};

use crate::hudi::foreign::{Completed, FileName};
use crate::hudi::paths;
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::maintain::compact::base_path;
use crate::publish::hudi::pending;
use crate::table::Table;
use crate::table::state::{Plan, Slice};

/// How far Spark's clock may be ahead of ours. A greater lead means that Spark wrote the time of another time zone.
const CLOCK_SKEW_MS: i64 = 60_000;

/// A compaction that Spark has completed on the timeline.
pub struct ExternalRun {
    pub completed: Instant,
    paths: Vec<String>,
}

impl ExternalRun {
    /// The path of the base file that Spark wrote for a slice.
    pub fn base_of(&self, slice: &Slice) -> Option<String> {
        self.paths.iter().find(|path| FileName::parse(path).is_some_and(|name| name.group == slice.group)).cloned()
    }
}

/// Whether a pending plan is completed on the timeline.
pub async fn is_completed(table: &Table, plan: &Plan) -> Result<bool> {
    let is_begun = pending::is_compaction_begun(table.storage(), plan.instant).await?;
    Ok(is_begun && completion(plan, &table.storage().list(timeline::FOLDER).await?).is_some())
}

fn completion(plan: &Plan, timeline: &[String]) -> Option<Instant> {
    let files = timeline.iter().filter_map(|path| TimelineFile::parse(path));
    files.filter(|file| file.instant == plan.instant).find_map(|file| file.completed)
}

/// Returns Spark's result, if there is one to keep, and deletes all else that Spark has left of the plan.
pub async fn reconcile(table: &Table, plan: &Plan) -> Result<Option<ExternalRun>> {
    if !pending::is_compaction_begun(table.storage(), plan.instant).await? {
        return Ok(None);
    }
    // Spark deletes its markers after it has completed, so they are looked for first.
    let storage = table.storage();
    let markers = paths::hudi_markers(plan.instant);
    let has_markers = !storage.list(&markers).await?.is_empty();
    let timeline = storage.list(timeline::FOLDER).await?;
    let mut leftovers = rollbacks(table, plan, &timeline).await?;
    let mut result = None;
    if let Some(completed) = completion(plan, &timeline) {
        let path = Action::Compaction.completed(plan.instant, completed);
        leftovers.push(paths::hadoop_checksum(&path));
        if completed > plan.instant && completed.unix_ms() <= table.env().clock.now_ms() + CLOCK_SKEW_MS {
            let bytes = storage.get(&path).await?.ok_or_else(|| table.overtaken())?;
            let paths = Completed::decode(&bytes).map_err(|error| error.within(storage.locate(&path)))?.paths;
            result = Some(ExternalRun { completed, paths });
        } else {
            leftovers.push(path);
        }
    } else if has_markers {
        return Err(Error::unavailable(format!(
            "Spark is executing the compaction {}; if that job is dead, run it again, or delete {}",
            plan.instant,
            storage.locate(&markers)
        )));
    }

    let kept: BTreeSet<String> = plan.slices.iter().map(|slice| base_path(plan, slice, result.as_ref())).collect();
    for partition in plan.slices.iter().map(|slice| &slice.partition).collect::<BTreeSet<_>>() {
        let is_stray = |path: &String| paths::instant_of_data_file(path) == Some(plan.instant) && !kept.contains(path);
        leftovers.extend(storage.list(partition).await?.into_iter().filter(is_stray));
    }
    // If another process has completed the plan meanwhile, the files that look like Spark's may be the ones it
    // published.
    if !table.refresh().await?.plans.contains_key(&plan.instant) {
        return Ok(None);
    }
    for path in leftovers {
        storage.delete(&path).await?;
    }
    Ok(result)
}

/// The files of the `rollback` instants that Spark adds when it tries a plan again.
async fn rollbacks(table: &Table, plan: &Plan, timeline: &[String]) -> Result<Vec<String>> {
    let instant = plan.instant.to_string();
    let mut own = BTreeSet::new();
    let all = || timeline.iter().filter(|path| timeline::is_rollback(path));
    let instant_of = |path: &str| TimelineFile::parse(path).map(|file| file.instant);
    for path in all() {
        let bytes = table.storage().get(path).await?.unwrap_or_default();
        if bytes.windows(instant.len()).any(|text| text == instant.as_bytes()) {
            own.insert(instant_of(path));
        }
    }
    Ok(all().filter(|path| own.contains(&instant_of(path))).cloned().collect())
}
