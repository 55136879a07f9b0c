//! A replica's place in the consumer group: it subscribes to ownership topics, and hears which it holds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::BaseConsumer;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use varved_core::{Error, Result};

use super::ownership_topics::{self, OwnershipTopic};
use super::session::{Assignment, Session};
use super::{CLOSING, Shared};

/// Every change of the subscription starts a rebalance, so changes are gathered until there is a pause this long.
const QUIET: Duration = Duration::from_millis(500);
/// How long changes are gathered at most.
const LONGEST_GATHERING: Duration = Duration::from_secs(5);
/// How often the topics are looked for again. A table whose ownership topic has been deleted has no owner until then.
const SURVEY_INTERVAL: Duration = Duration::from_secs(10);
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(300);

pub struct Member {
    wanted: watch::Sender<BTreeSet<OwnershipTopic>>,
    /// This needs no bound: the group rebalances at most once a heartbeat, and a revocation waits until its share is
    /// dropped.
    shares: mpsc::UnboundedReceiver<Result<Assignment>>,
    /// The session lasts as long as this task.
    subscriber: JoinSet<Error>,
    /// Resolves when the client has left the group.
    left: oneshot::Receiver<()>,
}

impl Member {
    /// Starts the session's thread. The replica joins the group once it wants a topic.
    pub(super) fn new(client: Arc<BaseConsumer>, session: Session, kafka: Arc<Shared>) -> Result<Self> {
        let (wanted, wanted_updates) = watch::channel(BTreeSet::new());
        let (subscription, subscriptions) = watch::channel(BTreeSet::new());
        let (share_sender, shares) = mpsc::unbounded_channel();
        let (left_sender, left) = oneshot::channel::<()>();
        let run_session = move || {
            if let Err(error) = session.run(&client, subscriptions, &share_sender) {
                // The daemon may have stopped listening.
                let _ = share_sender.send(Err(error));
            }
            // This leaves the group, and blocks until the coordinator has heard.
            drop(client);
            drop(left_sender);
        };
        std::thread::Builder::new().name("varved-replica".into()).spawn(run_session).map_err(Error::internal)?;
        let mut subscriber = JoinSet::new();
        subscriber.spawn(keep_subscribed(kafka, wanted_updates, subscription));
        Ok(Self { wanted, shares, subscriber, left })
    }

    /// Says which ownership topics this replica could take.
    pub fn want(&self, ownership_topics: BTreeSet<OwnershipTopic>) {
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, ownership_topics) != *wanted);
    }

    /// Waits for the next share. An error means that the replica can take no part in the group. Nothing is lost if the
    /// call is dropped.
    pub async fn next_share(&mut self) -> Result<Assignment> {
        tokio::select! {
            biased;
            Some(failure) = self.subscriber.join_next() => Err(failure.unwrap_or_else(Error::internal)),
            Some(share) = self.shares.recv() => share,
            else => Err(Error::internal("the replica's session ended without a word")),
        }
    }

    /// Lets the other replicas take its topics now, and not only when its session has timed out.
    pub async fn leave(mut self) {
        self.subscriber.shutdown().await;
        let _ = timeout(CLOSING, self.left).await;
    }
}

/// Creates the wanted topics, and keeps the subscription equal to them. It returns only if Kafka refuses them all
/// before the replica has joined.
async fn keep_subscribed(
    kafka: Arc<Shared>,
    mut wanted_updates: watch::Receiver<BTreeSet<OwnershipTopic>>,
    subscription: watch::Sender<BTreeSet<OwnershipTopic>>,
) -> Error {
    let mut logged_at: Option<Instant> = None;
    let mut has_joined = false;
    loop {
        let has_changed = wait_for_changes(&mut wanted_updates).await;
        let wanted = wanted_updates.borrow_and_update().clone();
        let survey = match ownership_topics::ensure(&kafka.cluster, &wanted).await {
            Ok(survey) => survey,
            Err(error) => {
                tracing::warn!("{error}");
                continue;
            }
        };
        let subscribed = subscription.borrow().clone();
        for topic in survey.oversized.difference(&subscribed) {
            tracing::warn!("the topic {topic} has more than one partition, so the replicas' shares may be uneven");
        }
        // A subscribed topic stays even if one broker briefly fails to show it, so that its table does not move.
        let ownership_topics: BTreeSet<OwnershipTopic> =
            survey.present.iter().chain(subscribed.intersection(&wanted)).cloned().collect();
        has_joined |= !ownership_topics.is_empty();
        if ownership_topics != subscribed {
            subscription.send_replace(ownership_topics);
        }
        let Some(error) = survey.error() else {
            logged_at = None;
            continue;
        };
        if !has_joined && !error.is_transient() {
            return error;
        }
        if has_changed || logged_at.is_none_or(|at| at.elapsed() > ERROR_LOG_INTERVAL) {
            logged_at = Some(Instant::now());
            tracing::error!("{error}");
        }
    }
}

/// Waits until the wanted topics have changed and settled, or until the next survey is due. Returns whether they
/// changed.
async fn wait_for_changes(wanted: &mut watch::Receiver<BTreeSet<OwnershipTopic>>) -> bool {
    if !matches!(timeout(SURVEY_INTERVAL, wanted.changed()).await, Ok(Ok(()))) {
        return false;
    }
    let first_change = Instant::now();
    while matches!(timeout(QUIET, wanted.changed()).await, Ok(Ok(()))) {
        if first_change.elapsed() >= LONGEST_GATHERING {
            break;
        }
    }
    true
}
