//! Replacing every file group, for a hand-back or a schema that old files cannot be read as.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::schema::retype::holds;
use varved_core::schema::{Kind, Schema};
use varved_core::{Instant, Result};

use super::Replacement;
use crate::evolution::{RowMigration, questions};
use crate::layout;
use crate::ledger::{DataFile, OffsetRange, SideFiles};
use crate::rows::{Reader, Shuffle, SortedBatch, SortedStream, next_batches};
use crate::table::state::{Slice, TableState};

const READAHEAD_BYTES: usize = 1 << 20;

/// What a new schema does to the stored keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyGrowth {
    /// The key's columns stay, in types that hold all their values, so distinct keys stay distinct.
    Widened,
    Other,
}

impl KeyGrowth {
    fn between(old: &Schema, new: &Schema) -> Self {
        let widens = old.key == new.key && old.key_kinds().zip(new.key_kinds()).all(|(old, new)| holds(new, old));
        if widens { Self::Widened } else { Self::Other }
    }
}

impl Replacement {
    /// Writes all rows anew, in the schema that the table will have.
    pub async fn rewrite_all(&mut self) -> Result<()> {
        if self.schema != self.based_on.schema {
            let migration = RowMigration::new(&self.based_on.schema, &self.reader, |name| Some(name.into()));
            return self.migrate(migration).await;
        }
        let reader = self.reader.clone();
        self.rewrite_groups(|slice| reader.live(slice), None).await
    }

    /// Carries the rows and the side files into the new schema.
    pub(crate) async fn migrate(&mut self, migration: RowMigration) -> Result<()> {
        let state = self.based_on.clone();
        let has_other_key = state.schema.key != self.schema.key;
        if has_other_key {
            // A commit with settings publishes Hudi's properties, which name the key.
            self.commit.settings.get_or_insert(state.settings.clone());
        }
        if self.schema.lineage.was_emptied_since(&state.schema.lineage) {
            self.remove_all();
            self.forget_keys();
            return Ok(());
        }
        self.follow_names(&migration);
        if migration.changes_values() {
            self.commit.offsets = place_in_topic(&state);
        }
        let old = Reader::new(&self.reader.table, &state.schema)?;
        let instant = self.instant();
        let rows = |slice: &Slice| {
            let migration = migration.clone();
            old.live(slice).map(move |batch| migration.stamped_rows(&batch?, instant)).boxed()
        };
        let key_growth = KeyGrowth::between(&state.schema, &self.schema);
        let keeps_keys = self.schema.has_keys_of(&state.schema) && key_growth == KeyGrowth::Widened;
        let keeps_partitions = state.settings.partition_fields().iter().all(|field| migration.keeps(&field.column));
        if keeps_keys && keeps_partitions {
            self.rewrite_groups(rows, None).await?;
        } else {
            let streams: Vec<SortedStream> = state.slices.values().map(|slice| rows(slice)).collect();
            self.repartition(stream::iter(streams).flatten().boxed(), key_growth).await?;
        }
        if key_growth == KeyGrowth::Other {
            self.forget_keys();
            return Ok(());
        }
        let migration = migration.for_dead_rows();
        let mut side = state.side.clone();
        side.kept_rows = self.carry_logs(&side.kept_rows, layout::kept_rows, &old, &migration).await?;
        if !keeps_keys {
            side.remembered_deletes =
                self.carry_logs(&side.remembered_deletes, layout::deletes, &old, &migration).await?;
            self.commit.ends_history = !keeps_key_order_and_text(&state.schema, &self.schema);
        }
        self.commit.side_files = Some(side);
        Ok(())
    }

    /// Keeps what the table has learnt of its columns' large values, under the columns' new names.
    pub fn follow_names(&mut self, migration: &RowMigration) {
        let Some(seen) = self.commit.source.seen.as_mut().map(Arc::make_mut) else { return };
        for names in [&mut seen.large_columns, &mut seen.placeholder_columns] {
            *names = names.iter().filter_map(|name| migration.new_name(name)).map(String::from).collect();
        }
    }

    /// Drops all that the table remembers by key. The history ends too, since a pull cannot express a change of the
    /// key.
    pub(crate) fn forget_keys(&mut self) {
        let dead_letters = self.based_on.side.dead_letters.clone();
        self.commit.side_files = Some(SideFiles { dead_letters, ..SideFiles::default() });
        self.commit.source.last_deletes.clear();
        self.commit.ends_history = true;
    }

    /// Replaces every file group by these rows, which come in any order, each with a key of its own.
    pub(super) async fn replace_rows(&mut self, rows: SortedStream) -> Result<()> {
        self.repartition(rows, KeyGrowth::Widened).await
    }

    /// Replaces every file group by these rows, which come in any order.
    async fn repartition(&mut self, mut rows: SortedStream, key_growth: KeyGrowth) -> Result<()> {
        let mut shuffle = self.by_partition();
        // Two rows with one key may lie in different partitions, so the keys go through a merge of their own.
        let mut keys = Shuffle::new(&self.reader, |batch| vec![Default::default(); batch.len()]);
        let mut count = 0;
        while let Some(sorted) = next_sorted(&self.reader, &mut rows).await? {
            if key_growth == KeyGrowth::Other {
                count += sorted.len();
                self.check_keys(&sorted)?;
                keys.add(stream::iter([self.reader.keys_only(sorted.clone())]).boxed()).await?;
            }
            shuffle.add(stream::iter([Ok(sorted)]).boxed()).await?;
        }
        let mut distinct = 0;
        for (_, mut merged) in keys.finish() {
            while let Some(batch) = merged.try_next().await? {
                distinct += batch.len();
            }
        }
        if distinct != count {
            return Err(questions::key_does_not_serve(&self.schema.key));
        }
        self.remove_all();
        self.add_shuffled(shuffle).await
    }

    /// Checks that sorted rows each have a whole key, and no two the same.
    fn check_keys(&self, sorted: &SortedBatch) -> Result<()> {
        let mut columns = self.schema.key.iter().filter_map(|name| sorted.rows.column_by_name(name));
        let has_duplicates = (1..sorted.len()).any(|row| sorted.keys.value(row - 1) == sorted.keys.value(row));
        if has_duplicates || columns.any(|column| column.null_count() > 0) {
            return Err(questions::key_does_not_serve(&self.schema.key));
        }
        Ok(())
    }

    /// Copies side files into the new schema, each sorted by the new keys.
    async fn carry_logs(
        &mut self,
        files: &[Arc<DataFile>],
        path: fn(Instant, usize) -> String,
        old: &Reader,
        migration: &RowMigration,
    ) -> Result<Vec<Arc<DataFile>>> {
        let mut copies = Vec::new();
        for file in files {
            let migration = migration.clone();
            let mut rows = old.log(file, READAHEAD_BYTES).await?.rows.map(move |batch| migration.rows(&batch?)).boxed();
            while let Some(sorted) = next_sorted(&self.reader, &mut rows).await? {
                copies.extend(self.own_log(path, stream::iter([Ok(sorted)]).boxed()).await?);
            }
        }
        Ok(copies)
    }
}

/// Empty ranges at the table's offsets. With them, every commit in which the source changed rows has its place in the
/// topic.
fn place_in_topic(state: &TableState) -> Vec<OffsetRange> {
    let topic = &state.settings.topic;
    let range =
        |(&partition, &offset): (&i32, &i64)| OffsetRange { topic: topic.clone(), partition, from: offset, to: offset };
    state.source.offsets.iter().map(range).collect()
}

/// As many of the next rows as one commit may hold, in the order of their keys. Rows of one key stay in their order.
async fn next_sorted(reader: &Reader, rows: &mut SortedStream) -> Result<Option<SortedBatch>> {
    let env = reader.table.env();
    let Some(chunk) = next_batches(rows, env.memory.batch_bytes()).await? else { return Ok(None) };
    let reader = reader.clone();
    let sort = move || {
        let places_in = |(number, batch): (usize, &SortedBatch)| (0..batch.len()).map(move |row| (number, row));
        let mut places: Vec<(usize, usize)> = chunk.iter().enumerate().flat_map(places_in).collect();
        places.sort_by_key(|&(number, row)| chunk[number].keys.value(row));
        reader.gather(&chunk.iter().map(|batch| &batch.rows).collect::<Vec<_>>(), &places)
    };
    env.cpu.run(sort).await.map(Some)
}

/// Whether the files of earlier deletes can still be merged and matched, as pulls need. An integer and a decimal with
/// no fraction differ only in the bytes of their sort keys.
fn keeps_key_order_and_text(old: &Schema, new: &Schema) -> bool {
    old.key_kinds().zip(new.key_kinds()).all(|kinds| match kinds {
        (Kind::Int | Kind::Long, Kind::Decimal(_, 0)) => true,
        (old, new) => old.keeps_spelling(new),
    })
}
