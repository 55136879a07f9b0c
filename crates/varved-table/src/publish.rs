//! From a ledger entry to the files that show it to stock readers.

use std::collections::BTreeMap;

use varved_core::Result;
use varved_core::schema::{Column, meta};

use crate::hudi::metadata::{self, Operation, PlannedSlice, WriteStat};
use crate::hudi::timeline::Action;
use crate::hudi::{avro, checkpoint, history, paths, properties};
use crate::layout;
use crate::ledger::{Archive, Change, Commit, CommitKind, Entry, GroupFile};
use crate::storage::Storage;
use crate::table::state::{Plan, TableState};

/// Safe to repeat, by anyone: `state` is the table just after the entry, so the bytes are always the same.
pub async fn publish(storage: &Storage, entry: &Entry, state: &TableState) -> Result<()> {
    // Once Spark has the table, it may have changed or archived these files, or rolled the instant back.
    if state.is_handed_back
        && (storage.size(&layout::handed_back()).await?.is_some()
            || storage.size(&Action::ReplaceCommit.inflight(state.last_commit)).await?.is_none())
    {
        return Ok(());
    }
    for (path, bytes) in publication(entry, state) {
        storage.put(&path, bytes).await?;
    }
    for change in state.changes_in(entry) {
        if let Change::Commit(commit) = change {
            let markers = commit.void_partitions.iter().map(|path| paths::join(path, paths::PARTITION_MARKER));
            storage.delete_all(markers.filter(|path| layout::is_own(path, &state.settings)).collect()).await?;
        }
    }
    Ok(())
}

/// Paths and contents, in the order of writing.
pub fn publication(entry: &Entry, state: &TableState) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    for change in state.changes_in(entry) {
        match change {
            Change::Commit(commit) => {
                // Folders of a new partitioning must not show while the properties describe the old one.
                let altered = commit.owners.keys().filter(|_| commit.settings.is_some());
                let filled = altered.filter(|path| commit.files.iter().any(|file| file.partition == **path));
                files.extend(filled.map(|path| {
                    (paths::join(path, paths::PARTITION_MARKER), paths::partition_marker(path, commit.instant).into())
                }));
                files.push(completed_commit(commit, state));
                if commit.kind.hands_back() {
                    files.extend(for_spark(commit, state));
                } else if commit.kind == CommitKind::Define || commit.settings.is_some() {
                    let text = properties::encode(&state.settings, &state.schema.key);
                    files.push((properties::PATH.into(), text.into()));
                }
            }
            Change::Plan { instant, .. } => {
                files.extend(state.plans.get(instant).map(|plan| requested_compaction(plan)))
            }
            Change::Compacted { instant, completed, bases } => {
                let bytes =
                    metadata::completed(&Operation::Compact, &write_stats(bases, state), &extra_metadata(state));
                files.push((Action::Compaction.completed(*instant, *completed), bytes));
            }
            Change::Clean { instant, start: floor, .. } => {
                files.push((Action::Clean.completed(*instant, floor.set_at), metadata::clean(*instant, floor.commit)));
            }
            Change::Archive(archive) => files.extend(archive_files(archive)),
            Change::Redirect(redirect) if state.schema.is_defined() => {
                let (settings, key) = (&state.settings, &state.schema.key);
                files.extend(
                    match redirect {
                        None => Some(properties::encode(settings, key)),
                        Some(left) => state.left_for().map(|to| properties::moved(settings, key, to, left.writer_only)),
                    }
                    .map(|text| (properties::PATH.into(), text.into())),
                );
            }
            Change::Redirect(_)
            | Change::Configure(_)
            | Change::Assign { .. }
            | Change::Abort(_)
            | Change::Seek { .. }
            | Change::Reserve(_)
            | Change::Lease(_)
            | Change::Consumer { .. }
            | Change::Savepoint { .. } => {}
        }
    }
    files
}

/// What points stock readers to the archive's file.
pub fn archive_files(Archive { version, file, .. }: &Archive) -> [(String, Vec<u8>); 2] {
    [
        (history::manifest_path(*version), history::manifest(&file.path, file.size)),
        (history::VERSION_PATH.into(), version.to_string().into()),
    ]
}

fn completed_commit(commit: &Commit, state: &TableState) -> (String, Vec<u8>) {
    let mut replaced: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (group, partition) in commit.kind.replaced() {
        replaced.entry(partition).or_default().push(group);
    }
    let operation = if commit.kind.is_replace() { Operation::Replace(replaced) } else { Operation::Upsert };
    let bytes = metadata::completed(&operation, &write_stats(&commit.files, state), &extra_metadata(state));
    (commit.action(&state.settings).completed(commit.instant, commit.completed), bytes)
}

fn requested_compaction(plan: &Plan) -> (String, Vec<u8>) {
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
    let stat = |GroupFile { group, partition, file }: &'a GroupFile| WriteStat {
        file_id: group,
        partition,
        path: file.path(),
        rows: file.rows,
        inserts: file.inserts,
        deletes: file.deletes,
        size: file.stored.size,
        base: state.slices.get(group).filter(|_| !file.is_base()).map(|slice| (slice.base.instant, slice.base.path())),
    };
    files.iter().map(stat).collect()
}

/// What follows the commit that hands a table back. Streamer looks for its checkpoint in plain writes alone.
fn for_spark(commit: &Commit, state: &TableState) -> [(String, Vec<u8>); 5] {
    let (action, instant) = (Action::of_writes(&state.settings), commit.completed.plus_ms(1));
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
        let checkpoint = checkpoint::encode(&settings.topic, &state.source.offsets);
        extra.extend(checkpoint.iter().flat_map(|text| checkpoint::KEYS.map(|key| (key, text.clone()))));
    }
    extra.extend(schema.is_defined().then(|| ("schema", avro::schema(&settings.name, &columns))));
    extra
}
