//! A table's dead letters: the records that it could not store.
//!
//! They are kept in files of JSON Lines, which are committed together with the rows of the records around them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use varved_core::{DeadLetter, Instant, Result};

use crate::ledger::DataFile;
use crate::ledger::SideFiles;
use crate::storage::Upload;
use crate::table::Table;
use crate::table::state::TableState;
use crate::with_retries;
use crate::write::Writer;

/// How many letters are encoded before they are handed to the upload.
const LETTERS_PER_WRITE: usize = 64;
/// The ledger and the metrics hold a count for each reason, so their number and length have a bound.
const MOST_REASONS: usize = 10;
const LONGEST_REASON_CHARS: usize = 200;
const OTHER_REASONS: &str = "other reasons";

/// How many dead letters have one reason.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ReasonCount {
    /// The reason, without the place in the record that it may name.
    pub reason: String,
    /// How many have it.
    pub count: u64,
}

/// The table's dead letters, oldest first, without those that a replay has dealt with.
pub async fn list(table: &Table) -> Result<impl Stream<Item = Result<DeadLetter>> + Send + use<>> {
    let table = table.clone();
    let files = stream::iter(table.refresh().await?.side.dead_letters.clone()).then(move |file| {
        let table = table.clone();
        async move { read_file(&table, &file).await }
    });
    Ok(files.map_ok(|letters| stream::iter(letters).map(Ok)).try_flatten())
}

/// Stores dead letters in a new file. Returns `None`, and writes nothing, if there are no letters.
pub(crate) async fn write_file(
    table: &Table,
    letters: &[DeadLetter],
    instant: Instant,
    path: String,
) -> Result<Option<Arc<DataFile>>> {
    if letters.is_empty() {
        return Ok(None);
    }
    let mut upload = Upload::new(table.storage().clone(), path);
    for chunk in letters.chunks(LETTERS_PER_WRITE) {
        let lines = chunk.iter().map(DeadLetter::to_line).collect::<Result<Vec<_>>>()?;
        upload.write(lines.concat()).await?;
    }
    let mut counts = BTreeMap::new();
    for letter in letters {
        *counts.entry(kind_of_reason(&letter.reason)).or_default() += 1;
    }
    let reasons = commonest(counts).into_iter().collect();
    Ok(Some(Arc::new(DataFile { reasons, ..DataFile::new(instant, upload.finish().await?, letters.len() as u64) })))
}

/// The dead letters in one file.
pub async fn read_file(table: &Table, file: &DataFile) -> Result<Vec<DeadLetter>> {
    let mut reader = table.open_file(&file.stored, 0);
    let bytes = reader.whole().await?;
    let letters = serde_json::Deserializer::from_slice(&bytes).into_iter();
    letters.map(|letter| letter.map_err(|error| reader.damaged(format!("cannot be read: {error}")))).collect()
}

/// A reason without what differs from record to record.
fn kind_of_reason(reason: &str) -> String {
    let general = reason.rsplit_once(" at byte ").map_or(reason, |(general, _)| general);
    general.chars().take(LONGEST_REASON_CHARS).collect()
}

/// The reasons with the highest counts, highest first.
fn commonest(counts: BTreeMap<String, u64>) -> Vec<(String, u64)> {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.truncate(MOST_REASONS);
    counts
}

/// Counts the table's dead letters by their commonest reasons, from the ledger alone.
pub fn count_by_reason(state: &TableState) -> Vec<ReasonCount> {
    let mut counts: BTreeMap<String, u64> = BTreeMap::new();
    for (reason, count) in state.side.dead_letters.iter().flat_map(|file| &file.reasons) {
        *counts.entry(reason.clone()).or_default() += count;
    }
    let mut counts = commonest(counts);
    let all = state.dead_letter_count();
    let others = all - counts.iter().map(|(_, count)| count).sum::<u64>();
    if others > 0 {
        counts.push((OTHER_REASONS.into(), others));
    }
    counts.into_iter().map(|(reason, count)| ReasonCount { reason, count }).collect()
}

/// Counts the table's dead letters by every reason, commonest first. This reads them.
pub async fn count_all_by_reason(table: &Table) -> Result<Vec<ReasonCount>> {
    let mut counts: BTreeMap<String, u64> = BTreeMap::new();
    let mut letters = std::pin::pin!(list(table).await?);
    while let Some(letter) = letters.try_next().await? {
        *counts.entry(kind_of_reason(&letter.reason)).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts.into_iter().map(|(reason, count)| ReasonCount { reason, count }));
    counts.sort_by_key(|counted| Reverse(counted.count));
    Ok(counts)
}

/// Gives up the dead letters whose reason holds this text, or else all. Returns how many there were.
pub async fn discard(table: &Table, reason: Option<&str>) -> Result<u64> {
    let has_reason = |letter: &DeadLetter| reason.is_some_and(|reason| letter.reason.contains(reason));
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_discard(&mut writer, reason.and(Some(&has_reason))))
}

/// Gives up the dead letters that pass a test. Returns how many there were.
pub async fn discard_where(table: &Table, test: LetterTest<'_>) -> Result<u64> {
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_discard(&mut writer, Some(test)))
}

type LetterTest<'a> = &'a (dyn Fn(&DeadLetter) -> bool + Sync);

/// Without a test, all letters go, and no file is read.
async fn try_discard(writer: &mut Writer, test: Option<LetterTest<'_>>) -> Result<u64> {
    let state = writer.acquire().await?;
    if state.side.dead_letters.is_empty() {
        return Ok(0);
    }
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    let mut staying_files = Vec::new();
    let mut discarded = 0;
    for file in &state.side.dead_letters {
        let mut staying = Vec::new();
        if let Some(is_discarded) = test {
            staying = read_file(writer.table(), file).await?;
            staying.retain(|letter| !is_discarded(letter));
        }
        discarded += file.rows - staying.len() as u64;
        if staying.len() as u64 == file.rows {
            staying_files.push(file.clone());
        } else {
            staying_files.extend(replacement.dead_letters(&staying).await?);
        }
    }
    if discarded > 0 {
        replacement.commit.side_files = Some(SideFiles { dead_letters: staying_files, ..state.side.clone() });
        writer.replace(replacement).await?;
    }
    Ok(discarded)
}
