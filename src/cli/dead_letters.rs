//! `varved dead-letters` lists, counts, replays or discards the records that a table could not store.

use clap::{Args, Subcommand};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::TableArgument;
use super::log::note;
use super::output::Output;
use super::progress::with_spinner;
use crate::{DeadLetter, Error, Result};

const LETTER_COLUMNS: &str = "topic string, partition int, offset bigint, reason string, redacted boolean, key string, payload string, key_base64 string, payload_base64 string";
const BRIEF_COLUMNS: &str = "partition int, offset bigint, reason string";
const COUNT_COLUMNS: &str = "count bigint, reason string";
const REPLAY_COLUMNS: &str = "topic string, partition int, offset bigint, outcome string, reason string";

#[derive(Subcommand)]
pub enum DeadLetters {
    /// Count the dead letters by the reason why they were not stored
    Count(Count),
    /// Print each dead letter's place and reason. Any format but `table` also has its bytes
    List(List),
    /// Try the dead letters again, and store those that now decode and whose rows have not changed since. --config supplies
    /// the schema registry and corrected settings
    Replay(Replay),
    /// Give the dead letters up. The table then lacks their changes until those rows change again, or a `resync`
    Discard(Discard),
}

#[derive(Args)]
pub struct Count {
    #[command(flatten)]
    table: TableArgument,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Discard {
    #[command(flatten)]
    table: TableArgument,
    /// Give up only those whose reason holds this text
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    table: TableArgument,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    table: TableArgument,

    #[command(flatten)]
    output: Output,
}

impl DeadLetters {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List(List { table, output }) => {
                let letters = table.open().await?.dead_letters().await?.map(|letter| with_text(&letter?));
                let columns = if output.is_for_people() { BRIEF_COLUMNS } else { LETTER_COLUMNS };
                output.stream(columns, letters.into_stream().boxed()).await
            }
            Self::Count(Count { table, output }) => {
                output.list(COUNT_COLUMNS, table.open().await?.count_dead_letters().await?).await
            }
            Self::Discard(Discard { table, reason }) => {
                note!(
                    "discarded {} dead letter(s)",
                    table.open().await?.discard_dead_letters(reason.as_deref()).await?
                );
                Ok(())
            }
            Self::Replay(Replay { table, output }) => {
                let config = table.config()?;
                let table = table.open().await?;
                let report = with_spinner("replaying", table.replay_dead_letters(config.as_ref())).await?;
                let count = |outcome: &str| report.iter().filter(|letter| letter.outcome == outcome).count();
                let stored = count("stored");
                let skipped = count("skipped");
                let refused = count("refused");
                output.list(REPLAY_COLUMNS, report).await?;
                note!("{stored} stored, {skipped} skipped, {refused} refused again");
                Ok(())
            }
        }
    }
}

/// A letter as JSON. Its key and payload are always there in base64, and also as text if they are UTF-8.
fn with_text(letter: &DeadLetter) -> Result<serde_json::Value> {
    let mut shown = serde_json::to_value(letter).map_err(Error::internal)?;
    for (name, bytes) in [("key", &letter.key), ("payload", &letter.payload)] {
        shown[name] = json!(bytes.as_deref().and_then(|bytes| std::str::from_utf8(bytes).ok()));
    }
    Ok(shown)
}
