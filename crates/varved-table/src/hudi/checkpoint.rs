//! Hudi Streamer's place in a Kafka topic, as a commit's metadata holds it: `topic,0:120,1:98`.

use std::collections::BTreeMap;

/// The keys under which a commit's metadata holds the checkpoint, the newer one first.
pub const KEYS: [&str; 2] = ["streamer.checkpoint.key.v2", "deltastreamer.checkpoint.key"];

/// The topic, and the next offset of each partition. `None` for the checkpoint of another kind of source.
pub fn parse(text: &str) -> Option<(String, BTreeMap<i32, i64>)> {
    let (topic, offsets) = text.split_once(',')?;
    let pair = |pair: &str| {
        let (partition, offset) = pair.split_once(':')?;
        let partition: i32 = partition.parse().ok()?;
        let offset: i64 = offset.parse().ok()?;
        (partition >= 0 && offset >= 0).then_some((partition, offset))
    };
    Some((topic.into(), offsets.split(',').map(pair).collect::<Option<_>>()?))
}

pub fn encode(topic: &str, offsets: &BTreeMap<i32, i64>) -> Option<String> {
    if topic.is_empty() || offsets.is_empty() {
        return None;
    }
    let pairs: String = offsets.iter().map(|(partition, offset)| format!(",{partition}:{offset}")).collect();
    Some(format!("{topic}{pairs}"))
}
