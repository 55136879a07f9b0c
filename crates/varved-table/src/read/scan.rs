//! One reading of a table, fixed at one ledger entry and cut into parts that can be read side by side.
//!
//! The upserts of a pull are the rows that are live at the end and were committed after the start. Rows keep their
//! commit time through compaction, so it never shows as a change, and only files newer than the start can hold such
//! rows. The deletes are the keys that commits in between recorded as deleted, less those that are live again at the
//! end.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::{BinaryArray, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use serde::{Deserialize, Serialize};
use varved_core::partition::transforms_in;

use varved_core::schema::{
    CHANGE_COLUMN, Column, ColumnIndex, Kind, META_COLUMNS, PARTITION_COLUMN, Schema, arrow_schema, meta,
};
use varved_core::{Error, Instant, Result};

use super::{Rows, View, commits_after, expired, state_as_of};
use crate::ledger::{DataFile, ReadLease};
use crate::prune::Predicate;
use crate::rows::{KeySet, Reader, SortedBatch, SortedStream, constant};
use crate::table::Table;
use crate::table::state::{Slice, TableState};

/// How many parts are being opened while one is read.
const PARTS_AHEAD: usize = 3;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Which of a table's rows to read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub view: View,
    /// The last instant that counts.
    pub until: Option<Instant>,
    /// Only the rows that were written after this instant.
    pub since: Option<Instant>,
    /// Whether the scan is a pull, which reports deletes too.
    pub is_pull: bool,
}

impl Selection {
    pub fn pull(since: Instant, until: Option<Instant>) -> Self {
        Self { view: View::Snapshot, until, since: Some(since), is_pull: true }
    }
}

/// The effect of changes that are not committed yet, which a scan can lay over the table.
pub struct Pending {
    pub schema: Arc<Schema>,
    /// Every key that the changes write or delete, in order.
    pub keys: BinaryArray,
    pub rows: Vec<SortedBatch>,
}

/// One reading of a table, fixed at one state.
#[derive(Clone)]
pub struct Scan {
    pub table: Table,
    pub state: Arc<TableState>,
    pub selection: Selection,
    /// In a pull: the files of deleted keys of the commits that it covers.
    deletes: Vec<Arc<DataFile>>,
    pending: Option<Arc<Pending>>,
}

/// A part of a scan that can be read on its own. No key is in two parts.
#[derive(Debug, Clone)]
pub enum Part {
    /// A slice, and those of its files that are merged.
    Slice(Arc<Slice>, Vec<Arc<DataFile>>),
    /// The keys that a pull reports as deleted.
    Deletes,
    /// The rows of the changes that are not committed yet.
    Pending,
}

/// The columns and rows that a reader wants of a scan.
#[derive(Clone)]
pub struct Wanted {
    schema: SchemaRef,
    /// Used to skip pages. Rows that fail it may still come, so the caller must filter them.
    predicate: Option<Arc<Predicate>>,
    /// The only keys that can match, if the predicate names them.
    keys: Option<Arc<KeySet>>,
}

impl Wanted {
    /// How many keys are looked up in the index. `None` if whole files are read.
    pub fn key_count(&self) -> Option<usize> {
        self.keys.as_ref().map(|keys| keys.hashes.len())
    }
}

/// Plans a scan of the selected rows, given the table's newest state. No data file is read yet.
pub async fn scan(table: &Table, head: Arc<TableState>, selection: Selection) -> Result<Scan> {
    let Selection { since, until, is_pull, .. } = selection;
    if let Some(since) = since
        && let Some(until) = until
        && until < since
    {
        return Err(Error::config(format!("the pull ends at {until}, before it starts at {since}")));
    }
    let expired_end =
        since.filter(|&since| !head.can_pull_from(since)).or(until.filter(|&until| head.is_expired(until)));
    if is_pull && let Some(old) = expired_end {
        let error = expired(&head, old);
        return Err(Error::new(error.kind(), format!("{error}; start again from `earliest`, into an empty target")));
    }
    let mut state = state_as_of(table, head.clone(), until.unwrap_or(head.latest)).await?;
    if !state.schema.is_defined() {
        // Before its first commit a table has no rows, in the columns that it has now.
        Arc::make_mut(&mut state).schema = head.schema.clone();
    }
    let mut deletes = Vec::new();
    if is_pull && let Some(since) = since {
        if head.is_expired(since) {
            deletes.extend(head.carried_files().cloned());
        }
        let commits = commits_after(table, &head, since.max(head.earliest())).await?;
        let in_range = commits.iter().filter(|commit| commit.instant <= state.last_commit);
        deletes.extend(in_range.flat_map(|commit| commit.deletes.clone()));
    }
    Ok(Scan { table: table.clone(), state, selection, deletes, pending: None })
}

/// A scan of the rows as they will be once the pending changes are committed.
pub fn scan_with(table: &Table, head: &TableState, pending: Pending) -> Scan {
    let state = Arc::new(TableState { schema: pending.schema.clone(), ..head.clone() });
    Scan {
        table: table.clone(),
        state,
        selection: Selection::default(),
        deletes: Vec::new(),
        pending: Some(Arc::new(pending)),
    }
}

impl Scan {
    /// The scan's columns: the table's own, or with `meta` all that the files hold.
    pub fn columns(&self, meta: bool) -> Vec<Column> {
        let schema = &self.state.schema;
        let mut columns =
            if meta { schema.file_columns(self.state.settings.has_partition_column()) } else { schema.own_columns() };
        if self.selection.is_pull {
            // A delete names its row by the key, even where that is varved's own.
            let hidden_key = schema
                .columns
                .iter()
                .filter(|column| !meta && column.is_internal() && schema.key.contains(&column.name));
            columns.splice(0..0, hidden_key.cloned());
            let leading = [CHANGE_COLUMN, META_COLUMNS[meta::COMMIT_TIME]];
            columns.retain(|column| column.name != leading[1]);
            columns.splice(0..0, leading.map(|name| Column::new(name, Kind::String)));
        }
        columns
    }

    /// The last commit that the scan covers.
    pub fn until(&self) -> Instant {
        self.state.last_commit.max(self.selection.since.unwrap_or_default())
    }

    /// The lease that would keep the scan's files until a time.
    pub fn lease(&self, until: Instant) -> ReadLease {
        let commit = match self.selection.since {
            // A pull also reads the deleted keys of every commit after its start.
            Some(since) if !self.deletes.is_empty() => since.max(self.state.earliest()),
            _ => self.state.last_commit,
        };
        ReadLease { entry: self.state.entry, commit, until }
    }

    /// Describes a read of these columns, and of the rows that may pass a predicate.
    pub fn wanting(&self, schema: SchemaRef, predicate: Option<Arc<Predicate>>) -> Wanted {
        let keys = match &predicate {
            // A look-up by key would find rows that the pending changes replace.
            Some(predicate) if self.pending.is_none() => predicate.keys(&self.state.schema),
            _ => None,
        };
        Wanted { schema, predicate, keys: keys.map(Arc::new) }
    }

    /// The parts that may have rows that pass the predicate.
    pub fn parts(&self, predicate: Option<&Predicate>) -> Vec<Part> {
        let mut parts = Vec::new();
        for slice in self.state.slices.values() {
            let files = self.files_of(slice, predicate);
            if !files.is_empty() {
                parts.push(Part::Slice(slice.clone(), files));
            }
        }
        if !self.deletes.is_empty() {
            parts.push(Part::Deletes);
        }
        if self.pending.is_some() {
            parts.push(Part::Pending);
        }
        parts
    }

    /// The files of a slice that the scan must merge, oldest first.
    fn files_of(&self, slice: &Slice, predicate: Option<&Predicate>) -> Vec<Arc<DataFile>> {
        let mut files = match predicate {
            Some(predicate) => predicate.files_of(slice, &self.state),
            None => slice.files().cloned().collect(),
        };
        let is_new = |file: &DataFile| {
            self.selection.since.is_none_or(|since| file.instant > since && self.state.last_commit > since)
        };
        files.retain(|file| (self.selection.view == View::Snapshot || file.is_base()) && is_new(file));
        files
    }

    /// All of the scan's rows, in the table's own columns.
    pub fn rows(&self) -> Rows {
        let columns = self.columns(false);
        let batches = self.read(self.parts(None), self.wanting(arrow_schema(&columns), None));
        Rows::new(columns, batches)
    }

    /// Reads the parts one after another. The next few are opened meanwhile, as far as their first batch.
    pub fn read(&self, parts: Vec<Part>, wanted: Wanted) -> Batches {
        let scan = self.clone();
        let opened = stream::iter(parts).map(move |part| scan.read_part(part, &wanted).into_future());
        let resumed = |(first, rest): (Option<_>, Batches)| match first {
            Some(first) => stream::iter([first]).chain(rest).boxed(),
            None => stream::empty().boxed(),
        };
        opened.buffered(PARTS_AHEAD).flat_map(resumed).boxed()
    }

    pub fn read_part(&self, part: Part, wanted: &Wanted) -> Batches {
        let change = if matches!(part, Part::Deletes) { "delete" } else { "upsert" };
        let rows = match (part, &self.pending) {
            (Part::Slice(_, files), _) => self.live_rows(files, wanted),
            (Part::Pending, Some(pending)) => Ok(stream::iter(pending.rows.clone()).map(Ok).boxed()),
            _ => self.deleted_keys(),
        };
        let schema = wanted.schema.clone();
        let rows = stream::iter([rows]).try_flatten().try_filter(|rows| future::ready(!rows.is_empty()));
        rows.and_then(move |rows| future::ready(project(&rows, &schema, change))).boxed()
    }

    fn live_rows(&self, files: Vec<Arc<DataFile>>, wanted: &Wanted) -> Result<SortedStream> {
        // A log that is newer than the start of a pull has only newer rows. A base file may have older ones too.
        let since = self.selection.since.filter(|&since| since > Instant::EARLIEST && files[0].is_base());
        let names: HashSet<&str> = wanted.schema.fields().iter().map(|field| field.name().as_str()).collect();
        let is_wanted = |name: &str| {
            names.contains(name)
                || (name == META_COLUMNS[meta::COMMIT_TIME] && since.is_some())
                || (name == META_COLUMNS[meta::PARTITION_PATH] && names.contains(PARTITION_COLUMN))
        };
        let narrow = |with_keys| {
            Reader::narrow(&self.table, &self.state.schema, is_wanted, with_keys)
                .map(|reader| reader.skipping(wanted.predicate.clone()))
        };
        let rows = match (wanted.keys.clone(), &self.pending, files.as_slice()) {
            (Some(keys), ..) => {
                let reader = Reader::new(&self.table, &self.state.schema)?.whole();
                let found = stream::once(async move { reader.find_in(files, &keys).await });
                found.map_ok(|found| stream::iter(found).map(Ok)).try_flatten().boxed()
            }
            (_, Some(pending), _) => narrow(true)?.merge_over(files, pending.keys.clone(), Vec::new()),
            (.., [base]) if base.is_base() => narrow(false)?.base(base, None),
            _ => narrow(true)?.merge(files),
        };
        let Some(since) = since.map(|since| since.to_string()) else { return Ok(rows) };
        let newer =
            move |batch: SortedBatch| batch.filter(|row| batch.text(meta::COMMIT_TIME).value(row) > since.as_str());
        Ok(rows.map(move |batch| newer(batch?)).boxed())
    }

    /// The keys that a pull reports as deleted.
    fn deleted_keys(&self) -> Result<SortedStream> {
        // The other columns of an older file may have types that no longer convert to the table's.
        let reader = Reader::new(&self.table, &self.state.schema)?.only_key();
        let since = self.selection.since.unwrap_or_default().to_string();
        let newer: Arc<[_]> = self.state.slices.values().map(|slice| self.files_of(slice, None)).collect();
        let deleted = reader.merge(self.deletes.clone()).and_then(move |deleted| {
            let reader = reader.clone();
            let newer = newer.clone();
            // Carried deletes reach back to the slowest consumer's position.
            let unpulled = deleted.filter(|row| deleted.text(meta::COMMIT_TIME).value(row) > since.as_str());
            async move { reader.keys_only(still_gone(&reader, &newer, unpulled?).await?) }
        });
        Ok(deleted.boxed())
    }
}

/// Leaves out the keys that were written again. Only a file newer than a delete can have done that, so the filters of
/// those files clear nearly all keys without a read.
async fn still_gone(reader: &Reader, slices: &[Vec<Arc<DataFile>>], deleted: SortedBatch) -> Result<SortedBatch> {
    let keys = deleted.key_set();
    let mut revived = HashSet::new();
    for files in slices {
        let mut suspects = BTreeSet::new();
        for file in files {
            let Some((filter, in_range)) = reader.filter_for(file, &keys).await? else { continue };
            let written = file.instant.to_string();
            let is_older = |at: usize| deleted.text(meta::COMMIT_TIME).value(at) < written.as_str();
            suspects.extend(in_range.filter(|&at| is_older(at) && filter.may_hold(keys.hashes[at])));
        }
        let suspects = Arc::new(keys.subset(suspects));
        for rows in reader.find_in(files.clone(), &suspects).await? {
            revived.extend(rows.keys.iter().flatten().map(<[u8]>::to_vec));
        }
    }
    deleted.filter(|row| !revived.contains(deleted.keys.value(row)))
}

/// Projects rows to the wanted schema. `_change` and `_varved_partition` are not among the rows' columns, so they are
/// made here.
fn project(batch: &SortedBatch, schema: &SchemaRef, change: &str) -> Result<RecordBatch> {
    let paths = || batch.text(meta::PARTITION_PATH).iter();
    let places = ColumnIndex::of_names(batch.rows.schema_ref().fields().iter().map(|field| field.name().as_str()));
    let columns = schema.fields().iter().map(|field| match places.find(field.name()) {
        Some(place) => batch.rows.column(place).clone(),
        None if field.name() == CHANGE_COLUMN => constant(change, batch.len()),
        None => Arc::new(paths().map(|path| transforms_in(path?)).collect::<StringArray>()),
    });
    let options = RecordBatchOptions::new().with_row_count(Some(batch.len()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)?)
}
