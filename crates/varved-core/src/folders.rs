//! How a partition's values are spelled as folders.

use std::fmt::Write;

use crate::config::Folders;
use crate::schema::PARTITION_COLUMN;

/// The longest name that common file systems allow for a folder.
pub const MAX_FOLDER_BYTES: usize = 255;
const ESCAPED_DOT: &str = "%2E";
pub const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// Appends `column=value`, or what an adopted table has in its place.
///
/// Even in a table that does not escape values, a value is escaped if its path could leave the table, or make a folder
/// that hides another. Spark unescapes all values. Unlike Hudi, varved also escapes a trailing dot, since Azure drops
/// it from a folder's name.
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
    let escapes_first_letter = folders.slashes > 0 || (folders.is_bare && is_reserved(value));
    for (at, letter) in value.char_indices() {
        let is_last_dot = letter == '.' && at + 1 == value.len();
        if letter.is_ascii_control()
            || is_last_dot
            || "\"#%'*/:=?\\{[]^".contains(letter)
            || (at == 0 && escapes_first_letter)
        {
            for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(path, "%{byte:02X}");
            }
        } else {
            path.push(letter);
        }
    }
}

/// A partition as [`write_partition_folder`] spells it, from Hudi's spelling. `None` if they are the same.
pub(crate) fn escape_last_dots(partition: &str) -> Option<String> {
    replace_endings(partition, ".", ESCAPED_DOT)
}

/// A partition as Hudi spells it, from varved's spelling. `None` if they are the same.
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
}
