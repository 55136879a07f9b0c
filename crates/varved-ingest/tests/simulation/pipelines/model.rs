//! The rows that a table must hold after some changes, by the rules of docs/reference/debezium.md.
//!
//! The model takes each change once and in the source's order. It knows nothing of partitions, repeats or commits,
//! since none of those may change the result.

use std::collections::BTreeMap;

use super::history::{Change, DUMMY, Row, Rows};
use super::scenario::Kind;

pub fn rows<'a>(kind: Kind, changes: impl Iterator<Item = &'a Change>) -> Rows {
    match kind {
        Kind::Plain | Kind::Truncated | Kind::Group => latest(changes),
        Kind::Ordered => greatest(changes),
        Kind::Rollup => sums(changes),
    }
}

/// The table equals its source.
fn latest<'a>(changes: impl Iterator<Item = &'a Change>) -> Rows {
    let mut rows = Rows::new();
    for change in changes {
        change.apply_to(&mut rows);
    }
    rows
}

/// The greatest `n` wins, even if it is a delete's, and a tie goes to the later change. A delete without an `n`
/// always wins, and a create begins a new row.
fn greatest<'a>(changes: impl Iterator<Item = &'a Change>) -> Rows {
    let mut rows = Rows::new();
    let mut greatest_by_id = BTreeMap::new();
    for change in changes {
        match change {
            Change::Delete { n: DUMMY, .. } => {}
            Change::Insert { id, row } => _ = greatest_by_id.insert(id, row.n),
            Change::Update { id, row: Row { n, .. } } | Change::Delete { id, n } => {
                if *n < greatest_by_id[id] {
                    continue;
                }
                greatest_by_id.insert(id, *n);
            }
            _ => {}
        }
        change.apply_to(&mut rows);
    }
    rows
}

/// `n` is the sum since the key's last delete or truncate, and the other columns are the latest.
fn sums<'a>(changes: impl Iterator<Item = &'a Change>) -> Rows {
    let mut rows = Rows::new();
    for change in changes {
        if let Change::Update { id, row } = change {
            let sum = rows[id].n + row.n;
            rows.insert(*id, Row { n: sum, ..row.clone() });
        } else {
            change.apply_to(&mut rows);
        }
    }
    rows
}
