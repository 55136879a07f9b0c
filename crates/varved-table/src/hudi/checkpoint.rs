//! Hudi Streamer's place in a Kafka topic, as a commit's metadata holds it: `topic,0:120,1:98`.

use std::collections::BTreeMap;

/// The newer first.
pub const KEYS: [&str; 2] = ["streamer.checkpoint.key.v2", "deltastreamer.checkpoint.key"];

/// The topic, and the next offset of each partition. `None` for the checkpoint of another kind of source.
pub fn parse(text: &str) -> Option<(String, BTreeMap<i32, i64>)> {
    let (topic, offsets) = text.split_once(',')?;
    let pair = |pair: &str| {
        let (partition, offset) = pair.split_once(':')?;
        Some((partition.parse().ok()?, offset.parse().ok()?))
            .filter(|&(partition, offset)| partition >= 0 && offset >= 0)
    };
    Some((topic.into(), offsets.split(',').map(pair).collect::<Option<_>>()?))
}

pub fn encode(topic: &str, offsets: &BTreeMap<i32, i64>) -> Option<String> {
    let pairs: String = offsets.iter().map(|(partition, offset)| format!(",{partition}:{offset}")).collect();
    (!topic.is_empty() && !offsets.is_empty()).then(|| format!("{topic}{pairs}"))
}
