//! `varved resync` reloads a table from a new snapshot of its source.

use clap::{Args, ValueEnum};

use super::TableArgument;
use super::log::note;
use crate::{Result, ResyncOptions, SnapshotKind};

#[derive(Args)]
pub struct Resync {
    #[command(flatten)]
    table: TableArgument,
    /// The snapshot that the daemon asks Debezium for, through its signal topic
    #[arg(long, value_enum, value_name = "KIND", default_value = "blocking", ignore_case = true)]
    snapshot: Request,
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
        let request = match self.snapshot {
            Request::Blocking => Some(SnapshotKind::Blocking),
            Request::Incremental => Some(SnapshotKind::Incremental),
            Request::None => None,
        };
        let mut options = ResyncOptions::default().request(request);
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
        let next = if request.is_some() { "asks Debezium for a snapshot" } else { "waits for a snapshot" };
        note!(
            "the resync has begun: the daemon {next}, and then replaces the rows. `varved status` shows how far it is"
        );
        Ok(())
    }
}
