//! Moving a table's offsets by hand. A seek is the only way past a gap in the topic, and is a ledger entry like any
//! other.

use varved_core::{Error, Result};

use crate::ledger::{Change, Offsets, SourceState};
use crate::table::Table;
use crate::table::state::TableState;

/// Where `Table::seek` moves a table.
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
    let propose = |state: &TableState| {
        let source = source_after(&state.source, to)?;
        Ok(Some(Change::Seek { at: state.latest.next(table.env().clock.now_ms()), source }))
    };
    table.append(propose).await.map(drop)
}

/// The source's state after a seek, which forgets what was known of the last records of the partitions that move.
fn source_after(old: &SourceState, to: &Seek) -> Result<SourceState> {
    let seeks = old.seeks + 1;
    let Seek::To(offsets) = to else {
        return Ok(SourceState { seeks, schema_position: old.schema_position.clone(), ..SourceState::default() });
    };
    if let Some((partition, offset)) = offsets.iter().find(|(partition, offset)| **partition < 0 || **offset < 0) {
        return Err(Error::config(format!("cannot seek partition {partition} to offset {offset}: both count from 0")));
    }
    let mut source = SourceState { seeks, boundaries: Offsets::new(), ..old.clone() };
    source.offsets.extend(offsets);
    source.marks.retain(|partition, _| !offsets.contains_key(partition));
    source.last_records.retain(|partition, _| !offsets.contains_key(partition));
    source.last_deletes.retain(|partition, _| !offsets.contains_key(partition));
    Ok(source)
}
