//! Writing rows that were read from the source database, beside a stream that goes on.
//!
//! A repair must not overwrite a newer change:
//!
//! 1. The audit notes the table's state, and then reads row 7 from the source.
//! 2. The source updates row 7, and the stream commits that.
//! 3. The repair comes, with the older row 7.
//!
//! So a repair leaves out every key that a commit has touched since that state. A change that is still on its way needs
//! no care: it wins when it comes, and the last change to come is the source's row.
//!
//! Only a record that the connector sends *again* must lose, since it may be from before a change that has no event. So
//! a repaired row gets the position just after the furthest that the table had seen in step 1.

use std::sync::Arc;

use foldhash::HashSet;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::position::Position;
use varved_core::schema::meta;
use varved_core::{Error, Result};

use super::input::CommitInput;
use super::mode::WriteMode;
use super::{Committed, Writer};
use crate::ledger::{CommitKind, Reason, Seen, SourceState};
use crate::read;
use crate::rows::{KeySet, Reader};
use crate::table::Table;
use crate::table::state::TableState;

impl Writer {
    /// Commits rows and deletes, no two of one key, that were read from the source after the table was in the state
    /// `before`. It leaves out the keys that the table has changed since.
    pub async fn repair(&mut self, before: &TableState, rows: &[ChangeBatch]) -> Result<()> {
        loop {
            let state = self.acquire().await?;
            if self.doubtful_load.take().is_some_and(|attempt| attempt.has_committed()) {
                return Ok(());
            }
            let changed = changed_keys(&self.table, before, &state, rows).await?;
            let mut parts = rows.iter().map(|part| without(part, &changed)).collect::<Result<Vec<_>>>()?;
            parts.retain(|part| !part.is_empty());
            if parts.is_empty() {
                return Ok(());
            }
            let input = CommitInput::whole(&state, &parts)?;
            if !self.commit_schema_first(&state, &input).await? {
                let result = self.commit_rows(&state, input, WriteMode::Settled, &mut Committed::default()).await;
                self.doubtful_load = self.unfinished.clone();
                return result.map(drop);
            }
        }
    }

    /// Ends a suspicion that the source has lost rows without an event, once an audit has looked into it.
    pub async fn clear_suspicion(&mut self, inserted_over_ms: i64) -> Result<()> {
        let state = self.acquire().await?;
        if state.source.seen().inserted_over_ms != Some(inserted_over_ms) {
            return Ok(());
        }
        let seen = Seen { inserted_over_ms: None, ..Seen::clone(&state.source.seen()) };
        self.commit_source_state(&state, SourceState { seen: Some(Arc::new(seen)), ..state.source.clone() }).await
    }
}

/// The position for rows that are read from the source after a table has this state. It is after every change that the
/// table has seen, and not after any that the source made later.
pub fn position_after(state: &TableState) -> Option<String> {
    let seen = state.source.seen();
    let chronology = seen.chronology();
    let marks = seen.furthest.iter().filter(|(partition, _)| **partition >= 0).map(|(_, mark)| mark.as_str());
    let furthest = Position::parse(marks.reduce(|a, b| if chronology.precedes(Some(a), Some(b)) { b } else { a })?);
    if furthest.is_lsn() {
        // PostgreSQL's transactions commit in the order of their times, and not of their places.
        return Some(format!("@{}", seen.latest_ms?.saturating_add(1)));
    }
    furthest.binlog_file()?;
    let (event, row) = furthest.place.rsplit_once(':')?;
    Some(format!("{event}:{}@{}", row.parse::<u64>().ok()?.saturating_add(1), furthest.time_ms?))
}

/// The record keys of those of these rows that a commit after `before` has written or deleted.
async fn changed_keys(
    table: &Table,
    before: &TableState,
    head: &TableState,
    rows: &[ChangeBatch],
) -> Result<HashSet<String>> {
    let mut changed = HashSet::default();
    if !head.schema.is_defined() || head.last_commit == before.last_commit {
        return Ok(changed);
    }
    let mut keys = Vec::from_iter(rows.iter().flat_map(|part| {
        (0..part.len()).filter_map(move |row| Some((part.sort_keys.value(row), part.key_hash(row)?)))
    }));
    keys.sort_unstable();
    let keys = Arc::new(KeySet::from_sorted(keys.into_iter()));
    let reader = Reader::new(table, &head.schema)?.only_key();
    changed.extend(deleted_since(&reader, before, head, &keys).await?);
    let since = before.last_commit.to_string();
    for slice in head.slices.values() {
        let newer = slice.files().filter(|file| file.instant > before.last_commit).cloned().collect();
        for found in reader.find_in(newer, &keys).await? {
            let rows = found.text(meta::COMMIT_TIME).iter().zip(found.text(meta::RECORD_KEY));
            changed.extend(rows.filter(|(time, _)| *time > Some(&since)).flat_map(|(_, key)| key).map(String::from));
        }
    }
    Ok(changed)
}

/// Those of these keys that a commit after `before` has deleted. It is a conflict if the history cannot tell.
pub async fn deleted_since(
    reader: &Reader,
    before: &TableState,
    head: &TableState,
    keys: &Arc<KeySet>,
) -> Result<HashSet<String>> {
    let commits = read::commits_after(&reader.table, head, before.last_commit).await?;
    let is_truncate = |kind: &CommitKind| matches!(kind, CommitKind::Replace { reason: Reason::Truncate, .. });
    // A truncate lists only the keys that the table had, and not those that it was missing.
    let is_emptied = commits.iter().any(|commit| is_truncate(&commit.kind) || !commit.erasures.is_empty());
    let has_other_keys = before.schema.is_defined() && !head.schema.has_keys_of(&before.schema);
    let is_reloaded = head.schema.lineage.reloads != before.schema.lineage.reloads;
    if is_emptied || has_other_keys || is_reloaded || head.earliest() > before.last_commit.max(before.earliest()) {
        return Err(Error::conflict("a truncate, a resync, an erasure or a clean overtook the audit; try again"));
    }
    let files = commits.iter().flat_map(|commit| commit.deletes.clone()).collect();
    let deleted = reader.find_in(files, keys).await?;
    Ok(deleted.iter().flat_map(|rows| rows.text(meta::RECORD_KEY)).flatten().map(String::from).collect())
}

fn without(part: &ChangeBatch, record_keys: &HashSet<String>) -> Result<ChangeBatch> {
    let mut part = part.clone();
    for (event, key) in part.events.iter_mut().zip(&part.record_keys) {
        if key.is_none_or(|key| record_keys.contains(key)) {
            event.op = Op::Skip;
        }
    }
    part.filter(|event| event.op != Op::Skip)
}
