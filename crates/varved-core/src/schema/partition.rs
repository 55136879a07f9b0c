//! The entries of `partition_by`: `region`, `day(created_at)` or `bucket(16, id)`.

use std::fmt;
use std::str::FromStr;

use super::{Kind, stored_name};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transform {
    /// The column's own value, in a Hive-style folder.
    Plain,
    Hour,
    Day,
    Month,
    Year,
    Bucket(u32),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Field {
    pub column: String,
    pub transform: Transform,
}

impl Transform {
    /// One word, as in a folder's name: `day`, or `bucket16`.
    pub fn word(self) -> String {
        match self {
            Self::Bucket(buckets) => format!("bucket{buckets}"),
            other => format!("{other:?}").to_lowercase(),
        }
    }

    pub(crate) fn from_word(word: &str) -> Option<Self> {
        if let Some(digits) = word.strip_prefix("bucket") {
            return digits.parse().ok().filter(|&count| count > 0).map(Self::Bucket);
        }
        [Self::Hour, Self::Day, Self::Month, Self::Year].into_iter().find(|transform| transform.word() == word)
    }
}

impl Field {
    /// Refuses a column type that the transform cannot take.
    pub fn check(&self, kind: &Kind) -> Result<()> {
        let is_timestamp = matches!(kind, Kind::Timestamp | Kind::TimestampTz);
        let (fits, rule) = match self.transform {
            Transform::Plain => (
                matches!(kind, Kind::String | Kind::Int | Kind::Long | Kind::Boolean | Kind::Date),
                "Spark reads back only strings, integers, booleans and dates from a path, so use a transform such as day()",
            ),
            Transform::Hour => (is_timestamp, "hour() takes a timestamp"),
            Transform::Bucket(_) => (
                !kind.is_nested() && !matches!(kind, Kind::Float | Kind::Double),
                "bucket() takes an exact, plain value",
            ),
            _ => (is_timestamp || *kind == Kind::Date, "this transform takes a date or a timestamp"),
        };
        if fits {
            Ok(())
        } else {
            Err(Error::input(format!("`partition_by` names `{}`, a {kind}; {rule}", self.column)))
        }
    }
}

impl FromStr for Field {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, rest)) = text.trim().split_once('(') else {
            return Ok(Self { column: stored_name(text), transform: Transform::Plain });
        };
        let arguments = rest.strip_suffix(')').unwrap_or_default();
        let (count, column) = arguments.split_once(',').unwrap_or(("", arguments));
        let transform = Transform::from_word(&(name.trim().to_lowercase() + count.trim()));
        let names_one_column = !column.trim().is_empty() && !column.contains(',');
        match transform {
            Some(transform) if names_one_column => Ok(Self { column: stored_name(column.trim()), transform }),
            _ => Err(Error::config(format!(
                "`partition_by` has `{text}`; give a column, or hour(c), day(c), month(c), year(c) or bucket(n, c)"
            ))),
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transform {
            Transform::Plain => f.write_str(&self.column),
            Transform::Bucket(buckets) => write!(f, "bucket({buckets}, {})", self.column),
            other => write!(f, "{}({})", other.word(), self.column),
        }
    }
}

/// Splits a list at the commas that lie outside brackets.
pub fn split_list(text: &str) -> Vec<String> {
    let mut depth = 0;
    let parts = text.split(|letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    });
    parts.map(|part| part.trim().to_string()).filter(|part| !part.is_empty()).collect()
}
