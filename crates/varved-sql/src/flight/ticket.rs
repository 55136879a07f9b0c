//! What a descriptor asks for, and what a ticket says.
//!
//! A ticket names a table and a place in its ledger, never a file. So a forged one can read only what a descriptor
//! could ask for, and any server of the warehouse can answer it, also after a restart.

use serde::{Deserialize, Serialize};
use varved_core::{Error, Instant, Result};
use varved_table::read::{Selection, View};

use super::sql::Query;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Ticket {
    Rows { table: String, selection: Selection, at: Option<Pin>, part: Option<usize> },
    Hot { table: String },
    Subscribe { table: String, since: Instant },
    Sql(Query),
}

/// A table by its id, as of a ledger entry.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pin {
    pub id: String,
    pub entry: u64,
}

impl Ticket {
    pub fn encode(&self) -> Result<arrow_flight::Ticket> {
        serde_json::to_vec(self).map(arrow_flight::Ticket::new).map_err(Error::internal)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|_| Self::unknown())
    }

    pub fn unknown() -> Error {
        Error::input("this server gave out no such ticket; take one from GetFlightInfo")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathRequest {
    /// One endpoint for each file slice.
    Slices(Selection),
    /// One location for the whole table.
    Hudi(Selection),
    /// The table with the records that are not committed yet.
    Hot,
    /// The changes after an instant as they are committed, or those from now on.
    Subscribe(Option<Instant>),
}

/// The table's name, and what the path asks of it.
pub fn parse_path(path: &[String]) -> Result<(&str, PathRequest)> {
    let words: Vec<&str> = path.iter().map(String::as_str).collect();
    let as_of =
        |until: &str| Ok::<_, Error>(Selection { until: Some(Instant::or_earliest(until)?), ..Selection::default() });
    let request = match words[..] {
        [_] => PathRequest::Slices(Selection::default()),
        [_, "read-optimized"] => PathRequest::Slices(Selection { view: View::ReadOptimized, ..Selection::default() }),
        [_, "as-of", until] => PathRequest::Slices(as_of(until)?),
        [_, "changes", since] => PathRequest::Slices(Selection::pull(Instant::or_earliest(since)?, None)),
        [_, "changes", since, until] => {
            PathRequest::Slices(Selection::pull(Instant::or_earliest(since)?, as_of(until)?.until))
        }
        [_, "hudi"] => PathRequest::Hudi(Selection::default()),
        [_, "hudi", until] => PathRequest::Hudi(as_of(until)?),
        [_, "hot"] => PathRequest::Hot,
        [_, "subscribe"] => PathRequest::Subscribe(None),
        [_, "subscribe", since] => PathRequest::Subscribe(Some(Instant::or_earliest(since)?)),
        _ => {
            return Err(Error::input(
                "a path is a table's name, alone or followed by `changes` and an instant, `as-of` and an instant, \
                 `read-optimized`, `hot`, `hudi` or `subscribe`",
            ));
        }
    };
    Ok((words[0], request))
}
