//! The one list of the places in a table that can hold a value, and how each is rid of one.
//!
//! Whatever stores values anywhere else must be added here. Derived tables are tables of their own, and go through the
//! same list.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant as Moment;
use varved_core::schema::Schema;
use varved_core::{Instant, Result};

use super::names;
use super::subject::{Age, Search, Subject};
use crate::hudi::paths;
use crate::ledger::{DataFile, Owners, SideFiles, SourceState};
use crate::maintain::{clean, prune_ledger, redirect, savepoint};
use crate::recovery::{self, RollBack};
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::{Slice, TableState};
use crate::write::Replacement;
use crate::{layout, read};

const READAHEAD_BYTES: usize = 1 << 20;

/// What the table has now. One commit rewrites them all, in this order.
#[derive(Clone, Copy)]
enum Live {
    /// Base files and logs, with their filters and the bounds that the ledger keeps of them.
    Slices,
    /// The bounds of the key ranges that open file groups own.
    KeyRanges,
    /// The names of partition folders.
    Folders,
    /// Remembered deletes, kept rows and dead letters.
    SideFiles,
    /// The hash of each Kafka partition's last deleted key.
    SourceState,
}

const LIVE: [Live; 5] = [Live::Slices, Live::KeyRanges, Live::Folders, Live::SideFiles, Live::SourceState];

/// What the table keeps of its past. They are cleared after that commit, in this order.
#[derive(Clone, Copy)]
enum Past {
    Savepoints,
    /// The files of commits that never completed.
    UnfinishedCommits,
    /// Every file that only time travel and pulls need.
    OldFiles,
    /// Old entries and checkpoints, which name keys, bounds and folders.
    Ledger,
    /// Hudi's instants and their archive, which name folders.
    Timeline,
    /// The folders that a redirect has left.
    FormerPlaces,
    /// On a disk: what a crash has left of a put, and empty folders.
    Leftovers,
}

const PAST: [Past; 7] = [
    Past::Savepoints,
    Past::UnfinishedCommits,
    Past::OldFiles,
    Past::Ledger,
    Past::Timeline,
    Past::FormerPlaces,
    Past::Leftovers,
];

/// Takes a subject out of one state of a table: its newest, or a savepoint's.
pub struct Eraser<'a> {
    table: &'a Table,
    state: &'a TableState,
    subject: &'a Subject<'a>,
    search: Search<'a>,
    pub schema_after: Arc<Schema>,
}

impl<'a> Eraser<'a> {
    pub fn new(table: &'a Table, state: &'a TableState, subject: &'a Subject<'a>) -> Result<Self> {
        let search = Search::new(table, &state.schema, subject)?;
        Ok(Self { table, state, subject, search, schema_after: subject.schema_after(&state.schema) })
    }

    pub async fn is_in(&self, files: &[Arc<DataFile>]) -> Result<bool> {
        self.search.is_in(files).await
    }

    pub async fn rewrite_live(&self, into: &mut Replacement) -> Result<()> {
        for place in LIVE {
            match place {
                Live::Slices => self.slices(into).await?,
                Live::KeyRanges => self.key_ranges(into),
                Live::Folders => self.folders(into).await?,
                Live::SideFiles => into.commit.side_files = Some(self.side_files(into).await?),
                Live::SourceState => into.commit.source = self.source_state(),
            }
        }
        Ok(())
    }

    /// A slice without rows holds no value itself, but keeps its folder's name.
    async fn must_rewrite(&self, slice: &Slice) -> Result<bool> {
        let is_only_a_name = !slice.partition.is_empty() && slice.files().all(|file| file.rows == 0);
        Ok(is_only_a_name || self.is_in(&slice.files().cloned().collect::<Vec<_>>()).await?)
    }

    async fn slices(&self, into: &mut Replacement) -> Result<()> {
        // While the history goes on, the subject is in no slice.
        if !into.commit.ends_history {
            return Ok(());
        }
        for slice in self.state.slices.values() {
            if self.must_rewrite(slice).await? {
                let rows = self.subject.taken_from(into.reader.live(slice), Age::Live);
                into.succeed(std::slice::from_ref(slice), rows).await?;
            }
        }
        Ok(())
    }

    fn key_ranges(&self, into: &mut Replacement) {
        for partition in self.state.owners.keys() {
            let before = into.owners_of(partition);
            let mut after = before.clone();
            match self.subject {
                Subject::DeadRows => after = self.starting_at_live_keys(&before, into),
                _ => after.retain(|start, _| !self.search.is_bound(start)),
            }
            if after != before {
                into.commit.owners.insert(partition.clone(), after);
            }
        }
    }

    /// Lets each open group's range begin at the group's own least key.
    fn starting_at_live_keys(&self, owners: &Owners, into: &Replacement) -> Owners {
        let least_key = |group: &String| {
            let rewritten = into.commit.files.iter().find(|written| written.group == *group);
            let base = rewritten.map(|written| &written.file).or_else(|| Some(&self.state.slices.get(group)?.base))?;
            base.range.as_ref().map(|(least, _)| (least.clone(), Some(group.clone())))
        };
        owners.values().flatten().filter_map(least_key).collect()
    }

    /// Gives up the partitions that have no slice left.
    async fn folders(&self, into: &mut Replacement) -> Result<()> {
        if !into.commit.ends_history {
            return Ok(());
        }
        let is_replaced = |slice: &Slice| into.commit.kind.replaced().contains_key(&slice.group);
        let staying = self.state.slices.values().filter(|slice| !is_replaced(slice)).map(|slice| &slice.partition);
        let used: BTreeSet<&String> = staying.chain(into.commit.files.iter().map(|file| &file.partition)).collect();
        let mut unused = names::folders(self.table, self.state).await?;
        unused.retain(|partition| !used.contains(partition));
        into.commit.owners.extend(unused.iter().map(|partition| (partition.clone(), Owners::new())));
        into.commit.void_partitions = unused.into_iter().collect();
        Ok(())
    }

    pub async fn side_files(&self, into: &mut Replacement) -> Result<SideFiles> {
        let SideFiles { remembered_deletes, kept_rows, dead_letters } = &self.state.side;
        let mut letters_after = Vec::new();
        for file in dead_letters {
            letters_after.extend(match self.search.letters_after(file).await? {
                Some(letters) => into.dead_letters(&letters).await?,
                None => Some(file.clone()),
            });
        }
        Ok(SideFiles {
            remembered_deletes: self.side_logs(remembered_deletes, layout::deletes, into).await?,
            kept_rows: self.side_logs(kept_rows, layout::kept_rows, into).await?,
            dead_letters: letters_after,
        })
    }

    async fn side_logs(
        &self,
        files: &[Arc<DataFile>],
        path: fn(Instant, usize) -> String,
        into: &mut Replacement,
    ) -> Result<Vec<Arc<DataFile>>> {
        let mut after = Vec::new();
        for file in files {
            if !self.is_in(std::slice::from_ref(file)).await? {
                after.push(file.clone());
            } else if !matches!(self.subject, Subject::DeadRows) {
                let rows = into.reader.log(file, READAHEAD_BYTES).await?.rows;
                after.extend(into.own_log(path, self.subject.taken_from(rows, Age::Ended)).await?);
            }
        }
        Ok(after)
    }

    fn source_state(&self) -> SourceState {
        let mut source_state = self.state.source.clone();
        source_state.last_deletes.retain(|_, hash| !self.search.is_hash_of_key(*hash));
        source_state
    }
}

/// Rewrites a savepoint, if it holds the subject.
async fn rewrite_savepoint(table: &Table, head: &TableState, name: &str, subject: &Subject<'_>) -> Result<()> {
    let savepoint = &head.retention.savepoints[name];
    let saved = Arc::new(read::saved_state(table, savepoint).await?);
    let eraser = Eraser::new(table, &saved, subject)?;
    let mut doomed = Vec::new();
    for slice in saved.slices.values() {
        doomed.extend(eraser.must_rewrite(slice).await?.then_some(slice));
    }
    let mut after =
        TableState { source: eraser.source_state(), schema: eraser.schema_after.clone(), ..TableState::clone(&saved) };
    let side_files: Vec<Arc<DataFile>> = saved.side.all().cloned().collect();
    if doomed.is_empty() && after.source == saved.source && !eraser.is_in(&side_files).await? {
        return Ok(());
    }
    let reader = Reader::new(table, &after.schema)?;
    let mut files = Replacement::aside(reader.clone(), Arc::new(after.clone()), table.claim_instant(head).await?);
    after.side = eraser.side_files(&mut files).await?;
    for slice in doomed {
        let path = layout::held(&paths::base_file(&slice.partition, &slice.group, files.instant()));
        let base = files.base_file(path, &mut subject.taken_from(reader.live(slice), Age::Saved), u64::MAX).await?;
        after.slices.remove(&slice.group);
        if let Some(base) = base {
            after.slices.insert(slice.group.clone(), Arc::new(Slice { base, logs: Vec::new(), ..Slice::clone(slice) }));
        }
    }
    savepoint::store(table, head, name, &after, (files.instant(), savepoint.created)).await
}

/// Step 2 of an erasure that began at `began`. Savepoints are left alone if no subject is given.
pub async fn clear_past(table: &Table, subject: Option<&Subject<'_>>, began: Moment) -> Result<()> {
    for place in PAST {
        match place {
            Past::Savepoints => {
                for name in table.refresh().await?.retention.savepoints.keys() {
                    let head = table.refresh().await?;
                    if let Some(subject) = subject.filter(|_| head.retention.savepoints.contains_key(name)) {
                        rewrite_savepoint(table, &head, name, subject).await?;
                    }
                }
            }
            Past::UnfinishedCommits => recovery::recover(table, RollBack::All).await?,
            Past::OldFiles => {
                raise_history_start(table).await?;
                clean::sweep(table, &table.state()).await?;
            }
            Past::Ledger => {
                prune_ledger::up_to(table, table.state().retention.pruned).await?;
                prune_ledger::blank_pruned_changes(table).await?;
            }
            Past::Timeline => names::mask_in_timeline(table).await?,
            Past::FormerPlaces => redirect::empty_former_places(table).await?,
            Past::Leftovers => {
                recovery::sweep_staging_files(table, began.elapsed()).await?;
                names::delete_empty_folders(table).await?;
            }
        }
    }
    Ok(())
}

/// Lets the history begin where the last erasure ended it, and gives up the ledger's entries before that at once.
async fn raise_history_start(table: &Table) -> Result<()> {
    let head = table.refresh().await?;
    if head.erased_before > head.retention.start.commit {
        let (floor, _) = clean::next_floor(table, &head, |next| next.last_commit > head.erased_before).await?;
        clean::raise(table, &head, &floor, head.revision.min(floor.entry) - 1).await?;
    } else if head.retention.start.entry > head.retention.pruned + 1 {
        clean::raise(table, &head, &table.state_at_history_start(&head).await?, head.retention.start.entry - 1).await?;
    }
    Ok(())
}
