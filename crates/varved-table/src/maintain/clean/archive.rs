//! Moving cleaned instants from the active timeline to Hudi's history, and pruning the ledger to match.
//!
//! The history is one file, which holds only the instants that live logs may have. So it does not grow with the table's age.

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{Error, Instant, Result};

use crate::hudi::history::{self, Archived};
use crate::hudi::paths;
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::ledger::{Archive, Change, HistoryStart};
use crate::maintain::prune_ledger;
use crate::publish::archive_files;
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::TableState;

/// A reader may have learnt the history's version a while before it opens the files.
const KEPT_VERSIONS: usize = 3;

/// Archives up to the last floor that was set by this time, which must have been swept. Returns how many instants.
pub async fn archive(table: &Table, head: &TableState, settled: Instant) -> Result<usize> {
    let floor = head.retention.recent_starts.iter().take_while(|floor| floor.set_at <= settled).last();
    if floor.is_none() && head.retention.pruned == 0 {
        return Ok(0);
    }
    let listed = table.storage().list(timeline::FOLDER).await?;
    let archived = match floor {
        Some(floor) => write_history(table, head, floor, &listed).await?,
        None => 0,
    };
    let state = table.publish_head().await?;
    table.raise_gc_boundary(state.retention.start.entry).await?;
    prune_ledger::up_to(table, state.retention.pruned).await?;
    if let Some(archive) = &state.retention.archive {
        clear_timeline(table, archive, listed).await?;
        table.ledger().forget_claims(archive.before).await?;
    }
    Ok(archived)
}

async fn write_history(table: &Table, head: &TableState, floor: &HistoryStart, listed: &[String]) -> Result<usize> {
    let is_write = |file: &TimelineFile| file.action != Some(Action::Clean) && file.instant >= head.archived_before();
    let completed = |path: &String| {
        let file = TimelineFile::parse(path).filter(is_write)?;
        Some((file.instant, file.completed?, path.clone()))
    };
    // Spark takes any file older than the first completed commit as committed, so one stays before all that is pending.
    let mut old: Vec<_> =
        listed.iter().filter_map(completed).filter(|(instant, ..)| *instant <= floor.active_from).collect();
    let Some((before, ..)) = old.pop() else { return Ok(0) };
    let inherited = head.settings.adoption.as_ref().map_or(0, |adoption| adoption.history_version);
    let (count, version) = (old.len(), head.retention.archive.as_ref().map_or(inherited, |archive| archive.version));
    let file = match (&head.retention.archive, old.last()) {
        (None, None) => return Ok(0),
        (Some(archive), None) => archive.file.clone(),
        (_, Some(&(last, ..))) => {
            let instants = read_instants(table, head, old, last.min(floor.oldest_log)).await;
            if table.refresh().await?.retention.archive != head.retention.archive {
                return Err(table.outrun());
            }
            let instants = instants?;
            table.storage().put_checked(history::path(instants[0].instant, last), history::encode(&instants)?).await?
        }
    };
    let archive = Archive { before, entry: floor.entry, version: version + u64::from(count > 0), file };
    let propose = |state: &TableState| match state.retention.archive == head.retention.archive {
        true => Ok(Some(Change::Archive(archive.clone()))),
        false => Err(table.outrun()),
    };
    table.append(propose).await.map(|_| count)
}

/// The instants from this one on, out of the history so far and these completed files.
async fn read_instants(
    table: &Table,
    head: &TableState,
    files: Vec<(Instant, Instant, String)>,
    from: Instant,
) -> Result<Vec<Archived>> {
    let mut instants = match &head.retention.archive {
        Some(archive) => history::decode(table.open_file(&archive.file, 0).whole().await?)?,
        None => Vec::new(),
    };
    instants.retain(|one| one.instant >= from);
    let read = |(instant, completed, path): (Instant, Instant, String)| async move {
        let metadata = table.storage().get(&path).await?.ok_or_else(|| table.outrun())?;
        Ok::<_, Error>(Archived {
            instant,
            completed,
            action: path.rsplit('.').next().unwrap_or_default().into(),
            metadata,
        })
    };
    let needed: Vec<_> = files.into_iter().filter(|(instant, ..)| *instant >= from).collect();
    instants.extend(stream::iter(needed).map(read).buffered(PARALLEL_REQUESTS).try_collect::<Vec<_>>().await?);
    Ok(instants)
}

/// Removes what lies below the archive, a late publisher's files included.
async fn clear_timeline(table: &Table, archive: &Archive, listed: Vec<String>) -> Result<()> {
    let storage = table.storage();
    for (path, bytes) in archive_files(archive) {
        if storage.get(&path).await?.is_none_or(|found| found != bytes) {
            storage.put(&path, bytes).await?;
        }
    }
    let old = |is_completed: bool| {
        let is_old =
            move |file: TimelineFile| file.instant < archive.before && file.completed.is_some() == is_completed;
        listed.iter().filter(|path| TimelineFile::parse(path).is_some_and(is_old)).cloned().collect::<Vec<_>>()
    };
    storage.delete_all(old(false)).await?;
    // Oldest first, since an instant that stayed behind would hide the archived ones after it.
    for path in old(true) {
        storage.delete(&path).await?;
    }

    let name = |path: &String| path.strip_prefix(history::FOLDER).map(|name| paths::file_name(name).to_string());
    let is_stale = |name: &str| {
        name.strip_prefix("manifest_")
            .and_then(|n| n.parse::<u64>().ok())
            .is_some_and(|n| n + KEPT_VERSIONS as u64 <= archive.version)
    };
    let mut stale: Vec<String> =
        listed.iter().filter(|path| name(path).is_some_and(|name| is_stale(&name))).cloned().collect();
    let last_of = |path: &String| Instant::from_digits(name(path)?.split('_').nth(1)?);
    let mut former: Vec<_> =
        listed.iter().filter(|path| last_of(path).is_some() && last_of(path) < last_of(&archive.file.path)).collect();
    former.sort_by_key(|path| std::cmp::Reverse(last_of(path)));
    stale.extend(former.into_iter().skip(KEPT_VERSIONS - 1).cloned());
    storage.delete_all(stale).await
}
