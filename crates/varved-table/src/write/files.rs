//! Writing a commit's files. If any write fails, so does the commit.

use std::sync::Arc;

use arrow::array::BinaryArray;
use futures::{StreamExt, TryStreamExt, future, stream};
use varved_core::{Instant, Result};

use super::attempt::Attempt;
use super::batch::RowId;
use super::deduplicate::Deduplicated;
use super::prepare::PreparedWrite;
use super::route::{Route, Routes};
use crate::hudi::log::MAX_BLOCK_ROWS;
use crate::hudi::paths;
use crate::ledger::GroupFile;
use crate::rows::{FileWriter, Reader, Written};
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::TableState;
use crate::{dead_letters, index, layout};

/// The rows that one job gathers and encodes.
const GATHER_BYTES: usize = 512 << 10;

struct Files<'a> {
    table: &'a Table,
    state: &'a TableState,
    attempt: &'a Attempt,
    deduplicated: &'a Arc<Deduplicated>,
    gather_rows: usize,
}

pub async fn write(
    table: &Table,
    state: &TableState,
    attempt: &Attempt,
    deduplicated: &Arc<Deduplicated>,
    routes: &Routes,
    prepared: &mut PreparedWrite,
) -> Result<()> {
    let gather_rows = (GATHER_BYTES / deduplicated.batch.row_bytes()).clamp(1, MAX_BLOCK_ROWS);
    let files = Files { table, state, attempt, deduplicated, gather_rows };
    let deletes: Vec<(RowId, RowId)> =
        deduplicated.winners.iter().filter(|&&id| !deduplicated.is_upsert(id)).map(|&id| (id, id)).collect();
    prepared.upserts = (deduplicated.winners.len() - deletes.len()) as u64;
    prepared.owners = routes.owners.clone();

    let groups = stream::iter(0..routes.groups.len())
        .map(|index| files.group(&routes.groups[index]))
        .buffered(PARALLEL_REQUESTS);
    let (groups, deletes, kept, dead_letters, ()) = future::try_join5(
        groups.try_collect::<Vec<Written>>(),
        files.own_log(layout::deletes(attempt.instant, 0), deletes),
        files.own_log(layout::kept_rows(attempt.instant, 0), deduplicated.kept.clone()),
        dead_letters::write_file(
            table,
            &deduplicated.dead_letters,
            attempt.instant,
            attempt.path(layout::dead_letters(attempt.instant, 0)),
        ),
        mark_partitions(
            table,
            attempt.instant,
            routes.owners.keys().filter(|path| !state.owners.contains_key(*path)).cloned().collect(),
        ),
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
        prepared.files.push(GroupFile {
            group: route.id.clone(),
            partition: route.partition.clone(),
            file: pack(written),
        });
    }
    prepared.deletes.extend(deletes.map(&mut pack));
    prepared.kept_rows = kept.map(&mut pack);
    prepared.dead_letters = dead_letters;
    if !filters.is_empty() {
        table.storage().put(&attempt.path(layout::commit_filters(attempt.instant)), filters).await?;
    }
    Ok(())
}

impl Files<'_> {
    async fn group(&self, route: &Route) -> Result<Written> {
        let (batch, instant) = (&self.deduplicated.batch, self.attempt.instant);
        let winner = |place: &u32| self.deduplicated.winners[*place as usize];
        let rows: Vec<(RowId, RowId)> = route.upserts.iter().map(winner).map(|id| (id, id)).collect();
        if route.slice.is_none() || self.state.settings.is_copy_on_write() {
            return self.base(route, rows).await;
        }
        let path = self.attempt.path(paths::log_file(&route.partition, &route.id, instant));
        let mut writer = FileWriter::log(self.table, &batch.schema, instant, path)?;
        let deletes =
            route.deletes.iter().map(winner).map(|id| (batch.sort_key(id).to_vec(), batch.record_key(id).to_string()));
        writer.write_deletes(route.partition.clone(), deletes.collect()).await?;
        let mut written = self.fill(writer, rows, &route.partition, &route.id).await?;
        written.file.inserts = route.new_keys.len() as u64;
        Ok(written)
    }

    /// A new group's first file, or on a Copy-on-Write table any group's next.
    async fn base(&self, route: &Route, rows: Vec<(RowId, RowId)>) -> Result<Written> {
        let (batch, instant) = (&self.deduplicated.batch, self.attempt.instant);
        let path = self.attempt.path(paths::base_file(&route.partition, &route.id, instant));
        let mut writer = FileWriter::base(self.table, &batch.schema, instant, path);
        let mut written = match &route.slice {
            None => self.fill(writer, rows, "", "").await?,
            Some(slice) => {
                let _memory = self.table.env().memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
                let deletes = route.deletes.iter().map(|&place| self.deduplicated.keys.sort_keys.value(place as usize));
                let (deduplicated, cpu) = (self.deduplicated.clone(), self.table.env().cpu);
                let gather = move |rows: Vec<(RowId, RowId)>| {
                    let deduplicated = deduplicated.clone();
                    cpu.run(move || deduplicated.batch.gather(&rows, instant, "", ""))
                };
                let upserts = stream::iter(rows).chunks(self.gather_rows).then(gather).boxed();
                let (reader, files) = (Reader::new(self.table, &batch.schema)?, slice.files().cloned().collect());
                writer
                    .write_all(reader.merge_over(files, BinaryArray::from_iter_values(deletes), vec![upserts]))
                    .await?;
                index::forget(self.table, &slice.base);
                writer.finish().await?
            }
        };
        written.file.inserts = if route.slice.is_some() { route.new_keys.len() as u64 } else { written.file.rows };
        self.attempt.path(layout::own_filter(&written.file));
        index::store_base(self.table, &written).await?;
        Ok(written)
    }

    /// Rows that only varved reads, in the shape of a log.
    async fn own_log(&self, path: String, rows: Vec<(RowId, RowId)>) -> Result<Option<Written>> {
        if rows.is_empty() {
            return Ok(None);
        }
        let writer = FileWriter::log(
            self.table,
            &self.deduplicated.batch.schema,
            self.attempt.instant,
            self.attempt.path(path),
        )?;
        self.fill(writer, rows, "", "").await.map(Some)
    }

    async fn fill(
        &self,
        mut writer: FileWriter,
        rows: Vec<(RowId, RowId)>,
        partition: &str,
        file_name: &str,
    ) -> Result<Written> {
        for rows in rows.chunks(self.gather_rows) {
            let (deduplicated, rows, instant) = (self.deduplicated.clone(), rows.to_vec(), self.attempt.instant);
            let (partition, file_name) = (partition.to_string(), file_name.to_string());
            writer.write(move || deduplicated.batch.gather(&rows, instant, &partition, &file_name)).await?;
        }
        writer.finish().await
    }
}

/// A marker outlives a rollback, since a rival may have committed to the partition meanwhile.
pub async fn mark_partitions(table: &Table, instant: Instant, partitions: Vec<String>) -> Result<()> {
    let mark = |partition: String| async move {
        table
            .storage()
            .put(&paths::join(&partition, paths::PARTITION_MARKER), paths::partition_marker(&partition, instant))
            .await
    };
    stream::iter(partitions).map(mark).buffered(PARALLEL_REQUESTS).try_collect().await
}
