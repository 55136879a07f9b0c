//! What people and other programs do to a table's folder. None of it may lose a file or a commit.

mod folders;
mod logins;
mod lost_entries;
mod plans;
mod rivals;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::{Lake, Topic, files_in, fixture};

const CLEAN: &str = "clean TABLE --retain 0s --archive-after 0s";

/// A table with the rows 1 and 2 in the partition `p=a`, in a base file and a log.
fn table_with_a_log(settings: &str) -> (Lake, Topic) {
    let lake = Lake::new(settings);
    let mut topic = Topic::new("id:int64 p:string");
    lake.ingest(topic.upsert(json!([1, "a"]))).ok();
    lake.ingest(topic.upsert(json!([2, "a"]))).ok();
    (lake, topic)
}

/// A table that the last release wrote, with a pending plan and the folder `maker=Acme Inc.`.
fn released_table() -> Lake {
    let lake = Lake::new("");
    copy_folder(&fixture("released/2/pending-plan/t"), &lake.table_path());
    lake
}

fn copy_folder(from: &Path, to: &Path) {
    for (file, bytes) in contents(from) {
        fs::create_dir_all(to.join(&file).parent().unwrap()).unwrap();
        fs::write(to.join(file), bytes).unwrap();
    }
}

/// Every file below a folder, by its path from there.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |file: PathBuf| (file.strip_prefix(folder).unwrap().into(), fs::read(&file).unwrap());
    files_in(folder).into_iter().map(read).collect()
}

fn last_file(folder: &Path, ending: &str) -> PathBuf {
    files_in(folder).into_iter().rfind(|file| file.to_str().unwrap().ends_with(ending)).unwrap()
}

fn name(file: &Path) -> &str {
    file.file_name().unwrap().to_str().unwrap()
}
