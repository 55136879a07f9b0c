//! Asks where the partitions end, in one request to each broker however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use varved_core::{Error, Result};
use varved_table::ledger::Offsets;

use super::native::Descriptions;

const TIMEOUT: Duration = Duration::from_secs(3);

/// The ends of each topic's partitions, or why the brokers could not be asked.
pub type TopicEnds = Result<Arc<BTreeMap<String, Offsets>>>;

/// Blocks until the brokers answer. A topic is left out unless all its partitions answer.
pub fn fetch(client: &BaseConsumer, topics: &Descriptions) -> TopicEnds {
    let partition_counts: Vec<(&str, i32)> =
        topics.iter().filter_map(|(topic, found)| Some((topic.as_str(), found.as_ref().ok()?.partitions))).collect();
    let answer = request(client, &partition_counts)
        .map_err(|error| Error::unavailable(format!("Kafka does not say where its topics end: {error}")))?;
    let mut ends: BTreeMap<String, Offsets> = BTreeMap::new();
    for partition in answer.elements() {
        if let Offset::Offset(end) = partition.offset()
            && partition.error().is_ok()
        {
            ends.entry(partition.topic().into()).or_default().insert(partition.partition(), end);
        }
    }
    let complete = partition_counts.into_iter().filter_map(|(topic, partitions)| {
        ends.remove_entry(topic).filter(|(_, ends)| ends.len() == partitions as usize)
    });
    Ok(Arc::new(complete.collect()))
}

fn request(client: &BaseConsumer, partition_counts: &[(&str, i32)]) -> KafkaResult<TopicPartitionList> {
    let mut wanted = TopicPartitionList::new();
    for &(topic, partitions) in partition_counts {
        for partition in 0..partitions {
            wanted.add_partition_offset(topic, partition, Offset::End)?;
        }
    }
    if wanted.count() == 0 { Ok(wanted) } else { client.offsets_for_times(wanted, TIMEOUT) }
}
