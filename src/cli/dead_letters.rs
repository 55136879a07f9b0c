//! `varved dead-letters` lists or replays the records that a table could not store.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::TableArgument;
use super::log::note;
use super::output::Output;
use super::progress::with_spinner;
use crate::{Config, DeadLetter, Error, Result};

const LETTER_COLUMNS: &str = "topic string, partition int, offset bigint, reason string, redacted boolean, key string, payload string, key_base64 string, payload_base64 string";
const REPLAY_COLUMNS: &str = "topic string, partition int, offset bigint, outcome string, reason string";

#[derive(Subcommand)]
pub enum DeadLetters {
    /// Print each dead letter, with its bytes and the reason why it was not stored
    List(List),
    /// Try the dead letters again, and store those that now decode and whose rows have not changed since
    Replay(Replay),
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
    /// Take the schema registry and corrected settings from this config [default: the settings that the table last ran
    /// with]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl DeadLetters {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::List(List { table, output }) => {
                let letters = table.open().await?.dead_letters().await?.map(|letter| with_text(&letter?));
                output.stream(LETTER_COLUMNS, letters.into_stream().boxed()).await
            }
            Self::Replay(Replay { table, config, output }) => {
                let config = config.map(Config::load).transpose()?;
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
