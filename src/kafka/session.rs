//! The thread that answers the replicas' consumer group.
//!
//! The group moves an ownership topic in two rebalances. The first revokes it from its owner, who answers only after
//! its table's last commit. That answer starts the second, which assigns the topic to another replica. Topics that stay
//! with their owner take no part in either.
//!
//! librdkafka keeps the group's assignment apart from what the client fetches. So every answer is an empty list, and no
//! ownership topic is ever read.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaErrorCode as Code;
use serde::Deserialize;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot, watch};
use varved_core::{Error, Result};

use super::native::{Content, Queue};
use super::ownership_topics::OwnershipTopic;

/// How long a replica may take to give up an ownership topic. The whole group waits for it.
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// All the ownership topics that a replica holds from now on. The topics that it has lost go to other replicas once
/// this is dropped.
#[derive(Default)]
pub struct Assignment {
    pub ownership_topics: BTreeSet<OwnershipTopic>,
    /// Whether others may already hold the topics that this replica has lost.
    pub is_lost: bool,
    /// Dropping this tells the session to answer the revocation.
    _receipt: Option<oneshot::Sender<()>>,
}

pub struct Session {
    group: String,
    /// The longest that a healthy group takes to rebalance: it waits for a hand-over, and twice for a member that has
    /// died.
    longest_rebalance: Duration,
    held: BTreeSet<OwnershipTopic>,
    /// Set while the group waits for this replica to give up topics.
    receipt: Option<oneshot::Receiver<()>>,
    /// When the replica was last known to be a member. `None` before its first assignment, and from being cut off until
    /// the next.
    confirmed_at: Option<Instant>,
    has_joined: bool,
    last_warning: Option<Instant>,
}

#[derive(Deserialize)]
struct Statistics {
    cgrp: GroupStatistics,
}

#[derive(Deserialize)]
struct GroupStatistics {
    join_state: String,
}

impl Session {
    pub fn new(group: String, timeout: Duration) -> Self {
        let longest_rebalance = 2 * timeout + HANDOVER_TIMEOUT;
        Self {
            group,
            longest_rebalance,
            held: BTreeSet::new(),
            receipt: None,
            confirmed_at: None,
            has_joined: false,
            last_warning: None,
        }
    }

    /// Returns when the sender of `subscriptions` is dropped.
    pub fn run(
        mut self,
        client: &BaseConsumer,
        mut subscriptions: watch::Receiver<BTreeSet<OwnershipTopic>>,
        shares: &mpsc::UnboundedSender<Result<Assignment>>,
    ) -> Result<()> {
        let queue = Queue::of(client);
        loop {
            let is_changed = subscriptions.has_changed();
            // A revocation is answered at shutdown too, because a client that owes an answer could never close.
            let is_due = |receipt: &mut oneshot::Receiver<()>| {
                is_changed.is_err() || receipt.try_recv() != Err(TryRecvError::Empty)
            };
            if self.receipt.take_if(is_due).is_some() {
                client.incremental_unassign(&TopicPartitionList::new()).map_err(|error| self.failed(&error))?;
            }
            match is_changed {
                Err(_) => return Ok(()),
                Ok(true) => self.subscribe(client, &subscriptions.borrow_and_update().clone())?,
                Ok(false) => {}
            }
            let share = match queue.poll(TICK) {
                Some(mut event) => self.handle(client, event.content())?,
                None => None,
            };
            if let Some(share) = share.or_else(|| self.give_up_if_cut_off()) {
                // The daemon may have stopped listening.
                let _ = shares.send(Ok(share));
            }
        }
    }

    fn subscribe(&self, client: &BaseConsumer, ownership_topics: &BTreeSet<OwnershipTopic>) -> Result<()> {
        if ownership_topics.is_empty() {
            client.unsubscribe();
            return Ok(());
        }
        let names: Vec<&str> = ownership_topics.iter().map(String::as_str).collect();
        client.subscribe(&names).map_err(|error| self.failed(&error))
    }

    /// Handles one event, and returns the replica's new share if the event changes it.
    fn handle(&mut self, client: &BaseConsumer, content: Content<'_>) -> Result<Option<Assignment>> {
        match content {
            Content::Assigned(ownership_topics) => {
                client.incremental_assign(&TopicPartitionList::new()).map_err(|error| self.failed(&error))?;
                self.held.extend(ownership_topics);
                self.confirmed_at = Some(Instant::now());
                self.has_joined = true;
                return Ok(Some(Assignment { ownership_topics: self.held.clone(), ..Assignment::default() }));
            }
            Content::Revoked(ownership_topics) => {
                self.held.retain(|topic| !ownership_topics.contains(topic));
                let (sender, receipt) = oneshot::channel();
                self.receipt = Some(receipt);
                let is_lost = client.assignment_lost();
                return Ok(Some(Assignment { ownership_topics: self.held.clone(), is_lost, _receipt: Some(sender) }));
            }
            Content::Statistics(json) => {
                let is_steady =
                    serde_json::from_str::<Statistics>(&json).is_ok_and(|all| all.cgrp.join_state == "steady");
                if is_steady && self.confirmed_at.is_some() {
                    self.confirmed_at = Some(Instant::now());
                }
            }
            Content::Error { code, message, is_fatal, .. } => self.handle_error(code, &message, is_fatal)?,
            Content::Log(line) => tracing::debug!("librdkafka: {line}"),
            Content::Record(_) | Content::Other => {}
        }
        Ok(None)
    }

    /// Gives up every topic if a rebalance lasts too long. librdkafka times a session out only between rebalances, so
    /// in the middle of one it would keep its topics for ever.
    fn give_up_if_cut_off(&mut self) -> Option<Assignment> {
        self.confirmed_at.take_if(|at| at.elapsed() > self.longest_rebalance)?;
        Some(Assignment { is_lost: true, ..Assignment::default() })
    }

    fn handle_error(&mut self, code: Code, message: &str, is_fatal: bool) -> Result<()> {
        let advice = match code {
            Code::GroupAuthorizationFailed => Some("let this Kafka user read that group"),
            Code::InvalidSessionTimeout => {
                Some("set `session.timeout.ms` in `kafka.options` to one that the brokers allow")
            }
            Code::InconsistentGroupProtocol => Some("another program uses that group; set another `kafka.group`"),
            _ => None,
        };
        let failure = format!("cannot take part in the consumer group {}: {message}", self.group);
        if is_fatal || (advice.is_some() && !self.has_joined) {
            return Err(Error::input(format!("{failure}; {}", advice.unwrap_or("start varved again"))));
        }
        if code != Code::AllBrokersDown && self.last_warning.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("{failure}");
        }
        Ok(())
    }

    fn failed(&self, error: &KafkaError) -> Error {
        Error::unavailable(format!("cannot take part in the consumer group {}: {error}", self.group))
    }
}
