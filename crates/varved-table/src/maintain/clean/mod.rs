//! Cleaning: giving up old history, so that a table of constant size takes constant room.
//!
//! 1. The floor is raised, by a ledger entry. From then on earlier reads fail as expired, instead of missing files.
//! 2. `sweep` deletes the files that nothing from the floor on needs.
//! 3. A while later, `archive` takes the instants below that floor off the timeline, and prunes the ledger.
//!
//! Steps 2 and 3 work from what they find, so the next clean finishes whatever a crash has left.

mod archive;
mod sweep;

use std::time::Duration;

use futures::TryStreamExt;
use serde::Serialize;
use varved_core::{Error, Instant, Result};

use crate::ledger::{self, Change, HistoryStart};
use crate::maintain::prune_ledger;
use crate::recovery::{self, RollBack};
use crate::table::Table;
use crate::table::state::TableState;
pub(super) use sweep::sweep;

/// Far longer than a put can take. Stock readers take a file that lands after its instant was archived as committed.
const ARCHIVE_AFTER: Duration = Duration::from_secs(15 * 60);
/// Entries that change no file, such as a consumer's, are worth a clean when there are this many.
const IDLE_ENTRIES: u64 = 100;

/// How [`Table::clean`](varved::Table::clean) works. By default it keeps to the table's `retain`.
#[derive(Debug, Clone, Default)]
pub struct CleanOptions {
    retain: Option<Duration>,
    archive_after: Option<Duration>,
    pub(super) dry_run: bool,
}

impl CleanOptions {
    /// Keeps this much history. A read that has run for longer may fail.
    pub fn retain(self, retain: Duration) -> Self {
        Self { retain: Some(retain), ..self }
    }

    /// Archives cleaned instants after this long, not 15 minutes. Less is safe only if no writer can have stalled.
    pub fn archive_after(self, wait: Duration) -> Self {
        Self { archive_after: Some(wait), ..self }
    }

    /// Only reports the files that would be deleted.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    pub(super) fn retain_ms(&self, state: &TableState) -> i64 {
        self.retain.map_or(state.settings.retain_ms(), |span| span.as_millis().try_into().unwrap_or(i64::MAX))
    }
}

/// What a clean did.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Cleaned {
    /// The earliest instant for time travel and pulls.
    pub earliest: Instant,
    /// The files that it deleted, from the table's folder.
    pub deleted: Vec<String>,
    /// How many instants it archived.
    pub archived: usize,
}

pub async fn clean(table: &Table, options: &CleanOptions) -> Result<Cleaned> {
    if !options.dry_run {
        recovery::recover(table, RollBack::Overtaken).await?;
        prune_ledger::checkpoint_if_idle(table).await?;
    }
    let (head, now_ms) = (table.refresh().await?, table.env().clock.now_ms());
    let before =
        |span: Duration| Instant::from_unix_ms(now_ms.saturating_sub(span.as_millis().min(i64::MAX as u128) as i64));
    let retain = Duration::from_millis(options.retain_ms(&head) as u64);
    // The ledger's time can run ahead of the clock.
    let cutoff = if retain.is_zero() { head.latest } else { before(retain) };
    let consumer = head.slowest_consumer(now_ms);
    let is_too_far = |next: &TableState| {
        next.latest > cutoff
            || consumer.is_some_and(|position| next.last_commit > position)
            || head.has_lease_below(next, now_ms)
    };
    let (floor, has_risen) = next_floor(table, &head, is_too_far).await?;
    let mut cleaned = Cleaned { earliest: head.earliest().max(floor.last_commit), ..Cleaned::default() };
    if options.dry_run {
        return Ok(Cleaned { deleted: sweep::find(table, &head, &floor).await?.deleted, ..cleaned });
    }
    // Entries hold the bounds of columns, so those from before a drop go with the files, and not at the next archive.
    let prunes_at_once = has_risen && passes_a_drop(table, &head, &floor).await?;
    if has_risen {
        raise(table, &head, &floor, if prunes_at_once { floor.entry - 1 } else { 0 }).await?;
    }
    let head = table.state();
    cleaned.deleted = sweep(table, &head).await?;
    let wait = options.archive_after.unwrap_or(ARCHIVE_AFTER);
    cleaned.archived = archive::archive(table, &head, if wait.is_zero() { head.latest } else { before(wait) }).await?;
    if prunes_at_once {
        prune_ledger::blank_pruned_changes(table).await?;
    }
    Ok(cleaned)
}

/// Whether `alter` dropped a column between the table's floor and this later one.
async fn passes_a_drop(table: &Table, head: &TableState, floor: &TableState) -> Result<bool> {
    let renamed = &floor.settings.renamed;
    if renamed.values().all(Option::is_some) {
        return Ok(false);
    }
    let before = table.state_at_history_start(head).await?;
    Ok(renamed.iter().any(|(name, now)| now.is_none() && before.settings.column_for(name).is_some()))
}

/// The table at the last entry that is not too far, and whether that is above the floor.
pub(super) async fn next_floor(
    table: &Table,
    head: &TableState,
    is_too_far: impl Fn(&TableState) -> bool,
) -> Result<(TableState, bool)> {
    let old = table.state_at_history_start(head).await?;
    let (mut state, mut changes_files) = (old.clone(), false);
    let mut entries = std::pin::pin!(table.entries(old.entry + 1..=head.entry));
    while let Some(entry) = entries.try_next().await? {
        let mut next = state.clone();
        next.apply(&entry)?;
        if is_too_far(&next) {
            break;
        }
        changes_files |=
            next.changes_in(&entry).iter().any(|change| matches!(change, Change::Commit(_) | Change::Compacted { .. }));
        state = next;
    }
    let has_risen = state.last_commit > Instant::EARLIEST && (changes_files || state.entry >= old.entry + IDLE_ENTRIES);
    Ok(if has_risen { (state, true) } else { (old, false) })
}

/// Decides that history begins at this state, and that the entries up to `pruned` may go at once.
pub(super) async fn raise(table: &Table, head: &TableState, at: &TableState, pruned: u64) -> Result<()> {
    table.ledger().write_checkpoint(at.entry, ledger::encode(at)?).await?;
    let instant = table.claim_instant(head).await?;
    let logs = at.files().filter(|file| !file.is_base() && !at.side.all().any(|side| side.path() == file.path()));
    let floor = HistoryStart {
        entry: at.entry,
        commit: at.last_commit,
        active_from: at.plans.keys().copied().fold(at.last_commit, Instant::min),
        oldest_log: logs.map(|log| log.instant).fold(at.last_commit, Instant::min),
        set_at: instant,
    };
    let propose = |state: &TableState| {
        let (now_ms, is_overtaken) = (table.env().clock.now_ms(), state.retention.start != head.retention.start);
        let is_newly_leased = state.has_lease_below(at, now_ms) && !head.has_lease_below(at, now_ms);
        if is_overtaken
            || is_newly_leased
            || state.slowest_consumer(now_ms).is_some_and(|position| position < floor.commit)
        {
            return Err(Error::conflict("another clean, or a reader, came first; try again"));
        }
        let set_at = state.latest.max(instant).next(now_ms);
        Ok(Some(Change::Clean { instant, start: HistoryStart { set_at, ..floor }, pruned }))
    };
    table.append(propose).await.map(drop)
}
