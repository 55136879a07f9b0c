//! Admin requests, made through a consumer's own connection and login. Each blocks until it is answered.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::marker::PhantomData;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::types::RDKafkaErrorCode as Code;

use super::{Queue, c_strings, text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Description {
    /// The topic's id. Brokers before Kafka 2.8 give none.
    pub id: Option<String>,
    pub partitions: i32,
}

pub type Descriptions = Vec<(String, Result<Description, Code>)>;

/// Describes topics, and creates none.
pub fn describe_topics(
    client: &BaseConsumer,
    broker: i32,
    topics: &[String],
    timeout: Duration,
) -> Result<Descriptions, Code> {
    let names = c_strings(topics)?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    let native = client.client().native_ptr();
    // SAFETY: the request copies its arguments, and the descriptions are read while the reply is live.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let collection = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let mut error_text = [0; 256];
        c::rd_kafka_AdminOptions_set_request_timeout(
            options,
            timeout.as_millis() as i32,
            error_text.as_mut_ptr(),
            error_text.len(),
        );
        c::rd_kafka_AdminOptions_set_broker(options, broker, error_text.as_mut_ptr(), error_text.len());
        c::rd_kafka_DescribeTopics(native, collection, options, replies.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_TopicCollection_destroy(collection);

        let reply = replies.poll(timeout * 2).ok_or(Code::OperationTimedOut)?;
        let code = Code::from(c::rd_kafka_event_error(reply.0));
        let result = c::rd_kafka_event_DescribeTopics_result(reply.0);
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
        let id = c::rd_kafka_TopicDescription_topic_id(topic);
        let mut partitions = 0;
        c::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
        let has_id =
            c::rd_kafka_Uuid_most_significant_bits(id) != 0 || c::rd_kafka_Uuid_least_significant_bits(id) != 0;
        // Kafka's own tools spell an id in the base64 of URLs.
        let id = has_id.then(|| text(c::rd_kafka_Uuid_base64str(id)).replace('+', "-").replace('/', "_"));
        Ok(Description { id, partitions: partitions as i32 })
    }
}

/// A topic's settings. A setting whose value is withheld is empty.
pub fn topic_settings(
    client: &BaseConsumer,
    broker: i32,
    topic: &str,
    timeout: Duration,
) -> Result<BTreeMap<String, String>, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let native = client.client().native_ptr();
    let mut error_text = [0; 256];
    // SAFETY: the request copies its arguments, no call writes more error text than fits, and the settings are read
    // while the reply is live. `rd_kafka_ConfigResource_new` fails only for an empty name, which no topic has.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let mut wanted =
            c::rd_kafka_ConfigResource_new(c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, name.as_ptr());
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
        let timeout_ms = timeout.as_millis() as i32;
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, error_text.as_mut_ptr(), error_text.len());
        c::rd_kafka_AdminOptions_set_broker(options, broker, error_text.as_mut_ptr(), error_text.len());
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CreateMode {
    Create,
    /// Only asks whether the topics could be created.
    ValidateOnly,
}

/// The broker's answer to the creation of one topic.
pub struct Creation {
    pub topic: String,
    pub code: Code,
    pub message: String,
}

/// Creates topics, each with one partition and as many replicas as the brokers give by default.
pub fn create_topics(
    client: &BaseConsumer,
    topics: &[String],
    mode: CreateMode,
    timeout: Duration,
) -> Result<Vec<Creation>, Code> {
    let names = c_strings(topics)?;
    let native = client.client().native_ptr();
    let timeout_ms = timeout.as_millis() as i32;
    let mut error_text = [0; 256];
    let room = error_text.len();
    let error_text = error_text.as_mut_ptr();
    // SAFETY: the request copies its arguments, no call writes more error text than fits, and the outcomes are read
    // while the reply is live. `rd_kafka_NewTopic_new` fails only for counts that are out of range.
    unsafe {
        let replies = Queue(c::rd_kafka_queue_new(native), PhantomData);
        let mut new: Vec<_> =
            names.iter().map(|name| c::rd_kafka_NewTopic_new(name.as_ptr(), 1, -1, error_text, room)).collect();
        let options = c::rd_kafka_AdminOptions_new(native, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_CREATETOPICS);
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, error_text, room);
        c::rd_kafka_AdminOptions_set_operation_timeout(options, timeout_ms / 2, error_text, room);
        c::rd_kafka_AdminOptions_set_validate_only(
            options,
            (mode == CreateMode::ValidateOnly).into(),
            error_text,
            room,
        );
        c::rd_kafka_CreateTopics(native, new.as_mut_ptr(), new.len(), options, replies.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_NewTopic_destroy_array(new.as_mut_ptr(), new.len());

        let reply = replies.poll(timeout * 2).ok_or(Code::OperationTimedOut)?;
        let code = Code::from(c::rd_kafka_event_error(reply.0));
        let result = c::rd_kafka_event_CreateTopics_result(reply.0);
        if code != Code::NoError || result.is_null() {
            return Err(code);
        }
        let mut count = 0;
        let all = c::rd_kafka_CreateTopics_result_topics(result, &mut count);
        let outcome = |topic| Creation {
            topic: text(c::rd_kafka_topic_result_name(topic)).into(),
            code: c::rd_kafka_topic_result_error(topic).into(),
            message: text(c::rd_kafka_topic_result_error_string(topic)).into(),
        };
        Ok((0..count).map(|at| outcome(*all.add(at))).collect())
    }
}
