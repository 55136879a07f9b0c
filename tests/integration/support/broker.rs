//! librdkafka's embedded broker.

use std::process::Command;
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

    /// Runs a test that takes the broker down, in a process of its own.
    ///
    /// The broker closes its port and binds it again, and aborts the process if that fails. It does fail if another test
    /// is just starting a program, which holds a copy of the port for a moment.
    pub fn with_outage(test: impl FnOnce()) {
        const IS_ALONE: &str = "VARVED_TEST_IS_ALONE";
        let thread = std::thread::current();
        let name = thread.name().unwrap();
        if name == "main" || std::env::var_os(IS_ALONE).is_some() {
            return test();
        }
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let output = alone.args(["--exact", name]).env(IS_ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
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
