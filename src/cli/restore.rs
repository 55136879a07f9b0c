//! `varved restore` brings back the rows of a savepoint or an instant.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::Result;

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    table: TableArgument,
    /// The savepoint or instant whose rows to bring back
    #[arg(long, value_name = "NAME|INSTANT")]
    to: String,
    /// Move the Kafka offsets back too, so that the daemon reads the later records again
    #[arg(long)]
    rewind: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        if self.dry_run {
            let plan = with_spinner("comparing", table.plan_restore(&self.to)).await?;
            note!("restoring {} would bring back {} row(s), and remove {}", plan.to, plan.upserts, plan.deletes);
            for name in &plan.columns {
                note!("the dropped column `{name}` would be back");
            }
            return Ok(());
        }
        let done = with_spinner("restoring", table.restore(&self.to, self.rewind)).await?;
        note!(
            "commit {} restored {}: {} row(s) brought back, {} removed",
            done.instant,
            done.to,
            done.upserts,
            done.deletes
        );
        for name in &done.columns {
            note!("the dropped column `{name}` is back");
        }
        Ok(())
    }
}
