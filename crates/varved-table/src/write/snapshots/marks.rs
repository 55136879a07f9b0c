//! Finding where the connector's snapshots begin and end, from the marks on their rows.
//!
//! The rows of one snapshot share a place in the source's log, which tells one snapshot from the next across
//! partitions. MongoDB's have no place, and `placeless` has their rules.

use varved_core::changes::{Event, SnapshotMark};
use varved_core::position::{Chronology, Position};

use super::placeless::{self, time_of};
use crate::ledger::{Seen, SeenSnapshots, SnapshotRun};

/// Every ledger entry lists the shards that are watched for a second snapshot, so their number has a bound.
const MOST_SHARDS: usize = 256;

pub(super) fn has_place(position: &str) -> bool {
    !Position::parse(position).place.is_empty()
}

/// Whether `a` is before `b`, and not of the same snapshot. The rows of one snapshot share a place, whatever their
/// times.
pub fn is_before(chronology: &Chronology, a: &str, b: &str) -> bool {
    Position::parse(a).place != Position::parse(b).place && chronology.precedes(Some(a), Some(b))
}

/// Notes what a record shows of the snapshots. Returns true if it has shown where the topic's first snapshot lies.
#[inline]
pub fn observe(
    snapshots: &mut SeenSnapshots,
    chronology: &Chronology,
    event: &Event,
    position: &str,
    is_first_in_partition: bool,
) -> bool {
    let is_earliest = |known: &Option<String>| known.is_none() || chronology.precedes(Some(position), known.as_deref());
    let Some(mark) = event.snapshot else {
        // The connector streams no change while it takes a snapshot, so a change ends the one before it.
        let follows_snapshot = end_run(snapshots, chronology, event.partition);
        // A partition's changes are in the source's order, so only the first of them can be the earliest.
        if (is_first_in_partition || follows_snapshot) && is_earliest(&snapshots.earliest) {
            snapshots.earliest = Some(position.into());
        }
        return false;
    };

    let is_initial = snapshots.initial.is_none() && is_first_in_partition && is_earliest(&snapshots.earliest);
    if is_initial {
        snapshots.initial = Some(position.into());
    }
    if mark != SnapshotMark::Within && is_earliest(&snapshots.earliest) {
        snapshots.earliest = Some(position.into());
    }
    let is_older_than = |opened: &str| {
        if has_place(position) {
            chronology.precedes(Some(position), Some(opened))
        } else {
            time_of(position) < time_of(opened)
        }
    };
    if mark == SnapshotMark::First && !snapshots.opened.as_deref().is_some_and(is_older_than) {
        snapshots.opened = Some(position.into());
    }
    let run = snapshots.runs.entry(event.partition).or_insert(SnapshotRun { is_over: true, ..SnapshotRun::default() });
    if run.is_over || mark == SnapshotMark::First {
        run.first = position.into();
        run.first_offset = event.offset;
        run.follows_records = !is_first_in_partition;
    }
    position.clone_into(&mut run.last);
    run.last_offset = event.offset;
    run.is_over = false;
    if mark == SnapshotMark::Last {
        end_run(snapshots, chronology, event.partition);
        if !has_place(position) {
            placeless::note_last_row(snapshots, position);
        }
    }
    is_initial
}

/// Notes whether a record of a routed topic is from its own source table's second snapshot. Each shard has a first one.
pub fn observe_shard(seen: &mut Seen, chronology: &Chronology, event: &Event, position: &str) {
    let snapshots = seen.snapshots.get_or_insert_default();
    if snapshots.shards.is_empty() {
        // Until now, all records were of the first source table.
        snapshots.shards.extend(seen.source_table.zip(snapshots.earliest.clone()));
    }
    let has_room = snapshots.shards.len() < MOST_SHARDS;
    match snapshots.shards.get_mut(&event.source_table) {
        None if has_room => {
            snapshots.shards.insert(event.source_table, position.into());
        }
        None => {}
        Some(earliest) if chronology.precedes(Some(position), Some(earliest)) => *earliest = position.into(),
        Some(earliest) => {
            let is_repeat = event.snapshot.is_some() && is_before(chronology, earliest, position);
            let known = snapshots.repeats.get(&event.source_table);
            if is_repeat && known.is_none_or(|known| is_before(chronology, known, position)) {
                snapshots.repeats.insert(event.source_table, position.into());
            }
        }
    }
}

/// Ends a partition's run of snapshot rows. Returns false if its last record was no snapshot row.
fn end_run(snapshots: &mut SeenSnapshots, chronology: &Chronology, partition: i32) -> bool {
    let Some(run) = snapshots.runs.get_mut(&partition).filter(|run| !run.is_over) else { return false };
    run.is_over = true;
    let (earlier, later) = match snapshots.ended.take() {
        None => (None, run.clone()),
        Some(known) if !has_place(&run.last) => {
            let is_later = (time_of(&run.last), run.follows_records) > (time_of(&known.last), false);
            (None, if is_later { run.clone() } else { known })
        }
        Some(known) if is_before(chronology, &known.last, &run.last) => (Some(known), run.clone()),
        Some(known) => (Some(run.clone()), known),
    };
    if let Some(earlier) = earlier.filter(|earlier| is_before(chronology, &earlier.last, &later.first))
        && !chronology.precedes(Some(&earlier.last), snapshots.ended_before.as_deref())
    {
        snapshots.ended_before = Some(earlier.last);
    }
    snapshots.ended = Some(later);
    true
}

/// The start of a snapshot that has ended, is not the topic's first, and has not been compared with the stored rows.
pub fn unsettled(seen: &Seen) -> Option<&str> {
    let snapshots = seen.snapshots.as_ref()?;
    let ended = snapshots.ended.as_ref()?;
    if !has_place(&ended.first) {
        return placeless::unsettled(snapshots, ended).filter(|_| !seen.is_routed);
    }
    let chronology = seen.chronology();
    let is_of_earlier_snapshot =
        |opened: &str| snapshots.ended_before.as_deref().is_some_and(|before| !is_before(&chronology, before, opened));
    let start = match snapshots.opened.as_deref() {
        Some(opened) if is_before(&chronology, &ended.last, opened) => return None,
        Some(opened) if !is_of_earlier_snapshot(opened) => opened,
        _ => &ended.first,
    };
    // Several connectors may have taken snapshots at once. Only a row from before all of them is lacking in all.
    if seen.is_routed {
        let repeats = snapshots.repeats.values().map(String::as_str);
        return repeats.reduce(|a, b| if is_before(&chronology, b, a) { b } else { a });
    }
    let follows = |earlier: &str| is_before(&chronology, earlier, start);
    let is_repeated = snapshots.earliest.as_deref().is_some_and(follows);
    let is_unsettled = snapshots.settled.as_deref().is_none_or(follows);
    (is_repeated && is_unsettled).then_some(start)
}

/// A row of the latest snapshot of which any row has been read.
pub fn latest_snapshot(seen: &Seen) -> Option<&str> {
    let rows = seen.snapshots.iter().flat_map(|snapshots| snapshots.runs.values()).map(|run| run.last.as_str());
    let chronology = seen.chronology();
    rows.reduce(|a, b| if chronology.precedes(Some(a), Some(b)) { b } else { a })
}

/// Whether the table has read rows of a snapshot, and neither its last row nor a change after it.
pub fn is_within_snapshot(seen: &Seen) -> bool {
    let ended = seen.snapshots.as_ref().and_then(|snapshots| snapshots.ended.as_ref());
    latest_snapshot(seen)
        .is_some_and(|latest| ended.is_none_or(|ended| is_before(&seen.chronology(), &ended.last, latest)))
}

/// Whether each of these partitions has shown a change from after the snapshot that has ended.
pub fn is_passed<'a>(seen: &Seen, mut partitions: impl Iterator<Item = &'a i32>) -> bool {
    let Some(ended) = seen.snapshots.as_ref().and_then(|snapshots| snapshots.ended.as_ref()) else { return false };
    let chronology = seen.chronology();
    partitions
        .all(|partition| seen.furthest.get(partition).is_some_and(|mark| is_before(&chronology, &ended.last, mark)))
}

/// Notes that the stored rows have been compared with the snapshot that began at `start`.
pub(super) fn settle(snapshots: &mut SeenSnapshots, start: &str) {
    snapshots.is_in_doubt = false;
    snapshots.settled = Some(start.into());
    snapshots.shards.append(&mut snapshots.repeats);
    for run in snapshots.runs.values_mut().chain(&mut snapshots.ended) {
        run.follows_records = false;
    }
}
