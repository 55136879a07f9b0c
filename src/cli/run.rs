//! `varved run` starts the daemon, and connects it to the process's signals.

use std::panic::AssertUnwindSafe;
use std::path::Path;

use clap::Args;
use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use super::ConfigFile;
use super::trim::{Trim, keep_within};
use crate::{Config, Daemon, Error, Result};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    config: ConfigFile,
    /// Commit the records that the topics hold now, finish the compactions that are due, and exit
    #[arg(long)]
    until_caught_up: bool,
}

impl Run {
    pub async fn run(self, trim: Trim) -> Result<()> {
        let path = self.config.required()?.to_owned();
        let daemon = daemon(&path, trim)?;
        if self.until_caught_up {
            return daemon.run_until_caught_up().await;
        }
        let mut hangup = signal(SignalKind::hangup()).map_err(Error::internal)?;
        let reloader = daemon.clone();
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                // A panic must not leave later signals unanswered.
                let reloaded = AssertUnwindSafe(reloader.reload_file(&path)).catch_unwind().await;
                match reloaded.unwrap_or_else(|_| Err(Error::internal("it has panicked, which is a bug in varved"))) {
                    Ok(()) => tracing::info!("reloaded {}", path.display()),
                    Err(error) => tracing::error!("the reload is refused, and nothing has changed: {error}"),
                }
            }
        });
        daemon.run().await
    }
}

/// Makes a daemon that SIGTERM or Ctrl-C stops after a last commit. A second Ctrl-C exits without waiting for it.
pub fn daemon(config: &Path, trim: Trim) -> Result<Daemon> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::internal)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::internal)?;
    let config = Config::load(config)?;
    let budget_bytes = config.memory_bytes();
    std::thread::spawn(move || keep_within(budget_bytes, trim));
    let daemon = Daemon::new(config)?;
    let stopper = daemon.clone();
    tokio::spawn(async move {
        futures::future::select(Box::pin(terminate.recv()), Box::pin(interrupt.recv())).await;
        tracing::info!("committing what is buffered, then stopping");
        stopper.stop();
        interrupt.recv().await;
        std::process::exit(1);
    });
    Ok(daemon)
}
