//! The lines on stderr: the log, a command's notes on what it did, and the error that ends it.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

use super::progress::suspended;
use crate::Error;

/// Tells the user something on stderr. `eprintln!` would panic on a closed pipe, write into a progress bar, and break a
/// JSON log.
macro_rules! note {
    ($($text:tt)*) => {
        $crate::cli::log::write_note(&format!($($text)*))
    };
}
pub(super) use note;

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    /// Starts logging. `default_level` applies unless `VARVED_LOG` has a valid filter.
    pub fn start(self, default_level: &str) {
        FORMAT.get_or_init(|| self);
        let wanted = match std::env::var("VARVED_LOG") {
            Ok(wanted) if !wanted.is_empty() && EnvFilter::try_new(&wanted).is_ok() => wanted,
            _ => format!("off,varved={default_level}"),
        };
        // No filter may hide a note, or why the process ended.
        let filter = EnvFilter::new(format!("{wanted},{}=info", module_path!()));
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Stderr).with_target(false);
        let has_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
        match self {
            Self::Text => log.with_ansi(has_colour).init(),
            Self::Json => log.json().flatten_event(true).init(),
        }
    }

    pub fn end_with(self, error: &Error) {
        match self {
            Self::Text => note!("error: {error}"),
            Self::Json => tracing::error!("{error}"),
        }
    }
}

pub fn write_note(text: &str) {
    match FORMAT.get() {
        Some(LogFormat::Json) => tracing::info!("{}", text.trim()),
        _ => write(format!("{text}\n").as_bytes()),
    }
}

/// Writes to stderr, and ignores a failure since there is nowhere left to report it.
fn write(bytes: &[u8]) {
    suspended(|| _ = io::stderr().write_all(bytes));
}

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
