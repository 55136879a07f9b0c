//! One of several processes that share out the tables.
//!
//! Each job has an ownership topic, and a replica runs the jobs whose ownership topics the consumer group assigns to
//! it. That only keeps replicas out of each other's way. When two do write one table, its ledger decides between them.

use std::collections::BTreeSet;

use varved_core::Result;
use varved_core::config::KafkaConfig;

use super::DaemonState;
use super::jobs::{JobId, Jobs};
use crate::kafka::{Assignment, Kafka, Member, OwnershipTopic, ownership_topic};

pub(super) struct Replica {
    config: KafkaConfig,
    pub member: Member,
    owned: BTreeSet<OwnershipTopic>,
    /// The consumer group waits for this to be dropped before it reassigns the ownership topics that it has revoked.
    handing_over: Option<Assignment>,
}

/// Topics that make one table's name share an ownership topic, so that their owner sees the clash.
pub(super) fn ownership_topic_of(config: &KafkaConfig, job: &JobId) -> OwnershipTopic {
    ownership_topic(config, job.kind(), job.name())
}

impl Replica {
    pub fn join(config: &KafkaConfig, kafka: &mut Kafka) -> Result<Self> {
        Ok(Self { config: config.clone(), member: kafka.join()?, owned: BTreeSet::new(), handing_over: None })
    }

    fn owns(&self, job: &JobId) -> bool {
        self.owned.contains(&ownership_topic_of(&self.config, job))
    }

    /// Takes a new assignment. If the old one was lost and not handed over, its jobs end with no last commit.
    pub fn accept(&mut self, mut share: Assignment, jobs: &mut Jobs) {
        self.owned = std::mem::take(&mut share.ownership_topics);
        if share.is_lost {
            for job in jobs.started() {
                if !self.owns(&job) && jobs.abandon(&job) {
                    tracing::warn!("dropping {job}, which another replica may have by now");
                }
            }
        }
        self.handing_over = Some(share);
    }

    /// Starts the jobs that this replica owns, and stops the others.
    pub fn reconcile(&mut self, daemon: &DaemonState, jobs: &mut Jobs) {
        let mut wanted = BTreeSet::new();
        for job in jobs.known() {
            let ownership_topic = ownership_topic_of(&self.config, &job);
            let is_owned = self.owned.contains(&ownership_topic);
            if is_owned && jobs.start(&job) {
                tracing::info!("taking over {job}");
            } else if !is_owned && jobs.stop(&job) {
                tracing::info!("handing over {job}");
            }
            for status in job.statuses(&daemon.statuses) {
                status.details().is_elsewhere = !is_owned;
            }
            if let (Some(hot_reads), JobId::Table { .. }) = (&daemon.hot_reads, &job) {
                for topic in jobs.topics_of(&job) {
                    hot_reads.set_elsewhere(topic, !is_owned);
                }
            }
            wanted.insert(ownership_topic);
        }
        if jobs.started().iter().all(|job| self.owns(job)) {
            self.handing_over = None;
        }
        self.member.want(wanted);
    }
}
