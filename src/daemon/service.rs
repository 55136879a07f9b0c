//! A continuous run. It starts and stops jobs as topics appear, replicas rebalance and the config changes.

use std::sync::Arc;

use varved_ingest::job::request_snapshots_of_missing_topics;
use varved_ingest::source::SENDING_SLACK;

use futures::{StreamExt, future, stream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use varved_core::env::{Backoff, lock};
use varved_core::{Error, Result};
use varved_ingest::job::{RunMode, is_table_topic};
use varved_ingest::source::{Source, Topic};
use varved_ingest::status::SuspicionLog;
use varved_ingest::status::{CompletenessWatch, Heartbeats};

use super::DaemonState;
use super::jobs::{JobId, Jobs};
use super::replica::Replica;
use crate::kafka::{Kafka, TopicEnds};

struct Service {
    daemon: Arc<DaemonState>,
    reloads: watch::Receiver<Arc<DaemonState>>,
    jobs: Jobs,
    replica: Option<Replica>,
    /// On a replica: the checks of whether newly found topics make tables. Each returns its topic if it does.
    candidates: JoinSet<Option<(JobId, Arc<dyn Topic>)>>,
    /// The task that measures the tables against their topics' ends.
    watchers: JoinSet<()>,
    has_reloaded: bool,
}

/// Runs until the daemon stops. A replica leaves its consumer group after the last commits.
pub(super) async fn run(mut reloads: watch::Receiver<Arc<DaemonState>>) -> Result<()> {
    let daemon = reloads.borrow_and_update().clone();
    let mut service = Service {
        daemon: daemon.clone(),
        reloads,
        jobs: Jobs::new(daemon.clone(), RunMode::Continuous),
        replica: None,
        candidates: JoinSet::new(),
        watchers: JoinSet::new(),
        has_reloaded: false,
    };
    let mut kafka = None;
    let failure = daemon.shutdown.run_until_cancelled(service.serve(&mut kafka)).await;
    service.candidates.shutdown().await;
    service.watchers.shutdown().await;
    service.jobs.stop_all();
    let mut failures = service.jobs.finish().await;
    failures.extend(failure);
    if let Some(kafka) = &mut kafka {
        kafka.close().await;
    }
    if let Some(replica) = service.replica {
        replica.member.leave().await;
    }
    Error::all(failures)
}

impl Service {
    /// Serves one config after another. Returns only with an error that ends the run.
    async fn serve(&mut self, kafka: &mut Option<Kafka>) -> Error {
        loop {
            if let Err(error) = self.serve_config(kafka).await {
                return error;
            }
            self.daemon = self.reloads.borrow_and_update().clone();
            self.has_reloaded = true;
            self.candidates.shutdown().await;
            self.jobs.reload(self.daemon.clone());
            if let Some(hot_reads) = &self.daemon.hot_reads {
                hot_reads.reload(self.daemon.config.clone());
            }
            if let Some(kafka) = kafka {
                kafka.follow(self.daemon.config.clone());
            }
        }
    }

    /// Connects to Kafka if this config is the first to need it, and runs the config's jobs. Returns at the next
    /// reload.
    async fn serve_config(&mut self, kafka: &mut Option<Kafka>) -> Result<()> {
        let daemon = self.daemon.clone();
        for job in daemon.derived_jobs() {
            self.jobs.add(&job, None);
        }
        if let Some(kafka) = kafka {
            match kafka.discover().await {
                Ok(()) => show_missing_topics(&daemon, kafka),
                Err(error) => tracing::warn!("{error}"),
            }
        } else {
            if daemon.config.has_topics() || daemon.config.replicas().is_some() {
                let connected = if self.has_reloaded {
                    tokio::select! {
                        connected = connect_with_retries(&daemon) => connected,
                        reloaded = self.until_reload(None) => return reloaded,
                    }
                } else {
                    Kafka::connect(daemon.config.clone(), &daemon.env, RunMode::Continuous).await?
                };
                self.on_connect(kafka.insert(connected))?;
            }
            *lock(&daemon.statuses.kafka_error) = None;
        }
        self.until_reload(kafka.as_mut()).await
    }

    fn on_connect(&mut self, kafka: &mut Kafka) -> Result<()> {
        self.replica = self.daemon.config.replicas().map(|config| Replica::join(config, kafka)).transpose()?;
        let daemon = self.daemon.clone();
        let topic_ends = kafka.watch_ends();
        self.watchers.spawn(async move {
            let lag = daemon.env.keep_running("lag", || record_ends(&daemon, topic_ends.clone()));
            let completeness =
                daemon.env.keep_running("completeness", || watch_completeness(&daemon, topic_ends.clone()));
            future::join(lag, completeness).await;
        });
        show_missing_topics(&self.daemon, kafka);
        Ok(())
    }

    async fn until_reload(&mut self, kafka: Option<&mut Kafka>) -> Result<()> {
        let context = self.daemon.job_context();
        let requests = kafka.as_ref().map(|kafka| request_snapshots_of_missing_topics(context, kafka.cluster()));
        let mut requests = std::pin::pin!(future::OptionFuture::from(requests));
        // A stream keeps the search for the next topic alive while another branch below is served.
        let topics = stream::unfold(kafka, |kafka| async {
            let kafka = kafka?;
            let topic = kafka.next_topic().await.transpose()?;
            Some((topic, Some(kafka)))
        });
        let mut topics = std::pin::pin!(topics.fuse());
        loop {
            match &mut self.replica {
                Some(replica) => replica.reconcile(&self.daemon, &mut self.jobs),
                None => self.jobs.start_all(),
            }
            let share = future::OptionFuture::from(self.replica.as_mut().map(|replica| replica.member.next_share()));
            tokio::select! {
                biased;
                Some(share) = share => {
                    let share = share?;
                    if let Some(replica) = &mut self.replica {
                        replica.accept(share, &mut self.jobs);
                    }
                }
                Ok(()) = self.reloads.changed() => return Ok(()),
                Some(ended) = self.jobs.next_ended() => ended.unwrap_or_else(|error| tracing::error!("{}", error.without_values())),
                Some(never) = &mut requests => match never {},
                Some(topic) = topics.next() => self.add_topic(topic?),
                Some(candidate) = self.candidates.join_next() => {
                    if let Some((job, topic)) = candidate.map_err(Error::internal)? {
                        self.jobs.add(&job, Some(topic));
                    }
                }
            }
        }
    }

    /// A replica first checks that the topic makes a table, because each ownership topic counts towards its owner's
    /// share.
    fn add_topic(&mut self, topic: Arc<dyn Topic>) {
        match JobId::reading(&self.daemon.config, topic.name()) {
            Some(job @ JobId::Table { .. }) if self.replica.is_some() && !self.jobs.knows(&job) => {
                let context = self.daemon.job_context();
                self.candidates
                    .spawn(async move { is_table_topic(context, topic.clone()).await.then_some((job, topic)) });
            }
            Some(job) => self.jobs.add(&job, Some(topic)),
            None => {}
        }
    }
}

/// For a reload that adds the first topics, since no reload may end a daemon that is running.
async fn connect_with_retries(daemon: &DaemonState) -> Kafka {
    let mut backoff = Backoff::default();
    lock(&daemon.statuses.kafka_error).get_or_insert_with(|| "it is connecting to Kafka".into());
    loop {
        match Kafka::connect(daemon.config.clone(), &daemon.env, RunMode::Continuous).await {
            Ok(connected) => return connected,
            Err(error) => {
                *lock(&daemon.statuses.kafka_error) = Some(error.to_string());
                backoff.after(&error, "", &daemon.env).await;
            }
        }
    }
}

fn show_missing_topics(daemon: &DaemonState, kafka: &Kafka) {
    for table in daemon.config.tables.iter().filter(|table| !daemon.config.is_paused(table)) {
        let Some(missing) = table.topic.as_ref().and_then(|topic| kafka.lacks(topic)) else { continue };
        tracing::warn!("waiting for a topic: {missing}");
        if let Some(status) = table.fixed_name().and_then(|name| daemon.statuses.get(&name)) {
            status.set_running(Some(missing.to_string()));
        }
    }
}

/// Passes each report of where the topics end on to the tables' statuses, which measure their lag against it.
async fn record_ends(daemon: &DaemonState, mut topic_ends: watch::Receiver<TopicEnds>) {
    while topic_ends.changed().await.is_ok() {
        let report = topic_ends.borrow_and_update().clone();
        let now_ms = daemon.env.clock.now_ms();
        *lock(&daemon.statuses.kafka_error) = report.as_ref().err().map(Error::to_string);
        let Ok(ends_by_topic) = report else { continue };
        for status in daemon.statuses.all() {
            let topic = status.details().topic.clone().unwrap_or_default();
            if let Some(ends) = ends_by_topic.get(&topic) {
                status.record_ends(ends, now_ms);
            }
        }
    }
    // Kafka has been closed, since the daemon is stopping.
    future::pending().await
}

/// Keeps the time up to which each table is complete, in one round for each report of where the topics end.
async fn watch_completeness(daemon: &DaemonState, mut topic_ends: watch::Receiver<TopicEnds>) {
    let heartbeats = Heartbeats::new(daemon.registry.clone(), daemon.env.clone());
    let mut watch = CompletenessWatch::new(daemon.statuses.clone(), heartbeats);
    let mut suspicions = SuspicionLog::default();
    loop {
        suspicions.update(&daemon.statuses);
        watch.look().await;
        tokio::time::sleep(SENDING_SLACK).await;
        topic_ends.mark_unchanged();
        if topic_ends.changed().await.is_err() {
            return future::pending().await;
        }
        let report = topic_ends.borrow_and_update().clone();
        if let Ok(ends) = report {
            watch.claim(&ends).await;
        }
    }
}
