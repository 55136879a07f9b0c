//! The pipeline of a group: tables that commit in one entry, cut only where the source's transactions are complete.
//!
//! This file takes the records in. `cutter` finds the cuts, from the records' stamps and Debezium's transaction topic,
//! and `commit` writes them. A source transaction that is larger than memory is written in parts, and still committed
//! once.

mod commit;
mod cutter;
mod input;
mod member;
mod queue;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use varved_cdc::{Boundary, Decoder, TransactionStamp};
use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::{Config, TableConfig};
use varved_core::env::Env;
use varved_core::{Error, Result};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::table::Transaction;
use varved_table::write::Writer;

use crate::health::HealthCheck;
use crate::job::Ending;
use crate::pipeline::IDLE_INTERVAL;
use crate::runtime::{Backlog, TableRuntime};
use crate::source::{Progress, Subscription};
use commit::Flush;
use cutter::{Cutter, Tick};
use input::{GroupEvent, Input, Inputs};
use member::Member;
use tally::Need;

const TICK: Duration = Duration::from_secs(1);
/// Only reading on can show that a record is lost, so no partition is paused for longer than this after a write.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Debezium makes the transaction topic with its first transaction, and we look for new topics every few seconds.
const TOPIC_TIMEOUT: Duration = Duration::from_secs(15);

/// An index into a group's list of topics.
type TopicNumber = usize;
const TRANSACTION_TOPIC: TopicNumber = 0;

pub(crate) struct Group {
    name: String,
    config: Arc<Config>,
    env: Arc<Env>,
    /// The transaction topic, and then the tables' topics as they become known.
    topics: Vec<String>,
    /// The other names that a topic may turn out to have, while only transactions have told of it.
    alternative_names: BTreeMap<String, TopicNumber>,
    members: BTreeMap<TopicNumber, Member>,
    runtimes: Vec<TableRuntime>,
    inputs: Inputs,
    /// `None` until the transaction topic is subscribed to.
    boundaries_progress: Option<watch::Sender<Progress>>,
    boundaries_stored: Offsets,
    /// Since when records have waited for a transaction topic that is not there.
    topic_missing_since: Option<Instant>,
    cutter: Cutter,
    transaction: Transaction,
    /// Whether `transaction` holds uncommitted records that have left memory.
    has_spilled: bool,
    commit_interval: Duration,
    commit_at: Option<Instant>,
    /// When a search for a cut last found none worth writing.
    searched_in_vain_at: Option<Instant>,
    /// When a search that was put off is due.
    search_at: Option<Instant>,
    /// Whether records that cannot be committed yet took much of the memory, when the sources were last told.
    is_held_up: bool,
    tick_at: Instant,
    written_at: Instant,
    planned_at: Instant,
}

impl Group {
    pub fn new(name: &str, transaction_topic: &str, config: Arc<Config>, env: Arc<Env>) -> Self {
        let tables = config.tables.iter().filter(|table| table.group.as_deref() == Some(name));
        Self {
            name: name.into(),
            commit_interval: tables.map(TableConfig::commit_interval).min().unwrap_or(TICK),
            config,
            env,
            topics: vec![transaction_topic.into()],
            alternative_names: BTreeMap::new(),
            members: BTreeMap::new(),
            runtimes: Vec::new(),
            inputs: Inputs::default(),
            boundaries_progress: None,
            boundaries_stored: Offsets::new(),
            topic_missing_since: None,
            cutter: Cutter::default(),
            transaction: Transaction::default(),
            has_spilled: false,
            commit_at: None,
            searched_in_vain_at: None,
            search_at: None,
            is_held_up: false,
            tick_at: Instant::now(),
            written_at: Instant::now(),
            planned_at: Instant::now(),
        }
    }

    /// A topic that is new gets the next number.
    fn number_of(&mut self, topic: &str) -> TopicNumber {
        if let Some(number) = self.alternative_names.remove(topic) {
            self.topics[number] = topic.into();
        }
        if let Some(number) = self.topics.iter().position(|known| known == topic) {
            return number;
        }
        let number = self.topics.len();
        self.topics.push(topic.into());
        self.cutter.set_inactive(number);
        number
    }

    /// The topic of a source table that a transaction names, if that table is in this group.
    fn number_of_collection(&mut self, collection: &str) -> Option<TopicNumber> {
        let mut names = self.config.topics_in_group(&self.name, collection);
        if let Some(known) = names.iter().find_map(|name| self.topics.iter().position(|topic| topic == name)) {
            return Some(known);
        }
        let number = self.number_of(names.first()?);
        self.alternative_names.extend(names.drain(1..).map(|name| (name, number)));
        Some(number)
    }

    /// Notes that a topic exists, though its table is not open yet.
    pub fn expect(&mut self, topic: &str) {
        let number = self.number_of(topic);
        self.cutter.add_topic(number, &Offsets::new(), &SourceState::default());
    }

    pub fn add_table(
        &mut self,
        mut runtime: TableRuntime,
        config: &TableConfig,
        decoder: Decoder,
        subscription: Subscription,
    ) {
        let Subscription { origin, progress, inbox, topic_id_check } = subscription;
        let table = runtime.table().clone();
        let state = table.state();
        let topic = self.number_of(&state.settings.topic);
        self.cutter.add_topic(topic, &origin.starts, &state.source);
        self.inputs.add(topic, inbox, decoder, self.env.clone());
        progress.send_modify(|progress| progress.joins_partitions = true);
        let committer = runtime.start_committer(Writer::for_batches(&table));
        runtime.start_cleaner();
        self.runtimes.push(runtime);
        let member = Member {
            table,
            origin,
            progress,
            topic_id_check,
            max_records: config.commit_records.unwrap_or(usize::MAX),
            health: HealthCheck::default(),
            committer,
            waiting: Vec::new(),
            staging: None,
            backlog: Backlog::Unknown,
            own_transaction: state.source.seen().reload.is_some().then(Transaction::default),
        };
        self.members.insert(topic, member);
    }

    pub fn add_transaction_topic(&mut self, decoder: Decoder, subscription: Subscription) {
        let Subscription { origin, progress, inbox, .. } = subscription;
        self.cutter.add_topic(TRANSACTION_TOPIC, &origin.starts, &SourceState::default());
        self.inputs.add(TRANSACTION_TOPIC, inbox, decoder, self.env.clone());
        self.boundaries_progress = Some(progress);
    }

    pub fn has_tables(&self) -> bool {
        !self.members.is_empty()
    }

    /// Whether a table has no stored place in the transaction topic yet.
    pub fn has_new_table(&self) -> bool {
        self.members.values().any(|member| member.table.state().source.boundaries.is_empty())
    }

    /// Whether every topic that the group was given has ended.
    pub fn has_read_all(&self) -> bool {
        self.inputs.is_empty()
    }

    /// Nothing is lost if the call is dropped.
    pub async fn next_event(&mut self) -> GroupEvent {
        let commit_at = self.commit_at.filter(|&at| at > Instant::now());
        let wake_at = [commit_at, self.search_at].into_iter().flatten().fold(self.tick_at, Instant::min);
        tokio::select! {
            biased;
            failure = TableRuntime::first_failure(&mut self.runtimes) => GroupEvent::TaskFailed(failure),
            event = self.inputs.next(), if !self.inputs.is_empty() => event.unwrap_or(GroupEvent::Wake),
            () = sleep_until(wake_at) => GroupEvent::Wake,
        }
    }

    /// Returns why the pipeline must end, if it must.
    pub async fn handle(&mut self, event: GroupEvent) -> Result<Option<Ending>> {
        match event {
            GroupEvent::Input(topic, Input::Changes(parts, stamps)) => self.accept_changes(topic, parts, &stamps)?,
            GroupEvent::Input(_, Input::Boundaries(boundaries)) => self.accept_boundaries(boundaries)?,
            GroupEvent::Input(topic, Input::Drained(held)) => self.accept_drained(topic, &held),
            GroupEvent::Input(topic, Input::Last(Ok(Ending::Finished))) => self.cutter.set_inactive(topic),
            GroupEvent::Input(topic, Input::Last(ending)) => {
                let ending = ending.map_err(|error| match self.members.get(&topic) {
                    Some(member) => member.blame(error),
                    None => error,
                });
                self.flush(Flush::All).await?;
                return ending.map(Some);
            }
            GroupEvent::TaskFailed(error) => {
                self.flush(Flush::All).await?;
                return Err(error);
            }
            GroupEvent::Wake => {}
        }
        if self.tick_at <= Instant::now() {
            self.tick(Tick::Regular)?;
            if self.planned_at.elapsed() >= IDLE_INTERVAL {
                self.planned_at = Instant::now();
                self.plan_compactions().await?;
            }
            if self.members.values().any(Member::is_overtaken) {
                return Ok(Some(Ending::Restart));
            }
        }
        self.flush(Flush::Due).await
    }

    fn accept_changes(
        &mut self,
        topic: TopicNumber,
        parts: Vec<ChangeBatch>,
        stamps: &[TransactionStamp],
    ) -> Result<()> {
        let mut stamps = stamps.iter();
        for part in parts {
            let member = self.members.get_mut(&topic).ok_or_else(|| Error::internal("records have no table"))?;
            if let Err(too_many) = member.health.check_decoded(&member.table.state().settings, &part) {
                return Err(member.blame(too_many.error));
            }
            member.push(part.clone());
            for ((row, event), stamp) in part.events.iter().enumerate().zip(&mut stamps) {
                let is_flat = event.is_flat && matches!(event.op, Op::Upsert | Op::Delete);
                if stamp.transaction.is_none() && (stamp.is_change || is_flat) {
                    return Err(Error::input(format!(
                        "{} partition {} offset {} names no transaction; a group needs Debezium's envelopes, with \
                         `provide.transaction.metadata=true`, which also makes the topic {}",
                        self.topics[topic], event.partition, event.offset, self.topics[TRANSACTION_TOPIC]
                    )));
                }
                if let Some(uncounted) = self.cutter.push(topic, event, stamp) {
                    return Err(self.uncounted_error(uncounted));
                }
                if event.op == Op::Truncate
                    && let Some(transaction) = stamp.transaction
                    && self.members[&topic].has_truncated_since(part.position(row))
                {
                    self.cutter.set_overtaken(transaction);
                }
            }
        }
        self.commit_at.get_or_insert(Instant::now() + self.commit_interval);
        Ok(())
    }

    fn accept_boundaries(&mut self, boundaries: Vec<Result<Boundary, String>>) -> Result<()> {
        for boundary in boundaries {
            let boundary = match boundary {
                Ok(boundary) => boundary,
                Err(cause) => {
                    tracing::warn!("passing over {} {cause}", self.topics[TRANSACTION_TOPIC]);
                    continue;
                }
            };
            let mut needs = Vec::new();
            for (collection, records) in &boundary.counts {
                if let Some(topic) = self.number_of_collection(collection) {
                    needs.push(Need { topic, records: *records });
                }
            }
            if let Some(uncounted) = self.cutter.push_boundary(&boundary, needs) {
                return Err(self.uncounted_error(uncounted));
            }
        }
        Ok(())
    }

    fn accept_drained(&mut self, topic: TopicNumber, held: &BTreeSet<i32>) {
        self.cutter.set_drained(topic, held);
        if let Some(member) = self.members.get_mut(&topic) {
            let is_all_committed = held.is_empty() && member.waiting.is_empty();
            member.backlog = if is_all_committed { Backlog::Empty } else { Backlog::Unknown };
        }
    }

    fn uncounted_error(&self, topic: TopicNumber) -> Error {
        Error::input(format!(
            "{} does not count the records of {}; a group's topics must keep Debezium's names, <prefix>.<schema>.<table>",
            self.topics[TRANSACTION_TOPIC], self.topics[topic]
        ))
    }

    fn tick(&mut self, tick: Tick) -> Result<()> {
        self.tick_at = Instant::now() + TICK;
        self.require_transaction_topic(tick)?;
        let given_up = self.cutter.tick(tick);
        if given_up > 0 {
            tracing::warn!(
                group = self.name,
                "{given_up} transaction(s) lack records that are no longer in Kafka, so the next commit takes all later ones too"
            );
        }
        self.report_progress();
        Ok(())
    }

    /// Fails once records have waited too long for a transaction topic that is not there.
    fn require_transaction_topic(&mut self, tick: Tick) -> Result<()> {
        if self.boundaries_progress.is_some() || self.cutter.oldest_without_end_ms().is_none() {
            self.topic_missing_since = None;
            return Ok(());
        }
        let missing_since = self.topic_missing_since.get_or_insert_with(Instant::now);
        // Files may have the topic at their very end, so only Kafka has a timeout.
        let reads_kafka = self.members.values().any(|member| member.topic_id_check.is_some());
        if tick == Tick::Last || (reads_kafka && missing_since.elapsed() > TOPIC_TIMEOUT) {
            return Err(Error::input(format!(
                "the transaction topic {} is missing; give the connector `provide.transaction.metadata=true`, or set `transaction_topic`",
                self.topics[TRANSACTION_TOPIC]
            )));
        }
        Ok(())
    }

    /// Tells the sources what is stored, and which partitions to pause.
    fn report_progress(&mut self) {
        self.is_held_up = self.lacks_memory_for_incomplete();
        let may_pause = self.is_held_up && self.written_at.elapsed() < LONGEST_PAUSE;
        for (&topic, member) in &self.members {
            member.report_progress(if may_pause { self.cutter.partitions_ahead(topic) } else { BTreeSet::new() });
        }
        if let Some(progress) = &self.boundaries_progress {
            let held = self.cutter.boundary_partitions_ahead();
            let stored = self.boundaries_stored.clone();
            progress.send_replace(Progress { stored, held, wants_drained: true, joins_partitions: false });
        }
    }

    /// Commits all that is complete, for a job that is cancelled.
    pub async fn cancel(&mut self) -> Result<Ending> {
        Ok(self.flush(Flush::All).await?.unwrap_or(Ending::Cancelled))
    }

    /// Commits all that is complete, and then compacts and cleans, for a source that has no more records.
    pub async fn finish(&mut self) -> Result<Ending> {
        self.tick(Tick::Last)?;
        if let Some(ending) = self.flush(Flush::All).await? {
            return Ok(ending);
        }
        if self.has_spilled {
            return Err(Error::input(
                "the records end inside a transaction that is larger than memory, so nothing since its start is committed",
            ));
        }
        let left = self.cutter.waiting_records();
        if left > 0 {
            tracing::warn!(
                group = self.name,
                "{left} record(s) wait for the rest of a transaction, and are left for the next run"
            );
        }
        for member in self.members.values_mut() {
            tokio::select! {
                biased;
                failure = TableRuntime::first_failure(&mut self.runtimes) => return Err(failure),
                finished = member.committer.finish_compactions() => finished.map_err(|error| member.blame(error))?,
            }
        }
        for runtime in &mut self.runtimes {
            runtime.finish_cleaning().await;
        }
        Ok(Ending::Finished)
    }
}
