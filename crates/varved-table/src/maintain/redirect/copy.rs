//! Copying a table's committed files, and no others. Those that the ledger has checksums of are checked on the way.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Instant, Result};

use super::{RedirectOptions, RedirectProgress};
use crate::hudi::timeline::{Action, TimelineFile};
use crate::hudi::{paths, properties};
use crate::ledger::{Change, DataFile, LedgerLocation};
use crate::storage::{FileReader, Storage, StoredFile};
use crate::table::Table;
use crate::table::state::TableState;
use crate::{layout, read};

const PARALLEL_FILES: usize = 8;

pub struct Copier<'a> {
    table: &'a Table,
    to: &'a Storage,
    /// A folder that the table has left may have a failed writer's files, under names that were used again since.
    distrusts: bool,
    options: &'a RedirectOptions,
    /// Files that never change.
    done: BTreeSet<String>,
}

/// What the history of one state is made of.
#[derive(Default)]
struct Needed {
    checked: BTreeMap<String, StoredFile>,
    filters: BTreeSet<String>,
    /// Those above the floor.
    instants: BTreeSet<Instant>,
}

impl Needed {
    async fn by(table: &Table, state: &TableState) -> Result<Self> {
        let (mut needed, floor) = (Self::default(), table.state_at_history_start(state).await?);
        floor.files().for_each(|file| needed.add(file));
        let mut entries = std::pin::pin!(table.entries(floor.entry + 1..=state.entry));
        while let Some(entry) = entries.try_next().await? {
            for change in state.changes_in(&entry) {
                match change {
                    Change::Commit(commit) => {
                        needed.instants.insert(commit.instant);
                        commit.data_files().for_each(|file| needed.add(file));
                    }
                    Change::Compacted { instant, bases, .. } => {
                        needed.instants.insert(*instant);
                        bases.iter().for_each(|base| needed.add(&base.file));
                    }
                    Change::Clean { instant, .. } => _ = needed.instants.insert(*instant),
                    _ => {}
                }
            }
        }
        for savepoint in state.retention.savepoints.values() {
            let saved = read::saved_state(table, savepoint).await;
            if table.refresh().await?.retention.savepoints != state.retention.savepoints {
                return Err(table.outrun());
            }
            saved?.files().for_each(|file| needed.add(file));
        }
        let others = state
            .retention
            .savepoints
            .values()
            .map(|saved| &saved.file)
            .chain(state.retention.archive.iter().map(|archive| &archive.file));
        needed.checked.extend(others.map(|file| (file.path.clone(), file.clone())));
        Ok(needed)
    }

    fn add(&mut self, file: &DataFile) {
        self.checked.insert(layout::original(file.path()).into(), file.stored.clone());
        self.filters.extend([layout::own_filter(file), layout::commit_filters(file.instant)]);
    }

    fn choose(&self, mut listed: Vec<String>, state: &TableState) -> BTreeSet<String> {
        layout::respell(&mut listed, self.checked.keys().map(String::as_str));
        let timeline = || listed.iter().filter_map(|path| TimelineFile::parse(path));
        let is_decided =
            |instant: &Instant| self.instants.contains(instant) || *instant <= state.retention.start.set_at;
        let completed: BTreeSet<Instant> =
            timeline().filter(|file| file.completed.is_some()).map(|file| file.instant).filter(is_decided).collect();
        let is_wanted = |path: &&String| match (layout::instant_of(path), TimelineFile::parse(path)) {
            _ if self.checked.contains_key(layout::original(path)) || self.filters.contains(*path) => true,
            (_, Some(file)) if state.plans.contains_key(&file.instant) => {
                **path == Action::Compaction.requested(file.instant)
            }
            (_, Some(file)) => completed.contains(&file.instant),
            (Some(_), None) => false,
            // Stock readers must not see the table before it is whole.
            (None, None) => {
                layout::is_own(path, &state.settings) && !LedgerLocation::holds(path) && *path != properties::PATH
            }
        };
        listed.iter().filter(is_wanted).cloned().collect()
    }
}

impl<'a> Copier<'a> {
    pub fn new(table: &'a Table, to: &'a Storage, distrusts: bool, options: &'a RedirectOptions) -> Self {
        Self { table, to, distrusts, options, done: BTreeSet::new() }
    }

    /// One round. Returns what the destination should hold, and the first needed file that it lacks.
    pub async fn copy(
        &mut self,
        state: &TableState,
        stage: &'static str,
    ) -> Result<(BTreeSet<String>, Option<String>)> {
        let needed = Needed::by(self.table, state).await?;
        let mut wanted = needed.choose(self.table.storage().list("").await?, state);
        let present: BTreeSet<String> = self.to.list("").await?.into_iter().collect();
        let left: Vec<String> = wanted.difference(&self.done).cloned().collect();
        let (of, this) = (left.len(), &*self);
        let copy = |path: String| {
            let (file, is_present) = (needed.checked.get(layout::original(&path)), present.contains(&path));
            async move { this.copy_file(&path, file, is_present).await.map(|is_copied| (path, is_copied)) }
        };
        let report = |(files, copied)| {
            self.options.on_progress.iter().for_each(|report| report(RedirectProgress { stage, files: files + 1, of }));
            copied
        };
        let copied: Vec<(String, bool)> =
            stream::iter(left).map(copy).buffered(PARALLEL_FILES).enumerate().map(report).try_collect().await?;
        for (path, is_copied) in copied {
            if !is_copied {
                wanted.remove(&path);
            } else if layout::instant_of(&path).is_some() {
                self.done.insert(path);
            }
        }
        let lacking =
            needed.checked.into_keys().find(|path| !wanted.contains(path) && !wanted.contains(&layout::held(path)));
        Ok((wanted, lacking))
    }

    /// False if the file has gone from the source.
    async fn copy_file(&self, path: &str, checked: Option<&StoredFile>, is_present: bool) -> Result<bool> {
        let Some(file) = checked else {
            let Some(bytes) = self.table.storage().get(path).await? else { return Ok(false) };
            return self.to.put(path, bytes).await.map(|()| true);
        };
        let file = StoredFile { path: path.into(), ..file.clone() };
        let copy = FileReader::new(self.to.clone(), file.clone(), 0);
        if is_present && (!self.distrusts || matches!(copy.flaw().await, Ok(None))) {
            return Ok(true);
        }
        match FileReader::new(self.table.storage().clone(), file, 0).copy_to(self.to, path.into()).await {
            Err(error) if error.kind() == ErrorKind::Damaged && self.table.storage().size(path).await?.is_none() => {
                Ok(false)
            }
            copied => copied.map(|_| true),
        }
    }

    /// The last round, on a sealed table. Returns the files at the destination that do not belong there.
    pub async fn finish(&mut self, sealed: &TableState) -> Result<Vec<String>> {
        let mut lacked = None;
        loop {
            // A clean that began before the seal may still be moving a savepoint's files.
            let (wanted, lacking) = self.copy(sealed, "sealed").await?;
            let Some(path) = lacking else {
                let mut strays = self.to.list("").await?;
                // Azure lists a folder without its last dots.
                let as_on_azure: BTreeSet<String> = wanted.iter().map(|path| paths::without_last_dots(path)).collect();
                strays.retain(|path| !wanted.contains(path) && !as_on_azure.contains(path));
                strays.retain(|path| {
                    layout::is_own(path, &sealed.settings) && !LedgerLocation::holds(path) && path != properties::PATH
                });
                return Ok(strays);
            };
            if lacked.replace(path.clone()) == Some(path.clone()) {
                let file = self.table.storage().locate(&path);
                let cancel = Remedy::new("redirect cancel", &[]);
                let verify = Remedy::new("verify", &[]);
                let message = format!("{file} is missing; run {cancel}, and then {verify}");
                return Err(Error::damaged(message).with_remedies([cancel, verify]));
            }
        }
    }
}
