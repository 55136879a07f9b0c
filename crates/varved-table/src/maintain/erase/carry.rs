//! Keeping named consumers in their places when an erasure ends the history.
//!
//! A pull's upserts are live rows, which stay. Its deletes lie in the files of past commits, which go. So the erasure
//! merges those that a consumer has yet to pull into a file of keys, and adds the keys of the rows that it erases. The
//! file goes as soon as no consumer needs it.

use std::sync::Arc;

use futures::{StreamExt, stream};
use varved_core::changes::NO_PARTITION;
use varved_core::schema::meta;
use varved_core::{Instant, Result};

use super::subject::Subject;
use crate::ledger::{CarriedDeletes, DataFile};
use crate::rows::KeySet;
use crate::rows::{Reader, SortedBatch, SortedStream};
use crate::table::state::TableState;
use crate::write::Replacement;
use crate::{layout, read};

/// Adds the deletes that consumers still need to a commit that ends the history. Returns the names of the consumers that
/// have any to pull.
pub(super) async fn deletes(state: &TableState, subject: &Subject<'_>, into: &mut Replacement) -> Result<Vec<String>> {
    // Consumers have copies of a column that has become private, so they must load the table again.
    if !into.commit.ends_history || matches!(subject, Subject::PrivateColumns { .. }) {
        return Ok(Vec::new());
    }
    let reader = into.reader.only_key();
    let consumers: Vec<(&String, Instant)> = state.awaited_consumers(reader.table.env().clock.now_ms()).collect();
    let Some(since) = consumers.iter().map(|&(_, position)| position).min() else { return Ok(Vec::new()) };

    let mut files = Vec::new();
    let erased_keys = live_keys(&reader, state, subject, into.instant()).await?;
    for keys in [unpulled(&reader, state, since).await?, stream::iter(erased_keys).map(Ok).boxed()] {
        let file = into.own_log(layout::deletes, keys).await?;
        files.extend(file.map(|file| Arc::new(DataFile { range: None, ..DataFile::clone(&file) })));
    }
    let names =
        if files.is_empty() { Vec::new() } else { consumers.into_iter().map(|(name, _)| name.clone()).collect() };
    into.commit.carried = Some(CarriedDeletes { since, until: into.instant(), files });
    Ok(names)
}

/// The keys that commits after an instant have deleted.
async fn unpulled(reader: &Reader, state: &TableState, since: Instant) -> Result<SortedStream> {
    let mut files = Vec::new();
    if state.is_expired(since) {
        files.extend(state.carried_files().cloned());
    }
    let commits = read::commits_after(&reader.table, state, since.max(state.earliest())).await?;
    files.extend(commits.iter().flat_map(|commit| commit.deletes.clone()));
    let since = since.to_string();
    let later = move |keys: SortedBatch| keys.filter(|row| keys.text(meta::COMMIT_TIME).value(row) > since.as_str());
    Ok(reader.merge(files).map(move |keys| later(keys?)).boxed())
}

/// The keys of the live rows that are being erased, as deletes of this instant.
async fn live_keys(
    reader: &Reader,
    state: &TableState,
    subject: &Subject<'_>,
    instant: Instant,
) -> Result<Option<SortedBatch>> {
    let Subject::Rows { keys, .. } = subject else { return Ok(None) };
    let found = reader.find(state, &KeySet::of_record_keys(keys.erased.iter(), &state.schema)?).await?;
    let mut places: Vec<(usize, usize)> = found
        .iter()
        .enumerate()
        .flat_map(|(batch, found)| (0..found.rows.len()).map(move |row| (batch, row)))
        .collect();
    if places.is_empty() {
        return Ok(None);
    }
    places.sort_by_key(|&(batch, row)| found[batch].rows.keys.value(row));
    let rows = reader.gather(&Vec::from_iter(found.iter().map(|found| &found.rows.rows)), &places)?;
    rows.stamped(instant, |_, _| Some((NO_PARTITION, 0)))?.with_constant(meta::POSITION, "@").map(Some)
}
