//! The names of data files.

use std::sync::LazyLock;

use regex::Regex;
use varved_core::Instant;

pub(crate) const PARTITION_MARKER: &str = ".hoodie_partition_metadata";
/// Every try at a file has the same name, so the write token never varies.
const WRITE_TOKEN: &str = "0-0-0";

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether stock readers look for rows at this path.
pub(crate) fn is_visible(path: &str) -> bool {
    !path.starts_with(".hoodie/")
}

pub fn base_file(partition: &str, file_id: &str, instant: Instant) -> String {
    join(partition, &format!("{file_id}_{WRITE_TOKEN}_{instant}.parquet"))
}

pub(crate) fn log_file(partition: &str, file_id: &str, instant: Instant) -> String {
    join(partition, &format!(".{file_id}_{instant}.log.1_{WRITE_TOKEN}"))
}

/// The instant by which stock readers judge a base file or a log.
pub(crate) fn instant_of_data_file(path: &str) -> Option<Instant> {
    let name = file_name(path);
    let stem = name.strip_suffix(".parquet").or_else(|| Some(name.split_once(".log.")?.0))?;
    Instant::in_name(stem.rsplit('_').next()?)
}

/// Whether a file has exactly the name that varved or Hudi gives a base file, a log or a log's checksum.
pub(crate) fn is_data_file(path: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let token = "_[0-9]+-[0-9]+-[0-9]+";
        let base = format!(r"[^.].*{token}_[0-9]{{14,17}}\.parquet");
        let log = format!(r"\..+_[0-9]{{14,17}}\.log\.[0-9]+({token})?(\.cdc)?(\.crc)?");
        Regex::new(&format!("^({base}|{log})$")).expect("the pattern is constant")
    });
    NAME.is_match(file_name(path))
}

/// The folder of a file, which is empty at the table's root.
pub(crate) fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// A path as Azure stores and lists it: no folder's name ends in a dot.
pub(crate) fn without_last_dots(path: &str) -> String {
    Vec::from_iter(path.split('/').map(|name| name.trim_end_matches('.'))).join("/")
}

/// Where Hadoop keeps a file's checksum on a local disk.
pub(crate) fn hadoop_checksum(path: &str) -> String {
    join(folder_of(path), &format!(".{}.crc", file_name(path)))
}

/// The folder in which Hudi's writer notes the files of an instant that is in progress.
pub(crate) fn hudi_markers(instant: Instant) -> String {
    format!(".hoodie/.temp/{instant}")
}

/// The content of a folder's [`PARTITION_MARKER`], without which Spark sees no rows in it.
pub(crate) fn partition_marker(partition: &str, instant: Instant) -> String {
    let depth = partition.split('/').filter(|folder| !folder.is_empty()).count();
    format!("commitTime={instant}\npartitionDepth={depth}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_back_their_instant() {
        let instant = "20240229235958000".parse().unwrap();
        assert_eq!(instant_of_data_file(&base_file("p=a_b", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(&log_file("", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(PARTITION_MARKER), None);
    }
}
