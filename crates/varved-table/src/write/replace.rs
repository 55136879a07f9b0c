//! Building a commit that replaces file groups, which stock readers see take effect at once.
//!
//! Rows that stay keep their commit time, so a pull sees only what really changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use varved_core::partition::Partitioner;
use varved_core::schema::{Schema, meta};
use varved_core::{DeadLetter, Instant, Result};

use super::attempt::Attempt;
use super::files::mark_partitions;
use super::route::{MAX_GROUP_ROWS, new_group_id};
use crate::hudi::paths;
use crate::hudi::timeline::Action;
use crate::ledger::{Commit, CommitKind, DataFile, GroupFile, Owners, Reason};
use crate::rows::{FileWriter, LogSchemas, Reader, Shuffle, SortedBatch, SortedStream};
use crate::table::state::{Slice, TableState};
use crate::{dead_letters, index, layout};

/// A `replacecommit` under construction. Its files are written as they are added.
pub struct Replacement {
    /// Reads rows in the schema that the table will have.
    pub reader: Reader,
    pub commit: Commit,
    pub(super) based_on: Arc<TableState>,
    pub(super) schema: Arc<Schema>,
    pub(super) attempt: Arc<Attempt>,
    /// The group that takes over each replaced one's key ranges.
    successors: BTreeMap<String, String>,
    /// How many side files it has named, so that each gets a number of its own.
    own_files: usize,
}

impl Replacement {
    pub(super) fn new(reader: Reader, based_on: Arc<TableState>, schema: Arc<Schema>, attempt: Arc<Attempt>) -> Self {
        let commit = Commit {
            source: based_on.source.clone(),
            schema: (schema != based_on.schema).then(|| schema.clone()),
            kind: CommitKind::Replace { reason: Reason::Rewrite, groups: BTreeMap::new() },
            ..Commit::default()
        };
        Self { reader, commit, based_on, schema, attempt, successors: BTreeMap::new(), own_files: 0 }
    }

    /// A replacement that only writes files, for a state that is on no timeline.
    pub fn aside(reader: Reader, state: Arc<TableState>, instant: Instant) -> Self {
        Self::new(reader, state.clone(), state.schema.clone(), Arc::new(Attempt::new(instant, Action::ReplaceCommit)))
    }

    pub fn instant(&self) -> Instant {
        self.attempt.instant
    }

    pub fn remove(&mut self, slice: &Slice) {
        self.end_group(&slice.group, &slice.partition);
    }

    pub fn end_group(&mut self, id: &str, partition: &str) {
        if let CommitKind::Replace { groups, .. } = &mut self.commit.kind {
            groups.insert(id.into(), partition.into());
        }
    }

    /// The reason starts as [`Reason::Rewrite`].
    pub fn set_reason(&mut self, new_reason: Reason) {
        if let CommitKind::Replace { reason, .. } = &mut self.commit.kind {
            *reason = new_reason;
        }
    }

    /// Ends every file group, and with them the key ranges of every partition.
    pub fn remove_all(&mut self) {
        let state = self.based_on.clone();
        for slice in state.slices.values() {
            self.remove(slice);
        }
        self.commit.owners.extend(state.owners.keys().map(|partition| (partition.clone(), Owners::new())));
    }

    /// Replaces slices of one partition by one group with these rows, which takes over their key ranges.
    pub async fn replace_groups(&mut self, slices: &[Arc<Slice>], rows: SortedStream) -> Result<()> {
        let Some(first) = slices.first() else { return Ok(()) };
        let group = new_group_id(self.reader.table.env());
        let _memory = self.reader.table.env().memory.reserve_merge(Reader::merge_bytes(first.files())).await?;
        if self.add_group(&first.partition, &group, &mut rows.fuse().boxed(), u64::MAX).await? {
            self.successors.extend(slices.iter().map(|slice| (slice.group.clone(), group.clone())));
        }
        for slice in slices {
            self.remove(slice);
        }
        Ok(())
    }

    /// A shuffle that sorts rows into the partitions that the table will have.
    pub fn by_partition(&self) -> Shuffle {
        let settings = self.commit.settings.as_ref().unwrap_or(&self.based_on.settings).clone();
        let schema = self.schema.clone();
        Shuffle::new(&self.reader, move |batch: &SortedBatch| {
            let mut partitioner = Partitioner::new(&settings, &schema);
            let bucket = |row| {
                let mut path = String::new();
                partitioner.write(&mut path, |column| (batch.rows.column(meta::COUNT + column), row));
                (path, 0)
            };
            (0..batch.len()).map(bucket).collect()
        })
    }

    /// Adds each bucket as groups of the usual size, which take no new keys.
    pub async fn add_shuffled(&mut self, shuffle: Shuffle) -> Result<()> {
        let bytes = self.based_on.settings.file_group_bytes();
        for ((partition, _), rows) in shuffle.finish() {
            let mut rows = rows.fuse().boxed();
            while self.add_group(&partition, &new_group_id(self.reader.table.env()), &mut rows, bytes).await? {}
        }
        Ok(())
    }

    /// Adds a group with the first of these rows, up to about a size. Returns false if there were none.
    pub async fn add_group(
        &mut self,
        partition: &str,
        group: &str,
        rows: &mut SortedStream,
        most_bytes: u64,
    ) -> Result<bool> {
        let path = paths::base_file(partition, group, self.instant());
        let Some(file) = self.base_file(path, rows, most_bytes).await? else { return Ok(false) };
        self.commit.files.push(GroupFile { group: group.into(), partition: partition.into(), file });
        Ok(true)
    }

    /// Writes the first of these rows, if there are any. With a `most_bytes` of `u64::MAX`, it takes them all.
    pub async fn base_file(
        &mut self,
        path: String,
        rows: &mut SortedStream,
        most_bytes: u64,
    ) -> Result<Option<Arc<DataFile>>> {
        let mut writer =
            FileWriter::base(&self.reader.table, &self.schema, self.instant(), self.attempt.track_path(path));
        if self.commit.kind.hands_back() {
            writer = writer.for_spark();
        }
        let has_room = |(rows, bytes)| most_bytes == u64::MAX || (rows < MAX_GROUP_ROWS && bytes < most_bytes);
        while has_room(writer.size())
            && let Some(batch) = rows.try_next().await?
        {
            writer.write(move || Ok(batch.into())).await?;
        }
        self.store(writer).await
    }

    /// Tells pulls that the keys of these rows are gone. A Kafka record may be the cause.
    pub async fn add_deletes(
        &mut self,
        rows: SortedStream,
        (partition, offset): (i32, i64),
        position: Option<&str>,
    ) -> Result<()> {
        let reader = self.reader.clone();
        let instant = self.instant();
        let position = position.unwrap_or("@").to_string();
        let as_deletes = move |rows| {
            reader
                .keys_only(rows?)?
                .stamped(instant, |_, _| Some((partition, offset)))?
                .with_constant(meta::POSITION, &position)
        };
        let file = self.own_log(layout::deletes, rows.map(as_deletes).boxed()).await?;
        self.commit.deletes.extend(file);
        Ok(())
    }

    /// Stores rows that only varved reads, if there are any.
    pub async fn own_log(
        &mut self,
        path: fn(Instant, usize) -> String,
        rows: SortedStream,
    ) -> Result<Option<Arc<DataFile>>> {
        let path = self.own_path(path);
        let schemas = LogSchemas::new(&self.based_on.settings.name, &self.schema);
        let mut writer = FileWriter::log(&self.reader.table, &schemas, self.instant(), path);
        writer.write_all(rows).await?;
        self.store(writer).await
    }

    pub async fn dead_letters(&mut self, letters: &[DeadLetter]) -> Result<Option<Arc<DataFile>>> {
        let path = self.own_path(layout::dead_letters);
        dead_letters::write_file(&self.reader.table, letters, self.instant(), path).await
    }

    fn own_path(&mut self, path: fn(Instant, usize) -> String) -> String {
        self.own_files += 1;
        self.attempt.track_path(path(self.instant(), self.own_files))
    }

    async fn store(&self, writer: FileWriter) -> Result<Option<Arc<DataFile>>> {
        if writer.size().0 == 0 {
            return Ok(None);
        }
        let written = writer.finish().await?;
        self.attempt.track_path(layout::own_filter(&written.file));
        index::store_own(&self.reader.table, &written.file, &written.filter).await?;
        Ok(Some(Arc::new(written.file)))
    }

    /// The key ranges of a partition, as they will be.
    pub fn owners_of(&self, partition: &str) -> Owners {
        let is_replaced = |group: &str| self.commit.kind.replaced().contains_key(group);
        let mut owners = Owners::new();
        let mut previous = None;
        for (start, owner) in self.based_on.owners.get(partition).into_iter().flat_map(|owners| owners.iter()) {
            let owner =
                owner.as_ref().and_then(|old| if is_replaced(old) { self.successors.get(old) } else { Some(old) });
            if owner != previous {
                owners.insert(start.clone(), owner.cloned());
            }
            previous = owner;
        }
        owners
    }

    pub(super) async fn finish(mut self) -> Result<Commit> {
        let filled: BTreeSet<String> = self.commit.files.iter().map(|file| file.partition.clone()).collect();
        let emptied = self.commit.kind.replaced().values();
        for partition in emptied.chain(&filled).cloned().collect::<BTreeSet<String>>() {
            let owners = self.owners_of(&partition);
            self.commit.owners.entry(partition).or_insert(owners);
        }
        // With new settings, the partitions' markers are published with the commit instead.
        if self.commit.settings.is_none() {
            let new = filled.into_iter().filter(|path| !self.based_on.owners.contains_key(path)).collect();
            mark_partitions(&self.reader.table, self.instant(), new).await?;
        }
        Ok(self.commit)
    }
}
