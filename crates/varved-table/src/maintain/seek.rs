//! Moving a table's offsets by hand: the one way past a gap, and a ledger entry like any other.

use varved_core::{Error, Result};

use crate::ledger::{Change, Offsets, SourceState};
use crate::table::Table;
use crate::table::state::TableState;

/// Where [`Table::seek`](varved::Table::seek) moves a table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// To the oldest record that the topic holds when it is next read. This also accepts a topic that was made again.
    Earliest,
    /// To these offsets, by partition. Other partitions stay where they are.
    To(Offsets),
}

pub async fn seek(table: &Table, to: &Seek) -> Result<()> {
    table.refresh().await?;
    let moved = |state: &TableState| {
        let old = &state.source;
        let mut source_state = SourceState {
            seeks: old.seeks + 1,
            schema_position: old.schema_position.clone(),
            ..SourceState::default()
        };
        if let Seek::To(offsets) = to {
            if let Some((partition, offset)) =
                offsets.iter().find(|(partition, offset)| **partition < 0 || **offset < 0)
            {
                return Err(Error::config(format!(
                    "cannot seek partition {partition} to offset {offset}: both count from 0"
                )));
            }
            source_state = SourceState { seeks: source_state.seeks, boundaries: Offsets::new(), ..old.clone() };
            source_state.marks.retain(|partition, _| !offsets.contains_key(partition));
            source_state.offsets.extend(offsets);
            source_state.last_records.retain(|partition, _| !offsets.contains_key(partition));
            source_state.last_deletes.retain(|partition, _| !offsets.contains_key(partition));
        }
        Ok(Some(Change::Seek { at: state.latest.next(table.env().clock.now_ms()), source: source_state }))
    };
    table.append(moved).await.map(drop)
}
