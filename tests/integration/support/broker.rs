//! librdkafka's embedded broker.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use varved_ingest::source::SavedRecord;

use super::Topic;

pub struct Broker(pub MockCluster<'static, DefaultProducerContext>);

impl Broker {
    pub fn with_topics(topics: &[&str]) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        topics.iter().for_each(|topic| cluster.create_topic(topic, 2, 1).unwrap());
        Self(cluster)
    }

    pub fn config(&self, settings: &str) -> String {
        format!("{settings}\n[kafka]\nbrokers = \"{}\"", self.0.bootstrap_servers())
    }

    /// Sends the records that the topic has gathered.
    pub fn send(&self, topic: &mut Topic) {
        let producer: BaseProducer =
            ClientConfig::new().set("bootstrap.servers", self.0.bootstrap_servers()).create().unwrap();
        for line in topic.records.drain(..) {
            let saved = SavedRecord::parse(line.to_string().as_bytes()).unwrap();
            let headers = saved
                .headers
                .iter()
                .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
            let record = BaseRecord::to(&saved.topic).partition(saved.partition).headers(headers);
            producer.send(BaseRecord { key: saved.key.as_ref(), payload: saved.value.as_ref(), ..record }).unwrap();
        }
        producer.flush(Duration::from_secs(60)).unwrap();
    }
}
