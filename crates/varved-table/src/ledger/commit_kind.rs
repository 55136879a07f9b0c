//! What a commit does to a table. The ledger stores that as a few loose fields, and only this module knows them.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Commit;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredKind", into = "StoredKind")]
pub enum CommitKind {
    /// Names the table's key for the first time. The commit has no files, and brings `hoodie.properties`.
    Define,
    /// Adds logs to file groups, or starts new groups.
    #[default]
    Write,
    /// Hudi's `replacecommit`, which ends file groups.
    Replace {
        reason: Reason,
        /// The ids of the groups that end, each with its partition.
        groups: BTreeMap<String, String>,
    },
}

/// Why file groups are replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// The source truncated its table.
    Truncate,
    /// The table goes to Spark's writer, and no ledger entry follows.
    HandBack,
    /// A change of columns or of layout, a restore, an erasure, or any other rewrite.
    Rewrite,
}

impl CommitKind {
    pub fn is_replace(&self) -> bool {
        matches!(self, Self::Replace { .. })
    }

    pub fn hands_back(&self) -> bool {
        matches!(self, Self::Replace { reason: Reason::HandBack, .. })
    }

    /// The file groups that end, each with its partition.
    pub fn replaced(&self) -> &BTreeMap<String, String> {
        static NONE: BTreeMap<String, String> = BTreeMap::new();
        match self {
            Self::Replace { groups, .. } => groups,
            Self::Define | Self::Write => &NONE,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredKind {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    defines_table: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    hands_back: bool,
}

impl From<CommitKind> for StoredKind {
    fn from(kind: CommitKind) -> Self {
        match kind {
            CommitKind::Define => Self { defines_table: true, ..Self::default() },
            CommitKind::Write => Self::default(),
            CommitKind::Replace { reason, groups } => {
                Self { defines_table: false, replaced: Some(groups), hands_back: reason == Reason::HandBack }
            }
        }
    }
}

impl From<StoredKind> for CommitKind {
    fn from(stored: StoredKind) -> Self {
        match stored.replaced {
            Some(groups) if stored.hands_back => Self::Replace { reason: Reason::HandBack, groups },
            Some(groups) => Self::Replace { reason: Reason::Rewrite, groups },
            None if stored.defines_table => Self::Define,
            None => Self::Write,
        }
    }
}

// With `remote = "Self"`, serde derives functions on `Commit` in place of these traits, which may then add to them.
impl Serialize for Commit {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, to)
    }
}

impl<'a> Deserialize<'a> for Commit {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        let mut commit = Self::deserialize(from)?;
        // No field marks a truncate, but it is the only replacement that covers a record of the topic.
        let covers_record = commit.offsets.iter().any(|range| range.from < range.to);
        if covers_record && let CommitKind::Replace { reason, .. } = &mut commit.kind {
            *reason = Reason::Truncate;
        }
        Ok(commit)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_is_stored_as_every_release_has_stored_it() {
        let replace = |reason| CommitKind::Replace { reason, groups: [("g".into(), "p".into())].into() };
        let offsets = |to: i64| json!([{"topic": "t", "partition": 0, "from": 4, "to": to}]);
        for (stored, kind) in [
            (json!({"offsets": offsets(5)}), CommitKind::Write),
            (json!({"defines_table": true}), CommitKind::Define),
            (json!({"replaced": {"g": "p"}, "offsets": offsets(5)}), replace(Reason::Truncate)),
            (json!({"replaced": {"g": "p"}, "offsets": offsets(4)}), replace(Reason::Rewrite)),
            (json!({"replaced": {"g": "p"}, "hands_back": true}), replace(Reason::HandBack)),
        ] {
            let commit: Commit = serde_json::from_value(stored.clone()).unwrap();
            assert_eq!(commit.kind, kind);
            let written = serde_json::to_value(&commit).unwrap();
            for field in ["defines_table", "replaced", "hands_back"] {
                assert_eq!(written.get(field), stored.get(field), "{field} of {stored}");
            }
        }
    }
}
