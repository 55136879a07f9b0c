//! `varved validate` checks a config before the daemon runs it.

use std::path::PathBuf;

use clap::Args;

use super::log::note;
use super::progress::with_spinner;
use crate::{Config, Daemon, Result};

#[derive(Args)]
pub struct Validate {
    /// The config file, TOML or YAML
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Check only the file, and contact no server
    #[arg(long)]
    offline: bool,
}

impl Validate {
    pub async fn run(self) -> Result<()> {
        let daemon = Daemon::new(Config::load(&self.config)?)?;
        if !self.offline {
            for line in with_spinner("checking", daemon.validate()).await? {
                note!("{line}");
            }
        }
        note!("{} is valid", self.config.display());
        Ok(())
    }
}
