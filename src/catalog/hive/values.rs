//! A partition's values, from its folder and from its name in the metastore.
//!
//! Hive and Trino show the metastore's value as the column's, so it must be the row's own, with no escapes.

use percent_encoding::percent_decode_str;
use varved_core::folders::NULL_PARTITION;

/// One value for each key, from `region=north/year=2024` or `north/2024`. `None` if the path does not tell them.
pub fn of_folder(folder: &str, keys: &[&str], is_escaped: bool) -> Option<Vec<String>> {
    let raw: Vec<String> = match named_values(folder, keys) {
        Some(values) => values.into_iter().map(String::from).collect(),
        // As in Hudi's own sync, `2024/01/31` is the value `2024-01-31` of a single key.
        None if keys.len() == 1 => vec![folder.replace('/', "-")],
        None => folder.split('/').map(String::from).collect(),
    };
    if raw.len() != keys.len() {
        return None;
    }
    let value = |raw: String| match raw.as_str() {
        "" => NULL_PARTITION.into(),
        _ if is_escaped => unescape(&raw),
        _ => raw,
    };
    Some(raw.into_iter().map(value).collect())
}

/// A value that is not escaped may hold slashes, so it ends where the next key begins.
fn named_values<'a>(folder: &'a str, keys: &[&str]) -> Option<Vec<&'a str>> {
    let (first, others) = keys.split_first()?;
    let mut rest = folder.strip_prefix(first)?.strip_prefix('=')?;
    let mut values = Vec::new();
    for key in others {
        let (value, after) = rest.split_once(&format!("/{key}="))?;
        values.push(value);
        rest = after;
    }
    values.push(rest);
    Some(values)
}

/// The values in a partition's name. The metastore's names are always Hive-style, and escaped.
pub fn of_name(name: &str) -> Vec<String> {
    name.split('/').map(|level| unescape(level.split_once('=').map_or(level, |(_, value)| value))).collect()
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_style_of_folder_gives_its_values() {
        let both = |folder, is_escaped| of_folder(folder, &["Region", "year"], is_escaped).map(|all| all.join("|"));
        assert_eq!(both("Region=a%2Fb%3D/year=2024", true).unwrap(), "a/b=|2024");
        assert_eq!(both("Region=a/b%20/year=2024", false).unwrap(), "a/b%20|2024");
        assert_eq!(both("north/2024", false).unwrap(), "north|2024");
        assert_eq!(both("k=v%41/2024", false).unwrap(), "k=v%41|2024");
        assert_eq!(both("a%2Fb/2024", true).unwrap(), "a/b|2024");
        assert_eq!(both("Region=/year=2024", false).unwrap(), "__HIVE_DEFAULT_PARTITION__|2024");
        assert_eq!((both("a/b/2024", false), both("north", false)), (None, None));
        assert_eq!(of_folder("2024/01/31", &["day"], false).unwrap(), ["2024-01-31"]);
        assert_eq!(of_name("region=a%2Fb%25/year=2024"), ["a/b%", "2024"]);
    }
}
