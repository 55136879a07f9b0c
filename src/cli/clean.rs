//! `varved clean` deletes the files that a table's history no longer needs.

use std::time::Duration;

use clap::Args;
use serde_json::json;
use varved_core::config::Span;

use super::TableArgument;
use super::log::note;
use super::output::Output;
use super::progress::with_spinner;
use crate::{CleanOptions, Instant, Result};

#[derive(Args)]
pub struct Clean {
    #[command(flatten)]
    table: TableArgument,
    /// Keep this much history, such as 6h or 0s [default: the table's `retain`]
    #[arg(long, value_name = "SPAN", value_parser = span)]
    retain: Option<Duration>,
    /// Archive an instant this long after it was cleaned. A shorter time is safe only while nothing writes [default:
    /// 15m]
    #[arg(long, value_name = "SPAN", value_parser = span)]
    archive_after: Option<Duration>,
    /// List the files that would be deleted, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
}

fn span(text: &str) -> Result<Duration, String> {
    Span::try_from(text.to_string()).map(|span| span.0)
}

impl Clean {
    pub async fn run(self) -> Result<()> {
        let mut options = CleanOptions::default().dry_run(self.dry_run);
        if let Some(retain) = self.retain {
            options = options.retain(retain);
        }
        if let Some(delay) = self.archive_after {
            options = options.archive_after(delay);
        }
        let table = self.table.open().await?;
        let cleaned = with_spinner("cleaning", table.clean(&options)).await?;
        if self.dry_run || self.output.is_for_programs() {
            self.output.list("path string", cleaned.deleted.iter().map(|path| json!({"path": path})).collect()).await?;
        }
        let history = match cleaned.earliest {
            Instant::EARLIEST => "the history is whole".into(),
            earliest => format!("the history starts at {earliest}"),
        };
        let files = cleaned.deleted.len();
        if self.dry_run {
            note!("would delete {files} file(s), so that {history}");
        } else {
            note!("deleted {files} file(s) and archived {} instant(s); {history}", cleaned.archived);
        }
        Ok(())
    }
}
