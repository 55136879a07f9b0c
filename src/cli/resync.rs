//! `varved resync` reloads a table from a new snapshot of its source.

use clap::{Args, ValueEnum};

use super::TableArgument;
use super::log::note;
use crate::{Result, ResyncOptions, SnapshotKind};

#[derive(Args)]
pub struct Resync {
    #[command(flatten)]
    table: TableArgument,
    /// The snapshot that the daemon asks Debezium for, through its signal topic [default: the daemon reads the rows from
    /// its `[source]`, or without one asks for a blocking snapshot]
    #[arg(long, value_enum, value_name = "KIND", ignore_case = true)]
    snapshot: Option<Request>,
    /// Read this topic from now on, as after the source table was renamed. The config must then name it too
    #[arg(long)]
    topic: Option<String>,
    /// Say that the whole snapshot is in the topic, where Debezium does not. Rows that it lacks are deleted
    #[arg(long, conflicts_with_all = ["snapshot", "topic", "cancel"])]
    finish: bool,
    /// Give up the resync, so that the table goes on from where it stood
    #[arg(long, conflicts_with_all = ["snapshot", "topic"])]
    cancel: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Request {
    /// The connector streams no changes while it reads the table
    Blocking,
    /// The connector reads the table between changes. It needs a signal table, and the table a key
    Incremental,
    /// Ask for none, and wait for a snapshot that you start yourself
    None,
}

impl Resync {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        if self.cancel {
            note!(
                "{}",
                if table.cancel_resync().await? { "the resync is cancelled" } else { "no resync is under way" }
            );
            return Ok(());
        }
        if self.finish {
            table.finish_resync().await?;
            note!("the daemon replaces the rows once it has read the topic");
            return Ok(());
        }
        let mut options = match self.snapshot {
            None => ResyncOptions::default(),
            Some(Request::Blocking) => ResyncOptions::default().request(Some(SnapshotKind::Blocking)),
            Some(Request::Incremental) => ResyncOptions::default().request(Some(SnapshotKind::Incremental)),
            Some(Request::None) => ResyncOptions::default().request(None),
        };
        if let Some(topic) = &self.topic {
            options = options.topic(topic);
        }
        table.resync(&options).await?;
        if let Some(topic) = &self.topic {
            let name = self.table.folder()?.name().to_string();
            note!(
                "give the table a [[table]] with `topic = \"{topic}\"` and `name = \"{name}\"`, put its old topic in the \
                 `except` of any pattern that matches it, and reload the daemon"
            );
        }
        let next = match self.snapshot {
            None if table.inner().state().settings.has_source => "reads the source database",
            Some(Request::None) => "waits for a snapshot",
            _ => "asks Debezium for a snapshot",
        };
        note!(
            "the resync has begun: the daemon {next}, and then replaces the rows. `varved status` shows how far it is"
        );
        Ok(())
    }
}
