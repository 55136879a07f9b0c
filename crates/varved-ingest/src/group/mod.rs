//! The pipeline of a group: tables that commit in one entry, cut only where the source's transactions are complete.
//!
//! `cutter` finds the cuts, from the records' stamps and Debezium's transaction topic, and `store` writes them. A source
//! transaction that is larger than memory is written in parts, and still committed once.

mod cutter;
mod lane;
mod member;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream, SelectAll};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use varved_cdc::{Boundary, Decoder, Stamp};
use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::{Config, TableConfig};
use varved_core::env::Env;
use varved_core::{Error, Result};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::table::{Table, Transaction};
use varved_table::write::Writer;

use crate::source::{Inbox, Message, Progress, Subscription};
use crate::{Committer, Compactor, Ending, IDLE_INTERVAL, cleaner};
use cutter::{BOUNDARIES, Cutter};
use member::Member;

const TICK: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// Debezium makes the transaction topic with its first transaction, and we look for new topics every few seconds.
const TOPIC_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Group {
    name: String,
    config: Arc<Config>,
    env: Arc<Env>,
    /// The transaction topic, and then the tables' topics as they become known.
    topics: Vec<String>,
    /// The second name that a topic may have, with its number, while only transactions have told of it.
    other_names: BTreeMap<String, usize>,
    members: BTreeMap<usize, Member>,
    inputs: SelectAll<BoxStream<'static, Event>>,
    boundaries_progress: Option<watch::Sender<Progress>>,
    boundaries_stored: Offsets,
    /// Since when records have waited for a transaction topic that is not there.
    lacking_since: Option<Instant>,
    cutter: Cutter,
    transaction: Transaction,
    /// Whether that holds records which have left memory.
    is_open: bool,
    /// Compactors and janitors.
    upkeep: JoinSet<Error>,
    interval: Duration,
    due_at: Option<Instant>,
    stored_at: Instant,
    tick_at: Instant,
    planned_at: Instant,
}

pub struct Event(usize, Input);

enum Input {
    Changes(Vec<ChangeBatch>, Vec<Stamp>),
    Boundaries(Vec<Result<Boundary, String>>),
    Drained(BTreeSet<i32>),
    Last(Result<Ending>),
    Time,
}

fn decoded(topic: usize, inbox: Inbox, decoder: Decoder, env: Arc<Env>) -> BoxStream<'static, Event> {
    let (decoder, jobs) = (Arc::new(decoder), env.cpu.cores().min(4));
    let next = |inbox: Option<Inbox>| async {
        let mut inbox = inbox?;
        let message = inbox.next().await;
        let goes_on = matches!(message, Message::Records(_) | Message::Drained(_));
        Some((message, goes_on.then_some(inbox)))
    };
    let decode = move |message| {
        let (decoder, env) = (decoder.clone(), env.clone());
        async move {
            let records = match message {
                Message::Records(records) => records,
                Message::Drained(held) => return Input::Drained(held),
                last => return Input::Last(super::ending_of(last)),
            };
            decoder.fetch_schemas(&env, &records).await;
            let decoded = env.cpu.run(move || match topic {
                BOUNDARIES => Ok(Input::Boundaries(decoder.boundaries(&records))),
                _ => decoder
                    .decode(&records)
                    .map(|changes| (decoder.stamps(&records, &changes), changes))
                    .map(|(stamps, changes)| Input::Changes(changes, stamps)),
            });
            decoded.await.unwrap_or_else(|error| Input::Last(Err(error)))
        }
    };
    stream::unfold(Some(inbox), next).map(decode).buffered(jobs).map(move |input| Event(topic, input)).boxed()
}

impl Group {
    pub fn new(name: &str, transaction_topic: &str, config: Arc<Config>, env: Arc<Env>) -> Self {
        let intervals =
            config.tables.iter().filter(|table| table.group.as_deref() == Some(name)).map(TableConfig::commit_interval);
        Self {
            name: name.into(),
            interval: intervals.min().unwrap_or(TICK),
            config,
            env,
            topics: vec![transaction_topic.into()],
            other_names: BTreeMap::new(),
            members: BTreeMap::new(),
            inputs: SelectAll::new(),
            boundaries_progress: None,
            boundaries_stored: Offsets::new(),
            lacking_since: None,
            cutter: Cutter::default(),
            transaction: Transaction::default(),
            is_open: false,
            upkeep: JoinSet::new(),
            due_at: None,
            stored_at: Instant::now(),
            tick_at: Instant::now(),
            planned_at: Instant::now(),
        }
    }

    fn number_of(&mut self, topic: &str) -> usize {
        if let Some(number) = self.other_names.remove(topic) {
            self.topics[number] = topic.into();
        }
        self.topics.iter().position(|known| known == topic).unwrap_or_else(|| {
            self.cutter.silence(self.topics.len());
            self.topics.push(topic.into());
            self.topics.len() - 1
        })
    }

    /// The number of the topic of a table that a transaction names, if that is in this group.
    fn number_of_collection(&mut self, collection: &str) -> Option<usize> {
        let mut names = self.config.topics_in_group(&self.name, collection);
        if let Some(known) = names.iter().find_map(|name| self.topics.iter().position(|topic| topic == name)) {
            return Some(known);
        }
        let number = self.number_of(names.first()?);
        self.other_names.extend(names.drain(1..).map(|name| (name, number)));
        Some(number)
    }

    /// Notes that a topic exists, though its table is not open yet.
    pub fn expect(&mut self, topic: &str) {
        let number = self.number_of(topic);
        self.cutter.add_topic(number, &Offsets::new(), &SourceState::default());
    }

    pub fn add_table(&mut self, table: Table, config: &TableConfig, decoder: Decoder, subscription: Subscription) {
        let (state, Subscription { origin, progress, inbox, topic_id_check }) = (table.state(), subscription);
        let (topic, compactor) = (self.number_of(&state.settings.topic), Arc::new(Compactor::new(table.clone())));
        self.cutter.add_topic(topic, &origin.starts, &state.source);
        self.inputs.push(decoded(topic, inbox, decoder, self.env.clone()));
        self.upkeep.spawn(compactor.clone().run());
        let cleaning = cleaner::run(table.clone());
        self.upkeep.spawn(async {
            cleaning.await;
            Error::internal("a janitor has ended")
        });
        let (committer, max_records) =
            (Committer::new(Writer::for_batches(&table), compactor), config.commit_records.unwrap_or(usize::MAX));
        let (health, waiting, staging) = Default::default();
        self.members.insert(
            topic,
            Member {
                table,
                origin,
                progress,
                topic_id_check,
                max_records,
                health,
                committer,
                waiting,
                staging,
                is_drained: false,
            },
        );
    }

    pub fn add_transaction_topic(
        &mut self,
        decoder: Decoder,
        Subscription { origin, progress, inbox, .. }: Subscription,
    ) {
        self.cutter.add_topic(BOUNDARIES, &origin.starts, &SourceState::default());
        self.inputs.push(decoded(BOUNDARIES, inbox, decoder, self.env.clone()));
        self.boundaries_progress = Some(progress);
    }

    pub fn tables(&self) -> Vec<Table> {
        self.members.values().map(|member| member.table.clone()).collect()
    }

    /// Whether every topic that it was given has ended.
    pub fn has_read_all(&self) -> bool {
        self.inputs.is_empty()
    }

    /// Nothing is lost if it is dropped.
    pub async fn next_event(&mut self) -> Event {
        let wake_at = self.due_at.filter(|at| *at > Instant::now()).map_or(self.tick_at, |at| at.min(self.tick_at));
        tokio::select! {
            Some(failure) = self.upkeep.join_next() => Event(BOUNDARIES, Input::Last(Err(failure.unwrap_or_else(Error::internal)))),
            event = self.inputs.next(), if !self.inputs.is_empty() => event.unwrap_or(Event(BOUNDARIES, Input::Time)),
            () = sleep_until(wake_at) => Event(BOUNDARIES, Input::Time),
        }
    }

    /// Returns why the pipeline must end, if it must.
    pub async fn handle(&mut self, Event(topic, input): Event) -> Result<Option<Ending>> {
        match input {
            Input::Changes(parts, stamps) => self.accept(topic, parts, &stamps)?,
            Input::Boundaries(boundaries) => self.accept_boundaries(boundaries)?,
            Input::Drained(held) => {
                self.cutter.drained(topic, &held);
                if let Some(member) = self.members.get_mut(&topic) {
                    member.is_drained = held.is_empty() && member.waiting.is_empty();
                }
            }
            Input::Last(Ok(Ending::Finished)) => self.cutter.silence(topic),
            Input::Last(ending) => {
                let ending = ending.map_err(|error| match self.members.get(&topic) {
                    Some(member) => member.blamed(error),
                    None => error,
                });
                return self.store_due(true).await.and(ending.map(Some));
            }
            Input::Time => {}
        }
        if self.tick_at <= Instant::now() {
            self.tick(false)?;
            if self.planned_at.elapsed() >= IDLE_INTERVAL {
                self.planned_at = Instant::now();
                self.plan_compactions().await?;
            }
            if self.members.values().any(Member::is_overtaken) {
                return Ok(Some(Ending::Restart));
            }
        }
        self.store_due(false).await
    }

    fn accept(&mut self, topic: usize, parts: Vec<ChangeBatch>, stamps: &[Stamp]) -> Result<()> {
        let (mut stamps, name) = (stamps.iter(), self.topics[topic].clone());
        for part in parts {
            let member = self.members.get_mut(&topic).ok_or_else(|| Error::internal("records have no table"))?;
            if let Some(verdict) = member.health.judge(&part) {
                return Err(member.blamed(verdict.error));
            }
            member.is_drained = false;
            member.waiting.push((part.clone(), self.env.memory.reserve(part.bytes())));
            for (event, stamp) in part.events.iter().zip(&mut stamps) {
                let is_flat = event.is_flat && matches!(event.op, Op::Upsert | Op::Delete);
                if stamp.transaction.is_none() && (stamp.is_change || is_flat) {
                    return Err(Error::input(format!(
                        "{name} partition {} offset {} names no transaction; a group needs Debezium's envelopes, with \
                         `provide.transaction.metadata=true`, which also makes the topic {}",
                        event.partition, event.offset, self.topics[BOUNDARIES]
                    )));
                }
                let follows = matches!(event.op, Op::Tombstone | Op::Skip);
                let unlisted = self.cutter.push(topic, (event.partition, event.offset), stamp, follows);
                self.refuse_unlisted(unlisted)?;
            }
        }
        self.due_at.get_or_insert(Instant::now() + self.interval);
        Ok(())
    }

    fn accept_boundaries(&mut self, boundaries: Vec<Result<Boundary, String>>) -> Result<()> {
        for boundary in boundaries {
            let Ok(boundary) =
                boundary.inspect_err(|cause| tracing::warn!("passing over {} {cause}", self.topics[BOUNDARIES]))
            else {
                continue;
            };
            let mut needs = Vec::new();
            for (collection, count) in &boundary.counts {
                needs.extend(self.number_of_collection(collection).map(|topic| (topic, *count)));
            }
            let unlisted = self.cutter.push_boundary(&boundary, needs);
            self.refuse_unlisted(unlisted)?;
        }
        Ok(())
    }

    fn refuse_unlisted(&self, topic: Option<usize>) -> Result<()> {
        topic.map_or(Ok(()), |topic| {
            Err(Error::input(format!(
                "{} does not count the records of {}; a group's topics must keep Debezium's names, <prefix>.<schema>.<table>",
                self.topics[BOUNDARIES], self.topics[topic]
            )))
        })
    }

    fn tick(&mut self, is_last: bool) -> Result<()> {
        self.tick_at = Instant::now() + TICK;
        let is_lacking = self.boundaries_progress.is_none() && self.cutter.waits_for_an_end().is_some();
        self.lacking_since = is_lacking.then(|| self.lacking_since.unwrap_or_else(Instant::now));
        // Files may have it at their very end.
        let is_live = self.members.values().any(|member| member.topic_id_check.is_some());
        if self.lacking_since.is_some_and(|since| is_last || (is_live && since.elapsed() > TOPIC_TIMEOUT)) {
            return Err(Error::input(format!(
                "the transaction topic {} is missing; give the connector `provide.transaction.metadata=true`, or set `transaction_topic`",
                self.topics[BOUNDARIES]
            )));
        }
        let given_up = self.cutter.tick(is_last);
        if given_up > 0 {
            tracing::warn!(
                group = self.name,
                "{given_up} transaction(s) lack records that are no longer in Kafka, and are committed without them"
            );
        }
        self.report();
        Ok(())
    }

    fn report(&self) {
        // Only reading on can show that a record is lost, so no partition is held back for long.
        let (is_short, wants_drained) = (self.is_short_of_memory() && self.stored_at.elapsed() < LONGEST_HOLD, true);
        for (&topic, member) in &self.members {
            let bytes = member.waiting.iter().map(|(_, memory)| memory.bytes()).sum();
            member.table.storage().metrics().hold(bytes, super::source_ms(member.waiting.iter().map(|(part, _)| part)));
            let stored = member.table.state().source.offsets.clone();
            member.progress.send_replace(Progress { stored, held: self.cutter.ahead(topic, is_short), wants_drained });
        }
        if let Some(progress) = &self.boundaries_progress {
            progress.send_replace(Progress {
                stored: self.boundaries_stored.clone(),
                held: self.cutter.ahead(BOUNDARIES, is_short),
                wants_drained,
            });
        }
    }

    /// Commits all that is complete. `has_ended` says that the source has no more, and not just that we stop.
    pub async fn finish(&mut self, has_ended: bool) -> Result<Ending> {
        if has_ended {
            self.tick(true)?;
        }
        if let Some(ending) = self.store_due(true).await? {
            return Ok(ending);
        }
        if !has_ended {
            return Ok(Ending::Cancelled);
        }
        if self.is_open {
            return Err(Error::input(
                "the records end inside a transaction that is larger than memory, so nothing since its start is committed",
            ));
        }
        if self.cutter.records() > 0 {
            tracing::warn!(
                group = self.name,
                "{} record(s) wait for the rest of a transaction, and are left for the next run",
                self.cutter.records()
            );
        }
        for member in self.members.values_mut() {
            tokio::select! {
                Some(failure) = self.upkeep.join_next() => return Err(failure.unwrap_or_else(Error::internal)),
                finished = member.committer.finish_compactions() => finished.map_err(|error| member.blamed(error))?,
            }
        }
        self.upkeep.shutdown().await;
        for member in self.members.values() {
            cleaner::round(&member.table).await;
        }
        Ok(Ending::Finished)
    }
}
