//! What a caller can choose about a redirect, and how it hears of the progress.

use std::fmt;
use std::sync::Arc;

/// How `Table::redirect` works.
#[derive(Clone, Default)]
pub struct RedirectOptions {
    pub(super) writer_only: bool,
    /// `None` keeps the kind of ledger. `Some(None)` asks for the store, and `Some(Some(url))` for PostgreSQL.
    pub(super) ledger: Option<Option<String>>,
    on_progress: Option<Arc<dyn Fn(RedirectProgress) + Send + Sync>>,
}

/// How far a redirect has come in its present stage.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct RedirectProgress {
    /// `copying`, or `sealed` while writers wait.
    pub stage: &'static str,
    /// The files so far.
    pub files: usize,
    /// All the files.
    pub of: usize,
}

impl RedirectOptions {
    /// Lets other Hudi clients go on reading the source's last state.
    pub fn writer_only(self, writer_only: bool) -> Self {
        Self { writer_only, ..self }
    }

    /// Keeps the ledger in this PostgreSQL database, or with `None` in the destination's store. By default it keeps its
    /// kind.
    pub fn ledger(self, url: Option<&str>) -> Self {
        Self { ledger: Some(url.map(String::from)), ..self }
    }

    /// Calls this as the work goes on.
    pub fn on_progress(self, report: impl Fn(RedirectProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    pub(super) fn report(&self, progress: RedirectProgress) {
        if let Some(report) = &self.on_progress {
            report(progress);
        }
    }
}

impl fmt::Debug for RedirectOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The ledger's URL may hold a password.
        f.debug_struct("RedirectOptions").field("writer_only", &self.writer_only).finish_non_exhaustive()
    }
}
