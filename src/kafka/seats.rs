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
pub type Seat = String;

/// The two underscores keep it out of every `topic_pattern`. Groups that come to one name do not disturb each other.
pub fn seat(config: &KafkaConfig, kind: &str, name: &str) -> Seat {
    let plain = |text: &str, longest: usize| -> String {
        let is_kept = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        text.chars().take(longest).map(|letter| if is_kept(letter) { letter } else { '_' }).collect()
    };
    let seat = format!("__varved.{}.{kind}.{}", plain(config.group(), LONGEST_GROUP), plain(name, LONGEST_NAME));
    if name.len() > LONGEST_NAME { format!("{seat}.{:016x}", xxh3_64(name.as_bytes())) } else { seat }
}

#[derive(Default)]
pub struct Survey {
    pub present: BTreeSet<Seat>,
    /// Those that somebody made with more than one partition.
    pub oversized: BTreeSet<Seat>,
    absent: Vec<Seat>,
    /// Those that can be neither seen nor made.
    refused: Vec<(Seat, Error)>,
}

impl Survey {
    async fn of(cluster: &Cluster, seats: &BTreeSet<Seat>) -> Result<Self> {
        let mut survey = Self::default();
        for (seat, found) in cluster.describe(seats.iter().cloned().collect()).await? {
            match found {
                Ok(description) => {
                    survey.oversized.extend((description.partitions > 1).then(|| seat.clone()));
                    survey.present.insert(seat);
                }
                Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => survey.absent.push(seat),
                Err(code) => survey.refused.push((seat, Error::new(kind_of(code), code))),
            }
        }
        Ok(survey)
    }

    /// Returns the seats that Kafka has made, or in a trial would make.
    async fn make_absent(&mut self, cluster: &Cluster, is_trial: bool) -> Vec<Seat> {
        let (absent, mut made) = (std::mem::take(&mut self.absent), Vec::new());
        match cluster.create(absent.clone(), is_trial).await {
            Ok(outcomes) => {
                for (seat, code, message) in outcomes {
                    match code {
                        Code::NoError | Code::TopicAlreadyExists => made.push(seat),
                        _ if message.is_empty() => self.refused.push((seat, Error::new(kind_of(code), code))),
                        _ => self.refused.push((seat, Error::new(kind_of(code), message))),
                    }
                }
            }
            Err(error) => self.refused.extend(absent.into_iter().map(|seat| (seat, error.clone()))),
        }
        made
    }

    pub fn refusal(&self) -> Option<Error> {
        let (_, cause) = self.refused.iter().min_by_key(|(_, cause)| cause.is_transient())?;
        let seats: Vec<&str> = self.refused.iter().map(|(seat, _)| seat.as_str()).collect();
        Some(Error::new(
            cause.kind(),
            format!(
                "with `kafka.replicas`, a table runs only once it has an empty topic to be shared out by, and Kafka does \
                 not give these ({cause}); let this user create and describe them, or make each with one partition: {}",
                seats.join(" ")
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
pub async fn provide(cluster: &Cluster, seats: &BTreeSet<Seat>) -> Result<Survey> {
    let mut survey = Survey::of(cluster, seats).await?;
    let mut awaited = BTreeSet::from_iter(survey.make_absent(cluster, false).await);
    for _ in 0..LOOKS {
        if awaited.is_empty() {
            break;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
        let arrived = Survey::of(cluster, &awaited).await?.present;
        awaited.retain(|seat| !arrived.contains(seat));
        survey.present.extend(arrived);
    }
    Ok(survey)
}

/// Checks that each seat is there or could be made, and makes none.
pub async fn check(cluster: &Cluster, seats: &BTreeSet<Seat>) -> Result<()> {
    let mut survey = Survey::of(cluster, seats).await?;
    survey.make_absent(cluster, true).await;
    survey.refusal().map_or(Ok(()), Err)
}
