//! `varved pull`

use clap::Args;

use super::TableArgument;
use super::output::Output;
use crate::{Instant, Result};

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    table: TableArgument,
    /// Print the changes after this instant, or `earliest` for all
    #[arg(long, value_name = "INSTANT", value_parser = instant_or_earliest)]
    since: Instant,
    /// End with this instant's changes [default: the newest commit]
    #[arg(long, value_name = "INSTANT")]
    until: Option<Instant>,
    #[command(flatten)]
    output: Output,
}

fn instant_or_earliest(text: &str) -> Result<Instant> {
    if text.eq_ignore_ascii_case("earliest") { Ok(Instant::EARLIEST) } else { text.parse() }
}

impl Pull {
    pub async fn run(self) -> Result<()> {
        let pull = self.table.open().await?.pull(self.since, self.until).await?;
        self.output.rows(pull.rows).await?;
        eprintln!("the next pull starts with --since {}", pull.until);
        Ok(())
    }
}
