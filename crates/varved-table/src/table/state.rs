//! A table as of one ledger entry: a pure function of the entries up to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varved_core::config::{CompactOn, Settings};
use varved_core::error::Remedy;
use varved_core::schema::Column;
use varved_core::schema::Schema;
use varved_core::{Error, Instant, Result};

use super::iceberg::IcebergState;
use super::schema_changes::{self, SchemaChanges};
pub use super::slice::{Plan, Slice};
use crate::iceberg::FieldIds;
use crate::layout;
use crate::ledger::CarriedDeletes;
use crate::ledger::Snapshot;
use crate::ledger::{
    Archive, Change, Commit, CommitKind, Consumer, Counted, DataFile, Entry, Erasure, GroupFile, HistoryStart, Owners,
    ReadLease, Reason, Redirect, Runner, Savepoint, SideFiles, SourceState, Stage, Summary,
};

/// However old they are, this many files of deletes and of kept rows are remembered.
const REMEMBERED_FILES: usize = 256;

/// What is live. History stays in the entries, so this does not grow with the table's age.
///
/// Invariants:
/// - A key has a live row in one slice at most.
/// - `latest` is no earlier than any time in the ledger, and every commit's instant is later than the one before.
/// - A file group is in one pending plan at most.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableState {
    pub id: String,
    /// The number of the last entry applied.
    pub entry: u64,
    /// Who wrote that entry, which tells it from another of its number. Empty if unknown.
    pub entry_writer: String,
    /// The last entry that changed this table, and not just others of its group.
    pub own_entry: u64,
    /// The last entry after which a commit that was under way must be redone.
    pub revision: u64,
    /// The last entry with a commit or a completed compaction. It is 0 if a checkpoint from before this field has
    /// that entry behind it.
    pub files_entry: u64,
    /// The latest time in any entry.
    pub latest: Instant,
    pub last_commit: Instant,
    /// The summary of the last commit, whose entry may have been pruned.
    pub last_summary: Option<Summary>,
    pub settings: Arc<Settings>,
    pub schema: Arc<Schema>,
    /// Files from this instant on have that schema.
    pub schema_since: Instant,
    #[serde(skip_serializing_if = "SchemaChanges::is_empty")]
    pub schema_changes: Arc<SchemaChanges>,
    #[serde(rename = "cursor")]
    pub source: SourceState,
    /// The newest slice of each file group, by the group's id.
    pub slices: BTreeMap<String, Arc<Slice>>,
    /// The key ranges of each partition.
    pub owners: BTreeMap<String, Arc<Owners>>,
    /// The pending compactions.
    pub plans: BTreeMap<Instant, Arc<Plan>>,
    /// The instants that will never commit, until the archive passes them.
    pub aborted: BTreeSet<Instant>,
    #[serde(flatten)]
    pub side: SideFiles,
    /// In a rollup or a table with no key: the records of its latest commits, oldest first, so that one sent again is
    /// not counted again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub counted: Vec<Counted>,
    /// The writer that the others wait for, and the entry in which it last asked.
    pub reservation: Option<(String, u64)>,
    #[serde(flatten)]
    pub retention: Retention,
    pub erasures: Vec<Arc<Erasure>>,
    /// The adoption, or the last erasure that found its keys, before which nothing can be read.
    pub erased_before: Instant,
    pub redirect: Option<Redirect>,
    /// The folders that the table has left, and that lead to it.
    pub former_places: Vec<String>,
    pub is_handed_back: bool,
    /// `None` if the table has never been published as Iceberg.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iceberg: Option<Arc<IcebergState>>,
}

/// How far back a table's history reaches, and who holds on to it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    pub consumers: BTreeMap<String, Consumer>,
    pub savepoints: BTreeMap<String, Savepoint>,
    pub leases: Vec<ReadLease>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carried: Option<CarriedDeletes>,
    #[serde(rename = "floor")]
    pub start: HistoryStart,
    /// Where the history began after each clean that the archive has not reached, oldest first.
    #[serde(rename = "recent_floors")]
    pub recent_starts: Vec<HistoryStart>,
    pub archive: Option<Archive>,
    /// The entries up to this one are deleted, or about to be.
    pub pruned: u64,
}

impl TableState {
    /// Applies an entry, and checks it on the way. Writers do this before they store the entry, and readers again
    /// after.
    pub fn apply(&mut self, entry: &Entry) -> Result<()> {
        if entry.number != self.entry + 1 {
            return Err(Error::damaged(format!("entry {} cannot follow entry {}", entry.number, self.entry)));
        }
        self.entry = entry.number;
        self.entry_writer.clone_from(&entry.writer);
        if self.id.is_empty()
            && let Some(first) = entry.changes.first()
        {
            self.id = first.table.clone();
        }
        for change in self.changes_in(entry) {
            self.own_entry = entry.number;
            self.apply_change(change).map_err(|error| error.within(format!("ledger entry {}", entry.number)))?;
        }
        Ok(())
    }

    /// The changes in an entry that belong to this table.
    pub fn changes_in<'a>(&self, entry: &'a Entry) -> Vec<&'a Change> {
        entry.changes.iter().filter(|change| change.table == self.id).map(|change| &change.change).collect()
    }

    pub(crate) fn apply_change(&mut self, change: &Change) -> Result<()> {
        let time = match change {
            Change::Configure(settings) => {
                self.settings = settings.clone();
                self.latest
            }
            Change::Commit(commit) => {
                self.apply_commit(commit)?;
                commit.completed
            }
            Change::Plan { instant, groups, encoder } => {
                self.apply_plan(*instant, groups, *encoder)?;
                *instant
            }
            Change::Assign { instant, to } => {
                if let Some(plan) = self.plans.get_mut(instant) {
                    Arc::make_mut(plan).runner = to.clone();
                }
                self.latest
            }
            Change::Compacted { instant, completed, bases } => {
                self.plans.remove(instant).ok_or_else(|| Error::damaged("it completes an unknown plan"))?;
                for base in bases {
                    self.start_slice(base);
                }
                *completed
            }
            Change::Abort(instant) => {
                self.aborted.insert(*instant);
                self.plans.remove(instant);
                *instant
            }
            Change::Seek { at, source } => {
                self.source = source.clone();
                *at
            }
            Change::Reserve(writer) => {
                self.reservation = writer.clone().map(|writer| (writer, self.entry));
                self.latest
            }
            Change::Consumer { name, to } => {
                set_or_remove(&mut self.retention.consumers, name, *to);
                self.latest
            }
            Change::Savepoint { name, to } => {
                set_or_remove(&mut self.retention.savepoints, name, to.clone());
                // This time makes the next commit later than the savepoint's own file, so a clean can judge that file.
                to.as_ref().and_then(|saved| layout::instant_of(&saved.file.path)).unwrap_or_default()
            }
            Change::Lease(lease) => {
                self.retention.leases.push(*lease);
                self.latest
            }
            Change::Clean { start, pruned, .. } => {
                self.retention.start = *start;
                self.retention.pruned = self.retention.pruned.max(*pruned);
                self.retention.recent_starts.push(*start);
                start.set_at
            }
            Change::Archive(archive) => {
                self.retention.recent_starts.retain(|start| start.entry > archive.entry);
                self.aborted = self.aborted.split_off(&archive.before);
                self.retention.pruned = self.retention.pruned.max(archive.entry - 1);
                self.retention.archive = Some(archive.clone());
                self.latest
            }
            Change::Redirect(next) => {
                if let Some(Redirect { from, to, stage: Stage::Active, .. }) =
                    std::mem::replace(&mut self.redirect, next.clone())
                {
                    self.former_places.retain(|place| *place != to);
                    self.former_places.push(from);
                    self.change_iceberg(IcebergState::withdraw_snapshots);
                }
                self.latest
            }
            Change::Iceberg(change) => {
                let iceberg = Arc::make_mut(self.iceberg.get_or_insert_default());
                iceberg.apply(change, self.entry, &self.schema).unwrap_or(self.latest)
            }
        };
        self.latest = self.latest.max(time);
        self.retention.leases.retain(|lease| lease.until > time);
        if !self.awaits_carried_deletes(self.latest.unix_ms()) {
            self.retention.carried = None;
        }
        if matches!(change, Change::Configure(_) | Change::Commit(_) | Change::Plan { .. } | Change::Seek { .. }) {
            self.revision = self.entry;
        }
        if matches!(change, Change::Commit(_) | Change::Compacted { .. }) {
            self.files_entry = self.entry;
        }
        Ok(())
    }

    fn change_iceberg(&mut self, change: impl FnOnce(&mut IcebergState)) {
        if let Some(iceberg) = &mut self.iceberg {
            change(Arc::make_mut(iceberg));
        }
    }

    /// The table's Iceberg versions, if it is published as Iceberg.
    pub fn published_iceberg(&self) -> Option<&IcebergState> {
        self.iceberg.as_deref().filter(|iceberg| iceberg.is_published)
    }

    /// Whether the table has had no commit and no compaction since an Iceberg snapshot was taken of it.
    pub(crate) fn equals_snapshot(&self, snapshot: &Snapshot) -> bool {
        self.files_entry <= snapshot.entry && self.last_commit == snapshot.commit
    }

    /// The field ids that the columns of this schema have, or get if the next commit brings it.
    pub(crate) fn field_ids_for(&self, schema: &Schema) -> Option<Arc<FieldIds>> {
        let present = &self.published_iceberg()?.field_ids;
        Some(if schema.columns == self.schema.columns { present.clone() } else { Arc::new(present.grown_to(schema)) })
    }

    fn apply_plan(&mut self, instant: Instant, groups: &[String], encoder: u32) -> Result<()> {
        let slices = groups.iter().map(|group| self.slices.get(group).cloned()).collect::<Option<_>>();
        let slices = slices.ok_or_else(|| Error::damaged("it plans to compact an unknown file group"))?;
        let runner = if self.settings.compact_on == Some(CompactOn::Spark) { Runner::Spark } else { Runner::Varved };
        let field_ids = self.field_ids_for(&self.schema);
        let plan = Plan { instant, entry: self.entry, schema: self.schema.clone(), field_ids, slices, runner, encoder };
        self.plans.insert(instant, Arc::new(plan));
        Ok(())
    }

    /// Puts a compaction's base file under the logs that came while it ran. Its group may have been replaced by then.
    fn start_slice(&mut self, base: &GroupFile) {
        if let Some(slice) = self.slices.get_mut(&base.group).map(Arc::make_mut) {
            slice.logs.retain(|log| log.instant > base.file.instant);
            slice.base = base.file.clone();
        }
    }

    fn apply_commit(&mut self, commit: &Commit) -> Result<()> {
        if commit.instant <= self.last_commit {
            return Err(Error::damaged("its instant is no later than the last commit's"));
        }
        for range in &commit.offsets {
            if self.source.offsets.get(&range.partition).is_some_and(|&stored| stored != range.from) {
                return Err(Error::damaged(format!(
                    "its offsets of partition {} do not follow the stored ones",
                    range.partition
                )));
            }
        }
        self.last_commit = commit.instant;
        self.last_summary = Some(commit.summary(self.entry));
        self.remember_counted(commit);
        self.source = commit.source.clone();
        self.reservation = None;
        self.is_handed_back = commit.kind.hands_back();
        self.erasures.extend(commit.erasures.iter().cloned());
        if commit.ends_history {
            self.erased_before = commit.instant;
            self.retention.carried = commit.carried.clone();
            self.change_iceberg(IcebergState::withdraw_snapshots);
        }
        let changes = schema_changes::made_by(commit, self);
        if !changes.is_empty() {
            Arc::make_mut(&mut self.schema_changes).add(changes);
        }
        if let Some(settings) = &commit.settings {
            self.settings = settings.clone();
        }
        if let Some(schema) = &commit.schema
            && *schema != self.schema
        {
            self.schema = schema.clone();
            self.schema_since = commit.instant;
            self.change_iceberg(|iceberg| iceberg.follow(schema));
        }
        self.apply_files(commit)?;
        match &commit.side_files {
            Some(all) => self.side = all.clone(),
            None => self.remember_side_files(commit),
        }
        Ok(())
    }

    fn apply_files(&mut self, commit: &Commit) -> Result<()> {
        for group in commit.kind.replaced().keys() {
            self.slices.remove(group);
        }
        for GroupFile { group, partition, file } in &commit.files {
            if file.is_base() {
                let slice =
                    Slice { group: group.clone(), partition: partition.clone(), base: file.clone(), logs: Vec::new() };
                self.slices.insert(group.clone(), Arc::new(slice));
            } else {
                let slice = self
                    .slices
                    .get_mut(group)
                    .ok_or_else(|| Error::damaged("it adds a log to an unknown file group"))?;
                Arc::make_mut(slice).logs.push(file.clone());
            }
        }
        for (partition, changed) in &commit.owners {
            if commit.kind.is_replace() {
                self.owners.remove(partition);
            }
            if !changed.is_empty() {
                Arc::make_mut(self.owners.entry(partition.clone()).or_default()).extend(changed.clone());
            }
        }
        Ok(())
    }

    fn remember_counted(&mut self, commit: &Commit) {
        // A restore that rewinds takes records out of the sums, so they must count when they are read again.
        if commit.offsets.is_empty() && commit.source.offsets != self.source.offsets {
            self.counted.clear();
        }
        self.counted.extend(commit.counted.clone());
        self.counted.drain(..self.counted.len().saturating_sub(REMEMBERED_FILES));
    }

    fn remember_side_files(&mut self, commit: &Commit) {
        let side = &mut self.side;
        for files in [&mut side.dead_letters, &mut side.kept_rows] {
            files.retain(|file| !commit.replayed.iter().any(|path| path == file.path()));
        }
        side.dead_letters.extend(commit.dead_letters.clone());
        let has_truncate_position = commit.source.truncate.as_ref().is_some_and(|truncate| truncate.position.is_some());
        match commit.kind {
            CommitKind::Define | CommitKind::Write => side.remembered_deletes.extend(commit.deletes.iter().cloned()),
            // Without a position, no delete can be told to be later than the truncate.
            CommitKind::Replace { reason: Reason::Truncate, .. } if !has_truncate_position => {
                side.remembered_deletes.clear()
            }
            CommitKind::Replace { .. } => {}
        }
        side.kept_rows.extend(commit.kept_rows.clone());

        let horizon = commit.instant.plus_ms(-self.settings.remember_deletes_ms());
        let has_backlog = !self.source.settles_at.is_empty() || self.source.seen().is_catching_up;
        let orders_by_deletes = self.settings.has_ordering() || has_backlog;
        forget(&mut side.remembered_deletes, if orders_by_deletes { horizon } else { commit.instant });
        if !self.source.seen().has_outranked_rows {
            forget(&mut side.kept_rows, horizon);
        }
    }

    /// The oldest file of kept rows, if it has expired and waits for a writer to renew its outranked rows.
    pub(crate) fn expired_kept_rows(&self) -> Option<&Arc<DataFile>> {
        let horizon = self.last_commit.plus_ms(-self.settings.remember_deletes_ms());
        let oldest = self.side.kept_rows.first()?;
        (self.side.kept_rows.len() > REMEMBERED_FILES && oldest.instant < horizon).then_some(oldest)
    }

    /// Every file that the table needs, apart from filters.
    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        let planned = self.plans.values().flat_map(|plan| &plan.slices);
        let counted = self.counted.iter().map(|counted| &counted.file);
        self.slices.values().chain(planned).flat_map(|slice| slice.files()).chain(self.side.all()).chain(counted)
    }

    /// Where the table is, if it is no longer here.
    pub(crate) fn left_for(&self) -> Option<&str> {
        self.redirect.as_ref().filter(|redirect| redirect.stage == Stage::Active).map(|redirect| redirect.to.as_str())
    }

    pub fn require_no_redirect(&self) -> Result<()> {
        let Some(Redirect { to, .. }) = &self.redirect else { return Ok(()) };
        let cancel = Remedy::new("redirect cancel", &[]);
        Err(Error::input(format!("a redirect to {to} is unfinished; finish it, or run {cancel}"))
            .with_remedies([cancel]))
    }

    /// About how many live rows the table has. It is exact if no slice has logs.
    pub fn estimated_rows(&self) -> u64 {
        self.slices.values().map(|slice| slice.estimated_rows()).sum()
    }

    /// Whether an erasure has taken rows away, as opposed to columns or old versions.
    pub fn has_erased_rows(&self) -> bool {
        self.erasures.iter().any(|erasure| !erasure.keys.is_empty())
    }

    /// Whether a row of the source may have been erased without its key showing that: the table has no key, or spells it
    /// otherwise than at the erasure.
    pub fn has_untraceable_erasure(&self) -> bool {
        let keeps_spelling = |columns: &[Column]| {
            let then = Schema::new(columns.to_vec(), columns.iter().map(|column| column.name.clone()).collect());
            columns.is_empty() || self.schema.has_keys_of(&then)
        };
        let mut of_rows = self.erasures.iter().filter(|erasure| !erasure.keys.is_empty());
        of_rows.any(|erasure| self.schema.is_keyless() || !keeps_spelling(&erasure.key_columns))
    }

    pub fn dead_letter_count(&self) -> u64 {
        self.side.dead_letters.iter().map(|file| file.rows).sum()
    }

    pub fn require_no_resync(&self) -> Result<()> {
        if self.source.resync.is_none() {
            return Ok(());
        }
        let cancel = Remedy::new("resync", &["--cancel"]);
        Err(Error::input(format!("a resync is under way; wait for its end, or run {cancel}")).with_remedies([cancel]))
    }

    /// The files of the deletes that an erasure has carried over for named consumers.
    pub(crate) fn carried_files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.retention.carried.iter().flat_map(|carried| &carried.files)
    }

    pub(crate) fn require_not_aborted(&self, instant: Instant) -> Result<()> {
        if self.aborted.contains(&instant) {
            return Err(Error::conflict(format!("another writer rolled back instant {instant}")));
        }
        Ok(())
    }

    /// Fails unless work that began on an earlier state may still be decided.
    pub(crate) fn admits(&self, based_on: &Self) -> Result<()> {
        if self.revision != based_on.revision {
            return Err(Error::conflict("another writer changed the table meanwhile"));
        }
        if self.reservation.is_some() && self.reserved_by() != based_on.reserved_by() {
            return Err(Error::conflict("another writer has reserved the next commit"));
        }
        Ok(())
    }

    pub(super) fn reserved_by(&self) -> Option<&str> {
        self.reservation.as_ref().map(|(writer, _)| writer.as_str())
    }

    /// The earliest instant that can be read or pulled from.
    pub fn earliest(&self) -> Instant {
        self.retention.start.commit.max(self.erased_before)
    }

    /// The instants up to this one are of the engine that wrote the table before.
    pub fn adopted_after(&self) -> Instant {
        Instant::from_unix_ms(self.settings.adoption.as_ref().map_or(0, |adoption| adoption.after_ms))
    }

    /// The instants before this one have left Hudi's active timeline.
    pub fn archived_before(&self) -> Instant {
        self.retention.archive.as_ref().map_or(Instant::EARLIEST, |archive| archive.before)
    }

    pub fn is_planned(&self, group: &str) -> bool {
        self.plans.values().any(|plan| plan.slices.iter().any(|slice| slice.group == group))
    }

    /// The instant of the newest commit or pending plan.
    pub fn last_instant(&self) -> Instant {
        let bases = self.slices.values().map(|slice| slice.base.instant);
        bases.chain(self.plans.keys().copied()).fold(self.last_commit, Instant::max)
    }
}

fn set_or_remove<T>(named: &mut BTreeMap<String, T>, name: &str, to: Option<T>) {
    match to {
        Some(value) => named.insert(name.into(), value),
        None => named.remove(name),
    };
}

/// Drops the files that are older than an instant, but keeps at least `REMEMBERED_FILES`.
fn forget(files: &mut Vec<Arc<DataFile>>, before: Instant) {
    let old = files.partition_point(|file| file.instant < before);
    files.drain(..old.min(files.len().saturating_sub(REMEMBERED_FILES)));
}
