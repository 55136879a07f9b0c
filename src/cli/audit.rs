//! `varved audit` compares a table with its source database.

use std::convert::Infallible;
use std::time::Duration;

use clap::Args;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use varved_core::config::Span;
use varved_core::{Error, Result};

use super::log::note;
use super::output::Output;
use super::place::TableArgument;
use super::progress::Bar;
use crate::{Audit, AuditOptions, Audited, Rows};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How often the progress is printed where there is no terminal to draw it on.
const LINE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct AuditTable {
    #[command(flatten)]
    table: TableArgument,
    /// The source database, postgresql://… or mysql://…, with a login that may read the table [default: the config's]
    #[arg(long, value_name = "URL")]
    source: Option<String>,
    /// The table's name in the source, such as public.orders [default: what its records name]
    #[arg(long, value_name = "NAME")]
    source_table: Option<String>,
    /// Write the source's rows where the table differs, as ordinary commits
    #[arg(long)]
    repair: bool,
    /// Read at most this many of the source's rows in a second [default: the config's, or no limit]
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u64).range(1..))]
    rows_per_second: Option<u64>,
    /// How long the table may stand still while the audit waits for it to pass the reading [default: 15s to 90s]
    #[arg(long, value_name = "SPAN", value_parser = |text: &str| Span::try_from(text.to_string()))]
    wait: Option<Span>,
    /// Say that no change is on its way to the table, so that every difference counts at once
    #[arg(long, conflicts_with = "wait")]
    settled: bool,
    #[command(flatten)]
    output: Output,
}

impl AuditTable {
    pub async fn run(self) -> Result<()> {
        let options = self.options()?;
        let mut audit = self.table.open().await?.audit(options).await?;
        let progress = show_progress(&audit);
        let differences = audit.differences().ok_or_else(|| Error::internal("an audit has no rows"))?;
        let columns = differences.columns().to_vec();
        let (first, rest) = tokio::select! {
            first = differences.into_future() => first,
            never = progress => match never {},
        };
        if first.is_none() {
            let audited = audit.finish().await?;
            if self.output.is_for_programs() {
                self.output.rows(Rows::new(columns, stream::empty().boxed())).await?;
            }
            return self.conclude(&audited);
        }
        self.output.rows(Rows::new(columns, stream::iter(first).chain(rest).boxed())).await?;
        self.conclude(&audit.finish().await?)
    }

    fn options(&self) -> Result<AuditOptions> {
        let mut options = AuditOptions::default().repair(self.repair).settled(self.settled);
        options = self.source.iter().fold(options, |options, url| options.source(url));
        options = self.source_table.iter().fold(options, AuditOptions::source_table);
        options = self.rows_per_second.into_iter().fold(options, AuditOptions::rows_per_second);
        options = self.wait.iter().fold(options, |options, wait| options.wait(wait.0));
        Ok(self.table.config()?.into_iter().fold(options, AuditOptions::config))
    }

    /// Says what was found. It is an error if any difference is left, or may be.
    fn conclude(&self, audited: &Audited) -> Result<()> {
        let table = &self.table.location;
        let Audited { source_rows, missing, extra, changed, repaired, erased, unconfirmed, .. } = audited;
        if !audited.skipped_columns.is_empty() {
            note!("not compared: {}", audited.skipped_columns.join("; "));
        }
        if *erased > 0 {
            note!("{erased} erased row(s) are still in the source, and stay out of the table");
        }
        let kinds = format!("{missing} missing, {extra} extra, {changed} changed");
        let left = audited.differences();
        if *repaired > 0 {
            note!("repaired {repaired} row(s) of {table}: {kinds}");
        }
        match (&audited.why_unconfirmed, &audited.why_unrepaired) {
            (_, Some(why)) => Err(Error::input(format!("{left} difference(s) are left, since {why}"))),
            (Some(why), None) if *repaired == 0 => Err(Error::unavailable(format!(
                "cannot tell whether {table} equals its source: {unconfirmed} row(s) differ, but their changes may be on \
                 their way, since {why}. If none is, run this again with --settled"
            ))),
            (Some(why), None) => {
                note!("an older change may still be on its way and undo a repair, since {why}. Audit again later");
                Ok(())
            }
            _ if left > 0 => Err(Error::input(format!(
                "{table} differs from its source in {left} row(s): {kinds}. --repair writes the source's rows"
            ))),
            _ => {
                note!("{table} equals its source, which has {source_rows} row(s)");
                Ok(())
            }
        }
    }
}

fn show_progress(audit: &Audit) -> impl Future<Output = Infallible> + use<> {
    let watch = audit.watcher();
    async move {
        let bar = Bar::new("rows");
        let mut printed_at = Instant::now();
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let (stage, rows, estimated_rows) = watch();
            bar.set(stage, rows, estimated_rows.max(rows));
            if bar.is_hidden() && printed_at.elapsed() >= LINE_INTERVAL {
                printed_at = Instant::now();
                note!("{stage}: {rows} of about {} rows", estimated_rows.max(rows));
            }
        }
    }
}
