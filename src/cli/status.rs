//! `varved status` shows how tables are doing, and waits until they are complete to a time.

use std::time::Duration;

use clap::Args;
use futures::{StreamExt, stream};
use varved_core::config::Span;
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_ingest::status::{report_of_warehouse, reports_as_rows};

use super::output::Output;
use super::place::WarehouseArgument;
use super::progress::with_spinner;
use crate::{Error, Instant, Result, Rows, Table, TableReport};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Status {
    /// Tables, by their folder, URL or name [default: all of the warehouse]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    #[command(flatten)]
    warehouse: WarehouseArgument,
    /// Wait until every table that reads a topic is complete to this time of the source, or to `now`
    #[arg(long, value_name = "TIME", value_parser = time_or_now)]
    wait_until: Option<Instant>,
    /// Exit 1 if the wait has not ended after this long, such as "30m" [default: no limit]
    #[arg(long, value_name = "SPAN", requires = "wait_until", value_parser = |text: &str| Span::try_from(text.to_string()))]
    timeout: Option<Span>,
    #[command(flatten)]
    output: Output,
}

fn time_or_now(text: &str) -> Result<Instant> {
    let now = || Instant::from_unix_ms(Env::system(DEFAULT_MEMORY_BYTES).clock.now_ms());
    if text.eq_ignore_ascii_case("now") { Ok(now()) } else { text.parse() }
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let reports = match self.wait_until {
            Some(_) => with_spinner("waiting", self.reports_after_wait()).await?,
            None => self.reports().await?,
        };
        let (columns, rows) = reports_as_rows(&reports)?;
        self.output.rows(Rows::new(columns, stream::iter([Ok(rows)]).boxed())).await?;

        let stopped = names_of(reports.iter().filter(|report| report.is_stopped()));
        if !stopped.is_empty() {
            return Err(Error::input(format!("stopped: {stopped}")));
        }
        let behind = names_of(reports.iter().filter(|report| self.is_behind(report)));
        if !behind.is_empty() {
            return Err(Error::input(format!(
                "not complete to that time yet: {behind}. That takes a running daemon, and a connector that sends heartbeats"
            )));
        }
        let is_in_doubt = |report: &&TableReport| report.dead_letters > 0 || report.remedy.is_some();
        let in_doubt = names_of(reports.iter().filter(is_in_doubt));
        if self.wait_until.is_some() && !in_doubt.is_empty() {
            return Err(Error::input(format!(
                "may lack changes: {in_doubt}. Replay or discard the dead letters, or see the `reason`"
            )));
        }
        Ok(())
    }

    async fn reports(&self) -> Result<Vec<TableReport>> {
        if self.tables.is_empty() {
            return report_of_warehouse(&self.warehouse.storage()?, &Env::system(DEFAULT_MEMORY_BYTES)).await;
        }
        let mut reports = Vec::new();
        for table in &self.tables {
            reports.push(Table::open_in(self.warehouse.folder_of(table)?).await?.status().await?);
        }
        Ok(reports)
    }

    /// A table that has stopped waits for a person, so it ends the wait at once.
    async fn reports_after_wait(&self) -> Result<Vec<TableReport>> {
        let started_at = tokio::time::Instant::now();
        loop {
            let reports = self.reports().await;
            let is_over = match &reports {
                Ok(reports)
                    if self.tables.len() == reports.len() && reports.iter().any(|report| report.topic.is_none()) =>
                {
                    return Err(Error::input(
                        "a table that reads no topic has no source's time to wait for; name its sources",
                    ));
                }
                Ok(reports) => {
                    let needs_person = reports.iter().any(|report| report.is_stopped() && !report.is_answered);
                    needs_person || !reports.iter().any(|report| report.is_stopped() || self.is_behind(report))
                }
                Err(error) => !error.is_transient(),
            };
            let time_left =
                self.timeout.map_or(Duration::MAX, |timeout| timeout.0.saturating_sub(started_at.elapsed()));
            if is_over || time_left.is_zero() {
                return reports;
            }
            tokio::time::sleep(POLL_INTERVAL.min(time_left)).await;
        }
    }

    /// A table with no topic has no source's time.
    fn is_behind(&self, report: &TableReport) -> bool {
        let lacks_changes = |until: Instant| report.is_healing || report.complete_to_ms < Some(until.unix_ms());
        report.topic.is_some() && self.wait_until.is_some_and(lacks_changes)
    }
}

fn names_of<'a>(reports: impl Iterator<Item = &'a TableReport>) -> String {
    reports.map(|report| report.name.as_str()).collect::<Vec<_>>().join(", ")
}
