//! `varved pull`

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
    /// Print the changes after this instant, or `earliest` for all
    #[arg(long, group = "start", value_name = "INSTANT", value_parser = instant_or_earliest)]
    since: Option<Instant>,
    /// Go on from where this consumer left off, and move it once the output is written
    #[arg(long, group = "start", value_name = "NAME")]
    consumer: Option<String>,
    /// End with this instant's changes [default: the newest commit]
    #[arg(long, value_name = "INSTANT")]
    until: Option<Instant>,
    /// Keep printing each new commit's changes. A file is appended to
    #[arg(long, conflicts_with = "until")]
    follow: bool,
    #[command(flatten)]
    output: Output,
}

fn instant_or_earliest(text: &str) -> Result<Instant> {
    if text.eq_ignore_ascii_case("earliest") { Ok(Instant::EARLIEST) } else { text.parse() }
}

pub fn position(text: &str) -> Result<Instant> {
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
            (Delivery::Whole, Some(name)) => table.acknowledge(name, pull.since, pull.until).await?,
            (Delivery::Whole, None) => note!("the next pull starts with --since {}", pull.until),
            (Delivery::Cut, Some(name)) => {
                return Err(Error::input(format!("the output was closed early, so `{name}` has not moved")));
            }
            (Delivery::Cut, None) => {}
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
        let (mut feed, mut since, mut backoff) = (self.output.feed()?, self.since, Backoff::default());
        loop {
            let round = async {
                let pull = self.pull(table, since).await?;
                if feed.append(pull.rows).await? == Delivery::Cut {
                    return Ok(Delivery::Cut);
                }
                since = Some(pull.until);
                if let Some(name) = &self.consumer {
                    table.acknowledge(name, pull.since, pull.until).await?;
                }
                tokio::time::timeout(QUIET_INTERVAL, table.wait_for_commit_after(pull.until))
                    .await
                    .unwrap_or(Ok(()))?;
                Ok::<_, Error>(Delivery::Whole)
            };
            match round.await {
                Ok(Delivery::Cut) => return Ok(()),
                Ok(Delivery::Whole) => backoff = Backoff::default(),
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict) => {
                    backoff.after(&error, &self.table.table, table.inner().env()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
