//! Questions to the brokers: which topics there are, and whether a table can go on in one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::types::RDKafkaErrorCode as Code;
use tokio::sync::Semaphore;
use varved_core::env::lock;
use varved_core::error::Remedy;
use varved_core::{Error, Result};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::write::Origin;

use super::native::{self, Content, Creations, Description, Descriptions, Queue};

const TIMEOUT: Duration = Duration::from_secs(8);
/// Each question blocks a thread.
const PARALLEL_QUESTIONS: usize = 4;

/// A topic as a reading of it begins.
pub struct Start {
    pub origin: Origin,
    pub description: Description,
    /// The oldest offset of each partition.
    pub firsts: Offsets,
}

pub struct Cluster {
    pub client: Arc<BaseConsumer>,
    brokers: String,
    turns: Arc<Semaphore>,
    /// Why the last connection failed. A question itself only times out.
    trouble: Mutex<Option<String>>,
}

impl Cluster {
    pub fn new(client: BaseConsumer, brokers: &str) -> Self {
        Self {
            client: Arc::new(client),
            brokers: brokers.into(),
            turns: Arc::new(Semaphore::new(PARALLEL_QUESTIONS)),
            trouble: Mutex::default(),
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&BaseConsumer) -> Result<T, Code> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turns.clone().acquire_owned().await.map_err(Error::internal)?;
        let client = self.client.clone();
        // The turn lasts as long as the thread is blocked, even if the caller stops waiting.
        let (answer, _) =
            tokio::task::spawn_blocking(move || (question(&client), turn)).await.map_err(Error::internal)?;
        let mut trouble = lock(&self.trouble);
        let queue = Queue::of(&self.client);
        while let Some(mut event) = queue.poll(Duration::ZERO) {
            if let Content::Error { code, message, .. } = event.content()
                && code != Code::AllBrokersDown
            {
                *trouble = Some(message.into());
            }
        }
        match answer {
            Ok(answer) => {
                *trouble = None;
                Ok(answer)
            }
            Err(
                code @ (Code::NotLeaderForPartition
                | Code::LeaderNotAvailable
                | Code::UnknownPartition
                | Code::UnknownTopicOrPartition),
            ) => Err(Error::conflict(format!("a partition has no leader just now: {code}"))),
            Err(code) => {
                let cause = trouble.clone().unwrap_or_else(|| code.to_string());
                Err(Error::unavailable(format!(
                    "cannot reach Kafka at {}: {cause}; check `kafka.brokers` and `kafka.options`",
                    self.brokers
                )))
            }
        }
    }

    pub async fn topics(&self) -> Result<Vec<String>> {
        self.ask(|client| {
            let metadata = client.fetch_metadata(None, TIMEOUT).map_err(code)?;
            Ok(metadata.topics().iter().map(|topic| topic.name().to_string()).collect())
        })
        .await
    }

    pub async fn describe(&self, topics: Vec<String>) -> Result<Descriptions> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        self.ask(move |client| native::describe_topics(client, live_broker(client, &topics[0])?, &topics, TIMEOUT))
            .await
    }

    /// Makes topics of one partition, or in a trial only asks whether it could.
    pub async fn create(&self, topics: Vec<String>, is_trial: bool) -> Result<Creations> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        self.ask(move |client| native::create_topics(client, &topics, is_trial, TIMEOUT)).await
    }

    /// Where reading starts for a table that stands at `source_state`. It is an error if records in between are gone.
    pub async fn start(&self, topic: &str, source_state: &SourceState) -> Result<Start> {
        let description = match self
            .describe(vec![topic.into()])
            .await?
            .pop()
            .map_or(Err(Code::UnknownTopicOrPartition), |(_, found)| found)
        {
            Ok(description) => description,
            Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => return Err(self.missing(topic)),
            Err(Code::TopicAuthorizationFailed) => {
                return Err(Error::input(format!("this Kafka user may not read the topic {topic}")));
            }
            Err(code) => return Err(Error::unavailable(format!("Kafka cannot describe the topic {topic}: {code}"))),
        };
        let (name, partitions) = (topic.to_string(), description.partitions);
        let bounds = move |client: &BaseConsumer| {
            let bounds =
                (0..partitions).map(|partition| client.fetch_watermarks(&name, partition, TIMEOUT).map_err(code));
            Ok((bounds.collect::<Result<Vec<_>, _>>()?, client.client().fetch_cluster_id(Duration::ZERO)))
        };
        let (bounds, cluster_id) = self.ask(bounds).await?;
        let mut origin =
            Origin { topic_id: description.id.clone(), cluster_id, seeks: source_state.seeks, ..Origin::default() };
        check_identity(topic, source_state, &origin)?;
        let lacking = source_state.offsets.keys().find(|&&partition| partition >= partitions);
        // Under the same id, such a partition can only be a slip in a seek.
        if let Some(partition) = lacking.filter(|_| source_state.topic_id.is_none()) {
            return Err(must_start_over(format!(
                "the topic {topic} has no partition {partition}, so it was re-created"
            )));
        }
        origin.starts = starts(topic, &source_state.offsets, &bounds)?;
        origin.ends = (0..).zip(&bounds).map(|(partition, &(_, end))| (partition, end)).collect();
        let firsts = (0..).zip(&bounds).map(|(partition, &(first, _))| (partition, first)).collect();
        Ok(Start { origin, description, firsts })
    }

    /// Fails if the records before these oldest offsets may have held rows that no later record has.
    ///
    /// Compaction alone removes only what a later record of the key replaces.
    pub async fn require_whole(&self, topic: &str, firsts: &Offsets) -> Result<()> {
        let Some((partition, first)) = firsts.iter().find(|(_, first)| **first > 0) else { return Ok(()) };
        let name = topic.to_string();
        let policy = self.ask(move |client| match topic_setting(client, &name, "cleanup.policy") {
            Err(Code::TopicAuthorizationFailed | Code::UnsupportedFeature | Code::UnsupportedVersion) => Ok(None),
            answer => answer,
        });
        let doubt = match policy.await?.as_deref().map(str::trim) {
            Some("compact") => return Ok(()),
            Some(_) => "",
            None => " (unless the topic is only compacted, which Kafka does not tell this user)",
        };
        let seek = Remedy::seek_to_earliest();
        Err(Error::input(format!(
            "the first records of {topic} have expired{doubt}: partition {partition} starts at offset {first}, so the \
             table would lack the rows that have not changed since; have the connector take a new snapshot if you need \
             them, and {seek} goes on from the oldest record that is left, as \
             `accept_expired_start = true` would"
        ))
        .with_remedies([seek]))
    }

    pub fn missing(&self, topic: &str) -> Error {
        Error::input(format!(
            "Kafka at {} has no topic {topic}; check its spelling, and that its connector has started",
            self.brokers
        ))
    }
}

/// Any will do for a question about topics. Left to itself, librdkafka waits for the controller, which its mock lacks.
fn live_broker(client: &BaseConsumer, topic: &str) -> Result<i32, Code> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT).map_err(code)?;
    let brokers = metadata.brokers();
    let broker = brokers.iter().find(|broker| broker.id() == metadata.orig_broker_id()).or(brokers.first());
    Ok(broker.ok_or(Code::AllBrokersDown)?.id())
}

fn topic_setting(client: &BaseConsumer, topic: &str, name: &str) -> Result<Option<String>, Code> {
    Ok(native::topic_settings(client, live_broker(client, topic)?, topic, TIMEOUT)?.remove(name))
}

fn code(error: rdkafka::error::KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}

/// An error after which the stored offsets are of no use.
fn must_start_over(cause: String) -> Error {
    let seek = Remedy::seek_to_earliest();
    Error::input(format!("{cause}; {seek} goes on from the oldest record that it has")).with_remedies([seek])
}

fn check_identity(topic: &str, stored: &SourceState, found: &Origin) -> Result<()> {
    let changes = [
        ("is in another Kafka cluster", &stored.cluster_id, &found.cluster_id),
        ("was deleted and re-created", &stored.topic_id, &found.topic_id),
    ];
    for (change, stored, found) in changes {
        if let Some((stored, found)) = stored.as_ref().zip(found.as_ref()).filter(|(stored, found)| stored != found) {
            return Err(must_start_over(format!(
                "the topic {topic} {change} (id {found}, not {stored}), so the stored offsets mean nothing in it"
            )));
        }
    }
    Ok(())
}

/// `bounds` are each partition's first offset and its end.
fn starts(topic: &str, stored: &Offsets, bounds: &[(i64, i64)]) -> Result<Offsets> {
    let mut starts = Offsets::new();
    let mut gaps = Vec::new();
    let mut past_gaps = Offsets::new();
    for (partition, &(first, end)) in (0..).zip(bounds) {
        // A new table takes what there is, once `require_whole` or a seek allows it. To an old one, all of a new partition is due.
        let next = stored.get(&partition).copied().unwrap_or(if stored.is_empty() { first } else { 0 });
        if next > end {
            let fact =
                format!("the table stands at offset {next} of {topic} partition {partition}, which ends at {end}");
            return Err(must_start_over(format!("{fact}: the topic was re-created or cut back")));
        }
        if next < first {
            gaps.push(format!("partition {partition} is to go on at offset {next}, but now starts at {first}"));
            past_gaps.insert(partition, first);
        }
        starts.insert(partition, next);
    }
    if !gaps.is_empty() {
        let seek = Remedy::seek_to(past_gaps);
        return Err(Error::input(format!(
            "records of {topic} expired unread, which leaves a gap: {}; to go on without them, run {seek}",
            gaps.join(", ")
        ))
        .with_remedies([seek]));
    }
    Ok(starts)
}
