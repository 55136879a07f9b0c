//! Restoring a table, as one commit forward: pulls see the difference, and the history stays.
//!
//! File groups that are as they were then stay. The others are replaced by the rows of that day.

use std::sync::Arc;

use arrow::array::Array;
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::side_files::Carrier;
use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::ledger::{Cursor, SideFiles};
use crate::schema::meta;
use crate::table::rows::{KeySet, Keyed, KeyedStream, Reader, next_hand};
use crate::table::state::{Slice, State};
use crate::table::write::Writer;
use crate::table::{RESTORED, Table};

/// What a restore did.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// Its commit.
    pub instant: Instant,
    /// The commit whose rows the table has again.
    pub to: Instant,
    /// The rows that it brought back.
    pub upserts: u64,
    /// The rows that it removed.
    pub deletes: u64,
}

pub async fn restore(table: &Table, point: &str, rewind: bool) -> Result<Restored> {
    let mut writer = Writer::for_batches(table);
    loop {
        let result = try_restore(&mut writer, point, rewind).await;
        if let Some(result) = writer.conclude(result).await {
            return result;
        }
    }
}

async fn try_restore(writer: &mut Writer, point: &str, rewind: bool) -> Result<Restored> {
    let (table, head) = (writer.table().clone(), writer.settle().await?);
    let then = table.state_at(point).await?;
    if !then.schema.is_defined() {
        return Err(Error::input(format!("the table had no commit yet at {point}")));
    }
    let mut replacement = writer.begin_replacement(&head, &head.schema).await?;
    let (reader, instant) = (replacement.reader.clone(), replacement.instant());
    let erased: Vec<_> = head.erasures.iter().filter(|erasure| erasure.at > then.last_commit).cloned().collect();
    let carrier = Carrier::new(&table, &then, &head.settings, &reader, &erased)?;
    let (old, new) = (Arc::new(apart_from(&then, &head)), Arc::new(apart_from(&head, &then)));

    let (mut shuffle, upserts) = (replacement.by_partition(), Arc::new(std::sync::atomic::AtomicU64::new(0)));
    for slice in old.slices.values() {
        let (upserts, rows) = (upserts.clone(), carrier.carry(carrier.from.live(slice)));
        let restore = move |batch: Keyed, now: &Live| {
            let (batch, differs) = with_unchanged_as_they_are(batch, now)?;
            upserts.fetch_add(
                differs.iter().filter(|&&differs| differs).count() as u64,
                std::sync::atomic::Ordering::Relaxed,
            );
            batch.stamped(instant, |row, (partition, offset)| {
                differs[row].then_some((if rewind { partition } else { RESTORED }, offset))
            })
        };
        shuffle.add(beside(rows, &reader, &new, restore)).await?;
    }
    replacement.add_shuffled(shuffle).await?;
    for slice in new.slices.values() {
        let erased = erased.clone();
        let added_since = move |batch: Keyed, then: &Live| {
            let is_erased = |row| erased.iter().any(|erasure| erasure.holds(batch.text(meta::RECORD_KEY).value(row)));
            batch.filter(|row| !then.contains_key(batch.keys.value(row)) || is_erased(row))
        };
        replacement
            .add_deletes(beside(reader.live(slice), &carrier.from, &old, added_since), (RESTORED, 0), None)
            .await?;
        replacement.remove(slice);
    }

    if rewind {
        let dead_letters =
            head.side.dead_letters.iter().filter(|file| file.instant <= then.last_commit).cloned().collect();
        replacement.commit.side_files =
            Some(SideFiles { dead_letters, ..carrier.side_files(&then.side, &mut replacement).await? });
        let schema_position = head.cursor.schema_position.clone();
        replacement.commit.cursor = Cursor { seeks: head.cursor.seeks + 1, schema_position, ..then.cursor.clone() };
    }
    replacement.commit.cursor.derived = None;
    let upserts = upserts.load(std::sync::atomic::Ordering::Relaxed);
    replacement.commit.upserts = upserts;
    let deletes = replacement.commit.deletes.iter().map(|file| file.rows).sum();
    writer.replace(replacement).await?;
    Ok(Restored { instant, to: then.last_commit, upserts, deletes })
}

/// A state with only the slices that the other does not have.
fn apart_from(state: &State, other: &State) -> State {
    let paths = |slice: &Slice| slice.files().map(|file| file.path().to_string()).collect::<Vec<_>>();
    let mut state = state.clone();
    state.slices.retain(|group, slice| other.slices.get(group).is_none_or(|same| paths(same) != paths(slice)));
    state
}

/// Rows by their sort keys.
type Live<'a> = HashMap<&'a [u8], (&'a Keyed, usize)>;

/// Maps each batch, given the rows that another state has for its keys.
fn beside(
    rows: KeyedStream,
    reader: &Reader,
    other: &Arc<State>,
    map: impl Fn(Keyed, &Live) -> Result<Keyed> + Clone + Send + 'static,
) -> KeyedStream {
    let (reader, other) = (reader.clone(), other.clone());
    let step = move |mut rows: KeyedStream| {
        let (reader, other, map) = (reader.clone(), other.clone(), map.clone());
        async move {
            let env = reader.table.env();
            let Some(hand) = next_hand(&mut rows, env.memory.batch_bytes() / 2).await? else { return Ok(None) };
            let found = reader.find(&other, &Arc::new(KeySet::of(&hand))).await?;
            let mapped = env.cpu.run(move || {
                let rows = found.iter().flat_map(|found| (0..found.rows.len()).map(|row| (&found.rows, row)));
                let live: Live = rows.map(|(batch, row)| (batch.keys.value(row), (batch, row))).collect();
                Ok(hand.into_iter().map(|batch| map(batch, &live)).collect::<Vec<_>>())
            });
            Ok::<_, Error>(Some((stream::iter(mapped.await?), rows)))
        }
    };
    stream::try_unfold(rows, step).try_flatten().boxed()
}

/// A row that the table still has with the same values keeps its present commit time. Says which rows differ.
fn with_unchanged_as_they_are(batch: Keyed, now: &Live) -> Result<(Keyed, Vec<bool>)> {
    let same = |row: usize| {
        let &(present, at) = now.get(batch.keys.value(row))?;
        let is_equal = |column: usize| {
            batch.rows.column(column).slice(row, 1).to_data() == present.rows.column(column).slice(at, 1).to_data()
        };
        let is_untouched = batch.text(meta::SEQNO).value(row) == present.text(meta::SEQNO).value(at);
        (is_untouched || (meta::COUNT..batch.rows.num_columns()).all(is_equal)).then_some((present, at))
    };
    let sources: Vec<Option<(&Keyed, usize)>> = (0..batch.len()).map(same).collect();
    let mut merged = batch.clone();
    for column in [meta::COMMIT_TIME, meta::SEQNO, meta::POSITION] {
        let texts = sources.iter().enumerate().map(|(row, source)| {
            let (from, at) = source.unwrap_or((&batch, row));
            from.text(column).is_valid(at).then(|| from.text(column).value(at))
        });
        merged = merged.with_column(column, Arc::new(texts.collect::<arrow::array::StringArray>()))?;
    }
    Ok((merged, sources.iter().map(Option::is_none).collect()))
}
