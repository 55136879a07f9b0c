//! The `requested` and `inflight` files of an instant that is being written.
//!
//! They are how a later writer learns that there is something to roll back. So they are written before the instant
//! commits, and deleted only after its other files.

use std::collections::BTreeSet;

use futures::future;
use varved_core::{Instant, Result};

use crate::hudi::metadata;
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::storage::Storage;

pub(crate) async fn mark(storage: &Storage, action: Action, instant: Instant) -> Result<()> {
    let request = if action == Action::ReplaceCommit { metadata::requested_replace() } else { Vec::new() };
    let requested = action.requested(instant);
    let inflight = action.inflight(instant);
    let (first, second) = future::join(storage.put(&requested, request), storage.put(&inflight, Vec::new())).await;
    first.and(second)
}

pub(crate) async fn unmark(storage: &Storage, action: Action, instant: Instant) -> Result<()> {
    storage.delete(&action.inflight(instant)).await?;
    storage.delete(&action.requested(instant)).await
}

/// Marks a planned compaction as being executed. Its `requested` file is published with its plan.
pub(crate) async fn mark_compaction_begun(storage: &Storage, instant: Instant) -> Result<()> {
    storage.put(&Action::Compaction.inflight(instant), Vec::new()).await
}

pub(crate) async fn is_compaction_begun(storage: &Storage, instant: Instant) -> Result<bool> {
    Ok(storage.size(&Action::Compaction.inflight(instant)).await?.is_some())
}

/// The instants that have begun and not completed, apart from compactions, which any process may finish.
pub(crate) fn unfinished_writes(timeline: &[TimelineFile]) -> BTreeSet<Instant> {
    let writes = timeline.iter().filter(|file| file.action != Some(Action::Compaction));
    let mut unfinished: BTreeSet<Instant> = writes.map(|file| file.instant).collect();
    for file in timeline.iter().filter(|file| file.completed.is_some()) {
        unfinished.remove(&file.instant);
    }
    unfinished
}

/// Deletes the files of aborted instants one by one, and their timeline files last.
pub(crate) async fn delete_aborted(storage: &Storage, mut paths: Vec<String>) -> Result<()> {
    paths.sort_by_key(|path| path.starts_with(timeline::FOLDER));
    for path in paths {
        storage.delete(&path).await?;
    }
    Ok(())
}
