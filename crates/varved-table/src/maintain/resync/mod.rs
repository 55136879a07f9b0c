//! Reloading a table from a new snapshot, under its own name.
//!
//! 1. [`begin`] records the resync in the table's ledger. From then on the table's own rows and offsets stand still.
//! 2. The topic's next records go to a *staging table* within the table's folder. It starts with no columns, and is
//!    otherwise a table like any other, so it merges, compacts and survives a kill as they do.
//! 3. Once a whole snapshot has come, [`finish`] gives the table the staging table's rows, columns, key and offsets in
//!    one commit, and deletes the staging table.

mod swap;

use std::sync::Arc;

use varved_core::config::Settings;
use varved_core::{Error, Result};

use crate::layout;
use crate::ledger::{Change, LeftTopic, Reload, Resync, Seen, SnapshotKind, SourceState};
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;
use crate::with_retries;
use crate::write::{Writer, latest_snapshot};
pub use swap::{Resynced, finish};

/// An incremental snapshot whose last row is younger than this may still be going on.
const LONGEST_PAUSE_OF_SCAN_MS: i64 = 600_000;

/// How `Table::resync` works. By default a daemon reads the rows from its `[source]`, or without one asks the connector
/// for a blocking snapshot.
#[derive(Debug, Clone)]
pub struct ResyncOptions {
    request: Option<SnapshotKind>,
    prefers_source: bool,
    topic: Option<String>,
}

impl Default for ResyncOptions {
    fn default() -> Self {
        Self { request: Some(SnapshotKind::Blocking), prefers_source: true, topic: None }
    }
}

impl ResyncOptions {
    /// Chooses the snapshot that the daemon asks the connector for. With none, it waits for one that you start.
    pub fn request(self, request: Option<SnapshotKind>) -> Self {
        Self { request, prefers_source: false, ..self }
    }

    /// Has the daemon read the rows from its `[source]`, and ask for no snapshot even if it cannot.
    #[doc(hidden)]
    pub fn from_source_alone() -> Self {
        Self { request: None, prefers_source: true, topic: None }
    }

    /// Makes the table read this topic from now on, as it must after its source table was renamed.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }
}

/// Begins a resync. One that is under way starts again, from the records that it has not read.
pub async fn begin(table: &Table, options: &ResyncOptions) -> Result<()> {
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_begin(&mut writer, options))?;
    delete_old_staging(table).await
}

async fn try_begin(writer: &mut Writer, options: &ResyncOptions) -> Result<()> {
    let state = writer.acquire().await?;
    state.require_no_redirect()?;
    let settings = &state.settings;
    if settings.topic.is_empty() {
        return Err(Error::input("the table reads no topic, so no snapshot can reload it"));
    }
    if options.request == Some(SnapshotKind::Incremental) && state.schema.is_keyless() {
        return Err(Error::input(
            "Debezium takes no incremental snapshot of a table with no key; ask for a blocking one",
        ));
    }
    if !settings.rollup.is_empty() {
        return Err(Error::input("a `rollup` holds the sums of past records, which no snapshot brings back"));
    }
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    let mut read_so_far = reading_table(writer.table()).await?.state().source.clone();
    let mut left_topic = state.source.resync.as_ref().and_then(|under_way| under_way.left_topic.clone());
    if let Some(topic) = options.topic.as_ref().filter(|topic| **topic != settings.topic) {
        let source = SourceState { resync: None, ..state.source.clone() };
        let left = left_topic.get_or_insert_with(|| LeftTopic { name: settings.topic.clone(), source });
        let former_topic = Some(left.name.clone());
        replacement.commit.settings =
            Some(Arc::new(Settings { topic: topic.clone(), former_topic, ..Settings::clone(settings) }));
        replacement.commit.source = SourceState::default();
        read_so_far = SourceState::default();
    }
    let at = replacement.instant();
    let from = staging_start(&state, &read_so_far, at.unix_ms());
    let resync = Resync {
        at,
        from,
        request: options.request,
        prefers_source: options.prefers_source,
        is_requested: false,
        is_declared_whole: false,
        left_topic,
    };
    replacement.commit.source.resync = Some(Arc::new(resync));
    replacement.commit.source.seeks = state.source.seeks + 1;
    writer.replace(replacement).await
}

/// The source state with which a staging table begins: the offsets so far, and nothing that was learnt of old rows.
fn staging_start(state: &TableState, read_so_far: &SourceState, now_ms: i64) -> SourceState {
    let seen = read_so_far.seen();
    let sent = state.schema.lineage.newest.columns.iter().map(|column| column.name.clone());
    // The rest of a snapshot that was under way is still to come, and must not be taken for a whole one.
    let abandoned = seen.reload.clone().unwrap_or_default();
    let is_scan_under_way = seen.scanned_ms.is_some_and(|scanned_ms| now_ms - scanned_ms < LONGEST_PAUSE_OF_SCAN_MS);
    let has_skipped = abandoned.has_skipped || abandoned.rows() > 0 || is_scan_under_way;
    let reload = Reload {
        former_columns: sent.collect(),
        read_before: latest_snapshot(&seen).map(String::from).or(abandoned.read_before),
        has_skipped: has_skipped || read_so_far.offsets.is_empty() || read_so_far.skips_to_ms.is_some(),
        ..Reload::default()
    };
    let seen = Seen {
        source_table: seen.source_table,
        source_name: seen.source_name.clone(),
        is_routed: seen.is_routed,
        large_nulls: seen.large_nulls,
        reload: Some(reload),
        ..Seen::default()
    };
    SourceState {
        // A table that has had a seek may start after records that have expired.
        seeks: 1,
        seen: Some(Arc::new(seen)),
        last_deletes: Default::default(),
        truncate: None,
        schema_position: None,
        resync: None,
        ..read_so_far.clone()
    }
}

/// Starts a resync again if columns have been erased since it began, and so deletes all that it has gathered.
pub(crate) async fn restart(table: &Table) -> Result<()> {
    let state = table.refresh().await?;
    match &state.source.resync {
        Some(resync) if state.erasures.iter().any(|erasure| erasure.at > resync.at) => {
            begin(table, &ResyncOptions { request: resync.request, prefers_source: resync.prefers_source, topic: None })
                .await
        }
        _ => delete_old_staging(table).await,
    }
}

/// Gives up a resync, so that the table goes on from its own offsets. Returns false if there was none.
pub async fn cancel(table: &Table) -> Result<bool> {
    let under_way = table.refresh().await?.source.resync.clone();
    if under_way.as_ref().is_some_and(|resync| resync.left_topic.is_some()) {
        let mut writer = Writer::for_batches(table);
        with_retries!(writer, return_to_left_topic(&mut writer))?;
    }
    amend(table, |_| None).await?;
    delete_old_staging(table).await?;
    Ok(under_way.is_some())
}

async fn return_to_left_topic(writer: &mut Writer) -> Result<()> {
    let state = writer.acquire().await?;
    let Some(left) = state.source.resync.as_ref().and_then(|resync| resync.left_topic.clone()) else { return Ok(()) };
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    let settings = Settings { topic: left.name, former_topic: None, ..Settings::clone(&state.settings) };
    replacement.commit.settings = Some(Arc::new(settings));
    replacement.commit.source = SourceState { seeks: state.source.seeks + 1, ..left.source };
    writer.replace(replacement).await
}

/// Records an operator's word that the whole snapshot is in the topic.
pub async fn declare_whole(table: &Table) -> Result<()> {
    if table.refresh().await?.source.resync.is_none() {
        return Err(Error::input("no resync is under way"));
    }
    amend(table, |resync| Some(Resync { is_declared_whole: true, ..resync.clone() })).await
}

/// Records that the connector has been asked for the snapshot of this resync.
pub async fn note_requested(table: &Table, requested: &Resync) -> Result<()> {
    amend(table, |resync| {
        Some(Resync { is_requested: resync.is_requested || resync.at == requested.at, ..resync.clone() })
    })
    .await
}

/// Changes or ends the resync that is under way.
async fn amend(table: &Table, amend: impl Fn(&Resync) -> Option<Resync>) -> Result<()> {
    let propose = |state: &TableState| {
        let Some(resync) = &state.source.resync else { return Ok(None) };
        let source = SourceState { resync: amend(resync).map(Arc::new), ..state.source.clone() };
        Ok(Some(Change::Seek { at: state.latest.next(table.env().clock.now_ms()), source }))
    };
    table.append(propose).await.map(drop)
}

fn staging_folder(table: &Table, resync: &Resync) -> Result<Storage> {
    Ok(table.storage().child(&layout::staging_table(resync.at))?.with_metrics(table.storage().metrics().clone()))
}

/// The table that takes the topic's records: the staging table if a resync has made one, and otherwise this one.
pub async fn reading_table(table: &Table) -> Result<Table> {
    let Some(resync) = &table.state().source.resync else { return Ok(table.clone()) };
    let staging = Table::find(&staging_folder(table, resync)?, table.env()).await?;
    Ok(staging.filter(|staging| staging.state().source.seen().reload.is_some()).unwrap_or_else(|| table.clone()))
}

/// Opens the staging table for writing, and makes it if need be. `None` if no resync is under way.
pub async fn open_staging(table: &Table) -> Result<Option<Table>> {
    let state = table.state();
    let Some(resync) = &state.source.resync else { return Ok(None) };
    let settings = Settings {
        group: None,
        history: false,
        compact_on: None,
        // The records' own types count from here on.
        conversions: Default::default(),
        ..Settings::clone(&state.settings)
    };
    let staging = Table::open_staging(staging_folder(table, resync)?, table.env(), &settings).await?;
    let mut writer = Writer::for_batches(&staging);
    with_retries!(writer, start_staging(&mut writer, &state, resync)).map(|()| Some(staging))
}

/// Makes the staging table's first commit, which gives it its offsets and the erased keys to keep out.
async fn start_staging(writer: &mut Writer, table: &TableState, resync: &Resync) -> Result<()> {
    let state = writer.acquire().await?;
    if state.source.seen().reload.is_some() {
        return Ok(());
    }
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    replacement.commit.source = resync.from.clone();
    replacement.commit.erasures = table.erasures.clone();
    writer.replace(replacement).await
}

/// Deletes the staging tables of resyncs that have ended.
pub async fn delete_old_staging(table: &Table) -> Result<()> {
    // The listing comes first, so that no staging table is taken for old whose resync begins meanwhile.
    let mut files = table.storage().list(&layout::staging_tables()).await?;
    if files.is_empty() {
        return Ok(());
    }
    let current = table.refresh().await?.source.resync.as_ref().map(|resync| layout::staging_table(resync.at));
    files.retain(|path| current.as_ref().is_none_or(|current| !path.starts_with(current)));
    table.storage().delete_all(files).await?;
    if current.is_none() {
        let folder = table.storage().child(&layout::staging_tables())?;
        for left_by_a_kill in folder.staging_files().await? {
            left_by_a_kill.delete().await?;
        }
        folder.delete_if_empty().await?;
    }
    Ok(())
}
