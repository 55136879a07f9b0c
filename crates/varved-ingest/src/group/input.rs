//! Decodes each of a group's topics on several cores, and delivers its chunks in the order of reading.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream, SelectAll};
use varved_cdc::{Boundary, Decoder, Records, TransactionStamp};
use varved_core::changes::ChangeBatch;
use varved_core::env::{Env, Memory, Reservation};
use varved_core::{Error, Result};

use super::{TRANSACTION_TOPIC, TopicNumber};
use crate::job::Ending;
use crate::source::{Inbox, Message};

/// What a group reacts to.
pub enum GroupEvent {
    Input(TopicNumber, Input),
    /// A table's compactor or cleaner has died.
    TaskFailed(Error),
    /// A commit or a tick may be due.
    Wake,
}

/// A source's message, with its records decoded.
pub enum Input {
    /// A table's records, and a stamp for each.
    Changes(Vec<ChangeBatch>, Vec<TransactionStamp>),
    /// The transaction topic's records, or why each cannot be read.
    Boundaries(Vec<Result<Boundary, String>>),
    /// Every partition has been read to its end, apart from these held ones.
    Drained(BTreeSet<i32>),
    Last(Result<Ending>),
}

/// The decoded messages of all of a group's topics.
#[derive(Default)]
pub struct Inputs {
    streams: SelectAll<BoxStream<'static, GroupEvent>>,
    /// The events that were decoded while a cut was written, oldest first.
    decoded: VecDeque<(GroupEvent, Reservation)>,
}

impl Inputs {
    pub fn add(&mut self, topic: TopicNumber, inbox: Inbox, decoder: Decoder, env: Arc<Env>) {
        self.streams.push(decode(topic, inbox, decoder, env));
    }

    /// Whether every topic has ended, and its last event has been taken.
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty() && self.decoded.is_empty()
    }

    /// Nothing is lost if the call is dropped.
    pub async fn next(&mut self) -> Option<GroupEvent> {
        match self.decoded.pop_front() {
            Some((event, _)) => Some(event),
            None => self.streams.next().await,
        }
    }

    /// Does some work, and meanwhile decodes up to half a commit's worth of records, so that no core is idle.
    pub async fn decoding_during<T>(&mut self, memory: &Memory, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let mut decoded_bytes: usize = self.decoded.iter().map(|(_, reservation)| reservation.bytes()).sum();
        loop {
            let has_room = decoded_bytes < memory.batch_bytes() / 2 && !memory.buffers_are_full();
            tokio::select! {
                biased;
                result = &mut work => return result,
                Some(event) = self.streams.next(), if has_room => {
                    let reservation = memory.reserve(event.bytes());
                    decoded_bytes += reservation.bytes();
                    self.decoded.push_back((event, reservation));
                }
            }
        }
    }
}

impl GroupEvent {
    /// About how much memory it takes.
    fn bytes(&self) -> usize {
        const BOUNDARY_BYTES: usize = 200;
        match self {
            Self::Input(_, Input::Changes(parts, stamps)) => {
                parts.iter().map(ChangeBatch::bytes).sum::<usize>() + size_of_val(&stamps[..])
            }
            Self::Input(_, Input::Boundaries(boundaries)) => boundaries.len() * BOUNDARY_BYTES,
            _ => size_of::<Self>(),
        }
    }
}

/// The stream ends after [`Input::Last`] for the source's last message.
fn decode(topic: TopicNumber, inbox: Inbox, decoder: Decoder, env: Arc<Env>) -> BoxStream<'static, GroupEvent> {
    let decoder = Arc::new(decoder);
    let parallel_chunks = env.cpu.cores().min(4) + 1;
    let messages = stream::unfold(Some(inbox), |inbox| async {
        let mut inbox = inbox?;
        let message = inbox.next().await;
        let more_may_come = matches!(message, Message::Records(_) | Message::Drained(_));
        Some((message, more_may_come.then_some(inbox)))
    });
    messages
        .map(move |message| decode_message(topic, message, decoder.clone(), env.clone()))
        .buffered(parallel_chunks)
        .map(move |input| GroupEvent::Input(topic, input))
        .boxed()
}

async fn decode_message(topic: TopicNumber, message: Message, decoder: Arc<Decoder>, env: Arc<Env>) -> Input {
    let records = match message {
        Message::Records(records) => records,
        Message::Drained(held) => return Input::Drained(held),
        last => return Input::Last(last.into_ending()),
    };
    decoder.fetch_schemas(&env, &records).await;
    let decoded = env.cpu.run(move || decode_records(topic, &records, &decoder)).await;
    decoded.unwrap_or_else(|error| Input::Last(Err(error)))
}

fn decode_records(topic: TopicNumber, records: &Records, decoder: &Decoder) -> Result<Input> {
    if topic == TRANSACTION_TOPIC {
        return Ok(Input::Boundaries(decoder.boundaries(records)));
    }
    let parts = decoder.decode(records)?;
    let stamps = decoder.stamps(records, &parts);
    Ok(Input::Changes(parts, stamps))
}
