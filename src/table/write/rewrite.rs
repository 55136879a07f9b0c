//! Replacing every file group, for a truncate or for a type that old files cannot be read as.
//!
//! Rows that stay keep their commit time, so a pull sees only those that went.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::TryStreamExt;

use super::attempt::Attempt;
use super::route::new_group_id;
use crate::error::Result;
use crate::hudi::paths;
use crate::ledger::{Commit, DataFile, GroupFile, Truncate};
use crate::schema::{Schema, meta};
use crate::table::changes::parse_seqno;
use crate::table::rows::{FileWriter, Keyed, Reader};
use crate::table::state::{Slice, State};
use crate::table::{index, layout, position};

pub struct Rewrite<'a> {
    pub reader: Reader,
    pub schema: &'a Schema,
    pub attempt: &'a Attempt,
    pub truncate: Option<&'a Truncate>,
}

impl Rewrite<'_> {
    pub async fn run(&self, state: &State, commit: &mut Commit) -> Result<()> {
        let mut successors = BTreeMap::new();
        for slice in state.slices.values() {
            let group = new_group_id(self.reader.table.env());
            let (base, deletes) = self.slice(slice, &group, commit.deletes.len()).await?;
            commit.deletes.extend(deletes);
            if let Some(file) = base {
                successors.insert(&slice.group, group.clone());
                commit.files.push(GroupFile { group, partition: slice.partition.clone(), file });
            }
        }
        commit.replaced =
            Some(state.slices.values().map(|slice| (slice.group.clone(), slice.partition.clone())).collect());
        for (partition, owners) in &state.owners {
            let inherited = owners
                .iter()
                .map(|(start, owner)| (start.clone(), owner.as_ref().and_then(|old| successors.get(old)).cloned()));
            commit.owners.insert(partition.clone(), inherited.collect());
        }
        Ok(())
    }

    /// The base file of the rows that stay and the file of those that go, if there are any.
    async fn slice(
        &self,
        slice: &Slice,
        group: &str,
        number: usize,
    ) -> Result<(Option<Arc<DataFile>>, Option<Arc<DataFile>>)> {
        let (table, instant) = (&self.reader.table, self.attempt.instant);
        let _memory = table.env().memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
        let path = self.attempt.path(paths::base_file(&slice.partition, group, instant));
        let mut staying = FileWriter::base(table, self.schema, instant, path);
        let mut going =
            FileWriter::log(table, self.schema, instant, self.attempt.path(layout::deletes(instant, number)))?;
        let (mut stayed, mut went) = (0, 0);
        let mut rows = self.reader.merge(slice.files().cloned().collect());
        while let Some(batch) = rows.try_next().await? {
            let stays: Vec<bool> = (0..batch.len())
                .map(|row| self.truncate.is_none_or(|truncate| outlives(&batch, row, truncate)))
                .collect();
            let kept = batch.filter(|row| stays[row])?;
            let gone = self.as_deletes(batch.filter(|row| !stays[row])?)?;
            (stayed, went) = (stayed + kept.len(), went + gone.len());
            staying.write(move || Ok(kept)).await?;
            going.write(move || Ok(gone)).await?;
        }
        Ok((self.finish(staying, stayed).await?, self.finish(going, went).await?))
    }

    fn as_deletes(&self, rows: Keyed) -> Result<Keyed> {
        let Some(Truncate { partition, offset, position }) = self.truncate else { return Ok(rows) };
        let instant = self.attempt.instant;
        let keys = self.reader.keys_only(rows)?.with_constant(meta::COMMIT_TIME, &instant.to_string())?;
        keys.with_constant(meta::SEQNO, &format!("{instant}_{partition}_{offset}"))?
            .with_constant(meta::POSITION, position.as_deref().unwrap_or("@"))
    }

    async fn finish(&self, writer: FileWriter, rows: usize) -> Result<Option<Arc<DataFile>>> {
        if rows == 0 {
            return Ok(None);
        }
        let written = writer.finish().await?;
        self.attempt.path(layout::own_filter(&written.file));
        index::store_own(&self.reader.table, &written.file, &written.filter).await?;
        Ok(Some(Arc::new(written.file)))
    }
}

/// A truncate has no key, so it lands in any partition. Rows that were written after it may have been read before it.
fn outlives(batch: &Keyed, row: usize, truncate: &Truncate) -> bool {
    let partition = parse_seqno(batch.text(meta::SEQNO).value(row)).map(|(_, partition, _)| partition);
    let order = position::order(Some(batch.text(meta::POSITION).value(row)), truncate.position.as_deref());
    partition != Some(truncate.partition) && order.is_some_and(|order| order.is_ge())
}
