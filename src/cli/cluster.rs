//! `varved cluster` regroups a table's rows, so that filters can skip files.

use clap::Args;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::{ClusterOptions, Result};

#[derive(Args)]
pub struct Cluster {
    #[command(flatten)]
    table: TableArgument,
    /// Group the rows by these columns. Choose those that queries filter on most
    #[arg(long, required = true, value_name = "COLUMNS", value_delimiter = ',')]
    by: Vec<String>,
    /// Give all the columns equal weight, instead of sorting by the first and then the next
    #[arg(long)]
    z_order: bool,
    /// Make this many file groups in each partition [default: as many as now, or as the rows need]
    #[arg(long, value_name = "COUNT")]
    files: Option<usize>,
}

impl Cluster {
    pub async fn run(self) -> Result<()> {
        let mut options = ClusterOptions::by(self.by).z_order(self.z_order);
        if let Some(files) = self.files {
            options = options.files(files);
        }
        let table = self.table.open().await?;
        let file_groups = with_spinner("clustering", table.cluster(&options)).await?;
        note!("wrote {file_groups} file group(s)");
        Ok(())
    }
}
