//! The parts of librdkafka that the `rdkafka` crate does not wrap: errors that name their partition, topic ids, leader
//! epochs, rebalances that are answered later, topics made by a consumer, and tokens given from outside.
//! All of this crate's direct calls into it are here.

#![expect(unsafe_code, reason = "calls into librdkafka")]

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::types::{RDKafkaErrorCode as Code, RDKafkaRespErr};
use rdkafka::{Offset, TopicPartitionList, bindings as c};
use varved_cdc::{Headers, is_wanted_header};
use varved_table::ledger::LastRecord;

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
    /// The end of a partition comes as one too.
    Error {
        code: Code,
        message: Cow<'a, str>,
        place: Option<Place>,
        is_fatal: bool,
    },
    /// The topics whose first partition a group has given to this client, or is taking away. Both need an answer.
    Assigned(Vec<String>),
    Revoked(Vec<String>),
    /// As JSON.
    Statistics(Cow<'a, str>),
    Log(Cow<'a, str>),
    Other,
}

pub struct Record<'a> {
    pub topic: &'a [u8],
    pub partition: i32,
    pub offset: i64,
    /// Of the leader that wrote it. Old record formats have none.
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
                    let (code, message) =
                        (c::rd_kafka_event_error(self.0).into(), text(c::rd_kafka_event_error_string(self.0)));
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
                    let (mut facility, mut line, mut level) = (null(), null(), 0);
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
    let (mut all, mut wanted) = (null_mut(), Headers::new());
    // SAFETY: the caller gives a message of librdkafka's, which owns its headers.
    unsafe {
        if c::rd_kafka_message_headers(message, &mut all) != FOUND {
            return wanted;
        }
        for at in 0..c::rd_kafka_header_cnt(all) {
            let (mut name, mut value, mut length) = (null(), null(), 0);
            if c::rd_kafka_header_get_all(all, at, &mut name, &mut value, &mut length) == FOUND
                && is_wanted_header(CStr::from_ptr(name).to_bytes())
            {
                wanted.extend(bytes(value, length).map(|value| (text(name).into(), value.into())));
            }
        }
    }
    wanted
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Description {
    /// Brokers before Kafka 2.8 give none.
    pub id: Option<String>,
    pub partitions: i32,
}

pub type Descriptions = Vec<(String, Result<Description, Code>)>;

fn c_names(names: &[String]) -> Result<Vec<CString>, Code> {
    names.iter().map(|name| CString::new(name.as_str()).map_err(|_| Code::InvalidTopic)).collect()
}

/// Blocks until the broker answers. It creates no topic.
pub fn describe_topics(
    client: &BaseConsumer,
    broker: i32,
    topics: &[String],
    timeout: Duration,
) -> Result<Descriptions, Code> {
    let names = c_names(topics)?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    let native = client.client().native_ptr();
    // SAFETY: the request copies its arguments, and the descriptions are read while the reply is live.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let collection = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let mut complaint = [0; 256];
        c::rd_kafka_AdminOptions_set_request_timeout(
            options,
            timeout.as_millis() as i32,
            complaint.as_mut_ptr(),
            complaint.len(),
        );
        c::rd_kafka_AdminOptions_set_broker(options, broker, complaint.as_mut_ptr(), complaint.len());
        c::rd_kafka_DescribeTopics(native, collection, options, replies.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_TopicCollection_destroy(collection);

        let reply = replies.poll(timeout * 2).ok_or(Code::OperationTimedOut)?;
        let (code, result) =
            (Code::from(c::rd_kafka_event_error(reply.0)), c::rd_kafka_event_DescribeTopics_result(reply.0));
        if code != Code::NoError || result.is_null() {
            return Err(code);
        }
        let mut count = 0;
        let all = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        Ok((0..count)
            .map(|at| *all.add(at))
            .map(|topic| (text(c::rd_kafka_TopicDescription_name(topic)).into(), description(topic)))
            .collect())
    }
}

unsafe fn description(topic: *const c::rd_kafka_TopicDescription_t) -> Result<Description, Code> {
    // SAFETY: the caller gives a live description.
    unsafe {
        let error = c::rd_kafka_TopicDescription_error(topic);
        if !error.is_null() {
            return Err(c::rd_kafka_error_code(error).into());
        }
        let (id, mut partitions) = (c::rd_kafka_TopicDescription_topic_id(topic), 0);
        c::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
        let has_id =
            c::rd_kafka_Uuid_most_significant_bits(id) != 0 || c::rd_kafka_Uuid_least_significant_bits(id) != 0;
        // Kafka's own tools spell an id in the base64 of URLs.
        let id = has_id.then(|| text(c::rd_kafka_Uuid_base64str(id)).replace('+', "-").replace('/', "_"));
        Ok(Description { id, partitions: partitions as i32 })
    }
}

/// Blocks until the broker answers. A setting whose value is withheld is empty.
pub fn topic_settings(
    client: &BaseConsumer,
    broker: i32,
    topic: &str,
    timeout: Duration,
) -> Result<BTreeMap<String, String>, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let native = client.client().native_ptr();
    let mut complaint = [0; 256];
    // SAFETY: the request copies its arguments, no call writes more of a complaint than fits, and the settings are read
    // while the reply is live. `rd_kafka_ConfigResource_new` fails only for an empty name, which no topic has.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let mut wanted =
            c::rd_kafka_ConfigResource_new(c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, name.as_ptr());
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
        let timeout_ms = timeout.as_millis() as i32;
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, complaint.as_mut_ptr(), complaint.len());
        c::rd_kafka_AdminOptions_set_broker(options, broker, complaint.as_mut_ptr(), complaint.len());
        c::rd_kafka_DescribeConfigs(native, &mut wanted, 1, options, replies.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_ConfigResource_destroy(wanted);

        let reply = replies.poll(timeout * 2).ok_or(Code::OperationTimedOut)?;
        let code = Code::from(c::rd_kafka_event_error(reply.0));
        let result = c::rd_kafka_event_DescribeConfigs_result(reply.0);
        if code != Code::NoError || result.is_null() {
            return Err(code);
        }
        let mut count = 0;
        let resources = c::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        if count == 0 {
            return Ok(BTreeMap::new());
        }
        let code = Code::from(c::rd_kafka_ConfigResource_error(*resources));
        if code != Code::NoError {
            return Err(code);
        }
        let entries = c::rd_kafka_ConfigResource_configs(*resources, &mut count);
        let setting = |entry| {
            (text(c::rd_kafka_ConfigEntry_name(entry)).into(), text(c::rd_kafka_ConfigEntry_value(entry)).into())
        };
        Ok((0..count).map(|at| setting(*entries.add(at))).collect())
    }
}

/// Each topic with the broker's code and message.
pub type Creations = Vec<(String, Code, String)>;

/// Blocks until the controller answers. Each topic gets one partition, and as many copies as the brokers give by default.
pub fn create_topics(
    client: &BaseConsumer,
    topics: &[String],
    is_trial: bool,
    timeout: Duration,
) -> Result<Creations, Code> {
    let (names, native, timeout_ms) = (c_names(topics)?, client.client().native_ptr(), timeout.as_millis() as i32);
    let mut complaint = [0; 256];
    let (room, complaint) = (complaint.len(), complaint.as_mut_ptr());
    // SAFETY: the request copies its arguments, no call writes more of a complaint than fits, and the outcomes are read
    // while the reply is live. `rd_kafka_NewTopic_new` fails only for counts that are out of range.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let mut new: Vec<_> =
            names.iter().map(|name| c::rd_kafka_NewTopic_new(name.as_ptr(), 1, -1, complaint, room)).collect();
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_CREATETOPICS);
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, complaint, room);
        c::rd_kafka_AdminOptions_set_operation_timeout(options, timeout_ms / 2, complaint, room);
        c::rd_kafka_AdminOptions_set_validate_only(options, is_trial.into(), complaint, room);
        c::rd_kafka_CreateTopics(native, new.as_mut_ptr(), new.len(), options, replies.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_NewTopic_destroy_array(new.as_mut_ptr(), new.len());

        let reply = replies.poll(timeout * 2).ok_or(Code::OperationTimedOut)?;
        let (code, result) =
            (Code::from(c::rd_kafka_event_error(reply.0)), c::rd_kafka_event_CreateTopics_result(reply.0));
        if code != Code::NoError || result.is_null() {
            return Err(code);
        }
        let mut count = 0;
        let all = c::rd_kafka_CreateTopics_result_topics(result, &mut count);
        let outcome = |topic| {
            let (name, message) = (c::rd_kafka_topic_result_name(topic), c::rd_kafka_topic_result_error_string(topic));
            (text(name).into(), c::rd_kafka_topic_result_error(topic).into(), text(message).into())
        };
        Ok((0..count).map(|at| outcome(*all.add(at))).collect())
    }
}

/// Gives the client the token for its next logins. Returns false if librdkafka finds it malformed.
/// `extensions` are names and values in turn.
pub fn set_token(client: &BaseConsumer, token: &str, expires_unix_ms: i64, extensions: &[String]) -> bool {
    let Ok(extensions) = c_names(extensions) else { return false };
    let mut pointers: Vec<*const c_char> = extensions.iter().map(|text| text.as_ptr()).collect();
    let Ok(token) = CString::new(token) else { return false };
    let mut complaint = [0; 256];
    // SAFETY: the call copies the strings, and writes no more of the complaint than fits.
    let code = unsafe {
        let native = client.client().native_ptr();
        c::rd_kafka_oauthbearer_set_token(
            native,
            token.as_ptr(),
            expires_unix_ms,
            c"varved".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            complaint.as_mut_ptr(),
            complaint.len(),
        )
    };
    Code::from(code) == Code::NoError
}
