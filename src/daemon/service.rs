//! A run that does not end by itself. It starts and stops units as topics appear, seats move and the config changes.

use std::sync::Arc;

use futures::{StreamExt, future, stream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use varved_core::env::{Backoff, lock};
use varved_core::{Error, Result};
use varved_ingest::source::{Source, Topic};

use super::Shared;
use super::jobs::{JobId, Jobs};
use super::replica::{Replica, makes_table};
use crate::kafka::{Kafka, Sighting};

struct Service {
    daemon: Arc<Shared>,
    reloads: watch::Receiver<Arc<Shared>>,
    jobs: Jobs,
    replica: Option<Replica>,
    /// On a replica: topics until it is known that they make tables.
    candidates: JoinSet<Option<(JobId, Arc<dyn Topic>)>>,
    watchers: JoinSet<()>,
}

/// Runs until the daemon stops. A replica leaves its group after the last commits.
pub(super) async fn run(mut reloads: watch::Receiver<Arc<Shared>>) -> Result<()> {
    let daemon = reloads.borrow_and_update().clone();
    let (jobs, (replica, candidates, watchers)) = (Jobs::new(daemon.clone(), false), Default::default());
    let (mut service, mut kafka) =
        (Service { daemon: daemon.clone(), reloads, jobs, replica, candidates, watchers }, None);
    let failure = daemon.stop.run_until_cancelled(service.serve(&mut kafka)).await;
    service.candidates.shutdown().await;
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
    async fn serve(&mut self, kafka: &mut Option<Kafka>) -> Error {
        let mut is_first = true;
        loop {
            if let Err(error) = self.serve_config(kafka, is_first).await {
                return error;
            }
            self.daemon = self.reloads.borrow_and_update().clone();
            self.candidates.shutdown().await;
            self.jobs.follow(self.daemon.clone());
            self.daemon.hot.iter().for_each(|hot| hot.follow(self.daemon.config.clone()));
            kafka.iter_mut().for_each(|kafka| kafka.follow(self.daemon.config.clone()));
            is_first = false;
        }
    }

    /// Returns at the next reload.
    async fn serve_config(&mut self, kafka: &mut Option<Kafka>, is_first: bool) -> Result<()> {
        let (daemon, mut no_kafka) = (self.daemon.clone(), None);
        daemon.derived_jobs().for_each(|job| self.jobs.add(&job, None));
        if let Some(kafka) = kafka {
            match kafka.discover().await {
                Ok(()) => show_missing_topics(&daemon, kafka),
                Err(error) => tracing::warn!("{error}"),
            }
        } else {
            if daemon.config.has_topics() || daemon.config.replicas().is_some() {
                let connected = if is_first {
                    Kafka::connect(daemon.config.clone(), &daemon.env, false).await?
                } else {
                    tokio::select! {
                        connected = connect_patiently(&daemon) => connected,
                        reloaded = self.until_reload(&mut no_kafka) => return reloaded,
                    }
                };
                self.begin_with(kafka.insert(connected))?;
            }
            *lock(&daemon.statuses.kafka_trouble) = None;
        }
        self.until_reload(kafka).await
    }

    fn begin_with(&mut self, kafka: &mut Kafka) -> Result<()> {
        self.replica = self.daemon.config.replicas().map(|config| Replica::join(config, kafka)).transpose()?;
        if self.daemon.config.http.is_some() {
            let daemon = self.daemon.clone();
            let sightings = kafka.watch_ends();
            self.watchers.spawn(async move {
                daemon.env.keep_running("lag", || note_sightings(&daemon, sightings.clone())).await;
            });
        }
        show_missing_topics(&self.daemon, kafka);
        Ok(())
    }

    async fn until_reload(&mut self, kafka: &mut Option<Kafka>) -> Result<()> {
        let next = async |kafka: &mut Kafka| kafka.next_topic().await.transpose();
        let topics = stream::unfold(kafka.as_mut(), |kafka| async {
            let kafka = kafka?;
            Some((next(kafka).await?, Some(kafka)))
        });
        let mut topics = std::pin::pin!(topics.fuse());
        loop {
            match &mut self.replica {
                Some(replica) => replica.follow_seats(&self.daemon, &mut self.jobs),
                None => self.jobs.start_wanted(),
            }
            let share = future::OptionFuture::from(self.replica.as_mut().map(|replica| replica.member.next_share()));
            tokio::select! {
                biased;
                Some(share) = share => {
                    let share = share?;
                    self.replica.iter_mut().zip([share]).for_each(|(replica, share)| replica.accept(share, &mut self.jobs));
                }
                Ok(()) = self.reloads.changed() => return Ok(()),
                Some(ended) = self.jobs.next_ended() => ended.unwrap_or_else(|error| tracing::error!("{}", error.without_values())),
                Some(topic) = topics.next() => self.consider(topic?),
                Some(candidate) = self.candidates.join_next() => {
                    if let Some((job, topic)) = candidate.map_err(Error::internal)? {
                        self.jobs.add(&job, Some(topic));
                    }
                }
            }
        }
    }

    /// A topic that makes no table gets no seat, which would count towards its holder's share.
    fn consider(&mut self, topic: Arc<dyn Topic>) {
        let daemon = self.daemon.clone();
        match JobId::reading(&daemon.config, topic.name()) {
            Some(job @ JobId::Table { .. }) if self.replica.is_some() && !self.jobs.knows(&job) => {
                self.candidates.spawn(async move { makes_table(&daemon, &topic).await.then_some((job, topic)) });
            }
            Some(job) => self.jobs.add(&job, Some(topic)),
            None => {}
        }
    }
}

/// For a reload that adds the first topics, since no reload may end a daemon that is running.
async fn connect_patiently(daemon: &Shared) -> Kafka {
    let mut backoff = Backoff::default();
    lock(&daemon.statuses.kafka_trouble).get_or_insert_with(|| "it is connecting to Kafka".into());
    loop {
        match Kafka::connect(daemon.config.clone(), &daemon.env, false).await {
            Ok(connected) => return connected,
            Err(error) => {
                *lock(&daemon.statuses.kafka_trouble) = Some(error.to_string());
                backoff.after(&error, "", &daemon.env).await;
            }
        }
    }
}

fn show_missing_topics(daemon: &Shared, kafka: &Kafka) {
    for table in daemon.config.tables.iter().filter(|table| !daemon.config.is_paused(table)) {
        let Some(missing) = table.topic.as_ref().and_then(|topic| kafka.lacks(topic)) else { continue };
        tracing::warn!("waiting for a topic: {missing}");
        table
            .fixed_name()
            .and_then(|name| daemon.statuses.card(&name))
            .inspect(|card| card.run(Some(missing.to_string())));
    }
}

async fn note_sightings(daemon: &Shared, mut sightings: watch::Receiver<Sighting>) {
    while sightings.changed().await.is_ok() {
        let (sighting, now_ms) = (sightings.borrow_and_update().clone(), daemon.env.clock.now_ms());
        *lock(&daemon.statuses.kafka_trouble) = sighting.as_ref().err().map(Error::to_string);
        for card in daemon.statuses.cards() {
            let topic = card.status().topic.clone().unwrap_or_default();
            sighting.iter().filter_map(|ends| ends.get(&topic)).for_each(|ends| card.see_ends(ends, now_ms));
        }
    }
    // Kafka has been closed, since the daemon is stopping.
    future::pending().await
}
