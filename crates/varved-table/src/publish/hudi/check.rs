//! Comparing Hudi's files with what the ledger says of them.
//!
//! Only the newest entry can be unpublished, as after a crash, and then the files are merely behind. Any other
//! difference means that they are broken.

use std::collections::BTreeSet;

use varved_core::{Instant, Result};

use super::{files, moves};
use crate::hudi::properties::{self, Properties};
use crate::hudi::timeline::{Action, TimelineFile};
use crate::hudi::{history, paths};
use crate::ledger::{Change, Entry};
use crate::publish::MismatchKind::{Behind, Broken};
use crate::publish::{Audit, Mend};
use crate::storage::Storage;
use crate::table::state::TableState;

const UNPUBLISHED: &str = "is decided, but not yet published to stock readers";
const BEHIND: &str = "is behind the ledger";
const DIFFERS: &str = "differs from the ledger";
const MISSING: &str = "is missing, and stock readers need it";

/// Checks the timeline files of one entry.
pub(super) async fn instants(storage: &Storage, entry: &Entry, state: &TableState, audit: &mut Audit) -> Result<()> {
    for change in state.changes_in(entry) {
        let (action, instant) = match change {
            Change::Commit(commit) => (commit.action(&state.settings), commit.instant),
            Change::Compacted { instant, .. } => (Action::Compaction, *instant),
            _ => continue,
        };
        audit.known_paths.extend([action.requested(instant), action.inflight(instant)]);
    }
    let is_newest = entry.number == audit.head.own_entry;
    for (path, expected) in files::of_entry(entry, state) {
        // Later entries write the other files again, or delete them.
        let is_active = TimelineFile::parse(&path).is_some_and(|file| {
            file.instant >= audit.head.archived_before() && !audit.head.aborted.contains(&file.instant)
        });
        if is_active {
            match storage.get(&path).await? {
                Some(found) if found == expected => {}
                Some(_) => audit.report(Broken, &path, DIFFERS, Mend::Put(expected)),
                None if is_newest => audit.report(Behind, &path, UNPUBLISHED, Mend::Put(expected)),
                None => audit.report(Broken, &path, "is missing, so stock readers miss a commit", Mend::Put(expected)),
            }
        }
        if is_newest {
            audit.newest_paths.insert(path.clone());
        }
        audit.known_paths.insert(path);
    }
    Ok(())
}

/// Checks the history's manifest and version.
pub(super) async fn history(storage: &Storage, audit: &mut Audit) -> Result<()> {
    let head = audit.head.clone();
    let Some(archive) = &head.retention.archive else { return Ok(()) };
    // A late publisher may put back an earlier version, whose files are kept for a while.
    let is_earlier = |text: &[u8]| String::from_utf8_lossy(text).parse().is_ok_and(|old: u64| old < archive.version);
    for (path, expected) in files::of_archive(archive) {
        let (kind, problem) = match storage.get(&path).await? {
            Some(found) if found == expected => continue,
            Some(found) if path == history::VERSION_PATH && is_earlier(&found) => (Behind, BEHIND),
            Some(_) => (Broken, DIFFERS),
            None if audit.newest_paths.contains(&path) => (Behind, UNPUBLISHED),
            None => (Broken, MISSING),
        };
        audit.report(kind, &path, problem, Mend::Put(expected));
    }
    Ok(())
}

/// Checks `hoodie.properties`. `previous` is the table before its newest entry.
pub(super) async fn table_properties(storage: &Storage, previous: &TableState, audit: &mut Audit) -> Result<()> {
    if !audit.head.schema.is_defined() {
        return Ok(());
    }
    let path = properties::PATH;
    let expected = files::properties_text(&audit.head).into_bytes();
    let is_newest = audit.newest_paths.contains(path);
    let Some(text) = storage.get(path).await? else {
        let (kind, problem) = if is_newest { (Behind, UNPUBLISHED) } else { (Broken, MISSING) };
        audit.report(kind, path, problem, Mend::Put(expected));
        return Ok(());
    };
    let found = Properties::parse(&text);
    let Some(name) = found.first_difference(&Properties::parse(&expected)) else { return Ok(()) };
    let is_before_adoption = !previous.schema.is_defined() && matches!(found.get("table.version"), Some("6" | "9"));
    let is_previous = is_newest
        && (is_before_adoption || found.first_difference(&previous_properties(&audit.head, previous)).is_none());
    // A redirect blocks the source's other clients, and on the way back that put may land late.
    if is_previous || moves::is_blocked(&text) {
        audit.report(Behind, path, BEHIND, Mend::Put(expected));
    } else {
        audit.report(Broken, path, &format!("{DIFFERS} in `{name}`"), Mend::Put(expected));
    }
    Ok(())
}

/// The properties before the newest entry. If that entry adopted the table, they are those that Spark left.
fn previous_properties(head: &TableState, previous: &TableState) -> Properties {
    match &head.settings.adoption {
        Some(adoption) if !previous.schema.is_defined() => {
            Properties(adoption.properties.clone()).without_metadata_table()
        }
        _ => Properties::parse(files::properties_text(previous).as_bytes()),
    }
}

pub(super) async fn partition_markers(storage: &Storage, audit: &mut Audit) -> Result<()> {
    let head = audit.head.clone();
    let partitions: BTreeSet<&String> = head.slices.values().map(|slice| &slice.partition).collect();
    for partition in partitions {
        let path = paths::join(partition, paths::PARTITION_MARKER);
        if !audit.newest_paths.contains(&path) && storage.size(&path).await?.is_none() {
            let marker = paths::partition_marker(partition, head.last_commit);
            audit.report(Broken, &path, "is missing, so Spark sees no rows in its folder", Mend::Put(marker.into()));
        }
    }
    Ok(())
}

/// Whether a path is a timeline file of an instant no later than this one.
pub(crate) fn is_instant_up_to(path: &str, last: Instant) -> bool {
    TimelineFile::parse(path).is_some_and(|file| file.instant <= last)
}

/// The instant that a path shows to stock readers as a completed write, if it does.
pub(crate) fn completed_write(path: &str) -> Option<Instant> {
    let file = TimelineFile::parse(path)?;
    if file.completed.is_some() && file.action? != Action::Clean { Some(file.instant) } else { None }
}
