//! The arguments that say where a command finds its table or its warehouse.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::{ArgMatches, FromArgMatches};
use varved_core::config::is_plain_name;
use varved_table::storage::Storage;

use crate::api::require_warehouse;
use crate::{Config, Error, Result, Table};

/// The `--config` that every command takes.
#[derive(Args)]
pub struct ConfigFile {
    #[arg(from_global)]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub fn load(&self) -> Result<Option<Config>> {
        self.config.as_ref().map(Config::load).transpose()
    }

    /// For a command that cannot do without a config.
    pub fn required(&self) -> Result<&Path> {
        self.config.as_deref().ok_or_else(|| Error::config("this command needs --config FILE"))
    }
}

#[derive(Args)]
pub struct WarehouseArgument {
    /// The folder or URL that holds the tables [default: the config's]
    #[arg(long, short, env = "VARVED_WAREHOUSE", hide_env_values = true, display_order = 98)]
    warehouse: Option<String>,
    #[command(flatten)]
    pub config: ConfigFile,
}

impl WarehouseArgument {
    /// Opens a location, with the config's storage options if it lies in the config's warehouse.
    fn storage_at(location: &str, config: Option<&Config>) -> Result<Storage> {
        let is_within = |config: &&Config| Path::new(location).starts_with(&config.warehouse);
        Storage::open(location, config.filter(is_within).map_or(&BTreeMap::new(), |config| &config.storage))
    }

    fn location<'a>(&'a self, config: Option<&'a Config>) -> Option<&'a str> {
        self.warehouse.as_deref().or(config.map(|config| config.warehouse.as_str()))
    }

    pub fn storage(&self) -> Result<Storage> {
        let config = self.config.load()?;
        let location = self.location(config.as_ref()).ok_or_else(|| Error::config("give --warehouse, or --config"))?;
        let warehouse = Self::storage_at(location, config.as_ref())?;
        require_warehouse(&warehouse).map(|()| warehouse)
    }

    /// The folder of a table that is given by its location or its name. A table in the working directory comes first.
    pub fn folder_of(&self, table: &str) -> Result<Storage> {
        let config = self.config.load()?;
        let is_name = is_plain_name(table) && !Path::new(table).join(".hoodie").exists();
        match self.location(config.as_ref()).filter(|_| is_name) {
            Some(warehouse) => {
                Self::storage_at(&format!("{}/{table}", warehouse.trim_end_matches('/')), config.as_ref())
            }
            None => Self::storage_at(table, config.as_ref()),
        }
    }
}

#[derive(Args)]
pub struct TableArgument {
    /// The table's folder or URL, `<warehouse>/<name>`. With --config or --warehouse, its name is enough
    #[arg(value_name = "TABLE")]
    pub location: String,
    #[command(flatten)]
    warehouse: WarehouseArgument,
}

impl TableArgument {
    /// Where the table of a command line is, so that an error can name it in the commands that it offers.
    pub fn location_in(matches: &ArgMatches) -> Option<String> {
        if let Some((_, subcommand)) = matches.subcommand() {
            return Self::location_in(subcommand);
        }
        // The parser panics at an argument that the command lacks.
        matches.try_get_one::<String>("location").ok()??;
        matches.try_contains_id("warehouse").ok()?;
        Some(Self::from_arg_matches(matches).ok()?.folder().ok()?.location().into())
    }
    pub fn config(&self) -> Result<Option<Config>> {
        self.warehouse.config.load()
    }

    pub fn folder(&self) -> Result<Storage> {
        self.warehouse.folder_of(&self.location)
    }

    pub async fn open(&self) -> Result<Table> {
        Table::open_in(self.folder()?).await
    }

    /// Opens the table for a command that reads its rows, and warns if they are not kept up to date.
    pub async fn open_to_read(&self) -> Result<Table> {
        let table = self.open().await?;
        varved_ingest::status::warn_if_standing_still(&table.inner()).await;
        Ok(table)
    }
}
