//! The names of varved's own files in a table. Each starts with the instant that wrote it.

use std::collections::BTreeMap;

use varved_core::Instant;
use varved_core::config::Settings;

use crate::hudi::paths;
use crate::hudi::timeline::TimelineFile;
use crate::ledger::{DataFile, OWN_FOLDER};

/// The filters of all logs of one commit.
pub fn commit_filters(instant: Instant) -> String {
    format!("{OWN_FOLDER}/index/{instant}.keys")
}

/// A base file's filter, or any filter that was built again.
pub fn own_filter(file: &DataFile) -> String {
    format!("{OWN_FOLDER}/index/{}_{:016x}.keys", file.instant, xxhash_rust::xxh3::xxh3_64(file.path().as_bytes()))
}

/// The keys that a commit deleted.
pub fn deletes(instant: Instant, number: usize) -> String {
    format!("{OWN_FOLDER}/deletes/{instant}_{number}.blocks")
}

/// The rows that a commit made dead, and that a later record may need.
pub fn kept_rows(instant: Instant, number: usize) -> String {
    format!("{OWN_FOLDER}/kept/{instant}_{number}.blocks")
}

/// The fingerprints of the records that a commit added to a rollup.
pub fn counted(instant: Instant) -> String {
    format!("{OWN_FOLDER}/kept/{instant}.counted")
}

pub fn dead_letters(instant: Instant, number: usize) -> String {
    format!("{OWN_FOLDER}/dead-letters/{instant}_{number}.jsonl")
}

pub fn savepoint(instant: Instant) -> String {
    format!("{OWN_FOLDER}/savepoints/{instant}.json")
}

/// The folder of Spark's tries at a plan.
pub fn spark_jobs(instant: Instant) -> String {
    format!("{OWN_FOLDER}/spark/{instant}")
}

/// The folder that holds a resync's staging table.
pub fn staging_tables() -> String {
    format!("{OWN_FOLDER}/resync")
}

pub fn staging_table(resync: Instant) -> String {
    format!("{}/{resync}", staging_tables())
}

/// The marker that exists while a table is being dropped.
pub fn dropped() -> String {
    format!("{OWN_FOLDER}/dropped")
}

/// The marker that exists once a hand-back is wholly published.
pub fn handed_back() -> String {
    format!("{OWN_FOLDER}/handed-back")
}

/// Where a data file goes once only a savepoint needs it.
pub fn held(path: &str) -> String {
    format!("{OWN_FOLDER}/held/{path}")
}

pub fn is_for_savepoint(path: &str) -> bool {
    path.strip_prefix(OWN_FOLDER).is_some_and(|own| own.starts_with("/savepoints/") || own.starts_with("/held/"))
}

/// The path that a file had before it was held, or else its own.
pub fn original(path: &str) -> &str {
    path.strip_prefix(OWN_FOLDER).and_then(|own| own.strip_prefix("/held/")).unwrap_or(path)
}

/// A file's path, and those at which its filter may be.
pub fn with_filters(file: &DataFile) -> [String; 3] {
    [file.path().into(), own_filter(file), commit_filters(file.instant)]
}

/// The instant that wrote a file, Hudi's or ours. The ledger's own files belong to none.
pub fn instant_of(path: &str) -> Option<Instant> {
    let path = original(path);
    if let Some(own) = path.strip_prefix(OWN_FOLDER) {
        let name = ["/index/", "/deletes/", "/kept/", "/dead-letters/", "/savepoints/", "/spark/"]
            .into_iter()
            .find_map(|folder| own.strip_prefix(folder))?;
        return Instant::from_digits(name.get(..17)?);
    }
    if path.starts_with(".hoodie/") {
        return TimelineFile::parse(path).map(|file| file.instant);
    }
    paths::instant_of_data_file(path)
}

/// Whether a file has a name and a folder that this table could have given it. No other file is ever deleted.
pub fn is_own(path: &str, settings: &Settings) -> bool {
    if !paths::is_visible(path) {
        return true;
    }
    let is_hive_style = paths::folder_of(path).split_terminator('/').all(|name| name.contains('='));
    let was_partitioned_by_hudi = || {
        let fields =
            settings.adoption.as_ref().and_then(|adopted| adopted.properties.get("hoodie.table.partition.fields"));
        fields.is_some_and(|fields| !fields.is_empty())
    };
    let has_own_name = paths::is_data_file(path) || paths::file_name(path).starts_with(paths::PARTITION_MARKER);
    has_own_name && (is_hive_style || was_partitioned_by_hudi())
}

/// Gives the files in a sorted listing the paths that the ledger has for them.
///
/// Azure drops the dots at the end of a folder's name. It finds `p=Acme Inc./file`, but lists it as `p=Acme Inc/file`.
pub fn respell<'a>(listed: &mut Vec<String>, known: impl IntoIterator<Item = &'a str>) {
    let mut spellings = BTreeMap::new();
    for path in known.into_iter().filter(|path| path.contains("./")).map(original) {
        let unlisted = [path.to_string(), held(path)].into_iter().filter(|path| listed.binary_search(path).is_err());
        spellings.extend(unlisted.map(|path| (paths::without_last_dots(&path), path)));
    }
    let mut markers = Vec::new();
    for path in listed.iter_mut() {
        let Some(spelling) = spellings.remove(path) else { continue };
        // The folder's marker is not moved but added, since `p=Acme Inc` may be a partition too.
        if paths::is_visible(&spelling) {
            markers.push(paths::join(paths::folder_of(&spelling), paths::PARTITION_MARKER));
        }
        *path = spelling;
    }
    listed.extend(markers);
    listed.sort_unstable();
    listed.dedup();
}
