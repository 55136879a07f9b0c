//! Holds the files in a table's folder against the files that its ledger names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{ErrorKind, Instant, Result};

use super::published::{check_history, check_instant, check_properties};
use super::{Finding, Remedy};
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::hudi::{paths, properties};
use crate::ledger::{self, Change, DataFile};
use crate::publish::publication;
use crate::storage::{StoredFile, inner_tables, without_inner_tables};
use crate::table::Table;
use crate::table::state::TableState;
use crate::{layout, read, recovery};

const PARALLEL_FILES: usize = 4;

/// What the ledger says there is.
#[derive(Default)]
struct Expected {
    state: TableState,
    data: BTreeMap<String, StoredFile>,
    /// Filters and pending files, which may be there.
    others: BTreeSet<String>,
    /// Every instant that completed.
    completed: BTreeSet<Instant>,
    newest_claim: Instant,
    /// The commit at the floor.
    cleaned: Instant,
    /// The instants that the timeline has as completed, and the ledger has not.
    lost: BTreeSet<Instant>,
    /// The names, without their folders, of the files in `data`.
    data_names: BTreeSet<String>,
    /// The files that were live where the archive ends. Whatever has replaced one is still on the timeline, and hides
    /// it from stock readers until a clean has deleted it.
    unswept: BTreeSet<String>,
}

pub async fn check(table: &Table) -> Result<(TableState, Vec<Finding>)> {
    // A running daemon's files are listed before its entries are read, so none that is committed looks like an orphan.
    let everything = table.storage().list_everything().await?;
    let inner_tables = inner_tables(&everything);
    let mut listed = without_inner_tables(everything);
    let newest = table.refresh().await?;
    let (head, last_own) = (newest.entry, newest.own_entry);
    let inner =
        "holds another table or a copy, which varved leaves alone; move it out, or stock readers may list its files";
    let mut findings = Vec::from_iter(inner_tables.iter().map(|folder| Finding::warning(folder, inner, Remedy::None)));
    match recovery::own_timeline(table).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
        Err(error) => findings.push(Finding::fault(timeline::FOLDER, error.to_string(), Remedy::None)),
        Ok(_) => {}
    }

    let mut expected =
        Expected { newest_claim: recovery::claims(table).await?.pop_last().unwrap_or_default(), ..Expected::default() };
    let mut unpublished = BTreeSet::new();
    let mut before_last = TableState::default();
    expected.start_at(table.state_at_history_start(&newest).await?, &listed);
    let mut entries = std::pin::pin!(table.entries(expected.state.entry + 1..=head));
    while let Some(entry) = entries.try_next().await? {
        if entry.number == last_own {
            before_last = expected.state.clone();
        }
        expected.state.apply(&entry)?;
        expected.state.changes_in(&entry).into_iter().for_each(|change| expected.add(change));
        for (path, bytes) in publication(&entry, &expected.state) {
            // Later entries write the others again, or delete them.
            if TimelineFile::parse(&path)
                .is_some_and(|file| file.instant >= newest.archived_before() && !newest.aborted.contains(&file.instant))
            {
                findings.extend(check_instant(table, &path, bytes, entry.number == last_own).await?);
            }
            unpublished.extend((entry.number == last_own).then(|| path.clone()));
            expected.others.insert(path);
        }
    }
    if let Some(archive) = &newest.retention.archive {
        expected.data.insert(archive.file.path.clone(), archive.file.clone());
        expected.unswept = files_at_checkpoint(table, archive.entry).await?;
        findings.extend(check_history(table, archive, &unpublished).await?);
    }
    for savepoint in newest.retention.savepoints.values() {
        expected.data.insert(savepoint.file.path.clone(), savepoint.file.clone());
        for file in read::saved_state(table, savepoint).await.iter().flat_map(TableState::files) {
            expected.add_file(file);
        }
    }
    if newest.schema.is_defined() {
        let replaced = unpublished.contains(properties::PATH).then_some(&before_last);
        findings.extend(check_properties(table, &newest, replaced).await?);
    }
    let partitions: BTreeSet<&String> = expected.state.slices.values().map(|slice| &slice.partition).collect();
    for partition in partitions {
        let path = paths::join(partition, paths::PARTITION_MARKER);
        if !unpublished.contains(&path) && table.storage().size(&path).await?.is_none() {
            let marker = paths::partition_marker(partition, expected.state.last_commit);
            findings.push(Finding::fault(
                &path,
                "is missing, so Spark sees no rows in its folder",
                Remedy::Put(marker.into()),
            ));
        }
    }
    findings.extend(check_contents(table, &expected).await?);
    layout::respell(&mut listed, expected.data.keys().map(String::as_str));
    expected.note_strangers(&listed, newest.archived_before());
    findings.extend(listed.iter().filter_map(|path| expected.judge_stranger(path)));
    Ok((expected.state, findings))
}

/// An erasure deletes checkpoints that the archive has not reached. It has swept by then, so the next one serves.
async fn files_at_checkpoint(table: &Table, entry: u64) -> Result<BTreeSet<String>> {
    let mut checkpoint = table.ledger().read_checkpoint(entry).await?;
    if checkpoint.is_none()
        && let Some(next) = table.ledger().checkpoints().await?.into_iter().filter(|&number| number > entry).min()
    {
        checkpoint = table.ledger().read_checkpoint(next).await?;
    }
    let state: Option<TableState> = checkpoint.and_then(|bytes| ledger::decode(&bytes).ok());
    Ok(state.iter().flat_map(TableState::files).map(|file| file.path().into()).collect())
}

async fn check_contents(table: &Table, expected: &Expected) -> Result<Vec<Finding>> {
    let live: BTreeSet<&str> =
        expected.state.slices.values().flat_map(|slice| slice.files()).map(|file| file.path()).collect();
    let check = |file: StoredFile| async move { (table.open_file(&file, 0).flaw().await, file) };
    let mut checks =
        stream::iter(expected.data.values().cloned().collect::<Vec<_>>()).map(check).buffered(PARALLEL_FILES);
    let mut findings = Vec::new();
    while let Some((result, file)) = checks.next().await {
        let cause = match result {
            Ok(None) => continue,
            Ok(Some(flaw)) => flaw,
            // What would tell whether it has expired is damaged too, and gets a finding of its own.
            Err(error) if error.kind() == ErrorKind::Damaged => "is missing".into(),
            Err(error) => return Err(error),
        };
        let is_live = live.contains(file.path.as_str());
        let loss = if is_live { "the table's rows" } else { "time travel, pulls, savepoints or dead letters" };
        let problem = format!("{cause}; it is needed for {loss}, so restore it from a backup");
        findings.push(Finding::fault(&file.path, problem, Remedy::None));
    }
    Ok(findings)
}

impl Expected {
    fn add(&mut self, change: &Change) {
        let (instant, action, files): (Instant, Action, Vec<&Arc<DataFile>>) = match change {
            Change::Commit(commit) => {
                (commit.instant, commit.action(&self.state.settings), commit.data_files().collect())
            }
            Change::Compacted { instant, bases, .. } => {
                (*instant, Action::Compaction, bases.iter().map(|base| &base.file).collect())
            }
            _ => return,
        };
        self.completed.insert(instant);
        self.others.extend([action.requested(instant), action.inflight(instant)]);
        files.into_iter().for_each(|file| self.add_file(file));
    }

    fn add_file(&mut self, file: &DataFile) {
        self.others.extend(layout::with_filters(file).into_iter().chain([layout::held(file.path())]));
        self.data.insert(file.path().into(), file.stored.clone());
    }

    /// Of the instants up to the floor, the ledger knows only the files that are still needed.
    fn start_at(&mut self, floor: TableState, listed: &[String]) {
        floor.files().for_each(|file| self.add_file(file));
        let is_old = |file: &TimelineFile| file.instant <= floor.latest;
        self.others.extend(listed.iter().filter(|path| TimelineFile::parse(path).filter(is_old).is_some()).cloned());
        (self.cleaned, self.state) = (floor.last_commit, floor);
    }

    fn note_strangers(&mut self, listed: &[String], archived_before: Instant) {
        let known_until = archived_before.max(self.state.adopted_after());
        let unexpected = listed.iter().filter(|path| !self.others.contains(*path));
        let completed = unexpected.filter_map(|path| TimelineFile::parse(path)).filter(|file| file.completed.is_some());
        let writes = completed.filter(|file| file.action.is_some_and(|action| action != Action::Clean));
        let is_lost = |instant: &Instant| {
            *instant > known_until && !self.completed.contains(instant) && !self.state.plans.contains_key(instant)
        };
        self.lost = writes.map(|file| file.instant).filter(is_lost).collect();
        self.data_names = self.data.keys().map(|path| paths::file_name(path).into()).collect();
    }

    /// Stock readers judge a file by the instant in its name, whether or not a commit names it.
    fn judge_stranger(&self, path: &str) -> Option<Finding> {
        if self.data.contains_key(path)
            || self.others.contains(path)
            || paths::file_name(path) == paths::PARTITION_MARKER
        {
            return None;
        }
        let Some(instant) = layout::instant_of(path).filter(|_| layout::is_own(path, &self.state.settings)) else {
            return (paths::is_visible(path) && !path.ends_with(".crc"))
                .then(|| Finding::warning(path, "is an orphan that varved did not write", Remedy::None));
        };
        // Hudi's own files go with a clean.
        if instant <= self.state.adopted_after() && self.cleaned == Instant::EARLIEST {
            return None;
        }
        if self.lost.contains(&instant) {
            let problem = "is of a commit that stock readers see and the ledger lacks; restore the table from a backup";
            return Some(Finding::fault(path, problem, Remedy::None));
        }
        if paths::is_visible(path) && self.data_names.contains(paths::file_name(path)) {
            let problem = "has the name of a file that belongs in another folder; move it back, or out of the table";
            return Some(Finding::fault(path, problem, Remedy::None));
        }
        let is_before_timeline = match self.cleaned {
            Instant::EARLIEST => self.completed.first().is_some_and(|&first| instant < first),
            _ => instant < self.state.archived_before() && !self.unswept.contains(path),
        };
        if paths::is_visible(path) && (self.completed.contains(&instant) || is_before_timeline) {
            Some(Finding::fault(path, "is an orphan that stock readers take as committed", Remedy::Delete))
        } else if self.state.plans.contains_key(&instant) {
            None
        } else if instant <= self.cleaned {
            Some(Finding::warning(path, "is no longer needed, and goes with the next clean", Remedy::None))
        } else if layout::is_for_savepoint(path) {
            None
        } else if self.state.aborted.contains(&instant) || instant <= self.state.last_commit {
            Some(Finding::warning(path, "is an orphan, left by a write that never committed", Remedy::Delete))
        } else if instant > self.newest_claim {
            Some(Finding::warning(path, "is an orphan, of an instant that the ledger does not know", Remedy::Delete))
        } else {
            Some(Finding::warning(
                path,
                "is an orphan, unless its write is still under way",
                Remedy::AbortAndDelete(instant),
            ))
        }
    }
}
