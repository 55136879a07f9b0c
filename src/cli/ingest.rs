//! `varved ingest` runs the daemon's pipelines on files of saved records, without Kafka.

use std::path::PathBuf;

use clap::Args;

use super::ConfigFile;
use super::progress::with_spinner;
use super::run::daemon;
use super::trim::Trim;
use crate::Result;

#[derive(Args)]
pub struct Ingest {
    #[command(flatten)]
    config: ConfigFile,
    /// Files with one record a line, gzipped or not; `-` is stdin. Records that are already stored are skipped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl Ingest {
    pub async fn run(self, trim: Trim) -> Result<()> {
        with_spinner("ingesting", daemon(self.config.required()?, trim)?.ingest(self.files)).await
    }
}
