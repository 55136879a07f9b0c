//! The source database, which audits read.

use serde::Deserialize;

use super::{Config, Secret, TableConfig};
use crate::{Error, Result};

/// The schemes that a source's URL can have.
const SCHEMES: [&str; 4] = ["postgresql", "postgres", "mysql", "mariadb"];

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceConfig {
    /// The URL is a secret because it may hold a password.
    pub url: Option<Secret>,
    /// The most rows that one audit reads in a second.
    pub rows_per_second: Option<u64>,
}

/// Refuses a URL of another kind of database. The message leaves the URL out, as it may hold a password.
pub fn check_source_url(url: &str) -> Result<()> {
    let Some((_, rest)) = url.split_once("://").filter(|(scheme, _)| SCHEMES.contains(scheme)) else {
        return Err(Error::config(
            "a source's URL must look like postgresql://user@host:5432/database or mysql://user@host:3306/database",
        ));
    };
    // The rest of such a password would pass for a path, which messages show.
    if rest.split_once(['/', '?', '#']).is_some_and(|(_, after_host)| after_host.contains('@')) {
        return Err(Error::config(
            "a source's URL has an `@` after its host; write a `/`, `?`, `#` or `@` in a password as %2F, %3F, %23 or %40",
        ));
    }
    Ok(())
}

impl Config {
    /// Gives each table that mirrors a source table the `[source]` section, unless it has a `source` of its own.
    pub(super) fn share_source(&mut self) -> Result<()> {
        let SourceConfig { url, rows_per_second } = self.source.clone().unwrap_or_default();
        if let Some(url) = &url {
            check_source_url(url.expose()).map_err(|error| error.within("`source.url`"))?;
        }
        if rows_per_second == Some(0) {
            return Err(Error::config("`source.rows_per_second` must be at least 1"));
        }
        for table in self.tables.iter_mut().filter(|table| table.mirrors_source()) {
            table.source = table.source.take().or(url.clone());
            table.rows_per_second = rows_per_second;
        }
        Ok(())
    }
}

impl TableConfig {
    /// The name of the table in the source database, if the config gives it.
    pub fn source_table(&self) -> Option<&str> {
        self.source_table.as_deref()
    }
}
