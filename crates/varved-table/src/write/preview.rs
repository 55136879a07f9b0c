//! A dry run of a commit, which lets a hot read show records that are not committed yet.

use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::schema::Growth;

use super::batch::{Batch, OutputRow};
use super::deduplicate::deduplicate;
use super::input::CommitInput;
use super::mode::{NextPositions, WriteMode};
use super::output::Output;
use super::{Force, TopicInfo, progress};
use crate::read::{self, Pending, Scan, Selection};
use crate::rows::Reader;
use crate::table::Table;

const BATCH_ROWS: usize = 4096;

/// The table as its next commit of these records would leave it. Some of them may be stored already.
pub async fn preview(table: &Table, origin: &TopicInfo, mut records: Vec<ChangeBatch>) -> Result<Scan> {
    let state = table.refresh().await?;
    progress::drop_stored(&mut records, &state.source.offsets)?;
    let input = CommitInput::of(&state, &records, usize::MAX, table.env().memory.batch_bytes());
    // A record that stops the table is no reason to refuse a reader.
    let is_usable = |input: &CommitInput| {
        let fits_files = input.schema.is_defined() && state.schema.growth_to(&input.schema) == Growth::InPlace;
        fits_files && !input.is_truncate && origin.seeks == state.source.seeks
    };
    let Some(CommitInput { schema, parts, .. }) = input.ok().filter(is_usable) else {
        return read::scan(table, state, Selection::default()).await;
    };
    let reader = Reader::new(table, &schema)?;
    let batch = Batch::new(schema.clone(), parts);
    let deduplicated =
        deduplicate(&reader, &state, origin, batch, &WriteMode::Stream(Force::No, NextPositions::new())).await?;
    if deduplicated.stop.is_some() {
        return read::scan(table, state, Selection::default()).await;
    }
    let upserts: Vec<OutputRow> =
        deduplicated.winners.iter().copied().filter(|&id| deduplicated.is_upsert(id)).map(OutputRow::from).collect();
    let deduplicated = Arc::new(deduplicated);
    let output = Output::new(&deduplicated, state.latest);
    let rows = upserts.chunks(BATCH_ROWS).map(|rows| output.gather(rows)).collect::<Result<_>>()?;
    let keys = deduplicated.keys.sort_keys.clone();
    Ok(read::scan_with(table, &state, Pending { schema, keys, rows }))
}
