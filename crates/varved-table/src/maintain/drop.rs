//! Deleting a table.
//!
//! A marker says that the folder's files are to go, so a drop that was killed can be finished when nothing opens any more.

use std::sync::Arc;

use varved_core::env::Env;
use varved_core::{Error, Result};

use super::redirect;
use crate::hudi::{paths, properties};
use crate::ledger::{self, Member, Membership, TablePointer};
use crate::storage::Storage;
use crate::table::Table;
use crate::write::history;
use crate::{layout, place};

/// Deletes the table in a folder, with its past, its history table, its ledger and the folders that lead to it. Files that varved did not
/// write stay.
pub async fn drop_table(folder: &Storage, env: &Arc<Env>) -> Result<()> {
    if folder.size(&layout::dropped()).await?.is_some() {
        return delete_files(folder, env).await;
    }
    let table = Table::open_in(folder.clone(), env.clone()).await?;
    let state = table.state();
    state.require_no_redirect()?;
    if table.storage().name() != folder.name() && place::is_former_name(folder).await? {
        return Err(Error::input(format!("the table has been renamed; drop it as {}", table.storage().location())));
    }
    if let Some(of) = &state.settings.history_of
        && let Some(own) = Table::find(&table.storage().parent()?.child(of)?, env).await?
        && own.state().settings.history
    {
        return Err(Error::input(format!(
            "{of} still writes this history; first take `history` out of its config, and reload"
        )));
    }
    if let Some(history) = history::find(&table).await? {
        delete_files(history.storage(), env).await?;
    }
    // One former place may lead through another, so all are judged before any is deleted.
    let mut left = Vec::new();
    for place in &state.former_places {
        let former = table.storage().elsewhere(place)?;
        if redirect::was_left_by(&table, &former).await? {
            left.push(former);
        }
    }
    for former in &left {
        delete_files(former, env).await?;
    }
    delete_files(table.storage(), env).await
}

async fn delete_files(folder: &Storage, env: &Env) -> Result<()> {
    let marker = layout::dropped();
    folder.put(&marker, "").await?;
    folder.delete(properties::PATH).await?;
    // The ledger goes first, so that a writer that is still running commits nothing more.
    let pointer = TablePointer::of(folder).await?;
    let ledger = pointer.ledger_location(folder).await?.open(env, pointer.key())?;
    let is_for_history = pointer.member.as_ref().is_some_and(Membership::is_for_history);
    match pointer.member {
        None => ledger::clear(&*ledger).await?,
        // The group's entries stay for the other tables, whose pruning this one no longer holds up.
        Some(Membership { name, id, .. }) => {
            ledger.raise_gc_boundary(ledger::FENCED).await?;
            ledger.forget_checkpoints(u64::MAX).await?;
            ledger.set_member(&name, &Member { id, pruned: ledger::FENCED }).await?;
            if is_for_history && ledger.members().await?.values().all(|member| member.pruned == ledger::FENCED) {
                ledger::clear(&*ledger).await?;
            }
        }
    }
    let is_own = |path: &String| {
        let is_data = paths::is_data_file(path) || paths::file_name(path).starts_with(paths::PARTITION_MARKER);
        *path != marker && (is_data || path.starts_with(".hoodie/"))
    };
    folder.delete_all(folder.list("").await?.into_iter().filter(is_own).collect()).await?;
    for left_by_a_kill in folder.staging_files().await? {
        left_by_a_kill.delete().await?;
    }
    folder.delete(&marker).await?;
    folder.delete_if_empty().await
}
