//! Kafka as a source. However many tables there are, a process has one consumer, since each costs threads and buffers.

mod cluster;
mod dispatcher;
mod continuity;
mod ends;
mod feed;
mod member;
mod native;
mod oauth;
mod options;
mod ownership_topics;
mod session;

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::consumer::BaseConsumer;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use varved_core::config::{Config, KafkaConfig, TableConfig};
use varved_core::env::Env;
use varved_core::{Error, Result};
use varved_ingest::source::{Source, Subscription, Topic, TopicIdCheck, subscription};
use varved_table::ledger::{Offsets, SourceState};

use cluster::Cluster;
use dispatcher::{Command, Dispatcher};
pub use ends::Sighting;
use feed::Feed;
pub use member::Member;
use oauth::Login;
pub use ownership_topics::{OwnershipTopic, ownership_topic};
use session::Session;
pub use session::{HAND_OVER, Share};

/// How often the brokers are asked for new topics and partitions.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(3);
/// How long a commit waits to hear that its topic is the same. Without brokers, no other can have been read either.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the last offsets may take to reach the group.
const CLOSING: Duration = Duration::from_secs(3);

pub struct Kafka {
    config: Arc<Config>,
    shared: Arc<Shared>,
    /// The topics that have been found, and those of them that the daemon has yet to take.
    known: BTreeSet<String>,
    untaken: VecDeque<String>,
    closed: Option<oneshot::Receiver<()>>,
    token_renewal: JoinSet<()>,
    /// For a replica, until it joins.
    membership: Option<(Arc<BaseConsumer>, Session)>,
    sightings: watch::Sender<Sighting>,
}

struct Shared {
    cluster: Cluster,
    /// Weak, so that the consumer's thread is the one that closes it, which blocks.
    consumer: std::sync::Weak<BaseConsumer>,
    reporter: std::sync::Weak<BaseConsumer>,
    commands: mpsc::Sender<Command>,
    is_bounded: bool,
}

impl Shared {
    fn command(&self, command: Command) {
        // If the thread has ended, the feed is dropped here, which its table notices.
        let _ = self.commands.send(command);
        if let Some(consumer) = self.consumer.upgrade() {
            native::interrupt(&consumer);
        }
    }
}

impl Kafka {
    /// Checks the settings without connecting.
    pub fn check(config: &KafkaConfig) -> Result<()> {
        Login::of(config)?;
        options::check(config)
    }

    /// With `is_bounded`, only the topics and records that are there at the start are read.
    pub async fn connect(config: Arc<Config>, env: &Arc<Env>, is_bounded: bool) -> Result<Self> {
        let kafka = config.kafka.as_ref().ok_or_else(|| Error::config("the config has no `[kafka]` with `brokers`"))?;
        Self::check(kafka)?;
        let source_bytes = env.memory.source_bytes();
        let cluster = Cluster::new(options::inquirer(kafka)?, &kafka.brokers);
        let consumer = Arc::new(options::consumer(kafka, source_bytes / 2)?);
        let reporter = Arc::new(options::reporter(kafka)?);
        let mut membership = None;
        if kafka.replicas && !is_bounded {
            let (client, timeout) = options::member(kafka)?;
            membership = Some((Arc::new(client), Session::new(kafka.replica_group(), timeout)));
        }
        let mut token_renewal = JoinSet::new();
        if let Some(login) = Login::of(kafka)? {
            let mut clients = vec![cluster.client.clone(), consumer.clone(), reporter.clone()];
            clients.extend(membership.iter().map(|(client, _)| client.clone()));
            let wait = login.renew(env, &clients).await?;
            token_renewal.spawn(login.keep_renewing(env.clone(), clients, wait));
        }

        let ((commands, inbox), (is_closed, closed)) = (mpsc::channel(), oneshot::channel::<()>());
        let shared = Arc::new(Shared {
            cluster,
            consumer: Arc::downgrade(&consumer),
            reporter: Arc::downgrade(&reporter),
            commands,
            is_bounded,
        });
        let deal = move || {
            Dispatcher::new(consumer.clone(), reporter, source_bytes).run(&inbox);
            // The reporter has sent its last offsets. Nobody need wait for the consumer to close.
            drop(is_closed);
        };
        std::thread::Builder::new().name("varved-kafka".into()).spawn(deal).map_err(Error::internal)?;

        let mut source = Self {
            config,
            shared,
            known: BTreeSet::new(),
            untaken: VecDeque::new(),
            closed: Some(closed),
            token_renewal,
            membership,
            sightings: watch::Sender::new(Ok(Arc::default())),
        };
        source.discover().await?;
        Ok(source)
    }

    /// The topics that the config has tables for.
    pub fn topics(&self) -> &BTreeSet<String> {
        &self.known
    }

    /// An error for each topic that the config names and Kafka lacks.
    pub fn missing(&self) -> Vec<Error> {
        let running = self.config.tables.iter().filter(|table| !self.config.is_paused(table));
        running.filter_map(|table| self.lacks(table.topic.as_ref()?)).collect()
    }

    pub fn lacks(&self, topic: &str) -> Option<Error> {
        (!self.known.contains(topic)).then(|| self.shared.cluster.missing(topic))
    }

    /// From now on it finds this config's topics, also those that it has found before.
    pub fn follow(&mut self, config: Arc<Config>) {
        (self.config, self.known, self.untaken) = (config, BTreeSet::new(), VecDeque::new());
    }

    /// Makes it ask for the topics' ends, as often as it looks for new topics.
    pub fn watch_ends(&self) -> watch::Receiver<Sighting> {
        self.sightings.subscribe()
    }

    /// Checks that a table at this cursor could go on in the topic.
    pub async fn check_topic(&self, topic: &str, source_state: &SourceState) -> Result<()> {
        self.shared.cluster.start(topic, source_state).await.map(drop)
    }

    /// Checks that a new table would find the topic's first records.
    pub async fn check_whole(&self, topic: &str) -> Result<()> {
        let start = self.shared.cluster.start(topic, &SourceState::default()).await?;
        self.shared.cluster.require_whole(topic, &start.firsts).await
    }

    /// Checks that replicas could have these seats.
    pub async fn check_seats(&self, ownership_topics: &BTreeSet<OwnershipTopic>) -> Result<()> {
        ownership_topics::check(&self.shared.cluster, ownership_topics).await
    }

    /// Takes a place among the replicas. The member can leave only after [`Source::close`].
    pub fn join(&mut self) -> Result<Member> {
        let (client, session) = self.membership.take().ok_or_else(|| Error::internal("this process is no replica"))?;
        Member::new(client, session, self.shared.clone())
    }

    pub async fn discover(&mut self) -> Result<()> {
        for topic in self.shared.cluster.topics().await? {
            if self.config.reads(&topic) && self.known.insert(topic.clone()) {
                self.untaken.push_back(topic);
            }
        }
        Ok(())
    }

    async fn watch(&mut self) -> Result<()> {
        let topics = self.shared.cluster.describe(self.known.iter().cloned().collect()).await?;
        self.shared.command(Command::Compare(topics.clone()));
        let transactions = |table: &TableConfig| self.config.transaction_topic(table.group.as_ref()?);
        let mut of_topics = self.config.tables.iter().filter(|table| table.sql.is_none());
        if of_topics.any(|table| {
            table.topic.iter().chain(&transactions(table)).any(|topic| !self.known.contains(topic))
                || table.topic.is_none()
        }) {
            self.discover().await?;
        }
        // This comes last, since with no topic known, only the discovery shows that the brokers answer.
        if let Some(reporter) = self.shared.reporter.upgrade().filter(|_| !self.sightings.is_closed()) {
            // A partition without a leader only leaves the last sighting standing.
            let sighting =
                tokio::task::spawn_blocking(move || ends::of(&reporter, &topics)).await.map_err(Error::internal)?;
            let ends = sighting.inspect_err(|error| tracing::debug!("{error}")).unwrap_or_default();
            self.sightings.send_modify(|last| *last = Ok(ends));
        }
        Ok(())
    }
}

#[async_trait]
impl Source for Kafka {
    async fn next_topic(&mut self) -> Result<Option<Arc<dyn Topic>>> {
        while self.untaken.is_empty() && !self.shared.is_bounded {
            tokio::time::sleep(DISCOVERY_INTERVAL).await;
            if let Err(error) = self.watch().await {
                tracing::warn!("{error}");
                self.sightings.send_modify(|last| *last = Err(error));
            }
        }
        Ok(self
            .untaken
            .pop_front()
            .map(|name| Arc::new(KafkaTopic { name, shared: self.shared.clone() }) as Arc<dyn Topic>))
    }

    async fn close(&mut self) {
        self.token_renewal.shutdown().await;
        self.shared.command(Command::Close);
        if let Some(closed) = self.closed.take() {
            let _ = tokio::time::timeout(CLOSING, closed).await;
        }
    }
}

struct KafkaTopic {
    name: String,
    shared: Arc<Shared>,
}

impl KafkaTopic {
    async fn feed(&self, source_state: &SourceState, is_bounded: bool) -> Result<(Box<Feed>, Subscription)> {
        let start = self.shared.cluster.start(&self.name, source_state).await?;
        let (outbox, mut subscription) = subscription(start.origin.clone());
        let id = start.description.id.clone();
        subscription.topic_id_check =
            Some(Arc::new(Reading { topic: self.name.clone(), id, shared: self.shared.clone() }));
        let feed = Feed::new(&self.name, outbox, start, source_state, is_bounded);
        Ok((Box::new(feed), subscription))
    }
}

#[async_trait]
impl Topic for KafkaTopic {
    fn name(&self) -> &str {
        &self.name
    }

    async fn subscribe(&self, source_state: &SourceState) -> Result<Subscription> {
        let (feed, subscription) = self.feed(source_state, self.shared.is_bounded).await?;
        self.shared.command(Command::Subscribe(self.name.clone(), feed));
        Ok(subscription)
    }

    async fn require_whole(&self, starts: &Offsets) -> Result<()> {
        self.shared.cluster.require_whole(&self.name, starts).await
    }

    async fn peek(&self, source_state: &SourceState) -> Result<Subscription> {
        let (feed, subscription) = self.feed(source_state, true).await?;
        self.shared.command(Command::Peek(self.name.clone(), feed));
        Ok(subscription)
    }
}

struct Reading {
    topic: String,
    id: Option<String>,
    shared: Arc<Shared>,
}

#[async_trait]
impl TopicIdCheck for Reading {
    async fn is_topic_replaced(&self) -> bool {
        let answer =
            tokio::time::timeout(WITNESS_TIMEOUT, self.shared.cluster.describe(vec![self.topic.clone()])).await;
        answer.into_iter().flatten().flatten().any(|(_, now)| now.is_ok_and(|now| now.id != self.id))
    }
}
