//! From a ledger entry to the files that show it to stock readers.
//!
//! Nothing here does I/O. The bytes depend only on the entry and the state after it, so anyone may write them again.

use std::collections::BTreeMap;

use varved_core::schema::{Column, meta};

use crate::hudi::metadata::{self, Operation, PlannedSlice, WriteStat};
use crate::hudi::timeline::Action;
use crate::hudi::{avro, checkpoint, history, paths, properties};
use crate::layout;
use crate::ledger::{Archive, Change, Commit, CommitKind, Entry, GroupFile, Redirect};
use crate::table::state::{Plan, TableState};

/// A file's path and its content.
type File = (String, Vec<u8>);

/// The files that publish an entry, in the order of writing. `state` is the table just after the entry.
pub(super) fn of_entry(entry: &Entry, state: &TableState) -> Vec<File> {
    let mut files = Vec::new();
    if leaves_version_6(entry, state) {
        files.push(first_write(state));
    }
    for change in state.changes_in(entry) {
        match change {
            Change::Commit(commit) => files.extend(of_commit(commit, state)),
            Change::Plan { instant, .. } => {
                if let Some(plan) = state.plans.get(instant) {
                    files.push(requested_compaction(plan));
                }
            }
            Change::Compacted { instant, completed, bases } => {
                let bytes =
                    metadata::completed(&Operation::Compact, &write_stats(bases, state), &extra_metadata(state));
                files.push((Action::Compaction.completed(*instant, *completed), bytes));
            }
            Change::Clean { instant, start, .. } => {
                files.push((Action::Clean.completed(*instant, start.set_at), metadata::clean(*instant, start.commit)));
            }
            Change::Archive(archive) => files.extend(of_archive(archive)),
            Change::Redirect(redirect) => files.extend(of_redirect(redirect.as_ref(), state)),
            Change::Configure(_)
            | Change::Assign { .. }
            | Change::Abort(_)
            | Change::Seek { .. }
            | Change::Reserve(_)
            | Change::Lease(_)
            | Change::Iceberg(_)
            | Change::Consumer { .. }
            | Change::Savepoint { .. } => {}
        }
    }
    files
}

/// Whether an entry adopts a table of version 6, whose timeline readers then see no more.
pub(super) fn leaves_version_6(entry: &Entry, state: &TableState) -> bool {
    let had_version_6 = state.settings.adoption.as_ref().is_some_and(|adoption| adoption.had_version_6);
    had_version_6 && entry.number == 1 && state.schema.is_defined()
}

/// An empty write that starts a new timeline at the end of Hudi's. Readers take any file from before the first write as
/// committed, and without this one they would so take the files of an adoption that failed.
fn first_write(state: &TableState) -> File {
    let instant = state.adopted_after();
    let bytes = metadata::completed(&Operation::Upsert, &[], &extra_metadata(state));
    (Action::of_writes(&state.settings).completed(instant, instant), bytes)
}

/// The text of `hoodie.properties` for a table that is in its folder.
pub(super) fn properties_text(state: &TableState) -> String {
    properties::encode(&state.settings, &state.schema.key)
}

fn of_commit(commit: &Commit, state: &TableState) -> Vec<File> {
    let mut files = Vec::new();
    // The folders of a new partitioning get their markers only now, since they must not show while the properties
    // describe the old one.
    if commit.settings.is_some() {
        for partition in commit.owners.keys() {
            if commit.files.iter().any(|file| file.partition == *partition) {
                let marker = paths::partition_marker(partition, commit.instant);
                files.push((paths::join(partition, paths::PARTITION_MARKER), marker.into()));
            }
        }
    }
    files.push(completed_commit(commit, state));
    if commit.kind.hands_back() {
        files.extend(after_hand_back(commit, state));
    } else if commit.kind == CommitKind::Define || commit.settings.is_some() {
        files.push((properties::PATH.into(), properties_text(state).into()));
    }
    files
}

/// A redirect changes the properties when the table leaves a folder, and when the redirect ends.
fn of_redirect(redirect: Option<&Redirect>, state: &TableState) -> Option<File> {
    if !state.schema.is_defined() {
        return None;
    }
    let text = match redirect {
        Some(redirect) => {
            properties::moved(&state.settings, &state.schema.key, state.left_for()?, redirect.writer_only)
        }
        None => properties_text(state),
    };
    Some((properties::PATH.into(), text.into()))
}

/// The manifest and the version that point stock readers to the archive's file.
pub(super) fn of_archive(Archive { version, file, .. }: &Archive) -> [File; 2] {
    [
        (history::manifest_path(*version), history::manifest(&file.path, file.size)),
        (history::VERSION_PATH.into(), version.to_string().into()),
    ]
}

fn completed_commit(commit: &Commit, state: &TableState) -> File {
    let mut replaced: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (group, partition) in commit.kind.replaced() {
        // An adoption gives the groups of a bucket index by their paths, since partitions may share an id.
        replaced.entry(partition).or_default().push(paths::file_name(group));
    }
    let operation = if commit.kind.is_replace() { Operation::Replace(replaced) } else { Operation::Upsert };
    let bytes = metadata::completed(&operation, &write_stats(&commit.files, state), &extra_metadata(state));
    (commit.action(&state.settings).completed(commit.instant, commit.completed), bytes)
}

fn requested_compaction(plan: &Plan) -> File {
    let slices = plan.slices.iter().map(|slice| PlannedSlice {
        file_id: &slice.group,
        partition: &slice.partition,
        base_instant: slice.base.instant,
        base: (slice.base.path(), slice.base.stored.size),
        logs: slice.logs.iter().map(|log| (log.path(), log.stored.size)).collect(),
    });
    (Action::Compaction.requested(plan.instant), metadata::compaction_plan(&slices.collect::<Vec<_>>()))
}

fn write_stats<'a>(files: &'a [GroupFile], state: &'a TableState) -> Vec<WriteStat<'a>> {
    let stat = |GroupFile { group, partition, file }: &'a GroupFile| {
        // Only a log names the base file that it lies on.
        let slice = if file.is_base() { None } else { state.slices.get(group) };
        WriteStat {
            file_id: group,
            partition,
            path: file.path(),
            rows: file.rows,
            inserts: file.inserts,
            deletes: file.deletes,
            size: file.stored.size,
            base: slice.map(|slice| (slice.base.instant, slice.base.path())),
        }
    };
    files.iter().map(stat).collect()
}

/// The empty write that follows a hand-back, and the last files. Hudi Streamer looks for its checkpoint in plain writes
/// alone.
fn after_hand_back(commit: &Commit, state: &TableState) -> [File; 5] {
    let action = Action::of_writes(&state.settings);
    let instant = commit.completed.plus_ms(1);
    [
        (action.requested(instant), Vec::new()),
        (action.inflight(instant), Vec::new()),
        (
            action.completed(instant, instant.plus_ms(1)),
            metadata::completed(&Operation::Upsert, &[], &extra_metadata(state)),
        ),
        (properties::PATH.into(), properties::handed_back(&state.settings, &state.schema.key).into()),
        (layout::handed_back(), format!("{}\n", commit.instant).into()),
    ]
}

/// To Hudi, the `_varved_*` columns are among the table's own columns.
fn extra_metadata(state: &TableState) -> Vec<(&'static str, String)> {
    let TableState { settings, schema, .. } = state;
    let mut columns = schema.file_columns(settings.has_partition_column()).split_off(meta::POSITION);
    let mut extra = Vec::new();
    if state.is_handed_back {
        columns.retain(Column::is_for_spark);
        if let Some(text) = checkpoint::encode(&settings.topic, &state.source.offsets) {
            extra.extend(checkpoint::KEYS.map(|key| (key, text.clone())));
        }
    }
    if schema.is_defined() {
        extra.push(("schema", avro::schema(&settings.name, &columns)));
    }
    extra
}
