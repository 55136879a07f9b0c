//! Seats: the empty topics through which replicas share out tables.
//!
//! A consumer group deals out partitions, and librdkafka takes no assignor of ours. Over the tables' own topics it
//! would even out partitions and not tables, and a derived table has no topic. So whatever needs one owner has a topic
//! with one partition, which nobody writes or reads. Its name is all that the replicas must agree on.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::types::RDKafkaErrorCode as Code;
use varved_core::config::KafkaConfig;
use varved_core::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::Cluster;

/// With these, a name stays within Kafka's 249 characters.
const LONGEST_GROUP: usize = 64;
const LONGEST_NAME: usize = 128;
/// How long a new topic may take to reach the broker that we ask.
const LOOKS: usize = 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The name of a seat's topic.
pub type OwnershipTopic = String;

/// The two underscores keep it out of every `topic_pattern`. Groups that come to one name do not disturb each other.
pub fn ownership_topic(config: &KafkaConfig, kind: &str, name: &str) -> OwnershipTopic {
    let plain = |text: &str, longest: usize| -> String {
        let is_kept = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        text.chars().take(longest).map(|letter| if is_kept(letter) { letter } else { '_' }).collect()
    };
    let ownership_topic =
        format!("__varved.{}.{kind}.{}", plain(config.group(), LONGEST_GROUP), plain(name, LONGEST_NAME));
    if name.len() > LONGEST_NAME {
        format!("{ownership_topic}.{:016x}", xxh3_64(name.as_bytes()))
    } else {
        ownership_topic
    }
}

#[derive(Default)]
pub struct Survey {
    pub present: BTreeSet<OwnershipTopic>,
    /// Those that somebody made with more than one partition.
    pub oversized: BTreeSet<OwnershipTopic>,
    absent: Vec<OwnershipTopic>,
    /// Those that can be neither seen nor made.
    refused: Vec<(OwnershipTopic, Error)>,
}

impl Survey {
    async fn of(cluster: &Cluster, ownership_topics: &BTreeSet<OwnershipTopic>) -> Result<Self> {
        let mut survey = Self::default();
        for (ownership_topic, found) in cluster.describe(ownership_topics.iter().cloned().collect()).await? {
            match found {
                Ok(description) => {
                    survey.oversized.extend((description.partitions > 1).then(|| ownership_topic.clone()));
                    survey.present.insert(ownership_topic);
                }
                Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => survey.absent.push(ownership_topic),
                Err(code) => survey.refused.push((ownership_topic, Error::new(kind_of(code), code))),
            }
        }
        Ok(survey)
    }

    /// Returns the seats that Kafka has made, or in a trial would make.
    async fn make_absent(&mut self, cluster: &Cluster, is_trial: bool) -> Vec<OwnershipTopic> {
        let (absent, mut made) = (std::mem::take(&mut self.absent), Vec::new());
        match cluster.create(absent.clone(), is_trial).await {
            Ok(outcomes) => {
                for (ownership_topic, code, message) in outcomes {
                    match code {
                        Code::NoError | Code::TopicAlreadyExists => made.push(ownership_topic),
                        _ if message.is_empty() => {
                            self.refused.push((ownership_topic, Error::new(kind_of(code), code)))
                        }
                        _ => self.refused.push((ownership_topic, Error::new(kind_of(code), message))),
                    }
                }
            }
            Err(error) => {
                self.refused.extend(absent.into_iter().map(|ownership_topic| (ownership_topic, error.clone())))
            }
        }
        made
    }

    pub fn refusal(&self) -> Option<Error> {
        let (_, cause) = self.refused.iter().min_by_key(|(_, cause)| cause.is_transient())?;
        let ownership_topics: Vec<&str> =
            self.refused.iter().map(|(ownership_topic, _)| ownership_topic.as_str()).collect();
        Some(Error::new(
            cause.kind(),
            format!(
                "with `kafka.replicas`, a table runs only once it has an empty topic to be shared out by, and Kafka does \
                 not give these ({cause}); let this user create and describe them, or make each with one partition: {}",
                ownership_topics.join(" ")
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

/// Makes the seats that are missing.
pub async fn provide(cluster: &Cluster, ownership_topics: &BTreeSet<OwnershipTopic>) -> Result<Survey> {
    let mut survey = Survey::of(cluster, ownership_topics).await?;
    let mut awaited = BTreeSet::from_iter(survey.make_absent(cluster, false).await);
    for _ in 0..LOOKS {
        if awaited.is_empty() {
            break;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
        let arrived = Survey::of(cluster, &awaited).await?.present;
        awaited.retain(|ownership_topic| !arrived.contains(ownership_topic));
        survey.present.extend(arrived);
    }
    Ok(survey)
}

/// Checks that each seat is there or could be made, and makes none.
pub async fn check(cluster: &Cluster, ownership_topics: &BTreeSet<OwnershipTopic>) -> Result<()> {
    let mut survey = Survey::of(cluster, ownership_topics).await?;
    survey.make_absent(cluster, true).await;
    survey.refusal().map_or(Ok(()), Err)
}
