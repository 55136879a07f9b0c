//! One error type, whose kinds are named after what the caller does next.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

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
    /// If the message quotes a row's value: the same without it.
    discreet_message: Option<String>,
    /// Whether the table has stopped because nearly all its records are bad.
    is_flood: bool,
    /// The partition and offset of a record that could not be fetched.
    record: Option<(i32, i64)>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: one_line(message), discreet_message: None, is_flood: false, record: None }
    }

    /// A table's records are nearly all bad. Another try would only make more dead letters.
    pub(crate) fn flood(message: impl fmt::Display) -> Self {
        Self { is_flood: true, ..Self::input(message) }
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
        let joined = |messages: Vec<String>| messages.join(". Also, ");
        let all = Self::new(kind, joined(failures.iter().map(Self::to_string).collect()));
        let all = Self { is_flood: first.is_flood, ..all };
        Err(all.quoting_values(joined(failures.iter().map(|failure| failure.without_values().message).collect())))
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
        self.reworded(|message| format!("{place}: {message}"))
    }

    /// The same error in other words.
    pub(crate) fn reworded(self, reword: impl Fn(&str) -> String) -> Self {
        let discreet_message = self.discreet_message.as_deref().map(|message| one_line(reword(message)));
        Self { message: one_line(reword(&self.message)), discreet_message, ..self }
    }

    /// Marks a message that may quote a row's value. Logs, and the status without a login, say `instead`.
    pub(crate) fn quoting_values(self, instead: impl fmt::Display) -> Self {
        Self { discreet_message: Some(one_line(instead)), ..self }
    }

    /// Marks a message that names this file of a table. A partition's folder is named after its rows' values.
    pub(crate) fn naming_file(self, path: &str) -> Self {
        /// How S3 and Azure have a path in a URL. Google's store escapes every sign.
        const URL_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
        let path = path.strip_prefix(".hoodie/varved/held/").unwrap_or(path);
        let Some(last_slash) = path.rfind('/').filter(|_| !path.contains(".hoodie/")) else { return self };
        let folder = &path[..=last_slash];
        let mut message = self.without_values().message.replace(folder, "…/");
        for escaped in [URL_PATH, NON_ALPHANUMERIC] {
            message = message.replace(&utf8_percent_encode(folder, escaped).to_string(), "…/");
        }
        self.quoting_values(message)
    }

    /// The error as a log may have it.
    pub(crate) fn without_values(&self) -> Self {
        let message = self.discreet_message.as_ref().unwrap_or(&self.message).clone();
        Self { message, discreet_message: None, ..*self }
    }

    /// Says which record a table must get past before it counts as running again.
    pub(crate) fn at_record(self, partition: i32, offset: i64) -> Self {
        Self { record: Some((partition, offset)), ..self }
    }

    pub(crate) fn record(&self) -> Option<(i32, i64)> {
        self.record
    }

    pub(crate) fn is_flood(&self) -> bool {
        self.is_flood
    }
}

fn one_line(message: impl fmt::Display) -> String {
    let message = message.to_string();
    let lines: Vec<&str> = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join(" ")
}

/// Makes text that came from a record safe to put in an error, between backticks or not.
///
/// The daemon offers whatever an error has as `varved …` in backticks as a remedy. So "varved" is followed here by a
/// no-break space, which reads the same and starts no command.
pub(crate) fn defused(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for (index, piece) in text.split('`').enumerate() {
        if index > 0 {
            safe.push('`');
        }
        // A line break would become a space in the error.
        match piece.strip_prefix("varved").and_then(|rest| rest.strip_prefix(char::is_whitespace)) {
            Some(rest) => safe.extend(["varved\u{a0}", rest.trim_start()]),
            None => safe.push_str(piece),
        }
    }
    safe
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
