//! One error type, whose kinds are named after what the caller does next.

use std::fmt;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What to do about an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Fix the config or the command line.
    Config,
    /// Fix the input: it cannot be stored or answered as it is.
    Input,
    /// Try again later: a server is down, or a disk is full.
    Unavailable,
    /// Another writer got there first. Read the table again and redo the work.
    Conflict,
    /// The history no longer reaches that far back. Start again from a snapshot.
    Expired,
    /// A stored file is missing or wrong. Run `verify`.
    Damaged,
    /// A bug in varved.
    Internal,
}

/// A failure, with a one-line message that names the cause.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        let lines: Vec<&str> = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        Self { kind, message: lines.join(" ") }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn conflict(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn damaged(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// One error for all that failed, if anything did.
    pub(crate) fn all(mut failures: Vec<Self>) -> Result<()> {
        failures.sort_by(|a, b| a.message.cmp(&b.message));
        let Some(first) = failures.first() else { return Ok(()) };
        let kind = if failures.iter().all(|other| other.kind == first.kind) { first.kind } else { ErrorKind::Input };
        Err(Self::new(kind, failures.iter().map(Self::to_string).collect::<Vec<_>>().join(". Also, ")))
    }

    /// What to do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later, with nothing changed by hand.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Conflict)
    }

    /// Says where it happened: a table, a file or a line.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::internal(error)
    }
}

/// An error's message, followed by those of its causes that it does not already hold.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    let mut cause = error.source();
    while let Some(inner) = cause {
        let text = inner.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
        cause = inner.source();
    }
    message
}
