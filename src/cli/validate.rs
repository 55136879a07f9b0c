//! `varved validate` checks a config before the daemon runs it.

use clap::Args;

use super::ConfigFile;
use super::log::note;
use super::output::print_line;
use super::progress::with_spinner;
use crate::daemon::Validation;
use crate::{Config, Daemon, Result};

#[derive(Args)]
pub struct Validate {
    #[command(flatten)]
    config: ConfigFile,
    /// Check only the file, and contact no server
    #[arg(long)]
    offline: bool,
}

impl Validate {
    pub async fn run(self) -> Result<()> {
        let path = self.config.required()?;
        let daemon = Daemon::new(Config::load(path)?)?;
        if !self.offline {
            let Validation { checked, tables } = with_spinner("checking", daemon.validation()).await?;
            for line in checked {
                note!("{line}");
            }
            tables.iter().try_for_each(print_line)?;
        }
        note!("{} is valid", path.display());
        Ok(())
    }
}
