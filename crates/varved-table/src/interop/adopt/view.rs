//! A table as Hudi's readers see it: its timeline, and the newest slice of each file group.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{Error, Instant, Result};

use super::refusal::Refuser;
use super::version::TableVersion;
use crate::hudi::foreign::{Completed, FileName, version_6};
use crate::hudi::timeline::{self, Action, TimelineFile};
use crate::hudi::{checkpoint, paths};
use crate::storage::{PARALLEL_REQUESTS, Storage};

/// The active timeline, on which nothing is pending.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Timeline {
    /// The writes and compactions, by their instants.
    writes: BTreeMap<Instant, Write>,
    /// The latest instant or completion time.
    pub last_time: Instant,
    pub version: TableVersion,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Write {
    completed: Instant,
    /// The path of the completed instant's file.
    path: String,
}

/// The newest slice of one of Hudi's file groups.
#[derive(Debug, Clone, Default)]
pub struct HudiSlice {
    pub partition: String,
    pub group: String,
    pub base: Option<String>,
    /// The paths of the logs, oldest first.
    pub logs: Vec<String>,
}

pub struct View {
    pub timeline: Timeline,
    pub avro_schema: Option<String>,
    pub checkpoint: Option<String>,
    /// Sorted by partition, and then by group.
    pub slices: Vec<HudiSlice>,
    /// The partition and the id of every group that has files, live or not.
    pub groups: BTreeSet<(String, String)>,
}

impl Timeline {
    /// `claims` are the instants of our own tries, which are no obstacle.
    pub fn of(version: TableVersion, listed: &[String], claims: &BTreeSet<Instant>, refuse: &Refuser) -> Result<Self> {
        let parse = if version == TableVersion::Six { version_6::timeline_file } else { TimelineFile::parse };
        let files: Vec<(TimelineFile, &String)> =
            listed.iter().filter_map(|path| parse(path).zip(Some(path))).collect();
        let completed: BTreeSet<Instant> =
            files.iter().filter_map(|(file, _)| file.completed.and(Some(file.instant))).collect();
        let mut timeline = Self { writes: BTreeMap::new(), last_time: Instant::EARLIEST, version };
        for (file, path) in files.into_iter().filter(|(file, _)| !claims.contains(&file.instant)) {
            let word = paths::file_name(path).split('.').nth(1).unwrap_or_default();
            match (file.completed, file.action) {
                _ if word == "savepoint" => return Err(refuse.savepoint(file.instant)),
                (None, _) if completed.contains(&file.instant) => {}
                (None, action) => {
                    return Err(refuse.pending(file.instant, action.map_or(word, |known| known.pending_word())));
                }
                (Some(_), None | Some(Action::Clean)) => {}
                (Some(completed), _) => {
                    timeline.writes.insert(file.instant, Write { completed, path: path.clone() });
                }
            }
            timeline.last_time = timeline.last_time.max(file.instant).max(file.completed.unwrap_or_default());
        }
        Ok(timeline)
    }

    pub fn folder(&self) -> &'static str {
        if self.version == TableVersion::Six { version_6::FOLDER } else { timeline::FOLDER }
    }

    /// When a write completed, if it has. A write that is older than the timeline is archived, so it counts as
    /// completed.
    pub fn completion(&self, instant: Instant) -> Option<Instant> {
        if let Some(write) = self.writes.get(&instant) {
            return Some(write.completed);
        }
        let is_archived = self.writes.first_key_value().is_some_and(|(first, _)| instant < *first);
        is_archived.then_some(instant)
    }
}

impl View {
    pub async fn of(storage: &Storage, listed: &[String], timeline: Timeline) -> Result<Self> {
        let decode = if timeline.version == TableVersion::Six { version_6::completed } else { Completed::decode };
        let read = |(instant, path): (Instant, String)| async move {
            let bytes = storage.get(&path).await?.ok_or_else(|| changed(storage))?;
            Ok::<_, Error>((instant, decode(&bytes).map_err(|error| error.within(storage.locate(&path)))?))
        };
        // A compaction or a clustering may hold an older schema than a write that began before it.
        let is_service = |instant| {
            let request = |word| format!("{}/{instant}.{word}.requested", timeline.folder());
            ["compaction", "clustering"].into_iter().any(|word| listed.binary_search(&request(word)).is_ok())
        };
        let oldest_first =
            Vec::from_iter(timeline.writes.iter().map(|(instant, write)| (*instant, write.path.clone())));
        let mut commits = stream::iter(oldest_first).map(read).buffered(PARALLEL_REQUESTS);
        let mut avro_schema = None;
        let mut checkpoint = None;
        let mut replaced = BTreeSet::new();
        while let Some((instant, mut commit)) = commits.try_next().await? {
            // A commit that has no schema may store an empty text, or Avro's `"null"`.
            let mut take =
                |name: &str| commit.extra.remove(name).filter(|text| text.len() > "\"null\"".len() || name != "schema");
            if avro_schema.is_none() || !(commit.is_clustering || is_service(instant)) {
                avro_schema = take("schema").or(avro_schema);
            }
            checkpoint = checkpoint::KEYS.into_iter().filter_map(take).find(|text| !text.is_empty()).or(checkpoint);
            replaced.extend(commit.replaced);
        }
        drop(commits);
        let files = data_files(listed);
        let groups = files.iter().map(|file| (file.partition.clone(), file.group.clone())).collect();
        let slices = slices(files, &timeline, &replaced);
        Ok(Self { timeline, avro_schema, checkpoint, slices, groups })
    }
}

/// The error for a table that changes while it is adopted.
pub fn changed(storage: &Storage) -> Error {
    Error::input(format!("another engine is writing to {}; stop it, and run this again", storage.location()))
}

/// The base files and logs in the folders that are marked as partitions.
fn data_files(listed: &[String]) -> Vec<FileName> {
    let is_marker = |path: &&String| paths::file_name(path).starts_with(paths::PARTITION_MARKER);
    let partitions: BTreeSet<&str> = listed.iter().filter(is_marker).map(|path| paths::folder_of(path)).collect();
    let mut files: Vec<FileName> = listed.iter().filter_map(|path| FileName::parse(path)).collect();
    files.retain(|file| partitions.contains(file.partition.as_str()));
    files
}

fn slices(mut files: Vec<FileName>, timeline: &Timeline, replaced: &BTreeSet<(String, String)>) -> Vec<HudiSlice> {
    files.retain(|file| timeline.completion(file.instant).is_some());
    files.sort();
    let newest_slice = |group: &[FileName]| {
        let base = group.iter().rfind(|file| file.log_version.is_none());
        // A log that was begun before a compaction was planned, and completed after, follows that compaction.
        let follows = |log: &&FileName| base.is_none_or(|base| timeline.completion(log.instant) >= Some(base.instant));
        let logs = group.iter().filter(|file| file.log_version.is_some()).filter(follows);
        HudiSlice {
            partition: group[0].partition.clone(),
            group: group[0].group.clone(),
            base: base.map(|base| base.path.clone()),
            logs: logs.map(|log| log.path.clone()).collect(),
        }
    };
    let groups = files.chunk_by(|a, b| (&a.partition, &a.group) == (&b.partition, &b.group)).map(newest_slice);
    groups.filter(|slice| !replaced.contains(&(slice.partition.clone(), slice.group.clone()))).collect()
}
