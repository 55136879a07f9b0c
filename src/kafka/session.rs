//! The thread that answers the replicas' consumer group.
//!
//! The group moves a seat in two rounds. The first takes it from its holder, who answers only after its table's last
//! commit. The second, which that answer starts, gives it to another. Seats that stay take no part in either.
//!
//! librdkafka keeps the group's assignment apart from what the client fetches. So every answer is an empty list, and no
//! seat is ever read.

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

/// How long a holder may take to give up a seat. The whole group waits for it.
pub const HAND_OVER: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// All the seats that a replica holds from now on. Those that it held before go to others once this is dropped.
#[derive(Default)]
pub struct Share {
    pub ownership_topics: BTreeSet<OwnershipTopic>,
    /// Whether others may already hold the seats that it no longer has.
    pub is_lost: bool,
    _receipt: Option<oneshot::Sender<()>>,
}

pub struct Session {
    group: String,
    /// The longest that a sound group takes to deal: it waits for a hand-over, and twice for a member that has died.
    longest_deal: Duration,
    held: BTreeSet<OwnershipTopic>,
    /// Set while the group waits for this replica to give up seats.
    receipt: Option<oneshot::Receiver<()>>,
    /// When it was last known to be a member. `None` until the next deal if it has never been one, or has been cut off.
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
        let (held, receipt, confirmed_at, last_warning) = Default::default();
        let longest_deal = 2 * timeout + HAND_OVER;
        Self { group, longest_deal, held, receipt, confirmed_at, has_joined: false, last_warning }
    }

    /// Returns when the sender of `subscriptions` is dropped.
    pub fn run(
        mut self,
        client: &BaseConsumer,
        mut subscriptions: watch::Receiver<BTreeSet<OwnershipTopic>>,
        shares: &mpsc::UnboundedSender<Result<Share>>,
    ) -> Result<()> {
        let queue = Queue::of(client);
        loop {
            let is_changed = subscriptions.has_changed();
            // A client that owes an answer could never close.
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
            let dealt = queue.poll(TICK).map(|mut event| self.handle(client, event.content())).transpose()?;
            if let Some(share) = dealt.flatten().or_else(|| self.give_up_if_cut_off()) {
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
        client
            .subscribe(&Vec::from_iter(ownership_topics.iter().map(String::as_str)))
            .map_err(|error| self.failed(&error))
    }

    fn handle(&mut self, client: &BaseConsumer, content: Content<'_>) -> Result<Option<Share>> {
        match content {
            Content::Assigned(ownership_topics) => {
                client.incremental_assign(&TopicPartitionList::new()).map_err(|error| self.failed(&error))?;
                self.held.extend(ownership_topics);
                (self.confirmed_at, self.has_joined) = (Some(Instant::now()), true);
                return Ok(Some(Share { ownership_topics: self.held.clone(), ..Share::default() }));
            }
            Content::Revoked(ownership_topics) => {
                self.held.retain(|ownership_topic| !ownership_topics.contains(ownership_topic));
                let (sender, receipt) = oneshot::channel();
                self.receipt = Some(receipt);
                let is_lost = client.assignment_lost();
                return Ok(Some(Share { ownership_topics: self.held.clone(), is_lost, _receipt: Some(sender) }));
            }
            Content::Statistics(json) => {
                if serde_json::from_str::<Statistics>(&json).is_ok_and(|all| all.cgrp.join_state == "steady") {
                    self.confirmed_at = self.confirmed_at.map(|_| Instant::now());
                }
            }
            Content::Error { code, message, is_fatal, .. } => self.error(code, &message, is_fatal)?,
            Content::Log(line) => tracing::debug!("librdkafka: {line}"),
            Content::Record(_) | Content::Other => {}
        }
        Ok(None)
    }

    /// librdkafka times a session out only between deals. In the middle of one, it would keep its seats for ever.
    fn give_up_if_cut_off(&mut self) -> Option<Share> {
        self.confirmed_at.take_if(|at| at.elapsed() > self.longest_deal)?;
        Some(Share { is_lost: true, ..Share::default() })
    }

    fn error(&mut self, code: Code, message: &str, is_fatal: bool) -> Result<()> {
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
