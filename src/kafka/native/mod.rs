//! The parts of librdkafka that the `rdkafka` crate does not wrap: errors that name their partition, topic ids, leader
//! epochs, rebalances that are answered later, topics made by a consumer, and tokens given from outside.
//! All of this crate's direct calls into librdkafka are in this module.

#![expect(unsafe_code, reason = "calls into librdkafka")]

mod admin;

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::time::Duration;

use rdkafka::client::{Client, ClientContext};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::types::{RDKafkaErrorCode as Code, RDKafkaRespErr};
use rdkafka::{Offset, TopicPartitionList, bindings as c};
use varved_cdc::{Headers, is_wanted_header};
use varved_table::ledger::LastRecord;

pub use admin::{CreateMode, Creation, Description, Descriptions, create_topics, describe_topics, topic_settings};

/// A seek waits only for librdkafka's own thread.
const SEEK_TIMEOUT: Duration = Duration::from_secs(5);

/// One of a client's queues of events.
pub struct Queue<'client>(*mut c::rd_kafka_queue_t, PhantomData<&'client BaseConsumer>);

impl<'client> Queue<'client> {
    /// The queue that has a client's records, if it has a group, and its errors and logs.
    pub fn of(client: &'client BaseConsumer) -> Self {
        let native = client.client().native_ptr();
        // SAFETY: the client is live, and outlives the handle by its lifetime.
        let queue = unsafe {
            let records = c::rd_kafka_queue_get_consumer(native);
            if records.is_null() { c::rd_kafka_queue_get_main(native) } else { records }
        };
        Self(queue, PhantomData)
    }

    pub fn poll(&self, timeout: Duration) -> Option<Event<'client>> {
        // SAFETY: the queue is live.
        let event = unsafe { c::rd_kafka_queue_poll(self.0, timeout.as_millis() as i32) };
        (!event.is_null()).then(|| Event(event, PhantomData))
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { c::rd_kafka_queue_destroy(self.0) }
    }
}

/// Makes a wait on the client's queue return now.
pub fn interrupt(client: &BaseConsumer) {
    // SAFETY: the queue is live until the end of the statement.
    unsafe { c::rd_kafka_queue_yield(Queue::of(client).0) }
}

/// Makes an assigned partition go on after a record, once its leader has confirmed that the record's epoch reached so
/// far. If it did not, the partition gets the error `AutoOffsetReset`.
pub fn seek_past(client: &BaseConsumer, topic: &str, partition: i32, last: LastRecord) -> KafkaResult<()> {
    let mut places = TopicPartitionList::new();
    places.add_partition_offset(topic, partition, Offset::Offset(last.offset + 1))?;
    // SAFETY: the list is live, and has one element.
    unsafe { c::rd_kafka_topic_partition_set_leader_epoch((*places.ptr()).elems, last.epoch) };
    client.seek_partitions(places, SEEK_TIMEOUT)?.elements().iter().try_for_each(|place| place.error())
}

pub struct Event<'client>(*mut c::rd_kafka_event_t, PhantomData<&'client BaseConsumer>);

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and what was borrowed from it has ended.
        unsafe { c::rd_kafka_event_destroy(self.0) }
    }
}

pub enum Content<'a> {
    Record(Record<'a>),
    /// The end of a partition comes as an error too.
    Error {
        code: Code,
        message: Cow<'a, str>,
        place: Option<Place>,
        is_fatal: bool,
    },
    /// The topics whose first partition a group has given to this client. The group waits for an answer.
    Assigned(Vec<String>),
    /// The topics whose first partition a group is taking away. The group waits for an answer.
    Revoked(Vec<String>),
    /// The client's statistics, as JSON.
    Statistics(Cow<'a, str>),
    Log(Cow<'a, str>),
    Other,
}

pub struct Record<'a> {
    pub topic: &'a [u8],
    pub partition: i32,
    pub offset: i64,
    /// The epoch of the leader that wrote the record. Old record formats have none.
    pub epoch: Option<i32>,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers,
}

pub struct Place {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
}

impl Event<'_> {
    pub fn content(&mut self) -> Content<'_> {
        // SAFETY: each call fits the event's type, and what it returns lives as long as the event.
        unsafe {
            match c::rd_kafka_event_type(self.0) {
                c::RD_KAFKA_EVENT_FETCH => {
                    c::rd_kafka_event_message_next(self.0).as_ref().map_or(Content::Other, |message| {
                        Content::Record(Record {
                            topic: CStr::from_ptr(c::rd_kafka_topic_name(message.rkt)).to_bytes(),
                            partition: message.partition,
                            offset: message.offset,
                            epoch: Some(c::rd_kafka_message_leader_epoch(message)).filter(|epoch| *epoch >= 0),
                            timestamp_ms: Some(c::rd_kafka_message_timestamp(message, null_mut())).filter(|&ms| ms > 0),
                            key: bytes(message.key, message.key_len),
                            value: bytes(message.payload, message.len),
                            headers: wanted_headers(message),
                        })
                    })
                }
                c::RD_KAFKA_EVENT_ERROR => {
                    let copy = c::rd_kafka_event_topic_partition(self.0);
                    let place = copy.as_ref().map(|at| Place {
                        topic: text(at.topic).into(),
                        partition: at.partition,
                        offset: at.offset,
                    });
                    if place.is_some() {
                        c::rd_kafka_topic_partition_destroy(copy);
                    }
                    let code = c::rd_kafka_event_error(self.0).into();
                    let message = text(c::rd_kafka_event_error_string(self.0));
                    Content::Error { code, message, place, is_fatal: c::rd_kafka_event_error_is_fatal(self.0) != 0 }
                }
                c::RD_KAFKA_EVENT_REBALANCE => {
                    let list = c::rd_kafka_event_topic_partition_list(self.0).as_ref();
                    let topics = list
                        .into_iter()
                        .flat_map(|list| (0..list.cnt as usize).map(|at| &*list.elems.add(at)))
                        .filter(|place| place.partition == 0)
                        .map(|place| text(place.topic).into())
                        .collect();
                    match c::rd_kafka_event_error(self.0) {
                        RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => Content::Assigned(topics),
                        _ => Content::Revoked(topics),
                    }
                }
                c::RD_KAFKA_EVENT_STATS => Content::Statistics(text(c::rd_kafka_event_stats(self.0))),
                c::RD_KAFKA_EVENT_LOG => {
                    let mut facility = null();
                    let mut line = null();
                    let mut level = 0;
                    c::rd_kafka_event_log(self.0, &mut facility, &mut line, &mut level);
                    Content::Log(text(line))
                }
                _ => Content::Other,
            }
        }
    }
}

unsafe fn bytes<'a>(start: *const c_void, length: usize) -> Option<&'a [u8]> {
    // SAFETY: the caller gives a buffer of this length, or null.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), length) })
}

unsafe fn text<'a>(start: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller gives a C string, or null.
    if start.is_null() { "".into() } else { unsafe { CStr::from_ptr(start) }.to_string_lossy() }
}

unsafe fn wanted_headers(message: &c::rd_kafka_message_t) -> Headers {
    const FOUND: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;
    let mut all = null_mut();
    let mut wanted = Headers::new();
    // SAFETY: the caller gives a message of librdkafka's, which owns its headers.
    unsafe {
        if c::rd_kafka_message_headers(message, &mut all) != FOUND {
            return wanted;
        }
        for at in 0..c::rd_kafka_header_cnt(all) {
            let mut name = null();
            let mut value = null();
            let mut length = 0;
            if c::rd_kafka_header_get_all(all, at, &mut name, &mut value, &mut length) == FOUND
                && is_wanted_header(CStr::from_ptr(name).to_bytes(), !message.key.is_null())
                && let Some(value) = bytes(value, length)
            {
                wanted.push((text(name).into(), value.into()));
            }
        }
    }
    wanted
}

fn c_strings(texts: &[String]) -> Result<Vec<CString>, Code> {
    texts.iter().map(|text| CString::new(text.as_str()).map_err(|_| Code::InvalidTopic)).collect()
}

/// Gives the client the token for its next logins. Returns false if librdkafka finds it malformed.
/// `extensions` are names and values in turn.
pub fn set_token(
    client: &Client<impl ClientContext>,
    token: &str,
    expires_unix_ms: i64,
    extensions: &[String],
) -> bool {
    let Ok(extensions) = c_strings(extensions) else { return false };
    let mut pointers: Vec<*const c_char> = extensions.iter().map(|text| text.as_ptr()).collect();
    let Ok(token) = CString::new(token) else { return false };
    let mut error_text = [0; 256];
    // SAFETY: the call copies the strings, and writes no more of the error text than fits.
    let code = unsafe {
        let native = client.native_ptr();
        c::rd_kafka_oauthbearer_set_token(
            native,
            token.as_ptr(),
            expires_unix_ms,
            c"varved".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            error_text.as_mut_ptr(),
            error_text.len(),
        )
    };
    Code::from(code) == Code::NoError
}
