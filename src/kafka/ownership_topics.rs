//! Ownership topics: the empty topics through which replicas share out tables.
//!
//! A consumer group assigns partitions, and librdkafka takes no assignor of ours. Over the tables' own topics it
//! would even out partitions and not tables, and a derived table has no topic. So whatever needs one owner has a topic
//! with one partition, which nobody writes or reads. Its name is all that the replicas must agree on.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::types::RDKafkaErrorCode as Code;
use varved_core::config::KafkaConfig;
use varved_core::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::Cluster;
use super::native::{CreateMode, Creation};

/// With these limits, a name stays within Kafka's 249 characters.
const LONGEST_GROUP: usize = 64;
const LONGEST_NAME: usize = 128;
/// A new topic takes a while to reach the broker that we ask, so it is looked for this many times.
const MAX_LOOKS: usize = 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The name of an ownership topic.
pub type OwnershipTopic = String;

/// Names the ownership topic of a table or another job.
///
/// The two underscores keep the topic out of every `topic_pattern`. Two consumer groups whose names come out the same
/// here do not disturb each other.
pub fn ownership_topic(config: &KafkaConfig, kind: &str, name: &str) -> OwnershipTopic {
    let plain = |text: &str, longest: usize| -> String {
        let is_kept = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        text.chars().take(longest).map(|letter| if is_kept(letter) { letter } else { '_' }).collect()
    };
    let topic = format!("__varved.{}.{kind}.{}", plain(config.group(), LONGEST_GROUP), plain(name, LONGEST_NAME));
    if name.len() > LONGEST_NAME { format!("{topic}.{:016x}", xxh3_64(name.as_bytes())) } else { topic }
}

/// Which of some ownership topics Kafka has.
#[derive(Default)]
pub struct Survey {
    pub present: BTreeSet<OwnershipTopic>,
    /// The topics that somebody made with more than one partition.
    pub oversized: BTreeSet<OwnershipTopic>,
    absent: Vec<OwnershipTopic>,
    /// The topics that can be neither seen nor made.
    failures: Vec<Failure>,
}

struct Failure {
    topic: OwnershipTopic,
    cause: Error,
}

impl Survey {
    async fn of(cluster: &Cluster, topics: &BTreeSet<OwnershipTopic>) -> Result<Self> {
        let mut survey = Self::default();
        for (topic, found) in cluster.describe(topics.iter().cloned().collect()).await? {
            match found {
                Ok(description) => {
                    if description.partitions > 1 {
                        survey.oversized.insert(topic.clone());
                    }
                    survey.present.insert(topic);
                }
                Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => survey.absent.push(topic),
                Err(code) => survey.failures.push(Failure { topic, cause: Error::new(kind_of(code), code) }),
            }
        }
        Ok(survey)
    }

    /// Returns the topics that Kafka has created, or would create if it was only asked to validate them.
    async fn create_absent(&mut self, cluster: &Cluster, mode: CreateMode) -> Vec<OwnershipTopic> {
        let absent = std::mem::take(&mut self.absent);
        let creations = match cluster.create(absent.clone(), mode).await {
            Ok(creations) => creations,
            Err(error) => {
                self.failures.extend(absent.into_iter().map(|topic| Failure { topic, cause: error.clone() }));
                return Vec::new();
            }
        };
        let mut created = Vec::new();
        for Creation { topic, code, message } in creations {
            if matches!(code, Code::NoError | Code::TopicAlreadyExists) {
                created.push(topic);
                continue;
            }
            let kind = kind_of(code);
            let cause = if message.is_empty() { Error::new(kind, code) } else { Error::new(kind, message) };
            self.failures.push(Failure { topic, cause });
        }
        created
    }

    /// One error for all the failures. A lasting cause is reported before a transient one.
    pub fn error(&self) -> Option<Error> {
        let cause = self.failures.iter().map(|failure| &failure.cause).min_by_key(|cause| cause.is_transient())?;
        let topics: Vec<&str> = self.failures.iter().map(|failure| failure.topic.as_str()).collect();
        Some(Error::new(
            cause.kind(),
            format!(
                "with `kafka.replicas`, a table runs only once it has an empty topic to be shared out by, and Kafka does \
                 not give these ({cause}); let this user create and describe them, or make each with one partition: {}",
                topics.join(" ")
            ),
        ))
    }
}

fn kind_of(code: Code) -> ErrorKind {
    match code {
        Code::LeaderNotAvailable
        | Code::NotController
        | Code::RequestTimedOut
        | Code::ThrottlingQuotaExceeded
        | Code::InvalidReplicationFactor => ErrorKind::Unavailable,
        _ => ErrorKind::Input,
    }
}

/// Creates the topics that are missing, and waits a while for them to show.
pub async fn ensure(cluster: &Cluster, topics: &BTreeSet<OwnershipTopic>) -> Result<Survey> {
    let mut survey = Survey::of(cluster, topics).await?;
    let mut awaited = BTreeSet::from_iter(survey.create_absent(cluster, CreateMode::Create).await);
    for _ in 0..MAX_LOOKS {
        if awaited.is_empty() {
            break;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
        let arrived = Survey::of(cluster, &awaited).await?.present;
        awaited.retain(|topic| !arrived.contains(topic));
        survey.present.extend(arrived);
    }
    Ok(survey)
}

/// Checks that each topic exists or could be created, and creates none.
pub async fn check(cluster: &Cluster, topics: &BTreeSet<OwnershipTopic>) -> Result<()> {
    let mut survey = Survey::of(cluster, topics).await?;
    survey.create_absent(cluster, CreateMode::ValidateOnly).await;
    survey.error().map_or(Ok(()), Err)
}
