//! A table's dead letters: the records that it could not store.
//!
//! They are kept in files of JSON Lines, which are committed together with the rows of the records around them.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use varved_core::{DeadLetter, Instant, Result};

use crate::ledger::DataFile;
use crate::storage::Upload;
use crate::table::Table;

/// How many letters are encoded before they are handed to the upload.
const LETTERS_PER_WRITE: usize = 64;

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
    Ok(Some(Arc::new(DataFile::new(instant, upload.finish().await?, letters.len() as u64))))
}

/// The dead letters in one file.
pub async fn read_file(table: &Table, file: &DataFile) -> Result<Vec<DeadLetter>> {
    let mut reader = table.open_file(&file.stored, 0);
    let bytes = reader.whole().await?;
    let letters = serde_json::Deserializer::from_slice(&bytes).into_iter();
    letters.map(|letter| letter.map_err(|error| reader.damaged(format!("cannot be read: {error}")))).collect()
}
