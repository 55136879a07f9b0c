//! The names of the files in `.hoodie/timeline`.

use varved_core::Instant;
use varved_core::config::Settings;

pub const FOLDER: &str = ".hoodie/timeline";
/// The actions that only Hudi's own writers take.
const OTHER_ACTIONS: [&str; 7] =
    ["rollback", "savepoint", "restore", "clustering", "logcompaction", "indexing", "schemacommit"];

/// What an instant does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// Adds logs, and base files for new file groups.
    DeltaCommit,
    /// Adds base files alone. It is the write of a Copy-on-Write table.
    Commit,
    /// Replaces file groups.
    ReplaceCommit,
    /// Folds logs into new base files.
    Compaction,
    /// Says how far back the files reach.
    Clean,
}

impl Action {
    pub(crate) fn of_writes(settings: &Settings) -> Self {
        if settings.is_copy_on_write() { Self::Commit } else { Self::DeltaCommit }
    }

    /// Hudi's word while the instant is pending.
    pub(crate) fn pending_word(self) -> &'static str {
        match self {
            Self::DeltaCommit => "deltacommit",
            Self::ReplaceCommit => "replacecommit",
            Self::Commit => "commit",
            Self::Compaction => "compaction",
            Self::Clean => "clean",
        }
    }

    /// Hudi's word once it is completed.
    pub fn completed_word(self) -> &'static str {
        if self == Self::Compaction { "commit" } else { self.pending_word() }
    }

    pub fn requested(self, instant: Instant) -> String {
        format!("{FOLDER}/{instant}.{}.requested", self.pending_word())
    }

    pub fn inflight(self, instant: Instant) -> String {
        match self {
            Self::Commit => format!("{FOLDER}/{instant}.inflight"),
            _ => format!("{FOLDER}/{instant}.{}.inflight", self.pending_word()),
        }
    }

    pub fn completed(self, instant: Instant, completed: Instant) -> String {
        format!("{FOLDER}/{instant}_{completed}.{}", self.completed_word())
    }
}

pub(crate) fn is_rollback(path: &str) -> bool {
    path.strip_prefix(FOLDER).is_some_and(|name| name.split('.').nth(1) == Some("rollback"))
}

/// A file on the timeline, whoever wrote it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TimelineFile {
    pub instant: Instant,
    /// `None` for an action that varved never takes. A completed compaction is a `Commit`.
    pub action: Option<Action>,
    pub completed: Option<Instant>,
}

impl TimelineFile {
    /// `None` for a name that Hudi does not write, such as that of an editor's backup.
    pub fn parse(path: &str) -> Option<Self> {
        let name = path.strip_prefix(FOLDER)?.strip_prefix('/')?;
        let (times, words) = name.split_once('.')?;
        let word = words.strip_suffix(".requested").or(words.strip_suffix(".inflight")).unwrap_or(words);
        let known = [Action::DeltaCommit, Action::Commit, Action::ReplaceCommit, Action::Compaction, Action::Clean];
        // A commit in flight is the one file whose name has no action: `<instant>.inflight`.
        let word = if word == "inflight" { "commit" } else { word };
        let action = known.into_iter().find(|action| word == action.pending_word());
        if action.is_none() && !OTHER_ACTIONS.contains(&word) {
            return None;
        }
        let (instant, completed) = match times.split_once('_') {
            Some((instant, completed)) => (instant, Some(Instant::in_name(completed)?)),
            None => (times, None),
        };
        Some(Self { instant: Instant::in_name(instant)?, action, completed })
    }
}
