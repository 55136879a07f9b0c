//! Removing the stored rows that match a filter, in a commit that replaces their file groups.

use std::sync::Arc;

use futures::StreamExt;
use varved_core::Result;
use varved_core::changes::{NO_PARTITION, parse_seqno};
use varved_core::schema::meta;

use super::Replacement;
use crate::rows::{SortedBatch, SortedStream};
use crate::table::state::Slice;

/// Where a stored row came from.
#[derive(Clone, Copy)]
pub struct StoredAt<'a> {
    pub partition: i32,
    pub offset: i64,
    /// Empty if it has none.
    pub position: &'a str,
}

impl<'a> StoredAt<'a> {
    pub fn of(batch: &'a SortedBatch, row: usize) -> Self {
        let seqno = parse_seqno(batch.text(meta::SEQNO).value(row));
        let (partition, offset) = seqno.map_or((NO_PARTITION, 0), |(_, partition, offset)| (partition, offset));
        Self { partition, offset, position: batch.text(meta::POSITION).value(row) }
    }
}

/// A test of one row of a batch.
pub type RowFilter = Arc<dyn Fn(&SortedBatch, usize) -> bool + Send + Sync>;

/// The rows to remove, and the partition, offset and position that pulls see as the cause.
pub struct Removal<'a> {
    pub removes: RowFilter,
    pub partition: i32,
    pub offset: i64,
    pub position: Option<&'a str>,
}

impl Replacement {
    pub(super) async fn remove_rows(&mut self, removal: Removal<'_>) -> Result<()> {
        let reader = self.reader.clone();
        self.rewrite_groups(|slice| reader.live(slice), Some(&removal)).await
    }

    /// Replaces each file group by one with the rows that `rows_of` gives for it, less any that are to be removed.
    pub(super) async fn rewrite_groups(
        &mut self,
        rows_of: impl Fn(&Slice) -> SortedStream + Send + Sync,
        removal: Option<&Removal<'_>>,
    ) -> Result<()> {
        let state = self.based_on.clone();
        for slice in state.slices.values() {
            let staying = match removal {
                None => rows_of(slice),
                Some(Removal { removes, partition, offset, position }) => {
                    let is_removed = removes.clone();
                    let removed = filtered(rows_of(slice), move |batch, row| is_removed(batch, row));
                    self.add_deletes(removed, (*partition, *offset), *position).await?;
                    let is_removed = removes.clone();
                    filtered(rows_of(slice), move |batch, row| !is_removed(batch, row))
                }
            };
            self.replace_groups(std::slice::from_ref(slice), staying).await?;
        }
        Ok(())
    }
}

fn filtered(rows: SortedStream, keeps: impl Fn(&SortedBatch, usize) -> bool + Send + 'static) -> SortedStream {
    let filter = move |batch: SortedBatch| batch.filter(|row| keeps(&batch, row));
    rows.map(move |batch| filter(batch?)).boxed()
}
