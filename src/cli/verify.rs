//! `varved verify` looks for damage in a table, and `varved repair` also mends it.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::output::Output;
use super::progress::with_spinner;
use crate::{Error, Finding, Result, Severity};

const COLUMNS: &str = "severity string, path string, problem string";

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    table: TableArgument,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Repair {
    #[command(flatten)]
    verify: Verify,
    /// Say what would be repaired, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Verify {
    pub async fn run(self) -> Result<()> {
        let table = self.table.open().await?;
        self.report(with_spinner("verifying", table.verify()).await?).await
    }

    async fn report(&self, findings: Vec<Finding>) -> Result<()> {
        if !findings.is_empty() || self.output.is_for_programs() {
            self.output.list(COLUMNS, findings.clone()).await?;
        }
        let faults: Vec<&Finding> = findings.iter().filter(|found| found.severity == Severity::Fault).collect();
        let Some(first) = faults.first() else {
            note!("{} is sound", self.table.location);
            return Ok(());
        };
        let mendable = faults.iter().filter(|found| found.is_mendable()).count();
        let count = format!(
            "{} has {} fault(s), of which `varved repair` can mend {mendable}",
            self.table.location,
            faults.len()
        );
        Err(Error::damaged(format!("{count}; the first: {} {}", first.path, first.problem)))
    }
}

impl Repair {
    pub async fn run(self) -> Result<()> {
        let table = self.verify.table.open().await?;
        if !self.dry_run {
            return self.verify.report(with_spinner("repairing", table.repair()).await?).await;
        }
        let mut findings = with_spinner("verifying", table.verify()).await?;
        for found in &mut findings {
            found.problem += if found.is_mendable() { " (would be mended)" } else { " (cannot be mended)" };
        }
        self.verify.output.list(COLUMNS, findings).await
    }
}
