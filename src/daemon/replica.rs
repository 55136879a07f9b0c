//! One of several processes that share out the tables: it runs the units whose seats the consumer group deals to it.
//!
//! Seats only keep replicas out of each other's way. When two do write one table, its ledger decides between them.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::Result;
use varved_core::config::KafkaConfig;
use varved_core::env::Backoff;
use varved_ingest::source::Topic;

use super::Shared;
use super::jobs::{JobId, Jobs};
use super::supervisor::Supervisor;
use crate::kafka::{Kafka, Member, OwnershipTopic, Share, ownership_topic};

pub(super) struct Replica {
    config: KafkaConfig,
    pub member: Member,
    held: BTreeSet<OwnershipTopic>,
    /// The group waits for this to be dropped before it deals out the seats that it took.
    handing_over: Option<Share>,
}

/// Topics that make one table's name share a seat, so that their owner sees the clash.
pub(super) fn seat_of(config: &KafkaConfig, job: &JobId) -> OwnershipTopic {
    ownership_topic(config, job.kind(), job.name())
}

impl Replica {
    pub fn join(config: &KafkaConfig, kafka: &mut Kafka) -> Result<Self> {
        Ok(Self { config: config.clone(), member: kafka.join()?, held: BTreeSet::new(), handing_over: None })
    }

    pub fn accept(&mut self, mut share: Share, jobs: &mut Jobs) {
        self.held = std::mem::take(&mut share.ownership_topics);
        if share.is_lost {
            for job in jobs.started() {
                if !self.held.contains(&seat_of(&self.config, &job)) && jobs.abandon(&job) {
                    tracing::warn!("dropping {job}, which another replica may have by now");
                }
            }
        }
        self.handing_over = Some(share);
    }

    /// Starts and stops units until those run whose seats it holds.
    pub fn follow_seats(&mut self, daemon: &Shared, jobs: &mut Jobs) {
        let mut wanted = BTreeSet::new();
        for job in jobs.wanted() {
            let ownership_topic = seat_of(&self.config, &job);
            let is_held = self.held.contains(&ownership_topic);
            if is_held && jobs.start(&job) {
                tracing::info!("taking over {job}");
            } else if !is_held && jobs.stop(&job) {
                tracing::info!("handing over {job}");
            }
            job.cards(&daemon.statuses).iter().for_each(|card| card.status().is_elsewhere = !is_held);
            if let (Some(hot), JobId::Table { .. }) = (&daemon.hot, &job) {
                jobs.topics_of(&job).iter().for_each(|topic| hot.set_elsewhere(topic, !is_held));
            }
            wanted.insert(ownership_topic);
        }
        if jobs.started().iter().all(|job| self.held.contains(&seat_of(&self.config, job))) {
            self.handing_over = None;
        }
        self.member.want(wanted);
    }
}

/// After a lasting error it says yes, so that the table's owner reports that error and waits for it to be mended.
pub(super) async fn makes_table(daemon: &Shared, topic: &Arc<dyn Topic>) -> bool {
    let mut backoff = Backoff::default();
    loop {
        match async { Supervisor::new(daemon, topic.clone())?.makes_table().await }.await {
            Err(error) if error.is_transient() => backoff.after(&error, topic.name(), &daemon.env).await,
            verdict => return verdict.unwrap_or(true),
        }
    }
}
