//! `varved adopt` takes over a table that Hudi's own writers made.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::output::print_line;
use super::progress::Bar;
use crate::{AdoptOptions, Result, Table};

#[derive(Args)]
pub struct Adopt {
    #[command(flatten)]
    table: TableArgument,
    /// Make every check and say what would change, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Give a setting of Hudi's writer that the table does not store, such as its number of buckets
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    hoodie_conf: Vec<(String, String)>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give it as KEY=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

impl Adopt {
    pub async fn run(self) -> Result<()> {
        let bar = Bar::new("file groups");
        let mut options =
            AdoptOptions::default().dry_run(self.dry_run).on_progress(move |stage, done, of| bar.show(stage, done, of));
        for (name, value) in &self.hoodie_conf {
            options = options.hoodie_conf(name, value);
        }
        let storage = self.table.folder()?;
        let adopted = Table::adopt_in(storage.clone(), &options).await?;
        // The options own the bar, which must leave the screen before anything is printed.
        drop(options);
        adopted.changes.iter().try_for_each(print_line)?;
        let Some(instant) = adopted.instant else {
            note!("{} can be adopted; nothing was changed", storage.location());
            return Ok(());
        };
        let folder = storage.location().trim_end_matches('/');
        let (warehouse, name) = folder.rsplit_once('/').unwrap_or((".", folder));
        let topic = adopted.topic.as_deref().unwrap_or("…");
        note!("adopted {} row(s) as {instant}; to feed the table, put this in a config:", adopted.rows);
        note!("\nwarehouse = {warehouse:?}\n[[table]]\nname = {name:?}\ntopic = \"{topic}\"");
        Ok(())
    }
}
