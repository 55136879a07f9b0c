//! `varved pull` prints the rows that changed since an earlier commit.

use std::ffi::OsString;
use std::time::Duration;

use clap::{ArgGroup, Args};
use varved_core::env::Backoff;
use varved_core::error::Remedy;

use super::TableArgument;
use super::log::note;
use super::output::{Delivery, Output};
use crate::Rows;
use crate::{Error, ErrorKind, Instant, Result, Table};

/// A follower with nothing to print still pulls this often, which tells the cleaner that it is alive.
const QUIET_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Args)]
#[command(group = ArgGroup::new("start").required(true))]
pub struct Pull {
    #[command(flatten)]
    table: TableArgument,
    /// Print the changes after this instant, or every row with `earliest`
    #[arg(long, group = "start", value_name = "INSTANT", value_parser = instant_or_earliest)]
    since: Option<Instant>,
    /// Continue from this consumer's stored position, and advance it once the COMMAND has succeeded or the output is
    /// written
    #[arg(long, group = "start", value_name = "NAME")]
    consumer: Option<String>,
    /// Print the changes up to and including this instant [default: the newest commit]
    #[arg(long, value_name = "INSTANT")]
    until: Option<Instant>,
    /// Keep running, and print each new commit's changes. This appends to an output file
    #[arg(long, conflicts_with = "until")]
    follow: bool,
    /// Leave the consumer where it is, and print the `consumers ack` command that advances it later
    #[arg(long, requires = "consumer", conflicts_with_all = ["follow", "job", "since"])]
    no_ack: bool,
    #[command(flatten)]
    output: Output,
    /// A command that reads the changes on its stdin, by default as JSON Lines. The consumer advances only if it exits 0
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "output")]
    job: Vec<OsString>,
}

fn instant_or_earliest(text: &str) -> Result<Instant> {
    if text.eq_ignore_ascii_case("earliest") { Ok(Instant::EARLIEST) } else { text.parse() }
}

/// Reads a consumer's position: an instant, `earliest` or `latest`.
pub fn position(text: &str) -> Result<Instant> {
    // A reset to a time after the newest commit stops at that commit.
    instant_or_earliest(if text.eq_ignore_ascii_case("latest") { "9999-12-31" } else { text })
}

impl Pull {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open_to_read().await?;
        if self.follow {
            return self.keep_pulling(&table).await;
        }
        let pull = self.pull(&table, self.since).await?;
        let delivery =
            if self.job.is_empty() { self.output.deliver(pull.rows).await? } else { self.run_job(pull.rows).await? };
        match (delivery, &self.consumer) {
            (Delivery::Complete, Some(name)) if self.no_ack => {
                let ack = Remedy::new("consumers ack", &[name, &pull.until.to_string()]);
                note!("once the changes are handled, run `{}`", ack.command_line(self.table.folder()?.location()));
            }
            (Delivery::Complete, Some(name)) => table.acknowledge(name, pull.since, pull.until).await?,
            (Delivery::Complete, None) => note!("the next pull starts with --since {}", pull.until),
            (Delivery::ClosedEarly, Some(name)) => {
                return Err(Error::input(format!("the output was closed early, so `{name}` has not moved")));
            }
            (Delivery::ClosedEarly, None) => {}
        }
        Ok(())
    }

    /// Fails unless the job has had all the rows at its disposal, and has exited 0.
    async fn run_job(&self, rows: Rows) -> Result<Delivery> {
        self.output.pipe_into(&self.job, rows).await.map_err(|error| match &self.consumer {
            Some(name) => error.reworded(|message| format!("{message}, so `{name}` has not moved")),
            None => error,
        })?;
        Ok(Delivery::Complete)
    }

    async fn pull(&self, table: &Table, since: Option<Instant>) -> Result<crate::Pull> {
        match &self.consumer {
            Some(name) => table.pull_as(name, self.until).await,
            None => table.pull(since.unwrap_or_default(), self.until).await,
        }
    }

    async fn keep_pulling(&self, table: &Table) -> Result<()> {
        let mut feed = if self.job.is_empty() { Some(self.output.feed()?) } else { None };
        let mut since = self.since;
        let mut backoff = Backoff::default();
        loop {
            let round = async {
                let pull = self.pull(table, since).await?;
                let delivery = match &mut feed {
                    Some(feed) => feed.append(pull.rows).await?,
                    None if pull.until == pull.since => Delivery::Complete,
                    None => self.run_job(pull.rows).await?,
                };
                if delivery == Delivery::ClosedEarly {
                    return Ok(Delivery::ClosedEarly);
                }
                since = Some(pull.until);
                if let Some(name) = &self.consumer {
                    table.acknowledge(name, pull.since, pull.until).await?;
                }
                let next_commit = table.wait_for_commit_after(pull.until);
                if let Ok(waited) = tokio::time::timeout(QUIET_INTERVAL, next_commit).await {
                    waited?;
                }
                Ok::<_, Error>(Delivery::Complete)
            };
            match round.await {
                Ok(Delivery::ClosedEarly) => return Ok(()),
                Ok(Delivery::Complete) => backoff = Backoff::default(),
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict) => {
                    backoff.after(&error, &self.table.location, table.inner().env()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
