//! Decodes a subscription's chunks on several cores, and delivers them in the order of reading.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use varved_cdc::Decoder;
use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::env::Env;

use crate::job::Ending;
use crate::source::{Inbox, Message};

/// A source's message, with its records decoded.
pub(super) enum Input {
    Changes(Vec<ChangeBatch>),
    /// Every partition has been read to its end, apart from these held ones.
    Drained(BTreeSet<i32>),
    Last(Result<Ending>),
}

pub(super) fn decode(inbox: Inbox, decoder: Decoder, env: Arc<Env>) -> BoxStream<'static, Input> {
    let decoder = Arc::new(decoder);
    let parallel_chunks = env.cpu.cores().min(8) + 1;
    let messages = stream::unfold(inbox, |mut inbox| async { Some((inbox.next().await, inbox)) });
    messages.map(move |message| decode_message(message, decoder.clone(), env.clone())).buffered(parallel_chunks).boxed()
}

async fn decode_message(message: Message, decoder: Arc<Decoder>, env: Arc<Env>) -> Input {
    match message {
        Message::Records(records) => match decoder.decode_on(env, records).await {
            Ok(parts) => Input::Changes(parts),
            Err(error) => Input::Last(Err(error)),
        },
        Message::Drained(held) => Input::Drained(held),
        last => Input::Last(last.into_ending()),
    }
}
