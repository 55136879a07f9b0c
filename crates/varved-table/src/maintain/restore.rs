//! Restoring a table to an earlier state, as one new commit: pulls see the difference, and the history stays.
//!
//! File groups that have not changed since that state stay. The others are replaced by that state's rows. The table
//! keeps its present columns, and gets back those that `alter` has dropped since.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, StringArray};
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, future, stream};
use serde::Serialize;
use varved_core::changes::RESTORED;
use varved_core::config::Settings;
use varved_core::schema::{Schema, meta};
use varved_core::{Error, Instant, Result};

use super::row_rewriter::{RowRewriter, source_name};
use crate::ledger::{Erasure, SideFiles, SourceState};
use crate::read;
use crate::rows::{KeySet, Reader, SortedBatch, SortedStream, next_batches};
use crate::table::Table;
use crate::table::state::{Slice, TableState};
use crate::write::Writer;

/// What a restore did.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// The restore's own commit.
    pub instant: Instant,
    /// The commit whose rows the table has again.
    pub to: Instant,
    /// The rows that it brought back.
    pub upserts: u64,
    /// The rows that it removed.
    pub deletes: u64,
    /// The columns that `alter` had dropped, and that it brought back.
    pub columns: Vec<String>,
}

/// What a restore would do.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RestorePlan {
    /// The commit whose rows the table would have again.
    pub to: Instant,
    /// The rows that it would bring back.
    pub upserts: u64,
    /// The rows that it would remove.
    pub deletes: u64,
    /// The dropped columns that it would bring back.
    pub columns: Vec<String>,
}

/// Restores the table to a savepoint or an instant. With `rewind`, the offsets go back too.
pub async fn restore(table: &Table, point: &str, rewind: bool) -> Result<Restored> {
    let mut writer = Writer::for_batches(table);
    loop {
        let result = try_restore(&mut writer, point, rewind).await;
        if let Some(result) = writer.finish_or_retry(result).await {
            return result;
        }
    }
}

/// Compares the rows as a restore does, and writes nothing.
pub async fn plan_restore(table: &Table, point: &str) -> Result<RestorePlan> {
    let difference = Difference::of(table, &*table.refresh().await?, point).await?;
    for slice in difference.old.slices.values() {
        difference.rows_of_then(slice, Instant::EARLIEST, false).try_for_each(|_| future::ok(())).await?;
    }
    let mut deletes = 0;
    for slice in difference.new.slices.values() {
        deletes +=
            difference.added_since(slice).try_fold(0, |count, batch| future::ok(count + batch.len() as u64)).await?;
    }
    let upserts = difference.upserts.load(Ordering::Relaxed);
    Ok(RestorePlan { to: difference.then.last_commit, upserts, deletes, columns: difference.columns })
}

async fn try_restore(writer: &mut Writer, point: &str, rewind: bool) -> Result<Restored> {
    let head = writer.acquire().await?;
    let difference = Difference::of(writer.table(), &head, point).await?;
    let Difference { then, rewriter, .. } = &difference;
    let mut replacement = writer.begin_replacement(&head, &difference.reader.schema).await?;
    let instant = replacement.instant();
    let mut shuffle = replacement.by_partition();
    for slice in difference.old.slices.values() {
        shuffle.add(difference.rows_of_then(slice, instant, rewind)).await?;
    }
    replacement.add_shuffled(shuffle).await?;
    for slice in difference.new.slices.values() {
        replacement.add_deletes(difference.added_since(slice), (RESTORED, 0), None).await?;
        replacement.remove(slice);
    }

    if rewind {
        let dead_letters =
            head.side.dead_letters.iter().filter(|file| file.instant <= then.last_commit).cloned().collect();
        replacement.commit.side_files =
            Some(SideFiles { dead_letters, ..rewriter.side_files(&then.side, &mut replacement).await? });
        let schema_position = head.source.schema_position.clone();
        replacement.commit.source =
            SourceState { seeks: head.source.seeks + 1, schema_position, ..then.source.clone() };
    }
    if difference.settings != *head.settings {
        // A running daemon must decode the columns that are back.
        replacement.commit.settings = Some(Arc::new(difference.settings.clone()));
        replacement.commit.source.seeks = head.source.seeks + 1;
    }
    replacement.commit.source.derived = None;
    let upserts = difference.upserts.load(Ordering::Relaxed);
    replacement.commit.upserts = upserts;
    let deletes = replacement.commit.deletes.iter().map(|file| file.rows).sum();
    writer.replace(replacement).await?;
    Ok(Restored { instant, to: then.last_commit, upserts, deletes, columns: difference.columns })
}

/// How a table differs from the state that it is restored to.
struct Difference {
    /// The state that is restored.
    then: Arc<TableState>,
    /// The slices that only `then` has.
    old: Arc<TableState>,
    /// The slices that only the present table has.
    new: Arc<TableState>,
    /// The dropped columns that come back.
    columns: Vec<String>,
    /// The settings without the drops of those columns.
    settings: Settings,
    /// Reads the table's rows in the schema that has those columns.
    reader: Reader,
    rewriter: RowRewriter,
    /// The erasures since `then`, whose keys must not come back.
    erased: Vec<Arc<Erasure>>,
    /// The rows that have been found to differ so far.
    upserts: Arc<AtomicU64>,
}

impl Difference {
    async fn of(table: &Table, head: &TableState, point: &str) -> Result<Self> {
        let then = read::state_at(table, point).await?;
        if !then.schema.is_defined() {
            return Err(Error::input(format!("the table had no commit yet at {point}")));
        }
        if !head.schema.has_keys_of(&then.schema) || head.schema.lineage.was_emptied_since(&then.schema.lineage) {
            return Err(Error::input(format!(
                "the table's key has changed since {point}; `varved export --as-of {point}` makes a table of that day"
            )));
        }
        let mut settings = Settings::clone(&head.settings);
        let mut schema = Schema::clone(&head.schema);
        let columns = undo_drops(&then, &mut settings, &mut schema)?;
        let reader = Reader::new(table, &schema)?;
        let erased: Vec<_> = head.erasures.iter().filter(|erasure| erasure.at > then.last_commit).cloned().collect();
        // With a column back, even a slice that has stayed as it was has rows to report.
        let unshared = |state: &TableState, other: &TableState| {
            if columns.is_empty() { without_shared_slices(state, other) } else { state.clone() }
        };
        Ok(Self {
            old: Arc::new(unshared(&then, head)),
            new: Arc::new(unshared(head, &then)),
            rewriter: RowRewriter::new(table, &then, &settings, &reader, &erased)?,
            upserts: Arc::default(),
            then,
            columns,
            settings,
            reader,
            erased,
        })
    }

    /// An old slice's rows. Those that differ from the table's present rows get `instant` as their commit time.
    fn rows_of_then(&self, slice: &Slice, instant: Instant, rewind: bool) -> SortedStream {
        let upserts = self.upserts.clone();
        let has_same_columns = self.columns.is_empty();
        let restore = move |batch: SortedBatch, now: &RowsByKey| {
            let (batch, differs) = keep_unchanged(batch, now, has_same_columns)?;
            upserts.fetch_add(differs.iter().filter(|&&differs| differs).count() as u64, Ordering::Relaxed);
            batch.stamped(instant, |row, (partition, offset)| {
                differs[row].then_some((if rewind { partition } else { RESTORED }, offset))
            })
        };
        map_with_rows_of(self.rewriter.carry(self.rewriter.from.live(slice)), &self.reader, &self.new, restore)
    }

    /// A new slice's rows whose keys the table did not have then.
    fn added_since(&self, slice: &Slice) -> SortedStream {
        let erased = self.erased.clone();
        let is_added = move |batch: SortedBatch, then: &RowsByKey| {
            let is_erased = |row| erased.iter().any(|erasure| erasure.holds(batch.text(meta::RECORD_KEY).value(row)));
            batch.filter(|row| !then.contains_key(batch.keys.value(row)) || is_erased(row))
        };
        map_with_rows_of(self.reader.live(slice), &self.rewriter.from, &self.old, is_added)
    }
}

/// Gives a table the columns that `alter` has dropped since, unless `exclude` names them. Returns their names.
fn undo_drops(then: &TableState, settings: &mut Settings, schema: &mut Schema) -> Result<Vec<String>> {
    let mut restored = Vec::new();
    for (place, column) in then.schema.columns.iter().enumerate() {
        let source = source_name(&then.settings, &column.name);
        if settings.column_for(source).is_some() || settings.excludes(source) {
            continue;
        }
        let name = &column.name;
        if schema.find(name).is_ok() {
            return Err(Error::input(format!(
                "column `{name}` was dropped since, and another has its name; first free it, as \
                 `varved alter TABLE --rename {name}={name}_1` does"
            )));
        }
        settings.renamed.remove(name);
        settings.renamed.remove(source);
        if source != name {
            settings.renamed.insert(source.into(), Some(name.clone()));
        }
        schema.columns.insert(place.min(schema.columns.len()), column.clone());
        if let Some(life) = then.schema.lineage.lives.get(name) {
            schema.lineage_mut().lives.insert(name.clone(), life.clone());
        }
        restored.push(name.clone());
    }
    Ok(restored)
}

/// A state with only the slices that the other does not have.
fn without_shared_slices(state: &TableState, other: &TableState) -> TableState {
    let paths = |slice: &Slice| slice.files().map(|file| file.path().to_string()).collect::<Vec<_>>();
    let mut state = state.clone();
    state.slices.retain(|group, slice| other.slices.get(group).is_none_or(|same| paths(same) != paths(slice)));
    state
}

/// Rows by their sort keys.
type RowsByKey<'a> = HashMap<&'a [u8], (&'a SortedBatch, usize)>;

/// Maps each batch together with the rows that another state has for the batch's keys.
fn map_with_rows_of(
    rows: SortedStream,
    reader: &Reader,
    other: &Arc<TableState>,
    map: impl Fn(SortedBatch, &RowsByKey) -> Result<SortedBatch> + Clone + Send + 'static,
) -> SortedStream {
    let reader = reader.clone();
    let other = other.clone();
    let step = move |mut rows: SortedStream| {
        let reader = reader.clone();
        let other = other.clone();
        let map = map.clone();
        async move {
            let env = reader.table.env();
            let Some(batches) = next_batches(&mut rows, env.memory.batch_bytes() / 2).await? else { return Ok(None) };
            let found = reader.find(&other, &Arc::new(KeySet::of(&batches))).await?;
            let mapped = env.cpu.run(move || {
                let rows = found.iter().flat_map(|found| (0..found.rows.len()).map(|row| (&found.rows, row)));
                let live: RowsByKey = rows.map(|(batch, row)| (batch.keys.value(row), (batch, row))).collect();
                Ok(batches.into_iter().map(|batch| map(batch, &live)).collect::<Vec<_>>())
            });
            Ok::<_, Error>(Some((stream::iter(mapped.await?), rows)))
        }
    };
    stream::try_unfold(rows, step).try_flatten().boxed()
}

/// Gives each row that the table still has with the same values its present commit time, sequence number and position.
/// Also returns, for each row, whether it differs.
fn keep_unchanged(batch: SortedBatch, now: &RowsByKey, has_same_columns: bool) -> Result<(SortedBatch, Vec<bool>)> {
    let same = |row: usize| {
        let &(present, at) = now.get(batch.keys.value(row))?;
        let is_equal = |column: usize| {
            batch.rows.column(column).slice(row, 1).to_data() == present.rows.column(column).slice(at, 1).to_data()
        };
        let is_untouched =
            has_same_columns && batch.text(meta::SEQNO).value(row) == present.text(meta::SEQNO).value(at);
        (is_untouched || (meta::COUNT..batch.rows.num_columns()).all(is_equal)).then_some((present, at))
    };
    let sources: Vec<Option<(&SortedBatch, usize)>> = (0..batch.len()).map(same).collect();
    let mut merged = batch.clone();
    for column in [meta::COMMIT_TIME, meta::SEQNO, meta::POSITION] {
        let texts = sources.iter().enumerate().map(|(row, source)| {
            let (from, at) = source.unwrap_or((&batch, row));
            from.text(column).is_valid(at).then(|| from.text(column).value(at))
        });
        merged = merged.with_column(column, Arc::new(texts.collect::<StringArray>()))?;
    }
    Ok((merged, sources.iter().map(Option::is_none).collect()))
}
