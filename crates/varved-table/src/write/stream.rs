//! Committing a topic's records: those that have just been read, and dead letters that are replayed.

use std::collections::BTreeSet;

use varved_core::changes::{ChangeBatch, Op};
use varved_core::{Error, Instant, Result};

use super::commit::Outcome;
use super::input::CommitInput;
use super::mode::{NextPositions, WriteMode};
use super::{Committed, Force, Writer, progress, truncate};
use crate::ledger::DataFile;
use crate::read;

impl Writer {
    /// Commits the changes, in more than one commit if a truncate or a rewrite lies among them.
    ///
    /// Whatever happens, `pending` keeps what is not known to be committed, and the call can be made again. After a
    /// success that is only what waits for another partition or for the table's first row. `force` ends such waits.
    pub async fn write(&mut self, pending: &mut Vec<ChangeBatch>, force: Force, done: &mut Committed) -> Result<()> {
        self.commit_ready(pending, Force::No, done).await?;
        if force != Force::No && !pending.is_empty() {
            self.commit_ready(pending, force, done).await?;
        }
        self.lease.end(&self.table).await
    }

    /// Makes commits until `pending` is used up, or has only partitions that wait.
    async fn commit_ready(
        &mut self,
        pending: &mut Vec<ChangeBatch>,
        mut force: Force,
        done: &mut Committed,
    ) -> Result<()> {
        let mut waiting: BTreeSet<i32> = BTreeSet::new();
        let mut stops_after = None;
        loop {
            let state = self.acquire_optimistically().await?;
            if self.is_overtaken_by_seek() {
                return Err(Error::conflict("the table or its offsets were moved"));
            }
            progress::drop_stored(pending, &state.source.offsets)?;
            if pending.iter().flat_map(|part| &part.events).all(|event| waiting.contains(&event.partition)) {
                return Ok(());
            }
            if self.follow_newest_shape(&state, pending).await? {
                continue;
            }
            truncate::drop_inapplicable(&state, pending);
            truncate::put_first(&state, pending, &waiting)?;
            let max_records = stops_after.take().unwrap_or(self.max_records);
            let memory_bytes = self.table.env().memory.batch_bytes();
            let mut input = CommitInput::of(&state, pending, max_records, memory_bytes)?;
            if self.needs_columns(&input) {
                match pending.iter().find(|part| part.has_row_shape) {
                    Some(rows) => input = CommitInput::whole(&state, std::slice::from_ref(rows))?,
                    None if force == Force::No
                        && pending.iter().map(ChangeBatch::bytes).sum::<usize>() < memory_bytes =>
                    {
                        return Ok(());
                    }
                    None => {}
                }
            }
            if self.commit_schema_first(&state, &input).await? {
                continue;
            }
            if input.is_truncate {
                self.truncate(&state, &input.parts[0]).await?;
                done.records += 1;
                continue;
            }
            let is_whole = input.is_whole;
            let records_before = done.records;
            let next_positions =
                if force == Force::No { NextPositions::new() } else { progress::next_positions(pending, &input.parts) };
            let held = match self.commit_rows(&state, input, WriteMode::Stream(force, next_positions), done).await? {
                Outcome::Committed { held } => held,
                Outcome::StopsAfter(records) => {
                    stops_after = Some(records);
                    continue;
                }
            };
            // A drain justifies one forced commit. After it, the partitions that it freed may have more to deliver.
            if force == Force::Drained {
                force = Force::No;
            }
            // A record that was just committed may be the one that another partition waits for.
            if done.records > records_before {
                waiting.clear();
            }
            waiting.extend(&held);
            progress::move_to_back(pending, &held)?;
            if is_whole {
                progress::drop_stored(pending, &self.table.state().source.offsets)?;
                return Ok(());
            }
        }
    }

    /// Whether tombstones have come before the table's first row. Another partition may hold older rows of their keys,
    /// and a delete can be remembered only once a row has defined the columns.
    fn needs_columns(&self, input: &CommitInput) -> bool {
        let mut events = input.parts.iter().flat_map(|part| &part.events);
        !input.schema.is_defined() && self.origin.starts.len() != 1 && events.any(|event| event.op == Op::Tombstone)
    }

    /// Commits the records of one file of dead letters, and drops that file in the same commit.
    pub async fn replay(&mut self, records: &[ChangeBatch], letters: &DataFile) -> Result<Committed> {
        let mut done = Committed::default();
        loop {
            let state = self.acquire().await?;
            if !state.side.dead_letters.iter().any(|file| file.path() == letters.path()) {
                return Ok(done);
            }
            let input = CommitInput::whole(&state, records)?;
            if self.commit_schema_first(&state, &input).await? {
                continue;
            }
            // An earlier replay moves a letter to a newer file, so any delete in the table's history may be later.
            let commits = read::commits_after(&self.table, &state, Instant::EARLIEST).await?;
            let cleaned =
                state.side.remembered_deletes.iter().filter(|file| file.instant <= state.retention.start.commit);
            let deletes = cleaned.chain(commits.iter().flat_map(|commit| &commit.deletes)).cloned().collect();
            let mode = WriteMode::Replay { path: letters.path().into(), deletes };
            self.commit_rows(&state, input, mode, &mut done).await?;
        }
    }
}
