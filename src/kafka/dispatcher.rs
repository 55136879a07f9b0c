//! The thread that polls the process's one consumer, and deals its records out to the tables.
//!
//! It joins no group. Every partition is assigned with an explicit offset, and a table that cannot take more has its
//! partitions unassigned until it can, so that it holds up no other.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::types::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};
use varved_core::Error;
use varved_core::error::Remedy;
use varved_ingest::source::{Message, chunk_bytes};
use varved_table::ledger::Offsets;

use super::continuity::Verdict;
use super::feed::{Feed, Orders};
use super::native::{self, Content, Descriptions, Place, Queue};

/// How long records wait for their chunk to fill.
const LINGER: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(500);
/// How long a full table may hold up the consumer, when others read from it too, and when none does.
const TIMEOUT: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// Reading the clock for every record would show in a profile.
const EVENTS_PER_LOOK: usize = 256;

pub enum Command {
    Subscribe(String, Box<Feed>),
    /// The same, unless the topic is being read.
    Peek(String, Box<Feed>),
    /// The topics as they are now.
    Compare(Descriptions),
    Close,
}

pub struct Dispatcher {
    client: Arc<BaseConsumer>,
    reporter: Arc<BaseConsumer>,
    source_bytes: usize,
    /// By the topic's name.
    feeds: HashMap<Vec<u8>, Feed>,
    last_warning: Option<Instant>,
}

impl Dispatcher {
    pub fn new(client: Arc<BaseConsumer>, reporter: Arc<BaseConsumer>, source_bytes: usize) -> Self {
        Self { client, reporter, source_bytes, feeds: HashMap::default(), last_warning: None }
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let client = self.client.clone();
        let queue = Queue::of(&client);
        loop {
            let is_closing = self.obey(commands);
            self.tend_feeds();
            if is_closing {
                return;
            }
            let tick = if self.feeds.values().any(Feed::is_busy) { LINGER } else { IDLE_TICK };
            let Some(mut first) = queue.poll(tick) else { continue };
            self.deal(first.content());
            let (start, mut events) = (Instant::now(), 0);
            while let Some(mut event) =
                queue.poll(Duration::ZERO).or_else(|| queue.poll(LINGER.saturating_sub(start.elapsed())))
            {
                self.deal(event.content());
                events += 1;
                if events % EVENTS_PER_LOOK == 0 && start.elapsed() > LINGER {
                    break;
                }
            }
        }
    }

    /// Returns true when it is time to close.
    fn obey(&mut self, commands: &Receiver<Command>) -> bool {
        loop {
            match commands.try_recv() {
                Ok(Command::Peek(topic, mut feed))
                    if self.feeds.get(topic.as_bytes()).is_some_and(|reading| !reading.is_dropped()) =>
                {
                    feed.end(Message::Changed);
                    feed.hand_over(Duration::ZERO);
                }
                Ok(Command::Subscribe(topic, feed) | Command::Peek(topic, feed)) => {
                    if let Some(mut old) = self.feeds.insert(topic.clone().into(), *feed) {
                        old.end(Message::Changed);
                        follow(&self.client, &self.reporter, &topic, &mut old);
                    }
                    // Unasked, librdkafka takes up to a second to look for a new topic's leaders. The answer is its own
                    // to keep, so only a first topic, which holds up no other, waits for the connection.
                    let _ = self
                        .client
                        .fetch_metadata(Some(&topic), if self.feeds.len() == 1 { IDLE_TICK } else { Duration::ZERO });
                }
                Ok(Command::Compare(topics)) => {
                    for (topic, now) in topics {
                        let Some(feed) = self.feeds.get_mut(topic.as_bytes()) else { continue };
                        // A broker that lags may still count the partitions of before.
                        if now.map_or_else(
                            |code| code == Code::UnknownTopicOrPartition,
                            |now| now.id != feed.description.id || now.partitions > feed.description.partitions,
                        ) {
                            feed.end(Message::Changed);
                        }
                    }
                }
                Err(TryRecvError::Empty) => return false,
                Ok(Command::Close) | Err(TryRecvError::Disconnected) => return true,
            }
        }
    }

    fn patience(&self) -> Duration {
        TIMEOUT[usize::from(self.feeds.len() == 1)]
    }

    fn tend_feeds(&mut self) {
        let reports = Queue::of(&self.reporter);
        while reports.poll(Duration::ZERO).is_some() {}
        let patience = self.patience();
        self.feeds.retain(|topic, feed| {
            let is_dropped = feed.is_dropped();
            feed.hand_over(patience);
            follow(&self.client, &self.reporter, &String::from_utf8_lossy(topic), feed);
            !is_dropped
        });
    }

    fn deal(&mut self, content: Content<'_>) {
        match content {
            Content::Record(record) => {
                let (chunk_bytes, patience) = (chunk_bytes(self.source_bytes, self.feeds.len()), self.patience());
                let topic = record.topic;
                let Some(feed) = self.feeds.get_mut(topic) else { return };
                if feed.push(record, chunk_bytes) {
                    feed.hand_over(patience);
                }
                ask_if_in_doubt(&self.client, topic, feed);
            }
            Content::Error { message, is_fatal: true, .. } => {
                let error = Error::input(format!("the Kafka client has failed: {message}; start varved again"));
                self.feeds.values_mut().for_each(|feed| feed.end(Message::Failed(error.clone())));
            }
            Content::Error { code, message, place: Some(place), .. } => self.partition_error(code, &message, &place),
            Content::Error { code: Code::AllBrokersDown, .. } | Content::Other => {}
            Content::Error { message, .. } => self.warn(&message),
            Content::Assigned(_) | Content::Revoked(_) | Content::Statistics(_) => {}
            Content::Log(line) => tracing::debug!("librdkafka: {line}"),
        }
    }

    /// After some errors librdkafka reads on past the records that it lost, so none leaves the feed running.
    fn partition_error(&mut self, code: Code, message: &str, Place { topic, partition, offset }: &Place) {
        let Some(feed) = self.feeds.get_mut(topic.as_bytes()) else { return };
        let failure = format!("cannot read {topic} partition {partition} at offset {offset}: {message}");
        match code {
            Code::PartitionEOF => {
                feed.reach(*partition, *offset);
                ask_if_in_doubt(&self.client, topic.as_bytes(), feed);
            }
            Code::AutoOffsetReset if feed.is_asking_broker(*partition) => feed.heed(*partition, Verdict::Lost),
            Code::BadMessage
            | Code::BadCompression
            | Code::NotImplemented
            | Code::InvalidMessage
            | Code::LogTruncation => {
                let skip = Remedy::skip_record(*partition, *offset);
                let error = Error::input(format!("{failure}; {skip} goes past it")).with_remedies([skip]);
                feed.end(Message::Failed(error.at_record(*partition, *offset)));
            }
            Code::TopicAuthorizationFailed => feed.end(Message::Failed(Error::input(failure))),
            _ => {
                feed.end(Message::Changed);
                self.warn(&failure);
            }
        }
    }

    fn warn(&mut self, message: &str) {
        if self.last_warning.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("waiting for Kafka: {message}");
        }
    }
}

/// It comes before the next poll, which then gives nothing of the partition that was fetched before.
fn ask_if_in_doubt(client: &BaseConsumer, topic: &[u8], feed: &mut Feed) {
    if let Some((partition, last)) = feed.doubt.take()
        && let Err(error) = native::seek_past(client, &String::from_utf8_lossy(topic), partition, last)
    {
        tracing::debug!("cannot have a leader epoch confirmed: {error}");
        feed.end(Message::Changed);
    }
}

/// Carries out a feed's orders.
fn follow(client: &BaseConsumer, reporter: &BaseConsumer, topic: &str, feed: &mut Feed) {
    let Orders { assign, unassign, commit } = feed.orders();
    let with = |offsets: Offsets, call: &dyn Fn(&TopicPartitionList) -> KafkaResult<()>| {
        if offsets.is_empty() {
            return Ok(());
        }
        let mut list = TopicPartitionList::new();
        offsets
            .into_iter()
            .try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, Offset::Offset(offset)))?;
        call(&list)
    };
    // The group's offsets are for dashboards. Nothing reads them back.
    if let Err(error) = with(commit, &|list| reporter.commit(list, CommitMode::Async)) {
        tracing::debug!("cannot commit the offsets of {topic} to the group: {error}");
    }
    let assigned = with(unassign, &|list| client.incremental_unassign(list))
        .and_then(|()| with(assign, &|list| client.incremental_assign(list)));
    if let Err(error) = assigned {
        feed.end(Message::Failed(Error::internal(format!("cannot assign the partitions of {topic}: {error}"))));
    }
}
