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
mod backlog;
mod batch;
mod check;
mod counted;
mod cut;
mod deduplicate;
mod epochs;
mod files;
mod first;
mod former_keys;
mod large;
mod load;
mod moments;
mod observe;
mod preview;
mod progress;
mod refusals;
mod remove;
mod replace;
mod rewrite;
mod rollup;
mod route;
mod row_merger;
mod scene;
mod sightings;
mod snapshots;
mod survey;
mod transact;
mod truncate;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use varved_core::changes::ChangeBatch;
use varved_core::config::OnBadRecord;
use varved_core::env::Backoff;
use varved_core::schema::{Growth, Schema};
use varved_core::{DeadLetter, Error, Instant, Result};

use crate::hudi::timeline::Action;
use crate::ledger::{Commit, CommitKind, DataFile, Seen, SourceState};
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;
use crate::table::write_lease::WriteLease;
use crate::{index, read};
use attempt::Attempt;
pub use backlog::{Answer, awaits_end_of_topic};
use batch::Batch;
pub use check::check_settings;
use cut::Cut;
use deduplicate::{Beyond, Deduplicated, Rules, Stop};
pub use epochs::Epochs;
pub use load::lookup_bytes;
pub use preview::preview;
pub use progress::Origin;
pub use replace::Replacement;
pub use route::new_group_id;
pub use row_merger::Force;
use sightings::Sightings;

/// Commits to one table. It holds no lock: the ledger settles any race.
pub struct Writer {
    table: Table,
    origin: Origin,
    /// The most records that one commit covers.
    max_records: usize,
    /// An instant that failed, and is not yet rolled back.
    unfinished: Option<Arc<Attempt>>,
    /// The instant of a `load` that failed, and may have committed all the same.
    doubtful_load: Option<Arc<Attempt>>,
    lease: WriteLease,
    backoff: Backoff,
}

/// What a call to the writer did.
#[derive(Debug, Clone, Default)]
pub struct Committed {
    /// The last commit of rows.
    pub instant: Instant,
    pub records: usize,
    pub files: usize,
    pub upserts: u64,
    pub deletes: u64,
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
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Whether an operator has moved the offsets, or the table itself, since the source was started.
    pub fn is_overtaken_by_seek(&self) -> bool {
        self.origin.is_overtaken(&self.table)
    }

    /// Commits the changes, in more than one commit if a truncate or a rewrite lies among them.
    ///
    /// Whatever happens, `pending` keeps what is not known to be committed, and the call can be made again. After a
    /// success that is only the partitions that wait for a record in another. `force` ends such waits.
    pub async fn write(&mut self, pending: &mut Vec<ChangeBatch>, force: Force, done: &mut Committed) -> Result<()> {
        self.commit_ready(pending, Force::No, done).await?;
        if force != Force::No && !pending.is_empty() {
            self.commit_ready(pending, force, done).await?;
        }
        self.lease.end(&self.table).await
    }

    async fn commit_ready(
        &mut self,
        pending: &mut Vec<ChangeBatch>,
        mut force: Force,
        done: &mut Committed,
    ) -> Result<()> {
        let mut waiting: BTreeSet<i32> = BTreeSet::new();
        let mut stops_after = None;
        loop {
            let state = self.acquire().await?;
            if self.is_overtaken_by_seek() {
                return Err(Error::conflict("the table or its offsets were moved"));
            }
            progress::drop_stored(pending, &state.source.offsets)?;
            if pending.iter().flat_map(|part| &part.events).all(|event| waiting.contains(&event.partition)) {
                return Ok(());
            }
            truncate::screen(&state, pending);
            truncate::put_first(&state, pending, &waiting)?;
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
            let beyond = if force == Force::No { Beyond::new() } else { progress::beyond(pending, &cut.parts) };
            let held = match self.commit_rows(&state, cut, Rules::Stream(force, beyond), done).await? {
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
                progress::drop_stored(pending, &self.table.state().source.offsets)?;
                return Ok(());
            }
        }
    }

    /// Commits the records of one file of dead letters in its place.
    pub async fn replay(&mut self, records: &[ChangeBatch], letters: &DataFile) -> Result<Committed> {
        let mut done = Committed::default();
        loop {
            let state = self.acquire().await?;
            if !state.side.dead_letters.iter().any(|file| file.path() == letters.path()) {
                return Ok(done);
            }
            let cut = Cut::whole(&state, records)?;
            if !self.reshape(&state, &cut).await? {
                // An earlier replay moves a letter to a newer file, so any delete in the table's history may be later.
                let commits = read::commits_after(&self.table, &state, Instant::EARLIEST).await?;
                let cleaned =
                    state.side.remembered_deletes.iter().filter(|file| file.instant <= state.retention.start.commit);
                let deletes = cleaned.chain(commits.iter().flat_map(|commit| &commit.deletes)).cloned().collect();
                self.commit_rows(&state, cut, Rules::Replay { path: letters.path().into(), deletes }, &mut done)
                    .await?;
            }
        }
    }

    /// Makes the commit that a grown schema needs before any row in it, if it needs one.
    async fn reshape(&mut self, state: &Arc<TableState>, cut: &Cut) -> Result<bool> {
        if cut.schema.is_defined() && !state.schema.is_defined() {
            let source_state = SourceState { schema_position: cut.schema_position.clone(), ..state.source.clone() };
            return self.define(state, &cut.schema, source_state).await.map(|()| true);
        }
        if state.schema.growth_to(&cut.schema) == Growth::InPlace {
            return Ok(false);
        }
        tracing::info!(table = state.settings.name, "rewriting the table's files, since a column's type changed");
        let mut replacement = self.begin_replacement(state, &cut.schema).await?;
        replacement.commit.source.schema_position = cut.schema_position.clone();
        replacement.rewrite_all().await?;
        self.replace(replacement).await.map(|()| true)
    }

    /// Spark takes any file older than the first completed commit as committed, so that commit has none.
    pub async fn define(&mut self, state: &TableState, schema: &Arc<Schema>, source_state: SourceState) -> Result<()> {
        self.begin(state, Action::of_writes(&state.settings)).await?;
        self.commit(
            state,
            Commit {
                source: source_state,
                schema: Some(schema.clone()),
                kind: CommitKind::Define,
                ..Commit::default()
            },
        )
        .await
    }

    async fn commit_rows(
        &mut self,
        state: &Arc<TableState>,
        cut: Cut,
        rules: Rules,
        done: &mut Committed,
    ) -> Result<Outcome> {
        let table = self.table.clone();
        let reader = Reader::new(&table, &cut.schema)?;
        let (is_stream, is_replay) = (matches!(rules, Rules::Stream(..)), matches!(rules, Rules::Replay { .. }));
        let batch = Batch::new(cut.schema.clone(), cut.parts);
        let deduplicated = Arc::new(deduplicate::deduplicate(&reader, state, &self.origin, batch, &rules).await?);
        let held = Outcome::Held(deduplicated.held_from.keys().copied().collect());
        let stops_at_letters = state.settings.on_bad_record == OnBadRecord::Stop && !is_replay;
        if let Some((records_before, error)) = first_stop(&deduplicated, stops_at_letters) {
            return if is_stream && records_before > 0 { Ok(Outcome::StopsAfter(records_before)) } else { Err(error) };
        }

        let mut commit = Commit { source: state.source.clone(), ..Commit::default() };
        match rules {
            Rules::Replay { path, .. } => commit.replayed.push(path),
            Rules::Batch(derived) => commit.source.derived = derived,
            Rules::Stream(..) => {}
        }
        if is_stream {
            (commit.source, commit.offsets) = self.origin.advance(state, deduplicated.records());
            if commit.offsets.is_empty() {
                return Ok(held);
            }
            self.origin.remember(&mut commit.source, deduplicated.seen.clone());
        } else if deduplicated.seen != Seen::default() {
            commit.source.seen = Some(Arc::new(deduplicated.seen.clone()));
        }
        if is_stream || cut.schema != state.schema {
            commit.source.schema_position = cut.schema_position;
        }
        if cut.schema != state.schema {
            commit.schema = Some(cut.schema);
        }
        let routes = route::route(&reader, state, &deduplicated).await?;
        let attempt = self.begin(state, Action::of_writes(&state.settings)).await?;
        files::write(&table, state, &attempt, &deduplicated, &routes, &mut commit).await?;
        let chronology = deduplicated.seen.chronology();
        commit.counted =
            counted::store(&table, &attempt, &chronology, &deduplicated.batch, &deduplicated.counted).await?;
        let files = commit.data_files().count();
        self.commit(state, commit).await?;

        let instant = attempt.instant;
        done.instant = instant;
        done.add(&deduplicated, files, routes.probes);
        done.refused_again.extend(deduplicated.dead_letters.iter().filter(|_| is_replay).cloned());
        if is_stream && self.origin.may_scatter_keys(&deduplicated.seen) {
            let (table, state, deduplicated) = (table.clone(), state.clone(), deduplicated.clone());
            let note_keys = move || {
                Sightings::add(&table, &state, instant, &deduplicated);
                Ok(())
            };
            self.table.env().cpu.run(note_keys).await?;
        }
        for group in routes.groups.iter().filter(|_| !state.settings.is_copy_on_write()) {
            if let Some(slice) = &group.slice {
                index::note_log(&table, slice, attempt.instant, group.new_keys.clone()).await?;
            }
        }
        Ok(held)
    }
}

/// The first record at which the table stops: how many come before it, and why it stops.
fn first_stop(deduplicated: &Deduplicated, stops_at_letters: bool) -> Option<(usize, Error)> {
    let records_before = |stop: &Stop| deduplicated.batch.records().take_while(|&at| at != stop.at).count();
    let question = deduplicated.stop.as_ref().map(|stop| (records_before(stop), stop.error.clone()));
    let letter = if stops_at_letters { deduplicated.first_dead_letter() } else { None };
    let letter = letter.map(|(records_before, letter)| (records_before, cut::stopped_by(letter)));
    question.into_iter().chain(letter).min_by_key(|(records_before, _)| *records_before)
}

impl Committed {
    /// The log's line and the metrics of a commit, from one place.
    pub fn report(&self, table: &Table, took: Duration) {
        let (metrics, &Self { records, files, probes, .. }) = (table.storage().metrics(), self);
        if records == 0 {
            return;
        }
        let elapsed_ms = took.as_millis() as u64;
        tracing::debug!(table = table.state().settings.name, records, files, probes, elapsed_ms, "committed");
        metrics.records.inc_by(records as u64);
        metrics.upserts.inc_by(self.upserts);
        metrics.deletes.inc_by(self.deletes);
        metrics.dead_letters.inc_by(self.dead_letters as u64);
        metrics.probes.inc_by(probes as u64);
        metrics.time_commit(took);
    }

    pub fn warn_of_dead_letters(&self, table: &str) {
        if let Some(letter) = &self.first_dead_letter {
            tracing::warn!(table, "{} record(s) became dead letters, the first at {letter}", self.dead_letters);
        }
    }

    fn add(&mut self, deduplicated: &Deduplicated, files: usize, probes: usize) {
        self.records += deduplicated.records().count();
        let upserts = deduplicated.winners.iter().filter(|&&at| deduplicated.is_upsert(at)).count();
        self.upserts += upserts as u64;
        self.deletes += (deduplicated.winners.len() - upserts) as u64;
        self.files += files;
        self.probes += probes;
        self.add_dead_letters(&deduplicated.dead_letters);
        self.superseded.extend(&deduplicated.superseded);
    }

    fn add_dead_letters(&mut self, letters: &[DeadLetter]) {
        self.dead_letters += letters.len();
        self.first_dead_letter = self.first_dead_letter.take().or_else(|| letters.first().map(DeadLetter::describe));
    }
}
