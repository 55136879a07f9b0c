//! Where records come from: Kafka, or files of saved records. Both feed the same pipeline.

mod files;
mod saved;
mod side_topic;

use std::collections::BTreeMap;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{mpsc, watch};
use varved_cdc::{FULL_CHUNK_BYTES, Records};
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::write::TopicInfo;

use crate::job::Ending;
pub use files::Files;
pub use saved::SavedRecord;
pub(crate) use side_topic::SideTopic;

/// A connector's records go to different partitions in batches, so one may land a moment after a later one.
pub const SENDING_SLACK: Duration = Duration::from_secs(2);
/// How many chunks of records wait for one table.
const QUEUED_CHUNKS: usize = 4;

#[async_trait]
pub trait Source: Send {
    /// Waits for a topic that the config has a table for. `None` once no more can come.
    async fn next_topic(&mut self) -> Result<Option<Arc<dyn Topic>>>;

    /// Closes the connections, after every subscription has ended.
    async fn close(&mut self) {}
}

#[async_trait]
pub trait Topic: Send + Sync {
    fn name(&self) -> &str;

    /// Whether the topic can be subscribed to more than once.
    fn can_rewind(&self) -> bool {
        true
    }

    /// Starts reading where a table stands, after checking that the topic can go on from there.
    async fn subscribe(&self, source_state: &SourceState) -> Result<Subscription>;

    /// Fails if a new table would lack records that have expired. `starts` are the topic's oldest offsets.
    async fn require_whole(&self, _starts: &Offsets) -> Result<()> {
        Ok(())
    }

    /// Subscribes a reader, up to the topic's present end. The subscription gives way to any other.
    async fn peek(&self, _source_state: &SourceState) -> Result<Subscription> {
        Err(Error::internal("the topic can be read only once"))
    }

    /// The cluster that the topic is in. Files have none.
    fn cluster(&self) -> Option<Arc<dyn Cluster>> {
        None
    }
}

/// What a table asks of Kafka beside its topic's records.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// A topic by its name, whether or not it exists.
    fn topic(&self, name: &str) -> Arc<dyn Topic>;

    /// Each partition's offsets, from its oldest record to its end. A missing topic is an error of the kind `Input`.
    async fn extent(&self, topic: &str) -> Result<BTreeMap<i32, Range<i64>>>;

    /// Each partition's first offset whose record has this timestamp or a later one, or else its end.
    async fn offsets_at(&self, topic: &str, unix_ms: i64) -> Result<Offsets>;

    /// Writes a record to a topic's first partition.
    async fn send(&self, topic: &str, key: &str, value: &str) -> Result<()>;
}

/// What a source sends to a table.
pub enum Message {
    Records(Records),
    /// Every partition has been read to its end, apart from these held ones.
    Drained(BTreeSet<i32>),
    /// The topic is no longer as it was subscribed to. Subscribing again tells what changed.
    Changed,
    /// Nothing more will come.
    End,
    /// The source cannot go on, and reports the reason itself. A later run may bring what is missing.
    Interrupted,
    Failed(Error),
}

impl Message {
    /// Why a pipeline ends, if this is the last message that it reads.
    pub(crate) fn into_ending(self) -> Result<Ending> {
        match self {
            Self::End => Ok(Ending::Finished),
            Self::Interrupted => Ok(Ending::Cancelled),
            Self::Failed(error) => Err(error),
            Self::Changed | Self::Records(_) | Self::Drained(_) => Ok(Ending::Restart),
        }
    }
}

/// What a table tells its source.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    pub stored: Offsets,
    /// Partitions that wait for a record in another, so that reading more of them would only fill memory.
    pub held: BTreeSet<i32>,
    /// Asks for [`Message::Drained`] even if no partition is held.
    pub wants_drained: bool,
    /// Whether records wait in memory for those of other partitions, so that none should run far ahead.
    pub joins_partitions: bool,
}

/// The table's end of one reading of a topic. Dropping it ends the reading.
pub struct Subscription {
    pub origin: TopicInfo,
    pub progress: watch::Sender<Progress>,
    pub inbox: Inbox,
    pub topic_id_check: Option<Arc<dyn TopicIdCheck>>,
}

/// A Kafka client reads on by name and offset when a topic is deleted and created again, so a commit first asks whether
/// that has happened.
#[async_trait]
pub trait TopicIdCheck: Send + Sync {
    async fn is_topic_replaced(&self) -> bool;
}

/// The messages that wait for a table.
pub struct Inbox {
    /// Messages that were looked at and put back.
    pub(crate) unread: VecDeque<Message>,
    pub(crate) read_to: ReadTo,
    messages: mpsc::Receiver<Message>,
}

/// How far a table has taken records out of its inbox, whether or not it has committed them.
#[derive(Clone, Default)]
pub(crate) struct ReadTo(Arc<Mutex<Offsets>>);

impl ReadTo {
    pub fn offsets(&self) -> Offsets {
        lock(&self.0).clone()
    }

    pub fn include(&self, partition: i32, offset: i64) {
        let mut offsets = lock(&self.0);
        let next = offsets.entry(partition).or_default();
        *next = offset.saturating_add(1).max(*next);
    }

    /// A partition's records come in long runs, and only the last of each matters.
    fn include_all(&self, records: &Records) {
        let mut records = records.iter().peekable();
        while let Some(record) = records.next() {
            if records.peek().is_none_or(|next| next.partition != record.partition) {
                self.include(record.partition, record.offset);
            }
        }
    }
}

/// The source's end of a subscription.
pub struct Outbox {
    pub messages: mpsc::Sender<Message>,
    pub progress: watch::Receiver<Progress>,
}

/// Makes both ends of a subscription.
pub fn subscription(origin: TopicInfo) -> (Outbox, Subscription) {
    let (sender, messages) = mpsc::channel(QUEUED_CHUNKS);
    let (progress, receiver) = watch::channel(Progress::default());
    let outbox = Outbox { messages: sender, progress: receiver };
    let inbox = Inbox { unread: VecDeque::new(), read_to: ReadTo::default(), messages };
    (outbox, Subscription { origin, progress, inbox, topic_id_check: None })
}

impl Inbox {
    pub async fn next(&mut self) -> Message {
        if let Some(message) = self.unread.pop_front() {
            return message;
        }
        let message = self.messages.recv().await;
        if let Some(Message::Records(records)) = &message {
            self.read_to.include_all(records);
        }
        message.unwrap_or_else(|| Message::Failed(Error::internal("its source ended without a word")))
    }
}

/// How many bytes of records are decoded as one chunk, when this many tables share the sources' memory.
pub fn chunk_bytes(source_bytes: usize, tables: usize) -> usize {
    // Half of the share is librdkafka's. A table has as many chunks being filled or decoded as it has queued.
    (source_bytes / 2 / (2 * QUEUED_CHUNKS) / tables.max(1)).clamp(16 << 10, FULL_CHUNK_BYTES)
}
