//! One error type, whose kinds are named after what the caller does next.
//!
//! An error's message is for people. Whatever code must know of a failure is in a field.

mod doubt;
mod remedy;

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use doubt::Doubt;
pub use remedy::Remedy;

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

/// The failures of [`ErrorKind::Input`] that some caller handles specially.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Nearly all of a table's records are bad, so another try would only make more dead letters.
    BadRecords,
    /// The source database has settled what stopped a table, and its files must be read again from where it stands.
    Healed,
    /// A query names a table that the warehouse lacks.
    NoSuchTable,
    /// A query needs more than its share of the memory.
    OutOfMemory,
}

/// A failure, with a one-line message that names the cause.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    details: Box<Details>,
}

#[derive(Debug, Clone, Default)]
struct Details {
    /// The message without the row's value that it quotes, if it quotes one.
    redacted_message: Option<String>,
    cause: Option<Cause>,
    /// The name of the table at fault, where several work together.
    table: Option<String>,
    /// The partition and offset of a record that could not be fetched.
    record: Option<(i32, i64)>,
    remedies: Vec<Remedy>,
    doubt: Option<Doubt>,
}

impl Error {
    /// What to do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later, with nothing changed by hand.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Conflict)
    }
}

/// For varved's own crates.
#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: one_line(message), details: Box::default() }
    }

    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub fn input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn conflict(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn damaged(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// One error for all that failed, if anything did.
    pub fn all(mut failures: Vec<Self>) -> Result<()> {
        failures.sort_by(|a, b| a.message.cmp(&b.message));
        let Some(first) = failures.first() else { return Ok(()) };
        let kind = if failures.iter().all(|other| other.kind == first.kind) { first.kind } else { ErrorKind::Input };
        let joined = |messages: Vec<String>| messages.join(". Also, ");
        let mut all = Self::new(kind, joined(failures.iter().map(Self::to_string).collect()));
        all.details.cause = first.cause();
        all.details.remedies = failures.iter().flat_map(Self::remedies).cloned().collect();
        Err(all.quoting_values(joined(failures.iter().map(|failure| failure.without_values().message).collect())))
    }

    /// Says where it happened: a table, a file or a line.
    pub fn within(self, place: impl fmt::Display) -> Self {
        self.reworded(|message| format!("{place}: {message}"))
    }

    /// The same error in other words.
    pub fn reworded(mut self, reword: impl Fn(&str) -> String) -> Self {
        for message in self.details.redacted_message.iter_mut().chain([&mut self.message]) {
            *message = one_line(reword(message));
        }
        self
    }

    /// Marks a message that may quote a row's value. Logs, and the status without a login, say `instead`.
    pub fn quoting_values(mut self, instead: impl fmt::Display) -> Self {
        self.details.redacted_message = Some(one_line(instead));
        self
    }

    /// Marks a message that names this file of a table. A partition's folder is named after its rows' values, so logs
    /// must leave the folder out.
    pub fn naming_file(self, path: &str) -> Self {
        /// What S3 and Azure escape in a URL's path. Google's store escapes everything but letters and digits.
        const URL_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
        let path = path.strip_prefix(".hoodie/varved/held/").unwrap_or(path);
        if path.contains(".hoodie/") {
            return self;
        }
        let Some(last_slash) = path.rfind('/') else { return self };
        let folder = &path[..=last_slash];
        let mut message = self.without_values().message.replace(folder, "…/");
        for escaped in [URL_PATH, NON_ALPHANUMERIC] {
            message = message.replace(&utf8_percent_encode(folder, escaped).to_string(), "…/");
        }
        self.quoting_values(message)
    }

    /// The error without any row's values, and so fit for a log.
    pub fn without_values(&self) -> Self {
        let mut error = self.clone();
        if let Some(message) = error.details.redacted_message.take() {
            error.message = message;
        }
        error
    }

    pub fn with_cause(mut self, cause: Cause) -> Self {
        self.details.cause = Some(cause);
        self
    }

    pub fn cause(&self) -> Option<Cause> {
        self.details.cause
    }

    /// Says what the source database would have to tell for the table to go on.
    pub fn with_doubt(mut self, doubt: Doubt) -> Self {
        self.details.doubt = Some(doubt);
        self
    }

    pub fn doubt(&self) -> Option<&Doubt> {
        self.details.doubt.as_ref()
    }

    /// Names the table at fault, in the message too.
    pub fn in_table(mut self, name: &str) -> Self {
        self.details.table = Some(name.into());
        self.within(format!("table {name}"))
    }

    pub fn table(&self) -> Option<&str> {
        self.details.table.as_deref()
    }

    /// Says which record a table must get past before it counts as running again.
    pub fn at_record(mut self, partition: i32, offset: i64) -> Self {
        self.details.record = Some((partition, offset));
        self
    }

    pub fn record(&self) -> Option<(i32, i64)> {
        self.details.record
    }

    /// Attaches the commands that the message offers.
    pub fn with_remedies(mut self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        self.details.remedies.extend(remedies);
        self
    }

    pub fn remedies(&self) -> &[Remedy] {
        &self.details.remedies
    }

    /// The same error, with its table's location in each command that it offers.
    pub fn located(mut self, location: &str) -> Self {
        for remedy in self.remedies().to_vec() {
            let command = format!("`{}`", remedy.command_line(location));
            self = self.reworded(|message| message.replace(&remedy.to_string(), &command));
        }
        self
    }
}

fn one_line(message: impl fmt::Display) -> String {
    let message = message.to_string();
    let lines: Vec<&str> = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join(" ")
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
pub fn with_causes(error: &dyn std::error::Error) -> String {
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
