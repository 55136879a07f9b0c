//! The one place that starts and stops work. A unit is what runs as one task: a table, a group, or a derived table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use varved_core::config::{Config, TableConfig};
use varved_core::{Error, ErrorKind, Result};
use varved_ingest::source::Topic;

use super::remedy::Stop;
use super::statuses::{StatusRegistry, TableStatus};
use super::{Shared, derived, group, supervisor};
use crate::kafka::HAND_OVER;

/// How long the last commits may take after the daemon's stop. Whatever they do not store is read again.
const LAST_COMMITS: Duration = Duration::from_secs(25);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum JobId {
    Table { name: String, topic: String },
    Group(String),
    Derived(String),
}

impl JobId {
    /// The one that reads a topic.
    pub fn reading(config: &Config, topic: &str) -> Option<Self> {
        let table = || Some(Self::Table { name: config.table_for(topic)?.settings(topic).name, topic: topic.into() });
        config.group_reading(topic).map(|group| Self::Group(group.into())).or_else(table)
    }

    /// What a config says of it. It is empty if the config has no such unit.
    fn settings<'a>(&'a self, config: &'a Config) -> Vec<&'a TableConfig> {
        match self {
            Self::Table { name, topic } => Vec::from_iter(config.table_named(name, Some(topic))),
            Self::Group(name) => config.members(name).collect(),
            Self::Derived(name) => Vec::from_iter(config.table_named(name, None)),
        }
    }

    pub fn is_paused(&self, config: &Config) -> bool {
        self.settings(config).first().is_some_and(|table| config.is_paused(table))
    }

    pub fn cards(&self, statuses: &StatusRegistry) -> Vec<Arc<TableStatus>> {
        if let Self::Group(name) = self { statuses.of_group(name) } else { Vec::from_iter(statuses.card(self.name())) }
    }

    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Group(_)) { "group" } else { "table" }
    }

    pub fn name(&self) -> &str {
        let (Self::Table { name, .. } | Self::Group(name) | Self::Derived(name)) = self;
        name
    }
}

impl std::fmt::Display for JobId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind(), self.name())
    }
}

/// A unit never has two tasks: it stays started until its task has ended after a stop. Dropping this ends all at once.
pub(super) struct Jobs {
    daemon: Arc<Shared>,
    is_bounded: bool,
    /// Every unit that could be started, with its topics.
    known: BTreeMap<JobId, Vec<Arc<dyn Topic>>>,
    started: BTreeMap<JobId, Started>,
    tasks: JoinSet<Result<()>>,
}

struct Started {
    stop: CancellationToken,
    /// `None` once it has ended by itself.
    task: Option<AbortHandle>,
    /// Where a group takes the topics that are found later.
    topics: Option<UnboundedSender<Arc<dyn Topic>>>,
}

impl Jobs {
    pub fn new(daemon: Arc<Shared>, is_bounded: bool) -> Self {
        Self { daemon, is_bounded, known: BTreeMap::new(), started: BTreeMap::new(), tasks: JoinSet::new() }
    }

    /// Makes a unit known unless it is paused, or gives one a further topic.
    pub fn add(&mut self, job: &JobId, topic: Option<Arc<dyn Topic>>) {
        if job.is_paused(&self.daemon.config) {
            return;
        }
        let topics = self.known.entry(job.clone()).or_default();
        let Some(topic) = topic.filter(|topic| topics.iter().all(|known| known.name() != topic.name())) else { return };
        let running = self.started.get(job).and_then(|started| started.topics.as_ref());
        if running.is_none() || topic.can_rewind() {
            topics.push(topic.clone());
        }
        // A group that has stopped has said why.
        let _ = running.map(|group| group.send(topic));
    }

    /// Stops and forgets the units that a new config changes, and those that an error has stopped. They start again once
    /// their topics have been found anew.
    pub fn follow(&mut self, daemon: Arc<Shared>) {
        let (old, new) = (std::mem::replace(&mut self.daemon, daemon.clone()).config.clone(), &daemon.config);
        for job in self.wanted() {
            let reads_it = |topic: &Arc<dyn Topic>| {
                JobId::reading(new, topic.name()).as_ref() == Some(&job)
                    && new.table_for(topic.name()) == old.table_for(topic.name())
            };
            let has_stopped = job.cards(&daemon.statuses).iter().any(|card| card.status().is_stopped());
            if has_stopped || job.settings(&old) != job.settings(new) || !self.topics_of(&job).iter().all(reads_it) {
                self.known.remove(&job);
                self.stop(&job);
            }
        }
    }

    pub fn knows(&self, job: &JobId) -> bool {
        self.known.contains_key(job)
    }

    pub fn wanted(&self) -> Vec<JobId> {
        self.known.keys().cloned().collect()
    }

    pub fn start_wanted(&mut self) {
        let idle = Vec::from_iter(self.known.keys().filter(|job| !self.started.contains_key(job)).cloned());
        idle.iter().for_each(|job| _ = self.start(job));
    }

    pub fn topics_of(&self, job: &JobId) -> &[Arc<dyn Topic>] {
        self.known.get(job).map_or(&[], Vec::as_slice)
    }

    pub fn started(&self) -> Vec<JobId> {
        self.started.keys().cloned().collect()
    }

    /// Starts a known unit from what is stored. Returns false if it has been started already.
    pub fn start(&mut self, job: &JobId) -> bool {
        let Some(known) = self.known.get_mut(job).filter(|_| !self.started.contains_key(job)) else { return false };
        let mut topics = known.clone();
        // The reader of files waits until a topic is subscribed to or dropped.
        known.retain(|topic| topic.can_rewind());
        let (daemon, stop, is_bounded) = (self.daemon.clone(), self.daemon.stop.child_token(), self.is_bounded);
        let mut later_topics = None;
        let life = match job {
            JobId::Table { .. } => {
                let Some(topic) = topics.pop() else { return false };
                supervisor::keep(daemon, topic, is_bounded, stop.clone()).boxed()
            }
            JobId::Group(name) => {
                let (sender, found) = mpsc::unbounded_channel();
                topics.into_iter().for_each(|topic| drop(sender.send(topic)));
                later_topics = Some(sender);
                group::keep(daemon, name.clone(), found, is_bounded, stop.clone()).boxed()
            }
            JobId::Derived(name) => {
                let table = daemon.derived.iter().find(|table| table.settings.name == *name).cloned();
                let Some((engine, table)) = daemon.engine.clone().zip(table) else { return false };
                derived::keep(daemon, engine, table, is_bounded, stop.clone()).boxed()
            }
        };
        let task = self.tasks.spawn(within_deadline(job.clone(), life, stop.clone(), self.daemon.stop.clone()));
        self.started.insert(job.clone(), Started { stop, task: Some(task), topics: later_topics });
        true
    }

    /// Makes a unit commit what it has buffered, and end. Returns false if it was not started, or is stopping already.
    pub fn stop(&mut self, job: &JobId) -> bool {
        let Some(started) = self.started.get(job).filter(|started| !started.stop.is_cancelled()) else { return false };
        started.stop.cancel();
        if started.task.is_none() {
            self.started.remove(job);
        }
        true
    }

    /// Ends a unit with no last commit, as a crash would. Returns false if it was not started.
    pub fn abandon(&mut self, job: &JobId) -> bool {
        let Some(started) = self.started.get(job) else { return false };
        started.task.iter().for_each(AbortHandle::abort);
        self.stop(job);
        true
    }

    pub fn stop_all(&mut self) {
        self.started.values().for_each(|started| started.stop.cancel());
    }

    /// Waits for a task to end, or returns `None` if there is none. Nothing is lost if the call is dropped.
    pub async fn next_ended(&mut self) -> Option<Result<()>> {
        let (id, result) = match self.tasks.join_next_with_id().await? {
            Ok(ended) => ended,
            Err(error) if error.is_cancelled() => (error.id(), Ok(())),
            Err(error) => (error.id(), Err(Error::internal(error))),
        };
        self.started.retain(|job, started| {
            let has_ended = started.task.take_if(|task| task.id() == id).is_some();
            if has_ended {
                for card in job.cards(&self.daemon.statuses) {
                    match &result {
                        // A task that has panicked could not say so itself.
                        Err(error) if error.kind() == ErrorKind::Internal => {
                            card.fail(&Stop::anywhere(error.clone()), self.daemon.env.clock.now_ms())
                        }
                        _ => card.metrics.hold(0, None),
                    }
                }
            }
            !(has_ended && started.stop.is_cancelled())
        });
        Some(result)
    }

    /// Waits for all to end, once no more topics can come, and returns their failures.
    pub async fn finish(mut self) -> Vec<Error> {
        self.started.values_mut().for_each(|started| started.topics = None);
        let mut failures = Vec::new();
        while let Some(ended) = self.next_ended().await {
            failures.extend(ended.err());
        }
        failures
    }
}

/// A last commit waits out an outage like any other, so a stop needs a deadline.
async fn within_deadline(
    job: JobId,
    life: BoxFuture<'static, Result<()>>,
    stop: CancellationToken,
    daemon_stop: CancellationToken,
) -> Result<()> {
    let too_late = async {
        stop.cancelled().await;
        tokio::time::sleep(if daemon_stop.is_cancelled() { LAST_COMMITS } else { HAND_OVER }).await;
    };
    tokio::select! {
        biased;
        ended = life => ended,
        () = too_late => Err(Error::unavailable(format!("{job} could not commit in time; its next start reads those records again"))),
    }
}
