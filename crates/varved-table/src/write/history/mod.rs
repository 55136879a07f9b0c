//! History tables: `history = true` keeps every version of every row in `<name>_history`.
//!
//! The two tables share a ledger, and every commit to the table brings the history table's commits into its entry. So
//! they agree after any crash, whichever command wrote.
//!
//! A new version ends the one before it, which must be found for that. So the hidden key of a row's latest version does
//! not depend on its number, and a version gets a key of its own only once another follows it:
//!
//! ```text
//! _varved_version_key   id   total   _version   _ended_by
//! 0:7                    7      30          3   null
//! 1:7                    7      10          1   update
//! 2:7                    7      20          2   update
//! ```
//!
//! The latest versions thus lie side by side, and finding them costs no more as the history grows.
//!
//! | Module | Job |
//! |---|---|
//! | `columns` | The history table's columns, and following the table's |
//! | `versions` | Making versions of a commit's changes |
//! | `ends` | Ending versions that no change names, as a truncate does |
//! | `erasure` | Finding the versions of erased rows |

mod columns;
mod ends;
mod erasure;
mod versions;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use varved_core::changes::Op;
use varved_core::config::{Settings, history_name};
use varved_core::{Error, Result};

use super::Writer;
use super::batch::{Batch, OutputRow};
use super::deduplicate::Deduplicated;
use super::stored_rows::as_changes;
use crate::ledger::{Change, Commit, CommitKind, Reason};
use crate::rows::{Reader, next_batches};
use crate::table::state::TableState;
use crate::table::{Table, Transaction};
use crate::with_retries;
pub use erasure::{erase_versions, keys_matching};
use versions::Changes;

/// The start of the key of each row's latest version.
const LATEST: &str = "0:";

/// The record key in the table of the row that a version belongs to.
fn row_key(version_key: &str) -> &str {
    version_key.split_once(':').map_or(version_key, |(_, row_key)| row_key)
}

/// The table's history table, if it has ever had one.
pub async fn find(table: &Table) -> Result<Option<Table>> {
    let Some(member) = table.group_member() else { return Ok(None) };
    let folder = table.storage().parent()?.child(&history_name(&member.name))?;
    let found = Table::find(&folder, table.env()).await?;
    Ok(found.filter(|found| found.state().settings.history_of.as_ref() == Some(&member.name)))
}

/// Opens or makes the table's history table, and gives it the table's settings.
pub(crate) async fn open(table: &Table) -> Result<Table> {
    let member = table.group_member().ok_or_else(|| Error::internal("a table with a history has its own ledger"))?;
    let state = table.state();
    let own = &state.settings;
    let existing = find(table).await?.map(|history| history.state());
    let settings = Settings {
        name: history_name(&member.name),
        history_of: Some(member.name.clone()),
        exclude: existing.map(|history| columns::private_names(&history.schema, &state)).unwrap_or_default(),
        group: own.group.clone(),
        table_type: own.table_type,
        compact_after_commits: own.compact_after_commits,
        compact_after_ms: own.compact_after_ms,
        file_group_bytes: own.file_group_bytes,
        retain_ms: own.retain_ms,
        wait_for_consumers_ms: own.wait_for_consumers_ms,
        ..Settings::default()
    };
    let folder = table.storage().parent()?.child(&settings.name)?;
    Table::open_or_create_in(folder, table.env().clone(), &settings, Some(&member.group)).await
}

/// Gives the history table the rows that the table got while no history was kept.
pub async fn catch_up(table: &Table) -> Result<()> {
    let state = table.state();
    if !state.settings.history {
        return Ok(());
    }
    let history = table.history().await?;
    if !state.settings.is_history_due && (history.state().schema.is_defined() || !state.schema.is_defined()) {
        return Ok(());
    }
    let mut writer = Writer::reserving(table);
    with_retries!(writer, try_catch_up(&mut writer, &history))
}

async fn try_catch_up(table_writer: &mut Writer, history: &Table) -> Result<()> {
    let state = table_writer.acquire().await?;
    let mut writer = Writer::for_batches(history);
    let caught_up = async {
        columns::follow(&mut writer, &state, &state).await?;
        reconcile(&mut writer, &table_writer.table, &state).await
    };
    let caught_up = caught_up.await;
    writer.release().await.and(caught_up)?;
    let note_done = |head: &TableState| {
        head.admits(&state)?;
        Ok(Some(Change::Configure(Arc::new(Settings { is_history_due: false, ..Settings::clone(&head.settings) }))))
    };
    table_writer.table.append(note_done).await.map(drop)
}

impl Writer {
    /// Commits the pending instant, and in the same entry what it means for the history table. `records` are the
    /// commit's, if it has any.
    ///
    /// The future is boxed, since the history table's own commits pass through the caller again.
    pub(super) fn commit_with_history<'a>(
        &'a self,
        state: &'a TableState,
        commit: Commit,
        records: Option<&'a Arc<Deduplicated>>,
    ) -> BoxFuture<'a, Result<()>> {
        self.commit_both(state, commit, records).boxed()
    }

    async fn commit_both(&self, state: &TableState, commit: Commit, records: Option<&Arc<Deduplicated>>) -> Result<()> {
        if self.table.is_staged() {
            return self.stage_with_history(&self.table, state, commit, records).await;
        }
        let mut transaction = Transaction::default();
        let committed = async {
            let staged = transaction.join_as_of(&self.table, state).await?;
            self.stage_with_history(&staged, state, commit, records).await?;
            transaction.commit().await.map(drop)
        };
        let committed = committed.await;
        if committed.is_err()
            && let Err(error) = transaction.abort().await
        {
            tracing::debug!("a later writer must clear up: {error}");
        }
        committed
    }

    async fn stage_with_history(
        &self,
        staged: &Table,
        state: &TableState,
        commit: Commit,
        records: Option<&Arc<Deduplicated>>,
    ) -> Result<()> {
        let attempt = self.pending_attempt()?;
        let mut after = state.clone();
        after.apply_change(&Change::Commit(Arc::new(Commit { instant: attempt.instant, ..commit.clone() })))?;
        let mut writer = Self::for_batches(&staged.history().await?);
        let after = Arc::new(after);
        let written = write_history(&mut writer, staged, state, &after, &commit, records).boxed().await;
        writer.release().await.and(written)?;
        attempt.commit(staged, state, commit).await
    }
}

/// Brings the history table from the table's state `before` a commit to that `after` it.
async fn write_history(
    writer: &mut Writer,
    table: &Table,
    before: &TableState,
    after: &Arc<TableState>,
    commit: &Commit,
    records: Option<&Arc<Deduplicated>>,
) -> Result<()> {
    if !after.schema.is_defined() {
        return Ok(());
    }
    columns::follow(writer, before, after).boxed().await?;
    if let Some(records) = records {
        return versions::write(writer, after, Changes::Records(records.clone())).boxed().await;
    }
    match (&commit.kind, &after.source.truncate) {
        // An erasure is no change of the source. It takes the versions away afterwards.
        _ if !commit.erasures.is_empty() => Ok(()),
        (CommitKind::Replace { reason: Reason::Truncate, .. }, Some(truncate)) => {
            ends::truncate(writer, after, truncate).boxed().await
        }
        (CommitKind::Replace { .. }, _) if may_change_rows(before, after, commit) => {
            reconcile(writer, table, after).boxed().await
        }
        _ => Ok(()),
    }
}

fn may_change_rows(before: &TableState, after: &TableState, commit: &Commit) -> bool {
    commit.upserts > 0
        || !commit.deletes.is_empty()
        || commit.ends_history
        || before.schema.columns != after.schema.columns
        || before.settings.conversions != after.settings.conversions
        || (before.schema != after.schema && !commit.files.is_empty())
}

/// Makes the current versions equal to the rows of a state, where a commit does not say which rows it changed.
async fn reconcile(writer: &mut Writer, table: &Table, state: &Arc<TableState>) -> Result<()> {
    let reader = Reader::new(table, &state.schema)?;
    ends::absent_rows(writer, &reader, state).await?;
    for slice in state.slices.values() {
        let mut rows = reader.live(slice);
        while let Some(batches) = next_batches(&mut rows, table.env().memory.batch_bytes() / 4).await? {
            let parts = batches.into_iter().map(|rows| as_changes(state.schema.clone(), rows, Op::Upsert));
            let batch = Batch::new(state.schema.clone(), parts.collect::<Result<_>>()?);
            let rows = batch.records().map(OutputRow::from).collect();
            versions::write(writer, state, Changes::StoredRows(Arc::new((batch, rows)))).await?;
        }
    }
    Ok(())
}
