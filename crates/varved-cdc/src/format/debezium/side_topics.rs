//! Reads the topics in which a connector talks of itself: heartbeats, notifications and signals.

use std::collections::BTreeMap;

use super::Debezium;
use super::framing::Framing;
use super::shape::image_of;
use super::walk::{Wanted, walk_body, walk_record};

use crate::encoding::{Body, Node, Scalar};
use crate::format::{SnapshotEvent, SnapshotReport};
use crate::records::{Record, Records, Side};

/// The values of `type` in a signal that only Debezium uses.
const SIGNAL_TYPES: [&str; 6] = [
    "execute-snapshot",
    "stop-snapshot",
    "pause-snapshot",
    "resume-snapshot",
    "snapshot-window-open",
    "snapshot-window-close",
];

/// The time of the latest of these heartbeats, by the connector's clock.
pub(crate) fn latest_heartbeat_ms(debezium: &Debezium, records: &Records) -> Option<i64> {
    let wanted = Wanted { blocks: &[], is_field: |name| name == "ts_ms" };
    let mut framing = Framing::new(Side::Value);
    let mut latest_ms = None;
    for record in records.iter() {
        // A record that cannot be read is no sign of life.
        let _ = walk_record(debezium, &mut framing, &record, wanted, &mut |_, _, value| {
            if let Scalar::Int(ms) = value {
                latest_ms = latest_ms.max(Some(ms));
            }
        });
    }
    latest_ms
}

/// The notifications that say that a snapshot has begun, or has sent all of a table.
pub(crate) fn snapshot_reports(debezium: &Debezium, records: &Records) -> Vec<SnapshotReport> {
    let mut framing = Framing::new(Side::Value);
    records.iter().filter_map(|record| snapshot_report(debezium, &mut framing, &record)).collect()
}

fn snapshot_report(debezium: &Debezium, framing: &mut Framing, record: &Record<'_>) -> Option<SnapshotReport> {
    let is_field = |name: &str| {
        matches!(name, "id" | "type" | "timestamp" | "scanned_collection" | "status" | "total_rows_scanned")
    };
    let mut texts = BTreeMap::new();
    let mut sent_ms = 0;
    let mut visit = |_: &str, name: &str, value: Scalar<'_>| match value {
        Scalar::Text(text) => _ = texts.insert(name.to_string(), text.to_string()),
        Scalar::Int(ms) if name == "timestamp" => sent_ms = ms,
        _ => {}
    };
    walk_record(debezium, framing, record, Wanted { blocks: &["additional_data"], is_field }, &mut visit).ok()?;
    let text = |name: &str| texts.get(name).map_or("", String::as_str);
    let event = match (text("type"), text("status")) {
        ("STARTED", _) => SnapshotEvent::Started,
        ("TABLE_SCAN_COMPLETED", status @ ("SUCCEEDED" | "EMPTY")) => SnapshotEvent::TableSent {
            source_table: text("scanned_collection").into(),
            rows: if status == "EMPTY" { Some(0) } else { text("total_rows_scanned").parse().ok() },
        },
        _ => return None,
    };
    Some(SnapshotReport { id: text("id").into(), sent_ms, event })
}

/// Whether a value is a notification, a signal, or a change of the source's table of signals.
///
/// That table has the columns `id`, `type` and `data`, as a user's may have too. So its name or a `type` must show it.
pub(crate) fn is_signal_or_notification(topic: &str, value: &Body<'_>, node: Option<&Node>) -> bool {
    let mut has_signal_type = false;
    let mut has_type = false;
    let mut is_notification = false;
    let mut visit = |_: &str, name: &str, value: Scalar<'_>| match (name, value) {
        ("type", Scalar::Text(kind)) => {
            has_type = true;
            has_signal_type |= SIGNAL_TYPES.contains(&kind);
        }
        ("aggregate_type", Scalar::Text(kind)) => is_notification |= kind.ends_with(" Snapshot"),
        _ => {}
    };
    let is_field = |name: &str| matches!(name, "type" | "aggregate_type");
    if walk_body(value, node, Wanted { blocks: &["before", "after"], is_field }, &mut visit).is_err() {
        return false;
    }
    let Some(row) = node.and_then(image_of) else { return has_signal_type || is_notification };
    let has_signal_columns = row.fields().iter().map(|field| field.name.to_lowercase()).eq(["id", "type", "data"]);
    has_signal_columns && (has_signal_type || (has_type && topic.to_lowercase().contains("signal")))
}
