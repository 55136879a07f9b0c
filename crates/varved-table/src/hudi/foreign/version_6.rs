//! The timeline of table version 6, as Hudi 0.14 and 0.15 write it.
//!
//! Its files lie in `.hoodie` itself, their names have no completion time, and a commit is JSON.

use std::collections::BTreeMap;

use serde::Deserialize;
use varved_core::{Error, Instant, Result};

use super::Completed;
use crate::hudi::timeline::{self, TimelineFile};

pub const FOLDER: &str = ".hoodie";
pub const ARCHIVE: &str = ".hoodie/archived";

/// A file on such a timeline. Its readers order instants by their start, so that stands in for the completion.
pub fn timeline_file(path: &str) -> Option<TimelineFile> {
    let name = path.strip_prefix(FOLDER)?.strip_prefix('/').filter(|name| !name.contains('/'))?;
    let file = TimelineFile::parse(&format!("{}/{name}", timeline::FOLDER))?;
    let is_pending = name.ends_with(".requested") || name.ends_with(".inflight");
    Some(TimelineFile { completed: (!is_pending).then_some(file.instant), ..file })
}

/// The `requested` and the `inflight` file of a pending `replacecommit`.
pub fn pending_replace(instant: Instant) -> [String; 2] {
    ["requested", "inflight"].map(|state| format!("{FOLDER}/{instant}.replacecommit.{state}"))
}

/// What a completed write says, apart from the files that it wrote.
pub fn completed(json: &[u8]) -> Result<Completed> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Commit {
        operation_type: Option<String>,
        extra_metadata: Option<BTreeMap<String, Option<String>>>,
        partition_to_replace_file_ids: Option<BTreeMap<String, Vec<String>>>,
    }

    if json.is_empty() {
        return Ok(Completed::default());
    }
    let commit: Commit = serde_json::from_slice(json).map_err(Error::damaged)?;
    let extra = commit.extra_metadata.into_iter().flatten().filter_map(|(name, value)| Some((name, value?))).collect();
    let mut replaced = Vec::new();
    for (partition, groups) in commit.partition_to_replace_file_ids.into_iter().flatten() {
        replaced.extend(groups.into_iter().map(|group| (partition.clone(), group)));
    }
    let is_clustering = commit.operation_type.as_deref() == Some("CLUSTER");
    Ok(Completed { extra, replaced, paths: Vec::new(), is_clustering })
}
