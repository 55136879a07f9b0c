//! A fake Kafka. It keeps only Kafka's own promise, which is that each partition's records come in order.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use varved_cdc::Records;
use varved_core::{Error, Result};
use varved_ingest::source::{Message, Outbox, Progress, Subscription, Topic, TopicIdCheck, subscription};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::write::TopicInfo;

use super::connector::Sent;
use super::scenario::Scenario;
use crate::store::Fate;

#[derive(Clone)]
pub struct FakeTopic {
    name: String,
    /// Each partition's records. A record's index is its offset.
    partitions: Arc<Vec<Vec<Sent>>>,
    began: Instant,
    /// The store's fate, so that the topic fails as often as the store, and stops failing with it.
    fate: Arc<Mutex<Fate>>,
}

impl FakeTopic {
    pub fn new(name: &str, scenario: &Scenario, fate: Arc<Mutex<Fate>>) -> Self {
        let mut partitions = vec![Vec::new(); scenario.partitions as usize];
        for sent in scenario.records.iter().filter(|sent| sent.record.topic == name) {
            partitions[sent.record.partition as usize].push(sent.clone());
        }
        Self { name: name.into(), partitions: Arc::new(partitions), began: Instant::now(), fate }
    }

    /// The records that a partition has by now.
    fn arrived(&self, partition: i32) -> &[Sent] {
        let records = &self.partitions[partition as usize];
        &records[..records.partition_point(|sent| sent.sending.arrives_after <= self.began.elapsed())]
    }

    fn fails_now(&self) -> bool {
        let fate = &mut *self.fate.lock().unwrap();
        let fails = fate.random.random_bool(fate.fault_rate);
        fate.faults += u64::from(fails);
        fails
    }
}

#[async_trait]
impl Topic for FakeTopic {
    fn name(&self) -> &str {
        &self.name
    }

    async fn subscribe(&self, stored: &SourceState) -> Result<Subscription> {
        let mut random = StdRng::seed_from_u64(self.fate.lock().unwrap().random.random());
        sleep(Duration::from_millis(random.random_range(0..50))).await;
        if self.fails_now() {
            return Err(outage());
        }
        let partitions = 0..self.partitions.len() as i32;
        let start_of = |partition| (partition, stored.offsets.get(&partition).copied().unwrap_or(0));
        let end_of = |partition| (partition, self.arrived(partition).len() as i64);
        let starts: Offsets = partitions.clone().map(start_of).collect();
        let ends = partitions.clone().map(end_of).collect();
        let origin = TopicInfo { starts: starts.clone(), ends, seeks: stored.seeks, ..TopicInfo::default() };
        let (outbox, subscription) = subscription(origin);

        let slow_partition = random.random_range(partitions);
        let slowness = [0.0, 0.85, 0.97][random.random_range(0..3)];
        let topic = self.clone();
        let progress = Progress::default();
        let feed =
            Feed { topic, outbox, random, next: starts, slow_partition, slowness, progress, has_said_drained: false };
        tokio::spawn(feed.run());
        // A pipeline takes a source without this check for one that reads files.
        Ok(Subscription { topic_id_check: Some(Arc::new(self.clone())), ..subscription })
    }
}

#[async_trait]
impl TopicIdCheck for FakeTopic {
    async fn is_topic_replaced(&self) -> bool {
        false
    }
}

fn outage() -> Error {
    Error::unavailable("the simulated brokers are down")
}

/// The broker's end of one subscription.
struct Feed {
    topic: FakeTopic,
    outbox: Outbox,
    random: StdRng,
    /// The next offset to deliver in each partition.
    next: Offsets,
    /// This partition is seldom fetched, so that the others get far ahead of it.
    slow_partition: i32,
    /// The chance that a fetch passes over the slow partition.
    slowness: f64,
    /// What the table has reported last.
    progress: Progress,
    /// As the real source does, a feed says `Drained` once for each report.
    has_said_drained: bool,
}

impl Feed {
    /// Delivers messages until the feed fails or the table drops its subscription.
    async fn run(mut self) {
        loop {
            sleep(Duration::from_millis(self.random.random_range(1..100))).await;
            let Ok(has_news) = self.outbox.progress.has_changed() else { return };
            if has_news {
                self.progress = self.outbox.progress.borrow_and_update().clone();
                self.has_said_drained = false;
            }
            let Some(message) = self.next_message() else { continue };
            let is_last = matches!(message, Message::Failed(_) | Message::Changed);
            if self.outbox.messages.send(message).await.is_err() || is_last {
                return;
            }
        }
    }

    fn next_message(&mut self) -> Option<Message> {
        if self.readable_partitions().is_empty() {
            return self.say_drained();
        }
        if self.topic.fails_now() {
            return Some(if self.random.random() { Message::Failed(outage()) } else { Message::Changed });
        }
        let chunk = self.fetch();
        (!chunk.is_empty()).then_some(Message::Records(chunk))
    }

    /// The partitions that have more records, and that the table has not paused.
    fn readable_partitions(&self) -> BTreeSet<i32> {
        let has_more = |partition: &i32| self.next[partition] < self.topic.arrived(*partition).len() as i64;
        let is_held = |partition: &i32| self.progress.held.contains(partition);
        self.next.keys().copied().filter(|partition| has_more(partition) && !is_held(partition)).collect()
    }

    fn say_drained(&mut self) -> Option<Message> {
        let is_wanted = self.progress.wants_drained || !self.progress.held.is_empty();
        if !is_wanted || self.has_said_drained {
            return None;
        }
        self.has_said_drained = true;
        Some(Message::Drained(self.progress.held.clone()))
    }

    /// A few bursts of records, each from a random partition.
    fn fetch(&mut self) -> Records {
        let mut chunk = Records::default();
        for _ in 0..self.random.random_range(1..=3) {
            let Some(partition) = self.readable_partitions().into_iter().choose(&mut self.random) else { break };
            if partition == self.slow_partition && self.random.random_bool(self.slowness) {
                continue;
            }
            let unread = &self.topic.arrived(partition)[self.next[&partition] as usize..];
            for Sent { record, .. } in unread.iter().take(self.random.random_range(1..=6)) {
                chunk.push(record.as_record());
                self.next.insert(partition, record.offset + 1);
            }
        }
        chunk
    }
}
