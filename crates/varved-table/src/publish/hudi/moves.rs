//! What a redirect does to Hudi's files: which instants go with the table, and how other clients are kept out of a
//! folder that it has left.

use std::collections::BTreeSet;

use varved_core::{Instant, Result};

use super::files;
use crate::hudi::foreign::version_6;
use crate::hudi::properties;
use crate::hudi::timeline::{Action, TimelineFile};
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;

/// Chooses the timeline files that a copy of a table needs: those of decided instants, and the pending plans.
///
/// `decided` holds the instants that the ledger has completed since the history's start.
pub(crate) fn timeline_to_copy<'a>(
    listed: &'a [String],
    state: &TableState,
    decided: &BTreeSet<Instant>,
) -> BTreeSet<&'a String> {
    let timeline = || listed.iter().filter_map(|path| Some((path, TimelineFile::parse(path)?)));
    let mut completed = BTreeSet::new();
    for (_, file) in timeline() {
        let is_decided = decided.contains(&file.instant) || file.instant <= state.retention.start.set_at;
        if file.completed.is_some() && is_decided {
            completed.insert(file.instant);
        }
    }
    let mut chosen = BTreeSet::new();
    for (path, file) in timeline() {
        let is_wanted = if state.plans.contains_key(&file.instant) {
            *path == Action::Compaction.requested(file.instant)
        } else {
            completed.contains(&file.instant)
        };
        if is_wanted {
            chosen.insert(path);
        }
    }
    chosen
}

/// Whether stock readers would take a folder for a table.
pub(crate) async fn has_properties(folder: &Storage) -> Result<bool> {
    Ok(folder.size(properties::PATH).await?.is_some())
}

/// Whether the text of `hoodie.properties` keeps other clients out, because the table has left.
pub(super) fn is_blocked(text: &[u8]) -> bool {
    text.starts_with(properties::MOVED.as_bytes())
}

/// Keeps other clients out of a folder that the table has left, and tells them where it is.
pub(crate) async fn block(folder: &Storage, state: &TableState, destination: &str) -> Result<()> {
    folder.put(properties::PATH, properties::moved(&state.settings, &state.schema.key, destination, false)).await
}

/// Restores the properties in a folder that the table has come back to, where the put that blocked other clients may
/// have landed late.
pub(crate) async fn unblock(table: &Table) -> Result<()> {
    if table.state().former_places.is_empty() {
        return Ok(());
    }
    let text = table.storage().get(properties::PATH).await?;
    let state = table.refresh().await?;
    if text.is_some_and(|text| is_blocked(&text)) && state.redirect.is_none() {
        table.storage().put(properties::PATH, files::properties_text(&state)).await?;
    }
    Ok(())
}

/// Makes readers of a table that is being adopted list its folders, since its metadata table will not be kept up.
pub(crate) async fn switch_off_metadata_table(storage: &Storage, properties: properties::Properties) -> Result<()> {
    storage.put(properties::PATH, properties.without_metadata_table().encode()).await?;
    storage.delete_folder(".hoodie/.index_defs").await
}

/// Deletes the timeline that an adopted table had. A reader that ignores the table version would find old rows by it.
pub(super) async fn delete_timeline_of_version_6(storage: &Storage) -> Result<()> {
    let mut listed = storage.list(version_6::FOLDER).await?;
    listed.retain(|path| version_6::timeline_file(path).is_some());
    storage.delete_all(listed).await?;
    storage.delete_folder(version_6::ARCHIVE).await
}
