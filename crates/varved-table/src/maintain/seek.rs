//! Moving a table's offsets by hand. A seek is the only way past a gap in the topic, and is a ledger entry like any
//! other.

use std::sync::Arc;

use varved_core::error::Remedy;
use varved_core::{Error, Result};

use super::resync;
use crate::ledger::{Change, Offsets, SourceState};
use crate::table::Table;
use crate::table::state::TableState;

/// Where `Table::seek` moves a table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// To the oldest record that the topic holds when it is next read. This also accepts a topic that was made again.
    Earliest,
    /// Past every record that the topic has at the time of the call, by Kafka's timestamps.
    Latest,
    /// To these offsets, by partition. Other partitions stay where they are.
    To(Offsets),
}

/// During a resync, this moves the staging table.
pub async fn seek(table: &Table, to: &Seek) -> Result<()> {
    table.refresh().await?;
    let table = &resync::open_staging(table).await?.unwrap_or_else(|| table.clone());
    let propose = |state: &TableState| {
        require_no_second_reading(state, to)?;
        let mut source = source_after(&state.source, to, table.env().clock.now_ms())?;
        if let Some(reload) = state.source.seen().reload.clone() {
            let seen = Arc::make_mut(source.seen.get_or_insert_default());
            seen.reload = Some(reload.after_gap());
        }
        Ok(Some(Change::Seek { at: state.latest.next(table.env().clock.now_ms()), source }))
    };
    table.append(propose).await.map(drop)
}

/// A resync forgets which records a table with no key has had, so those from before it would add their rows once more.
fn require_no_second_reading(state: &TableState, to: &Seek) -> Result<()> {
    let goes_back = match to {
        Seek::Earliest => true,
        Seek::Latest => false,
        Seek::To(offsets) => {
            offsets.iter().any(|(partition, offset)| state.source.offsets.get(partition) > Some(offset))
        }
    };
    if !goes_back || !state.schema.is_keyless() || state.schema.lineage.reloads == 0 {
        return Ok(());
    }
    let resync = Remedy::new("resync", &[]);
    Err(Error::input(format!(
        "the table has no key and has had a resync, so records that it read again would double its rows; run {resync} instead"
    ))
    .with_remedies([resync]))
}

/// The source's state after a seek, which forgets what was known of the last records of the partitions that move.
fn source_after(old: &SourceState, to: &Seek, now_ms: i64) -> Result<SourceState> {
    let seeks = old.seeks + 1;
    let offsets = match to {
        Seek::Earliest => {
            return Ok(SourceState { seeks, schema_position: old.schema_position.clone(), ..SourceState::default() });
        }
        Seek::Latest => {
            let SourceState { schema_position, truncate, seen, .. } = old.clone();
            return Ok(SourceState {
                seeks,
                skips_to_ms: Some(now_ms),
                schema_position,
                truncate,
                seen,
                ..SourceState::default()
            });
        }
        Seek::To(offsets) => offsets,
    };
    if let Some((partition, offset)) = offsets.iter().find(|(partition, offset)| **partition < 0 || **offset < 0) {
        return Err(Error::config(format!("cannot seek partition {partition} to offset {offset}: both count from 0")));
    }
    let mut source = SourceState { seeks, boundaries: Offsets::new(), skips_to_ms: None, ..old.clone() };
    source.offsets.extend(offsets);
    source.marks.retain(|partition, _| !offsets.contains_key(partition));
    source.last_records.retain(|partition, _| !offsets.contains_key(partition));
    source.last_deletes.retain(|partition, _| !offsets.contains_key(partition));
    Ok(source)
}
