//! Removing the stored rows that a test picks, in a commit that replaces their file groups.

use std::sync::Arc;

use futures::StreamExt;
use varved_core::Result;
use varved_core::changes::{NO_PARTITION, parse_seqno};
use varved_core::schema::meta;

use super::Replacement;
use crate::rows::Keyed;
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
    pub fn of(batch: &'a Keyed, row: usize) -> Self {
        let seqno = parse_seqno(batch.text(meta::SEQNO).value(row));
        let (partition, offset) = seqno.map_or((NO_PARTITION, 0), |(_, partition, offset)| (partition, offset));
        Self { partition, offset, position: batch.text(meta::POSITION).value(row) }
    }
}

/// Whether a row of a batch is to go.
pub type RowFilter = Arc<dyn Fn(&Keyed, usize) -> bool + Send + Sync>;

pub struct Removal<'a> {
    pub removes: RowFilter,
    /// The partition, offset and position that pulls see as the cause.
    pub record: (i32, i64),
    pub position: Option<&'a str>,
}

impl Replacement {
    pub(super) async fn remove_rows(&mut self, removal: Removal<'_>) -> Result<()> {
        let reader = self.reader.clone();
        let slices: Vec<Arc<Slice>> = self.based_on.slices.values().cloned().collect();
        let rows = |slice: &Arc<Slice>, is_picked: bool| {
            let removes = removal.removes.clone();
            let chosen = move |batch: Keyed| batch.filter(|row| removes(&batch, row) == is_picked);
            reader.live(slice).map(move |batch| chosen(batch?)).boxed()
        };
        for slice in slices {
            self.add_deletes(rows(&slice, true), removal.record, removal.position).await?;
            let staying = rows(&slice, false);
            self.succeed(&[slice], staying).await?;
        }
        Ok(())
    }
}
