//! The names of data files and partition folders.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;

use super::Instant;
use crate::config::Folders;
use crate::schema::PARTITION_COLUMN;

pub const PARTITION_MARKER: &str = ".hoodie_partition_metadata";
/// The longest name that common file systems allow for a folder.
pub const MAX_FOLDER_BYTES: usize = 255;
/// Every try at a file has the same name, so the write token never varies.
const TOKEN: &str = "0-0-0";
const ESCAPED_DOT: &str = "%2E";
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
    Instant::in_name(stem.rsplit('_').next()?)
}

/// Whether a file has exactly the name that varved or Hudi gives a base file, a log or a log's checksum.
pub fn is_data_file(path: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let token = "_[0-9]+-[0-9]+-[0-9]+";
        let base = format!(r"[^.].*{token}_[0-9]{{14,17}}\.parquet");
        let log = format!(r"\..+_[0-9]{{14,17}}\.log\.[0-9]+({token})?(\.cdc)?(\.crc)?");
        Regex::new(&format!("^({base}|{log})$")).expect("the pattern is constant")
    });
    NAME.is_match(file_name(path))
}

/// The folder of a file, which is empty at the table's root.
pub fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// A path as Azure stores and lists it: no folder's name ends in a dot.
pub fn without_last_dots(path: &str) -> String {
    Vec::from_iter(path.split('/').map(|name| name.trim_end_matches('.'))).join("/")
}

/// A partition as [`write_partition_folder`] spells it, from Hudi's spelling. `None` if they are the same.
pub fn escape_last_dots(partition: &str) -> Option<String> {
    replace_endings(partition, ".", ESCAPED_DOT)
}

/// The reverse.
pub fn unescape_last_dots(partition: &str) -> Option<String> {
    replace_endings(partition, ESCAPED_DOT, ".")
}

fn replace_endings(partition: &str, old: &str, new: &str) -> Option<String> {
    // A value that is a dot and no more would leave its folder.
    let stem = |name: &'_ str| name.strip_suffix(old).filter(|stem| !stem.is_empty()).map(str::len);
    if !partition.split('/').any(|name| stem(name).is_some()) {
        return None;
    }
    let respell = |name: &str| stem(name).map_or_else(|| name.into(), |end| format!("{}{new}", &name[..end]));
    Some(Vec::from_iter(partition.split('/').map(respell)).join("/"))
}

/// Whether a file id is of a bucket index, which starts it with the bucket's number.
pub fn is_bucket(file_id: &str) -> bool {
    file_id
        .strip_prefix("0000")
        .and_then(|rest| rest.get(..4))
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Where Hadoop keeps a file's checksum on a local disk.
pub fn hadoop_checksum(path: &str) -> String {
    join(folder_of(path), &format!(".{}.crc", file_name(path)))
}

/// The folder in which Hudi's writer notes the files of an instant that it is at work on.
pub fn hudi_markers(instant: Instant) -> String {
    format!(".hoodie/.temp/{instant}")
}

/// The content of a folder's [`PARTITION_MARKER`], without which Spark sees no rows in it.
pub fn partition_marker(partition: &str, instant: Instant) -> String {
    let depth = partition.split('/').filter(|folder| !folder.is_empty()).count();
    format!("commitTime={instant}\npartitionDepth={depth}\n")
}

/// Appends `column=value`, or what an adopted table has in its place.
///
/// Even where values are not escaped, one is if it could leave the table, or make a folder that hides another. Spark
/// unescapes them all. Unlike Hudi, varved escapes a last dot too, since Azure drops it from a folder's name.
pub fn write_partition_folder(path: &mut String, column: &str, value: &str, folders: Folders) {
    if !path.is_empty() {
        path.push('/');
    }
    if !folders.is_bare {
        path.push_str(column);
        path.push('=');
    }
    if value.is_empty() {
        return path.push_str(NULL_PARTITION);
    }
    let is_reserved = |name: &str| {
        matches!(name, "" | "." | "..") || name.starts_with(".hoodie") || name.starts_with(PARTITION_COLUMN)
    };
    if folders.is_unescaped
        && value.matches('/').count() == folders.slashes
        && !value.contains(|letter: char| letter.is_ascii_control())
        && !value.split('/').skip(usize::from(!folders.is_bare)).any(is_reserved)
    {
        return path.push_str(value);
    }
    let hides_start = folders.slashes > 0 || (folders.is_bare && is_reserved(value));
    for (at, letter) in value.char_indices() {
        let is_last_dot = letter == '.' && at + 1 == value.len();
        if letter.is_ascii_control() || is_last_dot || "\"#%'*/:=?\\{[]^".contains(letter) || (at == 0 && hides_start) {
            letter.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| _ = write!(path, "%{byte:02X}"));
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
            write_partition_folder(&mut path, "p", value, Folders::default());
        }
        assert_eq!(path, "p=..%2F.%2E/p=é 50%25%0A/p=__HIVE_DEFAULT_PARTITION__");
    }

    #[test]
    fn nor_does_one_in_an_adopted_table() {
        let path = |value: &str, slashes| {
            let mut path = String::new();
            write_partition_folder(&mut path, "p", value, Folders { is_bare: true, is_unescaped: true, slashes });
            path
        };
        assert_eq!(
            ["a:b", "..", ".hoodie", "a/b"].map(|value| path(value, 0)),
            ["a:b", "%2E%2E", "%2Ehoodie", "a%2Fb"]
        );
        assert_eq!(["a/b", "a", "../x", "/x"].map(|value| path(value, 1)), ["a/b", "%61", "%2E.%2Fx", "%2Fx"]);
    }

    #[test]
    fn names_give_back_their_instant() {
        let instant = "20240229235958000".parse().unwrap();
        assert_eq!(instant_of_data_file(&base_file("p=a_b", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(&log_file("", "f-0", instant)), Some(instant));
        assert_eq!(instant_of_data_file(PARTITION_MARKER), None);
    }
}
