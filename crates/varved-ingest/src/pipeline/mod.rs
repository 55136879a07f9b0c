//! The pipeline of one table.
//!
//! ```text
//! source ──chunks──▶ decoder (all cores) ──▶ buffer ──batch──▶ committer ──plans──▶ compactor
//! ```
//!
//! All stages run at once: one batch fills while another is written. Every queue between them is bounded, so a slow
//! store ends up slowing the fetches from Kafka.

mod buffer;
pub mod cleaner;
mod committer;
mod compactor;
mod group;
mod health;
mod hot;
mod mentions;
pub mod replay;
pub mod sheet;
pub mod source;
mod upsert;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use varved_cdc::Decoder;
use varved_core::changes::ChangeBatch;
use varved_core::config::TableConfig;
use varved_core::env::{Env, Reservation};
use varved_core::{Error, ErrorKind, Result, position};
use varved_table::table::Table;
use varved_table::write::{Committed, Force, Origin, Writer, awaits_end_of_topic};

use crate::source::{Inbox, Message, Progress, Subscription, TopicIdCheck};
use buffer::Buffer;
pub use committer::Committer;
pub use compactor::Compactor;
pub use group::Group;
use health::Health;
pub use hot::Pipelines;
pub use mentions::Mentions;
pub use replay::{Replayed, replay};
pub use upsert::{UpsertOptions, UpsertProgress, check_rows, upsert, upsert_to};

/// Random updates touch every file group, so commits are spaced out to write no more files than this in a second.
const FILES_PER_SECOND: u32 = 200;
/// How often an idle table looks at its ledger, and at the age of its logs.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// How long a record waits for one in another partition, such as a key change's delete, once the topic has no more.
const KEY_CHANGE_WAIT: Duration = Duration::from_secs(10);

/// Why a pipeline ended, if no error ended it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The source has no more.
    Finished,
    Cancelled,
    /// The topic or the table's offsets changed, so it must start again from what is stored.
    Restart,
}

/// A source's message, with its records decoded.
enum Input {
    Changes(Vec<ChangeBatch>),
    Drained(BTreeSet<i32>),
    Last(Result<Ending>),
}

/// `None` if the topic was replaced, so that the records may be another's.
type Job = Option<(Committer, Result<Committed>)>;

struct Pipeline {
    table: Table,
    interval: Duration,
    progress: watch::Sender<Progress>,
    topic_id_check: Option<Arc<dyn TopicIdCheck>>,
    buffer: Buffer,
    health: Health,
    /// It is away while it works on a job.
    committer: Option<Committer>,
    job: JoinSet<Job>,
    job_began: Instant,
    /// Of the records that the committer has: their size, and the source's time of the first.
    in_job: (usize, Option<i64>),
    /// The earliest time for a commit that is not full.
    paced_until: Instant,
    /// When held partitions stop waiting.
    force_at: Option<Instant>,
    /// Set once nothing more is read.
    ending: Option<Result<Ending>>,
    origin: Origin,
    hot_reads: Option<mpsc::Receiver<hot::Request>>,
    /// For those reads: the records that the committer has.
    handed_over: Vec<ChangeBatch>,
}

/// Feeds a table from a subscription. However it ends, what has been read and can be committed is.
pub async fn run(
    table: &Table,
    config: &TableConfig,
    decoder: Arc<Decoder>,
    subscription: Subscription,
    pipelines: Option<&Pipelines>,
    stop: &CancellationToken,
) -> Result<Ending> {
    let Subscription { origin, progress, inbox, topic_id_check } = subscription;
    let (env, max_records) = (table.env(), config.commit_records.unwrap_or(usize::MAX));
    let mut writer = Writer::new(table, origin.clone(), max_records);
    // A table that has stopped to ask about a snapshot asks again at once.
    writer.review(None, &mut Committed::default()).await?;
    let compactor = Arc::new(Compactor::new(table.clone()));
    let mut compacting = JoinSet::new();
    compacting.spawn(compactor.clone().run());
    let mut pipeline = Pipeline {
        table: table.clone(),
        interval: config.commit_interval(),
        progress,
        topic_id_check,
        buffer: Buffer::new(max_records, env.memory.batch_bytes()),
        health: Health::default(),
        committer: Some(Committer::new(writer, compactor)),
        job: JoinSet::new(),
        job_began: Instant::now(),
        in_job: (0, None),
        paced_until: Instant::now(),
        force_at: None,
        ending: None,
        origin,
        hot_reads: pipelines.map(|pipelines| pipelines.join(table)),
        handed_over: Vec::new(),
    };
    pipeline.report(BTreeSet::new());
    let mut cleaning = JoinSet::new();
    cleaning.spawn(cleaner::run(table.clone()));
    let ending = tokio::select! {
        biased;
        Some(failure) = compacting.join_next() => Err(failure.unwrap_or_else(Error::internal)),
        ending = pipeline.run(decoded(inbox, decoder, env.clone()), stop) => ending,
    }?;
    if ending == Ending::Finished {
        cleaning.shutdown().await;
        stop.run_until_cancelled(cleaner::round(table)).await;
    }
    Ok(ending)
}

/// The source's time of the first of some records.
fn source_ms<'a>(mut parts: impl Iterator<Item = &'a ChangeBatch>) -> Option<i64> {
    position::time_ms(parts.next()?.positions.iter().next()?)
}

/// What to show while an error is waited out. A lost race is not worth showing.
fn outage(error: &Error) -> Option<String> {
    (error.kind() == ErrorKind::Unavailable).then(|| error.without_values().to_string())
}

fn ending_of(last: Message) -> Result<Ending> {
    match last {
        Message::End => Ok(Ending::Finished),
        Message::Interrupted => Ok(Ending::Cancelled),
        Message::Failed(error) => Err(error),
        Message::Changed | Message::Records(_) | Message::Drained(_) => Ok(Ending::Restart),
    }
}

fn decoded(inbox: Inbox, decoder: Arc<Decoder>, env: Arc<Env>) -> BoxStream<'static, Input> {
    let jobs = env.cpu.cores().min(8) + 1;
    let messages = stream::unfold(inbox, |mut inbox| async { Some((inbox.next().await, inbox)) });
    let decode = move |message| {
        let (decoder, env) = (decoder.clone(), env.clone());
        async move {
            match message {
                Message::Records(records) => {
                    decoder.decode_on(env, records).await.map_or_else(|error| Input::Last(Err(error)), Input::Changes)
                }
                Message::Drained(held) => Input::Drained(held),
                last => Input::Last(ending_of(last)),
            }
        }
    };
    messages.map(decode).buffered(jobs).boxed()
}

impl Pipeline {
    async fn run(&mut self, mut inputs: BoxStream<'static, Input>, stop: &CancellationToken) -> Result<Ending> {
        let env = self.table.env().clone();
        loop {
            let is_short_of_memory = env.memory.buffers_are_full();
            if let Some(mut committer) = self.committer.take() {
                let must_force = matches!(self.ending, Some(Ok(Ending::Finished))) && committer.held_bytes() > 0;
                if let Some(ending) = self.ending.take_if(|_| self.buffer.is_empty() && !must_force) {
                    if matches!(ending, Ok(Ending::Finished)) {
                        stop.run_until_cancelled(committer.finish_compactions()).await.transpose()?;
                    }
                    return ending;
                }
                let is_pressed =
                    self.ending.is_some() || self.buffer.is_full() || (is_short_of_memory && !self.buffer.is_empty());
                if is_pressed || self.next_job_at() <= Instant::now() {
                    self.start_job(committer);
                } else {
                    self.committer = Some(committer);
                }
            }
            // A table that holds nothing may always take one chunk, so that another's outage cannot starve it.
            let holds_nothing = self.buffer.is_empty() && self.committer.is_some();
            let has_room = !self.buffer.is_full() && (!is_short_of_memory || holds_nothing);
            let next_job_at = self.next_job_at();
            let oldest_ms = self.in_job.1.or_else(|| source_ms(self.buffer.parts()));
            self.table.storage().metrics().hold(self.in_job.0 + self.buffer.bytes(), oldest_ms);
            tokio::select! {
                biased;
                Some(job) = self.job.join_next() => {
                    if let Some(ending) = self.finish_job(job.map_err(Error::internal)?)? {
                        return Ok(ending);
                    }
                }
                () = stop.cancelled(), if self.ending.is_none() => self.ending = Some(Ok(Ending::Cancelled)),
                Some(input) = inputs.next(), if has_room && self.ending.is_none() => self.accept(input),
                () = sleep_until(next_job_at), if self.committer.is_some() => {}
                () = env.memory.until_buffers_full_is(!is_short_of_memory), if !holds_nothing => {}
                Some(request) = async { self.hot_reads.as_mut()?.recv().await } => {
                    let records = self.handed_over.iter().chain(self.buffer.parts()).cloned().collect();
                    // The reader may have left.
                    let _ = request.send((self.origin.clone(), records));
                }
            }
        }
    }

    fn next_job_at(&self) -> Instant {
        let commit_at = self.buffer.since().map(|since| self.paced_until.max(since + self.interval));
        self.force_at.into_iter().fold(commit_at.unwrap_or(self.job_began + IDLE_INTERVAL), Instant::min)
    }

    fn accept(&mut self, input: Input) {
        let memory = &self.table.env().memory;
        match input {
            Input::Changes(parts) => {
                for part in &parts {
                    self.buffer.push(part, memory);
                    if let Some(verdict) = self.health.judge(part) {
                        self.buffer.drop_last(verdict.events, memory);
                        self.ending = Some(Err(verdict.error));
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

    fn start_job(&mut self, mut committer: Committer) {
        let batch = self.buffer.take();
        let bytes: usize = batch.memory.iter().map(Reservation::bytes).sum();
        self.in_job = (self.in_job.0 + bytes, self.in_job.1.or(source_ms(batch.parts.iter())));
        if self.hot_reads.is_some() {
            self.handed_over.extend(batch.parts.iter().cloned());
        }
        let is_last = self.buffer.is_empty() && matches!(self.ending, Some(Ok(Ending::Finished)));
        let has_waited = self.force_at.take_if(|at| self.buffer.is_empty() && *at <= Instant::now()).is_some();
        // Files cannot leave one partition unread, so theirs pile up.
        let is_overfull =
            self.topic_id_check.is_none() && committer.held_bytes() > 2 * self.table.env().memory.batch_bytes();
        let force = match (is_last || is_overfull, has_waited) {
            (true, _) => Force::All,
            (false, true) => Force::Drained,
            (false, false) => Force::No,
        };
        self.job_began = Instant::now();
        let topic_id_check = self.topic_id_check.clone().filter(|_| !batch.parts.is_empty());
        self.job.spawn(async move {
            if let Some(topic_id_check) = topic_id_check
                && topic_id_check.is_topic_replaced().await
            {
                return None;
            }
            let done = committer.work(batch, force).await;
            Some((committer, done))
        });
    }

    fn finish_job(&mut self, job: Job) -> Result<Option<Ending>> {
        let Some((committer, done)) = job.filter(|(committer, _)| !committer.writer.is_overtaken_by_seek()) else {
            return Ok(Some(Ending::Restart));
        };
        self.report(committer.held());
        self.in_job = (committer.held_bytes(), source_ms(committer.held_parts().iter()));
        if self.hot_reads.is_some() {
            self.handed_over = committer.held_parts().to_vec();
        }
        let done = done?;
        let name = &self.table.state().settings.name;
        done.report(&self.table, self.job_began.elapsed());
        if let Some(error) = self.health.judge_commit(name, &done) {
            return Err(error);
        }
        self.paced_until = self.job_began + Duration::from_secs(1) * done.files as u32 / FILES_PER_SECOND;
        self.committer = Some(committer);
        Ok(None)
    }

    fn report(&mut self, held: BTreeSet<i32>) {
        let (state, before) = (self.table.state(), self.progress.borrow().clone());
        let has_moved = |partition| state.source.offsets.get(partition) != before.stored.get(partition);
        if held != before.held || held.iter().any(has_moved) {
            self.force_at = None;
        }
        let wants_drained = awaits_end_of_topic(&state.source.seen());
        if !held.is_empty() {
            tracing::debug!(table = state.settings.name, "partitions {held:?} wait for a record in another");
        }
        self.progress.send_replace(Progress { stored: state.source.offsets.clone(), held, wants_drained });
    }
}
