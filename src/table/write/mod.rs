//! Committing changes.
//!
//! A commit goes through these steps, each in its own file:
//!
//! 1. `cut`: take the changes that can commit together, and grow the schema to hold them.
//! 2. `resolve`: reduce them to one whole, winning row or delete for each key.
//! 3. `route`: ask the index which file groups get each.
//! 4. `attempt`: claim an instant, and mark it pending.
//! 5. `files`: write the logs, base files and filters.
//! 6. `attempt` again: decide the commit in the ledger, with its offsets.

mod attempt;
mod batch;
mod cut;
mod files;
mod progress;
mod resolve;
mod rewrite;
mod route;
mod sequence;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::rows::Reader;
use super::state::State;
use super::{Changes, DeadLetter, Table, index};
use crate::config::OnBadRecord;
use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::hudi::timeline::Action;
use crate::ledger::{Commit, DataFile, Truncate};
use crate::schema::{Growth, Schema};
use attempt::Attempt;
use batch::Batch;
use cut::Cut;
pub use progress::Origin;
use resolve::{Resolved, Rules};
pub use sequence::Force;

/// Commits to one table. It holds no lock: the ledger settles any race.
pub struct Writer {
    table: Table,
    origin: Origin,
    /// The most records that one commit covers.
    max_records: usize,
    /// An instant that failed, and is not yet rolled back.
    unfinished: Option<Attempt>,
}

/// What a call to the writer did.
#[derive(Debug, Clone, Default)]
pub struct Committed {
    pub records: usize,
    pub files: usize,
    /// How many times a key was looked for in a file group's filters.
    pub probes: usize,
    pub dead_letters: usize,
    /// Where the first of them is, and why.
    pub first_dead_letter: Option<String>,
    /// The replayed records that are dead letters again.
    pub refused_again: Vec<DeadLetter>,
    /// The partitions and offsets of replayed records whose keys had changed since.
    pub superseded: Vec<(i32, i64)>,
}

enum Outcome {
    /// The records are committed, apart from those that wait in these partitions.
    Held(BTreeSet<i32>),
    /// Nothing is committed, since a record stops the table. This many before it should be committed first.
    StopsAfter(usize),
}

impl Writer {
    pub fn new(table: &Table, origin: Origin, max_records: usize) -> Self {
        Self { table: table.clone(), origin, max_records, unfinished: None }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Whether an operator has moved the offsets since the source was started.
    pub fn is_overtaken_by_seek(&self) -> bool {
        self.table.state().cursor.seeks != self.origin.seeks
    }

    /// Commits the changes, in more than one commit if a truncate or a rewrite lies among them.
    ///
    /// Whatever happens, `pending` keeps what is not known to be committed, and the call can be made again. After a
    /// success that is only the partitions that wait for the other half of a key change. `force` ends such waits.
    pub async fn commit(&mut self, pending: &mut Vec<Changes>, mut force: Force, done: &mut Committed) -> Result<()> {
        let mut waiting: BTreeSet<i32> = BTreeSet::new();
        let mut stops_after = None;
        loop {
            let state = self.settle().await?;
            if self.is_overtaken_by_seek() {
                return Err(Error::conflict("the table's offsets were moved by a seek"));
            }
            progress::drop_stored(pending, &state.cursor.offsets)?;
            if pending.iter().flat_map(|part| &part.events).all(|event| waiting.contains(&event.partition)) {
                return Ok(());
            }
            let max_records = stops_after.take().unwrap_or(self.max_records);
            let cut = Cut::of(&state, pending, max_records, self.table.env().memory.batch_bytes())?;
            if self.reshape(&state, &cut).await? {
                continue;
            }
            if cut.is_truncate {
                self.truncate(&state, &cut.parts[0]).await?;
                done.records += 1;
                continue;
            }
            let (is_whole, records_before) = (cut.is_whole, done.records);
            let held = match self.commit_rows(&state, cut, Rules { force, replay: None }, Vec::new(), done).await? {
                Outcome::Held(held) => held,
                Outcome::StopsAfter(records) => {
                    stops_after = Some(records);
                    continue;
                }
            };
            if force == Force::Drained {
                force = Force::No;
            }
            if done.records > records_before {
                waiting.clear();
            }
            waiting.extend(&held);
            progress::move_to_back(pending, &held)?;
            if is_whole {
                progress::drop_stored(pending, &self.table.state().cursor.offsets)?;
                return Ok(());
            }
        }
    }

    /// Commits the records of one file of dead letters in its place.
    pub async fn replay(&mut self, records: &[Changes], letters: &DataFile) -> Result<Committed> {
        let mut done = Committed::default();
        loop {
            let state = self.settle().await?;
            if !state.dead_letters.iter().any(|file| file.path() == letters.path()) {
                return Ok(done);
            }
            let cut = Cut::whole(&state, records)?;
            if !self.reshape(&state, &cut).await? {
                // An earlier replay moves a letter to a newer file, so any delete in the table's history may be later.
                let commits = self.table.commits_after(&state, Instant::EARLIEST).await?;
                let deletes = commits.iter().flat_map(|commit| commit.deletes.clone()).collect();
                let rules = Rules { force: Force::All, replay: Some(deletes) };
                self.commit_rows(&state, cut, rules, vec![letters.path().into()], &mut done).await?;
            }
        }
    }

    /// Rolls back the instant that failed last, if it did not commit after all. Returns the newest state.
    pub async fn settle(&mut self) -> Result<Arc<State>> {
        if let Some(attempt) = &self.unfinished {
            attempt.roll_back(&self.table).await?;
            self.unfinished = None;
        }
        self.table.publish_head().await
    }

    async fn begin(&mut self, state: &State, action: Action) -> Result<&Attempt> {
        let attempt = self.unfinished.insert(Attempt::new(self.table.claim_instant(state).await?, action));
        attempt.mark_pending(&self.table).await?;
        Ok(attempt)
    }

    async fn decide(&mut self, state: &State, commit: Commit) -> Result<()> {
        let attempt = self.unfinished.as_mut().ok_or_else(|| Error::internal("a commit has no instant"))?;
        attempt.decide(&self.table, state, commit).await?;
        self.unfinished = None;
        Ok(())
    }

    /// Makes the commit that a grown schema needs before any row in it, if it needs one.
    async fn reshape(&mut self, state: &State, cut: &Cut) -> Result<bool> {
        let defines_table = cut.schema.is_defined() && !state.schema.is_defined();
        let must_rewrite = state.schema.growth_to(&cut.schema) == Growth::Rewrite && !state.slices.is_empty();
        let mut commit = Commit {
            cursor: state.cursor.clone(),
            schema: Some(cut.schema.clone()),
            defines_table,
            ..Commit::default()
        };
        commit.cursor.schema_position = cut.schema_position.clone();
        if must_rewrite {
            tracing::info!(table = state.settings.name, "rewriting the table's files, since a column's type changed");
            self.rewrite(state, &cut.schema, None, &mut commit).await?;
        } else if defines_table {
            // Spark takes any file older than the first completed commit as committed, so that commit has none.
            self.begin(state, Action::DeltaCommit).await?;
        } else {
            return Ok(false);
        }
        self.decide(state, commit).await?;
        Ok(true)
    }

    async fn truncate(&mut self, state: &State, record: &Changes) -> Result<()> {
        let event = &record.events[0];
        let truncate = Truncate {
            partition: event.partition,
            offset: event.offset,
            position: record.position(0).map(String::from),
        };
        let mut commit = Commit::default();
        (commit.cursor, commit.offsets) = self.origin.advance(state, [(record, 0)].into_iter());
        commit.cursor.truncate = Some(truncate.clone());
        self.rewrite(state, &state.schema, Some(&truncate), &mut commit).await?;
        self.decide(state, commit).await
    }

    async fn rewrite(
        &mut self,
        state: &State,
        schema: &Schema,
        truncate: Option<&Truncate>,
        commit: &mut Commit,
    ) -> Result<()> {
        let reader = Reader::new(&self.table, schema)?;
        let attempt = self.begin(state, Action::ReplaceCommit).await?;
        rewrite::Rewrite { reader, schema, attempt, truncate }.run(state, commit).await
    }

    async fn commit_rows(
        &mut self,
        state: &Arc<State>,
        cut: Cut,
        rules: Rules,
        replayed: Vec<String>,
        done: &mut Committed,
    ) -> Result<Outcome> {
        let table = self.table.clone();
        let reader = Reader::new(&table, &cut.schema)?;
        let is_replay = rules.replay.is_some();
        let cursor = self.origin.cursor_before(state);
        let resolved =
            Arc::new(resolve::resolve(&reader, state, cursor, Batch::new(cut.schema.clone(), cut.parts), rules).await?);
        let held = Outcome::Held(resolved.held_from.keys().copied().collect());
        if state.settings.on_bad_record == OnBadRecord::Stop
            && !is_replay
            && let Some((before, letter)) = resolved.first_dead_letter()
        {
            return if before == 0 { Err(cut::stopped_by(letter)) } else { Ok(Outcome::StopsAfter(before)) };
        }

        let mut commit = Commit { replayed, cursor: state.cursor.clone(), ..Commit::default() };
        if !is_replay {
            (commit.cursor, commit.offsets) = self.origin.advance(state, resolved.records());
            if commit.offsets.is_empty() {
                return Ok(held);
            }
        }
        if cut.schema != state.schema {
            (commit.schema, commit.cursor.schema_position) = (Some(cut.schema), cut.schema_position);
        }
        let routes = route::route(&reader, state, &resolved).await?;
        let attempt = self.begin(state, Action::DeltaCommit).await?;
        files::write(&table, attempt, &resolved, &routes, &mut commit).await?;
        let files = commit.data_files().count();
        self.decide(state, commit).await?;

        done.add(&resolved, files, routes.probes);
        done.refused_again.extend(resolved.dead_letters.iter().filter(|_| is_replay).cloned());
        for group in &routes.groups {
            if let Some(slice) = &group.slice {
                index::note_log(&table, slice, group.new_keys.clone()).await?;
            }
        }
        Ok(held)
    }
}

impl Committed {
    fn add(&mut self, resolved: &Resolved, files: usize, probes: usize) {
        self.records += resolved.records().count();
        self.files += files;
        self.probes += probes;
        self.dead_letters += resolved.dead_letters.len();
        self.first_dead_letter =
            self.first_dead_letter.take().or_else(|| resolved.dead_letters.first().map(DeadLetter::describe));
        self.superseded.extend(&resolved.superseded);
    }
}
