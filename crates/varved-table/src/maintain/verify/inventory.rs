//! The files that a table's ledger accounts for, and what to make of any other file in its folder.
//!
//! Stock readers judge a file by the instant in its name, whether or not a commit names it. So an orphan is a fault if
//! they would take its instant as committed, and otherwise only a waste of room.

use std::collections::{BTreeMap, BTreeSet};

use varved_core::{Instant, Result};

use super::{Finding, Fix};
use crate::hudi::paths;
use crate::layout;
use crate::ledger::{Change, DataFile, Entry};
use crate::publish::hudi::check;
use crate::storage::StoredFile;
use crate::table::state::TableState;

#[derive(Default)]
pub(super) struct Inventory {
    /// The table after the entries that have been applied.
    pub state: TableState,
    /// The files that must be there, by path.
    pub required: BTreeMap<String, StoredFile>,
    /// The paths that may be there, such as filters and published files.
    pub optional: BTreeSet<String>,
    /// The files that were live where the archive ends. Whatever has replaced one is still on the timeline, and hides
    /// it from stock readers until a clean has deleted it.
    pub unswept: BTreeSet<String>,
    /// The instants that have completed since the history's start.
    completed: BTreeSet<Instant>,
    newest_claim: Instant,
    /// The last commit at the history's start.
    cleaned_up_to: Instant,
}

impl Inventory {
    /// Begins at the history's start. Of the instants up to there, the ledger knows only the files that are still
    /// needed, so their timeline files are taken on trust.
    pub fn new(start: TableState, newest_claim: Instant, listed: &[String]) -> Self {
        let optional = listed.iter().filter(|path| check::is_instant_up_to(path, start.latest)).cloned().collect();
        let mut inventory = Self { optional, newest_claim, cleaned_up_to: start.last_commit, ..Self::default() };
        start.files().for_each(|file| inventory.add_data_file(file));
        inventory.state = start;
        inventory
    }

    pub fn apply(&mut self, entry: &Entry) -> Result<()> {
        self.state.apply(entry)?;
        for change in self.state.changes_in(entry) {
            match change {
                Change::Commit(commit) => {
                    self.completed.insert(commit.instant);
                    commit.data_files().for_each(|file| self.add_data_file(file));
                }
                Change::Compacted { instant, bases, .. } => {
                    self.completed.insert(*instant);
                    bases.iter().for_each(|base| self.add_data_file(&base.file));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn require(&mut self, file: &StoredFile) {
        self.required.insert(file.path.clone(), file.clone());
    }

    pub fn add_data_file(&mut self, file: &DataFile) {
        self.optional.extend(layout::with_filters(file));
        self.optional.insert(layout::held(file.path()));
        self.require(&file.stored);
    }

    /// Judges each listed file that the ledger does not account for.
    pub fn find_orphans(&self, mut listed: Vec<String>, archived_before: Instant) -> Vec<Finding> {
        layout::respell(&mut listed, self.required.keys().map(String::as_str));
        listed.retain(|path| {
            !self.required.contains_key(path)
                && !self.optional.contains(path)
                && paths::file_name(path) != paths::PARTITION_MARKER
        });
        let known_until = archived_before.max(self.state.adopted_after());
        let is_lost = |instant: &Instant| {
            *instant > known_until && !self.completed.contains(instant) && !self.state.plans.contains_key(instant)
        };
        let lost = listed.iter().filter_map(|path| check::completed_write(path)).filter(is_lost).collect();
        let required_names = self.required.keys().map(|path| paths::file_name(path)).collect();
        listed.iter().filter_map(|path| self.judge_orphan(path, &lost, &required_names)).collect()
    }

    /// `lost` holds the instants that the timeline has as completed and the ledger has not. `required_names` holds the
    /// names of the required files, without their folders.
    fn judge_orphan(&self, path: &str, lost: &BTreeSet<Instant>, required_names: &BTreeSet<&str>) -> Option<Finding> {
        let is_visible = paths::is_visible(path);
        let instant = match layout::instant_of(path) {
            Some(instant) if layout::is_own(path, &self.state.settings) => instant,
            _ if is_visible && !path.ends_with(".crc") => {
                return Some(Finding::warning(path, "is an orphan that varved did not write", Fix::None));
            }
            _ => return None,
        };
        // The files that Hudi wrote before an adoption go with the first clean.
        if instant <= self.state.adopted_after() && self.cleaned_up_to == Instant::EARLIEST {
            return None;
        }
        if lost.contains(&instant) {
            let problem = "is of a commit that stock readers see and the ledger lacks; restore the table from a backup";
            return Some(Finding::fault(path, problem, Fix::None));
        }
        if is_visible && required_names.contains(paths::file_name(path)) {
            let problem = "has the name of a file that belongs in another folder; move it back, or out of the table";
            return Some(Finding::fault(path, problem, Fix::None));
        }
        let is_before_timeline = match self.cleaned_up_to {
            Instant::EARLIEST => self.completed.first().is_some_and(|&first| instant < first),
            _ => instant < self.state.archived_before() && !self.unswept.contains(path),
        };
        if is_visible && (self.completed.contains(&instant) || is_before_timeline) {
            Some(Finding::fault(path, "is an orphan that stock readers take as committed", Fix::Delete))
        } else if self.state.plans.contains_key(&instant) {
            None
        } else if instant <= self.cleaned_up_to {
            Some(Finding::warning(path, "is no longer needed, and goes with the next clean", Fix::None))
        } else if layout::is_for_savepoint(path) {
            None
        } else if self.state.aborted.contains(&instant) || instant <= self.state.last_commit {
            Some(Finding::warning(path, "is an orphan, left by a write that never committed", Fix::Delete))
        } else if instant > self.newest_claim {
            Some(Finding::warning(path, "is an orphan, of an instant that the ledger does not know", Fix::Delete))
        } else {
            let problem = "is an orphan, unless its write is still under way";
            Some(Finding::warning(path, problem, Fix::AbortAndDelete(instant)))
        }
    }
}
