//! Writing a commit's files. If any write fails, so does the commit.

use std::sync::Arc;

use arrow::array::BinaryArray;
use futures::{StreamExt, TryStreamExt, future, stream};
use varved_core::schema::Schema;
use varved_core::{Instant, Result};

use super::attempt::Attempt;
use super::batch::OutputRow;
use super::deduplicate::Deduplicated;
use super::output::{Destination, Output};
use super::prepare::PreparedWrite;
use super::route::{Route, Routes};
use crate::hudi::log::MAX_BLOCK_ROWS;
use crate::hudi::paths;
use crate::ledger::GroupFile;
use crate::picked::PickedRows;
use crate::rows::{FileWriter, LogSchemas, Reader, Written};
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::TableState;
use crate::{dead_letters, index, layout};

/// The rows that one job encodes.
const JOB_BYTES: usize = 512 << 10;

/// What all files of one commit are written from.
struct Files<'a> {
    table: &'a Table,
    state: &'a TableState,
    attempt: &'a Attempt,
    deduplicated: &'a Arc<Deduplicated>,
    output: Arc<Output>,
    log_schemas: LogSchemas,
    job_rows: usize,
}

/// Writes the files in parallel, and notes them in `prepared`.
pub async fn write(
    table: &Table,
    state: &TableState,
    attempt: &Attempt,
    deduplicated: &Arc<Deduplicated>,
    routes: &Routes,
    prepared: &mut PreparedWrite,
) -> Result<()> {
    let files = Files {
        table,
        state,
        attempt,
        deduplicated,
        output: Arc::new(Output::new(deduplicated, attempt.instant)),
        log_schemas: LogSchemas::new(&state.settings.name, &deduplicated.batch.schema),
        job_rows: (JOB_BYTES / deduplicated.batch.row_bytes()).clamp(1, MAX_BLOCK_ROWS),
    };
    let deletes: Vec<OutputRow> = deduplicated.deletes.iter().copied().map(OutputRow::from).collect();
    prepared.upserts = (deduplicated.winners.len() - deletes.len()) as u64;
    prepared.owners = routes.owners.clone();

    let letters_path = attempt.track_path(layout::dead_letters(attempt.instant, 0));
    let new_partitions = routes.owners.keys().filter(|path| !state.owners.contains_key(*path)).cloned().collect();
    let groups = stream::iter(0..routes.groups.len())
        .map(|index| files.group(&routes.groups[index]))
        .buffered(PARALLEL_REQUESTS);
    let (groups, deletes, kept, dead_letters, ()) = future::try_join5(
        groups.try_collect::<Vec<Written>>(),
        files.own_log(
            layout::deletes(attempt.instant, 0),
            deletes,
            Some(columns_of_deletes(state, &deduplicated.batch.schema)),
        ),
        files.own_log(layout::kept_rows(attempt.instant, 0), deduplicated.kept.clone(), None),
        dead_letters::write_file(table, &deduplicated.dead_letters, attempt.instant, letters_path),
        mark_partitions(table, attempt.instant, new_partitions),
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
        table.storage().put(&attempt.track_path(layout::commit_filters(attempt.instant)), filters).await?;
    }
    Ok(())
}

/// A delete is remembered by its key and its ordering value. The row that it removed must not outlive it.
fn columns_of_deletes(state: &TableState, schema: &Schema) -> Vec<usize> {
    let names = schema.key.iter().chain(&state.settings.ordering_fields);
    names.filter_map(|name| schema.index_of(name)).collect()
}

impl Files<'_> {
    /// The file that one group gets: a log, or else a base file.
    async fn group(&self, route: &Route) -> Result<Written> {
        let batch = &self.deduplicated.batch;
        let instant = self.attempt.instant;
        let winner = |place: &u32| self.deduplicated.winners[*place as usize];
        let rows: Vec<OutputRow> = route.upserts.iter().map(winner).map(OutputRow::from).collect();
        if route.slice.is_none() || self.state.settings.is_copy_on_write() {
            return self.base(route, rows).await;
        }
        let path = self.attempt.track_path(paths::log_file(&route.partition, &route.id, instant));
        let mut writer = FileWriter::log(self.table, &self.log_schemas, instant, path).in_large_parts();
        let deletes =
            route.deletes.iter().map(winner).map(|id| (batch.sort_key(id).to_vec(), batch.record_key(id).to_string()));
        writer.write_deletes(route.partition.clone(), deletes.collect()).await?;
        let destination =
            Destination { partition: route.partition.clone(), file_name: route.id.clone(), only_columns: None };
        let mut written = self.fill(writer, rows, destination).await?;
        written.file.inserts = route.new_keys.len() as u64;
        Ok(written)
    }

    /// A new group's first file, or on a Copy-on-Write table any group's next.
    async fn base(&self, route: &Route, rows: Vec<OutputRow>) -> Result<Written> {
        let batch = &self.deduplicated.batch;
        let instant = self.attempt.instant;
        let path = self.attempt.track_path(paths::base_file(&route.partition, &route.id, instant));
        let mut writer = FileWriter::base(self.table, &batch.schema, instant, path);
        let mut written = match &route.slice {
            None => self.fill(writer, rows, Destination::default()).await?,
            Some(slice) => {
                let _memory = self.table.env().memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
                let deletes = route.deletes.iter().map(|&place| self.deduplicated.keys.sort_keys.value(place as usize));
                let output = self.output.clone();
                let cpu = self.table.env().cpu;
                let gather = move |rows: Vec<OutputRow>| {
                    let output = output.clone();
                    cpu.run(move || output.gather(&rows))
                };
                let upserts = stream::iter(rows).chunks(self.job_rows).then(gather).boxed();
                let reader = Reader::new(self.table, &batch.schema)?;
                let files = slice.files().cloned().collect();
                let merged =
                    reader.merge_over::<PickedRows>(files, BinaryArray::from_iter_values(deletes), vec![upserts]);
                writer.write_all(merged).await?;
                index::forget(self.table, &slice.base);
                writer.finish().await?
            }
        };
        written.file.inserts = if route.slice.is_some() { route.new_keys.len() as u64 } else { written.file.rows };
        self.attempt.track_path(layout::own_filter(&written.file));
        index::store_base(self.table, &written).await?;
        Ok(written)
    }

    /// Rows that only varved reads, in the shape of a log.
    async fn own_log(
        &self,
        path: String,
        rows: Vec<OutputRow>,
        only_columns: Option<Vec<usize>>,
    ) -> Result<Option<Written>> {
        if rows.is_empty() {
            return Ok(None);
        }
        let path = self.attempt.track_path(path);
        let writer = FileWriter::log(self.table, &self.log_schemas, self.attempt.instant, path);
        self.fill(writer, rows, Destination { only_columns, ..Destination::default() }).await.map(Some)
    }

    /// Writes the rows, a piece at a time, and finishes the file.
    async fn fill(&self, mut writer: FileWriter, rows: Vec<OutputRow>, destination: Destination) -> Result<Written> {
        for rows in rows.chunks(self.job_rows) {
            let output = self.output.clone();
            let rows = rows.to_vec();
            let destination = destination.clone();
            writer.write(move || output.pick(&rows, &destination)).await?;
        }
        writer.finish().await
    }
}

/// Writes Hudi's marker in each of these partitions. A rollback leaves the markers, since another writer may have
/// committed to the partition meanwhile.
pub async fn mark_partitions(table: &Table, instant: Instant, partitions: Vec<String>) -> Result<()> {
    let mark = |partition: String| async move {
        let path = paths::join(&partition, paths::PARTITION_MARKER);
        table.storage().put(&path, paths::partition_marker(&partition, instant)).await
    };
    stream::iter(partitions).map(mark).buffered(PARALLEL_REQUESTS).try_collect().await
}
