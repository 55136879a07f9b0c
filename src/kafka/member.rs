//! A replica's place in the consumer group: it asks for seats, and hears which it holds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::BaseConsumer;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use varved_core::{Error, Result};

use super::ownership_topics::{self, OwnershipTopic};
use super::session::{Session, Share};
use super::{CLOSING, Shared};

/// Every change of the seats makes the group deal again, so changes that follow each other are gathered, within a bound.
const QUIET: Duration = Duration::from_millis(500);
const LONGEST_GATHERING: Duration = Duration::from_secs(5);
/// How often the seats are looked for again. A table whose seat has been deleted has no owner until then.
const SURVEY_INTERVAL: Duration = Duration::from_secs(10);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(300);

pub struct Member {
    wanted: watch::Sender<BTreeSet<OwnershipTopic>>,
    /// The group deals no faster than once a heartbeat, and a share that takes seats away waits for its receipt.
    shares: mpsc::UnboundedReceiver<Result<Share>>,
    /// The session lasts as long as this task.
    providing: JoinSet<Error>,
    left: oneshot::Receiver<()>,
}

impl Member {
    /// It joins once it wants a seat.
    pub(super) fn new(client: Arc<BaseConsumer>, session: Session, kafka: Arc<Shared>) -> Result<Self> {
        let ((wanted, wishes), (subscription, subscriptions)) =
            (watch::channel(BTreeSet::new()), watch::channel(BTreeSet::new()));
        let ((dealt, shares), (has_left, left)) = (mpsc::unbounded_channel(), oneshot::channel::<()>());
        let attend = move || {
            if let Err(error) = session.run(&client, subscriptions, &dealt) {
                // The daemon may have stopped listening.
                let _ = dealt.send(Err(error));
            }
            // This leaves the group, and blocks until the coordinator has heard.
            drop(client);
            drop(has_left);
        };
        std::thread::Builder::new().name("varved-replica".into()).spawn(attend).map_err(Error::internal)?;
        let mut providing = JoinSet::new();
        providing.spawn(provide(kafka, wishes, subscription));
        Ok(Self { wanted, shares, providing, left })
    }

    /// Says which seats this replica could take.
    pub fn want(&self, ownership_topics: BTreeSet<OwnershipTopic>) {
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, ownership_topics) != *wanted);
    }

    /// An error means that it can take no part in the group. Nothing is lost if the call is dropped.
    pub async fn next_share(&mut self) -> Result<Share> {
        tokio::select! {
            biased;
            Some(failure) = self.providing.join_next() => Err(failure.unwrap_or_else(Error::internal)),
            Some(share) = self.shares.recv() => share,
            else => Err(Error::internal("the replica's session ended without a word")),
        }
    }

    /// Lets the others take its seats now, and not only when its session has timed out.
    pub async fn leave(mut self) {
        self.providing.shutdown().await;
        let _ = timeout(CLOSING, self.left).await;
    }
}

/// Keeps the wanted seats in being, and subscribes to them. It gives up only if Kafka refuses all at the start.
async fn provide(
    kafka: Arc<Shared>,
    mut wishes: watch::Receiver<BTreeSet<OwnershipTopic>>,
    subscription: watch::Sender<BTreeSet<OwnershipTopic>>,
) -> Error {
    let (mut complained_at, mut has_joined) = (None::<Instant>, false);
    loop {
        let (mut patience, mut first_change) = (SURVEY_INTERVAL, None);
        while matches!(timeout(patience, wishes.changed()).await, Ok(Ok(())))
            && first_change.get_or_insert_with(Instant::now).elapsed() < LONGEST_GATHERING
        {
            patience = QUIET;
        }
        let wanted = wishes.borrow_and_update().clone();
        let survey = match ownership_topics::provide(&kafka.cluster, &wanted).await {
            Ok(survey) => survey,
            Err(error) => {
                tracing::warn!("{error}");
                continue;
            }
        };
        let before = subscription.borrow().clone();
        for ownership_topic in survey.oversized.difference(&before) {
            tracing::warn!(
                "the topic {ownership_topic} has more than one partition, so the replicas' shares may be uneven"
            );
        }
        // One broker's passing doubt about a seat must not move its table.
        let ownership_topics: BTreeSet<OwnershipTopic> =
            survey.present.iter().chain(before.intersection(&wanted)).cloned().collect();
        has_joined |= !ownership_topics.is_empty();
        if ownership_topics != before {
            subscription.send_replace(ownership_topics);
        }
        match survey.refusal() {
            Some(refusal) if !has_joined && !refusal.is_transient() => return refusal,
            Some(refusal)
                if first_change.is_some() || complained_at.is_none_or(|at| at.elapsed() > COMPLAINT_INTERVAL) =>
            {
                complained_at = Some(Instant::now());
                tracing::error!("{refusal}");
            }
            Some(_) => {}
            None => complained_at = None,
        }
    }
}
