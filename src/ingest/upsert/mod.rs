//! Batch writes from files, beside the stream.
//!
//! The files are read up to three times: to learn their columns and spellings, to check every row, and to write. So a
//! fault in the last line leaves the table untouched, and memory holds only one commit's rows.

mod options;
mod plan;
mod survey;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::config::Settings;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::schema::Schema;
use crate::source::sheet::RowFile;
use crate::storage::Storage;
use crate::table::write::{Writer, check_settings};
use crate::table::{Changes, Table};
pub use options::{UpsertOptions, UpsertProgress};
use plan::Plan;
pub use plan::check as check_rows;
use survey::Survey;

struct Load {
    plan: Plan,
    files: Vec<(RowFile, Survey)>,
    commit_bytes: usize,
    rows: u64,
    /// All the rows, if one commit holds them.
    only_commit: Option<Vec<Changes>>,
}

/// Returns how many rows the files held.
pub async fn upsert(storage: Storage, env: Arc<Env>, paths: Vec<PathBuf>, options: UpsertOptions) -> Result<u64> {
    let table = match Table::find(&storage, &env).await? {
        None if options.key.is_empty() => {
            Some(Table::open_in(storage.clone(), env.clone()).await.map_err(|error| match error.kind() {
                crate::ErrorKind::Input => Error::input(format!("{error}, or make it with --key")),
                _ => error,
            })?)
        }
        found => found,
    };
    upsert_to(table, storage, env, paths, options).await
}

/// The same with the table open, if there is one.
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
    let mut load =
        spawn_blocking(move || Load::check(plan, &paths, is_new, commit_bytes)).await.map_err(Error::internal)??;
    if load.rows == 0 {
        return Ok(0);
    }
    let table = match table {
        Some(table) => table,
        None => Table::open_or_create(storage, env, &load.plan.settings).await?,
    };

    let (rows, options) = (load.rows, load.plan.options.clone());
    let (sender, mut commits) = mpsc::channel(1);
    let reading = spawn_blocking(move || {
        let send = |parts| sender.blocking_send(parts).map_err(|_| Error::internal("the writer has ended"));
        match load.only_commit.take() {
            Some(parts) => send(parts),
            None => load.each_commit(send),
        }
    });
    let (mut writer, mut written) = (Writer::for_batches(&table), 0);
    while let Some(parts) = commits.recv().await {
        commit(&mut writer, &parts).await.map_err(|error| match written {
            0 => error,
            _ => error.within(format!("after {written} of {rows} rows were written")),
        })?;
        written += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        options.report(UpsertProgress::Written { rows: written, of: rows });
    }
    reading.await.map_err(Error::internal)?.map(|()| written)
}

async fn commit(writer: &mut Writer, parts: &[Changes]) -> Result<()> {
    loop {
        let result = writer.load(parts).await;
        if let Some(result) = writer.conclude(result).await {
            return result;
        }
    }
}

impl Load {
    fn check(mut plan: Plan, paths: &[PathBuf], is_new: bool, commit_bytes: usize) -> Result<Self> {
        let (mut files, mut seen) = (Vec::new(), 0);
        for path in paths {
            let file = RowFile::open(path)?;
            let on_rows = |rows| {
                seen += rows as u64;
                plan.options.report(UpsertProgress::Read { rows: seen });
            };
            let survey = file.read(&plan.schema.key).and_then(|reading| Survey::of(reading, &plan.schema, on_rows));
            let survey = survey.map_err(|error| error.within(&file.name))?;
            files.push((file, survey));
        }
        plan.grow(&files.iter().map(|(file, survey)| (file.name.as_str(), survey)).collect::<Vec<_>>(), is_new)?;
        if is_new && files.iter().any(|(_, survey)| !survey.columns.is_empty()) {
            plan.settings = Arc::new(spelled_as_in(&plan.settings, &plan.schema)?);
        }
        let mut load = Self { plan, files, commit_bytes, rows: 0, only_commit: None };
        let (mut rows, mut only_commit) = (0, None);
        load.each_commit(|parts| {
            let is_first = rows == 0;
            rows += parts.iter().map(|part| part.len() as u64).sum::<u64>();
            load.plan.options.report(UpsertProgress::Checked { rows });
            only_commit = is_first.then_some(parts);
            Ok(())
        })?;
        (load.rows, load.only_commit) = (rows, only_commit);
        Ok(load)
    }

    fn each_commit(&self, mut take: impl FnMut(Vec<Changes>) -> Result<()>) -> Result<()> {
        let (mut parts, mut bytes) = (Vec::new(), 0);
        for (file, survey) in &self.files {
            let reading = file.read(&self.plan.schema.key).map_err(|error| error.within(&file.name))?;
            for sheet in reading.sheets {
                let changes = sheet.and_then(|sheet| self.plan.changes(&sheet, survey, reading.unit));
                let changes = changes.map_err(|error| error.within(&file.name))?;
                if bytes >= self.commit_bytes {
                    bytes = 0;
                    take(std::mem::take(&mut parts))?;
                }
                bytes += changes.bytes();
                parts.push(changes);
            }
        }
        if parts.is_empty() { Ok(()) } else { take(parts) }
    }
}

/// A new table's settings, checked against its columns.
fn spelled_as_in(settings: &Settings, schema: &Schema) -> Result<Settings> {
    let mut fields = settings.partition_fields();
    for field in &mut fields {
        field.column = schema.find(&field.column)?.name.clone();
    }
    let ordering_field =
        settings.ordering_field.as_ref().map(|name| schema.find(name).map(|column| column.name.clone())).transpose()?;
    let settings =
        Settings { partition_by: fields.iter().map(ToString::to_string).collect(), ordering_field, ..settings.clone() };
    settings.check(None)?;
    check_settings(&settings, &Schema::default(), schema, &settings.exclude).map(|()| settings)
}
