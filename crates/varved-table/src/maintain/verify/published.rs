//! Holds the files that varved publishes for stock readers against what the ledger says of them.
//!
//! Only the newest entry can be unpublished, as after a crash. That is a warning. Any other difference is a fault.

use std::collections::BTreeSet;

use varved_core::Result;

use super::{Finding, Remedy};
use crate::hudi::history;
use crate::hudi::properties::{self, Properties};
use crate::ledger::Archive;
use crate::publish::archive_files;
use crate::table::Table;
use crate::table::state::TableState;

const UNPUBLISHED: &str = "is decided, but not yet published to stock readers";
const BEHIND: &str = "is behind the ledger";
const DIFFERS: &str = "differs from the ledger";
const MISSING: &str = "is missing, and stock readers need it";

/// Checks a file on the timeline.
pub async fn check_instant(table: &Table, path: &str, bytes: Vec<u8>, is_newest: bool) -> Result<Option<Finding>> {
    Ok(match table.storage().get(path).await? {
        Some(found) if found == bytes => None,
        Some(_) => Some(Finding::fault(path, DIFFERS, Remedy::Put(bytes))),
        None if is_newest => Some(Finding::warning(path, UNPUBLISHED, Remedy::Put(bytes))),
        None => Some(Finding::fault(path, "is missing, so stock readers miss a commit", Remedy::Put(bytes))),
    })
}

/// Checks the history's manifest and version. `newest` has the paths that the newest entry publishes.
pub async fn check_history(table: &Table, archive: &Archive, newest: &BTreeSet<String>) -> Result<Vec<Finding>> {
    // A late publisher may put back an earlier version, whose files are kept for a while.
    let is_earlier = |text: &[u8]| String::from_utf8_lossy(text).parse().is_ok_and(|old: u64| old < archive.version);
    let mut findings = Vec::new();
    for (path, bytes) in archive_files(archive) {
        findings.push(match table.storage().get(&path).await? {
            Some(found) if found == bytes => continue,
            Some(found) if path == history::VERSION_PATH && is_earlier(&found) => {
                Finding::warning(&path, BEHIND, Remedy::Put(bytes))
            }
            Some(_) => Finding::fault(&path, DIFFERS, Remedy::Put(bytes)),
            None if newest.contains(&path) => Finding::warning(&path, UNPUBLISHED, Remedy::Put(bytes)),
            None => Finding::fault(&path, MISSING, Remedy::Put(bytes)),
        });
    }
    Ok(findings)
}

/// Checks `hoodie.properties`. If the newest entry publishes it, `replaced` is the table before that entry.
pub async fn check_properties(
    table: &Table,
    state: &TableState,
    replaced: Option<&TableState>,
) -> Result<Option<Finding>> {
    let path = properties::PATH;
    let remedy = Remedy::Put(properties::encode(&state.settings, &state.schema.key).into());
    let Some(text) = table.storage().get(path).await? else {
        let report = if replaced.is_some() {
            Finding::warning(path, UNPUBLISHED, remedy)
        } else {
            Finding::fault(path, MISSING, remedy)
        };
        return Ok(Some(report));
    };
    let found = Properties::parse(&text);
    let Some(name) = found.first_difference(&properties_of(state)) else { return Ok(None) };
    let is_behind = replaced.is_some_and(|before| {
        let earlier = match &state.settings.adoption {
            Some(adoption) if !before.schema.is_defined() => {
                Properties(adoption.properties.clone()).without_metadata_table()
            }
            _ => properties_of(before),
        };
        found.first_difference(&earlier).is_none()
    });
    // A redirect blocks the source's other clients, and on the way back that put may land late.
    let is_blocked = text.starts_with(properties::MOVED.as_bytes());
    if is_behind || is_blocked {
        return Ok(Some(Finding::warning(path, BEHIND, remedy)));
    }
    Ok(Some(Finding::fault(path, format!("{DIFFERS} in `{name}`"), remedy)))
}

fn properties_of(state: &TableState) -> Properties {
    Properties::parse(properties::encode(&state.settings, &state.schema.key).as_bytes())
}
