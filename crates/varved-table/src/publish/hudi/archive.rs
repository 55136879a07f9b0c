//! Moving cleaned instants from the active timeline to Hudi's history.
//!
//! The history is one file, which holds only the instants that live logs may have. So it does not grow with the table's
//! age.

use std::cmp::Reverse;

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{Error, Instant, Result};

use super::files;
use crate::hudi::history::{self, Archived};
use crate::hudi::paths;
use crate::hudi::timeline::{Action, TimelineFile};
use crate::ledger::{Archive, Change, HistoryStart};
use crate::storage::{PARALLEL_REQUESTS, Storage};
use crate::table::Table;
use crate::table::state::TableState;

/// A reader may have learnt the history's version a while before it opens the files, so this many versions stay.
const KEPT_VERSIONS: usize = 3;

/// The file of a completed write on the active timeline.
struct CompletedFile {
    instant: Instant,
    completed: Instant,
    path: String,
}

/// Writes the instants before `start` to the history, and records that in the ledger. Returns how many there were.
pub(super) async fn write_history(
    table: &Table,
    head: &TableState,
    start: &HistoryStart,
    listed: &[String],
) -> Result<usize> {
    let mut old = Vec::new();
    for path in listed {
        let Some(TimelineFile { instant, action, completed: Some(completed) }) = TimelineFile::parse(path) else {
            continue;
        };
        if action != Some(Action::Clean) && instant >= head.archived_before() && instant <= start.active_from {
            old.push(CompletedFile { instant, completed, path: path.clone() });
        }
    }
    // Spark takes any file older than the first completed commit as committed, so one stays before all that is pending.
    let Some(first_active) = old.pop() else { return Ok(0) };
    let count = old.len();
    let previous = &head.retention.archive;
    let file = match (previous, old.last().map(|file| file.instant)) {
        (None, None) => return Ok(0),
        (Some(archive), None) => archive.file.clone(),
        (_, Some(last)) => {
            let instants = read_instants(table, head, old, last.min(start.oldest_log)).await;
            // A rival that has archived meanwhile may have deleted those files, so its win is reported first.
            if table.refresh().await?.retention.archive != *previous {
                return Err(table.overtaken());
            }
            let instants = instants?;
            table.storage().put_checked(history::path(instants[0].instant, last), history::encode(&instants)?).await?
        }
    };
    let inherited_version = head.settings.adoption.as_ref().map_or(0, |adoption| adoption.history_version);
    let version = previous.as_ref().map_or(inherited_version, |archive| archive.version) + u64::from(count > 0);
    let archive = Archive { before: first_active.instant, entry: start.entry, version, file };
    let propose = |state: &TableState| {
        if state.retention.archive != *previous {
            return Err(table.overtaken());
        }
        Ok(Some(Change::Archive(archive.clone())))
    };
    table.append(propose).await?;
    Ok(count)
}

/// Reads the instants from `first` on, out of the history so far and these completed files.
async fn read_instants(
    table: &Table,
    head: &TableState,
    mut files: Vec<CompletedFile>,
    first: Instant,
) -> Result<Vec<Archived>> {
    let mut instants = match &head.retention.archive {
        Some(archive) => history::decode(table.open_file(&archive.file, 0).whole().await?)?,
        None => Vec::new(),
    };
    instants.retain(|archived| archived.instant >= first);
    files.retain(|file| file.instant >= first);
    let read = |CompletedFile { instant, completed, path }| async move {
        let metadata = table.storage().get(&path).await?.ok_or_else(|| table.overtaken())?;
        let action = path.rsplit('.').next().unwrap_or_default().into();
        Ok::<_, Error>(Archived { instant, completed, action, metadata })
    };
    let added: Vec<Archived> = stream::iter(files).map(read).buffered(PARALLEL_REQUESTS).try_collect().await?;
    instants.extend(added);
    Ok(instants)
}

/// Deletes the instants that the archive covers, a late publisher's files included, and the history's old versions.
pub(super) async fn clear_timeline(storage: &Storage, archive: &Archive, listed: &[String]) -> Result<()> {
    for (path, bytes) in files::of_archive(archive) {
        if storage.get(&path).await?.is_none_or(|found| found != bytes) {
            storage.put(&path, bytes).await?;
        }
    }
    let mut pending = Vec::new();
    let mut completed = Vec::new();
    for path in listed {
        let Some(file) = TimelineFile::parse(path).filter(|file| file.instant < archive.before) else { continue };
        if file.completed.is_some() {
            completed.push(path);
        } else {
            pending.push(path.clone());
        }
    }
    storage.delete_all(pending).await?;
    // The oldest goes first, since an instant that stayed behind would hide the archived ones after it.
    for path in completed {
        storage.delete(path).await?;
    }
    storage.delete_all(stale_history(archive, listed)).await
}

/// The manifests and the files of the history's versions that are no longer kept.
fn stale_history(archive: &Archive, listed: &[String]) -> Vec<String> {
    let current = last_instant_in(&archive.file.path);
    let mut stale = Vec::new();
    let mut earlier_files = Vec::new();
    for path in listed {
        if manifest_version(path).is_some_and(|version| version + KEPT_VERSIONS as u64 <= archive.version) {
            stale.push(path.clone());
        }
        if last_instant_in(path).is_some_and(|last| Some(last) < current) {
            earlier_files.push(path.clone());
        }
    }
    earlier_files.sort_by_key(|path| Reverse(last_instant_in(path)));
    stale.extend(earlier_files.into_iter().skip(KEPT_VERSIONS - 1));
    stale
}

fn name_in_history(path: &str) -> Option<&str> {
    path.strip_prefix(history::FOLDER).map(paths::file_name)
}

fn manifest_version(path: &str) -> Option<u64> {
    name_in_history(path)?.strip_prefix("manifest_")?.parse().ok()
}

/// The last instant that a file of the history holds, which is the second part of its name.
fn last_instant_in(path: &str) -> Option<Instant> {
    Instant::from_digits(name_in_history(path)?.split('_').nth(1)?)
}
