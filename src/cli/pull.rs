//! `varved pull` prints the rows that changed since an earlier commit.

use std::time::Duration;

use clap::{ArgGroup, Args};
use varved_core::env::Backoff;

use super::TableArgument;
use super::log::note;
use super::output::{Delivery, Output};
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
    /// Continue from this consumer's stored position, and advance it once the output is written
    #[arg(long, group = "start", value_name = "NAME")]
    consumer: Option<String>,
    /// Print the changes up to and including this instant [default: the newest commit]
    #[arg(long, value_name = "INSTANT")]
    until: Option<Instant>,
    /// Keep running, and print each new commit's changes. This appends to an output file
    #[arg(long, conflicts_with = "until")]
    follow: bool,
    #[command(flatten)]
    output: Output,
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
        let table = self.table.open().await?;
        if self.follow {
            return self.keep_pulling(&table).await;
        }
        let pull = self.pull(&table, self.since).await?;
        match (self.output.deliver(pull.rows).await?, &self.consumer) {
            (Delivery::Complete, Some(name)) => table.acknowledge(name, pull.since, pull.until).await?,
            (Delivery::Complete, None) => note!("the next pull starts with --since {}", pull.until),
            (Delivery::ClosedEarly, Some(name)) => {
                return Err(Error::input(format!("the output was closed early, so `{name}` has not moved")));
            }
            (Delivery::ClosedEarly, None) => {}
        }
        Ok(())
    }

    async fn pull(&self, table: &Table, since: Option<Instant>) -> Result<crate::Pull> {
        match &self.consumer {
            Some(name) => table.pull_as(name, self.until).await,
            None => table.pull(since.unwrap_or_default(), self.until).await,
        }
    }

    async fn keep_pulling(&self, table: &Table) -> Result<()> {
        let mut feed = self.output.feed()?;
        let mut since = self.since;
        let mut backoff = Backoff::default();
        loop {
            let round = async {
                let pull = self.pull(table, since).await?;
                if feed.append(pull.rows).await? == Delivery::ClosedEarly {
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
