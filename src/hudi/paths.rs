//! The names of data files and partition folders.

use std::fmt::Write;

use super::Instant;

pub const PARTITION_MARKER: &str = ".hoodie_partition_metadata";
/// The longest name that common file systems allow for a folder.
pub const MAX_FOLDER_BYTES: usize = 255;
/// Every try at a file has the same name, so the write token never varies.
const TOKEN: &str = "0-0-0";
pub const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether stock readers look for rows there.
pub fn is_visible(path: &str) -> bool {
    !path.starts_with(".hoodie/")
}

pub fn base_file(partition: &str, file_id: &str, instant: Instant) -> String {
    join(partition, &format!("{file_id}_{TOKEN}_{instant}.parquet"))
}

pub fn log_file(partition: &str, file_id: &str, instant: Instant) -> String {
    join(partition, &format!(".{file_id}_{instant}.log.1_{TOKEN}"))
}

/// The instant by which stock readers judge a base file or a log.
pub fn instant_of_data_file(path: &str) -> Option<Instant> {
    let name = file_name(path);
    let stem = name.strip_suffix(".parquet").or_else(|| Some(name.split_once(".log.")?.0))?;
    Instant::from_digits(stem.rsplit('_').next()?)
}

/// The content of a folder's [`PARTITION_MARKER`], without which Spark sees no rows in it.
pub fn partition_marker(partition: &str, instant: Instant) -> String {
    let depth = partition.split('/').filter(|folder| !folder.is_empty()).count();
    format!("commitTime={instant}\npartitionDepth={depth}\n")
}

/// Appends `column=value`. Slashes are escaped and the name leads, so no value can leave the table.
pub fn write_partition_folder(path: &mut String, column: &str, value: &str) {
    if !path.is_empty() {
        path.push('/');
    }
    path.push_str(column);
    path.push('=');
    if value.is_empty() {
        return path.push_str(NULL_PARTITION);
    }
    for letter in value.chars() {
        if letter.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(letter) {
            let _ = write!(path, "%{:02X}", u32::from(letter));
        } else {
            path.push(letter);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_steers_the_path() {
        let mut path = String::new();
        for value in ["../..", "é 50%\n", ""] {
            write_partition_folder(&mut path, "p", value);
        }
        assert_eq!(path, "p=..%2F../p=é 50%25%0A/p=__HIVE_DEFAULT_PARTITION__");
    }

    #[test]
    fn names_give_back_their_instant() {
        let instant = "20240229235958000".parse().unwrap();
        assert_eq!(instant_of_data_file(&base_file("p=a_b", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(&log_file("", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(PARTITION_MARKER), None);
    }
}
