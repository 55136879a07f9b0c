//! Batch writes: loads files into a table, which a daemon may be writing too.
//!
//! The files are read up to three times: to learn their columns and spellings, to check every row, and to write. So a
//! fault in the last line leaves the table untouched, and memory holds only one commit's rows. Files that need
//! several commits make them in one transaction, so readers see all their rows or none.

mod names;
mod options;
mod plan;
mod profile;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use varved_core::changes::ChangeBatch;
use varved_core::config::Settings;
use varved_core::env::Env;
use varved_core::schema::Schema;
use varved_core::{Error, ErrorKind, Result};
use varved_table::storage::Storage;
use varved_table::table::Table;
use varved_table::write::{self, Writer, check_settings};

use crate::sheet::{CELL_BYTES, RowFile, SHEET_BYTES};
use names::Names;
pub use options::{UpsertOptions, UpsertProgress};
pub use plan::check as check_rows;
use plan::{Plan, lacking_added_columns};
use profile::{FileProfile, ProfiledFile};

/// How often a load of several commits starts over, after another writer has voided its transaction.
const TRANSACTION_TRIES: u32 = 3;

/// Files whose rows have all been checked, and which are ready to be written.
struct Load {
    plan: Plan,
    files: Vec<ProfiledFile>,
    commit_bytes: usize,
    /// The memory that reading one stored row takes, for a row that lacks columns.
    lookup_bytes: usize,
    rows: u64,
    /// A table without columns takes them, with their types, from this row when a transaction begins.
    first_row: Vec<ChangeBatch>,
    /// All the rows, if one commit holds them.
    only_commit: Option<Vec<ChangeBatch>>,
}

/// Writes the files' rows to the table in `storage`, which is made if there is none and the options give a key.
/// Returns how many rows the files held.
pub async fn upsert(storage: Storage, env: Arc<Env>, paths: Vec<PathBuf>, options: UpsertOptions) -> Result<u64> {
    let mut table = Table::find(&storage, &env).await?;
    if table.is_none() && options.key.is_empty() {
        // Opening gives the error that says why there is no table.
        let opened = Table::open_in(storage.clone(), env.clone()).await.map_err(|error| match error.kind() {
            ErrorKind::Input => Error::input(format!("{error}, or make it with --key")),
            _ => error,
        })?;
        table = Some(opened);
    }
    upsert_to(table, storage, env, paths, options).await
}

/// Does the work of [`upsert`], for a caller that has already looked for the table.
pub async fn upsert_to(
    table: Option<Table>,
    storage: Storage,
    env: Arc<Env>,
    paths: Vec<PathBuf>,
    options: UpsertOptions,
) -> Result<u64> {
    let stored = table.as_ref().map(Table::state);
    let (settings, schema) = options.applied_to(stored.as_deref(), storage.location())?;
    let hash_key = settings.hash_key(options.hash_key(&settings))?;
    let is_new = stored.as_ref().is_none_or(|state| !state.schema.is_defined());
    let plan = Plan { options, settings: Arc::new(settings), schema: Arc::new(schema), hash_key };
    let commit_bytes = env.memory.batch_bytes();
    let lookup_bytes = table.as_ref().map_or(0, |table| write::lookup_bytes(table, commit_bytes));
    let check = move || Load::check(plan, &paths, is_new, commit_bytes, lookup_bytes);
    let mut load = spawn_blocking(check).await.map_err(Error::internal)??;
    if load.rows == 0 {
        return Ok(0);
    }
    let table = match table {
        Some(table) => table,
        None => Table::open_or_create(storage, env, &load.plan.settings).await?,
    };

    let rows = load.rows;
    let options = load.plan.options.clone();
    match load.only_commit.take() {
        Some(parts) => commit(&mut Writer::for_batches(&table), &parts).await?,
        None if table.is_staged() => write_commits(Arc::new(load), &mut Writer::for_batches(&table)).await?,
        None => write_in_transaction(Arc::new(load), &table).await?,
    }
    options.report(UpsertProgress::Written { rows, of: rows });
    Ok(rows)
}

async fn write_in_transaction(load: Arc<Load>, table: &Table) -> Result<()> {
    let mut tries = 1;
    loop {
        let mut transaction = Writer::for_batches(table).begin_transaction(&load.first_row).await?;
        let written = write_commits(load.clone(), &mut transaction.writer).await;
        match transaction.finish(written).await {
            Err(error) if error.kind() == ErrorKind::Conflict && tries < TRANSACTION_TRIES && !table.has_moved() => {
                tries += 1;
            }
            finished => return finished,
        }
    }
}

/// Writes the load in several commits, and reads each commit's rows while the one before is written.
async fn write_commits(load: Arc<Load>, writer: &mut Writer) -> Result<()> {
    let (sender, mut commits) = mpsc::channel(1);
    let send = move |parts| sender.blocking_send(parts).map_err(|_| Error::internal("the writer has ended"));
    let reader = load.clone();
    let reading = spawn_blocking(move || reader.each_commit(send));
    let mut written = 0;
    while let Some(parts) = commits.recv().await {
        commit(writer, &parts).await?;
        written += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        if written < load.rows {
            load.plan.options.report(UpsertProgress::Written { rows: written, of: load.rows });
        }
    }
    reading.await.map_err(Error::internal)?
}

async fn commit(writer: &mut Writer, parts: &[ChangeBatch]) -> Result<()> {
    loop {
        let load = async {
            let state = writer.acquire().await?;
            let parts: Vec<ChangeBatch> =
                parts.iter().map(|part| lacking_added_columns(part.clone(), &state.schema)).collect();
            writer.load(&parts).await
        };
        let result = load.await;
        if let Some(result) = writer.finish_or_retry(result).await {
            return result;
        }
    }
}

impl Load {
    /// Makes the first two passes over the files. `is_new` says that the table has no columns yet.
    fn check(
        mut plan: Plan,
        paths: &[PathBuf],
        is_new: bool,
        commit_bytes: usize,
        lookup_bytes: usize,
    ) -> Result<Self> {
        let mut files = Vec::new();
        let mut seen = 0;
        let known = Names::of(&plan.schema);
        for path in paths {
            let file = RowFile::open(path)?;
            let on_rows = |rows| {
                seen += rows as u64;
                plan.options.report(UpsertProgress::Read { rows: seen });
            };
            let pass = file.read(&plan.schema.key, plan.options.totals, usize::MAX);
            let profile = pass.and_then(|pass| FileProfile::of(pass, &known, on_rows));
            let profile = profile.map_err(|error| error.within(&file.name))?;
            for line in &profile.lines_of_totals {
                tracing::info!("{}: line {line} is left out, as a row of totals", file.name);
            }
            files.push(ProfiledFile { file, profile });
        }
        plan.add_new_columns(&files, is_new)?;
        if is_new && files.iter().any(|file| !file.profile.columns.is_empty()) {
            plan.settings = Arc::new(spelled_as_in(&plan.settings, &plan.schema)?);
        }
        let mut load =
            Self { plan, files, commit_bytes, lookup_bytes, rows: 0, first_row: Vec::new(), only_commit: None };
        let mut rows = 0;
        let mut only_commit = None;
        let mut first_row = Vec::new();
        load.each_commit(|parts| {
            let is_first = rows == 0;
            if is_first {
                first_row.push(parts[0].slice(0, 1));
            }
            rows += parts.iter().map(|part| part.len() as u64).sum::<u64>();
            load.plan.options.report(UpsertProgress::Checked { rows });
            only_commit = if is_first { Some(parts) } else { None };
            Ok(())
        })?;
        load.rows = rows;
        load.only_commit = only_commit;
        load.first_row = first_row;
        Ok(load)
    }

    /// Reads the files, and calls `take` with the rows of each commit.
    fn each_commit(&self, mut take: impl FnMut(Vec<ChangeBatch>) -> Result<()>) -> Result<()> {
        let mut parts = Vec::new();
        let mut bytes = 0;
        // A row takes a cell in each of the table's columns, however few the file has.
        let row_bytes = self.plan.schema.columns.len() * CELL_BYTES;
        let sheet_rows = (SHEET_BYTES / row_bytes.max(1)).min(self.commit_bytes / self.lookup_bytes.max(1));
        for ProfiledFile { file, profile } in &self.files {
            let pass = file.read(&self.plan.schema.key, self.plan.options.totals, sheet_rows);
            let pass = pass.map_err(|error| error.within(&file.name))?;
            for sheet in pass.sheets {
                let changes = sheet.and_then(|sheet| self.plan.changes(&sheet, profile, pass.row_noun));
                let changes = changes.map_err(|error| error.within(&file.name))?;
                if changes.is_empty() {
                    continue;
                }
                if bytes >= self.commit_bytes {
                    bytes = 0;
                    take(std::mem::take(&mut parts))?;
                }
                // A row that lacks columns also needs memory for the stored values that it keeps.
                let notes = changes.events.iter().flat_map(|event| &event.note);
                let kept_bytes: usize = notes.map(|note| self.lookup_bytes + note.unavailable.len() * CELL_BYTES).sum();
                bytes += changes.bytes() + kept_bytes;
                parts.push(changes);
            }
        }
        if parts.is_empty() { Ok(()) } else { take(parts) }
    }
}

/// Checks a new table's settings against its columns, and spells the names in them as the columns do.
fn spelled_as_in(settings: &Settings, schema: &Schema) -> Result<Settings> {
    let mut fields = settings.partition_fields();
    for field in &mut fields {
        field.column = schema.find(&field.column)?.name.clone();
    }
    let spell = |name: &String| Ok(schema.find(name)?.name.clone());
    let ordering_fields = settings.ordering_fields.iter().map(spell).collect::<Result<_>>()?;
    let settings = Settings {
        partition_by: fields.iter().map(ToString::to_string).collect(),
        ordering_fields,
        ..settings.clone()
    };
    settings.check(None)?;
    check_settings(&settings, &Schema::default(), schema, &settings.exclude)?;
    Ok(settings)
}
