//! Recognising the records that a rollup has already counted. A table with no key stores its fingerprints here too.
//!
//! Debezium delivers at least once: after a crash it sends its last records again, at new offsets. An upsert can bear
//! that, and a sum cannot. A position alone does not tell, since the rows of a snapshot or a `COPY` share one. So each
//! commit of a rollup stores a fingerprint of every record: its Kafka key, its position and its values.

use std::cmp::Ordering;
use std::sync::Arc;

use foldhash::HashSet;
use varved_core::Result;
use varved_core::changes::Op;
use varved_core::position::{Chronology, Position};
use xxhash_rust::xxh3::xxh3_64;

use super::Replacement;
use super::attempt::Attempt;
use super::batch::{Batch, RowId};
use super::cache;
use super::deduplicate::Deduplicated;
use crate::ledger::{Counted, DataFile};
use crate::storage::Upload;
use crate::table::Table;
use crate::table::state::TableState;
use crate::{index, layout};

/// The sorted fingerprints of one commit.
pub type Fingerprints = Arc<Vec<u64>>;

/// The fingerprints of the commits that reach as far as the earliest of these positions.
pub async fn load<'a>(
    table: &Table,
    state: &TableState,
    chronology: &Chronology,
    positions: impl Iterator<Item = &'a str>,
) -> Result<Vec<Fingerprints>> {
    if state.counted.is_empty() {
        return Ok(Vec::new());
    }

    let Some(earliest) = extreme(chronology, positions, Ordering::Less) else { return Ok(Vec::new()) };
    let mut loaded = Vec::new();
    for Counted { file, furthest } in &state.counted {
        if !chronology.precedes(Some(furthest), Some(earliest)) {
            loaded.push(cache::items_of(table, state, file, read_fingerprints(table, file)).await?);
        }
    }
    Ok(loaded)
}

/// The earliest position for `Ordering::Less`, and the latest for `Ordering::Greater`.
fn extreme<'a>(chronology: &Chronology, positions: impl Iterator<Item = &'a str>, side: Ordering) -> Option<&'a str> {
    let further = |a, b| if chronology.compare(b, a) == Some(side) { b } else { a };
    positions.map(Position::parse).reduce(further).map(|position| position.text)
}

async fn read_fingerprints(table: &Table, file: &DataFile) -> Result<Vec<u64>> {
    let bytes = table.open_file(&file.stored, 0).whole().await?;
    Ok(bytes.as_chunks().0.iter().map(|one| u64::from_le_bytes(*one)).collect())
}

pub struct CountedRecord {
    pub record: RowId,
    pub fingerprint: u64,
}

/// A commit's records, sorted into those that count and those that were sent again.
#[derive(Default)]
pub struct Tally {
    pub new_records: Vec<CountedRecord>,
    pub repeats: HashSet<RowId>,
}

impl Tally {
    pub fn of(batch: &Batch, earlier: &[Fingerprints]) -> Self {
        let mut tally = Self::default();
        let mut in_batch = HashSet::default();
        let mut buffer = Vec::new();
        for id in batch.records() {
            let Some(fingerprint) = fingerprint(batch, id, &mut buffer) else { continue };
            if in_batch.insert(fingerprint) && !earlier.iter().any(|sorted| index::contains(sorted, fingerprint)) {
                tally.new_records.push(CountedRecord { record: id, fingerprint });
            } else {
                tally.repeats.insert(id);
            }
        }
        tally
    }
}

/// `None` if a repeat of the record cannot be told from another, equal record. Such a record always counts.
fn fingerprint(batch: &Batch, id: RowId, buffer: &mut Vec<u8>) -> Option<u64> {
    let event = batch.event(id);
    if !matches!(event.op, Op::Upsert | Op::Delete) {
        return None;
    }
    let position = batch.position(id)?;
    // A time alone does not tell a record that is sent again from an equal one of the same millisecond.
    if Position::parse(position).place.is_empty() {
        return None;
    }
    // A table with no key may hold equal rows, and its snapshot gives them all one position.
    if event.snapshot.is_some() && event.key_fingerprint == 0 {
        return None;
    }
    buffer.clear();
    buffer.push(u8::from(event.op == Op::Delete));
    buffer.extend(event.key_fingerprint.to_le_bytes());
    buffer.extend(position.as_bytes());
    for value in (0..batch.schema.columns.len()).filter_map(|column| batch.value(id, column)) {
        value.write(buffer);
    }
    Some(xxh3_64(buffer))
}

/// Stores the fingerprints of the records that a commit counts, if there are any.
pub async fn store(table: &Table, attempt: &Attempt, deduplicated: &Deduplicated) -> Result<Option<Counted>> {
    let Deduplicated { batch, counted: records, seen, .. } = deduplicated;
    let positions = records.iter().filter_map(|counted| batch.position(counted.record));
    let Some(furthest) = extreme(&seen.chronology(), positions, Ordering::Greater) else { return Ok(None) };
    let fingerprints = records.iter().map(|counted| counted.fingerprint).collect();
    write_file(table, attempt, fingerprints, furthest).await.map(Some)
}

async fn write_file(table: &Table, attempt: &Attempt, mut fingerprints: Vec<u64>, furthest: &str) -> Result<Counted> {
    fingerprints.sort_unstable();
    let mut upload = Upload::new(table.storage().clone(), attempt.track_path(layout::counted(attempt.instant)));
    upload.write(fingerprints.iter().flat_map(|one| one.to_le_bytes()).collect::<Vec<u8>>()).await?;
    let file = DataFile::new(attempt.instant, upload.finish().await?, fingerprints.len() as u64);
    Ok(Counted { file: Arc::new(file), furthest: furthest.into() })
}

impl Replacement {
    /// Takes over the fingerprints of another table, whose rows this commit takes.
    pub(crate) async fn carry_counted(&mut self, other: &Table, state: &TableState) -> Result<()> {
        let positions = state.counted.iter().map(|counted| counted.furthest.as_str());
        let Some(furthest) = extreme(&state.source.seen().chronology(), positions, Ordering::Greater) else {
            return Ok(());
        };
        let mut fingerprints = Vec::new();
        for counted in &state.counted {
            fingerprints.extend(read_fingerprints(other, &counted.file).await?);
        }
        self.commit.counted = Some(write_file(&self.reader.table, &self.attempt, fingerprints, furthest).await?);
        Ok(())
    }
}
