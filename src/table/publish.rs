//! From a ledger entry to the files that show it to stock readers.

use std::collections::BTreeMap;

use super::state::{Plan, State};
use crate::error::Result;
use crate::hudi::metadata::{self, Operation, PlannedSlice, WriteStat};
use crate::hudi::timeline::Action;
use crate::hudi::{avro, properties};
use crate::ledger::{Change, Commit, Entry, GroupFile};
use crate::schema::meta;
use crate::storage::Storage;

/// Safe to repeat, by anyone: `state` is the table just after the entry, so the bytes are always the same.
pub async fn publish(storage: &Storage, entry: &Entry, state: &State) -> Result<()> {
    for (path, bytes) in publication(entry, state) {
        storage.put(&path, bytes).await?;
    }
    Ok(())
}

/// Paths and contents, in the order of writing.
pub fn publication(entry: &Entry, state: &State) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    for change in state.changes_in(entry) {
        match change {
            Change::Commit(commit) => {
                files.push(completed_commit(commit, state));
                if commit.defines_table {
                    let text =
                        properties::encode(&state.settings.name, &state.schema.key, &state.settings.partition_by);
                    files.push((properties::PATH.into(), text.into()));
                }
            }
            Change::Plan { instant, .. } => {
                files.extend(state.plans.get(instant).map(|plan| requested_compaction(plan)))
            }
            Change::Compacted { instant, completed, bases } => {
                let bytes = metadata::completed(&Operation::Compact, &write_stats(bases, state), table_schema(state));
                files.push((Action::Compaction.completed(*instant, *completed), bytes));
            }
            Change::Configure(_) | Change::Abort(_) | Change::Seek { .. } => {}
        }
    }
    files
}

fn completed_commit(commit: &Commit, state: &State) -> (String, Vec<u8>) {
    let operation = commit.replaced.as_ref().map_or(Operation::Upsert, |replaced| {
        let mut by_partition: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (group, partition) in replaced {
            by_partition.entry(partition).or_default().push(group);
        }
        Operation::Replace(by_partition)
    });
    let bytes = metadata::completed(&operation, &write_stats(&commit.files, state), table_schema(state));
    (commit.action().completed(commit.instant, commit.completed), bytes)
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

fn write_stats<'a>(files: &'a [GroupFile], state: &'a State) -> Vec<WriteStat<'a>> {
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

/// To Hudi, `_varved_position` is one of the table's own columns.
fn table_schema(state: &State) -> Option<String> {
    state
        .schema
        .is_defined()
        .then(|| avro::schema(&state.settings.name, &state.schema.stored_columns()[meta::POSITION..]))
}
