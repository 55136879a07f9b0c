//! Writing a commit's files. If any write fails, so does the commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future, stream};

use super::attempt::Attempt;
use super::batch::At;
use super::resolve::Resolved;
use super::route::{Route, Routes};
use crate::error::Result;
use crate::hudi::log::MAX_BLOCK_ROWS;
use crate::hudi::paths;
use crate::ledger::{Commit, DataFile, GroupFile};
use crate::storage::{PARALLEL_REQUESTS, Upload};
use crate::table::rows::{FileWriter, Written};
use crate::table::{DeadLetter, Table, index, layout};

/// The rows that one job gathers and encodes.
const GATHER_BYTES: usize = 512 << 10;

struct Files<'a> {
    table: &'a Table,
    attempt: &'a Attempt,
    resolved: &'a Arc<Resolved>,
    gather_rows: usize,
}

pub async fn write(
    table: &Table,
    attempt: &Attempt,
    resolved: &Arc<Resolved>,
    routes: &Routes,
    commit: &mut Commit,
) -> Result<()> {
    let gather_rows = (GATHER_BYTES / resolved.batch.row_bytes()).clamp(1, MAX_BLOCK_ROWS);
    let files = Files { table, attempt, resolved, gather_rows };
    let deletes: Vec<(At, At)> =
        resolved.winners.iter().filter(|&&at| !resolved.is_upsert(at)).map(|&at| (at, at)).collect();
    commit.upserts = (resolved.winners.len() - deletes.len()) as u64;
    commit.owners = routes.owners.clone();

    let groups =
        stream::iter(0..routes.groups.len()).map(|at| files.group(&routes.groups[at])).buffered(PARALLEL_REQUESTS);
    let (groups, deletes, kept, dead_letters, ()) = future::try_join5(
        groups.try_collect::<Vec<Written>>(),
        files.own_log(layout::deletes(attempt.instant, 0), deletes),
        files.own_log(layout::kept_rows(attempt.instant), resolved.kept.clone()),
        files.dead_letters(),
        files.mark_new_partitions(routes),
    )
    .await?;

    // The filters of all logs share one file, so a commit costs one put more, not twice as many.
    let mut filters = Vec::new();
    let mut pack = |Written { mut file, filter }: Written| {
        if !file.is_base() {
            let start = filters.len() as u64;
            filters.extend(filter.encode());
            file.filter_at = Some(start..filters.len() as u64);
        }
        Arc::new(file)
    };
    for (route, written) in routes.groups.iter().zip(groups) {
        commit.files.push(GroupFile {
            group: route.id.clone(),
            partition: route.partition.clone(),
            file: pack(written),
        });
    }
    commit.deletes.extend(deletes.map(&mut pack));
    commit.kept_rows = kept.map(&mut pack);
    commit.dead_letters = dead_letters;
    if !filters.is_empty() {
        table.storage().put(&attempt.path(layout::commit_filters(attempt.instant)), filters).await?;
    }
    Ok(())
}

impl Files<'_> {
    async fn group(&self, route: &Route) -> Result<Written> {
        let (batch, instant) = (&self.resolved.batch, self.attempt.instant);
        let winner = |place: &u32| self.resolved.winners[*place as usize];
        let rows: Vec<(At, At)> = route.upserts.iter().map(winner).map(|at| (at, at)).collect();
        if route.slice.is_none() {
            let path = self.attempt.path(paths::base_file(&route.partition, &route.id, instant));
            let writer = FileWriter::base(self.table, &batch.schema, instant, path);
            let mut written = self.fill(writer, rows, "", "").await?;
            written.file.inserts = written.file.rows;
            self.attempt.path(layout::own_filter(&written.file));
            index::store_base(self.table, &written).await?;
            return Ok(written);
        }
        let path = self.attempt.path(paths::log_file(&route.partition, &route.id, instant));
        let mut writer = FileWriter::log(self.table, &batch.schema, instant, path)?;
        let deletes =
            route.deletes.iter().map(winner).map(|at| (batch.sort_key(at).to_vec(), batch.record_key(at).to_string()));
        writer.write_deletes(route.partition.clone(), deletes.collect()).await?;
        let mut written = self.fill(writer, rows, &route.partition, &route.id).await?;
        written.file.inserts = route.new_keys.len() as u64;
        Ok(written)
    }

    /// Rows that only varved reads, in the shape of a log.
    async fn own_log(&self, path: String, rows: Vec<(At, At)>) -> Result<Option<Written>> {
        if rows.is_empty() {
            return Ok(None);
        }
        let writer =
            FileWriter::log(self.table, &self.resolved.batch.schema, self.attempt.instant, self.attempt.path(path))?;
        self.fill(writer, rows, "", "").await.map(Some)
    }

    async fn fill(
        &self,
        mut writer: FileWriter,
        rows: Vec<(At, At)>,
        partition: &str,
        file_name: &str,
    ) -> Result<Written> {
        for rows in rows.chunks(self.gather_rows) {
            let (resolved, rows, instant) = (self.resolved.clone(), rows.to_vec(), self.attempt.instant);
            let (partition, file_name) = (partition.to_string(), file_name.to_string());
            writer.write(move || resolved.batch.gather(&rows, instant, &partition, &file_name)).await?;
        }
        writer.finish().await
    }

    async fn dead_letters(&self) -> Result<Option<Arc<DataFile>>> {
        let (letters, instant) = (&self.resolved.dead_letters, self.attempt.instant);
        if letters.is_empty() {
            return Ok(None);
        }
        let mut upload = Upload::new(self.table.storage().clone(), self.attempt.path(layout::dead_letters(instant)));
        for some in letters.chunks(64) {
            upload.write(some.iter().map(DeadLetter::to_line).collect::<Result<Vec<_>>>()?.concat()).await?;
        }
        let (stored, rows) = (upload.finish().await?, letters.len() as u64);
        Ok(Some(Arc::new(DataFile { instant, stored, rows, inserts: 0, deletes: 0, range: None, filter_at: None })))
    }

    /// A marker outlives a rollback, since a rival may have committed to the partition meanwhile.
    async fn mark_new_partitions(&self, routes: &Routes) -> Result<()> {
        let state = self.table.state();
        let new: BTreeSet<String> =
            routes.owners.keys().filter(|path| !state.owners.contains_key(*path)).cloned().collect();
        let mark = |partition: String| async move {
            let marker = paths::partition_marker(&partition, self.attempt.instant);
            self.table.storage().put(&paths::join(&partition, paths::PARTITION_MARKER), marker).await
        };
        stream::iter(new).map(mark).buffered(PARALLEL_REQUESTS).try_collect().await
    }
}
