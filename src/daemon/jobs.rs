//! The one place that starts and stops jobs. Each runs as one task: a table, a group, or a derived table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use varved_core::config::{Config, TableConfig};
use varved_core::{Error, ErrorKind, Result};
use varved_ingest::job::{GroupJob, RunMode, TopicJob, supervise};
use varved_ingest::source::Topic;
use varved_ingest::status::{StatusRegistry, Stop, TableStatus};

use super::DaemonState;
use super::derived::DerivedJob;
use crate::kafka::HANDOVER_TIMEOUT;

/// How long the last commits may take after the daemon's stop. Whatever they do not store is read again.
const LAST_COMMITS_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum JobId {
    Table { name: String, topic: String },
    Group(String),
    Derived(String),
}

impl JobId {
    /// The job that reads a topic, if the config has one.
    pub fn reading(config: &Config, topic: &str) -> Option<Self> {
        if let Some(group) = config.group_reading(topic) {
            return Some(Self::Group(group.into()));
        }
        let name = config.table_for(topic)?.settings(topic).name;
        Some(Self::Table { name, topic: topic.into() })
    }

    /// The config's entries for the job's tables. There are none if the config has no such job.
    fn table_configs<'a>(&'a self, config: &'a Config) -> Vec<&'a TableConfig> {
        match self {
            Self::Table { name, topic } => Vec::from_iter(config.table_named(name, Some(topic))),
            Self::Group(name) => config.members(name).collect(),
            Self::Derived(name) => Vec::from_iter(config.table_named(name, None)),
        }
    }

    fn is_paused(&self, config: &Config) -> bool {
        self.table_configs(config).first().is_some_and(|table| config.is_paused(table))
    }

    pub fn statuses(&self, statuses: &StatusRegistry) -> Vec<Arc<TableStatus>> {
        match self {
            Self::Group(name) => statuses.of_group(name),
            Self::Table { name, .. } | Self::Derived(name) => Vec::from_iter(statuses.get(name)),
        }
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

/// A job never has two tasks: it stays started until its task has ended after a stop. Dropping this ends all at once.
pub(super) struct Jobs {
    daemon: Arc<DaemonState>,
    mode: RunMode,
    /// Every job that could be started, with its topics.
    known: BTreeMap<JobId, Vec<Arc<dyn Topic>>>,
    started: BTreeMap<JobId, Started>,
    tasks: JoinSet<Result<()>>,
}

struct Started {
    cancel: CancellationToken,
    /// `None` once the task has ended by itself.
    task: Option<AbortHandle>,
    /// For a group: where to send the topics that are found later.
    later_topics: Option<UnboundedSender<Arc<dyn Topic>>>,
}

impl Jobs {
    pub fn new(daemon: Arc<DaemonState>, mode: RunMode) -> Self {
        Self { daemon, mode, known: BTreeMap::new(), started: BTreeMap::new(), tasks: JoinSet::new() }
    }

    /// Makes a job known unless it is paused, or gives a known job a further topic.
    pub fn add(&mut self, job: &JobId, topic: Option<Arc<dyn Topic>>) {
        if job.is_paused(&self.daemon.config) {
            return;
        }
        let topics = self.known.entry(job.clone()).or_default();
        let Some(topic) = topic else { return };
        if topics.iter().any(|known| known.name() == topic.name()) {
            return;
        }
        let running_group = self.started.get(job).and_then(|started| started.later_topics.as_ref());
        if running_group.is_none() || topic.can_rewind() {
            topics.push(topic.clone());
        }
        if let Some(group) = running_group {
            // A group that no longer listens has already reported why.
            let _ = group.send(topic);
        }
    }

    /// Stops and forgets the jobs that a new config changes, and those that an error has stopped. They start again once
    /// their topics have been found anew.
    pub fn reload(&mut self, daemon: Arc<DaemonState>) {
        let old = self.daemon.config.clone();
        let new = daemon.config.clone();
        self.daemon = daemon;
        for job in self.known() {
            let is_read_as_before = |topic: &Arc<dyn Topic>| {
                JobId::reading(&new, topic.name()).as_ref() == Some(&job)
                    && new.table_for(topic.name()) == old.table_for(topic.name())
            };
            let has_changed = job.table_configs(&old) != job.table_configs(&new)
                || !self.topics_of(&job).iter().all(is_read_as_before);
            let has_stopped = job.statuses(&self.daemon.statuses).iter().any(|status| status.details().is_stopped());
            if has_changed || has_stopped {
                self.known.remove(&job);
                self.stop(&job);
            }
        }
    }

    pub fn knows(&self, job: &JobId) -> bool {
        self.known.contains_key(job)
    }

    pub fn known(&self) -> Vec<JobId> {
        self.known.keys().cloned().collect()
    }

    pub fn start_all(&mut self) {
        let idle = Vec::from_iter(self.known.keys().filter(|job| !self.started.contains_key(job)).cloned());
        for job in &idle {
            self.start(job);
        }
    }

    pub fn topics_of(&self, job: &JobId) -> &[Arc<dyn Topic>] {
        self.known.get(job).map_or(&[], Vec::as_slice)
    }

    pub fn started(&self) -> Vec<JobId> {
        self.started.keys().cloned().collect()
    }

    /// Starts a known job from what is stored. Returns false if it has been started already.
    pub fn start(&mut self, job: &JobId) -> bool {
        if self.started.contains_key(job) {
            return false;
        }
        let Some(known) = self.known.get_mut(job) else { return false };
        let mut topics = known.clone();
        // The reader of files waits until a topic is subscribed to or dropped, so no copy of such a topic may stay
        // here.
        known.retain(|topic| topic.can_rewind());

        let context = self.daemon.job_context();
        let env = self.daemon.env.clone();
        let mode = self.mode;
        let cancel = self.daemon.shutdown.child_token();
        let mut started = Started { cancel: cancel.clone(), task: None, later_topics: None };
        let supervised = match job {
            JobId::Table { .. } => {
                let Some(topic) = topics.pop() else { return false };
                async move { supervise(TopicJob::new(context, topic)?, mode, env, cancel).await }.boxed()
            }
            JobId::Group(name) => {
                let (sender, receiver) = mpsc::unbounded_channel();
                for topic in topics {
                    let _ = sender.send(topic);
                }
                started.later_topics = Some(sender);
                let group = GroupJob::new(context, name.clone(), receiver);
                async move { supervise(group?, mode, env, cancel).await }.boxed()
            }
            JobId::Derived(name) => {
                let Some(table) = self.daemon.derived.iter().find(|table| table.settings.name == *name) else {
                    return false;
                };
                let Some(engine) = self.daemon.engine.clone() else { return false };
                supervise(DerivedJob::new(context, engine, table.clone()), mode, env, cancel).boxed()
            }
        };
        let task = within_deadline(job.clone(), supervised, started.cancel.clone(), self.daemon.shutdown.clone());
        started.task = Some(self.tasks.spawn(task));
        self.started.insert(job.clone(), started);
        true
    }

    /// Makes a job commit what it has buffered, and end. Returns false if it was not started, or is stopping already.
    pub fn stop(&mut self, job: &JobId) -> bool {
        let Some(started) = self.started.get(job) else { return false };
        if started.cancel.is_cancelled() {
            return false;
        }
        started.cancel.cancel();
        if started.task.is_none() {
            self.started.remove(job);
        }
        true
    }

    /// Ends a job with no last commit, as a crash would. Returns false if it was not started.
    pub fn abandon(&mut self, job: &JobId) -> bool {
        let Some(started) = self.started.get(job) else { return false };
        if let Some(task) = &started.task {
            task.abort();
        }
        self.stop(job);
        true
    }

    pub fn stop_all(&mut self) {
        for started in self.started.values() {
            started.cancel.cancel();
        }
    }

    /// Waits for a task to end, or returns `None` if there is none. Nothing is lost if the call is dropped.
    pub async fn next_ended(&mut self) -> Option<Result<()>> {
        let (id, result) = match self.tasks.join_next_with_id().await? {
            Ok(ended) => ended,
            Err(error) if error.is_cancelled() => (error.id(), Ok(())),
            Err(error) => (error.id(), Err(Error::internal(error))),
        };
        let ran_it = |started: &Started| started.task.as_ref().is_some_and(|task| task.id() == id);
        let Some((job, started)) = self.started.iter_mut().find(|(_, started)| ran_it(started)) else {
            return Some(result);
        };
        started.task = None;
        for status in job.statuses(&self.daemon.statuses) {
            match &result {
                // A task that has panicked could not say so itself.
                Err(error) if error.kind() == ErrorKind::Internal => {
                    status.set_failed(&Stop::anywhere(error.clone()), self.daemon.env.clock.now_ms())
                }
                _ => status.metrics.set_buffered(0, None),
            }
        }
        // A job that has ended by itself stays among the started ones, so that it is not started again.
        if started.cancel.is_cancelled() {
            let job = job.clone();
            self.started.remove(&job);
        }
        Some(result)
    }

    /// Waits for all jobs to end, once no more topics can come, and returns their failures.
    pub async fn finish(mut self) -> Vec<Error> {
        for started in self.started.values_mut() {
            started.later_topics = None;
        }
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
    supervised: impl Future<Output = Result<()>>,
    cancel: CancellationToken,
    shutdown: CancellationToken,
) -> Result<()> {
    let too_late = async {
        cancel.cancelled().await;
        tokio::time::sleep(if shutdown.is_cancelled() { LAST_COMMITS_TIMEOUT } else { HANDOVER_TIMEOUT }).await;
    };
    tokio::select! {
        biased;
        ended = supervised => ended,
        () = too_late => Err(Error::unavailable(format!("{job} could not commit in time; its next start reads those records again"))),
    }
}
