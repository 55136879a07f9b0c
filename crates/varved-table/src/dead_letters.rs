//! A table's files of dead letters. They commit with the rows around them, as JSON Lines.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use varved_core::{DeadLetter, Instant, Result};

use crate::ledger::DataFile;
use crate::storage::Upload;
use crate::table::Table;

/// The dead letters that no replay has settled, oldest first.
pub async fn list(table: &Table) -> Result<impl Stream<Item = Result<DeadLetter>> + Send + use<>> {
    let table = table.clone();
    let files = stream::iter(table.refresh().await?.side.dead_letters.clone()).then(move |file| {
        let table = table.clone();
        async move { read_file(&table, &file).await }
    });
    Ok(files.map_ok(|letters| stream::iter(letters).map(Ok)).try_flatten())
}

/// Stores letters in a file, if there are any.
pub async fn write_file(
    table: &Table,
    letters: &[DeadLetter],
    instant: Instant,
    path: String,
) -> Result<Option<Arc<DataFile>>> {
    if letters.is_empty() {
        return Ok(None);
    }
    let mut upload = Upload::new(table.storage().clone(), path);
    for some in letters.chunks(64) {
        upload.write(some.iter().map(DeadLetter::to_line).collect::<Result<Vec<_>>>()?.concat()).await?;
    }
    Ok(Some(Arc::new(DataFile::new(instant, upload.finish().await?, letters.len() as u64))))
}

pub async fn read_file(table: &Table, file: &DataFile) -> Result<Vec<DeadLetter>> {
    let mut reader = table.open_file(&file.stored, 0);
    let bytes = reader.whole().await?;
    let letters = serde_json::Deserializer::from_slice(&bytes).into_iter();
    letters.map(|letter| letter.map_err(|error| reader.damaged(format!("cannot be read: {error}")))).collect()
}
