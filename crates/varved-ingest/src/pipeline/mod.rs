//! The pipeline of one table.
//!
//! ```text
//! source ──chunks──▶ decoder (all cores) ──▶ buffer ──batch──▶ committer ──plans──▶ compactor
//! ```
//!
//! All stages run at once: one batch fills while another is written. Every queue between them is bounded, so a slow
//! store ends up slowing the fetches from Kafka.

mod buffer;
mod hot;
mod input;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use varved_cdc::Decoder;
use varved_core::changes::ChangeBatch;
use varved_core::config::TableConfig;
use varved_core::{Error, Result, position};
use varved_table::table::Table;
use varved_table::write::{Committed, Force, TopicInfo, Writer, awaits_end_of_topic};

use crate::health::HealthCheck;
use crate::job::Ending;
use crate::runtime::{Committer, TableRuntime};
use crate::source::{Progress, Subscription, TopicIdCheck};
use buffer::Buffer;
pub use hot::Pipelines;
use input::Input;

/// Random updates touch every file group, so commits are spaced out to write no more files than this in a second.
const FILES_PER_SECOND: u32 = 200;
/// How often an idle table looks at its ledger, and at the age of its logs.
pub(crate) const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// How long a record waits for one in another partition, such as a key change's delete, once the topic has no more.
const KEY_CHANGE_WAIT: Duration = Duration::from_secs(10);

struct Pipeline {
    table: Table,
    commit_interval: Duration,
    origin: TopicInfo,
    progress: watch::Sender<Progress>,
    /// `None` for a source of files.
    topic_id_check: Option<Arc<dyn TopicIdCheck>>,
    buffer: Buffer,
    health: HealthCheck,
    /// `None` during a commit, whose task owns the committer and hands it back.
    committer: Option<Committer>,
    commit_task: JoinSet<CommitOutcome>,
    commit_started_at: Instant,
    in_flight: InFlight,
    /// The earliest time for a commit that is not full.
    paced_until: Instant,
    /// When held partitions stop waiting for a record in another.
    force_at: Option<Instant>,
    /// Set once nothing more is read.
    ending: Option<Result<Ending>>,
    hot_reads: Option<mpsc::Receiver<hot::Request>>,
}

/// The records that have left the buffer and are not committed yet.
#[derive(Default)]
struct InFlight {
    bytes: usize,
    oldest_source_ms: Option<i64>,
    /// Kept only if there are hot reads.
    parts: Vec<ChangeBatch>,
}

enum CommitOutcome {
    Ended {
        committer: Box<Committer>,
        committed: Result<Committed>,
    },
    /// Nothing was written, since the records may be another topic's.
    TopicReplaced,
}

/// Feeds a table from a subscription. When the source ends or fails, or the job is cancelled, the pipeline first
/// commits what it can.
pub(crate) async fn run(
    mut runtime: TableRuntime,
    config: &TableConfig,
    decoder: Decoder,
    subscription: Subscription,
    pipelines: Option<&Pipelines>,
    cancel: &CancellationToken,
) -> Result<Ending> {
    let Subscription { origin, progress, inbox, topic_id_check } = subscription;
    let table = runtime.table().clone();
    let max_records = config.commit_records.unwrap_or(usize::MAX);
    let mut writer = Writer::new(&table, origin.clone(), max_records);
    // This fails at once while the operator has yet to say whether a second snapshot is whole.
    writer.settle_deferred(None, &mut Committed::default()).await?;
    let mut pipeline = Pipeline {
        table: table.clone(),
        commit_interval: config.commit_interval(),
        origin,
        progress,
        topic_id_check,
        buffer: Buffer::new(max_records, table.env().memory.batch_bytes()),
        health: HealthCheck::default(),
        committer: Some(runtime.start_committer(writer)),
        commit_task: JoinSet::new(),
        commit_started_at: Instant::now(),
        in_flight: InFlight::default(),
        paced_until: Instant::now(),
        force_at: None,
        ending: None,
        hot_reads: pipelines.map(|pipelines| pipelines.register(&table)),
    };
    pipeline.report_progress(BTreeSet::new());
    runtime.start_cleaner();
    let ending = tokio::select! {
        biased;
        failure = runtime.failure() => Err(failure),
        ending = pipeline.run(input::decode(inbox, decoder, table.env().clone()), cancel) => ending,
    }?;
    if ending == Ending::Finished {
        cancel.run_until_cancelled(runtime.finish_cleaning()).await;
    }
    Ok(ending)
}

/// When the first of these records was written in the source database.
pub(crate) fn first_source_ms<'a>(parts: impl IntoIterator<Item = &'a ChangeBatch>) -> Option<i64> {
    position::time_ms(parts.into_iter().next()?.positions.iter().next()?)
}

impl Pipeline {
    async fn run(&mut self, mut inputs: BoxStream<'static, Input>, cancel: &CancellationToken) -> Result<Ending> {
        let env = self.table.env().clone();
        loop {
            let is_short_of_memory = env.memory.buffers_are_full();
            if let Some(mut committer) = self.committer.take() {
                let must_commit_held = self.has_read_all() && committer.held().bytes() > 0;
                if self.buffer.is_empty()
                    && !must_commit_held
                    && let Some(ending) = self.ending.take()
                {
                    if matches!(ending, Ok(Ending::Finished)) {
                        cancel.run_until_cancelled(committer.finish_compactions()).await.transpose()?;
                    }
                    return ending;
                }
                let is_urgent =
                    self.ending.is_some() || self.buffer.is_full() || (is_short_of_memory && !self.buffer.is_empty());
                if is_urgent || self.next_commit_at() <= Instant::now() {
                    self.start_commit(committer);
                } else {
                    self.committer = Some(committer);
                }
            }
            // A table with an empty buffer and no commit running may take one chunk even when memory is short, so that
            // another table's outage cannot starve it.
            let is_idle = self.buffer.is_empty() && self.committer.is_some();
            let has_room = !self.buffer.is_full() && (!is_short_of_memory || is_idle);
            let next_commit_at = self.next_commit_at();
            self.update_metrics();
            tokio::select! {
                biased;
                Some(outcome) = self.commit_task.join_next() => {
                    if let Some(ending) = self.finish_commit(outcome.map_err(Error::internal)?)? {
                        return Ok(ending);
                    }
                }
                () = cancel.cancelled(), if self.ending.is_none() => self.ending = Some(Ok(Ending::Cancelled)),
                Some(input) = inputs.next(), if has_room && self.ending.is_none() => self.accept(input),
                () = sleep_until(next_commit_at), if self.committer.is_some() => {}
                () = env.memory.until_buffers_full_is(!is_short_of_memory), if !is_idle => {}
                Some(request) = async { self.hot_reads.as_mut()?.recv().await } => self.answer_hot_read(request),
            }
        }
    }

    fn has_read_all(&self) -> bool {
        matches!(self.ending, Some(Ok(Ending::Finished)))
    }

    /// When the committer is next due, with a batch or for an idle table's checks.
    fn next_commit_at(&self) -> Instant {
        let due_at = match self.buffer.oldest_arrival() {
            Some(arrived_at) => self.paced_until.max(arrived_at + self.commit_interval),
            None => self.commit_started_at + IDLE_INTERVAL,
        };
        self.force_at.map_or(due_at, |force_at| force_at.min(due_at))
    }

    fn accept(&mut self, input: Input) {
        let memory = &self.table.env().memory;
        match input {
            Input::Changes(parts) => {
                for part in &parts {
                    self.buffer.push(part, memory);
                    if let Err(too_many) = self.health.check_decoded(&self.table.state().settings, part) {
                        self.buffer.drop_newest(too_many.events_to_leave, memory);
                        self.ending = Some(Err(too_many.error));
                        return;
                    }
                }
            }
            Input::Drained(held) if held == self.progress.borrow().held => {
                self.force_at.get_or_insert(Instant::now() + KEY_CHANGE_WAIT);
            }
            Input::Drained(_) => {}
            Input::Last(ending) => self.ending = Some(ending),
        }
    }

    fn start_commit(&mut self, mut committer: Committer) {
        let batch = self.buffer.take();
        self.in_flight.bytes += batch.bytes();
        self.in_flight.oldest_source_ms = self.in_flight.oldest_source_ms.or(first_source_ms(&batch.parts));
        if self.hot_reads.is_some() {
            self.in_flight.parts.extend(batch.parts.iter().cloned());
        }
        let force = self.choose_force(&committer);
        self.commit_started_at = Instant::now();
        let topic_id_check = self.topic_id_check.clone();
        self.commit_task.spawn(async move {
            if !batch.parts.is_empty()
                && let Some(topic_id_check) = topic_id_check
                && topic_id_check.is_topic_replaced().await
            {
                return CommitOutcome::TopicReplaced;
            }
            let committed = committer.commit(batch, force).await;
            CommitOutcome::Ended { committer: Box::new(committer), committed }
        });
    }

    /// Whether the next commit stops holding records back for one in another partition.
    fn choose_force(&mut self, committer: &Committer) -> Force {
        let is_last = self.buffer.is_empty() && self.has_read_all();
        let has_waited = self.buffer.is_empty() && self.force_at.is_some_and(|at| at <= Instant::now());
        if has_waited {
            self.force_at = None;
        }
        // A file source cannot pause a partition as Kafka can, so records that wait for a key change's delete pile up.
        // Stop waiting once they fill two batches.
        let is_overfull =
            self.topic_id_check.is_none() && committer.held().bytes() > 2 * self.table.env().memory.batch_bytes();
        if is_last || is_overfull {
            Force::All
        } else if has_waited {
            Force::Drained
        } else {
            Force::No
        }
    }

    /// Takes the committer back. Returns why the pipeline must end, if it must.
    fn finish_commit(&mut self, outcome: CommitOutcome) -> Result<Option<Ending>> {
        let CommitOutcome::Ended { committer, committed } = outcome else { return Ok(Some(Ending::Restart)) };
        if committer.writer.is_overtaken_by_seek() {
            return Ok(Some(Ending::Restart));
        }
        let held = committer.held();
        self.in_flight = InFlight {
            bytes: held.bytes(),
            oldest_source_ms: first_source_ms(&held.parts),
            parts: if self.hot_reads.is_some() { held.parts.clone() } else { Vec::new() },
        };
        self.report_progress(committer.held_partitions());
        let committed = committed?;
        committed.report(&self.table, self.commit_started_at.elapsed());
        self.health.check_commit(&self.table.state(), &committed)?;
        self.paced_until = self.commit_started_at + Duration::from_secs(1) * committed.files as u32 / FILES_PER_SECOND;
        self.committer = Some(*committer);
        Ok(None)
    }

    /// Tells the source what is stored, and which partitions to pause.
    fn report_progress(&mut self, held: BTreeSet<i32>) {
        let state = self.table.state();
        let before = self.progress.borrow().clone();
        let has_moved = |partition| state.source.offsets.get(partition) != before.stored.get(partition);
        if held != before.held || held.iter().any(has_moved) {
            self.force_at = None;
        }
        let wants_drained = self.in_flight.bytes > 0 || awaits_end_of_topic(&state.source.seen());
        if !held.is_empty() {
            tracing::debug!(table = state.settings.name, "partitions {held:?} wait for a record in another");
        }
        let stored = state.source.offsets.clone();
        self.progress.send_replace(Progress { stored, held, wants_drained, joins_partitions: false });
    }

    fn update_metrics(&self) {
        let oldest_source_ms = self.in_flight.oldest_source_ms.or_else(|| first_source_ms(self.buffer.parts()));
        self.table.storage().metrics().set_buffered(self.in_flight.bytes + self.buffer.bytes(), oldest_source_ms);
    }

    fn answer_hot_read(&self, request: hot::Request) {
        let records = self.in_flight.parts.iter().chain(self.buffer.parts()).cloned().collect();
        // The reader may have left.
        let _ = request.send(hot::Uncommitted { origin: self.origin.clone(), records });
    }
}
