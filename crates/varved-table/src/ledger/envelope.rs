//! The envelope around every entry, checkpoint and pointer: a format version, a checksum and the content.
//!
//! ```json
//! {"version":2,"crc32":…,"content":{"number":7,…}}
//! {"version":3,"crc32":…,"content":{"number":8,…,"features":["iceberg"]}}
//! ```
//!
//! A process ignores fields that it does not know. When ignoring one would give wrong rows or lose files, the table
//! needs a *feature*. The entries that use a feature, and every checkpoint after them, are stored as version 3 and list
//! it, so that an older process can name what it lacks. All other tables stay at version 2, which older releases can open.
//!
//! The list lies inside the content, where the checksum covers it.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use varved_core::{Error, Result};

use super::{Change, Entry};
use crate::table::state::TableState;

/// The format version of a table that needs no feature.
const PLAIN_VERSION: u32 = 2;
/// The format version of a table that lists features, and the newest that this release reads.
const FEATURES_VERSION: u32 = 3;
/// A process without this feature would clean files that Iceberg's snapshots need, and leave erased rows in them.
const ICEBERG: &str = "iceberg";
/// A process without this feature would misread several ordering fields, or what a table has kept of Hudi's writer.
const WRITER_CONVENTIONS: &str = "writer-conventions";
/// The features that this release supports.
const KNOWN_FEATURES: &[&str] = &[ICEBERG, WRITER_CONVENTIONS];

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    crc32: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

/// The part of the content that is read first, because an unknown feature may make the rest unreadable.
#[derive(Deserialize)]
struct Requirements {
    #[serde(default)]
    features: Vec<String>,
}

#[derive(Serialize)]
struct WithFeatures<'a, T> {
    #[serde(flatten)]
    content: &'a T,
    features: &'a [&'a str],
}

/// Encodes content that needs no feature.
pub fn encode(content: &impl Serialize) -> Result<Bytes> {
    envelope(PLAIN_VERSION, content)
}

pub fn encode_entry(entry: &Entry) -> Result<Bytes> {
    let uses_iceberg = entry.changes.iter().any(|change| matches!(change.change, Change::Iceberg(_)));
    let has_conventions = entry.changes.iter().any(|change| match &change.change {
        Change::Configure(settings) => settings.has_writer_conventions(),
        Change::Commit(commit) => commit.settings.as_ref().is_some_and(|settings| settings.has_writer_conventions()),
        _ => false,
    });
    encode_with_features(entry, [(ICEBERG, uses_iceberg), (WRITER_CONVENTIONS, has_conventions)])
}

pub fn encode_checkpoint(state: &TableState) -> Result<Bytes> {
    encode_with_features(
        state,
        [(ICEBERG, state.iceberg.is_some()), (WRITER_CONVENTIONS, state.settings.has_writer_conventions())],
    )
}

/// `uses` says of each feature whether the content needs it.
fn encode_with_features(content: &impl Serialize, uses: [(&str, bool); KNOWN_FEATURES.len()]) -> Result<Bytes> {
    let features: Vec<&str> = uses.into_iter().filter_map(|(feature, is_used)| is_used.then_some(feature)).collect();
    if features.is_empty() {
        return encode(content);
    }
    envelope(FEATURES_VERSION, &WithFeatures { content, features: &features })
}

fn envelope(version: u32, content: &impl Serialize) -> Result<Bytes> {
    let content = serde_json::value::to_raw_value(content).map_err(Error::internal)?;
    let envelope = Envelope { version, crc32: checksum(&content), content: &content };
    Ok(serde_json::to_vec(&envelope).map_err(Error::internal)?.into())
}

/// An unknown version or feature is an `Input` error and not damage, so no caller falls back to an older checkpoint.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode_with_features(bytes, KNOWN_FEATURES)
}

fn decode_with_features<T: DeserializeOwned>(bytes: &[u8], known: &[&str]) -> Result<T> {
    let Envelope { version, crc32, content } = serde_json::from_slice(bytes).map_err(Error::damaged)?;
    if version > FEATURES_VERSION {
        return Err(Error::input(format!("it has format version {version}, from a newer varved; upgrade this one")));
    }
    if crc32 != checksum(content) {
        return Err(Error::damaged("it fails its checksum"));
    }
    if version == FEATURES_VERSION {
        require_known_features(content, known)?;
    }
    serde_json::from_str(content.get()).map_err(Error::damaged)
}

fn require_known_features(content: &RawValue, known: &[&str]) -> Result<()> {
    let Requirements { mut features } = serde_json::from_str(content.get()).map_err(Error::damaged)?;
    features.retain(|feature| !known.contains(&feature.as_str()));
    if features.is_empty() {
        return Ok(());
    }
    let noun = if features.len() == 1 { "feature" } else { "features" };
    let names = features.join("`, `");
    Err(Error::input(format!("it needs the {noun} `{names}`, from a newer varved; upgrade this one")))
}

fn checksum(content: &RawValue) -> u32 {
    crc32fast::hash(content.get().as_bytes())
}

#[cfg(test)]
mod tests {
    use varved_core::ErrorKind;

    use super::*;
    use crate::ledger::{IcebergChange, TableChange};

    const ENTRY_WITH_FEATURES: &str = r#"{"number":7,"writer":"w","changes":[],"features":["a","b"]}"#;

    fn stored(version: u32, content: &str) -> String {
        format!(r#"{{"version":{version},"crc32":{},"content":{content}}}"#, crc32fast::hash(content.as_bytes()))
    }

    fn read_entry(stored: &str, known: &[&str]) -> Result<Entry> {
        decode_with_features(stored.as_bytes(), known)
    }

    #[test]
    fn a_table_without_features_is_written_as_version_2() {
        let entry = Entry { number: 7, writer: "w".into(), changes: Vec::new() };
        assert_eq!(encode(&entry).unwrap(), stored(2, r#"{"number":7,"writer":"w","changes":[]}"#));
    }

    #[test]
    fn what_uses_iceberg_is_refused_by_a_process_without_that_feature() {
        let begin = TableChange { table: "t".into(), change: Change::Iceberg(IcebergChange::Begin) };
        let entry = Entry { number: 1, writer: "w".into(), changes: vec![begin] };
        let mut state = TableState::default();
        state.apply(&entry).unwrap();
        let refusal = "it needs the feature `iceberg`, from a newer varved; upgrade this one";
        let stored_entry = encode_entry(&entry).unwrap();
        let checkpoint = encode_checkpoint(&state).unwrap();
        assert_eq!(decode_with_features::<Entry>(&stored_entry, &[]).unwrap_err().to_string(), refusal);
        assert_eq!(decode_with_features::<TableState>(&checkpoint, &[]).unwrap_err().to_string(), refusal);
        assert!(decode::<TableState>(&checkpoint).unwrap().iceberg.is_some());
    }

    #[test]
    fn version_3_is_read_if_all_its_features_are_known() {
        assert_eq!(read_entry(&stored(3, ENTRY_WITH_FEATURES), &["a", "b", "c"]).unwrap().number, 7);
        for checkpoint in [r#"{"entry":7,"features":[]}"#, r#"{"entry":7}"#] {
            assert_eq!(decode::<TableState>(stored(3, checkpoint).as_bytes()).unwrap().entry, 7);
        }
    }

    #[test]
    fn only_the_unknown_features_are_named() {
        let message = |known: &[&str]| read_entry(&stored(3, ENTRY_WITH_FEATURES), known).unwrap_err().to_string();
        assert_eq!(message(&["a"]), "it needs the feature `b`, from a newer varved; upgrade this one");
        assert_eq!(message(&[]), "it needs the features `a`, `b`, from a newer varved; upgrade this one");
    }

    #[test]
    fn an_unknown_feature_is_not_taken_for_damage() {
        let entry = r#"{"number":7,"writer":"w","changes":[{"table":"t","change":{"new":1}}],"features":["new"]}"#;
        let checkpoint = r#"{"entry":7,"slices":"of another shape","features":["new"]}"#;
        for error in [
            decode::<Entry>(stored(3, entry).as_bytes()).unwrap_err(),
            decode::<TableState>(stored(3, checkpoint).as_bytes()).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Input);
            assert!(error.to_string().contains("`new`"), "{error}");
        }
    }

    #[test]
    fn the_checksum_covers_the_features() {
        let changed = stored(3, ENTRY_WITH_FEATURES).replace(r#"["a","b"]"#, r#"["a"]"#);
        assert_eq!(read_entry(&changed, &["a"]).unwrap_err().kind(), ErrorKind::Damaged);
    }

    #[test]
    fn a_later_version_is_refused_whatever_its_features() {
        let error = read_entry(&stored(4, ENTRY_WITH_FEATURES), &["a", "b"]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_eq!(error.to_string(), "it has format version 4, from a newer varved; upgrade this one");
    }
}
